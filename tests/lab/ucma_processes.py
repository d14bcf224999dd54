"""Uses the device as processes and threads do: ucma_processes.py CASE ADDRESS [PORT [COUNT]]."""

import contextlib
import os
import select
import signal
import socket
import struct
import sys
import threading
from pathlib import Path

from ucma import Channel, Id, attempt, offer, sockaddr, sockaddr_ib

HOST = sys.argv[2]


def listening(port=0):
    listener = Channel().create()
    listener.bind(sockaddr(HOST, port))
    listener.listen()
    return listener


def connected(qpn):
    listener = listening()
    active = Channel().create().route_to(sockaddr(HOST, listener.port()))
    active.connect(offer(qpn))
    passive = Id(listener.channel, listener.channel.expect("request").id)
    passive.accept(offer(qpn + 1))
    active.channel.expect("response")
    active.accept()
    passive.channel.expect("established")
    return active, passive


def sharing():
    # Threads wait for events on a channel while others send commands on it.
    channel, got = Channel(), []
    waiters = [threading.Thread(target=lambda: got.append(channel.event().uid)) for _ in range(8)]
    callers = [
        threading.Thread(target=lambda uid=uid: channel.create(uid=uid).resolve(sockaddr(HOST, 1)))
        for uid in range(1, 9)
    ]
    [thread.start() for thread in waiters + callers]
    [thread.join() for thread in waiters + callers]
    assert sorted(got) == list(range(1, 9)) and not channel.is_readable(), got

    # A duplicate is the same channel, and keeps it open. So does a child.
    active, passive = connected(70)
    copy = os.dup(active.channel.fd)
    active.channel.close()
    active.channel.fd = copy
    if (child := os.fork()) == 0:
        os.closerange(copy + 1, 1024)
        active.disconnect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    poller = select.epoll()
    poller.register(copy, select.EPOLLIN | select.EPOLLET)
    passive.channel.expect("disconnected")
    assert poller.poll(0) == []
    passive.destroy()
    assert poller.poll(60) == [(copy, select.EPOLLIN)]
    active.channel.expect("disconnected")

    # A signal interrupts the wait for an event.
    def interrupt(*_):
        raise TimeoutError(110, "alarm")

    signal.signal(signal.SIGALRM, interrupt)
    idle = Channel()
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    assert attempt(idle.event) == "ETIMEDOUT"

    # Closing a channel disconnects its IDs, and frees their ports.
    active, passive = connected(72)
    port = active.port()
    active.channel.close()
    passive.channel.expect("disconnected")
    listening(port)


def unread():
    """Events that were not read go with their ID, and the others keep their order."""
    channel, other = Channel(os.O_NONBLOCK), Channel()
    ids = {uid: channel.create(uid=uid) for uid in range(1, 401)}
    [id.resolve(sockaddr(HOST, 1)) for id in ids.values()]
    assert channel.event().uid == 1
    assert [ids.pop(uid).destroy() for uid in (3, 1, 400)] == [0, 1, 0]
    assert ids.pop(4).migrate(other) == 0 and other.event().uid == 4
    assert [channel.expect("addr_resolved").uid for _ in ids] == list(ids)
    assert not channel.is_readable() and not other.is_readable()

    # Meanwhile another thread takes events. Each is either taken and counted, or gone.
    channel, taken = Channel(), []
    ids = [channel.create(uid=uid) for uid in range(1, 401)]
    last = channel.create(uid=999)
    [id.resolve(sockaddr(HOST, 1)) for id in [*ids, last]]
    taker = threading.Thread(target=lambda: taken.extend(iter(lambda: channel.event().uid, 999)))
    taker.start()
    counts = [1 if uid % 2 else id.destroy() for uid, id in enumerate(ids, 1)]
    taker.join()
    assert taken == [uid for uid, count in enumerate(counts, 1) if count], taken

    # A close that leaves an event unread is not overtaken by a later call.
    holder, heir = Channel().create(), Channel().create()
    holder.resolve(sockaddr(HOST, 1))
    address, binds = sockaddr(HOST, holder.port()), []
    binder = threading.Thread(target=lambda: binds.append(attempt(heir.bind, address)))
    with stopped_server(heir.channel):
        holder.channel.close()
        binder.start()
        binder.join(0.2)
    binder.join()
    assert binds == ["ok"], binds


@contextlib.contextmanager
def stopped_server(channel):
    with socket.socket(fileno=os.dup(channel.fd)) as own:
        server, _, _ = struct.unpack("3i", own.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    os.kill(server, signal.SIGSTOP)
    signal.alarm(60)
    threads = list(Path(f"/proc/{server}/task").glob("*/status"))
    while not all("(stopped)" in status.read_text() for status in threads):
        os.sched_yield()
    try:
        yield
    finally:
        signal.alarm(0)
        os.kill(server, signal.SIGCONT)


def relisten():
    """As perftest does: the request is under way before its port is listened on again."""
    listener = listening()
    port = listener.port()
    listener.destroy()
    refused, early = (Channel().create().route_to(sockaddr(HOST, port)) for _ in range(2))
    refused.connect(offer(1))
    assert refused.channel.expect("rejected").status == 8
    listener = Channel().create()
    listener.bind(sockaddr(HOST, port))
    early.connect(offer(2))
    assert not early.channel.is_readable(0.05)
    listener.listen()
    listener.channel.expect("request")


def long_closed():
    """The first request after a long quiet is refused as any other."""
    listener = listening()
    active = Channel().create().route_to(sockaddr(HOST, listener.port()))
    listener.destroy()
    assert not active.channel.is_readable(10.5)
    active.connect(offer(1))
    assert active.channel.expect("rejected").status == 8


def closing():
    """As rping does: a thread begins to wait just after the channel is closed."""
    channel, errors = Channel(), []
    channel.close()
    # librdmacm has freed the memory that held the descriptor, so it may read as any number.
    for fd in channel.fd, 1 << 30, -1, -(1 << 30):
        channel.fd = fd
        errors.clear()
        late = threading.Thread(target=lambda: errors.append(attempt(channel.event)))
        late.start()
        late.join(0.05)
        assert not errors, fd
        late.join()
        assert errors == ["EBADF"], errors


def removal():
    active, passive = connected(74)
    print("ready", flush=True)
    assert active.channel.event().kind == "device_removal"
    assert attempt(active.channel.event) == "ENODEV"
    assert {passive.channel.event().uid, passive.channel.event().uid} == {7, 9}
    assert attempt(active.disconnect) == attempt(active.channel.create) == "ENODEV"
    # Two resolutions, the response and the removal.
    assert active.destroy() == 4


def leftovers():
    """A dead server takes its unread events with it, and each ID that is left is told once."""
    channel, witness = Channel(), Channel().create()
    ids = [channel.create(uid=uid) for uid in (1, 2)]
    [id.resolve(sockaddr(HOST, 1)) for id in ids]
    print("ready", flush=True)
    witness.channel.expect("device_removal")
    while attempt(channel.create) != "ENODEV":
        pass
    assert ids[0].destroy() == 0
    assert channel.expect("device_removal").uid == 2
    assert ids[1].destroy() == 1


def limits():
    channel = Channel()
    id = channel.create()
    # A client that never takes its events fills no queue.
    assert [attempt(id.write_event, 1) for _ in range(1025)] == ["ok"] * 1024 + ["ENOBUFS"]
    made = 1
    while isinstance(refusal := attempt(channel.create), Id):
        made += 1
    assert (made, refusal) == (65536, "ENOMEM"), (made, refusal)
    channel.close()
    channels = []
    while isinstance(refusal := attempt(Channel), Channel):
        channels.append(refusal)
    assert refusal == "EMFILE" and len(channels) < 100, (refusal, len(channels))
    channels[0].create()


def deaf():
    """A client that sends commands, or rubbish, and reads no replies, holds up no other."""
    channel = Channel()
    with socket.socket(fileno=os.dup(channel.fd)) as raw:
        create = struct.pack("=IHHQQHB5x", 0, 24, 4, 7, 0, 0x106, 2)
        for turn in range(5000):
            raw.send(struct.pack("=4I32x", 0xCE900000, turn % 100, turn, len(create)) + create)
        raw.send(b"rubbish")
    assert attempt(channel.create) == "ENODEV"
    connected(76)


def welcome():
    channel = listening(int(sys.argv[3])).channel
    print("listening", flush=True)
    request = channel.expect("request")
    print(request.pdata().rstrip(b"\0").decode())
    Id(channel, request.id).accept(offer(18, b"welcome"))
    channel.expect("established")
    channel.expect("disconnected")


def greet():
    active = Channel().create().route_to(sockaddr(HOST, int(sys.argv[3])))
    active.connect(offer(19, b"hello"))
    print(active.channel.expect("response").pdata().rstrip(b"\0").decode())
    active.accept()
    active.disconnect()
    active.channel.expect("disconnected")


def welcome_by_gid():
    listener = Channel().create()
    listener.bind(sockaddr_ib(HOST, 0x01060000 + 7001))
    listener.listen()
    print("listening", flush=True)
    request = listener.channel.expect("request")
    assert request.pdata() == b"\0ello".ljust(92, b"\0")
    passive = Id(listener.channel, request.id)
    assert passive.query(0)[152:168] == socket.inet_pton(socket.AF_INET6, "fe80::a1")
    passive.accept(offer(18, b"welcome"))
    signal.pause()


def connect_by_gid():
    channel = Channel()
    active = channel.create().route_to(sockaddr_ib(HOST, 0x01060000 + 7001, pkey=0x8123))
    active.connect(offer(17, b"hello"))
    assert channel.expect("response").pdata().startswith(b"welcome")
    # The partition's MTU, then the peer's LID and the partition's SL, then the P_Key's index.
    attributes = active.qp_attr(2)
    assert (attributes[12], attributes[64], attributes[66], active.qp_attr(1)[124]) == (3, 20, 3, 1)
    outsider = channel.create()
    outsider.resolve(sockaddr_ib("fe80::c1", 0x01060000 + 7001, pkey=0x8123))
    channel.expect("addr_resolved")
    outsider.resolve_route()
    assert channel.expect("route_error").status == -22


def hold():
    channel, port, count = Channel(), *map(int, sys.argv[3:])
    for qpn in range(os.getpid() * 1000, os.getpid() * 1000 + count):
        id = channel.create().route_to(sockaddr(HOST, port))
        id.connect(offer(qpn & 0xFFFFFF))
        channel.expect("response")
        id.accept()
    print(f"holding pid={os.getpid()}", flush=True)
    sys.stdin.readline()
    print(f"still readable={channel.is_readable()}", flush=True)


def count():
    """Accepts everything, and never answers a disconnect."""
    channel, ended = listening(int(sys.argv[3])).channel, 0
    print("listening", flush=True)
    while event := channel.event():
        if event.kind == "request":
            Id(channel, event.id).accept(offer(0x1000 + event.id))
        elif event.kind == "disconnected":
            ended += 1
            print(f"disconnected {ended}.", flush=True)


def again():
    """Connects again and again, and leaves each disconnect to the peer."""
    for qpn in range(0x2000, 0x2100):
        channel = Channel()
        id = channel.create().route_to(sockaddr(HOST, int(sys.argv[3])))
        id.connect(offer(qpn))
        if channel.event().kind == "response":
            id.accept()
            channel.event()
            id.disconnect()
        channel.close()


globals()[sys.argv[1]]()
print("passed")
