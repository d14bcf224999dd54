"""Frames of one RC connection, for the cases on captures."""

import re
import struct
import subprocess
import zlib

import kit
from kit import REP, REQ, RTU

CLIENT, SERVER = "192.0.2.3", "192.0.2.2"
PSN = {CLIENT: 0x789, SERVER: 0x456}  # What each side's first request must carry.


def cm(source: str, destination: str, kind: int, body: bytes) -> bytes:
    return kit.frame(source, destination, kit.message(source, destination, kind, body))


def opening(
    port: int = 7001, mtu: int = 3, pdata: bytes = b"", reads: tuple[int, ...] = (1, 1, 1, 1)
) -> list[kit.Frame]:
    """REQ, REP and RTU. `reads` is the responder resources and initiator depth of the REQ, then of the REP."""
    request = bytearray(kit.request(CLIENT, SERVER, port=port, mtu=mtu) + pdata)
    request[35], request[39] = reads[:2]
    reply = struct.pack(">6I4B8s", 9, 1, 0, 0x22 << 8, 0, PSN[CLIENT] << 8, *reads[2:], 0, 7 << 5, b"\2" * 8)
    return [
        (0, cm(CLIENT, SERVER, REQ, bytes(request))),
        (0.002, cm(SERVER, CLIENT, REP, reply)),
        (0.004, cm(CLIENT, SERVER, RTU, struct.pack(">II", 1, 9))),
    ]


def packet(source: str, opcode: int, psn: int, payload: bytes) -> bytes:
    destination, qpn = (SERVER, 0x22) if source == CLIENT else (CLIENT, 0x11)
    return kit.frame(
        source,
        destination,
        kit.with_icrc(source, destination, struct.pack(">BBHII", opcode, 0, 0xFFFF, qpn, psn) + payload),
    )


def ack(source: str, psn: int, syndrome: int = 0x1F) -> bytes:
    return packet(source, 17, psn, struct.pack(">I", syndrome << 24 | 1))


def reth(length: int) -> bytes:
    return struct.pack(">QII", 1 << 20, 5, length)


def tagged(data: bytes, vlan: int, priority: int = 0) -> bytes:
    return data[:12] + struct.pack(">HH", 0x8100, priority << 13 | vlan) + data[12:]


def roce_v1(source: str, destination: str, kind: int, body: bytes) -> bytes:
    route = (
        struct.pack(">IHBB", 6 << 28, 280, 0x1B, 1)
        + kit.packed("::ffff:" + source)
        + kit.packed("::ffff:" + destination)
    )
    data = route + kit.message(source, destination, kind, body)[:-4]
    masked = b"\x6f\xff\xff\xff" + data[4:7] + b"\xff" + data[8:44] + b"\xff" + data[45:]
    return (
        bytes.fromhex("020000000002 020000000001 8915")
        + data
        + struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))
    )


def lustre_offer(queue_depth: int, recipient_stamp: int = 0) -> bytes:
    def nid(address):
        return 5 << 48 | int.from_bytes(kit.packed(address), "big")

    return struct.pack(
        "<IHBBII4QHHI",
        0x0BE91B91,
        0x12,
        0xC0,
        0,
        56,
        0,
        nid(CLIENT),
        1,
        nid(SERVER),
        recipient_stamp,
        queue_depth,
        257,
        4096,
    )


def said(*arguments: str) -> str:
    result = kit.cepctl(*arguments)
    return result.stdout + result.stderr


def assert_found(pattern: str, frames: list[kit.Frame]) -> None:
    """The one connection has a finding, of any name, whose words match."""
    (connection,) = kit.explained(kit.write_pcap("case.pcap", frames))
    texts = [finding["text"] for finding in connection["findings"]]
    assert any(re.search(pattern, text, re.IGNORECASE) for text in texts), f"the findings are {texts}"


def tshark(*arguments: str) -> bytes:
    return subprocess.run(["tshark", *arguments], capture_output=True, check=True).stdout
