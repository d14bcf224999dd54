//! What every provider does.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use rdma_cep::mad::{Kind, RejectReason, SidrStatus};
use rdma_cep::*;
use rdma_cep_tests::lab::eventually;
use rustix::event::{PollFd, PollFlags, poll};

use crate::scene::*;

const NO_LISTENER: Outcome = Outcome::Refused(RejectReason::INVALID_SERVICE_ID);

#[track_caller]
fn assert_disconnected(wait: Wait<Outcome>) {
    assert_eq!(finish(wait).unwrap(), Outcome::Disconnected);
}

pub(crate) fn a_connection_carries_data_addresses_and_matching_qp_attributes(via: Via) {
    let (scene, qpns) = (Scene::new(via), [fresh_qpn(), fresh_qpn()]);
    let connecting = scene.client.start_connect(
        scene.address,
        &ConnectParams::new(qpns[0]).pdata(&[1; 56]).responder_resources(4),
    );
    let request = scene.request();
    assert_eq!((request.pdata().data(), request.pdata().initiator_depth()), (&[1; 56][..], 4));
    assert_eq!((request.local_addr(), request.peer_addr().ip()), (scene.address, CLIENT));
    let stages = [QpStage::ReadyToReceive, QpStage::ReadyToSend];
    let [their_rtr, their_rts] = stages.map(|stage| request.qp_attrs(stage).unwrap());
    let mut accepting = request.accept(&AcceptParams::new(qpns[1]).pdata(&[2; 68]));

    let reply = finish(connecting).unwrap();
    let [our_rtr, our_rts] = stages.map(|stage| reply.qp_attrs(stage).unwrap());
    assert_eq!([our_rtr.dest_qp_num, their_rtr.dest_qp_num], [Some(qpns[1]), Some(qpns[0])]);
    assert_eq!([our_rts.sq_psn, their_rts.sq_psn], [their_rtr.rq_psn, our_rtr.rq_psn]);
    assert_eq!(
        [our_rts.max_rd_atomic, their_rts.max_rd_atomic],
        [their_rtr.max_dest_rd_atomic, our_rtr.max_dest_rd_atomic]
    );
    assert_eq!(our_rtr.path.unwrap().remote_gid().ip(), SERVER);
    assert!(accepting.wait_timeout(Duration::ZERO).is_none(), "no RTU has been sent");

    let (ours, theirs) = (reply.confirm().unwrap(), finish(accepting).unwrap());
    assert_eq!((ours.local_addr(), ours.peer_addr()), (theirs.peer_addr(), theirs.local_addr()));
    assert_disconnected(theirs.disconnect());
    assert_disconnected(ours.disconnected());
    assert_eq!(ours.pdata().data()[..68], [2; 68]);
    assert_eq!(
        scene.client.get_pdata_of(ours.cid(), Kind::Rep).unwrap().as_ref(),
        Some(ours.pdata())
    );
    for kind in [Kind::Req, Kind::Rtu] {
        assert_eq!(
            [
                scene.client.counters()[Counter::Tx(kind)],
                scene.server.counters()[Counter::Rx(kind)]
            ],
            [1, 1]
        );
    }
    assert_eq!(
        [
            scene.client.counters()[Counter::EstablishedActive],
            scene.server.counters()[Counter::EstablishedPassive]
        ],
        [1, 1]
    );
}

fn race(ends: &[Connection; 2], callers: usize) {
    let barrier = Barrier::new(2 * callers);
    thread::scope(|scope| {
        for end in ends.iter().cycle().take(2 * callers) {
            scope.spawn(|| {
                barrier.wait();
                assert_disconnected(end.disconnect());
            });
        }
    });
}

pub(crate) fn a_disconnect_that_races_the_peers_ends_each_side_once(via: Via) {
    let scene = Scene::new(via);
    let counts = |kind| {
        [&scene.client, &scene.server].map(|endpoint| {
            let counters = endpoint.counters();
            counters[Counter::Tx(kind)] - counters[Counter::Retry(kind)]
        })
    };
    for _ in 0..100 {
        let (ends, before) = (scene.connect(), [Kind::Dreq, Kind::Drep].map(counts));
        let ended = ends.each_ref().map(|end| watch(end.disconnected()));
        race(&ends, 1);
        assert_eq!(ended.map(|end| end.finish().unwrap()), [Outcome::Disconnected; 2]);

        // Each side said goodbye once: it asked, or it answered, or both if the DREQs crossed.
        let [dreqs, dreps] = [Kind::Dreq, Kind::Drep].map(counts);
        let said =
            [0, 1].map(|side| [dreqs[side] - before[0][side], dreps[side] - before[1][side]]);
        let crossed = if via == Via::Udp { [[1, 1]; 2] } else { [[1, 0]; 2] };
        assert!([[[1, 0], [0, 1]], [[0, 1], [1, 0]], crossed].contains(&said), "{said:?}");
    }
    for endpoint in [&scene.client, &scene.server] {
        finish(endpoint.shutdown(PATIENCE)).unwrap();
    }
}

pub(crate) fn a_disconnect_before_the_accept_is_seen_loses_neither(via: Via) {
    let scene = Scene::new(via);
    let connecting = scene.client.connect(scene.address, &offer());
    let accepting = scene.request().accept(&grant());
    assert_disconnected(finish(connecting).unwrap().disconnect());
    eventually("the DREQ", || (received(&scene.server, Kind::Dreq) == 1).then_some(()));

    let late = finish(accepting).unwrap();
    assert_eq!(
        late.disconnected().wait_timeout(Duration::ZERO).unwrap().unwrap(),
        Outcome::Disconnected
    );
}

pub(crate) fn disconnecting_twice_sends_one_dreq(via: Via) {
    let scene = Scene::new(via);
    let [ours, theirs] = scene.connect();
    [ours.disconnect(), ours.disconnect(), theirs.disconnected()]
        .into_iter()
        .for_each(assert_disconnected);
    assert_disconnected(ours.disconnect());
    assert_eq!(sent(&scene.client, Kind::Dreq), 1);
}

pub(crate) fn the_races_hold_under_many_threads(via: Via) {
    let scene = Scene::new(via);
    thread::scope(|scope| {
        for _ in 0..8 {
            // The two ends that a thread gets need not be of one connection.
            scope.spawn(|| {
                for round in 0..50 {
                    let connecting = scene.client.connect(scene.address, &offer());
                    let accepting = scene.request().accept(&grant());
                    let ours = finish(connecting).unwrap();
                    if round % 2 == 0 {
                        assert_disconnected(ours.disconnect());
                    }
                    race(&[ours, finish(accepting).unwrap()], 3);
                }
            });
        }
    });
    for endpoint in [&scene.client, &scene.server] {
        let counters = endpoint.counters();
        assert!(
            counters[Counter::Tx(Kind::Dreq)] - counters[Counter::Retry(Kind::Dreq)] <= 400,
            "{counters:?}"
        );
        assert_eq!(
            counters[Counter::EstablishedActive] + counters[Counter::EstablishedPassive],
            400
        );
    }
}

pub(crate) fn a_reject_brings_its_data_and_no_listener_is_told_apart(via: Via) {
    let scene = Scene::new(via);
    let mut connecting = scene.client.connect(scene.address, &offer());
    scene.request().reject(&RejectParams::new().pdata(b"full")).unwrap();
    let error = connecting.wait_timeout(PATIENCE).unwrap().unwrap_err();
    let Error::Ended(rejected) = &error else { panic!("{error}") };
    assert_eq!(
        (rejected.outcome, &rejected.pdata.unwrap().data()[..4]),
        (Outcome::Rejected, &b"full"[..])
    );
    assert_eq!(scene.client.get_pdata(connecting.cid().unwrap()).unwrap(), rejected.pdata);
    assert_eq!(io::Error::from(error).kind(), ErrorKind::ConnectionRefused);
    assert!(matches!(connecting.wait(), Err(Error::Call(_))), "a wait completes once");

    let connecting = scene.client.connect(scene.address, &offer());
    scene.request().reject(&RejectParams::new().reason(RejectReason::UNSUPPORTED)).unwrap();
    assert_eq!(ending(connecting).outcome, Outcome::Refused(RejectReason::UNSUPPORTED));

    drop(scene.listener);
    let refused = ending(scene.client.connect(scene.address, &offer()));
    assert_eq!(refused.outcome, NO_LISTENER);
    let words = refused.to_string();
    assert!(
        ["127.0.0.2:", &scene.address.to_string(), "8 (invalid service ID)"]
            .iter()
            .all(|part| words.contains(part)),
        "{words}"
    );
}

pub(crate) fn a_rejected_reply_is_not_the_peers_refusal(via: Via) {
    let scene = Scene::new(via);
    for explicitly in [true, false] {
        let connecting = scene.client.start_connect(scene.address, &offer());
        let accepting = scene.request().accept(&grant());
        let reply = finish(connecting).unwrap();
        if explicitly {
            reply.reject(&RejectParams::new()).unwrap()
        } else {
            drop(reply)
        }
        let outcome = ending(accepting).outcome;
        assert_eq!(
            (outcome, outcome.dat_event()),
            (Outcome::Refused(RejectReason::CONSUMER), 0x4003)
        );
    }
    scene.connect();
}

pub(crate) fn a_dropped_request_or_listener_rejects_with_empty_data(via: Via) {
    let scene = Scene::new(via);
    let taken = scene.client.connect(scene.address, &offer());
    drop(scene.request());
    let untaken = scene.client.connect(scene.address, &offer());
    eventually("the second request", || (received(&scene.server, Kind::Req) == 2).then_some(()));
    let waiting = scene.listener.request();
    drop(scene.listener);
    assert!(matches!(finish(waiting), Err(Error::Closed)));
    for rejected in [taken, untaken].map(ending) {
        assert!(
            rejected.outcome == Outcome::Rejected
                && rejected.pdata.unwrap().data().iter().all(|&byte| byte == 0)
        );
    }
}

pub(crate) fn a_dropped_connection_disconnects_and_nobody_has_to_wait(via: Via) {
    let scene = Scene::new(via);
    let [ours, _unwatched] = scene.connect();
    assert_disconnected(ours.disconnect());
    assert_eq!(scene.client.counters()[Counter::Timeout(Kind::Dreq)], 0);

    let [ours, theirs] = scene.connect();
    let own_wait = ours.disconnected();
    drop(ours);
    [own_wait, theirs.disconnected()].into_iter().for_each(assert_disconnected);
}

pub(crate) fn listening_changes_no_address_and_a_second_listen_harms_nothing(via: Via) {
    let scene = Scene::new(via);
    let again = scene.server.listen(scene.address).unwrap_err();
    assert_eq!(io::Error::from(again).kind(), ErrorKind::AddrInUse);
    let foreign = scene.server.listen("203.0.113.9:1".parse().unwrap()).unwrap_err();
    assert_eq!(io::Error::from(foreign).kind(), ErrorKind::AddrNotAvailable);
    scene.connect();

    let wildcard = scene.client.listen("0.0.0.0:0".parse().unwrap()).unwrap();
    let connecting =
        scene.server.connect(SocketAddr::new(CLIENT, wildcard.local_addr().port()), &offer());
    let accepting = finish(wildcard.request()).unwrap().accept(&grant());
    assert_ne!(finish(connecting).unwrap().local_addr(), scene.address);
    assert_eq!(finish(accepting).unwrap().local_addr().ip(), CLIENT);
}

pub(crate) fn our_own_deadline_is_told_apart_and_withdraws_the_request(via: Via) {
    let scene = Scene::new(via);
    // On a busy machine the deadline can pass, and the request vanish, before it is taken.
    let (connecting, request) = eventually("a request", || {
        let connecting =
            scene.client.connect(scene.address, &offer().timeout(Duration::from_millis(300)));
        Some((connecting, scene.listener.request().wait_timeout(Duration::from_secs(1))?.unwrap()))
    });
    let error = finish(connecting).unwrap_err();
    assert_eq!(
        (error.outcome(), io::Error::from(error).kind()),
        (Some(Outcome::TimedOut), ErrorKind::TimedOut)
    );
    assert!(matches!(ending(request.accept(&grant())).outcome, Outcome::Refused(_)));
}

pub(crate) fn a_cancelled_or_dropped_wait_leaves_nothing_behind(via: Via) {
    let mut config = Config::default();
    (config.max_connections, config.max_timewait) = (4, 0);
    let scene = Scene::on(via.providers(), &config);
    let mut listening = scene.listener.request();
    let canceller = listening.canceller();
    let blocked = thread::spawn(|| listening.wait());
    canceller.cancel();
    assert!(matches!(blocked.join().unwrap(), Err(Error::Cancelled)));

    // Far more than there is room for, were any of them left.
    for round in 0..40 {
        let mut connecting = scene.client.start_connect(scene.address, &offer());
        let (cid, request) = (connecting.cid().unwrap(), scene.request());
        if round % 2 == 0 {
            connecting.canceller().cancel();
            assert!(matches!(connecting.wait_timeout(PATIENCE), Some(Err(Error::Cancelled))));
        } else {
            drop(connecting);
        }
        assert!(scene.client.get_pdata(cid).is_err());
        assert!(matches!(ending(request.accept(&grant())).outcome, Outcome::Refused(_)));
    }
}

pub(crate) fn an_event_loop_is_woken_through_the_notifier(via: Via) {
    let (scene, notifier) = (Scene::new(via), Notifier::new().unwrap());
    let readable = |time: Duration| {
        poll(&mut [PollFd::new(&notifier.as_fd(), PollFlags::IN)], Some(&time.try_into().unwrap()))
            .unwrap()
            == 1
    };
    let mut listening = scene.listener.request();
    let other = Notifier::new().unwrap();
    assert!(
        [&notifier, &other, &notifier].iter().all(|notifier| listening.check(notifier).is_none())
    );
    assert!(!readable(Duration::ZERO), "a waker that is replaced must not be woken");

    let _connecting = scene.client.connect(scene.address, &offer());
    assert!(readable(PATIENCE));
    notifier.clear();
    assert!(!readable(Duration::ZERO) && listening.check(&notifier).unwrap().is_ok());
}

pub(crate) fn shutdown_ends_everything_in_order(via: Via) {
    let scene = Scene::new(via);
    let [ours, theirs] = scene.connect();
    let connecting = scene.client.connect(scene.address, &offer());
    let (request, listening) = (scene.request(), scene.listener.request());

    finish(scene.server.shutdown(PATIENCE)).unwrap();
    [ours.disconnected(), theirs.disconnected()].into_iter().for_each(assert_disconnected);
    assert_eq!(
        [ending(connecting).outcome, ending(request.accept(&grant())).outcome],
        [Outcome::Rejected, Outcome::Cancelled]
    );
    assert!(matches!(
        (finish(listening), scene.server.listen(scene.address)),
        (Err(Error::Closed), Err(Error::Closed))
    ));
}

pub(crate) fn a_look_up_is_answered_or_refused(via: Via) {
    let (scene, [asking, serving]) = (Scene::new(via), [fresh_qpn(), fresh_qpn()]);
    let listener = scene.server.listen_for_lookups((SERVER, 0).into()).unwrap();
    let resolve = || {
        scene.client.resolve(listener.local_addr(), &ResolveParams::new().pdata(b"who").qpn(asking))
    };

    let (resolving, lookup) = (resolve(), finish(listener.lookup()).unwrap());
    assert_eq!((&lookup.pdata().data()[..3], lookup.peer_addr().ip()), (&b"who"[..], CLIENT));
    assert_eq!(lookup.peer().map(|peer| peer.qpn), (via == Via::Socket).then_some(asking));
    lookup.answer(&AnswerParams::resolved(serving).pdata(b"me")).unwrap();
    let peer = finish(resolving).unwrap();
    assert_eq!(
        (peer.qpn, peer.path.remote_gid().ip(), &peer.pdata.data()[..2]),
        (serving, SERVER, &b"me"[..])
    );
    assert_eq!(peer.qkey.get(), if via == Via::Udp { 0x0123_4567 } else { 0x7865_4321 });

    let resolving = resolve();
    drop(finish(listener.lookup()));
    assert_eq!(ending(resolving).outcome, Outcome::Unresolved(SidrStatus::REJECTED));
    let resolving = resolve();
    let at_qp_0 =
        finish(listener.lookup()).unwrap().answer(&AnswerParams::resolved(Qpn::default()));
    assert!(matches!(at_qp_0, Err(Error::Call(CallError::Invalid(_)))));
    assert_eq!(ending(resolving).outcome, Outcome::Unresolved(SidrStatus::REJECTED));
    let unserved = ending(scene.client.resolve(scene.address, &ResolveParams::new()));
    assert_eq!(unserved.outcome, Outcome::Unresolved(SidrStatus::UNSUPPORTED_SERVICE));
}

pub(crate) fn data_that_is_too_long_is_refused_with_the_limit(via: Via) {
    let scene = Scene::new(via);
    let error = finish(scene.client.connect(scene.address, &offer().pdata(&[0; 69]))).unwrap_err();
    assert!(
        error.to_string().ends_with(if via == Via::Udp {
            "the limit is 56"
        } else {
            "the limit is 68"
        }),
        "{error}"
    );
    assert_eq!(sent(&scene.client, Kind::Req), 0);
}

pub(crate) fn tokio_tasks_connect_and_their_futures_can_be_dropped(via: Via) {
    let scenario = async {
        let [server, client] = via
            .providers()
            .map(|provider| Endpoint::on_tokio(provider, Config::default()).unwrap());
        let listener = server.listen((SERVER, 0).into()).unwrap();
        let mut tasks = tokio::task::JoinSet::new();
        for _ in 0..200 {
            let connecting = client.connect(listener.local_addr(), &offer());
            tasks.spawn(async move { connecting.await?.disconnect().await });
        }
        while tasks.len() < 400 {
            // Each timeout drops a future that was polled, and no request may be lost with it.
            if let Ok(request) = tokio::time::timeout(Duration::ZERO, listener.request()).await {
                tasks.spawn(async move { request?.accept(&grant()).await?.disconnected().await });
            }
        }
        assert!(
            tasks
                .join_all()
                .await
                .into_iter()
                .all(|outcome| outcome.unwrap() == Outcome::Disconnected)
        );
        let unanswered =
            client.connect(listener.local_addr(), &offer().timeout(Duration::from_millis(20)));
        assert_eq!(unanswered.await.unwrap_err().outcome(), Some(Outcome::TimedOut));
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, scenario).await }).unwrap();
}

pub(crate) fn a_runtime_that_stops_tells_its_waiters(via: Via) {
    let (runtime, [provider, _]) = (tokio::runtime::Runtime::new().unwrap(), via.providers());
    let endpoint =
        runtime.block_on(async { Endpoint::on_tokio(provider, Config::default()) }).unwrap();
    let listener = endpoint.listen((SERVER, 0).into()).unwrap();
    drop(runtime);
    assert!(finish(listener.request()).unwrap_err().to_string().contains("keep its runtime alive"));
}
