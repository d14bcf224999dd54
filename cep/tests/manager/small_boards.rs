//! A manager with few places, and reserved tables.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::pair::*;

/// A listener with `places`, and a send queue of two.
fn board(places: usize) -> Side {
    let (_, mut p) =
        pair_with(config(|it| (it.max_connections, it.max_queued_datagrams) = (places, 2)));
    p.reserve(3 * places + 2, 1);
    p
}

fn request(a: &mut Side, p: &mut Side, qpn: u32) -> Mad {
    a.open(qpn);
    let req = a.sends(Req);
    assert_eq!(p.hears(&req).events(), [EventKind::Request]);
    req
}

#[test]
fn what_lingers_gives_way_to_new_work_oldest_first() {
    let ((mut a, _), mut p) = (pair(), board(3));
    let reqs = [1, 2, 3, 4].map(|qpn| {
        let req = request(&mut a, &mut p, qpn);
        p.destroys();
        p.sends(Rej);
        req
    });
    p.open(5);
    p.sends(Req);
    assert_eq!(p.count(Counter::TimewaitFull), 2);
    assert_eq!([2, 3].map(|kept| reason(&p.hears(&reqs[kept]).sends(Rej)).0), [28; 2]);
    assert_eq!(p.hears(&reqs[1]).events(), [EventKind::Request]);
}

#[test]
fn a_request_draws_rej_3_only_once_every_place_is_established() {
    let ((mut a, _), mut p) = (pair(), board(1));
    request(&mut a, &mut p, 1);
    p.accepts();
    p.sends(Rep);
    a.open(2);
    let second = a.sends(Req);
    p.hears(&second).is_silent();

    p.call(Manager::notify_established).unwrap();
    assert_eq!(reason(&p.hears(&second).sends(Rej)).0, 3);
}

#[test]
fn a_place_that_owes_its_rej_is_not_taken() {
    let ((mut a, _), mut p) = (pair(), board(3));
    let cids = [1, 2, 3].map(|qpn| (request(&mut a, &mut p, qpn), p.cid()).1);
    cids.into_iter().for_each(|cid| p.destroy(NOW, cid).unwrap());
    // The REJs outlast even the time for which they would be remembered.
    p.handle_timeout(NOW + exp(30));
    assert_eq!(pass_all(&mut p, &mut a), [Rej; 3]);
    assert_eq!(a.events(), [Ended(Outcome::Rejected); 3]);
    p.waits_out();
    assert!(p.is_idle());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// A board and a manager with room for everything take the same calls.
    #[test]
    fn a_call_that_succeeds_never_loses_its_message(calls in prop::collection::vec((0..6usize, 0..6), 0..30)) {
        let sent = [board(6), pair().1].map(|mut p| {
            let (mut a, _) = pair();
            let cids = [1, 2, 3, 4, 5, 6].map(|qpn| (request(&mut a, &mut p, qpn), p.cid()).1);
            let mut sent = Vec::new();
            for &(which, call) in &calls {
                let _ = match call {
                    0 => p.accept(NOW, cids[which], &AcceptParams::new(PASSIVE_QPN).pdata(b"yes")),
                    1 => p.reject(NOW, cids[which], &RejectParams::new().pdata(b"no")),
                    2 => p.notify_established(NOW, cids[which]),
                    3 => p.disconnect(NOW, cids[which], &[]),
                    4 => p.destroy(NOW, cids[which]),
                    _ => {
                        sent.extend(p.poll_transmit().map(|it| *Mad::parse(it.mad()).unwrap()));
                        continue;
                    }
                };
            }
            sent.extend(p.sent());
            // Only the order within each connection is kept.
            sent.sort_by_key(|mad| mad.remote_comm_id().get());
            sent
        });
        prop_assert_eq!(&sent[0], &sent[1]);
    }
}
