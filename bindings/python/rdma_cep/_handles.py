"""What the blocking classes and those of asyncio share: all that does not wait."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from . import _native
from ._values import QpAttrs, Settings

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Native = TypeVar("Native", _native.Request, _native.Reply, _native.Connection)


class BaseEndpoint:
    def __init__(
        self,
        host: str = "::",
        *,
        via: Literal["udp", "umad"] = "udp",
        udp_port: int = 4791,
        pkey: int | None = None,
        pcap: str | os.PathLike[str] | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        """Opens UDP port `udp_port` of the local address `host`, or the RDMA port that has it."""
        self._native = _native.Endpoint(host, via, udp_port, pkey, pcap, dict(settings))

    def counters(self) -> dict[str, int]:
        """What has been sent, received and refused so far."""
        return dict(self._native.counters())


class BaseListener:
    def __init__(self, native: _native.Listener) -> None:
        self._native = native
        self.address = native.address

    def close(self) -> None:
        """Rejects the requests that nobody has taken."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Peer(Generic[Native]):
    """`pdata` is what the peer sent. It ends in zeros, since the wire gives it no length."""

    _native: Native

    def __init__(self, native: Native) -> None:
        self._native = native
        self.local: tuple[str, int] = native.local
        self.peer: tuple[str, int] = native.peer
        self.pdata: bytes = native.pdata

    def qp_attrs(self) -> QpAttrs:
        return self._native.qp_attrs()

    def on_end(self, callback: Callable[[], object]) -> None:
        """Calls `callback`, on any thread, when the connection ends and before the peer gets its DREP."""
        self._native.on_end(callback)

    def close(self) -> None:
        """Rejects or disconnects, unless that is done. It does not wait for the peer."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} between {self.local} and {self.peer}>"
