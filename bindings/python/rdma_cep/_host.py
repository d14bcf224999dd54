"""A whole peer for a design under test: a manager, QPs and memory, on simulated time."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable

from . import _native
from ._ethernet import Ethernet, Path, Port
from ._link import Link, Queue
from ._manager import Event, Manager
from ._simulation import SEEDS, Pending
from ._values import (
    Address,
    CallError,
    Data,
    DataPacket,
    PacketError,
    QpAttrs,
    exception,
    host_and_port,
    keywords,
    to_bytes,
)

_FIRST_QPN = 0x11


class Host:
    """A peer at the address `own`. It exchanges frames if that is an `Ethernet`, and else IP packets.

    Its `memory` is one region of `size` bytes, from the address 0, which its peers may read and write with `rkey`.
    `pcap` records all that passes. `manager` is for other settings than the defaults. `dropped` has the reasons
    for the latest packets that were not for this host, or no sound RoCEv2.
    """

    def __init__(
        self,
        own: str | Ethernet,
        *,
        size: int = 1 << 16,
        rkey: int = 0x1234,
        pcap: Path | None = None,
        manager: Manager | None = None,
    ) -> None:
        self._port, self._qpns = Port(own, pcap), itertools.count(_FIRST_QPN)
        self.manager = manager or Manager(seed=next(SEEDS))
        self.memory, self.rkey = bytearray(size), rkey
        self.dropped = self._port.dropped
        # Calls on the manager wait for the next step, which knows the time.
        self._calls: deque[Callable[[int], None]] = deque()
        self._connecting: dict[int, tuple[int, Pending[Link]]] = {}
        self._welcomes: dict[int | None, bytes] = {}
        # By cid, or for one that is attached by its negated QPN.
        self._links: dict[int, Link] = {}
        self._unconfirmed: set[int] = set()
        self._accepted = Queue[Link]()

    def listen(self, port: int, pdata: Data = b"") -> None:
        """Accepts every request to `port`, with `pdata`."""
        self._welcomes[self.manager.listen((self._port.ip, port))] = to_bytes(pdata)

    def accept(self) -> Pending[Link]:
        """The next connection that a listener has established."""
        return self._accepted.take()

    def connect(
        self,
        peer: Address,
        pdata: Data = b"",
        *,
        qpn: int | None = None,
        psn: int | None = None,
        mtu: int | None = None,
        timeout: float | None = None,
        traffic_class: int | None = None,
        retry_count: int | None = None,
        rnr_retry_count: int | None = None,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        packet_life: int | None = None,
        ack_timeout: int | None = None,
    ) -> Pending[Link]:
        """Connects a new RC QP. If that fails, `result` raises a `ConnectError`."""
        options, pending = keywords(Host.connect, locals()), Pending[Link]()
        options["service_level"] = self._port.ethernet and self._port.ethernet.priority
        del options["qpn"]
        own_qpn, data = qpn or next(self._qpns), to_bytes(pdata)
        ends = (self._port.ip, 0), host_and_port(peer)

        def start(now: int) -> None:
            try:
                cid = self.manager._native.connect(now, ends, own_qpn, data, options)
                self._connecting[cid] = own_qpn, pending
            except (ValueError, OverflowError, CallError) as error:
                pending._fail(error)

        self._calls.append(start)
        return pending

    def attach(self, qpn: int, attrs: QpAttrs) -> Link:
        """A QP that was connected without this host's manager. Its `disconnect` only stops it."""
        qp = _native.Qp(self._port.ip, qpn, attrs, self.memory, self.rkey)
        link = self._links[-qpn] = Link(
            qp, qpn, attrs, (attrs.dgid, 0), b"", lambda: link.closed._succeed("us")
        )
        return link

    @property
    def deadline(self) -> int | None:
        """When it next needs a step, if nothing arrives and no call is made first."""
        times = [self.manager.deadline, *(link._qp.deadline() for link in self._links.values())]
        return min((time for time in times if time is not None), default=None)

    def step(self, now: int, received: Iterable[Data] = ()) -> list[bytes]:
        """Takes what has arrived by `now`, in nanoseconds, and gives what is to be sent."""
        while self._calls:
            self._calls.popleft()(now)
        packets = []
        for packet in self._port.receive(now, received):
            self._handle_packet(now, packet)
            packets += self._react(now)
        self.manager.handle_timeout(now)
        packets += self._react(now)
        for link in self._links.values():
            packets += link._run(now)
        return self._port.send(now, packets)

    def _handle_packet(self, now: int, packet: bytes) -> None:
        try:
            self.manager.handle_packet(now, packet)
        except DataPacket as data:
            links = [(cid, link) for cid, link in self._links.items() if link.qpn == data.qpn]
            for cid, link in links:
                link._handle_packet(now, packet)
                if cid in self._unconfirmed:
                    self.manager.notify_established(now, cid)
            self.dropped.extend(() if links else [data])
        except PacketError as error:
            self.dropped.append(error)

    def _react(self, now: int) -> list[bytes]:
        for event in self.manager.events():
            self._on_event(now, event)
        return self.manager.packets()

    def _on_event(self, now: int, event: Event) -> None:
        cid = event.cid
        if event.kind == "request":
            qpn = self._add_link(event, next(self._qpns)).qpn
            self.manager.accept(now, cid, qpn, self._welcomes.get(event.listener, b""))
            self._unconfirmed.add(cid)
        elif event.kind == "reply":
            self._add_link(event, self._connecting[cid][0])
            self.manager.confirm(now, cid)
        elif event.kind == "established" and event.listener:
            self._unconfirmed.discard(cid)
            self._accepted.put(self._links[cid])
        elif event.kind == "established":
            self._connecting.pop(cid)[1]._succeed(self._links[cid])
        elif event.kind == "ended":
            self._end(now, event)

    def _add_link(self, event: Event, qpn: int) -> Link:
        cid, attrs = event.cid, self.manager.qp_attrs(event.cid)

        def disconnect(now: int) -> None:
            if cid in self._links:
                self.manager.disconnect(now, cid)

        qp = _native.Qp(self._port.ip, qpn, attrs, self.memory, self.rkey)
        pdata = self.manager.get_pdata(cid) or b""
        self._links[cid] = Link(qp, qpn, attrs, event.peer, pdata, lambda: self._calls.append(disconnect))
        return self._links[cid]

    def _end(self, now: int, event: Event) -> None:
        self._unconfirmed.discard(event.cid)
        if link := self._links.pop(event.cid, None):
            link._qp.stop()
            link._run(now)
            link.closed._succeed(event.why)
        if event.cid in self._connecting:
            (ip, port), ethernet = event.peer, self._port.ethernet
            words = f"the connect to port {port} of {ip} ended as {event.outcome}"
            words += f", with the reason {_native.reject_reason(event.reason)}" if event.reason else ""
            if ethernet and not ethernet.mac_of(ip):
                words += "; nobody answered when its MAC was asked for"
            words += f"; the last packet that was dropped: {self.dropped[-1]}" if self.dropped else ""
            pdata = self.manager.get_pdata(event.cid) or b""
            self._connecting.pop(event.cid)[1]._fail(
                exception(str(event.outcome), words, event.reason, pdata)
            )
        self.manager.destroy(now, event.cid)
