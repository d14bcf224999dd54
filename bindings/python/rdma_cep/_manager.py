"""The protocol alone, for a simulation."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from . import _native
from ._messages import Message
from ._values import (
    CONSUMER,
    RDMA_CM_QKEY,
    SERVICE_TIMEOUT,
    Address,
    Answer,
    Data,
    QpAttrs,
    QpType,
    Why,
    host_and_port,
    keywords,
    to_bytes,
)

EventKind = Literal["request", "lookup", "reply", "delayed", "established", "ended", "timewait_exit"]
Outcome = Literal[
    "disconnected", "rejected", "refused", "unreachable", "timed_out", "cancelled", "resolved", "unresolved"
]


@dataclass(frozen=True)
class Event:
    """Something happened to the connection or the look-up `cid`, whose other end is `peer`.

    One that has ended has an `outcome`. `reason` is then that of the peer's REJ, or the status that
    refused a look-up, and `why` says what caused a disconnect.
    """

    cid: int
    kind: EventKind
    listener: int | None
    outcome: Outcome | None
    reason: int | None
    why: Why | None
    peer: tuple[str, int]


class Manager:
    """A connection manager that does no I/O and reads no clock.

    `now` is in nanoseconds on your clock. With the same `seed`, the same calls give the same packets.
    The settings are those of the Rust `Config`. `keepalive` is in seconds, and the other times are exponents:
    4.096 µs times two to that power. With `sends_mra=False`, a peer that repeats itself draws no MRA.
    """

    def __init__(
        self,
        seed: int | None = None,
        *,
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
        settings = keywords(Manager.__init__, locals())
        self._native = _native.Manager(secrets.randbits(128) if seed is None else seed, settings)

    def listen(self, address: Address) -> int:
        """Gives the listener's cid. Port 0 takes a free port. Each request brings a "request" event."""
        return self._native.listen(host_and_port(address), False)

    def listen_for_lookups(self, address: Address) -> int:
        """The same, for a datagram service. Each look-up brings a "lookup" event."""
        return self._native.listen(host_and_port(address), True)

    def connect(
        self,
        now: int,
        local: Address,
        peer: Address,
        qpn: int,
        pdata: Data = b"",
        *,
        psn: int | None = None,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        rnr_retry_count: int | None = None,
        flow_control: bool | None = None,
        srq: bool | None = None,
        timeout: float | None = None,
        retry_count: int | None = None,
        traffic_class: int | None = None,
        service_level: int | None = None,
        mtu: int | None = None,
        qp_type: QpType | None = None,
        packet_life: int | None = None,
        ack_timeout: int | None = None,
    ) -> int:
        """Sends a REQ, and gives its cid. A "reply" or an "ended" event follows."""
        ends = host_and_port(local), host_and_port(peer)
        return self._native.connect(now, ends, qpn, to_bytes(pdata), keywords(Manager.connect, locals()))

    def accept(
        self,
        now: int,
        cid: int,
        qpn: int,
        pdata: Data = b"",
        *,
        psn: int | None = None,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        rnr_retry_count: int | None = None,
        flow_control: bool | None = None,
        srq: bool | None = None,
    ) -> None:
        """Answers a request with a REP. An "established" or an "ended" event follows."""
        self._native.accept(now, cid, qpn, to_bytes(pdata), keywords(Manager.accept, locals()))

    def confirm(self, now: int, cid: int, pdata: Data = b"") -> None:
        """Answers a reply with an RTU."""
        self._native.confirm(now, cid, to_bytes(pdata))

    def reject(self, now: int, cid: int, pdata: Data = b"", *, reason: int = CONSUMER) -> None:
        """Answers a request or a reply with a REJ."""
        self._native.reject(now, cid, to_bytes(pdata), reason)

    def delay(self, now: int, cid: int, service_timeout: int = SERVICE_TIMEOUT, pdata: Data = b"") -> None:
        """Sends an MRA, which tells the peer that the answer to its request or reply may take that long."""
        self._native.delay(now, cid, service_timeout, to_bytes(pdata))

    def disconnect(self, now: int, cid: int, pdata: Data = b"") -> None:
        """Sends a DREQ, or answers the peer's."""
        self._native.disconnect(now, cid, to_bytes(pdata))

    def notify_established(self, now: int, cid: int) -> None:
        """Says that data has arrived on an accepted connection, whose RTU may be lost."""
        self._native.notify_established(now, cid)

    def resolve(
        self, now: int, local: Address, peer: Address, pdata: Data = b"", *, timeout: float | None = None
    ) -> int:
        """Asks which QP serves a datagram service. After the "ended" event, call `get_answer`."""
        return self._native.resolve(
            now, (host_and_port(local), host_and_port(peer)), to_bytes(pdata), timeout
        )

    def answer(
        self, now: int, cid: int, qpn: int | None, pdata: Data = b"", *, qkey: int = RDMA_CM_QKEY
    ) -> None:
        """Answers a look-up with a QP, or with `None` refuses it."""
        self._native.answer(now, cid, None if qpn is None else (qpn, qkey), to_bytes(pdata))

    def get_answer(self, cid: int) -> Answer | None:
        """The QP that our look-up has found, if it has."""
        qp = self._native.get_answer(cid)
        return qp and Answer(*qp, self.get_pdata(cid) or b"")

    def destroy(self, now: int, cid: int) -> None:
        """Gives up a cid, and rejects or disconnects whatever is under way."""
        self._native.destroy(now, cid)

    def handle_packet(self, now: int, packet: Data) -> None:
        """Takes an IP packet. One that is not a MAD with a good ICRC raises a `PacketError`."""
        self._native.handle_packet(now, to_bytes(packet))

    def handle_mad(self, now: int, mad: Message | Data, source: str, destination: str) -> None:
        """Takes a MAD that came from the IP address `source` to ours."""
        self._native.handle_mad(
            now, bytes(mad) if isinstance(mad, Message) else to_bytes(mad), source, destination
        )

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
