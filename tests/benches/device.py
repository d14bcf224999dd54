"""Times `Device` and `cepctl serve --soft` between the network namespaces `a` and `b`: device.py BUILD_FOLDER"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

BUILD = Path(sys.argv[1])
ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}
ROUNDS = 5
LOADS = [
    ("send", 64, 5000),
    ("write", 64, 50_000),
    ("send", 1 << 20, 50),
    ("write", 1 << 20, 200),
    ("read", 1 << 20, 200),
]


@contextlib.contextmanager
def running(side: str, *command: object) -> Iterator[None]:
    with subprocess.Popen(
        ["ip", "netns", "exec", side, *map(str, command)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            time.sleep(0.5)
            yield
        finally:
            process.terminate()


def output(*command: object) -> str:
    return subprocess.check_output(["ip", "netns", "exec", "a", *map(str, command)], text=True, timeout=120)


def on_device(program: list[object], load: str, size: int, count: int) -> float:
    with running("b", *program, ADDRESSES["b"]):
        return float(output(*program, *ADDRESSES.values(), load, size, count))


def on_servers(load: str, size: int, count: int, sleeps: bool) -> float:
    """Microseconds for each operation of perftest, which polls unless it `sleeps`."""
    program = ["ib_send_lat" if load == "send" else f"ib_{load}_bw", "-R", "-F", "-s", size, "-n", count]
    program += ["-e"] if sleeps else []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for side, address in ADDRESSES.items():
            stack.enter_context(
                running(side, BUILD / "cepctl", "serve", "--soft", address, "--socket", f"{folder}/{side}")
            )
        run = {
            side: [BUILD / "cepctl", "run", "--socket", f"{folder}/{side}", "--", *program]
            for side in ADDRESSES
        }
        with running("b", *run["b"]):
            lines = output(*run["a"], ADDRESSES["b"]).splitlines()
    (figures,) = (line.split() for line in lines if line.split()[:2] == [str(size), str(count)])
    # Latency is the mean of half a round trip, and bandwidth is in MiB a second.
    return 2 * float(figures[5]) if load == "send" else size / (float(figures[3]) * 1.048576)


print("| Load | Bytes | `serve --soft` | `Device` in Rust | In Python |\n|---|--:|--:|--:|--:|")
for load, size, count in LOADS:
    rounds = [
        [
            on_servers(load, size, count, sleeps=False),
            # perftest's WRITE cannot sleep.
            on_servers(load, size, count, sleeps=True) if load != "write" else float("inf"),
            on_device([BUILD / "examples/device-load"], load, size, count),
            on_device([sys.executable, Path(__file__).with_name("device_load.py")], load, size, count),
        ]
        for _ in range(ROUNDS)
    ]
    polling, sleeping, rust, python = map(statistics.median, zip(*rounds, strict=True))
    cells = " | ".join(f"{figure:,.1f} µs" for figure in (min(polling, sleeping), rust, python))
    print(f"| {load.upper()} | {size:,} | {cells} |", flush=True)
