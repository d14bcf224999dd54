//! Listens, QP types and attributes, look-ups, InfiniBand paths and their migration.

use rdma_cep::mad::{
    AprStatus, Ece, Failover, Gid, Lid, Mtu, PKey, Path, Psn, QKey, QpType, RetryCount, SidrStatus,
    VendorId,
};

use crate::pair::*;

fn attrs(side: &Side) -> [QpAttrs; 3] {
    [QpStage::Init, QpStage::ReadyToReceive, QpStage::ReadyToSend]
        .map(|stage| side.qp_attrs(side.cid(), stage).unwrap())
}

fn connected(connect: ConnectParams<'_>, accept: AcceptParams<'_>) -> (Side, Side) {
    let (mut a, mut p) = pair();
    a.open_to(&a.target(PORT), &connect);
    handshake(&mut a, &mut p, &accept);
    (a, p)
}

#[test]
fn each_side_gets_the_attributes_that_the_other_asked_for() {
    let connect = ConnectParams::new(ACTIVE_QPN)
        .psn(Psn::masked(100))
        .mtu(Mtu::BYTES_4096)
        .traffic_class(0x60);
    let connect = connect
        .responder_resources(0)
        .initiator_depth(5)
        .retry_count(RetryCount::masked(3))
        .rnr_retry_count(RetryCount::masked(1));
    let (a, p) = connected(
        connect,
        AcceptParams::new(PASSIVE_QPN).psn(Psn::masked(200)).rnr_retry_count(RetryCount::masked(2)),
    );
    let summary = |side: &Side| {
        let [init, rtr, rts] = attrs(side);
        assert_eq!(
            (init.pkey, rtr.path_mtu, rtr.path?.traffic_class()),
            (Some(PKey::DEFAULT), Some(Mtu::BYTES_4096), 0x60)
        );
        assert_eq!((rts.retry_cnt?.get(), rts.timeout?.get(), rts.rearm), (3, 17, false));
        assert_eq!((init.path, rtr.sq_psn, rts.rq_psn, rts.pkey), (None, None, None, None));
        let numbers = [rtr.dest_qp_num?.get(), rtr.rq_psn?.get(), rts.sq_psn?.get()];
        Some((
            rtr.path?.remote_gid().ip(),
            numbers,
            [rtr.max_dest_rd_atomic?, rts.max_rd_atomic?, rts.rnr_retry?.get()],
            init.remote_reads?,
        ))
    };
    assert_eq!(summary(&a), Some((ip(2), [0x22, 100, 200], [0, 5, 2], false)));
    assert_eq!(summary(&p), Some((ip(1), [0x11, 200, 100], [5, 0, 1], true)));
}

#[test]
fn the_passive_qp_can_be_brought_up_before_the_accept_and_the_active_only_after_the_reply() {
    let (mut a, mut p) = requested();
    assert_eq!(a.qp_attrs(a.cid(), QpStage::Init).unwrap().remote_reads, Some(true));
    assert!(a.qp_attrs(a.cid(), QpStage::ReadyToReceive).is_err());
    let before = attrs(&p);
    p.accepts();
    pass(&mut p, Rep, &mut a);
    assert_eq!((attrs(&p), attrs(&a)[2].sq_psn), (before, before[1].rq_psn));
    assert!(a.qp_attrs(a.cid(), QpStage::Rearm).is_err());
}

#[test]
fn uc_has_no_reads_retries_or_timeout() {
    let (a, p) = connected(
        ConnectParams::new(ACTIVE_QPN).qp_type(QpType::Uc),
        AcceptParams::new(PASSIVE_QPN),
    );
    for [_, rtr, rts] in [attrs(&a), attrs(&p)] {
        assert_eq!(
            (rtr.qp_type, rtr.max_dest_rd_atomic, rtr.min_rnr_timer),
            (QpType::Uc, None, None)
        );
        assert_eq!(
            (rts.max_rd_atomic, rts.retry_cnt, rts.rnr_retry, rts.timeout),
            (None, None, None, None)
        );
    }
}

#[test]
fn an_xrc_initiator_only_requests_and_its_target_only_responds() {
    let (mut a, mut p) = connected(
        ConnectParams::new(ACTIVE_QPN).qp_type(QpType::Xrc),
        AcceptParams::new(PASSIVE_QPN),
    );
    let (req, rep) = (a.log[0].get::<mad::Req>().unwrap(), p.log[0].get::<mad::Rep>().unwrap());
    assert_eq!(
        (req.responder_resources(), req.retry_count().get(), req.rnr_retry_count().get()),
        (0, 0, 0)
    );
    assert_eq!(
        (rep.local_qpn().get(), rep.xrc_qpn(), rep.srq(), rep.flow_control()),
        (0, PASSIVE_QPN, true, false)
    );
    let ([_, a_rtr, a_rts], [_, p_rtr, p_rts]) = (attrs(&a), attrs(&p));
    assert_eq!(
        (a_rtr.dest_qp_num, a_rtr.max_dest_rd_atomic, a_rts.max_rd_atomic),
        (Some(PASSIVE_QPN), None, Some(16))
    );
    assert_eq!(
        (p_rtr.max_dest_rd_atomic, p_rts.max_rd_atomic, p_rts.timeout.is_some()),
        (Some(16), None, true)
    );
    assert_eq!(
        a_rts.retry_cnt,
        Some(mad::RetryCount::MAX),
        "its own, which its REQ does not carry"
    );
    a.disconnects();
    assert_eq!(pass(&mut a, Dreq, &mut p), [Ended(Outcome::Disconnected)]);
}

#[test]
fn requests_that_cannot_be_served_get_their_reason() {
    // Offsets in the MAD: the transport type, the alternate local LID, the IP CM header's version.
    for (offset, bits, expected) in [(67, 0b100, 9), (121, 1, 18), (164, 0x10, 28)] {
        let (mut a, mut p) =
            (Side::new(1, 2, Config::default()), Side::new(2, 1, Config::default()));
        p.listen(&ListenParams::new(ServiceId::tcp(PORT)).address(ip(2))).unwrap();
        a.open(1);
        let mut bytes = *a.sends(Req).as_bytes();
        bytes[offset] |= bits;
        assert_eq!(reason(&p.hears(Mad::parse(&bytes).unwrap()).sends(Rej)).0, expected);
        assert!(p.is_idle());
    }
}

#[test]
fn ece_and_reject_information_pass_through() {
    let (offered, taken) =
        (Ece::new(VendorId::masked(0x02c9), 0xff), Ece::new(VendorId::masked(0x02c9), 0x0f));
    let (a, p) = connected(
        ConnectParams::new(ACTIVE_QPN).ece(offered),
        AcceptParams::new(PASSIVE_QPN).ece(taken),
    );
    assert_eq!(p.received(p.cid(), Req).unwrap().unwrap().ece(), Some(offered));
    assert_eq!(a.received(a.cid(), Rep).unwrap().unwrap().ece(), Some(taken));

    let (mut a, mut p) = requested();
    let elsewhere = Gid::from(ip(9)).octets();
    p.call(|m, now, cid| {
        m.reject(now, cid, &RejectParams::new().reason(RejectReason::PORT_REDIRECT).ari(&elsewhere))
    })
    .unwrap();
    pass(&mut p, Rej, &mut a);
    let rej = a.received(a.cid(), Rej).unwrap().and_then(Mad::get::<mad::Rej>).unwrap();
    assert_eq!(rej.redirect().unwrap().gid().ip(), ip(9));
}

#[test]
fn a_withdrawn_request_is_matched_by_its_guid() {
    let (mut a, mut p) = requested();
    a.call(|m, now, cid| m.reject(now, cid, &RejectParams::new().ari(b"ignored").pdata(b"bye")))
        .unwrap();
    let mut other_guid = a.sends(Rej);
    let rej = other_guid;
    other_guid.get_mut::<mad::Rej>().unwrap().set_ari(&[1; 8]).unwrap();
    assert_eq!((rej.remote_comm_id().get(), p.hears(&other_guid).events()), (0, vec![]));
    assert_eq!(p.hears(&rej).events(), [Ended(Outcome::Refused(RejectReason::TIMEOUT))]);
    assert!(p.get_pdata(p.cid()).unwrap().unwrap().data().starts_with(b"bye"));
}

#[test]
fn listeners_are_told_apart_by_address_and_pattern() {
    let (mut a, mut p) = (Side::new(1, 2, Config::default()), Side::new(2, 1, Config::default()));
    let on = ListenParams::new(ServiceId::tcp(PORT));
    let elsewhere = p.listen(&on.address(ip(3))).unwrap();
    let cats = p.listen(&on.address(ip(2)).pattern(36, b"cat")).unwrap();
    let cows = p.listen(&on.address(ip(2)).pattern(37, b"ow")).unwrap();
    for clash in [
        on,
        on.address([0; 4].into()),
        on.address([0; 16].into()),
        on.address(ip(3)),
        on.pattern(36, b"c"),
        on.address(ip(2)).pattern(39, b"s"),
    ] {
        assert_eq!(
            p.listen(&clash),
            Err(CallError::ServiceInUse(ServiceId::tcp(PORT))),
            "{clash:?}"
        );
    }
    p.listen(&on.address("2001:db8::1".parse().unwrap())).unwrap();
    p.listen(&on.lookups(true)).unwrap();
    assert!(matches!(p.listen(&on.pattern(90, b"abc")), Err(CallError::Invalid(_))));

    for (qpn, (pdata, to, listener)) in [
        (b"cat", 2, Some(cats)),
        (b"cow", 2, Some(cows)),
        (b"dog", 2, None),
        (b"dog", 3, Some(elsewhere)),
    ]
    .into_iter()
    .enumerate()
    {
        a.open_to(&a.target(PORT), &ConnectParams::new(Qpn::masked(qpn as u32)).pdata(pdata));
        p.route = Route::ip(ip(to), ip(1));
        assert_eq!(pass(&mut a, Req, &mut p), Vec::from_iter(listener.map(|_| EventKind::Request)));
        assert_eq!(p.taken_by, listener);
    }
}

#[test]
fn assigned_service_ids_differ_and_can_be_reached() {
    let (mut a, mut p) = pair();
    let listeners = [(); 2].map(|()| p.listen(&ListenParams::assigned()).unwrap());
    let [first, second] = listeners.map(|listener| p.service_id(listener).unwrap());
    assert!(first != second && second.get() >> 56 == 2);
    a.open_to(&Target::roce(a.route, second), &ConnectParams::new(ACTIVE_QPN));
    assert_eq!(pass(&mut a, Req, &mut p), [EventKind::Request]);
    assert_eq!(p.taken_by, Some(listeners[1]));
    assert_eq!([a.service_id(a.cid()), p.service_id(p.cid())], [Ok(second); 2]);
}

#[test]
fn a_look_up_is_answered_refused_or_rejected_by_destroy() {
    let found =
        AnswerParams::resolved(PASSIVE_QPN).qkey(QKey::new(5)).pdata(&[3; 136]).info(b"info");
    let no_qp = SidrStatus::NO_QP;
    for (answer, outcome) in [
        (Some(found), Outcome::Resolved),
        (Some(AnswerParams::unresolved(no_qp)), Outcome::Unresolved(no_qp)),
        (None, Outcome::Unresolved(SidrStatus::REJECTED)),
    ] {
        let (mut a, mut p) = pair();
        let listener = p.listen(&ListenParams::new(ServiceId::udp(PORT)).lookups(true)).unwrap();
        a.look_up(PORT, &ResolveParams::new().pdata(&[2; 180]));
        assert_eq!(pass(&mut a, SidrReq, &mut p), [EventKind::Lookup]);
        assert_eq!(p.taken_by, Some(listener));
        assert_eq!(p.get_pdata(p.cid()).unwrap().unwrap().data(), [2; 180]);
        if let Some(answer) = answer {
            p.call(|m, now, cid| m.answer(now, cid, &answer)).unwrap();
            assert_eq!(
                p.events(),
                [Ended(if outcome == Outcome::Resolved { outcome } else { Outcome::Cancelled })]
            );
        }
        p.destroys();
        assert_eq!(pass(&mut p, SidrRep, &mut a), [Ended(outcome)]);
        assert_eq!(p.hears(&a.log[0]).sends(SidrRep), p.log[0]);
        assert_eq!(
            [a.count(Counter::Resolved), p.count(Counter::Resolved)],
            [u64::from(outcome == Outcome::Resolved); 2]
        );
        let rep = a.received(a.cid(), SidrRep).unwrap().and_then(Mad::get::<mad::SidrRep>).unwrap();
        assert_eq!(rep.service_id(), ServiceId::udp(PORT));
        if outcome == Outcome::Resolved {
            assert_eq!((rep.qpn(), rep.qkey().get(), rep.info()), (PASSIVE_QPN, 5, &b"info"[..]));
            assert_eq!(a.get_pdata(a.cid()).unwrap().unwrap().data(), [3; 136]);
        }
    }
}

fn ib_path(local: u16, remote: u16) -> Path {
    let gid = |lid: u16| Gid::new((0xfe80 << 112 | u128::from(lid)).to_be_bytes());
    *Path::default()
        .set_local_lid(Lid::new(local))
        .set_remote_lid(Lid::new(remote))
        .set_local_gid(gid(local))
        .set_remote_gid(gid(remote))
}

fn on_infiniband(path: Path, connect: ConnectParams<'_>, accept: AcceptParams<'_>) -> (Side, Side) {
    let ((mut a, mut p), pkey) = (pair(), PKey::new(0x8001));
    (a.route, p.route) =
        (Route::infiniband(&path, pkey), Route::infiniband(&path.reversed(), PKey::DEFAULT));
    a.open_to(&Target::infiniband(path, pkey, ServiceId::tcp(PORT)), &connect);
    handshake(&mut a, &mut p, &accept);
    (a, p)
}

fn lids(path: Option<Path>) -> Option<[u16; 2]> {
    path.map(|path| [path.local_lid().get(), path.remote_lid().get()])
}

#[test]
fn a_routed_infiniband_path_takes_its_lids_from_the_packet() {
    let (a, p) = on_infiniband(
        *ib_path(1, 2).set_hop_limit(8),
        ConnectParams::new(ACTIVE_QPN),
        AcceptParams::new(PASSIVE_QPN),
    );
    assert_eq!(lids(a.log[0].get().map(mad::Req::primary_path)), Some([0xffff; 2]));
    assert_eq!([lids(attrs(&a)[1].path), lids(attrs(&p)[1].path)], [Some([1, 2]), Some([2, 1])]);
    assert_eq!(attrs(&p)[0].pkey, Some(PKey::new(0x8001)));
}

#[test]
fn an_alternate_path_in_the_req_is_loaded_unless_it_is_refused() {
    let connect = ConnectParams::new(ACTIVE_QPN).alternate_path(ib_path(3, 4));
    let (a, p) = on_infiniband(ib_path(1, 2), connect, AcceptParams::new(PASSIVE_QPN));
    assert_eq!(
        [lids(attrs(&a)[1].alt_path), lids(attrs(&p)[1].alt_path)],
        [Some([3, 4]), Some([4, 3])]
    );
    assert_eq!([attrs(&a)[1].alt_pkey, attrs(&a)[2].alt_pkey], [Some(PKey::new(0x8001)), None]);
    assert!(attrs(&a)[2].rearm && attrs(&p)[2].rearm);

    let (a, p) = on_infiniband(
        ib_path(1, 2),
        connect,
        AcceptParams::new(PASSIVE_QPN).failover(Failover::REFUSED),
    );
    assert_eq!([attrs(&a)[1].alt_path, attrs(&p)[1].alt_path], [None; 2]);
    assert!(matches!(pair().0.connect(NOW, &a.target(PORT), &connect), Err(CallError::Invalid(_))));
}

#[test]
fn a_proposed_path_is_loaded_only_on_success_and_migration_moves_the_messages() {
    let (mut a, mut p) = on_infiniband(
        ib_path(1, 2),
        ConnectParams::new(ACTIVE_QPN),
        AcceptParams::new(PASSIVE_QPN),
    );
    for (status, loaded) in [(AprStatus::REJECTED, false), (AprStatus::SUCCESS, true)] {
        a.call(|m, now, cid| m.propose_path(now, cid, &ib_path(3, 4), &[])).unwrap();
        assert_eq!(pass(&mut a, Lap, &mut p), [EventKind::PathProposed]);
        p.call(|m, now, cid| m.answer_path(now, cid, status, &[])).unwrap();
        assert_eq!(pass(&mut p, Apr, &mut a), [EventKind::PathAnswered(status)]);
        let armed = [&a, &p].map(|side| {
            lids(side.qp_attrs(side.cid(), QpStage::Rearm).ok().and_then(|attrs| attrs.alt_path))
        });
        assert_eq!(armed, [[3, 4], [4, 3]].map(|lids| loaded.then_some(lids)));
    }

    // A migrates first, and each side still hears the other.
    a.call(Manager::migrate).unwrap();
    assert_eq!((lids(attrs(&a)[1].path), attrs(&a)[1].alt_path), (Some([3, 4]), None));
    assert!(a.call(Manager::migrate).is_err());
    a.disconnects();
    let dreq = a.poll_transmit().unwrap();
    assert_eq!(dreq.route().remote_lid.get(), 4);
    p.handle_mad(NOW, &Route::infiniband(&ib_path(4, 3), PKey::DEFAULT), dreq.mad());
    p.disconnects();
    assert_eq!(pass(&mut p, Drep, &mut a), [Ended(Outcome::Disconnected)]);
}

#[test]
fn migration_is_refused_while_a_lap_is_outstanding_and_after_the_end() {
    let connect = ConnectParams::new(ACTIVE_QPN).alternate_path(ib_path(3, 4));
    let (mut a, mut p) = on_infiniband(ib_path(1, 2), connect, AcceptParams::new(PASSIVE_QPN));
    a.call(|m, now, cid| m.propose_path(now, cid, &ib_path(5, 6), &[])).unwrap();
    p.disconnects();
    assert!(a.call(Manager::migrate).is_err() && p.call(Manager::migrate).is_err());
}

#[test]
fn outcomes_map_to_rdma_cm_and_dat_numbers() {
    let refused = Outcome::Refused(RejectReason::INVALID_SERVICE_ID);
    let outcomes = [
        Outcome::Rejected,
        refused,
        Outcome::Disconnected,
        Outcome::Broken,
        Outcome::TimedOut,
        Outcome::Unreachable,
    ];
    assert_eq!(outcomes.map(Outcome::rdma_cm_event), [8, 8, 10, 11, 7, 7]);
    assert_eq!(outcomes.map(Outcome::dat_event), [0x4002, 0x4003, 0x4005, 0x4006, 0x4007, 0x4008]);
    let no = Outcome::Unresolved(SidrStatus::REJECTED);
    assert_eq!((no.rdma_cm_event(), no.dat_event(), no.reject_reason()), (7, 0x4002, None));
}

#[test]
fn a_reply_may_use_the_comm_id_of_a_connection_that_its_peer_has_forgotten() {
    let (mut a, mut p) = pair();
    a.open(1);
    pass(&mut a, Req, &mut p);
    p.call(|m, now, cid| m.accept(now, cid, &AcceptParams::new(PASSIVE_QPN))).unwrap();
    assert_eq!(pass(&mut p, Rep, &mut a), [EventKind::Reply]);

    // The same seed gives the same comm IDs.
    let (_, mut restarted) = pair();
    a.open(2);
    pass(&mut a, Req, &mut restarted);
    restarted.call(|m, now, cid| m.accept(now, cid, &AcceptParams::new(Qpn::MAX))).unwrap();
    assert_eq!(pass(&mut restarted, Rep, &mut a), [EventKind::Reply]);
    assert_eq!(restarted.log[0].local_comm_id(), p.log[0].local_comm_id());
}

#[test]
fn a_new_listener_is_not_reached_by_the_cid_or_the_requests_of_an_old_one() {
    let (mut a, mut p) = (Side::new(1, 2, Config::default()), Side::new(2, 1, Config::default()));
    let params = ListenParams::new(ServiceId::tcp(PORT)).backlog(1);
    let old = p.listen(&params).unwrap();
    a.open(1);
    pass(&mut a, Req, &mut p);
    let first = p.cid();
    p.destroy(NOW, old).unwrap();

    let new = p.listen(&params).unwrap();
    assert_eq!(p.destroy(NOW, old), Err(CallError::UnknownCid(old)));
    a.open(2);
    pass(&mut a, Req, &mut p);
    assert_eq!(p.taken_by, Some(new));
    p.destroy(NOW, first).unwrap();
    a.open(3);
    assert_eq!(pass(&mut a, Req, &mut p), [], "the second request still fills the backlog");
}

#[test]
fn a_reply_never_grants_more_reads_than_were_offered() {
    for (offered, granted, agreed) in [([0, 0], [255, 255], [0, 0]), ([3, 9], [5, 7], [3, 7])] {
        let (mut a, mut p) = pair();
        let offer = ConnectParams::new(ACTIVE_QPN)
            .initiator_depth(offered[0])
            .responder_resources(offered[1]);
        let cid = a.open_to(&a.target(PORT), &offer);
        pass(&mut a, Req, &mut p);
        p.accepts();
        let mut rep = p.sends(Rep);
        rep.get_mut::<mad::Rep>()
            .unwrap()
            .set_responder_resources(granted[0])
            .set_initiator_depth(granted[1]);
        assert_eq!(a.hears(&rep).events(), [Reply]);

        let ([init, rtr, rts], pdata) = (attrs(&a), a.get_pdata(cid).unwrap().unwrap());
        assert_eq!([rts.max_rd_atomic, rtr.max_dest_rd_atomic], agreed.map(Some));
        assert_eq!([pdata.initiator_depth(), pdata.responder_resources()], agreed);
        assert_eq!(init.remote_reads, Some(agreed[1] != 0));
    }
}

#[test]
fn a_refused_call_says_what_it_was_and_what_would_be_right() {
    let (mut a, mut p) = requested();
    assert_eq!(
        p.call(|m, now, cid| m.confirm(now, cid, &[])).unwrap_err().to_string(),
        "cannot confirm in state ReqReceived: the peer's request is waiting for `accept` or `reject`"
    );
    assert_eq!(
        a.call(|m, now, cid| m.disconnect(now, cid, &[])).unwrap_err().to_string(),
        "cannot disconnect in state ReqSent: \
         wait for the `Reply` event, or withdraw the request with `reject`"
    );
}
