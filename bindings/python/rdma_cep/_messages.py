"""Messages, right or wrong, and captures."""

from __future__ import annotations

import json
import os
import warnings
from typing import Any

from . import _native
from ._values import Address, Data, host_and_port, to_bytes

_MAD_LEN = 256


class Message:
    """A CM message, such as `Message("REQ", local_qpn=17)`. `bytes` gives its MAD.

    Its fields are attributes, named as `cepctl decode --json` names them, and are 0 unless set. Each
    takes any value that fits, so a message can be wrong. GIDs are strings, and private data `bytes`.
    """

    __slots__ = ("_mad", "kind")
    kind: str
    _mad: bytes

    def __init__(self, kind: str, **fields: int | str | Data) -> None:
        self.kind, self._mad = kind, _native.blank(kind)
        for name, value in fields.items():
            setattr(self, name, value)

    @classmethod
    def parse(cls, data: Data, *, check_icrc: bool = True) -> Message:
        """Reads a MAD, or a RoCEv2 packet from its IP header on."""
        mad = to_bytes(data)
        if len(mad) != _MAD_LEN:
            mad = _native.unframe(mad, check_icrc)
        message = cls(_native.kind_of(mad))
        message._mad = mad
        return message

    def packet(self, source: str, destination: str, *, traffic_class: int = 0) -> bytes:
        """The RoCEv2 packet between two IP addresses, from its IP header to its ICRC."""
        return _native.frame(self._mad, source, destination, traffic_class)

    def fields(self) -> dict[str, Any]:
        return dict(_native.fields(self.kind, self._mad))

    def __getattr__(self, name: str) -> Any:
        if name not in self.__slots__ and name in (fields := self.fields()):
            return fields[name]
        raise AttributeError(f"this message has no field {name!r}: see its fields()")

    def __setattr__(self, name: str, value: int | str | Data) -> None:
        if name not in self.__slots__:
            value = value if isinstance(value, int | str) else to_bytes(value)
            name, value = "_mad", _native.with_field(self.kind, self._mad, name, value)
        super().__setattr__(name, value)

    def __bytes__(self) -> bytes:
        return self._mad

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Message) and self._mad == other._mad

    def __repr__(self) -> str:
        blank = Message(self.kind).fields()
        shown = [
            f", {name}={value.rstrip(bytes(1)) if isinstance(value, bytes) else value!r}"
            for name, value in self.fields().items()
            if value != blank[name]
        ]
        return f"Message({self.kind!r}{''.join(shown)})"


def ip_cm_header(source: Address, destination: str) -> bytes:
    """The 36 bytes with which the private data of a request to an IP address must begin."""
    return _native.ip_cm_header(host_and_port(source), destination)


def explain(
    path: str | os.PathLike[str], *more: str | os.PathLike[str], keep_repeats: bool = False
) -> list[dict[str, Any]]:
    """A capture's connections, as `cepctl explain --json` gives them.

    `more` are further parts of it, or the other end's. On simulated time, give `keep_repeats`, or a packet that is
    repeated within a millisecond is taken for a copy. What the command warns of is a warning here, and so is damage that follows the first connection.
    """
    lines, complaints = _native.explain([path, *more], keep_repeats)
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=2)
    return [json.loads(line) for line in lines]
