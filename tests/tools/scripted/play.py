"""Plays a script from standard input on two managers. tests/examples/scripted.rs describes the lines."""

import sys

import rdma_cep

managers, cids, now = [rdma_cep.Manager(seed=1), rdma_cep.Manager(seed=2)], [0, 0], 0
ATTRS = "dest_qp_num rq_psn sq_psn flow_label pkey path_mtu traffic_class max_rd_atomic timeout retry_cnt hop_limit"


def play(verb, side, number, qpn, pdata):
    global now
    manager, cid = managers[side], cids[side]
    own, other = f"192.0.2.{side + 1}", f"192.0.2.{2 - side}"
    if verb == "listen":
        manager.listen((own, number))
    elif verb == "connect":
        cids[side] = manager.connect(now, (own, 0), (other, number), qpn, pdata, traffic_class=104, mtu=512)
    elif verb == "accept":
        manager.accept(now, cid, qpn, pdata)
    elif verb == "reject":
        manager.reject(now, cid, pdata)
    elif verb == "wait":
        manager.handle_timeout(now := now + number * 1_000_000)
    elif verb == "attrs":
        print("attrs", *(getattr(manager.qp_attrs(cid), name) for name in ATTRS.split()))
    elif verb in ("carry", "lose"):
        for packet in manager.packets():
            print("packet", packet.hex())
            if verb == "carry":
                managers[1 - side].handle_packet(now, packet)
    else:
        getattr(manager, verb)(now, cid)


for line in sys.stdin:
    verb, side, number, qpn, pdata = line.split()
    try:
        play(verb, int(side), int(number), int(qpn), pdata.encode())
    except (ValueError, rdma_cep.Error):
        print("error")
    for side, manager in enumerate(managers):
        for event in manager.events():
            if event.kind != "delayed":
                cids[side] = event.cid
                print("event", event.cid, event.kind, event.reason or 0, manager.get_pdata(event.cid).hex())
