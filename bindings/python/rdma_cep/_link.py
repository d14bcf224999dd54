"""One connection of a `Host`, and its QP."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from . import _native
from ._simulation import Pending
from ._values import Access, Data, QpAttrs, Received, Why, WorkError, old_value, to_bytes

T = TypeVar("T")
# Gives posted work its bytes, or why it has failed.
Completion = Callable[[bytes, str | None], None]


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


class Shared:
    """What a host shares with its links and requests."""

    def __init__(self, stack: _native.Stack) -> None:
        self.stack = stack
        # A call that needs the time waits for the next step.
        self.calls: deque[Callable[[int], None]] = deque()
        self.completions: dict[int, Completion] = {}


class Link:
    """A connection with a QP. `pdata` is what the peer sent, and `qpn` and `attrs` are our QP's.

    Work is sent at the host's next step. If it fails, its `result` raises a `WorkError`.
    """

    def __init__(self, shared: Shared, id: int, qpn: int, attrs: QpAttrs) -> None:
        self.qpn, self.attrs = qpn, attrs
        self.peer, self.pdata = shared.stack.peer(id)
        self.closed = Pending[Why | None]()
        self._shared, self._id, self._inbox = shared, id, Queue[Received]()
        # Why the QP has stopped, once all its messages are in the inbox.
        self._failure: WorkError | None = None

    def write(self, address: int, rkey: int, data: Data, *, immediate: int | None = None) -> Pending[bytes]:
        """Writes to the peer's memory."""
        return self._post(_native.Work.write((address, rkey), to_bytes(data), immediate), bytes)

    def read(self, address: int, rkey: int, size: int) -> Pending[bytes]:
        """Reads the peer's memory."""
        return self._post(_native.Work.read((address, rkey), size), bytes)

    def send(
        self, data: Data, *, immediate: int | None = None, invalidate: int | None = None
    ) -> Pending[bytes]:
        """Sends a message, which may also `invalidate` the peer's window with that key."""
        return self._post(_native.Work.send(to_bytes(data), immediate, invalidate), bytes)

    def fetch_add(self, address: int, rkey: int, add: int) -> Pending[int]:
        """Adds to 8 aligned bytes of the peer's memory, and gives their old value."""
        return self._post(_native.Work.fetch_add((address, rkey), add), old_value)

    def compare_swap(self, address: int, rkey: int, compare: int, swap: int) -> Pending[int]:
        """Replaces 8 aligned bytes of the peer's memory if they are `compare`, and gives their old value."""
        return self._post(_native.Work.compare_swap((address, rkey), compare, swap), old_value)

    def receive(self) -> Pending[Received]:
        """The peer's next message. One may come before this is called."""
        pending = self._inbox.take()
        self._serve_receives()
        return pending

    def expose(self, rkey: int, address: int, size: int, access: Access) -> int:
        """Opens a window on some bytes of a region for this peer alone, and gives its key. Its addresses count from 0."""
        return self._shared.stack.expose(self._id, rkey, address, address + size, access)

    def invalidate(self, key: int) -> None:
        """Closes a window."""
        self._shared.stack.invalidate(self._id, key)

    def disconnect(self) -> Pending[Why | None]:
        """Stops the QP, disconnects, and gives `closed`, which is done when either side has ended the connection."""

        def disconnect(now: int) -> None:
            if not self.closed.done:
                self._shared.stack.disconnect(now, self._id)

        self._shared.calls.append(disconnect)
        return self.closed

    def _post(self, work: _native.Work, convert: Callable[[bytes], T]) -> Pending[T]:
        pending = Pending[T]()

        def complete(data: bytes, failure: str | None) -> None:
            if failure:
                pending._fail(WorkError(failure))
            else:
                pending._succeed(convert(data))

        try:
            if self._failure:
                raise self._failure
            self._shared.completions[self._shared.stack.post(self._id, work)] = complete
        except WorkError as error:
            pending._fail(error)
        return pending

    def _serve_receives(self, *, is_ending: bool = False) -> None:
        """Messages stay in the stack until they are asked for, since it makes a peer wait while many are unread."""
        try:
            while (is_ending or self._inbox.takers) and not self._failure:
                if not (message := self._shared.stack.receive(self._id)):
                    return
                self._inbox.put(Received(*message))
        except WorkError as error:
            self._failure = error
        while self._failure and self._inbox.takers:
            self._inbox.takers.popleft()._fail(self._failure)
