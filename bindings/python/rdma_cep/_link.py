"""One connection of a `Host`, and its QP."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from . import _native
from ._simulation import Pending
from ._values import Data, QpAttrs, Why, WorkError, to_bytes

T = TypeVar("T")
# With so many messages unread, the next draws an RNR NAK.
_MAX_UNREAD = 1024


@dataclass(frozen=True)
class Received:
    """A SEND of the peer, or with no `data` its WRITE with immediate data."""

    data: bytes
    immediate: int | None


class Queue(Generic[T]):
    """Hands out values in order, to those who ask before or after they come."""

    def __init__(self) -> None:
        self.values: deque[T] = deque()
        self.takers: deque[Pending[T]] = deque()

    def put(self, value: T) -> None:
        if self.takers:
            self.takers.popleft()._succeed(value)
        else:
            self.values.append(value)

    def take(self) -> Pending[T]:
        pending = Pending[T]()
        self.takers.append(pending)
        if self.values:
            self.put(self.values.popleft())
        return pending


class Link:
    """A connection with a QP. `pdata` is what the peer sent, and `qpn` and `attrs` are our QP's.

    Work is sent at the host's next step. If it fails, its `result` raises a `WorkError`.
    """

    def __init__(
        self,
        qp: _native.Qp,
        qpn: int,
        attrs: QpAttrs,
        peer: tuple[str, int],
        pdata: bytes,
        disconnect: Callable[[], None],
    ) -> None:
        self.qpn, self.attrs, self.peer, self.pdata = qpn, attrs, peer, pdata
        self.closed = Pending[Why | None]()
        self._qp, self._disconnect, self._ids = qp, disconnect, itertools.count(1)
        self._work: dict[int, Pending[bytes]] = {}
        self._inbox = Queue[Received]()

    def write(self, address: int, rkey: int, data: Data, *, immediate: int | None = None) -> Pending[bytes]:
        """Writes to the peer's memory."""
        return self._post(lambda id: self._qp.write(id, address, rkey, to_bytes(data), immediate))

    def read(self, address: int, rkey: int, size: int) -> Pending[bytes]:
        """Reads the peer's memory."""
        return self._post(lambda id: self._qp.read(id, address, rkey, size))

    def send(self, data: Data, *, immediate: int | None = None) -> Pending[bytes]:
        return self._post(lambda id: self._qp.send(id, to_bytes(data), immediate))

    def receive(self) -> Pending[Received]:
        """The peer's next message. One may come before this is called."""
        pending = self._inbox.take()
        self._fail_receives()
        return pending

    def disconnect(self) -> Pending[Why | None]:
        """Stops the QP, disconnects, and gives `closed`, which is done when either side has ended the connection."""
        self._qp.stop()
        self._disconnect()
        return self.closed

    def _post(self, post: Callable[[int], None]) -> Pending[bytes]:
        pending, id = Pending[bytes](), next(self._ids)
        if failure := self._qp.failure():
            pending._fail(WorkError(failure))
        else:
            post(id)
            self._work[id] = pending
        return pending

    def _handle_packet(self, now: int, packet: bytes) -> None:
        self._qp.handle_packet(now, packet, len(self._inbox.values) < _MAX_UNREAD)

    def _run(self, now: int) -> list[bytes]:
        packets, ended = self._qp.run(now)
        for id, data, immediate, failure in ended:
            if id and failure:
                self._work.pop(id)._fail(WorkError(failure))
            elif id:
                self._work.pop(id)._succeed(data)
            elif not failure:
                self._inbox.put(Received(data, immediate))
        self._fail_receives()
        return packets

    def _fail_receives(self) -> None:
        while self._inbox.takers and (failure := self._qp.failure()):
            self._inbox.takers.popleft()._fail(WorkError(failure))
