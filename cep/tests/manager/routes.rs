//! What a route gives a connection: its class, its MTU, its port space, and word of failures.

use rdma_cep::mad::{FlowLabel, Mtu, QpType, Unreachable};

use crate::pair::*;

/// Carries the one message that `from` has queued, and checks that it was sent in the class 104.
#[track_caller]
fn pass_in_class(from: &mut Side, kind: Kind, to: &mut Side, label: FlowLabel) -> Mad {
    let datagram = from.poll_transmit().unwrap();
    let (route, mad) = (datagram.route(), *Mad::parse(datagram.mad()).unwrap());
    assert_eq!((mad.kind(), route.traffic_class, route.flow_label), (kind, 104, label));
    to.hears(&mad).events();
    mad
}

#[test]
fn every_message_takes_the_class_of_the_req_whatever_its_packet_had() {
    let (mut a, mut p) = pair();
    let params = ConnectParams::new(ACTIVE_QPN).traffic_class(104);
    for port in [PORT + 1, PORT] {
        let cid = a.open_to(&a.target(port), &params);
        let label = a.route(cid).unwrap().flow_label;
        assert_ne!(label.get(), 0);
        let req = pass_in_class(&mut a, Req, &mut p, label);
        if port != PORT {
            pass_in_class(&mut p, Rej, &mut a, label);
            continue;
        }
        pass_in_class(p.hears(&req), Mra, &mut a, label);
        p.accepts();
        pass_in_class(&mut p, Rep, &mut a, label);
        a.confirms();
        pass_in_class(&mut a, Rtu, &mut p, label);
        a.disconnects();
        let dreq = pass_in_class(&mut a, Dreq, &mut p, label);
        p.destroys();
        pass_in_class(&mut p, Drep, &mut a, label);
        pass_in_class(p.hears(&dreq), Drep, &mut a, label);
    }
}

#[test]
fn an_mtu_above_the_routes_is_neither_offered_nor_accepted() {
    let (mut a, mut p) = pair();
    p.route.max_mtu = Some(Mtu::BYTES_1024);
    let params = ConnectParams::new(ACTIVE_QPN).mtu(Mtu::BYTES_4096);
    a.open_to(&a.target(PORT).max_mtu(Some(Mtu::BYTES_2048)), &params);
    let req = a.sends(Req);
    assert_eq!(req.get::<mad::Req>().unwrap().mtu(), Mtu::BYTES_2048);
    let rej = p.hears(&req).sends(Rej);
    assert_eq!((reason(&rej).0, rej.get::<mad::Rej>().unwrap().ari()), (26, &[0x30][..]));

    a.open_to(&a.target(PORT).max_mtu(Some(Mtu::BYTES_1024)), &params);
    assert_eq!(pass(&mut a, Req, &mut p), [EventKind::Request]);
}

#[test]
fn uc_and_xrc_connect_in_the_ib_port_space_and_reach_the_listener_of_their_port() {
    for (qp_type, space) in [(QpType::Rc, 0x106), (QpType::Uc, 0x13f), (QpType::Xrc, 0x13f)] {
        let (mut a, mut p) = pair();
        a.open_to(&a.target(PORT), &ConnectParams::new(ACTIVE_QPN).qp_type(qp_type));
        assert_eq!(a.service_id(a.cid()).unwrap().get(), space << 16 | u64::from(PORT));
        assert_eq!(pass(&mut a, Req, &mut p), [EventKind::Request]);
    }
}

#[test]
fn an_unreachable_peer_is_noted_and_retried_until_it_answers() {
    let (mut a, mut p) = pair();
    let (cid, route) = (a.open(1), a.route);
    a.sends(Req);
    a.handle_unreachable(&Route::ip(ip(1), ip(9)), Unreachable::Host);
    assert_eq!(a.unreachable(cid), Ok(None));
    a.handle_unreachable(&route, Unreachable::Port);
    assert_eq!(a.unreachable(cid), Ok(Some(Unreachable::Port)));
    a.waits();
    handshake(&mut a, &mut p, &AcceptParams::new(PASSIVE_QPN));
    assert_eq!(a.unreachable(cid), Ok(None));
}
