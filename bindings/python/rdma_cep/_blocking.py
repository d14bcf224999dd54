"""The endpoint, for callers that block."""

from __future__ import annotations

import contextlib
import math
import time
from typing import TYPE_CHECKING, TypeVar

from . import _native
from ._handles import BaseEndpoint, BaseListener, Peer
from ._values import AcceptOptions, Address, Closed, ConnectOptions, host_and_port

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
# Python handles a signal only between two of these.
_SLICE_SECONDS = 0.05


def _wait(wait: _native.Wait[T], timeout: float | None = None) -> T:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    try:
        while True:
            left = max(deadline - time.monotonic(), 0)
            if results := wait.block(min(left, _SLICE_SECONDS)):
                return results[0]
            if left == 0:
                raise TimeoutError(f"nothing came in {timeout} s")
    finally:
        wait.cancel()


class Connection(Peer[_native.Connection]):
    """A connection that came up."""

    def disconnect(self, timeout: float | None = None) -> None:
        """Disconnects, and waits for the peer to answer."""
        _wait(self._native.disconnect(), timeout)

    def wait_closed(self, timeout: float | None = None) -> None:
        """Waits until either side disconnects."""
        _wait(self._native.disconnected(), timeout)


class Request(Peer[_native.Request]):
    """A peer's request to connect."""

    def accept(self, qpn: int, pdata: bytes = b"", **options: Unpack[AcceptOptions]) -> Connection:
        """Accepts, and waits for the peer to confirm. Ready the QP first."""
        return Connection(_wait(self._native.accept(qpn, pdata, dict(options))))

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

    def request(self, timeout: float | None = None) -> Request:
        """Waits for the next, or raises `TimeoutError`."""
        return Request(_wait(self._native.request(), timeout))


class Endpoint(BaseEndpoint):
    """A connection manager that runs in the background."""

    def listen(self, address: Address) -> Listener:
        """The host may be a wildcard, and port 0 takes a free port."""
        return Listener(self._native.listen(host_and_port(address)))

    def connect(
        self, address: Address, qpn: int, pdata: bytes = b"", **options: Unpack[ConnectOptions]
    ) -> Connection:
        """Connects, or raises a `ConnectError`."""
        wait = self._native.connect(host_and_port(address), qpn, pdata, dict(options))
        return Connection(_wait(wait))

    def start_connect(
        self, address: Address, qpn: int, pdata: bytes = b"", **options: Unpack[ConnectOptions]
    ) -> Reply:
        """Connects as far as the peer's reply, so that a QP can be readied before the confirm."""
        wait = self._native.start_connect(host_and_port(address), qpn, pdata, dict(options))
        return Reply(_wait(wait))

    def close(self) -> None:
        """Rejects or disconnects everything, and frees the port. It waits briefly for the peers."""
        with contextlib.suppress(TimeoutError, Closed):
            _wait(self._native.close())

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
