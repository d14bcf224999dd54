//! Faults that other CMs have shipped. A is the active side, and P the passive one.

use std::time::Duration;

use rdma_cep::mad::{PKey, RejSubject, SidrStatus};

use crate::pair::*;

const DISCONNECTED: EventKind = Ended(Outcome::Disconnected);

#[test]
fn a_lost_rtu_is_sent_again_with_no_second_event() {
    let (mut a, mut p) = replied();
    a.call(|m, now, cid| m.confirm(now, cid, b"once")).unwrap();
    let lost = a.sends(Rtu);
    assert_eq!(a.events(), [Established]);
    p.waits();
    assert_eq!(pass(&mut p, Rep, &mut a), []);
    assert_eq!(a.sends(Rtu), lost);
    assert_eq!(a.count(Counter::Retry(Rtu)), 1);
}

#[test]
fn a_lost_rtu_is_sent_again_after_destroy() {
    let (mut a, mut p) = replied();
    a.confirms();
    a.destroys();
    assert_eq!(kinds(&a.sent()), [Rtu, Dreq]);
    p.waits();
    pass(&mut p, Rep, &mut a);
    assert_eq!(pass(&mut a, Rtu, &mut p), [Established]);
    a.waits();
    assert_eq!(pass(&mut a, Dreq, &mut p), [DISCONNECTED]);
}

#[test]
fn every_answer_carries_the_tid_of_what_it_answers() {
    let (mut a, mut p) = pair();
    a.open(1);
    let mut req = a.sends(Req);
    p.hears(req.set_tid(1)).events();
    assert_eq!(p.hears(req.set_tid(2)).sends(Mra).tid(), 2);
    p.accepts();
    let mut rep = p.sends(Rep);
    assert_eq!(rep.tid(), 1);
    a.hears(rep.set_tid(3)).confirms();
    assert_eq!(a.sends(Rtu).tid(), 3);
    assert_eq!(a.hears(rep.set_tid(4)).sends(Rtu).tid(), 4);
    a.disconnects();
    let mut dreq = a.sends(Dreq);
    assert_ne!(dreq.tid() as u32, a.log[0].tid() as u32, "umad could not send it behind the RTU");
    p.hears(dreq.set_tid(5)).disconnects();
    assert_eq!(p.sends(Drep).tid(), 5);
    assert_eq!(p.hears(dreq.set_tid(6)).sends(Drep).tid(), 6);
    p.waits_out();
    assert_eq!(p.hears(dreq.set_tid(7)).sends(Drep).tid(), 7);
}

#[test]
fn a_slow_accept_sees_one_request() {
    let (mut a, mut p) = requested();
    assert!(a.waits() < Duration::from_secs(5));
    assert_eq!(pass(&mut a, Req, &mut p), []);
    assert_eq!(a.log[0], a.log[1]);
    assert_eq!(pass(&mut p, Mra, &mut a), [EventKind::Delayed]);
    p.accepts();
    assert_eq!(pass(&mut p, Rep, &mut a), [Reply]);
}

#[test]
fn a_restarted_peer_that_offers_its_qpn_again_is_stale() {
    let (old, mut p) = established();
    let mut a = Side::new(3, 2, config(|config| config.ca_guid = Some(old.ca_guid())));
    a.route = old.route;
    a.open(ACTIVE_QPN.get());
    assert_eq!(pass(&mut a, Req, &mut p), []);
    assert_eq!(pass_all(&mut p, &mut a), [Rej, Dreq]);
    assert_eq!(a.events(), [Ended(Outcome::Refused(RejectReason::STALE_CONNECTION))]);
    assert_eq!(pass(&mut a, Drep, &mut p), [DISCONNECTED]);
    assert_eq!(p.count(Counter::Stale), 1);

    a.open(ACTIVE_QPN.get());
    handshake(&mut a, &mut p, &AcceptParams::new(PASSIVE_QPN));
}

#[test]
fn a_restarted_listener_that_offers_its_qpn_again_is_stale() {
    let (mut a, old) = established();
    let mut p = Side::new(4, 1, config(|config| config.ca_guid = Some(old.ca_guid())));
    p.route = old.route;
    p.listen_on(PORT);
    a.open(0x12);
    pass(&mut a, Req, &mut p);
    p.accepts();
    let stale = Ended(Outcome::Refused(RejectReason::STALE_CONNECTION));
    assert_eq!(pass(&mut p, Rep, &mut a), [stale]);
    assert_eq!(pass_all(&mut a, &mut p), [Rej, Dreq]);
    assert_eq!(p.events(), [stale]);
    assert_eq!(pass(&mut p, Drep, &mut a), [DISCONNECTED]);
}

#[test]
fn a_reject_names_the_req_and_is_repeated_for_its_repeats() {
    let (mut a, mut p) = requested();
    p.call(|m, now, cid| m.reject(now, cid, &RejectParams::new().pdata(b"no"))).unwrap();
    assert_eq!(p.events(), [Ended(Outcome::Cancelled)]);
    p.destroys();
    let lost = p.sends(Rej);
    assert_eq!(reason(&lost), (28, RejSubject::REQ));
    assert!(p.poll_timeout().unwrap() > NOW + a.waits(), "P must still be there for the repeat");
    assert_eq!(pass(&mut a, Req, &mut p), []);
    assert_eq!(p.sends(Rej), lost);
    assert_eq!(a.hears(&lost).events(), [Ended(Outcome::Rejected)]);
}

#[test]
fn a_rejected_rep_is_rejected_again() {
    let (mut a, p) = replied();
    a.rejects();
    let lost = a.sends(Rej);
    assert_eq!(a.hears(&p.log[0]).sends(Rej), lost);
}

#[test]
fn a_late_rep_of_a_closed_connection_gets_no_answer() {
    let (mut a, mut p) = established();
    a.disconnects();
    pass(&mut a, Dreq, &mut p);
    p.disconnects();
    pass(&mut p, Drep, &mut a);
    a.hears(&p.log[0]).is_silent();
}

#[test]
fn a_full_backlog_drops_in_silence_until_there_is_room() {
    let (mut a, mut p) = pair_with(config(|config| config.backlog = 1));
    a.open(1);
    pass(&mut a, Req, &mut p);
    a.open(2);
    let second = a.sends(Req);
    p.hears(&second).is_silent();
    assert_eq!(p.count(Counter::BacklogFull), 1);
    p.accepts();
    assert_eq!(p.hears(&second).events().len(), 1);
}

#[test]
fn one_mra_grows_only_the_current_wait_and_never_the_deadline() {
    let (mut a, mut p) = pair();
    a.open_to(&a.target(PORT), &ConnectParams::new(ACTIVE_QPN).timeout(Duration::from_secs(75)));
    pass(&mut a, Req, &mut p);
    p.call(|m, now, cid| m.delay(now, cid, TimeExponent::masked(24), &[])).unwrap();
    pass(&mut p, Mra, &mut a);
    assert_eq!([a.waits(), a.waits()], [exp(24) + exp(17), exp(20) + exp(17)]);
    a.hears(&p.log[0]).waits_out();
    assert_eq!(
        (a.now, a.events()),
        (NOW + Duration::from_secs(75), vec![Ended(Outcome::TimedOut)])
    );
}

#[test]
fn an_mra_once_established_is_an_error_and_changes_nothing() {
    let (a, p) = established();
    for mut side in [a, p] {
        let before = side.qp_attrs(side.cid(), QpStage::ReadyToSend);
        assert!(side.call(|m, now, cid| m.delay(now, cid, TimeExponent::MAX, &[])).is_err());
        side.is_silent();
        assert_eq!(side.qp_attrs(side.cid(), QpStage::ReadyToSend), before);
    }
}

#[test]
fn an_outstanding_lap_stops_when_the_connection_ends() {
    let ends: [fn(&mut Side, &mut Side); 3] = [
        |a, _| a.disconnects(),
        |a, p| {
            p.disconnects();
            pass(p, Dreq, a);
        },
        |a, p| {
            let (ours, theirs) = (a.log[0].local_comm_id(), p.log[0].local_comm_id());
            a.hears(&Mad::new(
                0,
                mad::Rej::default().set_local_comm_id(theirs).set_remote_comm_id(ours),
            ));
        },
    ];
    for end in ends {
        let (mut a, mut p) = established();
        a.call(|m, now, cid| m.propose_path(now, cid, &other_path(), &[])).unwrap();
        a.sends(Lap);
        end(&mut a, &mut p);
        a.waits_out();
        assert!(!kinds(&a.sent()).contains(&Lap) && !a.events().contains(&EventKind::PathTimedOut));
    }
}

#[test]
fn replies_never_wait_behind_full_windows() {
    let (mut a, mut p) = pair_with(config(|config| config.window = 2));
    a.listen_on(PORT);
    for qpn in 1..=5 {
        a.open(qpn);
        p.open(qpn);
    }
    let mut established = 0;
    for round in 0..20 {
        let (from, to) = if round % 2 == 0 { (&mut a, &mut p) } else { (&mut p, &mut a) };
        pass_all(from, to);
        while let Some(Event { cid, kind, .. }) = to.poll_event() {
            match kind {
                EventKind::Request => to
                    .accept(NOW, cid, &AcceptParams::new(Qpn::masked(100 + cid.number() as u32)))
                    .unwrap(),
                Reply => to.confirm(NOW, cid, &[]).unwrap(),
                _ => established += usize::from(kind == Established),
            }
        }
    }
    assert_eq!((established, a.poll_timeout(), p.poll_timeout()), (20, None, None));
}

#[test]
fn a_thousand_destroyed_connections_all_tell_their_peers_despite_loss() {
    let (mut a, mut p) = pair();
    let mut cids = Vec::new();
    for qpn in 1..=1000 {
        cids.push(a.open(qpn));
        handshake(&mut a, &mut p, &AcceptParams::new(Qpn::masked(qpn)));
    }
    cids.into_iter().for_each(|cid| a.destroy(NOW, cid).unwrap());
    let (mut told, mut packets) = (0, 0u32);
    while a.poll_timeout().is_some() {
        for (from, to) in [(0, 1), (1, 0)] {
            let sides = [&mut a, &mut p];
            for mad in sides[from].sent() {
                packets += 1;
                if !packets.is_multiple_of(3) {
                    sides[to].hears(&mad);
                }
            }
            while let Some(event) = p.poll_event() {
                told += usize::from(event.kind == DISCONNECTED);
                p.destroy(NOW, event.cid).unwrap();
            }
        }
        if a.poll_timeout().is_some() {
            a.waits();
        }
    }
    assert_eq!((told, a.count(Counter::Timeout(Dreq)), a.is_idle()), (1000, 0, true));
}

#[test]
fn silence_after_the_rep_times_out_once_and_leaves_nothing() {
    let (_, mut p) = replied();
    p.waits_out();
    assert_eq!(p.events(), [Ended(Outcome::Unreachable), EventKind::TimewaitExit]);
    assert_eq!(kinds(&p.sent()), [[Rep; 15].as_slice(), &[Rej]].concat());
    assert_eq!((p.count(Counter::Timeout(Rep)), p.is_idle()), (1, false));
    p.destroys();
    assert!(p.is_idle());
}

#[test]
fn a_look_up_and_a_request_are_never_read_as_each_other() {
    let (mut a, mut p) = pair();
    p.listen(&ListenParams::new(ServiceId::udp(9)).lookups(true)).unwrap();
    // Each goes to the service ID that the other kind is listened for on.
    let (route, header) = (a.route, mad::IpCmHeader::new((ip(1), 1).into(), ip(2)));
    let target = |service| Target::roce(route, service).ip_header(header);

    a.resolve(NOW, &target(ServiceId::tcp(PORT)), &ResolveParams::new()).unwrap();
    assert_eq!(pass(&mut a, SidrReq, &mut p), []);
    assert_eq!(
        pass(&mut p, SidrRep, &mut a),
        [Ended(Outcome::Unresolved(SidrStatus::UNSUPPORTED_SERVICE))]
    );

    a.open_to(&target(ServiceId::udp(9)), &ConnectParams::new(ACTIVE_QPN));
    assert_eq!(pass(&mut a, Req, &mut p), []);
    assert_eq!(reason(&p.sends(Rej)).0, 8);
}

#[test]
fn no_event_follows_destroy() {
    let (mut a, mut p) = (Side::new(1, 2, Config::default()), Side::new(2, 1, Config::default()));
    let listener = p.listen_on(PORT);
    let cids: Vec<_> = (1..=20).map(|qpn| a.open(qpn)).collect();
    pass_all(&mut a, &mut p);
    p.destroy(NOW, listener).unwrap();
    assert_eq!((p.events(), p.state(listener)), (vec![], Err(CallError::UnknownCid(listener))));

    assert_eq!(pass_all(&mut p, &mut a), [Rej; 20]);
    a.destroy(NOW, cids[0]).unwrap();
    assert_eq!(a.poll_event().map(|event| event.cid), Some(cids[1]));
    assert_eq!(a.destroy(NOW, cids[0]), Err(CallError::UnknownCid(cids[0])));
}

#[test]
fn limited_and_full_membership_are_one_partition() {
    for (in_packet, accepted) in [(0x2a00, true), (0xaa00, true), (0x2a01, false), (0xffff, false)]
    {
        let (mut a, mut p) = pair();
        (a.route.pkey, p.route.pkey) = (PKey::new(0xaa00), PKey::new(in_packet));
        a.open_to(&Target::roce(a.route, ServiceId::tcp(PORT)), &ConnectParams::new(ACTIVE_QPN));
        assert_eq!(pass(&mut a, Req, &mut p).len(), usize::from(accepted));
        if !accepted {
            let rej = p.sends(Rej);
            assert_eq!(
                (reason(&rej).0, rej.get::<mad::Rej>().unwrap().ari()),
                (12, &p.route.local_gid.octets()[..])
            );
        }
    }
}

#[test]
fn any_rej_is_cached_but_only_28_is_the_applications() {
    let no_listener = RejectReason::INVALID_SERVICE_ID;
    for (why, outcome) in
        [(no_listener, Outcome::Refused(no_listener)), (RejectReason::CONSUMER, Outcome::Rejected)]
    {
        let (mut a, mut p) = requested();
        p.call(|m, now, cid| m.reject(now, cid, &RejectParams::new().reason(why).pdata(&[7; 148])))
            .unwrap();
        assert_eq!(pass(&mut p, Rej, &mut a), [Ended(outcome)]);
        assert_eq!(a.get_pdata(a.cid()).unwrap().unwrap().field(), [7; 148]);
        let consumer = u64::from(outcome == Outcome::Rejected);
        assert_eq!(
            [a.count(Counter::RejRxConsumer), p.count(Counter::RejTxConsumer)],
            [consumer; 2]
        );
        assert_eq!([a.count(Counter::RejRxOther), p.count(Counter::RejTxOther)], [1 - consumer; 2]);
    }
}

#[test]
fn all_196_bytes_of_a_rep_can_be_read() {
    let (mut a, mut p) = requested();
    let full: Vec<u8> = (1..=196).collect();
    p.call(|m, now, cid| m.accept(now, cid, &AcceptParams::new(PASSIVE_QPN).pdata(&full))).unwrap();
    pass(&mut p, Rep, &mut a);
    assert_eq!(a.get_pdata(a.cid()).unwrap().unwrap().data(), full);
}

#[test]
fn an_old_cid_never_reaches_the_next_occupant_of_its_slot() {
    let (mut a, _) = pair();
    let old = a.open(1);
    for _ in 0..70_000 {
        a.destroys();
        a.sent();
        a.open(1);
        assert_eq!(a.destroy(NOW, old), Err(CallError::UnknownCid(old)));
    }
    assert_eq!((a.get_pdata(old), a.is_in()), (Err(CallError::UnknownCid(old)), State::ReqSent));
}

#[test]
fn data_before_the_rtu_crossed_dreqs_and_a_late_drep_each_count_once() {
    let (mut a, mut p) = replied();
    a.confirms();
    p.call(Manager::notify_established).unwrap();
    assert_eq!((pass(&mut a, Rtu, &mut p), a.events()), (vec![Established], vec![Established]));
    assert_eq!([a.count(Counter::EstablishedActive), p.count(Counter::EstablishedPassive)], [1, 1]);

    a.disconnects();
    p.disconnects();
    let (from_a, from_p) = (a.sends(Dreq), p.sends(Dreq));
    assert_eq!([a.hears(&from_p).events(), p.hears(&from_a).events()], [[DISCONNECTED]; 2]);
    let late = p.sends(Drep);
    assert_eq!(pass(&mut a, Drep, &mut p), []);
    a.waits_out();
    assert_eq!(a.hears(&late).events(), [EventKind::TimewaitExit]);
}

#[test]
fn a_hundred_thousand_timers_at_once_are_served_in_bounded_calls() {
    let (mut a, mut p) = pair_with(config(|config| config.window = usize::MAX));
    for qpn in 0..100_000 {
        a.open(qpn);
        a.poll_transmit();
    }
    a.waits();
    assert_eq!(
        (a.sent().len(), a.poll_timeout(), a.count(Counter::TimersDeferred)),
        (1024, Some(a.now), 1)
    );
    p.open(1);
    pass(&mut p, Req, &mut a);
    a.sends(Rej);
}
