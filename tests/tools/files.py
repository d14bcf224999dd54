"""No command loses a user's file, or takes memory without bound: files.py CEPCTL [CASE...]"""

import os
import resource
import struct
import subprocess
import zlib
from pathlib import Path

import kit


def shell(script: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        script.replace("cepctl", os.environ["CEPCTL"]),
        shell=True,
        capture_output=True,
        text=True,
        timeout=30,
        check=False,
    )


def assert_survives(script: str, status: int) -> None:
    """Whatever the command makes of a.pcap, its 3,000 messages are there afterwards."""
    kit.write_pcap("a.pcap", [(n + when % 1, data) for n in range(600) for when, data in kit.handshake()])
    assert (result := shell(script)).returncode == status, result
    assert not list(Path().glob(".*")), "a temporary file is left"
    assert (left := len(kit.decoded("a.pcap"))) == 3000, f"{left} of 3,000 messages are left"


def output_names_the_input() -> None:
    assert_survives("cepctl explain a.pcap --svg a.pcap", 2)
    assert_survives("ln -s a.pcap soft; cepctl explain a.pcap --svg soft", 2)
    assert_survives("ln a.pcap hard; cepctl explain hard --svg ./a.pcap", 2)
    assert_survives("cepctl explain --svg a.pcap <a.pcap", 2)
    assert_survives("cepctl decode a.pcap >>a.pcap", 2)
    assert_survives("cepctl encode a.pcap --pcap a.pcap", 2)
    assert_survives("cepctl check 127.0.0.1:7471 --pcap a.pcap --junit ./a.pcap", 2)


def a_failed_output_keeps_the_old_file() -> None:
    assert_survives(
        "{ cepctl decode --json a.pcap | head -n 5; echo rubbish; } | cepctl encode --pcap a.pcap", 1
    )


def an_output_keeps_its_link_and_its_mode() -> None:
    kit.write_pcap("a.pcap", kit.handshake())
    shell("touch old.svg; chmod 640 old.svg; ln -s old.svg link.svg; cepctl explain a.pcap --svg link.svg")
    assert Path("link.svg").is_symlink() and Path("old.svg").stat().st_mode & 0o777 == 0o640
    assert (
        "<svg" in Path("old.svg").read_text()
        and "<svg" in shell("cepctl explain a.pcap --svg /dev/stdout").stdout
    )


def edited_in_place_through_a_pipe() -> None:
    assert_survives("cepctl decode --json a.pcap | cepctl encode --pcap a.pcap", 0)


def failed_start_keeps_the_last_recording() -> None:
    assert_survives("cepctl listen 127.0.0.1:7471 --metrics 192.0.2.9:9000 --pcap a.pcap", 1)
    assert_survives(
        "cepctl listen 0.0.0.0:7471 --via udp --service-id 5 --metrics 192.0.2.9:9000 --pcap a.pcap", 1
    )
    assert_survives("cepctl connect 192.0.2.9:7471 --from 127.0.0.1 --pcap a.pcap", 1)
    assert_survives("cepctl bench 192.0.2.9:7471 --from 127.0.0.1 --pcap a.pcap", 1)
    assert_survives("cepctl check 192.0.2.9:7471 --from 127.0.0.1 --pcap a.pcap", 1)
    assert_survives("cepctl serve 127.0.0.1 --via udp --socket /proc/cm.sock --pcap a.pcap", 1)


def zstd_with_a_huge_window() -> None:
    """A file of 368 KB names a window of 2 GiB. Under a cap of 1 GiB it is refused in words."""
    head = Path(kit.write_pcap("head", kit.handshake())).read_bytes()

    def block(kind, size, last=0):
        return struct.pack("<I", size << 3 | kind << 1 | last)[:3]

    record = block(0, 16) + struct.pack("<4I", 9, 0, 65000, 65000) + block(1, 65000) + b"\0"
    Path("a.zst").write_bytes(
        b"\x28\xb5\x2f\xfd\0\xa8" + block(0, len(head)) + head + record * 16000 + block(0, 0, 1)
    )
    result = shell("ulimit -v 1048576; exec cepctl explain a.zst")
    assert result.returncode == 1 and "unpack it first" in result.stderr, result


def xz_with_a_huge_window() -> None:
    packed = bytearray(
        subprocess.check_output(["xz", "-T1", "-c", kit.write_pcap("a.pcap", kit.handshake())])
    )
    # The first block's header names a dictionary of 3 GiB, and has a checksum.
    packed[16] = 39
    packed[20:24] = struct.pack("<I", zlib.crc32(packed[12:20]))
    Path("a.xz").write_bytes(packed)
    result = shell("ulimit -v 1048576; exec cepctl explain a.xz")
    assert result.returncode == 1 and "unpack it first" in result.stderr, result


def explain_keeps_to_its_bound() -> None:
    """Every message brings new IDs, a new QP and a new PSN, and so adds to each of the tables."""
    [(_, req), (_, rep), *_] = kit.handshake()
    mad = len(req) - 260
    with subprocess.Popen([os.environ["CEPCTL"], "explain", "--limit", "1"], stdin=-1, stdout=-1) as explain:
        explain.stdin.write(Path(kit.write_pcap("head", [])).read_bytes())
        for number in range(2_200_000):
            own, story = struct.pack(">I", number + 1), struct.pack(">I", number % 200_000 + 1)
            if number < 200_000:
                frame = req[: mad + 24] + story + req[mad + 28 :]
            else:
                frame = rep[: mad + 24] + own + story + bytes(4) + (own[1:] + bytes(5)) * 2 + rep[mad + 52 :]
            explain.stdin.write(struct.pack("<4I", number, 0, len(frame), len(frame)) + frame)
        summary = explain.communicate()[0]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    assert peak < 600 and b"left out to bound memory" in summary, f"{peak} MiB: {summary[:500]}"


def zstd_that_begins_with_a_skippable_frame() -> None:
    """pzstd writes such files."""
    packed = subprocess.check_output(["zstd", "-c", kit.write_pcap("a.pcap", kit.handshake())])
    Path("a.zst").write_bytes(b"\x50\x2a\x4d\x18\4\0\0\0" + struct.pack("<I", len(packed)) + packed)
    assert len(kit.decoded("a.zst")) == 5, kit.cepctl("decode", "a.zst").stderr.strip()


kit.main(
    [
        output_names_the_input,
        edited_in_place_through_a_pipe,
        failed_start_keeps_the_last_recording,
        zstd_with_a_huge_window,
        zstd_that_begins_with_a_skippable_frame,
        a_failed_output_keeps_the_old_file,
        an_output_keeps_its_link_and_its_mode,
        xz_with_a_huge_window,
        explain_keeps_to_its_bound,
    ]
)
