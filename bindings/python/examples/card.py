#!/usr/bin/env python3
"""A card's data path in software, which speaks rping. It is a program for `--exec`:

    cepctl listen 192.0.2.9:7174 --via ethernet --interface eth0 --mac 02:00:00:00:00:09 \\
        --exec "card.py eth0 02:00:00:00:00:09"

A third argument is the VLAN. Where real firmware would write a QP's registers, this starts a process. With
`listen` that is rping's server, and with `connect` its client. It needs root, for a packet socket.
"""

import contextlib
import dataclasses
import json
import os
import select
import signal
import socket
import struct
import sys
import time
from pathlib import Path
from typing import Any, TypeVar

from rdma_cep import Ethernet, Host, Link, Pending, QpAttrs

T = TypeVar("T")
# rping offers a buffer as its address, its key and its size.
OFFER = struct.Struct("!QII")
ETH_P_ALL, SOL_PACKET, PACKET_ADD_MEMBERSHIP, PACKET_MR_PROMISC = 3, 263, 1, 1


class Card:
    def __init__(self, told: dict[str, Any], interface: str, mac: str, vlan: int | None) -> None:
        self.socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        self.socket.bind((interface, ETH_P_ALL))
        promiscuous = struct.pack("iHH8x", socket.if_nametoindex(interface), PACKET_MR_PROMISC, 0)
        self.socket.setsockopt(SOL_PACKET, PACKET_ADD_MEMBERSHIP, promiscuous)
        # The kernel takes the tag off each frame that arrives.
        self.tag = struct.pack("!HH", 0x8100, vlan) if vlan else b""
        ip = told["local"].rpartition(":")[0].strip("[]")
        self.host = Host(Ethernet(ip, mac, vlan=vlan, priority=told["sl"] & 7))
        attrs = QpAttrs(**{field.name: told[field.name] for field in dataclasses.fields(QpAttrs)})
        self.link: Link = self.host.attach(told["qpn"], attrs)

    def finish(self, work: Pending[T]) -> T:
        frames: list[bytes] = []
        while True:
            for frame in self.host.step(time.monotonic_ns(), frames):
                self.socket.send(frame)
            if work.done:
                return work.result()
            frames = [self.socket.recv(9000)] if select.select([self.socket], [], [], 0.05)[0] else []
            frames = [frame[:12] + self.tag + frame[12:] for frame in frames]

    def serve(self) -> None:
        while True:
            address, rkey, size = OFFER.unpack(self.finish(self.link.receive()).data)
            text = self.finish(self.link.read(address, rkey, size))
            self.finish(self.link.send(bytes(OFFER.size)))
            address, rkey, size = OFFER.unpack(self.finish(self.link.receive()).data)
            self.finish(self.link.write(address, rkey, text[:size]))
            self.finish(self.link.send(bytes(OFFER.size)))

    def ping(self) -> None:
        self.host.memory[:16] = b"from the card\0\0\0"
        for address in 0, 16:
            self.finish(self.link.send(OFFER.pack(address, self.host.rkey, 16)))
            self.finish(self.link.receive())
        print("echo:", self.host.memory[16:29].decode(errors="replace"), file=sys.stderr, flush=True)
        self.finish(self.link.closed)


def main(interface: str, mac: str, vlan: str = "") -> None:
    told = json.load(sys.stdin)
    running = Path(f"card-{told['cid']}.pid")
    if told["event"] == "ended":
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(running.read_text()), signal.SIGTERM)
        running.unlink()
        return
    # The QP is ready before this program ends, and so before the REP or the RTU leaves.
    card = Card(told, interface, mac, int(vlan) if vlan else None)
    if pid := os.fork():
        running.write_text(str(pid))
    elif told["event"] == "request":
        card.serve()
    else:
        card.ping()


if __name__ == "__main__":
    main(*sys.argv[1:])
