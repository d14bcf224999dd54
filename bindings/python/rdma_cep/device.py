"""An RDMA device in this process, which needs no adapter and no root.

Each call that takes time gives a `Work`. Block with its `wait()`, or `await` it under asyncio.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from . import _native
from ._values import (
    CONSUMER,
    SERVICE_TIMEOUT,
    Access,
    Address,
    Data,
    QpAttrs,
    Received,
    Why,
    host_and_port,
    keywords,
    old_value,
    to_bytes,
)
from ._waiting import block_again, sleep_on

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Device", "Link", "Listener", "Region", "Request", "Work"]
T = TypeVar("T")
Raw = TypeVar("Raw")


class Work(Generic[T]):
    """The result of a call, which can be taken once.

    A SEND, WRITE, READ or atomic is posted by its call, and goes on if nobody waits. A message or a request is
    taken only by a wait that completes, so a timeout loses nothing.
    """

    def __init__(self, native: _native.Wait[Raw], convert: Callable[[Raw], T]) -> None:
        self._native, self._convert = native, convert

    def wait(self, timeout: float | None = None) -> T:
        """Blocks, and gives the result or raises the failure. After a `TimeoutError`, it can be called again."""
        return self._convert(block_again(self._native, timeout))

    def __await__(self) -> Generator[Any, None, T]:
        return self._convert((yield from sleep_on(self._native).__await__()))


class _Closing(abc.ABC):
    """It closes at the end of a `with`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Region(_Closing):
    """`size` bytes that peers can reach with `key`, at addresses that count from 0. Keep it for as long as they may."""

    def __init__(self, native: _native.Region) -> None:
        self._native, self.key, self.size = native, native.key, native.size

    def read(self, address: int = 0, size: int | None = None) -> bytes:
        """A copy of its bytes, by default up to its end."""
        return self._native.read(address, self.size if size is None else address + size)

    def write(self, address: int, data: Data) -> None:
        self._native.write(address, to_bytes(data))

    def close(self) -> None:
        """Makes its key and its windows invalid."""
        self._native.close()


class Link(_Closing):
    """A connection with a QP. `pdata` is what the peer sent, and `qpn` and `attrs` are our QP's.

    Work is carried out in the order of its calls. If some fails, its wait raises a `WorkError`, as do all later ones.
    """

    def __init__(self, native: _native.DeviceLink) -> None:
        self._native, self.peer, self.pdata, self.qpn = native, native.peer, native.pdata, native.qpn
        self.attrs: QpAttrs = native.qp_attrs()

    def send(self, data: Data, *, immediate: int | None = None, invalidate: int | None = None) -> Work[None]:
        """Sends a message, which may also `invalidate` the peer's window with that key."""
        return Work(self._native.post(_native.Work.send(to_bytes(data), immediate, invalidate)), _nothing)

    def write(self, address: int, rkey: int, data: Data, *, immediate: int | None = None) -> Work[None]:
        """Writes to the peer's memory."""
        return Work(
            self._native.post(_native.Work.write((address, rkey), to_bytes(data), immediate)), _nothing
        )

    def read(self, address: int, rkey: int, size: int) -> Work[bytes]:
        """Reads the peer's memory."""
        return Work(self._native.post(_native.Work.read((address, rkey), size)), bytes)

    def fetch_add(self, address: int, rkey: int, add: int) -> Work[int]:
        """Adds to 8 aligned bytes of the peer's memory, and gives their old value."""
        return Work(self._native.post(_native.Work.fetch_add((address, rkey), add)), old_value)

    def compare_swap(self, address: int, rkey: int, compare: int, swap: int) -> Work[int]:
        """Replaces 8 aligned bytes of the peer's memory if they are `compare`, and gives their old value."""
        return Work(self._native.post(_native.Work.compare_swap((address, rkey), compare, swap)), old_value)

    def receive(self) -> Work[Received]:
        """The peer's next message. One may come before this is called."""
        return Work(self._native.receive(), lambda fields: Received(*fields))

    def expose(self, region: Region, address: int, size: int, access: Access) -> int:
        """Opens a window on some bytes of a region for this peer alone, and gives its key. Its addresses count from 0."""
        return self._native.expose(region._native, address, address + size, access)

    def invalidate(self, key: int) -> None:
        """Closes a window."""
        self._native.invalidate(key)

    def disconnect(self) -> Work[Why | None]:
        """Stops the QP, disconnects, and waits as `closed` does."""
        return Work(self._native.disconnect(), lambda why: why)

    def closed(self) -> Work[Why | None]:
        """Waits until either side has ended the connection, and says why."""
        return Work(self._native.closed(), lambda why: why)

    def close(self) -> None:
        """Disconnects, and does not wait for the peer."""
        self._native.close()


def _nothing(_: object) -> None:
    return None


class Request:
    """A peer's request for a link. Dropping it rejects."""

    def __init__(self, native: _native.DeviceRequest) -> None:
        self._native, self.peer, self.pdata = native, native.peer, native.pdata

    def accept(
        self,
        pdata: Data = b"",
        *,
        qpn: int | None = None,
        psn: int | None = None,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        rnr_retry_count: int | None = None,
    ) -> Work[Link]:
        """Answers with a REP. The link comes once the peer has confirmed."""
        options = keywords(Request.accept, locals(), without=("qpn",))
        return Work(self._native.accept(qpn, to_bytes(pdata), options), Link)

    def reject(self, pdata: Data = b"", *, reason: int = CONSUMER) -> None:
        """Answers with a REJ."""
        self._native.reject(to_bytes(pdata), reason)

    def delay(self, service_timeout: int = SERVICE_TIMEOUT) -> None:
        """Sends an MRA, which tells the peer that the answer may take that long."""
        self._native.delay(service_timeout)


class Listener(_Closing):
    """Takes requests on `address`."""

    def __init__(self, native: _native.DeviceListener) -> None:
        self._native, self.address = native, native.address

    def request(self) -> Work[Request]:
        return Work(self._native.request(), Request)

    def close(self) -> None:
        """Rejects the requests that nobody has taken."""
        self._native.close()


class Device(_Closing):
    """Speaks RoCEv2 from UDP port `udp_port` of the local address `host`. The settings are those of a `Manager`."""

    def __init__(
        self,
        host: str = "::",
        *,
        udp_port: int = 4791,
        ca_guid: int | None = None,
        response_timeout: int | None = None,
        max_cm_retries: int | None = None,
        repeats_early: bool | None = None,
        sends_mra: bool | None = None,
        min_rnr_timer: int | None = None,
        backlog: int | None = None,
        max_connections: int | None = None,
        keepalive: float | None = None,
    ) -> None:
        settings = keywords(Device.__init__, locals(), without=("udp_port",))
        self._native = _native.Device(host, udp_port, settings)

    def listen(self, address: Address) -> Listener:
        """The host may be a wildcard, and port 0 takes a free port."""
        return Listener(self._native.listen(host_and_port(address)))

    def connect(
        self,
        peer: Address,
        pdata: Data = b"",
        *,
        qpn: int | None = None,
        qp_type: Literal["RC", "UC"] | None = None,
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
    ) -> Work[Link]:
        """Connects a new QP. If that fails, the wait raises a `ConnectError`."""
        options = keywords(Device.connect, locals(), without=("qpn",))
        return Work(self._native.connect(host_and_port(peer), qpn, to_bytes(pdata), options), Link)

    def register(self, data: Data, access: Access) -> Region:
        """Makes a region of a copy of `data`, which the peer of every link may use as `access` allows."""
        return Region(self._native.register(to_bytes(data), access))

    def counters(self) -> dict[str, int]:
        """What the CM has sent, received and refused so far."""
        return dict(self._native.counters())

    def close(self, timeout: float = 0.25) -> None:
        """Rejects or disconnects everything, waits up to `timeout` for the peers, and frees the port."""
        self._native.close(timeout)
