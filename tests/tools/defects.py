"""Defects that a design's packets may have, and harmless oddities. Each changes a frame that holds a CM message."""

import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

IP = 14


class Defect(NamedTuple):
    name: str
    change: Callable[[bytes], bytes]
    # What our tools must say of it. A harmless one has none.
    words: str = ""
    versions: tuple[int, ...] = (4, 6)
    kind: str = ""


def version_of(frame: bytes) -> int:
    return 4 if frame[12:14] == b"\x08\x00" else 6


def udp_at(frame: bytes) -> int:
    return IP + (4 * (frame[IP] & 15) if version_of(frame) == 4 else 40)


def checksum(data: bytes) -> bytes:
    return struct.pack(">H", 0xFFFF - (int.from_bytes(data, "big") % 0xFFFF or 0xFFFF))


def pseudo_header(frame: bytes) -> bytes:
    addresses = frame[IP + 12 : IP + 20] if version_of(frame) == 4 else frame[IP + 8 : IP + 40]
    return addresses + struct.pack(">HH", 17, len(frame) - udp_at(frame))


def put(frame: bytes, at: int, new: bytes) -> bytes:
    return frame[:at] + new + frame[at + len(new) :]


def sealed(frame: bytes) -> bytes:
    """The frame with a right IPv4 checksum and ICRC, and no UDP checksum."""
    udp = udp_at(frame)
    frame = put(frame, udp + 6, bytes(2))
    masked = bytearray(frame[IP:-4])
    if version_of(frame) == 4:
        frame = put(frame, IP + 10, checksum(put(frame, IP + 10, bytes(2))[IP:udp]))
    else:
        masked[0] |= 15
    for at in (
        *((1, 8, 10, 11) if version_of(frame) == 4 else (1, 2, 3, 7)),
        *(udp - IP + n for n in (6, 7, 12)),
    ):
        masked[at] = 0xFF
    return frame[:-4] + struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))


def in_ip(at: int, new: str) -> Callable[[bytes], bytes]:
    return lambda frame: sealed(put(frame, IP + at, bytes.fromhex(new)))


def after_udp(at: int, new: str) -> Callable[[bytes], bytes]:
    return lambda frame: sealed(put(frame, udp_at(frame) + at, bytes.fromhex(new)))


def in_bth(at: int, new: str) -> Callable[[bytes], bytes]:
    return after_udp(8 + at, new)


def in_mad(at: int, new: str) -> Callable[[bytes], bytes]:
    return in_bth(20 + at, new)


def in_message(at: int, new: str) -> Callable[[bytes], bytes]:
    return in_mad(24 + at, new)


def with_udp_checksum(of: Callable[[bytes], bytes]) -> Callable[[bytes], bytes]:
    return lambda frame: put(sealed(frame), udp_at(frame) + 6, of(sealed(frame)))


def right_udp_checksum(frame: bytes) -> bytes:
    return checksum(pseudo_header(frame) + frame[udp_at(frame) :])


def inverted(data: bytes) -> bytes:
    return bytes(byte ^ 0xFF for byte in data)


def with_ip_options(frame: bytes) -> bytes:
    longer = frame[: IP + 20] + bytes.fromhex("01010100") + frame[IP + 20 :]
    return sealed(put(longer, IP, bytes([0x46, frame[IP + 1]]) + struct.pack(">H", len(longer) - IP)))


def of_unknown_transport(frame: bytes) -> bytes:
    at = udp_at(frame) + 8 + 20 + 24 + 43
    return sealed(put(frame, at, bytes([frame[at] & ~6 | 4])))


V4, V6 = (4,), (6,)
DEFECTS = [
    Defect("nothing", sealed),
    Defect("bytes_after_the_packet", lambda frame: frame + bytes(4)),
    Defect("time_to_live_of_0", in_ip(8, "00"), versions=V4),
    Defect("may_be_fragmented", in_ip(4, "12340000"), versions=V4),
    Defect("right_udp_checksum", with_udp_checksum(right_udp_checksum)),
    Defect("limited_member", in_bth(2, "7fff")),
    Defect("solicited_and_migrated", in_bth(1, "c0")),
    Defect("other_source_qp", in_bth(17, "000077")),
    Defect("other_ether_type", lambda frame: put(frame, 12, b"\x86\xdd"), "EtherType", V4),
    Defect("no_ip_checksum", lambda frame: put(frame, IP + 10, bytes(2)), "IPv4 header's checksum", V4),
    Defect(
        "inverted_ip_checksum",
        lambda frame: put(frame, IP + 10, inverted(frame[IP + 10 : IP + 12])),
        "IPv4 header's checksum",
        V4,
    ),
    Defect("ipv4_length_with_the_frames", in_ip(2, "0142"), "length field", V4),
    Defect("ipv6_length_with_its_header", in_ip(4, "0148"), "length field", V6),
    Defect("ip_options", with_ip_options, "no IP options", V4),
    Defect("more_fragments", in_ip(6, "2000"), "fragment", V4),
    Defect("udp_length_with_the_ip_header", after_udp(4, "0134"), "UDP length"),
    Defect(
        "wrong_udp_checksum",
        with_udp_checksum(lambda frame: right_udp_checksum(frame[:-4] + bytes(4))),
        "UDP checksum",
    ),
    Defect(
        "partial_udp_checksum",
        with_udp_checksum(lambda frame: inverted(checksum(pseudo_header(frame)))),
        "UDP checksum",
    ),
    Defect("transport_version_1", in_bth(1, "01"), "transport version"),
    Defect("partition_key_of_0", in_bth(2, "0000"), "P_Key"),
    Defect("other_partition", in_bth(2, "8001"), "P_Key", V4),
    Defect("other_q_key", in_bth(12, "01234567"), "Q_Key"),
    Defect("wrong_icrc", lambda frame: sealed(frame)[:-4] + inverted(sealed(frame)[-4:]), "ICRC"),
    Defect("base_version_2", in_mad(0, "02"), "base version", V4),
    Defect("class_version_1", in_mad(2, "01"), "class version", V4),
    Defect("method_get", in_mad(3, "01"), "method", V4),
    Defect("deep_request", lambda frame: in_message(35, "ff")(in_message(39, "ff")(frame)), "", V4, "REQ"),
    Defect("request_in_another_partition", in_message(48, "8001"), "REQ's P_Key", V4, "REQ"),
    Defect("other_remote_gid", in_message(87, "63"), "remote GID", V4, "REQ"),
    Defect("other_local_gid", in_message(71, "63"), "local GID", V4, "REQ"),
    Defect("gids_of_two_versions", in_message(56, "20010db8"), "IP versions", V4, "REQ"),
    Defect("alternate_path", in_message(96, "0001"), "alternate path", V4, "REQ"),
    Defect("unknown_transport", of_unknown_transport, "transport type", V4, "REQ"),
    Defect("ip_cm_version_1", in_message(140, "01"), "header's version", V4, "REQ"),
    Defect("ip_cm_source_on_loopback", in_message(156, "7f"), "names the source", V4, "REQ"),
    Defect("ip_cm_other_destination", in_message(175, "63"), "header asks for", V4, "REQ"),
    Defect("reply_grants_128_reads", in_message(24, "80"), "", V4, "REP"),
    Defect("reply_grants_129_reads", in_message(24, "81"), "responder resources", V4, "REP"),
    Defect("reply_asks_for_255_reads", in_message(25, "ff"), "", V4, "REP"),
    Defect("reply_with_both_depths_255", in_message(24, "ffff"), "responder resources", V4, "REP"),
]


def kind_of(frame: bytes) -> str:
    """The kind of CM message in a sound frame, if it has one."""
    udp = udp_at(frame)
    if (
        frame[12:14] not in (b"\x08\x00", b"\x86\xdd")
        or frame[udp + 2 : udp + 4] != b"\x12\xb7"
        or frame[udp + 8] != 0x64
    ):
        return ""
    return ["REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP"][frame[udp + 8 + 20 + 17] - 0x10]


def reason_of(frame: bytes) -> int:
    return struct.unpack_from(">H", frame, udp_at(frame) + 8 + 20 + 24 + 10)[0]


class Design:
    """A sound host on Ethernet, with the defect in each CM message that it applies to."""

    def __init__(self, host, defect: Defect) -> None:
        self.host, self.defect = host, defect

    @property
    def deadline(self) -> int | None:
        return self.host.deadline

    def step(self, now: int, received=()) -> list[bytes]:
        return [
            self.defect.change(frame)
            if kind_of(frame) and self.defect.kind in ("", kind_of(frame))
            else frame
            for frame in self.host.step(now, received)
        ]
