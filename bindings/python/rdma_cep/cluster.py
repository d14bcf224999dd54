"""A cluster of software RDMA devices for a test, with unmodified programs on its hosts.

This drives the `cepctl` command, which is installed apart from this package.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ._values import Error

Word = str | os.PathLike[str]

# How many seconds cepctl gets to answer a question, and to end.
_PATIENCE = 30.0
# The cluster lives as long as this command, which ends with its input, also when we are killed.
_HOLDER = 'echo "$CEPCTL_SOCKET"; read -r _; true'
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}


class ClusterError(Error):
    """`cepctl` is missing, has refused an order or has found a mistake, or a program has crashed unseen."""


@dataclass(frozen=True)
class _Program:
    host: int
    name: str
    process: subprocess.Popen[str]

    def end(self) -> int | None:
        """Its status if it has ended, as `returncode` gives it. The process is not waited for."""
        if self.process.returncode is not None:
            return self.process.returncode
        ended = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


class Cluster:
    """`hosts` hosts with `devices` devices each. `close` ends them, and the programs that still run.

    `options` are more flags of `cepctl run --soft`, such as `["--strict"]`. The command is `cepctl` if
    that is given, then the variable `CEPCTL`, then the one that its wheel has installed for this Python,
    and then the one in `PATH`.
    """

    def __init__(
        self, hosts: int = 2, devices: int = 1, options: Sequence[Word] = (), cepctl: Word | None = None
    ) -> None:
        if isinstance(options, str):
            raise TypeError(f"options is a string: give a list of words, such as {options.split()}")
        wanted = os.fspath(cepctl or os.environ.get("CEPCTL") or _cepctl_of_wheel() or "cepctl")
        found = shutil.which(wanted)
        if found is None:
            raise ClusterError(f"there is no program {wanted!r}: install cepctl, or set CEPCTL to its path")
        self._cepctl = os.path.abspath(found)
        self._programs: list[_Program] = []
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        size = [f"--hosts={hosts}", f"--devices={devices}"]
        self._server = subprocess.Popen(
            [self._cepctl, "run", "--soft", *size, *options, "--", "sh", "-c", _HOLDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )
        assert self._server.stdout is not None
        self._socket = self._server.stdout.readline().rstrip("\n")
        if not self._socket:
            raise ClusterError(f"the cluster did not start: {self._stop()}")
        self.devices = devices
        """How many devices each host has."""
        self.hosts = tuple(ClusterHost(self, number) for number in range(1, hosts + 1))
        """The hosts, of which the first has the number 1."""

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def inject(self, *rules: str) -> None:
        """Puts faults in force, such as `"drop:cm/1-2"`. They are so when this returns."""
        self._ask("inject", "--", *rules)

    def clear(self, *rules: str) -> None:
        """Takes these faults away, or with none, all."""
        self._ask("inject", "--clear", "--", *rules)

    @contextlib.contextmanager
    def fault(self, rule: str, *more: str) -> Iterator[None]:
        """Holds faults for a `with` block."""
        self.inject(rule, *more)
        try:
            yield
        finally:
            self.clear(rule, *more)

    def status(self) -> list[dict[str, Any]]:
        """The listeners, connections and QPs of all hosts, as `cepctl status --json` gives them."""
        return [json.loads(line) for line in self._ask("status", "--json").splitlines()]

    def close(self) -> None:
        """Kills the programs that still run, ends the cluster, and prints its log.

        It raises if a program has crashed that nobody waited for, and warns of each fault that never fired.
        """
        if self._log.closed:
            return
        crashes = [
            f"{program.name} on host {program.host} has crashed with {signal.Signals(-status).name}"
            for program in self._programs
            if program.process.returncode is None and -(status := program.end() or 0) in _CRASHES
        ]
        for program in self._programs:
            _kill(program.process)
        log = self._stop()
        if crashes:
            raise ClusterError("\n".join([*crashes, log]))
        if self._server.returncode:
            raise ClusterError(f"the cluster ended with status {self._server.returncode}: {log}")
        print(log, file=sys.stderr)
        for line in log.splitlines():
            if " never fired: " in line:
                warnings.warn(line, RuntimeWarning, stacklevel=2)

    def _stop(self) -> str:
        """Ends the server, and gives its log."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.communicate(timeout=_PATIENCE)
        _kill(self._server)
        with self._log:
            self._log.seek(0)
            return self._log.read().strip()

    def _command(self, name: str, *arguments: Word) -> list[Word]:
        if self._log.closed:
            raise ClusterError("the cluster is closed")
        return [self._cepctl, name, "--socket", self._socket, *arguments]

    def _ask(self, name: str, *arguments: str) -> str:
        command = self._command(name, *arguments)
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE, check=False)
        if answer.returncode:
            raise ClusterError(answer.stderr.strip())
        return answer.stdout

    def _start(self, host: int, command: Sequence[Word], options: dict[str, Any]) -> subprocess.Popen[str]:
        options = {"stdin": subprocess.DEVNULL, "text": True, "errors": "replace", **options}
        line = self._command("on", str(host), "--", *command)
        program = subprocess.Popen(line, start_new_session=True, **options)
        self._programs.append(_Program(host, os.fspath(command[0]), program))
        return program


@dataclass(frozen=True)
class ClusterHost:
    """One host of a `Cluster`."""

    cluster: Cluster
    number: int

    def address(self, device: int = 0) -> str:
        """The address of this host's device, of which the first has the number 0."""
        if not 0 <= device < self.cluster.devices:
            raise ValueError(f"there is no device {device}: the last is {self.cluster.devices - 1}")
        return f"127.1.{device}.{self.number}"

    def start(self, *command: Word, **options: Any) -> subprocess.Popen[str]:
        """Starts a program here. `options` are those of `subprocess.Popen`."""
        return self.cluster._start(self.number, command, options)

    def run(self, *command: Word, timeout: float = 60, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs a program here to its end, and gives its status and its output.

        After `timeout` seconds, it kills the program and raises `subprocess.TimeoutExpired`.
        """
        program = self.start(*command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options})
        try:
            stdout, stderr = program.communicate(timeout=timeout)
        finally:
            _kill(program)
        return subprocess.CompletedProcess(command, program.returncode, stdout, stderr)

    def wait_listening(self, port: int | None = None, timeout: float = 10) -> None:
        """Waits until a program here listens on this port of the CM, or with none, on any."""

        def is_it(row: dict[str, Any]) -> bool:
            is_listener = (row.get("state"), row.get("host", 1)) == ("listening", self.number)
            return is_listener and (port is None or row["local"].endswith(f":{port}"))

        programs = [program for program in self.cluster._programs if program.host == self.number]
        end = time.monotonic() + timeout
        while not any(map(is_it, self.cluster.status())):
            # A program that has succeeded may have left a child that will listen.
            if programs and all(program.end() and program.process.returncode is None for program in programs):
                ends = ", ".join(f"{it.name} has ended with status {it.end()}" for it in programs)
                raise ClusterError(f"nothing will listen on host {self.number}: {ends}")
            if time.monotonic() > end:
                where = f"host {self.number}" + ("" if port is None else f", port {port},")
                raise TimeoutError(f"nothing listens on {where} after {timeout} s: see the server's output")
            time.sleep(0.01)


def _cepctl_of_wheel() -> str | None:
    """The path of the wheel's program, which is not in `PATH` unless its environment is activated."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("cepctl") or ():
            if file.name == "cepctl":
                return shutil.which(str(file.locate()))
    return None


def _kill(program: subprocess.Popen[str]) -> None:
    """Kills a program's process group. Its ID stays the program's own only until that is waited for."""
    if program.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        program.wait()
    for stream in program.stdin, program.stdout, program.stderr:
        if stream is not None:
            with contextlib.suppress(BrokenPipeError):
                stream.close()
