"""Sends each defect to Linux and to a `Host`, which must do the same: against_linux.py TAP IPV4 IPV6 PORT

Linux listens on the port at both addresses. For a defect in a REP, this prints a line that asks for a client.
"""

import itertools
import select
import socket
import sys
import time

from defects import DEFECTS, Defect, Design, kind_of, reason_of
from rdma_cep import ConnectError, Ethernet, Host, Manager

TAP, LINUX_4, LINUX_6, PORT = *sys.argv[1:4], int(sys.argv[4])
LINUX = {4: LINUX_4, 6: LINUX_6}
MAC = "02:00:00:00:de:f0"
OWN = {4: "198.51.100.210", 6: "2001:db8::210"}
ANSWERS = {"REP": "taken", "RTU": "taken"}
seeds = itertools.count(time.time_ns())


def host_at(ip: str, mac: str) -> Host:
    return Host(Ethernet(ip, mac), manager=Manager(next(seeds), repeats_early=False, response_timeout=23))


def answer_in(frames: list[bytes]) -> str | None:
    for frame in frames:
        if kind_of(frame) == "REJ":
            return f"REJ {reason_of(frame)}"
        if kind_of(frame) in ANSWERS:
            return ANSWERS[kind_of(frame)]
    return None


def ours(defect: Defect, version: int) -> str:
    design, peer = host_at(OWN[version], MAC), host_at(LINUX[version], "02:00:00:00:00:99")
    listener, client = (design, peer) if defect.kind == "REP" else (peer, design)
    listener.listen(PORT)
    client.connect(((OWN if defect.kind == "REP" else LINUX)[version], PORT))
    frames: list[bytes] = []
    for now in range(8):
        frames = peer.step(now, Design(design, defect).step(now, frames))
        if answer := answer_in(frames):
            return answer
    return "silence"


def exchange(nodes: list, is_over, seconds: float = 60) -> list[bytes]:
    """Carries frames until `is_over` holds for those that Linux has sent to us, and gives those."""
    heard: list[bytes] = []
    end, frames = time.monotonic() + seconds, []
    while True:
        for node in nodes:
            for frame in node.step(time.monotonic_ns(), frames):
                wire.send(frame)
        if is_over(heard) or time.monotonic() > end:
            return heard
        frames = [wire.recv(9000)] if select.select([wire], [], [], 0.02)[0] else []
        frames = [frame for frame in frames if frame[0] & 1 or frame[:6].hex(":") == MAC]
        heard += frames


def linuxs(defect: Defect, version: int) -> str:
    host = host_at(OWN[version], MAC)
    design, sound = Design(host, defect), Design(host, DEFECTS[0])
    if defect.kind == "REP":
        host.listen(PORT)
        print(f"connect to={OWN[version]}", flush=True)
        answer = answer_in(exchange([design], answer_in))
        link = host.accept()
        if link.done:
            link.result().disconnect()
        exchange([sound], lambda _: False, 0.2)
        return answer or "silence"

    # A sound request comes first, so that each side knows the other's MAC.
    refused = host.connect((LINUX[version], 1))
    exchange([sound], lambda _: refused.done)
    connecting = host.connect((LINUX[version], PORT))
    exchange([design], lambda _: True)
    # Silence counts only once a later, sound connection has come up, and the defective request has had more time.
    later = host.connect((LINUX[version], PORT))
    exchange([sound], lambda _: later.done)
    later.result().disconnect()
    exchange([sound], lambda _: connecting.done, 0.3)
    if not connecting.done:
        return "silence"
    try:
        connecting.result().disconnect()
    except ConnectError as error:
        return f"REJ {error.reason}"
    exchange([sound], lambda _: connecting.result().closed.done)
    return "taken"


wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
wire.bind((TAP, 3))
differences = 0
for defect in DEFECTS:
    for version in defect.versions:
        theirs, own = linuxs(defect, version), ours(defect, version)
        differences += theirs != own or (own == "taken") == bool(defect.words)
        print(f"{defect.name}, IPv{version}: Linux {theirs}, ours {own}", flush=True)
assert not differences, f"{differences} verdicts differ"
print("agreed")
