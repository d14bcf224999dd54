"""The endpoint, for asyncio. Cancelling a task withdraws the connect that it awaits."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakKeyDictionary

from . import _native
from ._handles import BaseEndpoint, BaseListener, Peer
from ._values import AcceptOptions, Address, Closed, ConnectOptions, host_and_port

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Connection", "Endpoint", "Listener", "Reply", "Request"]
T = TypeVar("T")


class _Sleepers:
    """All the waits of one event loop, behind one descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = _native.Notifier()
        self.events: dict[int, asyncio.Event] = {}
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for key in self.notifier.take():
            if event := self.events.get(key):
                event.set()


_sleepers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers] = WeakKeyDictionary()


async def _wait(wait: _native.Wait[T], timeout: float | None = None) -> T:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    sleepers = _sleepers.get(loop) or _sleepers.setdefault(loop, _Sleepers(loop))
    sleepers.events[id(woken)] = woken
    timer = None if timeout is None else loop.call_later(timeout, woken.set)
    try:
        while not (results := wait.poll(sleepers.notifier, id(woken))):
            # A timer may run a clock's tick early.
            if timer and loop.time() + 0.001 >= timer.when():
                raise TimeoutError(f"nothing came in {timeout} s")
            await woken.wait()
            woken.clear()
        return results[0]
    finally:
        del sleepers.events[id(woken)]
        wait.cancel()
        if timer:
            timer.cancel()


class Connection(Peer[_native.Connection]):
    """A connection that came up."""

    async def disconnect(self, timeout: float | None = None) -> None:
        """Disconnects, and waits for the peer to answer."""
        await _wait(self._native.disconnect(), timeout)

    async def wait_closed(self, timeout: float | None = None) -> None:
        """Waits until either side disconnects."""
        await _wait(self._native.disconnected(), timeout)


class Request(Peer[_native.Request]):
    """A peer's request to connect."""

    async def accept(self, qpn: int, pdata: bytes = b"", **options: Unpack[AcceptOptions]) -> Connection:
        """Accepts, and waits for the peer to confirm. Ready the QP first."""
        return Connection(await _wait(self._native.accept(qpn, pdata, dict(options))))

    def reject(self, pdata: bytes = b"") -> None:
        self._native.reject(pdata)


class Reply(Peer[_native.Reply]):
    """A peer's acceptance of our request."""

    def confirm(self) -> Connection:
        return Connection(self._native.confirm())

    def reject(self, pdata: bytes = b"") -> None:
        self._native.reject(pdata)


class Listener(BaseListener):
    """Takes requests on `address`."""

    async def request(self, timeout: float | None = None) -> Request:
        """Waits for the next, or raises `TimeoutError`."""
        return Request(await _wait(self._native.request(), timeout))


class Endpoint(BaseEndpoint):
    """A connection manager that runs in the background."""

    def listen(self, address: Address) -> Listener:
        """The host may be a wildcard, and port 0 takes a free port."""
        return Listener(self._native.listen(host_and_port(address)))

    async def connect(
        self, address: Address, qpn: int, pdata: bytes = b"", **options: Unpack[ConnectOptions]
    ) -> Connection:
        """Connects, or raises a `ConnectError`."""
        wait = self._native.connect(host_and_port(address), qpn, pdata, dict(options))
        return Connection(await _wait(wait))

    async def start_connect(
        self, address: Address, qpn: int, pdata: bytes = b"", **options: Unpack[ConnectOptions]
    ) -> Reply:
        """Connects as far as the peer's reply, so that a QP can be readied before the confirm."""
        wait = self._native.start_connect(host_and_port(address), qpn, pdata, dict(options))
        return Reply(await _wait(wait))

    async def close(self) -> None:
        """Rejects or disconnects everything, and frees the port. It waits briefly for the peers."""
        with contextlib.suppress(TimeoutError, Closed):
            await _wait(self._native.close())

    async def __aenter__(self) -> Endpoint:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
