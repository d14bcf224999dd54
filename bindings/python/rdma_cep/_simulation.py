"""Work that ends later, and a wire that carries it to its end on simulated time."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from ._values import Data, Error, to_bytes

T = TypeVar("T")
# Each node takes the next seed. So a program repeats itself, and yet a design sees no node's IDs again in the next.
SEEDS = itertools.count(1)


class Pending(Generic[T]):
    """The result of some work. Go on stepping its host until it is `done`."""

    def __init__(self) -> None:
        self._values: list[T] = []
        self._error: Exception | None = None

    @property
    def done(self) -> bool:
        return bool(self._values) or self._error is not None

    def result(self) -> T:
        """Gives the result, or raises the failure."""
        if not self._values:
            raise self._error or Error("the work is not done: go on stepping until it is")
        return self._values[0]

    def _succeed(self, value: T) -> None:
        self._values.append(value)

    def _fail(self, error: Exception) -> None:
        self._error = error


class Node(Protocol):
    """One end of a `Wire`: a `Host`, a `Check`, or your model of a design. Times are nanoseconds."""

    @property
    def deadline(self) -> int | None:
        """When it next needs a step, if nothing arrives first."""

    def step(self, now: int, received: Sequence[bytes], /) -> Iterable[Data]:
        """Takes what has arrived, and gives what is to be sent."""


class Wire:
    """Joins two nodes, and jumps from one moment at which something happens to the next.

    Each packet or frame takes `latency` nanoseconds. It is lost if `lose` gives true for it.
    """

    def __init__(
        self, one: Node, other: Node, *, latency: int = 1000, lose: Callable[[bytes], bool] | None = None
    ) -> None:
        self.now = 0
        self._nodes, self._latency, self._lose = (one, other), max(latency, 1), lose
        self._towards: tuple[deque[tuple[int, bytes]], ...] = deque(), deque()

    def run(self, work: Pending[T], timeout: float = 3600) -> T:
        """Runs until `work` is done, and gives its result. `timeout` is in simulated seconds."""
        end = self.now + int(timeout * 1e9)
        self._step()
        while not work.done:
            times = [node.deadline for node in self._nodes] + [
                queue[0][0] for queue in self._towards if queue
            ]
            soonest = min((time for time in times if time is not None), default=None)
            if soonest is None:
                raise TimeoutError("the work cannot end: no packet is under way, and no timer runs")
            if soonest > end:
                raise TimeoutError(f"the work did not end in {timeout} s of simulated time")
            self.now = max(soonest, self.now + 1)
            self._step()
        return work.result()

    def _step(self) -> None:
        for node, incoming, outgoing in zip(self._nodes, self._towards, reversed(self._towards), strict=True):
            received = []
            while incoming and incoming[0][0] <= self.now:
                received.append(incoming.popleft()[1])
            for data in map(to_bytes, node.step(self.now, received)):
                if not (self._lose and self._lose(data)):
                    outgoing.append((self.now + self._latency, data))
