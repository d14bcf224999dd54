"""A server, and cases that run under it."""

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path


def serve(
    host: str = "127.0.0.1", name: str = "cm.sock", before: tuple[str, ...] = ()
) -> subprocess.Popen[bytes]:
    """Starts a server in the current folder, and points this process at it."""
    os.environ["CEPCTL_SOCKET"] = os.path.abspath(name)
    command = [*before, os.environ["CEPCTL"], "serve", host, "--via", "udp"]
    server = subprocess.Popen(
        ["setpriv", "--pdeathsig", "KILL", *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while not Path(name).exists():
        assert server.poll() is None, "the server ended"
        time.sleep(0.02)
    return server


def served(case: Callable[[], None]) -> Callable[[], None]:
    """Makes a case run under `cepctl run`. SERVER_PID names its server, which has 1,024 descriptors."""

    @functools.wraps(case)
    def outside() -> None:
        if "SERVER_PID" in os.environ:
            return case()
        os.environ["SERVER_PID"] = str(serve(before=("prlimit", "--nofile=1024")).pid)
        status = subprocess.call(
            [
                "timeout",
                "-s",
                "KILL",
                "20",
                os.environ["CEPCTL"],
                "run",
                "--",
                sys.executable,
                "-B",
                sys.argv[0],
            ]
        )
        sys.exit(status if status in (0, 1) else f"the program hung or was killed: {status}")

    return outside
