//! The keepalive, and why a connection was disconnected.

use std::time::Duration;

use crate::pair::*;

const SECOND: Duration = Duration::from_secs(1);

/// Three connections, of which only the active side has a keepalive.
fn watched() -> (Side, Side, [Cid; 3]) {
    let mut a = Side::new(1, 2, config(|config| config.keepalive = Some(SECOND)));
    let mut p = pair().1;
    let cids = [11, 12, 13].map(|qpn| {
        let cid = a.open(qpn);
        handshake(&mut a, &mut p, &AcceptParams::new(Qpn::masked(qpn)));
        cid
    });
    (a, p, cids)
}

#[test]
fn one_probe_serves_all_the_connections_to_a_peer_and_disturbs_none() {
    let (mut a, mut p, cids) = watched();
    for _ in 0..40 {
        assert_eq!(a.waits(), SECOND);
        assert_eq!((pass(&mut a, Dreq, &mut p), pass(&mut p, Drep, &mut a)), (vec![], vec![]));
    }
    assert_eq!([a.count(Counter::KeepaliveProbes), a.count(Counter::Unexpected)], [40, 0]);
    assert_eq!(p.poll_timeout(), None);

    cids.into_iter().for_each(|cid| a.destroy(NOW, cid).unwrap());
    a.waits_out();
    assert_eq!(a.count(Counter::KeepaliveProbes), 40);
}

#[test]
fn silence_ends_every_connection_and_only_the_peers_own_answer_counts() {
    let (mut a, mut p, cids) = watched();
    a.waits();
    let earlier = p.hears(&a.sends(Dreq)).sends(Drep);
    a.hears(&earlier);
    let start = a.now;
    for _ in 0..16 {
        a.waits();
        let (answer, now) = (p.hears(&a.sends(Dreq)).sends(Drep), a.now);
        a.handle_mad(now, &Route::ip(ip(1), ip(9)), answer.as_bytes());
        a.hears(&earlier).is_silent();
    }
    a.waits();
    assert_eq!(a.now.duration_since(start), 9 * SECOND);
    assert_eq!(a.events(), [Ended(Outcome::Disconnected); 3]);
    assert_eq!(
        cids.map(|cid| a.disconnect_reason(cid)),
        [Ok(Some(DisconnectReason::Keepalive)); 3]
    );
    assert_eq!(a.count(Counter::Retry(Dreq)), 15);
    // A peer that still hears us is not left with its ends.
    assert_eq!(pass_all(&mut a, &mut p), [Dreq; 3]);
    assert_eq!(p.events(), [Ended(Outcome::Disconnected); 3]);
}

#[test]
fn a_connection_from_another_address_of_ours_gets_its_own_verdict() {
    let (mut a, mut p, _) = watched();
    (a.route, p.route) = (Route::ip(ip(3), ip(2)), Route::ip(ip(2), ip(3)));
    let other = a.open(14);
    handshake(&mut a, &mut p, &AcceptParams::new(Qpn::masked(14)));
    while a.count(Counter::KeepaliveEnded) == 0 {
        a.waits();
    }
    assert_eq!((a.count(Counter::KeepaliveEnded), a.state(other)), (3, Ok(State::Established)));
}

#[test]
fn a_connection_that_comes_up_during_the_last_probe_saves_its_peer() {
    let (mut a, mut p, _) = watched();
    (0..16).for_each(|_| _ = a.waits());
    a.sent();
    a.open(14);
    handshake(&mut a, &mut p, &AcceptParams::new(Qpn::masked(14)));
    a.waits();
    assert_eq!(a.events(), []);
}

#[test]
fn each_answer_finds_its_own_peer() {
    let mut a = Side::new(1, 2, config(|config| config.keepalive = Some(SECOND)));
    let mut peers: Vec<_> = (2..10).map(|host| Side::new(host, 1, Config::default())).collect();
    for p in &mut peers {
        p.listen_on(PORT);
        a.route = Route::ip(ip(1), p.route.local_gid.ip());
        a.open(ACTIVE_QPN.get());
        handshake(&mut a, p, &AcceptParams::new(PASSIVE_QPN));
    }
    a.waits();
    while let Some(probe) = a.poll_transmit() {
        let p = peers.iter_mut().find(|p| p.route.local_gid == probe.route().remote_gid).unwrap();
        a.route = *probe.route();
        a.hears(&p.hears(Mad::parse(probe.mad()).unwrap()).sends(Drep));
    }
    assert_eq!((a.count(Counter::Rx(Drep)), a.waits()), (8, SECOND));
}

#[test]
fn a_disconnect_says_why() {
    let why = |side: &Side, cid| side.disconnect_reason(cid).unwrap();
    let (mut a, mut p) = established();
    a.disconnects();
    assert_eq!(why(&a, a.cid()), None);
    pass(&mut a, Dreq, &mut p);
    p.disconnects();
    pass(&mut p, Drep, &mut a);
    assert_eq!(why(&a, a.cid()), Some(DisconnectReason::ByUs));
    assert_eq!(why(&p, p.cid()), Some(DisconnectReason::ByPeer));

    let (mut a, mut p) = established();
    a.disconnects();
    a.waits_out();
    assert_eq!(why(&a, a.cid()), Some(DisconnectReason::NoAnswer));

    a.sent();
    a.open(ACTIVE_QPN.get());
    pass(&mut a, Req, &mut p);
    assert_eq!(why(&p, p.cid()), None);
    p.waits_out();
    assert_eq!(why(&p, p.cid()), Some(DisconnectReason::Stale));
}
