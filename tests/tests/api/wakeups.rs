//! Each wait here is asleep before its cause, so a lost wake-up fails its test.

use rdma_cep::*;

use crate::scene::*;

pub(crate) fn each_step_of_a_connection_wakes_the_wait_for_it(via: Via) {
    let scene = Scene::new(via);
    let listening = watch(scene.listener.request());
    let connecting = watch(scene.client.start_connect(scene.address, &offer()));
    let accepting = watch(listening.finish().unwrap().accept(&grant()));
    let ours = connecting.finish().unwrap().confirm().unwrap();
    let theirs = accepting.finish().unwrap();

    let ended = [&ours, &ours, &theirs].map(|end| watch(end.disconnected()));
    drop(ours.disconnect());
    assert_eq!(ended.map(|end| end.finish().unwrap()), [Outcome::Disconnected; 3]);
}

pub(crate) fn a_drop_a_cancel_or_a_shutdown_wakes_the_waits_that_it_ends(via: Via) {
    let scene = Scene::new(via);
    let [ours, _theirs] = scene.connect();
    let ended = watch(ours.disconnected());
    drop(ours);
    assert_eq!(ended.finish().unwrap(), Outcome::Disconnected);

    let other = scene.server.listen((SERVER, 0).into()).unwrap();
    let listening = watch(other.request());
    drop(other);
    assert!(matches!(listening.finish(), Err(Error::Closed)));

    let mut listening = scene.listener.request();
    let (canceller, listening) = (listening.canceller(), watch(listening));
    canceller.cancel();
    assert!(matches!(listening.finish(), Err(Error::Cancelled)));

    let listening = watch(scene.listener.request());
    drop(scene.server.shutdown(PATIENCE));
    assert!(matches!(listening.finish(), Err(Error::Closed)));
}

pub(crate) fn a_cancel_withdraws_at_once_though_nobody_waits(via: Via) {
    let scene = Scene::new(via);
    let mut connecting = scene.client.start_connect(scene.address, &offer());
    let accepting = watch(scene.request().accept(&grant()));
    connecting.canceller().cancel();
    assert!(matches!(accepting.finish().unwrap_err().outcome(), Some(Outcome::Refused(_))));
    assert!(matches!(finish(connecting), Err(Error::Cancelled)));
}

pub(crate) fn a_cancel_that_comes_too_late_does_nothing(via: Via) {
    let scene = Scene::new(via);
    let mut connecting = scene.client.connect(scene.address, &offer());
    let early = connecting.canceller();
    let _accepting = scene.request().accept(&grant());
    let ours = connecting.wait_timeout(PATIENCE).unwrap().unwrap();
    early.cancel();
    assert!(scene.client.get_pdata(ours.cid()).is_ok());

    // A wait that failed still serves the peer's data.
    let mut connecting = scene.client.connect(scene.address, &offer());
    drop(scene.request());
    assert!(connecting.wait_timeout(PATIENCE).unwrap().is_err());
    connecting.canceller().cancel();
    assert!(scene.client.get_pdata(connecting.cid().unwrap()).is_ok());
}
