"""A whole peer for a design under test: a manager, QPs and memory, on simulated time."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from . import _native
from ._ethernet import Ethernet, Path, Port
from ._link import Link, Queue, Shared
from ._manager import Manager
from ._simulation import SEEDS, Pending
from ._values import (
    CONSUMER,
    SERVICE_TIMEOUT,
    Access,
    Address,
    CallError,
    Data,
    QpAttrs,
    exception,
    host_and_port,
    keywords,
    to_bytes,
)


class Incoming:
    """A request to a `Host` that waits for your answer, which leaves at the host's next step."""

    def __init__(self, shared: Shared, id: int) -> None:
        self.peer, self.pdata = shared.stack.peer(id)
        self._shared, self._id, self._link = shared, id, Pending[Link]()

    def accept(
        self,
        pdata: Data = b"",
        *,
        qpn: int | None = None,
        psn: int | None = None,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        rnr_retry_count: int | None = None,
    ) -> Pending[Link]:
        """Answers with a REP. The link comes once the peer has confirmed."""
        options, data = keywords(Incoming.accept, locals(), without=("qpn",)), to_bytes(pdata)
        self._later(lambda now: self._shared.stack.accept(now, self._id, qpn, data, options))
        return self._link

    def reject(self, pdata: Data = b"", *, reason: int = CONSUMER) -> None:
        """Answers with a REJ."""
        data = to_bytes(pdata)
        self._later(lambda now: self._shared.stack.reject(now, self._id, data, reason))

    def delay(self, service_timeout: int = SERVICE_TIMEOUT) -> None:
        """Sends an MRA, which tells the peer that the answer may take that long."""
        self._later(lambda now: self._shared.stack.delay(now, self._id, service_timeout))

    def _later(self, call: Callable[[int], None]) -> None:
        """The peer may have given up by the next step. A bad argument is raised from that step."""
        self._shared.calls.append(lambda now: None if self._link.done else call(now))


class Host:
    """A peer at the address `own`. It exchanges frames if that is an `Ethernet`, and else IP packets.

    Its `memory` is one region of `size` bytes, from the address 0, which its peers may read and write with `rkey`.
    `pcap` records all that passes. `manager` is for other settings than the defaults. `dropped` has the reasons
    for the latest packets that were not for this host, or that Linux would not take.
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
        self._port = Port(own, pcap)
        self.manager = manager or Manager(seed=next(SEEDS))
        self._stack = _native.Stack(self.manager._native)
        self._shared = Shared(self._stack)
        self.memory = bytearray(size)
        everything = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
        self.rkey = self._stack.register(self.memory, everything, rkey)
        self.dropped = self._port.dropped
        # Each listener's private data, or `None` if its requests wait for the program.
        self._welcomes: dict[int, bytes | None] = {}
        # The links that the program has asked for or will answer for, until they are up.
        self._awaited: dict[int, Pending[Link]] = {}
        self._links: dict[int, Link] = {}
        self._accepted, self._requests = Queue[Link](), Queue[Incoming]()

    def register(self, memory: bytearray, access: Access) -> int:
        """Adds a region, whose addresses count from 0, and gives its key."""
        return self._stack.register(memory, access, None)

    def deregister(self, rkey: int) -> None:
        """Removes a region, and closes its windows."""
        self._stack.deregister(rkey)

    def listen(self, port: int, pdata: Data = b"", *, accepts: bool = True) -> None:
        """Accepts every request to `port`, with `pdata`. With `accepts=False`, each goes to `request` instead."""
        self._welcomes[self.manager.listen((self._port.ip, port))] = to_bytes(pdata) if accepts else None

    def request(self) -> Pending[Incoming]:
        """The next request that waits for an answer."""
        return self._requests.take()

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
        options, pending = keywords(Host.connect, locals(), without=("qpn",)), Pending[Link]()
        options["service_level"] = self._port.ethernet and self._port.ethernet.priority
        ends, data = ((self._port.ip, 0), host_and_port(peer)), to_bytes(pdata)

        def start(now: int) -> None:
            try:
                self._awaited[self._stack.connect(now, ends, qpn, data, options)] = pending
            except (ValueError, OverflowError, CallError) as error:
                pending._fail(error)

        self._shared.calls.append(start)
        return pending

    def attach(self, qpn: int, attrs: QpAttrs) -> Link:
        """A QP that was connected without this host's manager. Its `disconnect` only stops it."""
        id = self._stack.attach(self._port.ip, qpn, attrs)
        link = self._links[id] = Link(self._shared, id, qpn, attrs)
        return link

    @property
    def deadline(self) -> int | None:
        """When it next needs a step, if nothing arrives and no call is made first."""
        return self._stack.deadline()

    def step(self, now: int, received: Iterable[Data] = ()) -> list[bytes]:
        """Takes what has arrived by `now`, in nanoseconds, and gives what is to be sent."""
        while self._shared.calls:
            self._shared.calls.popleft()(now)
        for packet in self._port.receive(now, received):
            self._stack.handle_packet(now, packet)
            self._react(now)
        packets = []
        # The stack gives a bounded batch at a time, and an event may call for more.
        while batch := self._stack.packets(now):
            packets += batch
        self._react(now)
        return self._port.send(now, packets + self._stack.packets(now))

    def _react(self, now: int) -> None:
        while error := self._stack.next_dropped():
            self.dropped.append(error)
        while event := self._stack.next_event():
            kind, id, listener, data, failure = event
            if kind == "request":
                self._on_request(now, id, self._welcomes.get(listener, b""))
            elif kind == "established":
                link = self._links[id] = Link(self._shared, id, *self._stack.qp(id))
                (self._awaited.pop(id)._succeed if id in self._awaited else self._accepted.put)(link)
            elif kind == "readable" and id in self._links:
                self._links[id]._serve_receives()
            elif kind == "completed":
                self._shared.completions.pop(id)(data, failure)
            elif kind == "ended":
                self._end(now, id)

    def _on_request(self, now: int, id: int, welcome: bytes | None) -> None:
        if welcome is not None:
            self._stack.accept(now, id, None, welcome, {})
            return
        request = Incoming(self._shared, id)
        self._awaited[id] = request._link
        self._requests.put(request)

    def _end(self, now: int, id: int) -> None:
        outcome, why, reason, pdata, cause = self._stack.end(id)
        if link := self._links.pop(id, None):
            link._serve_receives(is_ending=True)
            link.closed._succeed(why)
        if pending := self._awaited.pop(id, None):
            (ip, port), ethernet = self._stack.peer(id)[0], self._port.ethernet
            words = f"the connection with port {port} of {ip} ended as {outcome}"
            words += f", with the reason {_native.reject_reason(reason)}" if reason else ""
            if ethernet and not ethernet.mac_of(ip):
                words += "; nobody answered when its MAC was asked for"
            if cause:
                words += f"; {cause}"
            elif self.dropped:
                words += f"; the last packet that was dropped: {self.dropped[-1]}"
            pending._fail(exception(outcome, words, reason, pdata))
        self._stack.release(now, id)
