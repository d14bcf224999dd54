"""Prints what the device answers on a host with two ports, rules, a VLAN and a bond: ucma_hosts.py OWN_IPV4.

`ucma_hosts.py build` makes that host in a guest, and `ucma_hosts.py remove` undoes it. The kernel's
output and that under `cepctl run` must be the same, with a default type of service of 104.
"""

import ctypes
import os
import socket
import struct
import subprocess
import sys
import time

from ucma import Channel, Id, attempt, offer, sockaddr

SECOND, NEIGHBOUR = "192.0.2.1", "192.0.2.2"


def sh(script):
    subprocess.run(["bash", "-ec", script], check=True)


def build():
    sh(f"""
        for m in $(cat /modules/links); do [ -d /sys/module/$m ] || insmod /modules/$m.ko; done
        echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
        mkdir -p /var/run; ip netns add far
        ip netns exec far sh -c 'echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad'
        ip -b - <<E
            link add v0 address 02:00:00:00:01:01 up type veth peer v1 netns far
            link add v0.5 link v0 up type vlan id 5 egress-qos-map 2:3
            link add b0 type veth peer b1 netns far
            link add c0 type veth peer c1 netns far
            link add bond5 type bond mode active-backup fail_over_mac active
            link set b0 master bond5
            link set c0 master bond5
            link set bond5 up
            address add {SECOND}/24 dev v0
            address add 2001:db8:1::1/64 dev v0
            address add 10.5.0.1/24 dev v0.5
            address add 10.6.0.1/24 dev bond5
E
        ip -n far -b - <<E
            link set v1 up
            link set b1 up
            link set c1 up
            link add v1.5 link v1 up type vlan id 5
            address add {NEIGHBOUR}/24 dev v1
            address add 192.0.2.3/24 dev v1
            address add 2001:db8:1::2/64 dev v1
            address add 10.5.0.2/24 dev v1.5
            address add fe80::55/64 dev v1.5
E
        ip rule add from {SECOND} lookup 7
        ip route add 203.0.113.0/24 via {NEIGHBOUR} table 7
        rdma link add rxe1 type rxe netdev v0
        rdma link add rxe2 type rxe netdev bond5
    """)


def remove():
    sh(
        "rdma link delete rxe1; rdma link delete rxe2; ip rule del lookup 7; ip link del bond5; ip netns del far"
    )


def device_of(id):
    """The GUID, the port and the device's index."""
    raw = id.query(0)
    return raw[:9].hex(), struct.unpack_from("=I", raw, 272)[0]


def resolved(what, peer, source=b"", timeout=4000):
    id = Channel().create()
    if (result := attempt(id.resolve, peer, source, timeout)) != "ok":
        return print(f"{what}: {result}")
    event = id.channel.event()
    print(f"{what}: {event.kind} {event.status}")
    if event.kind == "addr_resolved":
        id.resolve_route()
        id.channel.expect("route_resolved")
        path = id.query(1, 440)[16:]
        print(f"  on {device_of(id)} from {path[24:40].hex()} class {path[48]} level {path[53] & 15}")
    return id


def routes():
    resolved("by a rule", sockaddr("203.0.113.5", 1), sockaddr(SECOND))
    resolved("without its source", sockaddr("203.0.113.5", 1))
    resolved("on a VLAN", sockaddr("10.5.0.2", 1))
    resolved("link-local on a VLAN", sockaddr("fe80::55", 1, socket.if_nametoindex("v0.5")))
    id = resolved("with a flow label", sockaddr("2001:db8:1::2", 1), sockaddr("2001:db8:1::1", flow=0x12345))
    # On RoCE, Linux leaves a bit of the peer's MAC in the field before the label.
    print(f"  label {int.from_bytes(id.query(1, 440)[60:63], 'big') & 0xFFFFF:x}")


def neighbours():
    sh("ip neigh flush dev v0; ip -n far link set v1 arp off")
    late = subprocess.Popen("sleep 0.8; ip -n far link set v1 arp on", shell=True)
    id = resolved("after a lost ARP request", sockaddr("192.0.2.3", 1), timeout=20000)
    late.wait()
    resolved("absent", sockaddr("192.0.2.77", 1), timeout=1500)
    sh("ip neigh replace 192.0.2.3 lladdr 02:00:00:00:09:09 dev v0 nud reachable")
    event = id.channel.expect("unreachable")
    print(f"the neighbour moves: {event.status}")
    sh("ip neigh flush dev v0")


def connected(listener, host, qpn):
    active = Channel().create().route_to(sockaddr(host, listener.port()))
    active.connect(offer(qpn, depths=(0, 0)))
    passive = Id(listener.channel, listener.channel.expect("request").id)
    passive.accept(offer(qpn + 1, depths=(4, 4)))
    depths = active.channel.expect("response").param[266:268]
    print(
        f"{host}: on {device_of(passive)}, depths {list(depths)} {list(active.qp_attr(3)[130:131] + active.qp_attr(2)[131:132])}"
    )
    active.accept()
    passive.channel.expect("established")
    return active


def ports(own):
    listener = Channel().create()
    listener.bind(sockaddr("0.0.0.0"))
    listener.listen()
    first, second = connected(listener, own, 20), connected(listener, SECOND, 22)
    sh("rdma link delete rxe1")
    kind = second.channel.event().kind
    time.sleep(1)
    print(
        f"removed: {kind} {attempt(second.disconnect)}, and the other port's is told: {first.channel.is_readable()}"
    )
    sh("rdma link add rxe1 type rxe netdev v0")
    while attempt(Channel().create().bind, sockaddr(SECOND)) != "ok":
        time.sleep(0.2)
    active = Channel().create().route_to(sockaddr(SECOND, listener.port()))
    active.connect(offer(24))
    while listener.channel.event().kind != "request":
        pass
    print("the port that returned takes requests")


def failover():
    sh("ip link set bond5 type bond active_slave b0")
    time.sleep(1)
    id = Channel().create()
    id.bind(sockaddr("10.6.0.1"))
    sh("ip link set bond5 type bond active_slave c0")
    print(f"failover: {id.channel.expect('addr_change').status}")


def namespace(own):
    if os.fork() == 0:
        assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET
        resolved("from an empty namespace", sockaddr(own, 1))
        sys.stdout.flush()
        os._exit(0)
    os.wait()


if sys.argv[1] in ("build", "remove"):
    globals()[sys.argv[1]]()
else:
    namespace(sys.argv[1])
    routes()
    neighbours()
    failover()
    ports(sys.argv[1])
