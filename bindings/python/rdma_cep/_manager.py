"""The protocol alone, for a simulation."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native
from ._messages import Message
from ._values import AcceptOptions, Address, ConnectOptions, QpAttrs, Settings, host_and_port

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Event:
    """Something happened to the connection `cid`.

    `kind` is "request", "reply", "delayed", "established", "ended" or "timewait_exit". If it ended,
    `outcome` is "disconnected", "rejected", "refused", "unreachable", "timed_out" or "cancelled",
    and `reason` is that of the peer's REJ.
    """

    cid: int
    kind: str
    listener: int | None
    outcome: str | None
    reason: int | None


class Manager:
    """A connection manager that does no I/O and reads no clock.

    `now` is in nanoseconds on your clock. With the same `seed`, the same calls give the same packets.
    """

    def __init__(self, seed: int | None = None, **settings: Unpack[Settings]) -> None:
        self._native = _native.Manager(secrets.randbits(128) if seed is None else seed, dict(settings))

    def listen(self, address: Address) -> int:
        """Gives the listener's cid. Port 0 takes a free port. Each request brings a "request" event."""
        return self._native.listen(host_and_port(address))

    def connect(
        self,
        now: int,
        local: Address,
        peer: Address,
        qpn: int,
        pdata: bytes = b"",
        **options: Unpack[ConnectOptions],
    ) -> int:
        """Sends a REQ, and gives its cid. A "reply" or an "ended" event follows."""
        ends = host_and_port(local), host_and_port(peer)
        return self._native.connect(now, ends, qpn, pdata, dict(options))

    def accept(
        self, now: int, cid: int, qpn: int, pdata: bytes = b"", **options: Unpack[AcceptOptions]
    ) -> None:
        """Answers a request with a REP. An "established" or an "ended" event follows."""
        self._native.accept(now, cid, qpn, pdata, dict(options))

    def confirm(self, now: int, cid: int, pdata: bytes = b"") -> None:
        """Answers a reply with an RTU."""
        self._native.confirm(now, cid, pdata)

    def reject(self, now: int, cid: int, pdata: bytes = b"") -> None:
        """Answers a request or a reply with a REJ."""
        self._native.reject(now, cid, pdata)

    def disconnect(self, now: int, cid: int, pdata: bytes = b"") -> None:
        """Sends a DREQ, or answers the peer's."""
        self._native.disconnect(now, cid, pdata)

    def destroy(self, now: int, cid: int) -> None:
        """Gives up a cid, and rejects or disconnects whatever is under way."""
        self._native.destroy(now, cid)

    def handle_packet(self, now: int, packet: bytes) -> None:
        """Takes an IP packet. One that is not a MAD with a good ICRC raises a `ValueError`."""
        self._native.handle_packet(now, bytes(packet))

    def handle_mad(self, now: int, mad: Message | bytes, source: str, destination: str) -> None:
        """Takes a MAD that came from the IP address `source` to ours."""
        self._native.handle_mad(now, bytes(mad), source, destination)

    def handle_timeout(self, now: int) -> None:
        """Repeats or gives up whatever is due."""
        self._native.handle_timeout(now)

    @property
    def deadline(self) -> int | None:
        """When to call `handle_timeout`."""
        return self._native.deadline()

    def packets(self) -> list[bytes]:
        """Takes what is to be sent, as RoCEv2 packets from the IP header to the ICRC."""
        return self._native.packets()

    def mads(self) -> list[Message]:
        """The same, as bare MADs."""
        return [Message.parse(mad) for mad in self._native.mads()]

    def events(self) -> Iterator[Event]:
        """Takes the events, one at a time, so that calls between them are heeded."""
        while event := self._native.next_event():
            yield Event(*event)

    def get_pdata(self, cid: int) -> bytes | None:
        """The private data of the peer's newest REQ, REP, REJ or DREQ, with its zero padding."""
        return self._native.get_pdata(cid)

    def addresses(self, cid: int) -> tuple[tuple[str, int], tuple[str, int]]:
        """Our address and the peer's. A listener gives its own twice."""
        return self._native.addresses(cid)

    def qp_attrs(self, cid: int) -> QpAttrs:
        return self._native.qp_attrs(cid)

    def counters(self) -> dict[str, int]:
        return dict(self._native.counters())
