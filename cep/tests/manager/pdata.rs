//! The cache of private data.

use rdma_cep::mad::{AprStatus, IpCmHeader};

use crate::pair::*;

fn newest(side: &Side) -> Option<(Kind, u8)> {
    side.get_pdata(side.cid()).unwrap().map(|pdata| (pdata.kind(), pdata.data()[0]))
}

fn full(kind: Kind) -> Vec<u8> {
    vec![kind as u8; kind.pdata_len()]
}

#[test]
fn every_message_is_kept_until_destroy_and_get_pdata_follows_the_main_ones() {
    let (mut a, mut p) = pair();
    a.open_to(
        &Target::roce(a.route, ServiceId::tcp(PORT)),
        &ConnectParams::new(ACTIVE_QPN).pdata(&full(Req)),
    );
    assert_eq!(newest(&a), None);
    pass(&mut a, Req, &mut p);
    p.call(|m, now, cid| m.delay(now, cid, TimeExponent::MAX, &full(Mra))).unwrap();
    pass(&mut p, Mra, &mut a);
    assert_eq!(newest(&a), None);
    p.call(|m, now, cid| m.accept(now, cid, &AcceptParams::new(PASSIVE_QPN).pdata(&full(Rep))))
        .unwrap();
    pass(&mut p, Rep, &mut a);
    a.call(|m, now, cid| m.confirm(now, cid, &full(Rtu))).unwrap();
    a.call(|m, now, cid| m.propose_path(now, cid, &other_path(), &full(Lap))).unwrap();
    pass_all(&mut a, &mut p);
    p.call(|m, now, cid| m.answer_path(now, cid, AprStatus::SUCCESS, &full(Apr))).unwrap();
    pass(&mut p, Apr, &mut a);
    assert_eq!([newest(&a), newest(&p)], [Some((Rep, Rep as u8)), Some((Req, Req as u8))]);
    a.call(|m, now, cid| m.disconnect(now, cid, &full(Dreq))).unwrap();
    pass(&mut a, Dreq, &mut p);
    p.call(|m, now, cid| m.disconnect(now, cid, &full(Drep))).unwrap();
    pass(&mut p, Drep, &mut a);

    for (side, received, last) in
        [(&mut a, [Mra, Rep, Apr, Drep], Rep), (&mut p, [Req, Rtu, Lap, Dreq], Dreq)]
    {
        side.waits_out();
        assert_eq!((side.is_in(), newest(side)), (State::Closed, Some((last, last as u8))));
        for &kind in Kind::ALL {
            let pdata = side.get_pdata_of(side.cid(), kind).unwrap();
            assert_eq!(
                pdata.map(|pdata| pdata.field().to_vec()),
                received.contains(&kind).then(|| full(kind)),
                "{kind}"
            );
        }
        side.destroys();
        assert!(side.get_pdata(side.cid()).is_err() && side.is_idle());
    }
}

#[test]
fn duplicates_and_ignored_messages_change_nothing() {
    let (mut a, mut p) = established();
    let before = [a.get_pdata(a.cid()), p.get_pdata(p.cid()), p.get_pdata_of(p.cid(), Rtu)];
    let (ours, theirs) = (a.log[0].local_comm_id(), p.log[0].local_comm_id());
    let unasked =
        Mad::new(0, mad::Drep::default().set_local_comm_id(ours).set_remote_comm_id(theirs));
    let wrong_qpn =
        Mad::new(0, mad::Dreq::default().set_local_comm_id(ours).set_remote_comm_id(theirs));
    for mut mad in [a.log[0], a.log[1], unasked, wrong_qpn] {
        p.hears(mad.set_pdata(b"other").unwrap());
    }
    a.hears({ p.log[0] }.set_pdata(b"other").unwrap());
    assert_eq!([a.get_pdata(a.cid()), p.get_pdata(p.cid()), p.get_pdata_of(p.cid(), Rtu)], before);
    assert_eq!((p.get_pdata_of(p.cid(), Drep), p.count(Counter::Unexpected)), (Ok(None), 2));
}

#[test]
fn a_later_message_of_a_kind_replaces_the_earlier() {
    let (mut a, mut p) = established();
    let mut older = None;
    for round in 1..=3 {
        a.call(|m, now, cid| m.propose_path(now, cid, &other_path(), &[round])).unwrap();
        pass(&mut a, Lap, &mut p);
        let newer = p.get_pdata_of(p.cid(), Lap).unwrap();
        assert!(newer.unwrap().data()[0] == round && newer != std::mem::replace(&mut older, newer));
        p.call(|m, now, cid| m.answer_path(now, cid, AprStatus::REJECTED, &[])).unwrap();
        pass(&mut p, Apr, &mut a);
    }
    assert!(
        p.get_pdata_of(p.cid(), Req).unwrap().is_some()
            && p.get_pdata_of(p.cid(), Rtu).unwrap().is_some()
    );
}

#[test]
fn a_request_has_its_ip_header_in_the_field_and_not_in_the_data() {
    let (mut a, mut p) = pair();
    a.open_to(&a.target(PORT), &ConnectParams::new(ACTIVE_QPN).pdata(&[9; 56]));
    pass(&mut a, Req, &mut p);
    let pdata = p.get_pdata(p.cid()).unwrap().unwrap();
    let (header, rest) = IpCmHeader::parse(pdata.field()).unwrap();
    assert_eq!((header.source(), header.destination()), ((ip(1), 50000).into(), ip(2)));
    assert_eq!([rest, pdata.data()], [[9; 56]; 2]);

    let (mut short, mut long) = ([0xff; 2], [0xff; 100]);
    assert_eq!(
        [pdata.copy_to(&mut []), pdata.copy_to(&mut short), pdata.copy_to(&mut long)],
        [92; 3]
    );
    assert_eq!((short, &long[..92], long[92]), ([0, 0x40], pdata.field(), 0xff));
}

#[test]
fn depths_are_from_the_local_point_of_view() {
    let depths = |side: &Side| {
        side.get_pdata(side.cid())
            .unwrap()
            .map(|pdata| (pdata.initiator_depth(), pdata.responder_resources()))
    };
    let (mut a, mut p) = pair();
    a.open_to(
        &a.target(PORT),
        &ConnectParams::new(ACTIVE_QPN).responder_resources(4).initiator_depth(50),
    );
    pass(&mut a, Req, &mut p);
    assert_eq!(depths(&p), Some((4, 50)));
    p.call(|m, now, cid| m.accept(now, cid, &AcceptParams::new(PASSIVE_QPN).initiator_depth(9)))
        .unwrap();
    pass(&mut p, Rep, &mut a);
    assert_eq!([depths(&p), depths(&a)], [Some((4, 16)), Some((16, 4))]);
}

#[test]
fn data_that_is_too_long_states_the_limit_and_changes_nothing() {
    #[track_caller]
    fn refused(
        side: &mut Side,
        limit: usize,
        call: impl FnOnce(&mut Manager, Instant, Cid, &[u8]) -> Result<(), CallError>,
    ) {
        let (state, data) = (side.is_in(), vec![0; limit + 1]);
        let result = side.call(|m, now, cid| call(m, now, cid, &data));
        assert!(
            matches!(result, Err(CallError::TooLong(error)) if error.limit() == limit),
            "{result:?}"
        );
        assert_eq!(side.is_in(), state);
        side.is_silent();
    }
    let (mut a, mut p) = requested();
    let target = a.target(PORT);
    refused(&mut a, 56, |m, now, _, data| {
        m.connect(now, &target, &ConnectParams::new(ACTIVE_QPN).pdata(data)).map(drop)
    });
    refused(&mut a, 180, |m, now, _, data| {
        m.resolve(now, &target, &ResolveParams::new().pdata(data)).map(drop)
    });
    refused(&mut p, 196, |m, now, cid, data| {
        m.accept(now, cid, &AcceptParams::new(PASSIVE_QPN).pdata(data))
    });
    refused(&mut p, 148, |m, now, cid, data| m.reject(now, cid, &RejectParams::new().pdata(data)));
    refused(&mut p, 72, |m, now, cid, data| m.reject(now, cid, &RejectParams::new().ari(data)));
    refused(&mut p, 222, |m, now, cid, data| m.delay(now, cid, TimeExponent::MAX, data));
    refused(&mut replied().0, 224, Manager::confirm);
    refused(&mut established().0, 220, Manager::disconnect);
    refused(&mut established().0, 168, |m, now, cid, data| {
        m.propose_path(now, cid, &other_path(), data)
    });
}

#[test]
fn a_reply_that_is_refused_as_stale_is_cached_with_its_depths() {
    let (mut a, _) = established();
    a.open(2);
    let mut rep = mad::Rep::default();
    rep.set_remote_comm_id(a.sends(Req).local_comm_id()).set_local_comm_id(mad::CommId::new(9));
    rep.set_local_ca_guid(established().1.ca_guid()).set_local_qpn(PASSIVE_QPN);
    a.hears(&Mad::new(0, rep.set_responder_resources(5).set_initiator_depth(6)));
    assert_eq!(a.count(Counter::Stale), 1);
    let pdata = a.get_pdata(a.cid()).unwrap().unwrap();
    assert_eq!((pdata.initiator_depth(), pdata.responder_resources()), (5, 6));
}

#[test]
fn text_is_given_and_shown_without_its_padding() {
    let (mut a, mut p) = pair();
    a.open_to(&a.target(PORT), &ConnectParams::new(ACTIVE_QPN).pdata(b"v2\0\x1b"));
    pass(&mut a, Req, &mut p);
    let pdata = p.get_pdata(p.cid()).unwrap().unwrap();
    assert_eq!(pdata.unpadded(), b"v2\0\x1b");
    assert_eq!(format!("{pdata:?}"), r#"PrivateData(REQ "v2\x00\x1b")"#);
}
