"""Hosts, frames and recordings on simulated time."""

import array
import inspect
import re
import subprocess

import pytest

import rdma_cep
from rdma_cep import Endpoint, Ethernet, Host, Manager, Message, Wire

A, B = "192.0.2.1", "192.0.2.2"
MAC_A, MAC_B = "02:00:00:00:00:01", "02:00:00:00:00:02"


def connected(ours=A, theirs=B, pcap=None, lose=None, **options):
    host, design = Host(ours, pcap=pcap), Host(theirs)
    design.listen(7471, b"welcome")
    wire = Wire(host, design, lose=lose)
    link = wire.run(host.connect((theirs if isinstance(theirs, str) else theirs.ip, 7471), b"hi", **options))
    return wire, design, link


def tshark(path, only, *fields):
    command = ["tshark", "-r", path, "-oudp.check_checksum:TRUE", "-Y", only, "-Tfields"]
    return subprocess.check_output(command + [f"-e{it}" for it in fields], text=True).split()


@pytest.mark.parametrize(("ours", "theirs"), [(A, B), ("2001:db8::1", "2001:db8::2")])
def test_frames_on_a_vlan_carry_every_operation_and_tshark_reads_them(tmp_path, ours, theirs):
    pcap, data = tmp_path / "test.pcap", array.array("I", range(1000))
    own = Ethernet(ours, MAC_A, vlan=5, priority=3)
    wire, design, link = connected(own, Ethernet(theirs, MAC_B, vlan=5), pcap)
    wire.run(link.write(8, design.rkey, data))
    assert wire.run(link.read(8, design.rkey, 4000)) == design.memory[8:4008] == data.tobytes()
    far = wire.run(design.accept())
    far.send(bytearray(b"back"), immediate=7)
    assert wire.run(link.receive()) == rdma_cep.Received(b"back", 7)
    assert (link.pdata[:8], far.pdata[:3], far.attrs.sl, own.mac_of(theirs)) == (
        b"welcome\0",
        b"hi\0",
        3,
        MAC_B,
    )
    assert (wire.run(link.disconnect()), far.closed.result()) == ("us", "peer")

    assert tshark(pcap, "arp or icmpv6.checksum.status == 1", "frame.time_epoch") == [
        "0.000000000",
        "0.000002000",
    ]
    port = 0xC000 | (link.attrs.flow_label & 0x3FFF) ^ link.attrs.flow_label >> 14
    ours = tshark(pcap, f"infiniband and eth.src == {MAC_A}", "vlan.id", "vlan.priority", "udp.srcport")
    assert ours == ["5", "3", str(port)] * 9 and not tshark(pcap, "udp.checksum.status == 0", "frame.number")
    assert rdma_cep.explain(pcap)[0]["type"] == "connection"


def test_another_vlan_is_not_heard_and_a_gateway_gets_the_packets():
    with pytest.raises(rdma_cep.Unreachable):
        connected(Ethernet(A, MAC_A, vlan=5), Ethernet(B, MAC_B, vlan=6))
    ours, router = Ethernet(A, MAC_A, gateway=B), Ethernet(B, MAC_B)
    (question,) = ours.frames(0, [Message("RTU").packet(A, "203.0.113.1")])
    assert router.handle_frame(0, question) is ours.handle_frame(0, router.frames(0)[0]) is None
    assert ours.frames(0)[0][:6].hex(":") == ours.mac_of("203.0.113.1") == MAC_B


def test_lost_packets_are_repeated_within_microseconds():
    host, design, count = Host(A, manager=Manager(1, response_timeout=0)), Host(B), iter(range(999))
    design.listen(7471)
    wire = Wire(host, design, lose=lambda _: next(count) in (0, 4))
    link = wire.run(host.connect(f"{B}:7471", packet_life=0, ack_timeout=1))
    wire.run(link.write(0, design.rkey, b"x"))
    assert 20_000 < wire.now < 30_000 and link.attrs.timeout == wire.run(design.accept()).attrs.timeout == 1


def test_failures_name_their_causes():
    wire, design, link = connected()
    far = wire.run(design.accept())
    with pytest.raises(rdma_cep.WorkError, match="RemoteAccess"):
        wire.run(link.write(len(design.memory) - 1, design.rkey, b"xy"))
    with pytest.raises(rdma_cep.WorkError, match="2 bytes at 0xffff"):
        wire.run(far.receive())
    with pytest.raises(rdma_cep.Refused, match="port 1 of .* reason 8 .invalid service"):
        wire.run(design.connect(f"{A}:1"))
    with pytest.raises(TimeoutError, match="cannot end"):
        wire.run(design.accept())


@pytest.mark.parametrize(
    ("ours", "theirs", "peer", "words"),
    [
        (A, B, "192.0.2.3", "for 192.0.2.3, which is not our address"),
        (Ethernet(A, MAC_A), Ethernet(B, MAC_B), "192.0.2.3", "for 192.0.2.3, which is not our address"),
        (Ethernet(A, MAC_A, vlan=5), Ethernet(B, MAC_B), B, "VLAN ID 5"),
        (Ethernet(A, MAC_A), B, B, "use an Ethernet"),
        (A, Ethernet(B, MAC_B), B, "the frame is for|no Ethernet frame"),
    ],
)
def test_a_host_that_is_wired_wrongly_says_why_it_is_silent(ours, theirs, peer, words):
    host, design = Host(ours), Host(theirs)
    design.listen(7471)
    with pytest.raises(rdma_cep.Unreachable):
        Wire(host, design).run(host.connect((peer, 7471)))
    assert re.search(words, str(design.dropped[-1]))


def test_a_design_takes_no_new_host_or_check_for_the_one_before():
    design = Host(B)
    design.listen(7471)
    for _ in range(2):
        wire = Wire(host := Host(A), design)
        wire.run(wire.run(host.connect(f"{B}:7471")).disconnect())
    for name in rdma_cep.Check.LISTENER_CASES[:4]:
        wire._nodes = (check := rdma_cep.Check(A, f"{B}:7471", cases=[name])), design
        assert [verdict.result for verdict in wire.run(check)] == ["pass"]


def test_data_a_bad_icrc_and_garbage_are_told_apart():
    packets = []
    wire, design, link = connected(lose=packets.append)
    wire.run(link.send(b"data"))
    req, send = packets[0], packets[3]
    for packet, kind in [
        (send, rdma_cep.DataPacket),
        (send[:-1] + bytes([send[-1] ^ 1]), rdma_cep.BadIcrc),
        (req[:-4] + bytes(4), rdma_cep.BadIcrc),
        (req[:50], rdma_cep.Garbage),
        (req[:22] + b"\0\x35" + req[24:], rdma_cep.Garbage),
    ]:
        with pytest.raises(kind):
            Manager().handle_packet(0, memoryview(packet))
    with pytest.raises(TypeError):
        link.send(5)


def test_lookups_are_answered_and_refused():
    client, server = Manager(1), Manager(2)
    server.listen_for_lookups(f"{B}:7471")
    cid = client.resolve(0, f"{A}:50000", f"{B}:7471", b"who")
    server.handle_packet(0, client.packets()[0])
    (event,) = server.events()
    assert (event.kind, event.peer) == ("lookup", (A, 50000))
    server.answer(0, event.cid, 0x33, b"me", qkey=7)
    client.handle_packet(0, server.packets()[0])
    assert next(client.events()).outcome == "resolved"
    assert client.get_answer(cid) == rdma_cep.Answer(0x33, 7, b"me".ljust(136, b"\0"))
    with Endpoint("127.0.0.1", udp_port=0) as endpoint, pytest.raises(rdma_cep.Unresolved):
        endpoint.resolve("127.0.0.1:9")


def test_options_are_real_keywords():
    for method in Manager.connect, Endpoint.connect, Endpoint.start_connect, Host.connect:
        assert {"packet_life", "ack_timeout", "mtu"} <= set(inspect.signature(method).parameters)
