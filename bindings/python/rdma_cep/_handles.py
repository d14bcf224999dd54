"""What the blocking classes and those of asyncio share: all that does not wait."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from . import _native
from ._values import CONSUMER, RDMA_CM_QKEY, Data, QpAttrs, Why, keywords, to_bytes

if TYPE_CHECKING:
    from typing_extensions import Self

Native = TypeVar("Native", _native.Request, _native.Reply, _native.Connection)
Answerable = TypeVar("Answerable", _native.Request, _native.Reply)
Listening = TypeVar("Listening", _native.Listener, _native.LookupListener)


class BaseEndpoint:
    def __init__(
        self,
        host: str = "::",
        *,
        via: Literal["udp", "umad"] = "udp",
        udp_port: int = 4791,
        pkey: int | None = None,
        pcap: str | os.PathLike[str] | None = None,
        ca_guid: int | None = None,
        response_timeout: int | None = None,
        max_cm_retries: int | None = None,
        ca_ack_delay: int | None = None,
        repeats_early: bool | None = None,
        sends_mra: bool | None = None,
        min_rnr_timer: int | None = None,
        backlog: int | None = None,
        max_connections: int | None = None,
        keepalive: float | None = None,
    ) -> None:
        """Opens UDP port `udp_port` of the local address `host`, or the RDMA port that has it."""
        settings = keywords(BaseEndpoint.__init__, locals(), without=("via", "udp_port", "pkey", "pcap"))
        self._native = _native.Endpoint(host, via, udp_port, pkey, pcap, settings)

    def counters(self) -> dict[str, int]:
        """What has been sent, received and refused so far."""
        return dict(self._native.counters())


class Lookup:
    """A peer asks which QP serves our datagram service. Dropping it refuses."""

    def __init__(self, native: _native.Lookup) -> None:
        self._native = native
        self.peer = native.peer
        self.pdata = native.pdata

    def answer(self, qpn: int | None, pdata: Data = b"", *, qkey: int = RDMA_CM_QKEY) -> None:
        """Answers with a QP, or with `None` refuses."""
        self._native.answer(None if qpn is None else (qpn, qkey), to_bytes(pdata))


class BaseListener(Generic[Listening]):
    _native: Listening

    def __init__(self, native: Listening) -> None:
        self._native = native
        self.address: tuple[str, int] = native.address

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


class Offer(Peer[Answerable]):
    """A request or a reply, which waits for our answer."""

    def reject(self, pdata: Data = b"", *, reason: int = CONSUMER) -> None:
        """Answers with a REJ."""
        self._native.reject(to_bytes(pdata), reason)

    def delay(self) -> None:
        """Sends an MRA, which tells the peer that the answer may take a minute."""
        self._native.delay()


class BaseConnection(Peer[_native.Connection]):
    @property
    def why(self) -> Why | None:
        """What disconnected it, once it has ended."""
        return self._native.why()
