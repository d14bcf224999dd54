"""Prints the device's answer to scripted calls, right and wrong: ucma_answers.py OWN_IPV4 OWN_IPV6.

The kernel's output and that under `cepctl run` must be the same.
"""

import os
import re
import struct
import sys
import time
from pathlib import Path

import ucma
from ucma import IB, RC, TCP, UC, UD, UDP, Channel, Id, attempt, offer, sockaddr, sockaddr_ib

IPV4, IPV6 = sys.argv[1:]
ON = struct.pack("=i", 1)
ports = iter(range(21000, 22000))


def show(what, call, *arguments, **options):
    result = attempt(call, *arguments, **options)
    shown = "ok" if isinstance(result, Id) else result
    print(f"{what}: {words(shown) if isinstance(shown, bytes) else shown}")
    return result


def words(raw):
    """The 4-byte words that are not zero, each after its offset."""
    offsets = [at for at in range(0, len(raw), 4) if any(raw[at : at + 4])]
    return " ".join(f"{at}={raw[at : at + 4].hex()}" for at in offsets)


def blank(raw, *spans):
    raw = bytearray(raw)
    for start, size in spans:
        raw[start : start + size] = bytes(size)
    return bytes(raw)


def show_event(what, channel):
    assert channel.is_readable(60), what
    event = channel.event()
    print(f"{what}: {event.kind} {event.status} uid {event.uid} ece {event.ece} {words(event.param)}")
    return event


def show_queries(what, id):
    # We do not know the device's index, and librdmacm then goes by its GUID.
    show(f"{what}, addresses", lambda: blank(id.query(0), (272, 4)))
    show(f"{what}, GIDs", lambda: blank(id.query(2), (272, 4)))
    # Linux leaves bits in a path that no program reads: the service ID, the LIDs on RoCE, the rate.
    show(f"{what}, path", lambda: blank(id.query(1, 440), (16, 8), (56, 4), (71, 1)))


def show_qp(what, id):
    # The PSNs are random, and on RoCE the LID and the rate mean nothing. Linux also allows remote
    # flushes, if the device has them.
    random = (24, 8), (64, 2), (68, 1), (37, 1)
    for state in (0, 1, 2, 3, 6):
        show(f"{what}, QP state {state}", lambda state=state: blank(id.qp_attr(state), *random))


def bound(channel, address, space=TCP, qp_type=RC, uid=7):
    id = channel.create(space, qp_type, uid)
    id.bind(address)
    return id


def malformed_commands():
    channel = Channel(os.O_NONBLOCK)
    show("short header", os.write, channel.fd, b"1234")
    show("unknown command", channel.write, 99, b"")
    show("body cut short", os.write, channel.fd, struct.pack("=IHH", ucma.LISTEN, 8, 0))
    show("get option", channel.write, ucma.GET_OPTION, bytes(24))
    show("no event", channel.event)
    show("no room for an event", channel.write, ucma.GET_EVENT, b"", 100)
    show("no room for an ID", channel.write, ucma.CREATE, struct.pack("=QH6x", 1, TCP), 2, at=8)
    show("unknown port space", channel.create, 5)
    stranger, id = Id(channel, 0x7654321), channel.create()
    for name in "destroy", "listen", "disconnect", "notify", "reject", "accept", "resolve_route":
        show(f"{name} of an unknown ID", getattr(stranger, name))
        show(f"{name} from another channel", getattr(Id(Channel(), id.number), name))
    for name in "disconnect", "notify", "reject", "accept", "resolve_route":
        show(f"{name} when idle", getattr(id, name))
    show("connect when idle", id.connect, offer(17))
    show("QP when idle", id.qp_attr, 1)
    show("unknown query", id.query, 9)
    show("no room for addresses", id.query, 0, 100)
    show("leave a group", channel.write, ucma.LEAVE, struct.pack("=I4x", 5), 4)
    show_queries("idle", id)


def options():
    id = Channel().create()
    for level, name, value in [
        (0, 0, b"\x68"), (0, 0, ON), (0, 1, ON), (0, 1, b"\1"), (0, 2, ON), (0, 3, b"\x0e"),
        (0, 4, ON), (1, 0, ON), (1, 1, bytes(72)), (1, 1, bytes(5)), (2, 0, ON),
    ]:  # fmt: skip
        show(f"option {level} {name} {value.hex()[:8]}", id.set_option, level, name, value)
    show("ACK timeout of UD", Channel().create(UDP).set_option, 0, 3, b"\x0e")
    id.listen()
    show("reuse when listening", id.set_option, 0, 1, ON)
    show("one family when listening", id.set_option, 0, 2, ON)
    show("listen twice", id.listen)


def binding():
    channel = Channel()
    hosts = ["0.0.0.0", "127.0.0.1", IPV4, "::", IPV6]
    for first in hosts:
        port = next(ports)
        show_queries(f"bound to {first}", bound(channel, sockaddr(first, port)))
        for second in hosts:
            id = channel.create()
            show(f"{second} beside {first}", id.bind, sockaddr(second, port))
            id.destroy()
        show(f"UDP beside {first}", bound, channel, sockaddr(first, port), UDP)
    for host in "192.0.2.77", "2001:db8:7::7", "fe80::1":
        show(f"bind to {host}", bound, channel, sockaddr(host))
    show("bind twice", bound(channel, sockaddr(IPV4)).bind, sockaddr(IPV4))
    show("bind with a wrong size", bound, channel, sockaddr(IPV4) + bytes(4))
    show("port 0", lambda: 32768 <= bound(channel, sockaddr(IPV4)).port() < 61000)
    for space, service in (IB, 0x01060000), (TCP, 0x01060000), (TCP, 0x01110000), (IB, 0x77770000):
        address = sockaddr_ib("::", service + next(ports))
        id = show(f"AF_IB {space:x} {service:x}", bound, channel, address, space)
        if isinstance(id, Id):
            show_queries("AF_IB", id)
    port, sharers = next(ports), [channel.create(), channel.create()]
    for id in sharers:
        id.set_option(0, 1, ON)
        show("bind with reuse", id.bind, sockaddr(IPV4, port))
    show("listen beside a sharer", sharers[0].listen)
    sharers[1].destroy()
    show("listen alone", sharers[0].listen)
    for user in 65534, 0:
        os.seteuid(user)
        for port in 700, next(ports):
            show(f"user {user}, port {port}", bound, Channel(), sockaddr("0.0.0.0", port))


def resolving():
    channel = Channel()
    show("resolve another family", bound(channel, sockaddr(IPV4)).resolve, sockaddr(IPV6, 1))
    show("resolve with no route", channel.create().resolve, sockaddr("203.0.113.9", 1))
    id = bound(channel, sockaddr("0.0.0.0", next(ports)))
    show("resolve loopback", id.resolve, sockaddr("127.0.0.1", 1))
    show_event("loopback", channel)
    show("route to loopback", id.resolve_route)
    id = bound(channel, sockaddr("0.0.0.0", next(ports)))
    id.resolve(sockaddr(IPV4, 1))
    show_event("resolved", channel)
    show("resolve twice", id.resolve, sockaddr(IPV4, 1))
    show("listen once resolved", id.listen)
    show("route with no time", id.resolve_route, 0)
    show("connect with no route", id.connect, offer(17))
    show_queries("address resolved", id)
    show_qp("address resolved", id)
    id.resolve_route()
    show_event("route", channel)
    show("route twice", id.resolve_route)
    show("too much data", id.connect, offer(17, bytes(57)))
    show("no offer", id.connect, offer(17, valid=0))
    id.connect(offer(17))
    show_event("no listener", channel)
    show("connect again", id.connect, offer(17))
    show("events reported", id.destroy)


def meet(host, space=TCP, types=(RC, RC), listen_on=None):
    """A client that has its route, and its listener's channel."""
    server, client, port = Channel(), Channel(), next(ports)
    listener = bound(server, sockaddr(listen_on or host, port), space, types[1], uid=8)
    listener.listen()
    id = bound(client, sockaddr(host, next(ports)), space, types[0])
    id.set_option(0, 0, b"\x68")
    return id.route_to(sockaddr(host, port)), listener


def connection(what, qpn, host, depths=(3, 4), **kind):
    active, listener = meet(host, **kind)
    client, server = active.channel, listener.channel
    show_queries(f"{what}, routed", active)
    active.connect(offer(qpn, b"hello", depths=depths, retries=(9, 2)), ece=(0x15B3, 5))
    show_qp(f"{what}, connecting", active)
    passive = Id(server, show_event(f"{what}, request", server).id)
    show_queries(f"{what}, requested", passive)
    show_qp(f"{what}, requested", passive)
    show(f"{what}, early notify", passive.notify)
    show(f"{what}, early disconnect", passive.disconnect)
    passive.accept(offer(qpn + 1, b"welcome", depths=(2, 1), srq=1), ece=(0x15B3, 4))
    show_event(f"{what}, response", client)
    show_qp(f"{what}, answered", active)
    show(f"{what}, establish", active.accept)
    show_event(f"{what}, established", server)
    show(f"{what}, late notify", passive.notify)
    show(f"{what}, unknown notify", passive.notify, 9)
    show(f"{what}, late reject", passive.reject)
    show(f"{what}, accept twice", passive.accept, offer(qpn + 1))
    show(f"{what}, disconnect", active.disconnect)
    show_event(f"{what}, passive end", server)
    show(f"{what}, answer the disconnect", passive.disconnect)
    show_event(f"{what}, active end", client)
    show(f"{what}, disconnect again", active.disconnect)
    show_qp(f"{what}, ended", active)
    show_event(f"{what}, timewait", client)
    show_event(f"{what}, timewait", server)
    for id in active, passive, listener:
        show(f"{what}, events reported", id.destroy)


def refusals():
    for what, qpn, refuse in [
        ("reject", 41, lambda id: id.reject(b"go away")),
        ("vendor reject", 42, lambda id: id.reject(reason=35)),
        ("destroyed request", 43, Id.destroy),
        ("too much data in the accept", 44, lambda id: id.accept(offer(99, bytes(197)))),
    ]:
        active, listener = meet(IPV4)
        active.connect(offer(qpn))
        passive = Id(listener.channel, listener.channel.expect("request").id)
        show(f"{what}, unknown reason", passive.reject, reason=3)
        show(f"{what}, too much data", passive.reject, bytes(149))
        show(what, refuse, passive)
        show_event(what, active.channel)

    active, listener = meet(IPV4)
    active.connect(offer(45))
    assert listener.channel.is_readable(60)
    show("listener with an unreported request", listener.destroy)
    show("its channel", listener.channel.is_readable)
    show_event("its peer", active.channel)

    active, listener = meet(IPV4)
    active.connect(offer(46))
    Id(listener.channel, listener.channel.expect("request").id).accept(offer(47))
    active.channel.expect("response")
    show("reject the response", active.reject, b"no")
    show_event("rejected response", listener.channel)

    for what, kind in [
        ("another QP type", dict(space=IB, types=(UC, RC))),
        ("another address", dict(listen_on=IPV6)),
    ]:
        active, _ = meet(IPV4, **kind)
        active.connect(offer(48))
        show_event(what, active.channel)


def notifying_and_migrating():
    active, listener = meet(IPV4, listen_on="::")
    active.connect(offer(51))
    first, second = listener.channel, Channel()
    assert first.is_readable(60)
    show("migrate a listener", listener.migrate, second)
    show("readable", lambda: (first.is_readable(), second.is_readable()))
    show("migrate back", listener.migrate, first)
    passive = Id(first, show_event("request", first).id)
    show("migrate a request", passive.migrate, second)
    show("migrate from the wrong channel", Id(first, passive.number).migrate, second)
    passive.accept(offer(52))
    active.channel.expect("response")
    show("notify", passive.notify)
    show_event("notified", second)
    show("migrate with an event reported", passive.migrate, first)
    active.accept()
    active.destroy()
    show_event("destroyed peer", first)


def unread_events():
    first, second = Channel(), Channel()
    kept, destroyed, moved = (first.create(uid=uid) for uid in (1, 2, 3))
    for id in destroyed, moved, kept:
        id.resolve(sockaddr(IPV4, 1))
    time.sleep(1)
    show("destroy with an unread event", destroyed.destroy)
    show("migrate with an unread event", moved.migrate, second)
    show_event("the event that stayed", first)
    show_event("the event that moved", second)
    show("readable after both", lambda: (first.is_readable(), second.is_readable()))
    show("events reported after the move", moved.destroy)


def lookups():
    for what, answer in [
        ("look-up", lambda id: id.accept(offer(61, b"here"))),
        ("refused look-up", lambda id: id.reject(b"no")),
    ]:
        active, listener = meet(IPV4, UDP, (UD, UD))
        show_qp(what, active)
        active.connect(offer(0, b"who?"))
        passive = Id(listener.channel, show_event(what, listener.channel).id)
        show_queries(what, passive)
        show(f"{what}, answer", answer, passive)
        assert active.channel.is_readable(60)
        event = active.channel.event()
        print(f"{what}: {event.kind} {event.status} {words(blank(event.param, (32, 2), (36, 1)))}")
    active = Channel().create(UDP).route_to(sockaddr(IPV4, 9))
    active.connect(offer(0))
    show_event("look-up of nothing", active.channel)


def multicast():
    channel, group = Channel(os.O_NONBLOCK), sockaddr("239.1.2.3")
    show("join when idle", channel.create(UDP).join, group)
    show("join from a wildcard", bound(channel, sockaddr("0.0.0.0"), UDP).join, group)
    show("join with RC", bound(channel, sockaddr(IPV4)).join, group)
    show("join IPv6", lambda: attempt_number(bound(channel, sockaddr(IPV6), UDP).join, sockaddr("ff0e::1")))
    id = bound(channel, sockaddr(IPV4), UDP)
    show("join no group", id.join, sockaddr("0.0.0.0"))
    show("join with unknown flags", id.join, group, 2)
    for flags in 0, 1:
        membership = id.join(group, flags)
        event = channel.expect("join")
        # The rate is the link's in some kernels.
        print(f"joined: {event.uid} {event.id == membership.number} {words(blank(event.param, (36, 1)))}")
        print(f"IGMP: {'030201EF' in Path('/proc/net/igmp').read_text()}")
        show("leave from another channel", Id(Channel(), membership.number).leave)
        show("leave", membership.leave)
        show("leave again", membership.leave)
    membership = id.join(group)
    assert channel.is_readable(60)
    show("leave with its event unread", membership.leave)
    show("its event", channel.event)
    show("events of the member", id.destroy)


def attempt_number(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return error.errno


def newer_commands():
    channel = Channel()
    id = channel.create()
    for kind in 9, 18, 19:
        if show(f"write event {kind}", id.write_event, 0x1122334455667788, kind, -5) == "ok":
            event = channel.event()
            print(f"written: {event.kind} {event.uid} {event.status} {words(event.param)}")
    show("write an event of an unknown ID", Id(channel, 0x7654321).write_event, 1)
    show("service when idle", id.resolve_service)
    show("service from a wildcard", bound(channel, sockaddr("0.0.0.0")).resolve_service)
    for flags in 0, 1, 2:
        show(f"service on RoCE {flags}", bound(channel, sockaddr(IPV4)).resolve_service, flags)
    show("events of the writer", id.destroy)


malformed_commands()
options()
binding()
resolving()
connection("IPv4", 21, IPV4)
connection("IPv6", 23, IPV6, listen_on="::")
connection("UC", 25, IPV4, space=IB, types=(UC, UC))
connection("XRC", 27, IPV4, depths=(0, 4), space=IB, types=(ucma.XRC_INITIATOR, ucma.XRC_TARGET))
refusals()
notifying_and_migrating()
unread_events()
lookups()
multicast()
if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 18):
    newer_commands()
else:
    print("skipped: this kernel lacks commands 23 and 24")
