//! Each wait here is asleep before its cause, so a lost wake-up fails its test.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};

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

#[derive(Default)]
struct Count(AtomicUsize);

impl Wake for Count {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

/// A wait for a request that is polled once, and adds to `count` when it is woken.
fn asleep(scene: &Scene, count: &Arc<Count>) -> Wait<Request> {
    let (mut wait, waker) = (scene.listener.request(), Waker::from(Arc::clone(count)));
    assert!(Pin::new(&mut wait).poll(&mut Context::from_waker(&waker)).is_pending());
    wait
}

pub(crate) fn a_request_wakes_one_of_many_waiters(via: Via) {
    let mut wakes_each = (0..20).map(|_| {
        let (scene, count) = (Scene::new(via), Arc::<Count>::default());
        let _idle: Vec<_> = (0..100).map(|_| asleep(&scene, &count)).collect();
        let _connecting = scene.client.connect(scene.address, &offer());
        let wakes = || count.0.load(Ordering::SeqCst);
        let start = std::time::Instant::now();
        while wakes() == 0 {
            assert!(start.elapsed() < PATIENCE, "nobody was woken");
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let _taken = scene.request();
        wakes()
    });
    // On a slow machine a request can wait so long that it is offered to all.
    assert!(wakes_each.any(|wakes| wakes == 1));
}

pub(crate) fn a_request_reaches_a_live_waiter_though_others_are_never_polled_again(via: Via) {
    let (scene, count) = (Scene::new(via), Arc::default());
    let _older = asleep(&scene, &count);
    let live = watch(scene.listener.request());
    let _newer = asleep(&scene, &count);
    let _connecting = scene.client.connect(scene.address, &offer());
    live.finish().unwrap();
}
