"""Addresses, options, attributes and exceptions."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# Any bytes-like object, such as a `bytearray`, a `memoryview` or a NumPy array.
Data: TypeAlias = "ReadableBuffer"
Address = str | tuple[str, int]
QpType = Literal["RC", "UC", "XRC"]
Why = Literal["peer", "us", "no_answer", "stale", "keepalive"]
RDMA_CM_QKEY = 0x01234567
# The reason of a REJ that the application itself sends.
CONSUMER = 28
# The time that an MRA asks for, unless another is given: 4.096 µs times two to this power is 69 s.
SERVICE_TIMEOUT = 24


class Access(enum.IntFlag):
    """What a peer may do with a region or a window."""

    NONE = 0
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8


@dataclass(frozen=True)
class Received:
    """A SEND of the peer, or with no `data` its WRITE with immediate data. It may have `invalidated` a window of ours."""

    data: bytes
    immediate: int | None
    invalidated: int | None = None


def old_value(result: bytes) -> int:
    """What an atomic has found."""
    return int.from_bytes(result, sys.byteorder)


def host_and_port(address: Address) -> tuple[str, int]:
    if not isinstance(address, str):
        return address
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536) or (":" in host and host[0] != "["):
        raise ValueError(f"{address!r} is no address: write 192.0.2.2:7471 or [2001:db8::2]:7471")
    return host.strip("[]"), int(port)


def to_bytes(data: Data) -> bytes:
    """Unlike `bytes`, this does not take a number for so many zeros."""
    return data if type(data) is bytes else bytes(memoryview(data))


def keywords(
    function: Callable[..., object], arguments: Mapping[str, object], without: tuple[str, ...] = ()
) -> dict[str, object]:
    """Picks the keyword-only arguments of `function` out of its `locals()`, except those in `without`."""
    return {name: arguments[name] for name in function.__kwdefaults__ or () if name not in without}


@dataclass(frozen=True, kw_only=True)
class QpAttrs:
    """What a handshake settles about our QP, named as in `ibv_qp_attr`. `path_mtu` is in bytes."""

    dest_qp_num: int
    rq_psn: int
    sq_psn: int
    path_mtu: int
    dgid: str
    dlid: int
    pkey: int
    sl: int
    traffic_class: int
    flow_label: int
    max_dest_rd_atomic: int
    max_rd_atomic: int
    timeout: int
    retry_cnt: int
    rnr_retry: int
    min_rnr_timer: int
    hop_limit: int
    static_rate: int
    qp_type: QpType = "RC"


@dataclass(frozen=True)
class Answer:
    """The QP that a look-up has found."""

    qpn: int
    qkey: int
    pdata: bytes


class PacketError(ValueError):
    """Some bytes are not a MAD in a RoCEv2 packet."""


class DataPacket(PacketError):
    """The packet is sound, but is for the QP `qpn` and not for the CM."""

    qpn: int


class BadIcrc(PacketError):
    """The packet's ICRC is wrong."""


class Garbage(PacketError):
    """The bytes are cut short, malformed, or no RoCEv2 packet at all."""


class Error(Exception):
    """The base of this package's exceptions. A bad argument is a `ValueError`."""


class CallError(Error):
    """A call that the state does not allow, or that meets a limit. It changed nothing."""


class Closed(Error):
    """The handle or its endpoint is closed, or belongs to the process that forked this one."""


class ConnectError(Error):
    """The connection ended before it came up. `reason` and `pdata` are those of the peer's REJ."""

    reason: int | None = None
    pdata: bytes = b""


class Rejected(ConnectError):
    """The peer's application refused."""


class Refused(ConnectError):
    """The peer's CM refused, as with reason 8 when nothing listens."""


class Unreachable(ConnectError):
    """The peer answered none of the retries."""


class TimedOut(ConnectError, TimeoutError):
    """The connect's `timeout` passed."""


class NoPath(ConnectError):
    """The subnet administrator gave no path."""


class Unresolved(ConnectError):
    """The peer refused a look-up. `reason` is its status."""


class WorkError(Error):
    """A SEND, a WRITE, a READ, an atomic or a receive has failed, and so has its QP."""


def exception(name: str, words: str, reason: int | None, pdata: bytes) -> Error:
    if plain := {"call": CallError, "closed": Closed, "work": WorkError}.get(name):
        return plain(words)
    kinds: dict[str, type[ConnectError]] = {
        "rejected": Rejected,
        "refused": Refused,
        "unreachable": Unreachable,
        "timed_out": TimedOut,
        "no_path": NoPath,
        "unresolved": Unresolved,
    }
    error = kinds.get(name, ConnectError)(words)
    error.reason, error.pdata = reason, pdata
    return error
