"""Captures that are easy to misread, most of them restated from public reports: captures.py CEPCTL [CASE...].

Each stands for a kind. The expected outcomes are model-labelled.
"""

import re
import struct
import zlib
from pathlib import Path

import kit
from kit import REQ
from traffic import (
    CLIENT,
    PSN,
    SERVER,
    ack,
    assert_found,
    cm,
    lustre_offer,
    opening,
    packet,
    reth,
    roce_v1,
    said,
    tagged,
    tshark,
)

# After the handshake


def large_write_is_never_acknowledged() -> None:
    """A small SEND passes, then a 2,048-byte packet goes out 8 times unanswered: a finding says so, or names the MTU."""
    first = PSN[CLIENT]
    frames = opening(mtu=4) + [(0.01, packet(CLIENT, 4, first, bytes(64))), (0.011, ack(SERVER, first))]
    frames += [(0.02 + n / 2, packet(CLIENT, 10, first + 1, reth(2048) + bytes(2048))) for n in range(8)]
    assert_found("MTU|acknowledg|answer", frames)


def rnr_stalls_that_recover() -> None:
    """Three SENDs each draw an RNR NAK with timer 0, and pass 655 ms later: a finding names RNR, though all is acknowledged."""
    frames = opening()
    for n in range(3):
        when, psn = 0.01 + n, PSN[CLIENT] + n
        send = packet(CLIENT, 4, psn, bytes(64))
        frames += [
            (when, send),
            (when + 0.001, ack(SERVER, psn, 0x20)),
            (when + 0.657, send),
            (when + 0.658, ack(SERVER, psn)),
        ]
    assert_found("RNR|not ready", frames)


def nvme_io_queue_is_refused() -> None:
    """An I/O queue's Connect spans two packets at MTU 1024, and fails at offset 16 of its data: a finding names the controller ID."""
    first, connect = PSN[CLIENT], struct.pack("<BBHB35x3H18x16xH1006x", 0x7F, 0x40, 0, 1, 0, 1, 127, 1)
    frames = opening(port=4420, pdata=struct.pack("<5H", 0, 1, 128, 127, 1))
    frames += [
        (0.01, packet(CLIENT, 0, first, connect[:1024])),
        (0.011, packet(CLIENT, 2, first + 1, connect[1024:])),
        (0.012, ack(SERVER, first + 1)),
    ]
    frames += [
        (0.013, packet(SERVER, 4, PSN[SERVER], struct.pack("<II4H", 0x10010, 0, 0, 1, 0, 0x4182 << 1))),
        (0.014, ack(CLIENT, PSN[SERVER])),
    ]
    assert_found("controller|cntlid", frames)


def read_from_a_server_that_takes_none() -> None:
    """The REP offers 0 responder resources, and the client's READ draws a NAK: a finding names that offer, not only a length."""
    frames = opening(port=445, reads=(16, 16, 0, 8)) + [
        (0.01, packet(CLIENT, 12, PSN[CLIENT], reth(512))),
        (0.011, ack(SERVER, PSN[CLIENT], 0x61)),
    ]
    assert_found(r"responder.resources|initiator.depth|\bIRD\b", frames)


# Outside the MAD


def request_to_its_own_mac() -> None:
    """Over IPv6, each unanswered REQ has its source MAC as its destination: a finding names the MAC address."""
    ends, request = (
        kit.packed("2001:db8:1::10") + kit.packed("2001:db8:2::20"),
        bytearray(kit.request(CLIENT, SERVER)),
    )
    request[56:88], request[141], request[144:176] = ends, 0x60, ends
    data = (
        struct.pack(">IHBB32s4H", 6 << 28, 288, 17, 64, ends, 49152, 4791, 288, 0)
        + kit.message(CLIENT, SERVER, REQ, bytes(request))[:-4]
    )
    masked = (
        b"\x6f\xff\xff\xff"
        + data[4:7]
        + b"\xff"
        + data[8:46]
        + b"\xff\xff"
        + data[48:52]
        + b"\xff"
        + data[53:]
    )
    data = (
        bytes.fromhex("02000000000a 02000000000a 86dd")
        + data
        + struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))
    )
    assert_found(r"\bMAC\b|Ethernet address|02:00:00:00:00:0a", [(n * 4.3, data) for n in range(4)])


def server_loses_the_vlan_priority() -> None:
    """The REQ asks for SL 3 with VLAN priority 3, and all that the server sends has priority 0: explain speaks of the priority."""
    request = bytearray(kit.request(CLIENT, SERVER))
    request[94] = 3 << 4
    frames = [(0, cm(CLIENT, SERVER, REQ, bytes(request)))] + opening()[1:]
    frames += [(0.01, packet(SERVER, 4, PSN[SERVER], bytes(64))), (0.011, ack(CLIENT, PSN[SERVER]))]
    frames = [(when, tagged(data, 100, 3 * (data[26:30] == kit.packed(CLIENT)))) for when, data in frames]
    assert re.search("priority|PCP", said("explain", kit.write_pcap("tags.pcap", frames)), re.IGNORECASE), (
        "no word of a priority"
    )


def unanswered_on_roce_v1() -> None:
    """A RoCE v1 client gets no answer, as from any peer that has only v2: explain says that the REQ was RoCE v1."""
    file = kit.write_pcap(
        "old.pcap", [(n * 4.3, roce_v1(CLIENT, SERVER, REQ, kit.request(CLIENT, SERVER))) for n in range(4)]
    )
    assert kit.decoded(file) == ["REQ"] * 4, "a bad case"
    assert re.search("RoCE ?v1", said("explain", file)), "no word of RoCE v1"


def icmp_answers_the_request() -> None:
    """The capture has an ICMP port unreachable for each REQ: a finding names it, in place of four guesses."""
    request = cm(CLIENT, SERVER, REQ, kit.request(CLIENT, SERVER))
    error = kit.ethernet(kit.ipv4(SERVER, CLIENT, 1, struct.pack(">BBHI", 3, 3, 0, 0) + request[14:]))
    assert_found(
        "ICMP|unreachable",
        [(n * 4.3 + late, data) for n in range(4) for late, data in ((0, request), (0.001, error))],
    )


def lustre_nid_can_be_read() -> None:
    """Lustre's logs name the client 192.0.2.3@o2ib: its NID is shown so."""
    file = kit.write_pcap(
        "lustre.pcap", [(0, cm(CLIENT, SERVER, REQ, kit.request(CLIENT, SERVER, port=987) + lustre_offer(8)))]
    )
    nid = kit.objects(kit.cepctl("decode", file, "--json").stdout)[0]["service_fields"]["sender_nid"]
    assert nid == f"{CLIENT}@o2ib", f"the NID is {nid}"


# How it was captured


def ring_buffer_in_two_files() -> None:
    """A ring buffer turned over between the REP and the RTU. Both files give one connection."""
    frames = kit.handshake()
    result = kit.cepctl(
        "explain",
        kit.write_pcap("ring.pcap0", frames[:2]),
        kit.write_pcap("ring.pcap1", frames[2:]),
        "--json",
    )
    outcomes = [row["outcome"] for row in kit.objects(result.stdout) if row["type"] == "connection"]
    assert outcomes == ["disconnected"], result.stderr


def both_ends_with_clocks_apart() -> None:
    """Both ends' captures are merged, and one clock is 50 ms ahead: every message is there twice, and nothing was lost."""
    frames = sorted((when + ahead, data) for when, data in kit.handshake() for ahead in (0, 0.05))
    (connection,) = kit.explained(kit.write_pcap("merged.pcap", frames))
    assert not kit.findings(connection) & {"repeated_request", "repeated_reply", "lost_rtu"}, sorted(
        kit.findings(connection)
    )


def mirror_says_that_it_truncates() -> None:
    """ERSPAN cuts a good handshake to 200 bytes, and sets its T bit: the mirror is blamed, and no CM is said to drop them."""

    def gre(data):
        return struct.pack(">HHIHHI", 0x1000, 0x88BE, 1, 0x1000, 0x400 | 1, 0) + data[:200]

    frames = [
        (when, kit.ethernet(kit.ipv4("198.51.100.1", "198.51.100.2", 47, gre(data))))
        for when, data in kit.handshake()
    ]
    text = said("explain", kit.write_pcap("mirror.pcap", frames))
    assert "would drop" not in text and re.search(r"\bcut|truncat", text), text.splitlines()[1].strip()


def datagrams_alone() -> None:
    """The capture has RoCEv2 datagrams and no CM. It plainly sees RDMA traffic, so it must not advise capturing elsewhere."""

    def send(psn):
        return kit.with_icrc(
            CLIENT, SERVER, struct.pack(">BBH4I", 0x64, 0, 0xFFFF, 0x22, psn, 0x11111111, 0x11) + bytes(64)
        )

    text = said(
        "explain", kit.write_pcap("ud.pcap", [(n, kit.frame(CLIENT, SERVER, send(n))) for n in range(5)])
    )
    assert "no CM" in text and "bypasses" not in text, text.splitlines()[-1]


# What is pasted


def wiresharks_details_without_bytes() -> None:
    """The text of `tshark -V` is pasted. It is read, or the error knows it and says to add -x."""
    Path("pasted.txt").write_bytes(tshark("-V", "-r", kit.write_pcap("a.pcap", kit.handshake())))
    error = kit.cepctl("decode", "pasted.txt").stderr.strip()
    assert len(kit.decoded("pasted.txt")) == 5 or re.search(r" -\w?x\b|Packet bytes", error, re.IGNORECASE), (
        error
    )


def hex_from_the_kernel_log() -> None:
    """A driver prints a MAD with print_hex_dump, and dmesg puts a time before each line: it is one REQ."""
    mad = kit.handshake()[0][1][62:-4]
    Path("dmesg.txt").write_text(
        "".join(f"[  91.{at:06}] {at:08x}: {mad[at : at + 16].hex(' ')}\n" for at in range(0, 256, 16)),
        encoding="utf-8",
    )
    assert kit.decoded("dmesg.txt") == ["REQ"], kit.cepctl("decode", "dmesg.txt").stderr.strip()


def encode_names_the_right_line() -> None:
    """The fifth line of JSON has a comma too many. The error names line 5."""
    Path("edited.jsonl").write_text('{"message": "RTU"}\n' * 4 + '{"message": "DREQ",}\n', encoding="utf-8")
    result = kit.cepctl("encode", "edited.jsonl")
    assert result.returncode and re.findall(r"line (\d+)", result.stderr) == ["5"], result.stderr.strip()


def hex_in_mails_and_logs() -> None:
    mad = kit.handshake()[0][1][62:-4]
    for prefix in (
        "> ",
        ">> ",
        "> [ 7.000001] ",
        "Dec  3 10:00:01 node12 kernel: [ 91.5] mlx5_core 0000:3b:00.0: ",
        "2026-01-02T10:00:01.123+01:00 INFO ",
    ):
        for offset in "{:08x}: ", "":
            lines = [prefix + offset.format(at) + mad[at : at + 16].hex(" ") for at in range(0, 256, 16)]
            Path("pasted.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
            assert kit.decoded("pasted.txt") == ["REQ"], (lines[0], said("decode", "pasted.txt"))


def tsharks_dump_of_any_length() -> None:
    file = kit.write_pcap("a.pcap", [(n, data) for n in range(700) for _, data in kit.handshake()])
    Path("pasted.txt").write_bytes(tshark("-P", "-x", "-r", file))
    assert len(kit.decoded("pasted.txt")) == 3500


# The whole life


def talk(first: int = PSN[CLIENT], count: int = 6) -> list[kit.Frame]:
    """SENDs that are each acknowledged, and then a READ of two packets."""
    frames = []
    for n in range(count):
        when, psn = 0.01 + n / 100, (first + n) % 2**24
        frames += [(when, packet(CLIENT, 4, psn, bytes([n]) * 64)), (when + 0.002, ack(SERVER, psn))]
    psn, aeth = (first + count) % 2**24, struct.pack(">I", 0x1F000001)
    responses = [
        (0.502 + n / 500, packet(SERVER, opcode, psn + n, aeth + bytes(1024)))
        for n, opcode in enumerate([13, 15])
    ]
    return [*frames, (0.5, packet(CLIENT, 12, psn, reth(2048))), *responses]


def whole_life() -> list[kit.Frame]:
    dreq, drep = struct.pack(">III", 1, 9, 0x22 << 8), struct.pack(">II", 9, 1)
    return [
        *opening(),
        *talk(),
        (0.6, cm(CLIENT, SERVER, kit.DREQ, dreq)),
        (0.602, cm(SERVER, CLIENT, kit.DREP, drep)),
    ]


def told(*arguments: str) -> list[tuple[str, list[str]]]:
    rows = kit.objects(kit.cepctl("explain", "--json", *arguments).stdout)[1:]
    return [(row["outcome"], sorted(kit.findings(row))) for row in rows]


def a_capture_that_misses_packets_blames_nobody() -> None:
    life = whole_life()
    assert told(kit.write_pcap("a.pcap", life)) == [("disconnected", [])]
    for start in range(len(life)):
        for length in 1, 2, 3:
            for _, names in told(kit.write_pcap("a.pcap", life[:start] + life[start + length :])):
                assert set(names) <= {"no_request", "no_rtu", "one_direction"}, (start, length, names)


def a_repeat_is_told_with_its_cost() -> None:
    send = packet(CLIENT, 4, PSN[CLIENT], bytes(64))
    assert_found(
        "1 packet again.* cost 1.00 s", [*opening(), (1, send), (1.999, send), (2, ack(SERVER, PSN[CLIENT]))]
    )


def qps_with_no_cm_are_followed_across_the_wrap() -> None:
    frames = talk(2**24 - 3)
    assert told(kit.write_pcap("a.pcap", frames)) == []
    frames += [(1 + n, packet(CLIENT, 10, 5, reth(4096) + bytes(4096))) for n in range(3)]
    assert_found("PSN 0x0*5 was sent 3 times.*4096 bytes.*up to 64.*MTU", frames)


def a_board_that_reboots_is_several_connections() -> None:
    life = whole_life()
    again = [(when + 5, data) for when, data in life]
    assert told(kit.write_pcap("a.pcap", life + again)) == [("disconnected", [])] * 2
    ignored = opening() + [(5 + 4 * n, life[0][1]) for n in range(3)]
    assert told(kit.write_pcap("a.pcap", ignored)) == [
        ("established", []),
        ("unanswered", ["no_answer", "reused_comm_id"]),
    ]


def parts_in_any_order_and_joined_by_cat() -> None:
    life = whole_life()
    for cut in 1, 2, 8, len(life) - 2:
        parts = [kit.write_pcap("a.pcap", life[:cut]), kit.write_pcap("b.pcap", life[cut:])]
        for order in parts, parts[::-1]:
            Path("joined").write_bytes(b"".join(Path(part).read_bytes() for part in order))
            assert told(*order) == told("joined") == [("disconnected", [])], (cut, order, told("joined"))


def both_ends_show_which_way_a_packet_was_lost() -> None:
    request, reply, *rest = whole_life()
    later = [(when + 4, data) for when, data in [reply, *rest]]
    for ahead in 0, 0.05, -7, 3600:
        near = [(1e4 + when, data) for when, data in [request, *later]]
        latency = lambda data: 1e-4 if data[26:30] == kit.packed(CLIENT) else -1e-4  # noqa: E731
        far = [(1e4 + when + ahead + latency(data), data) for when, data in [request, reply, *later]]
        ends = kit.write_pcap("near.pcap", near), kit.write_pcap("far.pcap", far)
        for files in ends, ends[::-1], [kit.write_pcap("merged.pcap", sorted(near + far))]:
            summary, connection = kit.objects(kit.cepctl("explain", "--json", *files).stdout)
            texts = {finding["name"]: finding["text"] for finding in connection["findings"]}
            assert abs(summary["clock_offset"] - abs(ahead)) < 0.001, summary
            assert set(texts) == {"repeated_reply", "lost_packets"}, (ahead, files, texts)
            assert re.search(f"from the passive side, {SERVER}.*the REP", texts["lost_packets"]), texts


def repeats_on_simulated_time_can_be_kept() -> None:
    request, *rest = [(when / 100, data) for when, data in opening()]
    file = kit.write_pcap("a.pcap", [request, (0.00001, request[1]), *rest])
    assert (told(file), told(file, "--keep-repeats")) == (
        [("established", [])],
        [("established", ["repeated_request"])],
    )


def an_answer_on_another_vlan_is_named() -> None:
    request, reply, _ = opening()
    assert_found(
        "on VLAN 5.*on VLAN 6",
        [(0, tagged(request[1], 5)), (1, tagged(reply[1], 6)), (5, tagged(reply[1], 6))],
    )


HELPERS = talk, whole_life, told
kit.main(
    [it for it in list(globals().values()) if getattr(it, "__module__", "") == __name__ and it not in HELPERS]
)
