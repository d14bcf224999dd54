//! The lesser methods of the handles.

use std::time::Duration;

use rdma_cep::mad::{Kind, SidrStatus};
use rdma_cep::*;

use crate::scene::*;

pub(crate) fn a_reply_is_rejected_with_the_data_given(via: Via) {
    let scene = Scene::new(via);
    let connecting = scene.client.start_connect(scene.address, &offer());
    let accepting = scene.request().accept(&grant());
    let reply = finish(connecting).unwrap();
    assert!(reply.reject(&RejectParams::new().pdata(&[1; 300])).is_err());
    reply.reject(&RejectParams::new().pdata(b"no")).unwrap();
    let pdata = ending(accepting).pdata.is_some_and(|it| it.data().starts_with(b"no"));
    assert_eq!(pdata, via == Via::Udp, "the socket CM's reject of a reply carries none");
}

pub(crate) fn received_gives_the_mad_where_there_is_one(via: Via) {
    let scene = Scene::new(via);
    let [ours, _theirs] = scene.connect();
    let cid = ours.cid();
    let kind = scene.client.received(cid, Kind::Rep).unwrap().map(|mad| mad.kind());
    assert_eq!(kind, (via == Via::Udp).then_some(Kind::Rep));
    drop(ours);
    // Its slot is taken again, by a connection that the old cid must not reach.
    let _others = [scene.connect(), scene.connect()];
    assert!(scene.client.received(cid, Kind::Rep).is_err());
    assert!(
        scene.client.unreachable(cid).is_err() && scene.client.notify_established(cid).is_err()
    );
}

pub(crate) fn the_first_data_packet_establishes_without_an_rtu(via: Via) {
    let scene = Scene::new(via);
    let connecting = scene.client.start_connect(scene.address, &offer());
    let accepting = scene.request().accept(&grant());
    scene.server.notify_established(accepting.cid().unwrap()).unwrap();
    // TCP loses no RTU, so there the call only leaves the wait to it.
    let reply = finish(connecting).unwrap();
    let _kept = if via == Via::Socket { Ok(reply.confirm().unwrap()) } else { Err(reply) };
    finish(accepting).unwrap();
    assert_eq!(scene.server.counters()[Counter::Rx(Kind::Rtu)], u64::from(via == Via::Socket));
}

pub(crate) fn a_look_up_ends_at_our_own_deadline(via: Via) {
    let scene = Scene::new(via);
    let silent = scene.server.listen_for_lookups((SERVER, 0).into()).unwrap();
    // The worker falls asleep with no timer, so the call has to wake it.
    std::thread::sleep(Duration::from_millis(100));
    let params = ResolveParams::new().timeout(Duration::from_millis(20));
    let ended = ending(scene.client.resolve(silent.local_addr(), &params));
    assert!(ended.to_string().ends_with(&Outcome::TimedOut.to_string()), "{ended}");
}

pub(crate) fn a_refused_look_up_says_who_refused(via: Via) {
    let scene = Scene::new(via);
    let listener = scene.server.listen_for_lookups((SERVER, 0).into()).unwrap();
    let address = listener.local_addr();
    let status = |wait| match ending(wait).outcome {
        Outcome::Unresolved(status) => status,
        other => panic!("{other:?}"),
    };
    let resolving = scene.client.resolve(address, &ResolveParams::new());
    let refusal = AnswerParams::unresolved(SidrStatus::REJECTED);
    finish(listener.lookup()).unwrap().answer(&refusal).unwrap();
    assert_eq!(status(resolving), SidrStatus::REJECTED);
    drop(listener);
    let resolving = scene.client.resolve(address, &ResolveParams::new());
    assert_eq!(status(resolving), SidrStatus::UNSUPPORTED_SERVICE);
}

pub(crate) fn a_panic_that_takes_the_runtime_with_it_still_tells_the_peers(via: Via) {
    let [server, client] = via.providers();
    let listener = Endpoint::open(server).unwrap().listen((SERVER, 0).into()).unwrap();
    let runtime = runtime();
    let client = runtime.block_on(async { Endpoint::on_tokio(client, Config::default()) }).unwrap();
    let [_ours, theirs] = runtime.block_on(async {
        let connecting = client.connect(listener.local_addr(), &offer());
        let accepting = listener.request().await.unwrap().accept(&grant());
        [connecting.await.unwrap(), accepting.await.unwrap()]
    });
    let panicking = std::thread::spawn(move || runtime.block_on(async { panic!("on purpose") }));
    panicking.join().unwrap_err();
    assert_eq!(finish(theirs.disconnected()).unwrap(), Outcome::Disconnected);
}

pub(crate) fn a_dropped_wait_leaves_no_waker_behind(via: Via) {
    let scene = Scene::new(via);
    assert!(watch(scene.listener.request()).releases_its_waker());
}

pub(crate) fn a_shutdown_cancels_the_requests_that_it_finds(via: Via) {
    let scene = Scene::new(via);
    let connecting = scene.client.start_connect(scene.address, &offer());
    let _request = scene.request();
    finish(scene.client.shutdown(PATIENCE)).unwrap();
    assert_eq!(ending(connecting).outcome, Outcome::Cancelled);
}
