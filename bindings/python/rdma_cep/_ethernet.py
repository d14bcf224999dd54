"""Ethernet frames, and recording on simulated time."""

from __future__ import annotations

import ipaddress
import os
from collections import deque
from collections.abc import Iterable

from . import _native
from ._values import Data, PacketError, to_bytes

Path = str | os.PathLike[str]
# Where a packet of each IP version has its destination.
_DESTINATION = {4: slice(16, 20), 6: slice(24, 40)}


class Ethernet:
    """Turns the IP packets of the address `ip` into frames and back. It answers and asks ARP and neighbour discovery.

    With a `vlan`, each frame has a tag with that ID, and each packet's has `priority`. With a `gateway`, that gets
    the packets for peers that have not been heard from. Frames have no preamble and no frame check sequence.
    """

    def __init__(
        self, ip: str, mac: str, *, vlan: int | None = None, priority: int = 0, gateway: str | None = None
    ) -> None:
        if not 0 <= priority <= 7:
            raise ValueError("a VLAN priority is from 0 to 7")
        self._native = _native.Station(ip, mac, vlan, gateway)
        self.ip, self.priority = ip, priority

    def handle_frame(self, now: int, frame: Data) -> bytes | None:
        """Takes a frame, and gives its IP packet if that is for us. Call `frames` afterwards."""
        try:
            return self._native.handle_frame(now, to_bytes(frame))
        except ValueError:
            return None

    def frames(self, now: int, packets: Iterable[Data] = ()) -> list[bytes]:
        """Sends `packets`, and takes all frames that are ready. A packet waits until its peer's MAC is known."""
        for packet in packets:
            self._native.send(now, to_bytes(packet), self.priority)
        return self._native.frames()

    def mac_of(self, ip: str) -> str | None:
        """The MAC to which the frames for `ip` go, if it is known."""
        return self._native.mac_of(ip)


class Recording:
    """A pcap file of IP packets or `ethernet` frames, with times in nanoseconds. It is whole after each write."""

    def __init__(self, path: Path, *, ethernet: bool = False) -> None:
        self._native = _native.Recorder(path, ethernet)

    def write(self, now: int, packet: Data) -> None:
        self._native.write(now, to_bytes(packet))


class Port:
    """Where a host or a check meets its wire: as frames if `own` is an `Ethernet`, and else as IP packets."""

    def __init__(self, own: str | Ethernet, pcap: Path | None) -> None:
        self.ip = own if isinstance(own, str) else own.ip
        self.ethernet = None if isinstance(own, str) else own
        self._recording = None if pcap is None else Recording(pcap, ethernet=self.ethernet is not None)
        self._address = ipaddress.ip_address(self.ip)
        self.dropped: deque[PacketError] = deque(maxlen=16)

    def receive(self, now: int, received: Iterable[Data]) -> list[bytes]:
        packets = []
        for data in self._record(now, [to_bytes(data) for data in received]):
            try:
                packets.append(
                    self.ethernet._native.handle_frame(now, data) if self.ethernet else self._ours(data)
                )
            except ValueError as error:
                self.dropped.append(PacketError(str(error)))
        return [packet for packet in packets if packet]

    def _ours(self, packet: bytes) -> bytes:
        version = self._address.version
        field = _DESTINATION[version]
        if len(packet) < field.stop or packet[0] >> 4 != version:
            raise ValueError(f"the bytes are no IPv{version} packet: for frames, use an Ethernet")
        destination = ipaddress.ip_address(packet[field])
        if destination != self._address:
            raise ValueError(f"the packet is for {destination}, which is not our address")
        return packet

    def send(self, now: int, packets: list[bytes]) -> list[bytes]:
        return self._record(now, self.ethernet.frames(now, packets) if self.ethernet else packets)

    def _record(self, now: int, passing: list[bytes]) -> list[bytes]:
        for data in passing:
            if self._recording:
                self._recording.write(now, data)
        return passing
