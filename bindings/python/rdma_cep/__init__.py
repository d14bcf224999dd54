"""The InfiniBand and RoCE connection manager, for testbenches.

`Endpoint` connects and listens, and `rdma_cep.aio` has the same for asyncio. `Device` also moves data. On simulated time, `Host` is
a whole peer with QPs, `Check` tests a design's CM, and `Manager` is the protocol alone. `Message` parses
and builds packets, and `explain` reads a capture.
"""

from ._blocking import Connection, Endpoint, Listener, LookupListener, Reply, Request
from ._check import Check, Verdict
from ._ethernet import Ethernet, Recording
from ._handles import Lookup
from ._host import Host, Incoming
from ._link import Link
from ._manager import Event, EventKind, Manager, Outcome
from ._messages import Message, explain, ip_cm_header
from ._simulation import Node, Pending, Wire
from ._values import (
    Access,
    Answer,
    BadIcrc,
    CallError,
    Closed,
    ConnectError,
    DataPacket,
    Error,
    Garbage,
    NoPath,
    PacketError,
    QpAttrs,
    Received,
    Refused,
    Rejected,
    TimedOut,
    Unreachable,
    Unresolved,
    Why,
    WorkError,
)
from .device import Device

__all__ = [
    "Access",
    "Answer",
    "BadIcrc",
    "CallError",
    "Check",
    "Closed",
    "ConnectError",
    "Connection",
    "DataPacket",
    "Device",
    "Endpoint",
    "Error",
    "Ethernet",
    "Event",
    "EventKind",
    "Garbage",
    "Host",
    "Incoming",
    "Link",
    "Listener",
    "Lookup",
    "LookupListener",
    "Manager",
    "Message",
    "NoPath",
    "Node",
    "Outcome",
    "PacketError",
    "Pending",
    "QpAttrs",
    "Received",
    "Recording",
    "Refused",
    "Rejected",
    "Reply",
    "Request",
    "TimedOut",
    "Unreachable",
    "Unresolved",
    "Verdict",
    "Why",
    "Wire",
    "WorkError",
    "explain",
    "ip_cm_header",
]
