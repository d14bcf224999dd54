"""The kernel's rdma_cm device, command by command, with nothing of librdmacm in between."""

import ctypes
import errno
import os
import select
import socket
import struct

(CREATE, DESTROY, BIND_IP, RESOLVE_IP, RESOLVE_ROUTE, QUERY_ROUTE, CONNECT, LISTEN, ACCEPT, REJECT,
 DISCONNECT, QP_ATTR, GET_EVENT, GET_OPTION, SET_OPTION, NOTIFY, JOIN_IP, LEAVE, MIGRATE, QUERY, BIND,
 RESOLVE_ADDR, JOIN, RESOLVE_SERVICE, WRITE_EVENT) = range(25)  # fmt: skip
TCP, UDP, IB = 0x106, 0x111, 0x13F
RC, UC, UD, XRC_INITIATOR, XRC_TARGET = 2, 3, 4, 9, 10
EVENTS = """addr_resolved addr_error route_resolved route_error request response connect_error
    unreachable rejected established disconnected device_removal join join_error addr_change
    timewait_exit addrinfo_resolved addrinfo_error user internal""".split()


def sockaddr(host, port=0, scope=0, flow=0):
    if ":" in host:
        ip = socket.inet_pton(socket.AF_INET6, host)
        return struct.pack(
            "=H2sI16sI", socket.AF_INET6, port.to_bytes(2, "big"), socket.htonl(flow), ip, scope
        )
    return struct.pack("=H2s4s8x", socket.AF_INET, port.to_bytes(2, "big"), socket.inet_aton(host))


def sockaddr_ib(gid, service, mask=2**64 - 1, pkey=0xFFFF):
    ip = socket.inet_pton(socket.AF_INET6, gid)
    return struct.pack("=H", 27) + struct.pack(">HI16sQQQ", pkey, 0, ip, service, mask, 0)


def offer(qpn, pdata=b"", depths=(1, 2), retries=(5, 6), srq=0, qkey=0, valid=1):
    return struct.pack("=II256s8B", qpn, qkey, pdata, len(pdata), srq, *depths, 1, *retries, valid)


def attempt(call, *arguments, **options):
    """What a call gives, or the name of its error."""
    try:
        result = call(*arguments, **options)
        return "ok" if result is None else result
    except OSError as error:
        return errno.errorcode[error.errno]


class Event:
    def __init__(self, raw):
        self.uid, self.id, kind, self.status = struct.unpack_from("=QIIi", raw)
        self.kind, self.param = EVENTS[kind], raw[20:324]
        self.ece = struct.unpack_from("=II", raw, 328)

    def pdata(self):
        return self.param[8 : 8 + self.param[264]]


class Channel:
    def __init__(self, flags=0):
        self.fd = os.open("/dev/infiniband/rdma_cm", os.O_RDWR | flags)

    def close(self):
        os.close(self.fd)

    def write(self, command, body, room=0, at=0):
        """With `room`, the response's address goes into the body `at` that offset."""
        response = ctypes.create_string_buffer(room)
        if room:
            body = body[:at] + struct.pack("=Q", ctypes.addressof(response)) + body[at:]
        os.write(self.fd, struct.pack("=IHH", command, len(body), room) + body)
        return response.raw if room else None

    def create(self, space=TCP, qp_type=RC, uid=7):
        response = self.write(CREATE, struct.pack("=QHB5x", uid, space, qp_type), 4, at=8)
        return Id(self, struct.unpack("=I", response)[0])

    def is_readable(self, timeout=0):
        return bool(select.select([self.fd], [], [], timeout)[0])

    def event(self):
        return Event(self.write(GET_EVENT, b"", 336))

    def expect(self, kind):
        assert self.is_readable(60), f"no {kind}"
        event = self.event()
        assert event.kind == kind, (event.kind, event.status, kind)
        return event


class Id:
    def __init__(self, channel, number):
        self.channel, self.number = channel, number

    def call(self, command, layout="", *fields, room=0):
        return self.channel.write(command, struct.pack("=I" + layout, self.number, *fields), room)

    def destroy(self):
        return struct.unpack("=I", self.call(DESTROY, "4x", room=4))[0]

    def bind(self, address):
        self.call(BIND, "HH128s", len(address), 0, address)

    def listen(self):
        self.call(LISTEN, "I", 0)

    def resolve(self, peer, source=b"", timeout=2000):
        self.call(RESOLVE_ADDR, "IHH4x128s128s", timeout, len(source), len(peer), source, peer)

    def resolve_route(self, timeout=2000):
        self.call(RESOLVE_ROUTE, "I", timeout)

    def route_to(self, peer):
        self.resolve(peer)
        self.channel.expect("addr_resolved")
        self.resolve_route()
        self.channel.expect("route_resolved")
        return self

    def connect(self, param, ece=(0, 0)):
        self.channel.write(CONNECT, param + struct.pack("=I4xII", self.number, *ece))

    def accept(self, param=None, uid=9, ece=(0, 0)):
        tail = struct.pack("=I4xII", self.number, *ece)
        self.channel.write(ACCEPT, struct.pack("=Q", uid) + (param or offer(0, valid=0)) + tail)

    def reject(self, pdata=b"", reason=0):
        self.call(REJECT, "BB2x256s", len(pdata), reason, pdata)

    def disconnect(self):
        self.call(DISCONNECT)

    def notify(self, event=4):
        self.call(NOTIFY, "I", event)

    def query(self, what, room=280):
        return self.call(QUERY, "I", what, room=room)

    def port(self):
        return int.from_bytes(self.query(0)[18:20], "big")

    def qp_attr(self, state):
        return self.call(QP_ATTR, "I", state, room=144)

    def set_option(self, level, name, value):
        buffer = ctypes.create_string_buffer(value)
        fields = ctypes.addressof(buffer), self.number, level, name, len(value)
        self.channel.write(SET_OPTION, struct.pack("=QIIII", *fields))

    def write_event(self, argument, kind=18, status=0):
        self.call(WRITE_EVENT, "4xIiQ", kind, status, argument)

    def resolve_service(self, flags=1):
        self.call(RESOLVE_SERVICE, "4xQ64sI4x", 7, b"name", flags)

    def join(self, group, flags=0, uid=11):
        body = struct.pack("=QIHH128s", uid, self.number, len(group), flags, group)
        return Id(self.channel, struct.unpack("=I", self.channel.write(JOIN, body, 4))[0])

    def leave(self):
        """For what `join` gave."""
        return struct.unpack("=I", self.call(LEAVE, "4x", room=4))[0]

    def migrate(self, to):
        response = to.write(MIGRATE, struct.pack("=Ii", self.number, self.channel.fd), 4)
        self.channel = to
        return struct.unpack("=I", response)[0]
