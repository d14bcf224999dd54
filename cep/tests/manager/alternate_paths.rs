//! Proposals of an alternate path under loss and delay, and migration on RoCE.

use rdma_cep::mad::{AprStatus, PKey};

use crate::pair::*;

/// Proposes a path to the host `host`, and gives the LAP.
fn propose(a: &mut Side, host: u8) -> Mad {
    let path = *other_path().set_remote_gid(ip(host).into());
    a.call(|m, now, cid| m.propose_path(now, cid, &path, &[])).unwrap();
    a.sends(Lap)
}

/// Hears `lap` as a new proposal, and gives the APR.
#[track_caller]
fn answer(p: &mut Side, lap: &Mad, status: AprStatus) -> Mad {
    assert_eq!(p.hears(lap).events(), [EventKind::PathProposed]);
    p.call(|m, now, cid| m.answer_path(now, cid, status, b"why")).unwrap();
    p.sends(Apr)
}

#[test]
fn a_repeated_lap_gets_the_same_answer_and_raises_no_event() {
    let (mut a, mut p) = established();
    let lap = propose(&mut a, 12);
    let lost = answer(&mut p, &lap, AprStatus::REJECTED);
    a.waits();
    assert_eq!(pass(&mut a, Lap, &mut p), []);
    assert_eq!(p.sends(Apr), lost);
    assert_eq!([p.count(Counter::Dup(Lap)), p.count(Counter::Retry(Apr))], [1, 1]);
}

#[test]
fn a_path_that_is_proposed_again_is_a_new_proposal() {
    let (mut a, mut p) = established();
    for status in [AprStatus::REJECTED, AprStatus::SUCCESS] {
        let apr = answer(&mut p, &propose(&mut a, 12), status);
        assert_eq!(a.hears(&apr).events(), [EventKind::PathAnswered(status)]);
    }
}

#[test]
fn a_peer_may_give_all_its_laps_one_tid() {
    let (mut a, mut p) = established();
    for host in [12, 13, 12] {
        let mut lap = propose(&mut a, host);
        a.hears(&answer(&mut p, lap.set_tid(7), AprStatus::SUCCESS));
    }
    assert_eq!(a.events(), [EventKind::PathAnswered(AprStatus::SUCCESS); 3]);
}

#[test]
fn late_copies_from_an_earlier_proposal_change_nothing() {
    let (mut a, mut p) = established();
    let mut late: Vec<[Mad; 3]> = Vec::new();
    for host in 12..16 {
        let lap = propose(&mut a, host);
        let timer = a.poll_timeout();
        late.iter().for_each(|[_, mra, apr]| a.hears(mra).hears(apr).is_silent());
        assert_eq!(a.poll_timeout(), timer);

        assert_eq!(p.hears(&lap).events(), [EventKind::PathProposed]);
        let mra = p.hears(&lap).sends(Mra);
        p.call(|m, now, cid| m.answer_path(now, cid, AprStatus::SUCCESS, &[])).unwrap();
        let apr = p.sends(Apr);
        assert_eq!(a.hears(&apr).events(), [EventKind::PathAnswered(AprStatus::SUCCESS)]);
        late.iter().for_each(|[lap, ..]| p.hears(lap).is_silent());
        late.push([lap, mra, apr]);
    }
    assert_eq!(p.count(Counter::Retry(Mra)), 0, "each MRA was the first for its LAP");
}

#[test]
fn migration_on_roce_keeps_the_partition() {
    let ((mut a, mut p), pkey) = (pair(), PKey::new(0xaa00));
    (a.route.pkey, p.route.pkey) = (pkey, pkey);
    a.open_to(&Target::roce(a.route, ServiceId::tcp(PORT)), &ConnectParams::new(ACTIVE_QPN));
    handshake(&mut a, &mut p, &AcceptParams::new(PASSIVE_QPN));
    let apr = answer(&mut p, &propose(&mut a, 12), AprStatus::SUCCESS);
    a.hears(&apr);
    for (side, peer) in [(&mut a, 12), (&mut p, 11)] {
        side.call(Manager::migrate).unwrap();
        side.disconnects();
        let route = *side.poll_transmit().unwrap().route();
        assert_eq!((route.remote_gid.ip(), route.pkey), (ip(peer), pkey));
    }
}

#[test]
fn the_mra_of_a_lap_is_not_the_one_that_was_written_for_the_req() {
    let (mut a, mut p) = requested();
    p.call(|m, now, cid| m.delay(now, cid, TimeExponent::masked(20), b"wait")).unwrap();
    p.accepts();
    pass_all(&mut p, &mut a);
    a.confirms();
    pass(&mut a, Rtu, &mut p);
    let lap = propose(&mut a, 12);
    p.hears(&lap);
    for _ in 0..2 {
        let mra = p.hears(&lap).sends(Mra);
        assert_eq!(mra.get::<mad::Mra>().unwrap().subject(), mad::MraSubject::LAP);
    }
}
