"""The cases of `cepctl check`, against a design on simulated time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from . import _native
from ._ethernet import Ethernet, Path, Port
from ._simulation import SEEDS, Pending
from ._values import Address, Data, host_and_port, to_bytes

Result = Literal["pass", "fail", "skip"]


@dataclass(frozen=True)
class Verdict:
    """How a case ended. `detail` says what went wrong, or why the case could prove nothing."""

    case: str
    result: Result
    rule: str
    detail: str


class Check(Pending[list[Verdict]]):
    """Tests a design's CM from our address `own`. Step it until it is `done`, and `result` has the verdicts.

    The design listens on the address `peer`. To test a client, give the `port` that it keeps connecting to instead.
    `reset` is called before each case. The design's timers take `time_scale` times as long as the protocol says,
    and each answer may take `timeout` seconds, by default 5 times the scale. `dropped` is as for a `Host`.
    """

    LISTENER_CASES = tuple(_native.cases(False))
    CLIENT_CASES = tuple(_native.cases(True))

    def __init__(
        self,
        own: str | Ethernet,
        peer: Address | None = None,
        *,
        port: int | None = None,
        cases: Iterable[str] = (),
        reset: Callable[[], object] | None = None,
        time_scale: float = 1,
        timeout: float | None = None,
        pdata: Data = b"",
        pcap: Path | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if (peer is None) == (port is None):
            raise ValueError("give either the address of a listener as peer, or a port for a client")
        ip, names = (
            own if isinstance(own, str) else own.ip,
            [cases] if isinstance(cases, str) else list(cases),
        )
        address, local = ((ip, port or 0), None) if peer is None else (host_and_port(peer), ip)
        times = 5 * time_scale if timeout is None else timeout, time_scale
        self._native = _native.Check(
            address, local, names, times, to_bytes(pdata), next(SEEDS) if seed is None else seed
        )
        self._port, self._reset, self._now = Port(own, pcap), reset, 0
        self.dropped = self._port.dropped
        self.verdicts: list[Verdict] = []

    @property
    def deadline(self) -> int | None:
        """When it next needs a step, if nothing arrives first."""
        due = self._native.deadline()
        return self._now if due is None and not self.done else due

    def step(self, now: int, received: Iterable[Data] = ()) -> list[bytes]:
        """Takes what the design has sent, and gives what is to be sent to it."""
        self._now = now
        # A case's last packets leave in one step, and the reset comes in the next.
        is_between_cases = self._native.next_case() is not None
        latest = self.dropped[-1] if self.dropped else None
        packets = self._port.receive(now, received)
        if self.dropped and self.dropped[-1] is not latest:
            self._native.note_dropped(str(self.dropped[-1]))
        for packet in packets:
            self._native.handle_packet(now, packet)
        if is_between_cases:
            if self._reset:
                self._reset()
            self._native.begin(now, self._reset is not None)
        self._native.handle_timeout(now)
        self.verdicts += [Verdict(*fields) for fields in self._native.verdicts()]
        if not (self.done or self._native.next_case()) and self._native.deadline() is None:
            self._succeed(self.verdicts)
        return self._port.send(now, self._native.packets())
