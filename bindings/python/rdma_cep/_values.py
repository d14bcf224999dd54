"""Addresses, options, attributes and exceptions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypedDict

Address = str | tuple[str, int]


def host_and_port(address: Address) -> tuple[str, int]:
    if not isinstance(address, str):
        return address
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536) or (":" in host and host[0] != "["):
        raise ValueError(f"{address!r} is no address: write 192.0.2.2:7471 or [2001:db8::2]:7471")
    return host.strip("[]"), int(port)


class Settings(TypedDict, total=False):
    """Those of the Rust `Config`. `response_timeout` is an exponent, and `keepalive` in seconds."""

    ca_guid: int
    response_timeout: int
    max_cm_retries: int
    backlog: int
    max_connections: int
    keepalive: float


class AcceptOptions(TypedDict, total=False):
    psn: int
    responder_resources: int
    initiator_depth: int
    rnr_retry_count: int
    flow_control: bool
    srq: bool


class ConnectOptions(AcceptOptions, total=False):
    """`timeout` is in seconds, and `mtu` in bytes."""

    timeout: float
    retry_count: int
    traffic_class: int
    mtu: int
    qp_type: Literal["RC", "UC", "XRC"]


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


def exception(name: str, words: str, reason: int | None, pdata: bytes) -> Error:
    if name in ("call", "closed"):
        return (CallError if name == "call" else Closed)(words)
    kinds: dict[str, type[ConnectError]] = {
        "rejected": Rejected,
        "refused": Refused,
        "unreachable": Unreachable,
        "timed_out": TimedOut,
        "no_path": NoPath,
    }
    error = kinds.get(name, ConnectError)(words)
    error.reason, error.pdata = reason, pdata
    return error
