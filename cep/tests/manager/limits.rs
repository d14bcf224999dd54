//! A peer is not trusted.

use std::collections::HashSet;

use rdma_cep::mad::CommId;

use crate::pair::*;

/// `count` requests from `host`. Gives how many were admitted.
fn flood(p: &mut Side, host: u8, count: u32, mut each: impl FnMut(&mut Side)) -> usize {
    let mut a = Side::new(host, 2, config(|config| config.window = usize::MAX));
    p.route = Route::ip(ip(2), ip(host));
    let mut admit = |qpn| {
        a.open(qpn);
        let admitted = !pass(&mut a, Req, p).is_empty();
        admitted.then(|| each(p)).is_some()
    };
    (0..count).filter(|&qpn| admit(qpn)).count()
}

#[test]
fn one_address_cannot_fill_any_limit() {
    type Change<T> = fn(&mut T);
    let limits: [(Change<Config>, _, Change<Side>); 3] = [
        (|config| config.backlog = 90, Counter::BacklogFull, |_| {}),
        (|config| config.max_half_open = 90, Counter::HalfOpenFull, Side::accepts),
        (|config| config.max_connections = 90, Counter::ConnectionsFull, Side::rejects),
    ];
    for (limit, counter, answer) in limits {
        let (_, mut p) = pair_with(config(limit));
        let admitted = [3, 4, 5, 6].map(|host| {
            flood(&mut p, host, 200, |p| {
                answer(p);
                p.events();
            })
        });
        assert_eq!((admitted, p.count(counter)), ([80, 9, 1, 0], 710), "{counter}");
    }
}

#[test]
fn places_come_free_again() {
    let (_, mut p) = pair_with(config(|config| (config.backlog, config.max_half_open) = (4, 4)));
    let establish = |p: &mut Side| {
        p.accepts();
        p.call(Manager::notify_established).unwrap();
        p.events();
    };
    assert_eq!([flood(&mut p, 3, 50, establish), flood(&mut p, 4, 50, Side::destroys)], [50, 50]);
}

#[test]
fn connect_is_refused_at_the_limit_of_ceps() {
    let (mut a, _) = pair_with(config(|config| config.max_connections = 1));
    a.open(1);
    let (target, params) = (a.target(PORT), ConnectParams::new(ACTIVE_QPN));
    assert_eq!(a.connect(NOW, &target, &params), Err(CallError::Busy(Counter::ConnectionsFull)));
    assert_eq!([a.count(Counter::ConnectionsFull), a.count(Counter::Errors)], [1, 1]);
    a.destroys();
    a.open(2);
}

#[test]
fn an_application_that_stops_polling_refuses_new_work_and_loses_no_event() {
    let (mut a, mut p) = (
        Side::new(1, 2, Config::default()),
        Side::new(2, 1, config(|config| config.max_queued_events = 3)),
    );
    p.listen_on(PORT);
    let first = a.open(100);
    handshake(&mut a, &mut p, &AcceptParams::new(PASSIVE_QPN));
    (1..=10).for_each(|qpn| _ = a.open(qpn));
    a.propose_path(NOW, first, &other_path(), &[]).unwrap();
    a.disconnect(NOW, first, &[]).unwrap();
    pass_all(&mut a, &mut p);
    let target = p.target(PORT);
    assert_eq!(
        p.connect(NOW, &target, &ConnectParams::new(ACTIVE_QPN)),
        Err(CallError::Busy(Counter::EventsFull))
    );
    assert_eq!(p.count(Counter::EventsFull), 9);
    assert_eq!(p.events()[3..], [Ended(Outcome::Disconnected)]);
}

#[test]
fn the_events_of_destroyed_ceps_do_not_fill_the_queue() {
    let (mut a, _) = pair_with(config(|config| config.max_queued_events = 8));
    for qpn in 0..100 {
        a.open(qpn);
        a.rejects();
        a.destroys();
    }
    assert_eq!(a.events(), []);
}

#[test]
fn replies_that_nobody_sends_are_bounded() {
    let (mut a, mut p) = pair_with(config(|config| config.max_queued_datagrams = 10));
    a.open(1);
    pass(&mut a, Req, &mut p);
    (0..100).for_each(|_| _ = p.hears(&Mad::new(0, &mad::Dreq::default())));
    assert_eq!(
        p.call(|m, now, cid| m.delay(now, cid, TimeExponent::MAX, &[])),
        Err(CallError::Busy(Counter::SendQueueFull))
    );
    a.open(2);
    assert_eq!(pass(&mut a, Req, &mut p), []);
    p.accepts();
    assert_eq!((p.sent().len(), p.count(Counter::SendQueueFull)), (11, 92));
}

#[test]
fn ceps_beyond_the_timewait_limit_are_forgotten_at_once() {
    let (_, mut p) =
        pair_with(config(|config| (config.max_timewait, config.max_connections) = (5, 7)));
    assert_eq!((flood(&mut p, 3, 100, Side::destroys), p.count(Counter::TimewaitFull)), (100, 95));
    p.waits_out();
    p.sent();
    assert!(p.is_idle());
}

#[test]
fn another_address_changes_nothing_even_with_the_right_ids() {
    let (mut a, mut p) = established();
    let mut same_qp = a.log[0];
    same_qp.get_mut::<mad::Req>().unwrap().set_local_comm_id(CommId::new(7));
    let mut withdrawal = mad::Rej::default();
    withdrawal
        .set_local_comm_id(a.log[0].local_comm_id())
        .set_reason(RejectReason::TIMEOUT)
        .set_ari(&a.ca_guid().get().to_be_bytes())
        .unwrap();
    a.disconnects();

    let (cid, stranger) = (p.cid(), Route::ip(ip(2), ip(66)));
    for mad in [same_qp, Mad::new(0, &withdrawal), a.sends(Dreq)] {
        p.handle_mad(NOW, &stranger, mad.as_bytes());
    }
    assert_eq!((p.state(cid), p.count(Counter::Foreign)), (Ok(State::Established), 1));
    assert!(std::iter::from_fn(|| p.poll_transmit()).all(|answer| *answer.route() == stranger));
}

#[test]
fn answers_and_data_go_to_the_packets_source() {
    let (mut a, mut p) = pair();
    a.open_to(
        &Target::ip((ip(99), 1).into(), (ip(2), PORT).into()),
        &ConnectParams::new(ACTIVE_QPN),
    );
    pass(&mut a, Req, &mut p);
    p.accepts();
    assert_eq!(p.poll_transmit().unwrap().route().remote_gid.ip(), ip(1));
    assert_eq!(
        p.qp_attrs(p.cid(), QpStage::ReadyToReceive).unwrap().path.unwrap().remote_gid().ip(),
        ip(1)
    );
}

#[test]
fn comm_ids_never_repeat_follow_no_pattern_and_depend_on_the_seed() {
    let ids = |seed| {
        let mut a = Side::new(seed, 2, Config::default());
        let mut next = |_| {
            a.open(1);
            a.destroys();
            a.sent()[0].local_comm_id().get()
        };
        (0..100_000).map(&mut next).collect::<Vec<_>>()
    };
    let first = ids(1);
    assert_eq!(first.iter().filter(|&&id| id != 0).collect::<HashSet<_>>().len(), first.len());
    for bit in 0..32 {
        let flips = first.windows(2).filter(|pair| (pair[0] ^ pair[1]) >> bit & 1 == 1).count();
        assert!((49_000..51_000).contains(&flips), "bit {bit} flips {flips} times");
    }
    assert!(first == ids(1) && first[0] != ids(3)[0]);
}

#[test]
fn comm_id_zero_and_junk_are_counted_and_dropped() {
    let (mut a, mut p) = established();

    a.open(2);
    let mut req = a.sends(Req);
    let mut rep = mad::Rep::default();
    rep.set_remote_comm_id(req.local_comm_id()).set_local_ca_guid(p.ca_guid());
    a.hears(&Mad::new(0, &rep)).is_silent();
    req.get_mut::<mad::Req>().unwrap().set_local_comm_id(CommId::UNKNOWN);
    p.hears(&req).is_silent();
    p.handle_mad(NOW, &a.route, &[0; 256]);
    assert_eq!(
        [a.count(Counter::Unexpected), p.count(Counter::Unexpected), p.count(Counter::Malformed)],
        [1, 1, 1]
    );
}

#[test]
fn one_link_local_address_on_two_interfaces_is_two_peers() {
    let (mut a, mut p) = pair();
    p.route = Route::ip("fe80::2".parse().unwrap(), "fe80::1".parse().unwrap());
    a.open(1);
    let req = a.sends(Req);
    for scope_id in [3, 4] {
        p.route.scope_id = scope_id;
        assert_eq!(p.hears(&req).events().len(), 1);
        p.accepts();
        assert_eq!(p.poll_transmit().unwrap().route().scope_id, scope_id);
    }
}
