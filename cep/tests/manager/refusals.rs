//! A refusal is remembered for as long as the peer may repeat what was refused.

use std::time::Duration;

use crate::pair::*;

/// Loses every answer of `refuser` while `asker` runs through its retries. Each repeat must draw
/// `refusal` again, and nothing else.
#[track_caller]
fn outlasts(refuser: &mut Side, refusal: Mad, asker: &mut Side, asked: Kind) {
    let mut repeats = 0;
    loop {
        asker.waits();
        let Some(repeat) = asker.sent().into_iter().find(|mad| mad.kind() == asked) else { break };
        while refuser.poll_timeout().is_some_and(|due| due <= asker.now) {
            refuser.waits();
        }
        refuser.now = asker.now;
        assert_eq!(refuser.hears(&repeat).sent(), [refusal], "after {repeats} repeats");
        repeats += 1;
    }
    assert_eq!((repeats, refuser.events()), (15, vec![]));
    refuser.waits_out();
    assert!(refuser.is_idle() && refuser.now <= asker.now + exp(22));
}

#[test]
fn a_rejected_request_is_never_offered_again() {
    let refusals: [fn(&mut Side); 4] = [
        |_| {},
        |p| p.call(|m, now, cid| m.reject(now, cid, &RejectParams::new().pdata(b"no"))).unwrap(),
        Side::accepts,
        |p| {
            p.accepts();
            p.rejects();
        },
    ];
    for refuse in refusals {
        let (mut a, mut p) = requested();
        refuse(&mut p);
        p.destroys();
        let rej = *p.sent().last().unwrap();
        outlasts(&mut p, rej, &mut a, Req);
    }
}

#[test]
fn a_rejected_reply_is_rejected_until_its_sender_gives_up() {
    let (mut a, mut p) = replied();
    a.destroys();
    let rej = a.sends(Rej);
    outlasts(&mut a, rej, &mut p, Rep);
}

#[test]
fn an_answered_look_up_is_never_offered_again() {
    let (mut a, mut p) = pair();
    p.listen(&ListenParams::new(ServiceId::udp(PORT)).lookups(true)).unwrap();
    a.look_up(PORT, &ResolveParams::new());
    pass(&mut a, SidrReq, &mut p);
    p.destroys();
    let refusal = p.sends(SidrRep);
    outlasts(&mut p, refusal, &mut a, SidrReq);
}

#[test]
fn the_qp_of_a_rejected_reply_is_free_long_before_the_refusal_is_forgotten() {
    let (mut a, p) = replied();
    a.rejects();
    let rej = a.sends(Rej);
    assert_eq!((a.waits(), a.is_in()), (exp(17), State::Closed));
    assert_eq!(a.events(), [Ended(Outcome::Cancelled), EventKind::TimewaitExit]);
    assert_eq!(a.hears(&p.log[0]).sends(Rej), rej);

    assert_eq!(a.waits(), (exp(20) + exp(17)) * 16);
    a.hears(&p.log[0]).is_silent();
}

#[test]
fn a_refusal_is_remembered_within_the_limits() {
    // An MRA slows a Linux peer's repeats down, and so does a REQ that names a long time.
    for (mra, exponent, retries, seconds) in
        [(true, 20, 15, 300), (false, 31, 15, 300), (false, 31, 1, 160)]
    {
        let (mut a, mut p) = pair();
        a.open(1);
        let mut req = a.sends(Req);
        (req.get_mut::<mad::Req>().unwrap())
            .set_remote_response_timeout(TimeExponent::masked(exponent))
            .set_max_cm_retries(mad::CmRetries::masked(retries));
        p.hears(&req).events();
        if mra {
            p.hears(&req).sends(Mra);
        }
        p.destroys();
        assert_eq!((p.waits(), p.poll_timeout()), (Duration::from_secs(seconds), None));
    }
}

#[test]
fn an_mtu_that_does_not_exist_is_refused_in_both_directions() {
    for code in [0, 6, 15].map(mad::Mtu::masked) {
        let (mut a, mut p) = pair();
        let (target, params) = (a.target(PORT), ConnectParams::new(ACTIVE_QPN));
        assert!(matches!(a.connect(NOW, &target, &params.mtu(code)), Err(CallError::Invalid(_))));
        a.open(1);
        let mut req = a.sends(Req);
        req.get_mut::<mad::Req>().unwrap().set_mtu(code);
        assert_eq!(reason(&p.hears(&req).sends(Rej)).0, 26);
    }
}

#[test]
fn a_refused_connect_draws_no_number() {
    let [first, after_a_refusal] = [0, 57].map(|len| {
        let (mut a, _) = pair();
        let (target, pdata) = (a.target(PORT), vec![1; len]);
        if len > 0 {
            a.connect(NOW, &target, &ConnectParams::new(ACTIVE_QPN).pdata(&pdata)).unwrap_err();
        }
        (a.open(1), a.sends(Req))
    });
    assert_eq!(first, after_a_refusal);
}
