//! Intervals, deadlines and the window.

use std::time::Duration;

use crate::pair::*;

/// A REQ whose sender names these exponents and retries.
fn req_naming(exponent: u8, retries: u8) -> Mad {
    let (mut a, _) = pair();
    a.open(1);
    let (mut mad, exponent) = (a.sends(Req), TimeExponent::masked(exponent));
    let req = mad.get_mut::<mad::Req>().unwrap();
    let path = *req.primary_path().set_ack_timeout(exponent);
    req.set_local_response_timeout(exponent)
        .set_max_cm_retries(mad::CmRetries::masked(retries))
        .set_primary_path(path);
    mad
}

fn waits_until_idle(side: &mut Side) -> Vec<Duration> {
    std::iter::from_fn(|| side.poll_timeout().map(|_| side.waits())).collect()
}

#[test]
fn a_req_is_sent_sixteen_times_at_linuxs_interval() {
    let (mut a, _) = requested();
    assert_eq!(waits_until_idle(&mut a), [exp(20) + exp(17); 16]);
    assert!(std::iter::from_fn(|| a.poll_transmit()).take(15).all(|datagram| datagram.is_repeat()));
    assert_eq!(a.events(), [Ended(Outcome::Unreachable)]);
    assert_eq!(
        [Counter::Tx(Req), Counter::Retry(Req), Counter::Timeout(Req), Counter::TimeoutCapped]
            .map(|c| a.count(c)),
        [16, 15, 1, 0]
    );
}

#[test]
fn the_passive_side_keeps_the_peers_times_within_its_caps() {
    let (ms, s) = (Duration::from_millis, Duration::from_secs);
    for (exponent, retries, expected, capped) in [
        (14, 2, vec![exp(14); 4], 0),
        (0, 1, vec![ms(1); 3], 0),
        // Three whole waits, what is left of `max_wait`, and timewait.
        (31, 15, vec![s(80), s(80), s(80), s(60), s(80)], 6),
    ] {
        let (_, mut p) = pair();
        p.hears(&req_naming(exponent, retries)).events();
        p.accepts();
        assert_eq!((waits_until_idle(&mut p), p.count(Counter::TimeoutCapped)), (expected, capped));
        assert_eq!(p.events()[0], Ended(Outcome::Unreachable));
    }
}

#[test]
fn an_mra_counts_once_for_each_transmission_up_to_the_cap() {
    let (mut a, mut p) = requested();
    p.call(|m, now, cid| m.delay(now, cid, TimeExponent::MAX, &[])).unwrap();
    let mra = p.sends(Mra);
    let mut waits = Vec::new();
    while a.poll_timeout().is_some() {
        a.hears(&mra).now = a.now + Duration::from_secs(10);
        waits.push(a.hears(&mra).waits().as_secs() + 10);
    }
    assert_eq!(
        (waits, a.events()),
        (vec![80, 80, 80, 60], vec![EventKind::Delayed, Ended(Outcome::Unreachable)])
    );
}

#[test]
fn a_short_mra_does_not_shorten_the_wait() {
    let (mut a, mut p) = requested();
    p.call(|m, now, cid| m.delay(now, cid, TimeExponent::masked(1), &[])).unwrap();
    pass(&mut p, Mra, &mut a);
    assert_eq!(a.waits(), exp(20) + exp(17));
}

#[test]
fn without_a_service_timeout_only_delay_sends_mras() {
    let (mut a, mut p) = pair_with(config(|config| config.service_timeout = None));
    a.open(1);
    pass(&mut a, Req, &mut p);
    p.hears(&a.log[0]).is_silent();
    p.call(|m, now, cid| m.delay(now, cid, TimeExponent::masked(22), b"soon")).unwrap();
    assert_eq!(p.sends(Mra), p.hears(&a.log[0]).sends(Mra));
}

#[test]
fn backoff_doubles_up_to_its_ceiling_with_jitter() {
    let ceiling = Duration::from_secs(20);
    let (mut a, _) = pair_with(config(|config| config.backoff = Some(ceiling)));
    a.open(1);
    let waits: Vec<_> = (0..6).map(|_| a.waits()).collect();
    for (wait, doublings) in waits.iter().zip(0..) {
        let base = ((exp(20) + exp(17)) * (1 << doublings)).min(ceiling);
        assert!((base..base * 5 / 4).contains(wait), "{waits:?}");
    }
    assert_ne!(waits[4], waits[5]);
}

#[test]
fn a_deadline_withdraws_the_req_and_ends_with_the_reply() {
    let params = ConnectParams::new(ACTIVE_QPN).timeout(Duration::from_secs(1));
    let (mut a, mut p) = pair_with(config(|config| config.repeats_early = false));
    a.open_to(&a.target(PORT), &params);
    pass(&mut a, Req, &mut p);
    assert_eq!((a.waits(), a.events()), (Duration::from_secs(1), vec![Ended(Outcome::TimedOut)]));
    assert_eq!(pass(&mut a, Rej, &mut p), [Ended(Outcome::Refused(RejectReason::TIMEOUT))]);

    a.open_to(&a.target(PORT), &params);
    handshake(&mut a, &mut p, &AcceptParams::new(PASSIVE_QPN));
    a.disconnects();
    assert_eq!(a.waits(), exp(20) + exp(17));

    let (mut a, _) = pair();
    a.look_up(PORT, &ResolveParams::new().timeout(Duration::from_secs(6)));
    assert_eq!(
        (waits_until_idle(&mut a), a.events()),
        (vec![exp(20), Duration::from_secs(6) - exp(20)], vec![Ended(Outcome::TimedOut)])
    );
}

#[test]
fn timewait_is_the_ack_timeout() {
    let (mut a, mut p) = established();
    assert_eq!([a.poll_timeout(), p.poll_timeout()], [None; 2]);
    a.disconnects();
    pass(&mut a, Dreq, &mut p);
    p.disconnects();
    pass(&mut p, Drep, &mut a);
    assert_eq!([a.waits(), p.waits()], [exp(17); 2]);
}

#[test]
fn the_window_is_for_each_peer_and_opens_in_order() {
    let (mut a, mut p) = pair_with(config(|config| config.window = 1));
    let cids: Vec<_> = (1..=4).map(|qpn| a.open(qpn)).collect();
    pass(&mut a, Req, &mut p);
    assert_eq!(a.count(Counter::SendQueueWaits), 3);
    a.open_to(
        &Target::ip((ip(1), 1).into(), (ip(3), 1).into()),
        &ConnectParams::new(Qpn::masked(9)),
    );
    a.sends(Req);

    // A request that never left needs no withdrawal, and an MRA frees a place as an answer does.
    a.destroy(NOW, cids[1]).unwrap();
    a.is_silent();
    pass(p.hears(&a.log[0]), Mra, &mut a);
    assert_eq!(a.sends(Req).get::<mad::Req>().unwrap().local_qpn().get(), 3);
    a.destroy(NOW, cids[2]).unwrap();
    assert_eq!(kinds(&a.sent()), [Req, Rej]);
    a.destroy(NOW, cids[3]).unwrap();
    a.open(5);
    assert_eq!(kinds(&a.sent()), [Rej, Req]);
}

#[test]
fn unanswered_dreqs_hold_no_other_back_for_long_and_all_are_sent() {
    let (mut a, mut p) =
        pair_with(config(|config| (config.window, config.repeats_early) = (1, false)));
    let connect = |qpn| {
        let cid = a.open(qpn);
        handshake(&mut a, &mut p, &AcceptParams::new(Qpn::masked(qpn)));
        cid
    };
    let cids: Vec<_> = (1..=100).map(connect).collect();
    cids.into_iter().for_each(|cid| a.destroy(NOW, cid).unwrap());
    a.sends(Dreq);
    a.waits();
    assert_eq!(kinds(&a.sent()), [Dreq; 2], "the repeat, and the next one");

    a.waits_out();
    let told: std::collections::HashSet<_> = a.sent().iter().map(Mad::remote_comm_id).collect();
    assert_eq!((told.len(), a.is_idle()), (100, true));
}

#[test]
fn requests_that_time_out_waiting_for_the_window_are_never_sent() {
    let (mut a, _) = pair_with(config(|config| config.window = 2));
    for qpn in (1..=50).map(Qpn::masked) {
        a.open_to(&a.target(PORT), &ConnectParams::new(qpn).timeout(Duration::from_secs(1)));
    }
    a.waits_out();
    assert_eq!((kinds(&a.sent()), a.events().len()), (vec![Req, Req, Rej, Rej], 50));
}

#[test]
fn closing_and_opening_never_queue_behind_each_other() {
    let (mut a, mut p) = pair_with(config(|config| config.window = 1));
    let connect = |qpn| {
        let cid = a.open(qpn);
        handshake(&mut a, &mut p, &AcceptParams::new(Qpn::masked(qpn)));
        cid
    };
    let [first, second] = [1, 2].map(connect);
    a.destroy(NOW, first).unwrap();
    a.open(3);
    a.look_up(PORT, &ResolveParams::new());
    let sent = a.sent();
    assert_eq!(kinds(&sent), [Dreq, Req]);

    p.hears(&sent[0]).events();
    let mut drep = mad::Drep::default();
    drep.set_local_comm_id(sent[0].remote_comm_id()).set_remote_comm_id(sent[0].local_comm_id());
    a.hears(&Mad::new(0, &drep)).destroy(NOW, second).unwrap();
    a.sends(Dreq);
}

#[test]
fn a_request_leaves_the_queue_from_any_place_and_the_others_keep_their_order() {
    for withdrawn in 2..=4 {
        let (mut a, _) = pair_with(config(|config| config.window = 1));
        let mut cids: Vec<_> = (1..=4).map(|qpn| a.open(qpn)).collect();
        a.destroy(NOW, cids.remove(withdrawn - 1)).unwrap();
        cids.push(a.open(5));
        cids.into_iter().for_each(|cid| a.destroy(NOW, cid).unwrap());
        let sent = a.sent();
        let qpns =
            sent.iter().filter_map(Mad::get::<mad::Req>).map(|req| req.local_qpn().get() as usize);
        assert!(qpns.eq((1..=5).filter(|&qpn| qpn != withdrawn)));
    }
}
