"""The InfiniBand and RoCE connection manager, for testbenches.

`Endpoint` connects and listens, and `rdma_cep.aio` has the same for asyncio. `Manager` is the
protocol alone, on your clock. `Message` parses and builds packets, and `explain` reads a capture.
"""

from ._blocking import Connection, Endpoint, Listener, Reply, Request
from ._manager import Event, Manager
from ._messages import Message, explain, ip_cm_header
from ._values import (
    CallError,
    Closed,
    ConnectError,
    Error,
    NoPath,
    QpAttrs,
    Refused,
    Rejected,
    TimedOut,
    Unreachable,
)

__all__ = [
    "CallError",
    "Closed",
    "ConnectError",
    "Connection",
    "Endpoint",
    "Error",
    "Event",
    "Listener",
    "Manager",
    "Message",
    "NoPath",
    "QpAttrs",
    "Refused",
    "Rejected",
    "Reply",
    "Request",
    "TimedOut",
    "Unreachable",
    "explain",
    "ip_cm_header",
]
