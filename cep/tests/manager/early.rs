//! Repeats that come after a few round trips.

use std::time::Duration;

use crate::pair::*;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Two sides, of which the active one has timed an answer of `round_trip`, and has no connection left.
fn acquainted(round_trip: Duration, config: Config) -> (Side, Side) {
    let (mut a, mut p) = pair_with(config);
    a.open(1);
    pass(&mut a, Req, &mut p);
    p.rejects();
    a.now = a.now + round_trip;
    pass(&mut p, Rej, &mut a);
    a.destroys();
    (a, p)
}

/// When each message leaves from now on, in milliseconds, if none is answered.
fn departures(side: &mut Side) -> Vec<u128> {
    let (start, mut times) = (side.now, Vec::new());
    while side.poll_timeout().is_some() {
        side.waits();
        let time = side.now.duration_since(start).as_millis();
        times.extend(side.sent().iter().map(|_| time));
    }
    times
}

#[test]
fn four_copies_come_first_and_the_protocols_own_repeats_stay_where_they_were() {
    let [early, plain] = [true, false].map(|is_on| {
        let (mut a, _) = acquainted(ms(1), config(|config| config.repeats_early = is_on));
        a.open(2);
        a.sends(Req);
        (departures(&mut a), a.count(Counter::EarlyRepeats))
    });
    assert_eq!(early, ([&[20, 80, 320, 1280], &plain.0[..]].concat(), 4));
    assert_eq!((plain.0[0], plain.0.len(), plain.1), (4831, 16, 0));
}

#[test]
fn a_slow_peer_is_given_three_of_its_round_trips() {
    let (mut a, _) = acquainted(ms(300), Config::default());
    a.open(2);
    a.sends(Req);
    assert_eq!(departures(&mut a)[..2], [900, 4831]);
}

#[test]
fn the_first_answer_shortens_the_waits_that_are_running() {
    let (mut a, mut p) = pair();
    a.open(1);
    let lost = a.sends(Req);
    a.open(2);
    assert!(a.poll_timeout() > Some(NOW + ms(4000)));
    pass(&mut a, Req, &mut p);
    p.accepts();
    pass(&mut p, Rep, &mut a);
    assert_eq!((a.waits(), a.sends(Req)), (ms(20), lost));
}

#[test]
fn a_silent_peer_gets_the_copies_of_one_request_until_it_answers() {
    let (mut a, mut p) = acquainted(ms(1), Config::default());
    (2..102).for_each(|qpn| _ = a.open(qpn));
    let (requests, start) = (a.sent(), a.now);
    while a.now < start + ms(300) {
        a.waits();
    }
    assert_eq!(a.sent().len(), 3);
    // Each answer lets another request be repeated.
    p.hears(&requests[99]).events();
    p.accepts();
    a.hears(&p.sends(Rep));
    assert!((1..3).contains(&departures(&mut a).iter().filter(|time| **time < 1000).count()));
}

#[test]
fn a_burst_that_is_lost_whole_is_repeated_once_its_first_copy_is_answered() {
    let (mut a, mut p) = acquainted(ms(1), Config::default());
    (2..18).for_each(|qpn| _ = a.open(qpn));
    assert_eq!((a.sent().len(), a.waits()), (16, ms(20)));
    pass(&mut a, Req, &mut p);
    p.accepts();
    a.hears(&p.sends(Rep));
    assert_eq!((a.waits(), a.sent().len()), (ms(20), 15));
}

#[test]
fn a_peer_that_has_become_slower_is_soon_timed_again() {
    let (mut a, mut p) = acquainted(ms(1), Config::default());
    let copies = (2..8).map(|qpn| {
        a.open(qpn);
        let answer_at = a.now + ms(100);
        pass(&mut a, Req, &mut p);
        while a.poll_timeout() < Some(answer_at) {
            a.waits();
        }
        a.now = answer_at;
        p.rejects();
        pass(&mut p, Rej, &mut a);
        a.destroys();
        a.sent().len()
    });
    assert_eq!(copies.collect::<Vec<_>>(), [2, 0, 0, 0, 0, 0]);
}

#[test]
fn a_peer_that_takes_a_copy_for_a_stale_connection_gets_no_more() {
    let (mut a, mut p) = acquainted(ms(1), Config::default());
    a.open(2);
    pass(&mut a, Req, &mut p);
    a.waits();
    let stale = RejectParams::new().reason(RejectReason::STALE_CONNECTION);
    p.call(|manager, now, cid| manager.reject(now, cid, &stale)).unwrap();
    pass(&mut p, Rej, &mut a);
    a.destroys();
    a.open(3);
    assert!(a.waits() > ms(4000));
}

#[test]
fn a_lost_rep_and_a_lost_dreq_each_cost_one_short_wait() {
    let (mut a, mut p) = acquainted(ms(1), Config::default());
    a.open(2);
    pass(&mut a, Req, &mut p);
    p.accepts();
    let (rep, due) = (p.sends(Rep), p.poll_timeout());
    assert_eq!(a.waits(), ms(20));
    assert_eq!((pass(&mut a, Req, &mut p), p.sends(Rep), p.poll_timeout()), (vec![], rep, due));
    a.hears(&rep).events();
    a.confirms();
    pass(&mut a, Rtu, &mut p);
    a.disconnects();
    let dreq = a.sends(Dreq);
    assert_eq!((a.waits(), a.sends(Dreq)), (ms(40), dreq));
}

#[test]
fn an_mra_ends_the_copies_and_takes_no_time_away() {
    let (mut a, mut p) = acquainted(ms(1), Config::default());
    a.open(2);
    pass(&mut a, Req, &mut p);
    p.call(|manager, now, cid| manager.delay(now, cid, TimeExponent::masked(1), &[])).unwrap();
    pass(&mut p, Mra, &mut a);
    assert_eq!(departures(&mut a)[0], 4831);
}
