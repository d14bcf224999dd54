"""Other people's stacks, and whether our tools judge them rightly: designs.py CEPCTL [CASE...]

It needs a Python that has rdma_cep. `against_linux.py` shows that Linux does with each defect what we say.
"""

import contextlib
import os
import select
import socket
import struct
import subprocess
import time

import kit
from defects import DEFECTS, IP, Defect, Design, kind_of, sealed
from rdma_cep import Check, ConnectError, Ethernet, Host, Wire
from traffic import CLIENT, PSN, SERVER, ack, assert_found, cm, opening, packet, reth, said

ADDRESSES = {4: ("192.0.2.1", "192.0.2.2"), 6: ("2001:db8::1", "2001:db8::2")}
MACS = "02:00:00:00:00:01", "02:00:00:00:00:02"
BY_NAME = {defect.name: defect for defect in DEFECTS}


def each_defect():
    for defect in DEFECTS:
        for version in defect.versions:
            yield defect, *(Ethernet(ip, mac) for ip, mac in zip(ADDRESSES[version], MACS, strict=True))


def design_for(defect: Defect, own: Ethernet, peer: str) -> Design:
    """A client for a defect in a REQ, and otherwise a listener."""
    host = Host(own)
    if defect.kind == "REQ":
        host.connect((peer, 7471))
    else:
        host.listen(7471)
    return Design(host, defect)


def check_names_each_defect() -> None:
    for defect, ours, theirs in each_defect():
        role = (
            {"port": 7471, "cases": ["client_request"]}
            if defect.kind == "REQ"
            else {"peer": (theirs.ip, 7471)}
        )
        check = Check(ours, **role)
        verdicts = Wire(check, design_for(defect, theirs, ours.ip)).run(check)
        if not defect.words:
            assert {verdict.result for verdict in verdicts} == {"pass"}, (defect.name, verdicts)
        else:
            assert verdicts[0].result == "fail" and defect.words in verdicts[0].detail, (
                defect.name,
                verdicts[0],
            )


def host_and_explain_name_each_defect() -> None:
    for defect, ours, theirs in each_defect():
        host = Host(ours, pcap="host.pcap")
        host.listen(7471)
        work = host.accept() if defect.kind == "REQ" else host.connect((theirs.ip, 7471))
        with contextlib.suppress(ConnectError, TimeoutError):
            Wire(host, design_for(defect, theirs, ours.ip)).run(work)
        text = " ".join(said("explain", "host.pcap", "--keep-repeats").split())
        if not defect.words:
            assert work.result() and not host.dropped and "Linux" not in text, (defect.name, text)
        else:
            assert not work._values and defect.words in str(host.dropped[-1]), (defect.name, host.dropped)
            assert defect.words in text, (defect.name, text)


def check_over_udp_names_the_field() -> None:
    """The design is the far end of a veth, so this host's own IP and UDP layers see its packets first."""
    kit.ip("link add near up type veth peer name far", "link set far up", "address add 192.0.2.1/24 dev near")
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        wire.bind(("far", 3))
        for name in (
            "no_ip_checksum",
            "wrong_udp_checksum",
            "partition_key_of_0",
            "transport_version_1",
            "reply_grants_129_reads",
            "may_be_fragmented",
        ):
            design = design_for(BY_NAME[name], Ethernet("192.0.2.2", MACS[1]), "")
            command = [
                os.environ["CEPCTL"],
                "check",
                "192.0.2.2:7471",
                "--case",
                "handshake",
                "--timeout",
                "1s",
            ]
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            ) as check:
                while check.poll() is None:
                    frames = [wire.recv(9000)] if select.select([wire], [], [], 0.02)[0] else []
                    # A veth leaves the UDP checksum to an adapter that it lacks.
                    for frame in design.step(
                        time.monotonic_ns(), [sealed(it) if kind_of(it) else it for it in frames]
                    ):
                        wire.send(frame)
                output = check.stdout.read()
            words = BY_NAME[name].words.replace("'s", "") or "1 passed"
            assert words in output, (name, output)


def a_checksum_that_was_left_to_the_adapter_is_not_blamed() -> None:
    for name in "no_ip_checksum", "partial_udp_checksum", "wrong_udp_checksum":
        frames = [
            (when, BY_NAME[name].change(data) if n != 1 else sealed(data))
            for n, (when, data) in enumerate(opening())
        ]
        (answered,) = kit.explained(kit.write_pcap("case.pcap", frames))
        assert not answered["findings"] and not answered["notes"], answered
        (unanswered,) = kit.explained(kit.write_pcap("case.pcap", [frames[0], (4, frames[0][1])]))
        is_proven = name == "wrong_udp_checksum"
        assert ("linux_would_drop" in kit.findings(unanswered)) == is_proven, unanswered
        assert any("checksum" in note for note in unanswered["notes"]) != is_proven, unanswered


def data_that_linux_would_drop() -> None:
    send = BY_NAME["transport_version_1"].change(packet(CLIENT, 4, PSN[CLIENT], bytes(16)))
    assert_found("data in frame 4 .* transport version", [*opening(), (0.1, send), (1, send)])


def check_stops_once_the_design_has_died() -> None:
    class Dying:
        """It answers only so many requests after each reset."""

        def __init__(self) -> None:
            self.reset()

        def reset(self) -> None:
            self.host, self.requests = Host("192.0.2.2"), 0
            self.host.listen(7471)

        @property
        def deadline(self):
            return None if self.requests > self.lasts else self.host.deadline

        def step(self, now, received):
            self.requests += sum(data[65] == kit.REQ for data in received)
            return [] if self.requests > self.lasts else self.host.step(now, received)

    def results(lasts: int, resets: bool) -> list[str]:
        design = Dying()
        design.lasts = lasts
        check = Check("192.0.2.1", "192.0.2.2:7471", reset=design.reset if resets else None)
        verdicts = Wire(check, design).run(check)
        assert all("stopped answering" in it.detail for it in verdicts if it.result == "skip"), verdicts
        return [verdict.result for verdict in verdicts]

    assert results(2, resets=False) == ["pass", "pass", "fail"] + ["skip"] * 16
    # A reset revives it, until `bad_icrc` and `class_version` each use up its one request before their plain one.
    assert results(1, resets=True).index("skip") == 18


def packet_that_may_be_fragmented() -> None:
    """Some stacks leave "don't fragment" clear. The ICRC covers that bit, and Linux answers such a request."""
    request = kit.ipv4(
        "127.0.0.2",
        "127.0.0.1",
        17,
        kit.udp(4791, kit.message("127.0.0.2", "127.0.0.1", kit.REQ, kit.request("127.0.0.2", "127.0.0.1"))),
    )
    with (
        kit.listening("127.0.0.1:7001"),
        kit.peer("127.0.0.2") as peer,
        socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw,
    ):
        raw.sendto(BY_NAME["may_be_fragmented"].change(kit.ethernet(request))[IP:], ("127.0.0.1", 0))
        assert peer.recv(999)[37] == kit.REP


def restart_with_the_same_qp() -> None:
    """A client that was killed offers its QP again, so the listener must end the old connection."""
    command = [
        os.environ["CEPCTL"],
        "connect",
        "127.0.0.1:7001",
        "--from",
        "127.0.0.2",
        "--qpn",
        "17",
        "--hold",
        "9s",
    ]
    with kit.listening("127.0.0.1:7001") as events:
        for _ in range(2):
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as client:
                time.sleep(1)
                client.kill()
        assert any(event.get("why") == "stale" for event in events()), "two connections lead to one QP"


def batches_across_a_veth() -> None:
    """A veth passes a send that is segmented by offload to a packet socket in one piece."""
    kit.ip("link add near up type veth peer name far", "link set far up", "address add 192.0.2.1/24 dev near")
    with kit.listening(
        "192.0.2.9:7471", "--via", "ethernet", "--interface", "far", "--mac", "02:00:00:00:00:09"
    ):
        assert not kit.cepctl(
            "bench", "192.0.2.9:7471", "--from", "192.0.2.1", "--cycles", "2000", timeout=10
        ).returncode


def send_that_reuses_a_reads_psn() -> None:
    """The READ takes three PSNs and its sender counts two, so its SEND is taken for a duplicate. Nothing was lost or repeated."""
    first, status = PSN[CLIENT], struct.pack(">I", 0x1F << 24 | 1)
    packets = [
        packet(CLIENT, 12, first, reth(2400)),
        packet(SERVER, 13, first, status + bytes(1024)),
        packet(SERVER, 14, first + 1, bytes(1024)),
        packet(SERVER, 15, first + 2, status + bytes(352)),
        packet(CLIENT, 4, 1 << 31 | first + 2, bytes(16)),
        ack(SERVER, first + 2),
    ]
    (connection,) = kit.explained(
        kit.write_pcap("case.pcap", opening() + [(0.03 * (n + 1), data) for n, data in enumerate(packets)])
    )
    assert kit.findings(connection) == {"psn_reused"}, f"the findings are {kit.findings(connection)}"


def congestion_notification() -> None:
    text = said("explain", kit.write_pcap("case.pcap", [(0, packet(CLIENT, 0x81, 0, bytes(16)))]))
    assert "congestion" in text.lower() or "CNP" in text, " ".join(text.split())[:160]


def only_a_request_that_differs_reuses_its_psn() -> None:
    first = PSN[CLIENT]
    for second, expected in (b"1" * 16, "retransmitted"), (b"2" * 16, "psn_reused"):
        packets = [
            packet(CLIENT, 4, first, b"1" * 16),
            ack(SERVER, first),
            packet(CLIENT, 4, first, second),
            ack(SERVER, first),
        ]
        (connection,) = kit.explained(
            kit.write_pcap(
                "case.pcap", opening() + [(0.03 * (n + 1), data) for n, data in enumerate(packets)]
            )
        )
        assert kit.findings(connection) == {expected}, connection


def a_lost_dreq_is_not_harmless() -> None:
    ours = cm(CLIENT, SERVER, kit.DREQ, struct.pack(">III", 1, 9, 0x22 << 8))
    theirs = cm(SERVER, CLIENT, kit.DREQ, struct.pack(">III", 9, 1, 0x11 << 8))
    to_ours, to_theirs = (
        cm(SERVER, CLIENT, kit.DREP, struct.pack(">II", 9, 1)),
        cm(CLIENT, SERVER, kit.DREP, struct.pack(">II", 1, 9)),
    )
    for ending, expected in [
        ([(1, ours), (1.001, theirs), (1.002, to_theirs), (1.003, to_ours)], "crossed_dreqs"),
        ([(1, ours), (9, theirs), (9.001, to_theirs)], "lost_dreq"),
        ([(1, ours), (5.8, ours), (5.801, to_ours)], "lost_dreq"),
        ([(1, ours), (5.8, ours), (7, to_ours)], "late_drep"),
    ]:
        (connection,) = kit.explained(kit.write_pcap("case.pcap", opening() + ending))
        assert kit.findings(connection) == {expected}, (expected, connection)


def a_snooping_switch_learns_the_cards_group() -> None:
    """The group is reported as the card starts, and again to a querier of either version."""

    def is_known() -> bool:
        end = time.monotonic() + 10
        while "ff02::1:ff00:9" not in subprocess.check_output(["bridge", "mdb", "show"], text=True):
            if time.monotonic() > end:
                return False
            time.sleep(0.1)
        return True

    kit.ip(
        "link add switch up type bridge mcast_snooping 1",
        "link add near type veth peer name far",
        "link set far up",
        "link set near master switch up",
        "address add fe80::1/64 dev switch nodad",
    )
    while "forwarding" not in subprocess.check_output(["bridge", "link", "show"], text=True):
        time.sleep(0.1)
    with kit.listening(
        "[2001:db8::9]:7471", "--via", "ethernet", "--interface", "far", "--mac", "02:00:00:00:00:09"
    ):
        assert is_known()
        for version in 1, 2:
            kit.ip(
                "link set near nomaster",
                f"link set switch type bridge mcast_querier 1 mcast_mld_version {version} mcast_query_interval 100 mcast_startup_query_interval 100",
                "link set near master switch",
            )
            assert is_known(), version


if __name__ == "__main__":
    kit.main(
        [
            check_names_each_defect,
            host_and_explain_name_each_defect,
            check_over_udp_names_the_field,
            a_checksum_that_was_left_to_the_adapter_is_not_blamed,
            data_that_linux_would_drop,
            check_stops_once_the_design_has_died,
            packet_that_may_be_fragmented,
            restart_with_the_same_qp,
            batches_across_a_veth,
            send_that_reuses_a_reads_psn,
            congestion_notification,
            only_a_request_that_differs_reuses_its_psn,
            a_lost_dreq_is_not_harmless,
            a_snooping_switch_learns_the_cards_group,
        ]
    )
