//! What a connection holds while it waits: a place in the window, in the backlog, and its messages.

use crate::pair::*;

#[test]
fn a_req_keeps_its_place_in_the_window_until_it_is_answered() {
    let (mut a, mut p) = pair_with(config(|config| config.window = 1));
    let first = a.open(1);
    let req = a.sends(Req);
    a.open(2);
    a.waits();
    assert_eq!(a.sends(Req), req);

    p.hears(&req).events();
    p.rejects();
    pass(&mut p, Rej, &mut a);
    assert_eq!(a.state(first), Ok(State::Closed));
    assert_ne!(a.sends(Req), req);
}

#[test]
fn look_ups_count_against_the_backlog() {
    let (mut a, mut p) = pair_with(config(|config| config.backlog = 1));
    p.listen(&ListenParams::new(ServiceId::udp(PORT)).lookups(true)).unwrap();
    for _ in 0..2 {
        a.look_up(PORT, &ResolveParams::new());
    }
    pass_all(&mut a, &mut p);
    assert_eq!(p.events(), [EventKind::Lookup]);
}

#[test]
fn a_drep_is_counted_as_a_retry_only_if_one_was_sent_before() {
    let (mut a, mut p) = established();
    a.disconnects();
    p.disconnects();
    let (ours, theirs) = (a.sends(Dreq), p.sends(Dreq));
    // Their DREP overtakes their DREQ.
    a.hears(&p.hears(&ours).sends(Drep));
    a.hears(&theirs).sends(Drep);
    assert_eq!(a.count(Counter::Retry(Drep)), 0);
    p.hears(&ours).sends(Drep);
    assert_eq!(p.count(Counter::Retry(Drep)), 1);
}

#[test]
fn a_pattern_may_end_with_the_private_data_but_not_after_it() {
    let mut p = pair().1;
    let mut listen = |offset| p.listen(&ListenParams::assigned().pattern(offset, b"x")).is_ok();
    assert_eq!([listen(Req.pdata_len() - 1), listen(Req.pdata_len())], [true, false]);
}
