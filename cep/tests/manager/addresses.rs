//! Who counts as the peer, and which path a QP is given.

use rdma_cep::mad::{AprStatus, Gid, Lid, PKey, Path};

use crate::pair::*;

fn gid(text: &str) -> Gid {
    text.parse::<std::net::IpAddr>().unwrap().into()
}

/// A connection over native InfiniBand, from LID 1 to LID 2.
fn on_infiniband(remote_gid: &str, hop_limit: u8) -> (Side, Side, Path) {
    let (mut a, mut p) = pair();
    let mut path = Path::default();
    path.set_local_gid(gid("fe80::1")).set_remote_gid(gid(remote_gid)).set_hop_limit(hop_limit);
    path.set_local_lid(Lid::new(1)).set_remote_lid(Lid::new(2));
    a.route = Route::infiniband(&path, PKey::DEFAULT);
    p.route = Route::infiniband(&path.reversed(), PKey::DEFAULT);
    let target = Target::infiniband(path, PKey::DEFAULT, ServiceId::tcp(PORT));
    a.open_to(&target, &ConnectParams::new(ACTIVE_QPN));
    handshake(&mut a, &mut p, &AcceptParams::new(PASSIVE_QPN));
    (a, p, path)
}

#[test]
fn within_a_subnet_the_lid_names_the_peer_and_beyond_it_the_gid() {
    for (peer, from_gid, from_lid, is_heard) in [
        ("fe80::2", Gid::NONE, 2, true),
        ("fe80::2", gid("fe80::2"), 2, true),
        ("fe80::2", Gid::NONE, 3, false),
        ("fe80::2", gid("fec0::9"), 2, false),
        ("fec0::2", gid("fec0::2"), 3, true),
        ("fec0::2", gid("fec0::9"), 2, false),
    ] {
        let (mut a, mut p, _) = on_infiniband(peer, 2);
        (a.route.remote_gid, a.route.remote_lid) = (from_gid, Lid::new(from_lid));
        p.disconnects();
        assert_eq!(!pass(&mut p, Dreq, &mut a).is_empty(), is_heard, "{from_gid} {from_lid}");
    }
}

#[test]
fn each_side_sees_an_infiniband_path_from_its_own_end() {
    let (a, p, path) = on_infiniband("fec0::2", 2);
    for (side, own) in [(a, path), (p, path.reversed())] {
        let given = side.qp_attrs(side.cid(), QpStage::ReadyToReceive).unwrap().path.unwrap();
        let ends = |path: Path| (path.local_gid(), path.remote_gid(), path.remote_lid());
        assert_eq!(ends(given), ends(own));
    }
}

#[test]
fn migration_keeps_the_interface_only_for_a_link_local_peer() {
    for (peer, scope_id) in [("fe80::12", 7), ("2001:db8::12", 0)] {
        let (mut a, mut p) = pair();
        a.route = Route::ip(gid("fe80::1").ip(), gid("fe80::2").ip());
        a.route.scope_id = 7;
        a.open_to(&Target::roce(a.route, ServiceId::tcp(PORT)), &ConnectParams::new(ACTIVE_QPN));
        handshake(&mut a, &mut p, &AcceptParams::new(PASSIVE_QPN));
        let path = *other_path().set_remote_gid(gid(peer));
        a.call(|m, now, cid| m.propose_path(now, cid, &path, &[])).unwrap();
        pass(&mut a, Lap, &mut p);
        p.call(|m, now, cid| m.answer_path(now, cid, AprStatus::SUCCESS, &[])).unwrap();
        pass(&mut p, Apr, &mut a);
        a.call(Manager::migrate).unwrap();
        assert_eq!(a.route(a.cid()).unwrap().scope_id, scope_id);
    }
}

#[test]
fn any_hop_limit_takes_a_global_header_and_the_passive_side_follows_the_packet() {
    for (hop_limit, has_grh) in [(0, false), (1, true), (2, true)] {
        let (a, _, _) = on_infiniband("fe80::2", hop_limit);
        assert_eq!(a.route(a.cid()).unwrap().remote_gid != Gid::NONE, has_grh);

        for (remote_gid, arrived_with) in [(Gid::NONE, 0), (gid("fe80::1"), 255)] {
            let (_, mut p, _) = on_infiniband("fe80::2", 0);
            (p.route.remote_gid, p.route.hop_limit) = (remote_gid, arrived_with);
            let mut req = a.log[0];
            let fields = req.get_mut::<mad::Req>().unwrap();
            fields.set_local_comm_id(mad::CommId::new(5)).set_local_qpn(Qpn::masked(5));
            p.hears(&req).events();
            let path = p.qp_attrs(p.cid(), QpStage::ReadyToReceive).unwrap().path.unwrap();
            assert_eq!(path.hop_limit(), arrived_with);
        }
    }
}

#[test]
fn the_service_level_is_the_reqs_unless_that_came_from_another_subnet() {
    for (hop_limit, expected) in [(0, 3), (2, 5)] {
        let (a, mut p, mut path) = on_infiniband("fe80::2", hop_limit);
        path.set_service_level(mad::ServiceLevel::masked(3));
        let mut a = Side::new(3, 2, a.config().clone());
        let target = Target::infiniband(path, PKey::DEFAULT, ServiceId::tcp(PORT));
        a.open_to(&target, &ConnectParams::new(Qpn::masked(5)));
        p.route.service_level = mad::ServiceLevel::masked(5);
        pass(&mut a, Req, &mut p);
        assert_eq!(p.route(p.cid()).unwrap().service_level.get(), expected);
    }
}
