"""What the cases are made of: CM frames, pcap files, a running listener, and the runner."""

import contextlib
import ipaddress
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

REQ, MRA, REJ, REP, RTU, DREQ, DREP = range(0x10, 0x17)
CAPTURES = Path(__file__).resolve().parent.parent / "data"
GUID = bytes.fromhex("020000fffe000001")
Frame = tuple[float, bytes]
Json = dict[str, Any]


def packed(address: str) -> bytes:
    return ipaddress.ip_address(address).packed


def ipv4(source: str, destination: str, protocol: int, payload: bytes) -> bytes:
    header = struct.pack(">BBHHHBBH", 0x45, 0, 20 + len(payload), 0, 0x4000, 64, protocol, 0)
    return header + packed(source) + packed(destination) + payload


def udp(port: int, payload: bytes) -> bytes:
    return struct.pack(">4H", 4791, port, 8 + len(payload), 0) + payload


def ethernet(packet: bytes) -> bytes:
    return bytes.fromhex("020000000002 020000000001 0800") + packet


def with_icrc(source: str, destination: str, payload: bytes) -> bytes:
    """Ends a UDP payload with its ICRC, for IP identification 0 and source port 4791."""
    masked = bytearray(ipv4(source, destination, 17, udp(4791, payload + bytes(4)))[:-4])
    for at in (1, 8, 10, 11, 26, 27, 32):
        masked[at] = 0xFF
    return payload + struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))


def message(source: str, destination: str, kind: int, body: bytes) -> bytes:
    """One CM message as a UDP payload."""
    headers = struct.pack(
        ">BBHIIII4BIQHHI", 0x64, 0, 0xFFFF, 1, 0, 0x80010000, 1, 1, 7, 2, 3, 0, 1, kind, 0, 0
    )
    return with_icrc(source, destination, headers + body.ljust(232, b"\0"))


def frame(source: str, destination: str, payload: bytes) -> bytes:
    return ethernet(ipv4(source, destination, 17, udp(4791, payload)))


def request(
    source: str, destination: str, comm_id: int = 1, port: int = 7001, mtu: int = 3, traffic_class: int = 0
) -> bytes:
    """A REQ for QP 0x11 with starting PSN 0x456. `mtu` is the wire's code: 3 is 1024 bytes."""
    body = struct.pack(">IIQ8sQ", comm_id, 0, 0x01060000 | port, GUID, 0)
    body += struct.pack(">4I", 0x11 << 8 | 1, 1, 20 << 3 | 1, 0x456 << 8 | 20 << 3 | 7)
    body += struct.pack(">HBBHH", 0xFFFF, mtu << 4 | 7, 3 << 4, 0xFFFF, 0xFFFF)
    body += packed("::ffff:" + source) + packed("::ffff:" + destination)
    body += struct.pack(">I4B", 0, traffic_class, 64, 0, 14 << 3) + bytes(44)
    return (
        body
        + struct.pack(">BBH", 0, 0x40, 5555)
        + packed(source).rjust(16, b"\0")
        + packed(destination).rjust(16, b"\0")
    )


def read_pcap(path: Path) -> list[Frame]:
    data, at, frames = path.read_bytes(), 24, []
    while at < len(data):
        seconds, micros, size, _ = struct.unpack_from("<4I", data, at)
        frames.append((seconds + micros / 1e6, data[at + 16 : at + 16 + size]))
        at += 16 + size
    return frames


def write_pcap(name: str, frames: Iterable[Frame], link: int = 1) -> str:
    records = (
        struct.pack("<4I", int(when), int(when % 1 * 1e6), len(data), len(data)) + data
        for when, data in frames
    )
    Path(name).write_bytes(struct.pack("<IHH4I", 0xA1B2C3D4, 2, 4, 0, 0, 262144, link) + b"".join(records))
    return name


def handshake() -> list[Frame]:
    """REQ, REP, RTU, DREQ and DREP between two kernels."""
    return read_pcap(CAPTURES / "linux-6.1-to-6.12.pcap")[:5]


def cepctl(*arguments: str, timeout: float = 20) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [os.environ["CEPCTL"], *arguments], capture_output=True, text=True, timeout=timeout, check=False
    )


def objects(text: str) -> list[Json]:
    return [json.loads(line) for line in text.splitlines()]


def decoded(file: str) -> list[str]:
    return [row["message"] for row in objects(cepctl("decode", file, "--json").stdout) if "message" in row]


def assert_decodes(file: str) -> None:
    """The file holds `handshake()` in another form, as tshark confirms."""
    assert (
        subprocess.run(["tshark", "-r", file], capture_output=True, check=True).stdout.count(b"CM: ") == 5
    ), "a bad case"
    assert decoded(file) == ["REQ", "REP", "RTU", "DREQ", "DREP"], cepctl("decode", file).stderr.strip()


def explained(file: str) -> list[Json]:
    return [row for row in objects(cepctl("explain", file, "--json").stdout) if row["type"] == "connection"]


def findings(connection: Json) -> set[str]:
    return {finding["name"] for finding in connection["findings"]}


@contextlib.contextmanager
def listening(*arguments: str) -> Iterator[Callable[[], list[Json]]]:
    """Runs `cepctl listen --json`, and gives a function that reads its events so far."""
    with open("events", "w", encoding="utf-8") as out:
        process = subprocess.Popen(
            [os.environ["CEPCTL"], "listen", *arguments, "--json"],
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
        )
    try:
        while not Path("events").read_text(encoding="utf-8"):
            assert process.poll() is None, "listen ended: " + process.communicate()[1].partition("\n")[0]
            time.sleep(0.05)
        yield lambda: objects(Path("events").read_text(encoding="utf-8"))
    finally:
        process.kill()
        process.wait()


def peer(address: str) -> socket.socket:
    """A socket that sends IP identification 0, as `with_icrc` assumes."""
    sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sock.setsockopt(socket.IPPROTO_IP, 10, 2)  # IP_MTU_DISCOVER: IP_PMTUDISC_DO
    sock.bind((address, 4791))
    sock.settimeout(3)
    return sock


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


def main(cases: list[Callable[[], None]]) -> None:
    """PROGRAM CEPCTL [CASE...] runs each case in a new folder and network namespace."""
    by_name = {case.__name__: case for case in cases}
    if name := os.environ.get("CASE"):
        ip("link set lo up")
        return by_name[name]()
    names, failed = sys.argv[2:] or list(by_name), []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            environment = {**os.environ, "CASE": name, "CEPCTL": os.path.abspath(sys.argv[1])}
            command = [
                "unshare",
                "--net",
                *([] if os.geteuid() == 0 else ["--map-root-user"]),
                sys.executable,
                "-B",
                os.path.abspath(sys.argv[0]),
            ]
            result = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, check=False
            )
        if result.returncode:
            failed.append(name)
            print(f"{name}: {result.stderr.strip()}")
    print(f"{len(names) - len(failed)}/{len(names)} cases hold", *failed, sep="; ")
    sys.exit(bool(failed))
