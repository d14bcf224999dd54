"""The endpoint, for asyncio. Cancelling a task withdraws the connect that it awaits."""

from __future__ import annotations

import contextlib

from . import _native
from ._handles import BaseConnection, BaseEndpoint, BaseListener, Lookup, Offer
from ._values import Address, Answer, Closed, Data, QpType, host_and_port, keywords, to_bytes
from ._waiting import sleep_on

__all__ = ["Connection", "Endpoint", "Listener", "LookupListener", "Reply", "Request"]


class Connection(BaseConnection):
    """A connection that came up."""

    async def disconnect(self, timeout: float | None = None) -> None:
        """Disconnects, and waits for the peer to answer."""
        await sleep_on(self._native.disconnect(), timeout)

    async def wait_closed(self, timeout: float | None = None) -> None:
        """Waits until either side disconnects."""
        await sleep_on(self._native.disconnected(), timeout)


class Request(Offer[_native.Request]):
    """A peer's request to connect."""

    async def accept(
        self,
        qpn: int,
        pdata: Data = b"",
        *,
        psn: int | None = None,
        responder_resources: int | None = None,
        initiator_depth: int | None = None,
        rnr_retry_count: int | None = None,
        flow_control: bool | None = None,
        srq: bool | None = None,
    ) -> Connection:
        """Accepts, and waits for the peer to confirm. Ready the QP first."""
        options = keywords(Request.accept, locals())
        return Connection(await sleep_on(self._native.accept(qpn, to_bytes(pdata), options)))


class Reply(Offer[_native.Reply]):
    """A peer's acceptance of our request."""

    def confirm(self) -> Connection:
        return Connection(self._native.confirm())


class Listener(BaseListener[_native.Listener]):
    """Takes requests on `address`."""

    async def request(self, timeout: float | None = None) -> Request:
        """Waits for the next, or raises `TimeoutError`."""
        return Request(await sleep_on(self._native.request(), timeout))


class LookupListener(BaseListener[_native.LookupListener]):
    """Takes look-ups on `address`."""

    async def lookup(self, timeout: float | None = None) -> Lookup:
        """Waits for the next, or raises `TimeoutError`."""
        return Lookup(await sleep_on(self._native.lookup(), timeout))


class Endpoint(BaseEndpoint):
    """A connection manager that runs in the background."""

    def listen(self, address: Address) -> Listener:
        """The host may be a wildcard, and port 0 takes a free port."""
        return Listener(self._native.listen(host_and_port(address)))

    async def connect(
        self,
        address: Address,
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
    ) -> Connection:
        """Connects, or raises a `ConnectError`."""
        options = keywords(Endpoint.connect, locals())
        wait = self._native.connect(host_and_port(address), qpn, to_bytes(pdata), options)
        return Connection(await sleep_on(wait))

    async def start_connect(
        self,
        address: Address,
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
    ) -> Reply:
        """Connects as far as the peer's reply, so that a QP can be readied before the confirm."""
        options = keywords(Endpoint.start_connect, locals())
        wait = self._native.start_connect(host_and_port(address), qpn, to_bytes(pdata), options)
        return Reply(await sleep_on(wait))

    def listen_for_lookups(self, address: Address) -> LookupListener:
        """As `listen`, for a datagram service."""
        return LookupListener(self._native.listen_for_lookups(host_and_port(address)))

    async def resolve(self, address: Address, pdata: Data = b"", *, timeout: float | None = None) -> Answer:
        """Finds the QP of a datagram service, or raises a `ConnectError`."""
        return Answer(*await sleep_on(self._native.resolve(host_and_port(address), to_bytes(pdata), timeout)))

    async def close(self) -> None:
        """Rejects or disconnects everything, and frees the port. It waits briefly for the peers."""
        with contextlib.suppress(TimeoutError, Closed):
            await sleep_on(self._native.close())

    async def __aenter__(self) -> Endpoint:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
