"""`Check`, against our own manager, and against the same with one fault between it and the wire."""

import contextlib
import itertools

import pytest

from rdma_cep import CallError, Check, Ethernet, Host, Manager, Message, PacketError, Wire

A, B, QPN = "192.0.2.1", "192.0.2.2", 0x77


class Design:
    """Its clock is `scale` times as slow as it should be. A client connects again and again."""

    def __init__(self, fault="", scale=1, is_client=False, **settings):
        self.fault, self.scale, self.is_client, self.settings = fault, scale, is_client, settings
        self.received = []
        self.reset()

    def reset(self):
        self.manager, self.seen, self.qpns = Manager(1, **self.settings), set(), itertools.count(2)
        self.manager.listen(f"{B}:7471")
        self.is_open = self.is_full = False
        self.own_id, self.version = 0, 2

    @property
    def deadline(self):
        if self.is_client and not self.is_open:
            return 0
        return self.manager.deadline and int(self.manager.deadline * self.scale) + 1

    def is_repeat(self, mad):
        key = mad.kind, mad.local_comm_id
        return key in self.seen or self.seen.add(key)

    def incoming(self, packet):
        mad = Message.parse(packet, check_icrc=self.fault != "bad_icrc")
        self.received.append(mad.kind)
        is_repeat, is_known = self.is_repeat(mad), ("REQ", mad.local_comm_id) in self.seen
        self.version = mad.class_version
        changes = {
            ("class_version", "REQ"): {"class_version": 2},
            ("echoes_version", "REQ"): {"class_version": 2},
            ("retry_timing", "REQ"): {"local_response_timeout": 15},
            ("retry_count", "REQ"): {"max_cm_retries": 15},
            ("stale_qpn", "REQ"): {"local_qpn": mad.local_comm_id & 0xFFFFFF},
            ("repeated_req", "REQ"): {"local_ca_guid": 1} if is_repeat else {},
            ("wrong_qpn", "DREQ"): {"remote_qpn": QPN},
            ("client_stray_rep", "REP"): {"remote_comm_id": self.own_id},
        }
        for name, value in changes.get((self.fault, mad.kind), {}).items():
            setattr(mad, name, value)
        remote_id = mad.fields().get("remote_comm_id")
        is_deaf = {
            ("rtu", "RTU"): True,
            ("mra", "MRA"): True,
            ("disconnect", "DREQ"): True,
            ("withdrawal", "REJ"): not remote_id,
            ("rejected_rep", "REJ"): remote_id,
            ("repeated_dreq", "DREQ"): is_repeat,
            ("unknown_dreq", "DREQ"): not is_known,
            ("reserved_bits", "REQ"): bytes(mad)[28],
            ("first_packet_lost", "REQ"): not is_repeat,
            ("one_qp", "REQ"): self.is_full and not is_repeat,
            ("client_repeated_rep", "REP"): is_repeat,
            ("client_mra", "MRA"): True,
            ("client_rejected", "REJ"): True,
            ("client_disconnect", "DREQ"): True,
            ("client_unknown_dreq", "DREQ"): remote_id != self.own_id,
        }
        return None if is_deaf.get((self.fault, mad.kind)) or self.fault == "silent" else mad

    def outgoing(self, mad):
        is_repeat = self.is_repeat(mad)
        if mad.kind == "REQ":
            self.own_id = mad.local_comm_id
        changes = {
            ("handshake", "REP"): {"local_comm_id": 0},
            ("tid", "REP"): {"tid": 0},
            ("echoes_version", "REP"): {"class_version": self.version},
            ("unknown_service", "REJ"): {"reason": 28},
            ("client_handshake", "RTU"): {"remote_comm_id": 0},
            ("client_request", "REQ"): {"pdata": mad.pdata[:16] + b"\xe0" + mad.pdata[17:]},
        }
        for name, value in changes.get((self.fault, mad.kind), {}).items():
            setattr(mad, name, value)
        is_lost = is_repeat and (self.fault, mad.kind) in {("lost_rtu", "REP"), ("client_lost_req", "REQ")}
        return [] if is_lost or self.fault == "silent" else [mad.packet(B, A)]

    def step(self, now, received):
        now, manager = int(now / self.scale), self.manager
        for packet in received:
            with contextlib.suppress(PacketError):
                if mad := self.incoming(packet):
                    manager.handle_mad(now, mad, A, B)
        manager.handle_timeout(now)
        for event in manager.events():
            with contextlib.suppress(CallError):
                if event.kind == "request":
                    manager.accept(now, event.cid, QPN)
                    self.is_full = True
                elif event.kind == "reply":
                    manager.confirm(now, event.cid)
                elif event.kind == "ended":
                    manager.destroy(now, event.cid)
                    self.is_open = False
        if self.is_client and not self.is_open:
            self.is_open = manager.connect(now, f"{B}:1", f"{A}:7471", next(self.qpns))
        return [packet for mad in manager.mads() for packet in self.outgoing(mad)]


def results(design, **options):
    where = {"port": 7471} if design.is_client else {"peer": f"{B}:7471"}
    check = Check(A, **where, **options)
    return {verdict.case: verdict.result for verdict in Wire(check, design).run(check, timeout=1e5)}


def other_than_pass(design, **options):
    return {case: result for case, result in results(design, **options).items() if result != "pass"}


@pytest.mark.parametrize("case", Check.LISTENER_CASES + Check.CLIENT_CASES)
def test_a_case_fails_its_own_fault_and_silence_and_passes_a_sound_design(case):
    def against(fault):
        design = Design(fault, is_client=case in Check.CLIENT_CASES)
        return results(design, cases=[case])[case]

    assert (against(""), against(case), against("silent")) == ("pass", "fail", "fail")


def test_a_host_passes_over_ethernet():
    check, design = (
        Check(Ethernet(A, "02:00:00:00:00:01"), f"{B}:7471"),
        Host(Ethernet(B, "02:00:00:00:00:02")),
    )
    design.listen(7471)
    assert [verdict.result for verdict in Wire(check, design).run(check)] == ["pass"] * 19
    assert not other_than_pass(Design(is_client=True))


def test_no_case_passes_for_lack_of_repeats():
    skipped = dict.fromkeys(["rtu", "mra", "withdrawal", "rejected_rep"], "skip")
    failed = dict.fromkeys(["lost_rtu", "retry_timing", "retry_count"], "fail")
    assert other_than_pass(Design("lost_rtu")) == skipped | failed
    assert other_than_pass(Design("client_lost_req", is_client=True)) == {
        "client_lost_req": "fail",
        "client_mra": "skip",
        "client_rejected": "skip",
    }


def test_an_answer_in_the_wrong_class_version_is_seen():
    assert other_than_pass(Design("echoes_version")) == {"class_version": "fail"}


def test_a_design_with_one_qp_passes_when_it_is_reset():
    design = Design("one_qp")
    assert other_than_pass(design, reset=design.reset) == {"stale_qpn": "fail"}
    assert len(other_than_pass(Design("one_qp"))) > 10


@pytest.mark.parametrize("scale", [0.001, 3, 50])
def test_a_clock_of_another_speed_passes_with_its_scale(scale):
    assert not other_than_pass(Design(scale=scale), time_scale=scale)
    assert not other_than_pass(Design(scale=scale, is_client=True), time_scale=scale)
    assert other_than_pass(Design(scale=scale))["retry_timing"] == "fail"


@pytest.mark.parametrize(("fault", "requests"), [("", 1), ("first_packet_lost", 2)])
def test_the_handshake_repeats_its_request_only_until_the_reply(fault, requests):
    design = Design(fault)
    assert results(design, cases=["handshake"]) == {"handshake": "pass"}
    assert design.received == ["REQ"] * requests + ["RTU", "DREQ"]
