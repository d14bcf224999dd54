//! The endpoint's locks and wake-ups, under many schedules of its threads, by shuttle.
//!
//! The real handles, state and worker run over an in-memory transport. Nothing is lost there and no
//! timer ever wakes a thread, so a lost wake-up or an unsent message shows as a deadlock.

use std::boxed::Box;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::time::Duration;
use std::vec::Vec;

use rdma_mad::{Datagram, Kind, Route};
use shuttle::sync::{Condvar, Mutex};
use shuttle::thread;
use umad_io::{Deliver, Transport};

use super::backend::mad::MadBackend;
use super::core::Core;
use super::opening::Endpoint;
use super::ownership::KeepOpen;
use super::worker::{Next, Worker};
use crate::driver::engine::Engine;
use crate::{
    AcceptParams, Config, ConnectParams, Connection, Counter, Error, Listener, Outcome, QpStage,
    Qpn,
};

const SCHEDULES: usize = 300;

/// A flag that a thread can sleep on.
#[derive(Default)]
struct Signal(Mutex<bool>, Condvar);

impl Signal {
    fn raise(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    fn wait_and_lower(&self) {
        *self.1.wait_while(self.0.lock().unwrap(), |raised| !*raised).unwrap() = false;
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.raise();
    }
}

#[derive(Default)]
struct Port {
    inbox: Mutex<VecDeque<Datagram>>,
    /// What the port's worker sleeps on.
    signal: Arc<Signal>,
    /// A send holds this, so whoever else does stalls the transport.
    gate: Mutex<()>,
    is_broken: AtomicBool,
    is_bound: AtomicBool,
}

struct InMemory {
    ip: IpAddr,
    own: Arc<Port>,
    peer: Arc<Port>,
    unused: File,
}

impl Drop for InMemory {
    fn drop(&mut self) {
        self.own.is_bound.store(false, SeqCst);
    }
}

impl AsFd for InMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.unused.as_fd()
    }
}

impl Transport for InMemory {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        drop(self.own.gate.lock());
        if self.own.is_broken.load(SeqCst) {
            return Err(io::ErrorKind::NetworkDown.into());
        }
        self.peer.inbox.lock().unwrap().extend(batch);
        self.peer.signal.raise();
        Ok(())
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        let Some(datagram) = self.own.inbox.lock().unwrap().pop_front() else { return Ok(0) };
        deliver(&Route::ip(self.ip, datagram.route().local_gid.ip()), datagram.mad());
        Ok(1)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        Ok(Route::ip(self.ip, peer))
    }

    fn local_ip(&self) -> IpAddr {
        self.ip
    }
}

struct Scene {
    client: Endpoint,
    server: Endpoint,
    listener: Listener,
    /// The client's and the server's.
    ports: [Arc<Port>; 2],
}

fn open(host: u8, own: &Arc<Port>, peer: &Arc<Port>) -> Endpoint {
    own.is_bound.store(true, SeqCst);
    let unused = File::open("/dev/null").unwrap();
    let mut transport =
        InMemory { ip: [192, 0, 2, host].into(), own: own.clone(), peer: peer.clone(), unused };
    let backend = Box::new(MadBackend::new(
        Engine::for_transport(&mut transport, Config::default()).unwrap(),
    ));
    let core = Core::new(backend, Some(Box::new(transport)), Waker::from(own.signal.clone()));
    let (mut worker, signal) = (Worker::new(core.clone()), own.signal.clone());
    thread::spawn(move || {
        loop {
            match worker.turn() {
                Next::Stop => return,
                Next::Again => {}
                Next::SleepUntil(Some(due)) if due <= std::time::Instant::now() => {}
                Next::SleepUntil(_) => signal.wait_and_lower(),
            }
        }
    });
    Endpoint(Arc::new(KeepOpen { core, thread: None }))
}

fn offer(qpn: u32) -> ConnectParams<'static> {
    ConnectParams::new(Qpn::masked(qpn))
}

impl Scene {
    fn address(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    fn connect(&self, qpn: u32) -> [Connection; 2] {
        let connecting = self.client.connect(self.address(), &offer(qpn));
        let accepting =
            self.listener.request().wait().unwrap().accept(&AcceptParams::new(Qpn::masked(qpn)));
        [connecting, accepting].map(|wait| wait.wait().unwrap())
    }
}

/// Runs `scenario` under each of many seeded schedules.
fn in_any_order(scenario: fn(&Scene)) {
    let run = move || {
        let ports = [(); 2].map(|()| Arc::new(Port::default()));
        let (client, server) = (open(1, &ports[0], &ports[1]), open(2, &ports[1], &ports[0]));
        let listener = server.listen("192.0.2.2:1".parse().unwrap()).unwrap();
        let scene = Scene { client, server, listener, ports };
        scenario(&scene);
        // With no time to wait for a peer, the workers need no timer to end.
        for endpoint in [&scene.client, &scene.server] {
            let _ = endpoint.shutdown(Duration::ZERO).wait();
        }
    };
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    shuttle::Runner::new(
        shuttle::scheduler::RandomScheduler::new_from_seed(1, SCHEDULES),
        config.clone(),
    )
    .run(run);
    shuttle::Runner::new(shuttle::scheduler::PctScheduler::new_from_seed(1, 3, SCHEDULES), config)
        .run(run);
}

#[test]
fn two_threads_on_each_side_connect_and_disconnect() {
    in_any_order(|scene| {
        thread::scope(|scope| {
            for qpn in [2, 3] {
                scope.spawn(move || {
                    let ours = scene.client.connect(scene.address(), &offer(qpn)).wait().unwrap();
                    assert_eq!(ours.disconnect().wait().unwrap(), Outcome::Disconnected);
                });
                scope.spawn(move || {
                    let request = scene.listener.request().wait().unwrap();
                    let theirs =
                        request.accept(&AcceptParams::new(Qpn::masked(qpn))).wait().unwrap();
                    assert_eq!(theirs.disconnected().wait().unwrap(), Outcome::Disconnected);
                });
            }
        });
    });
}

#[test]
fn a_cancel_that_races_the_reply_wins_wholly_or_not_at_all() {
    in_any_order(|scene| {
        let mut connecting = scene.client.connect(scene.address(), &offer(2));
        let (canceller, cid) = (connecting.canceller(), connecting.cid().unwrap());
        let accepting =
            scene.listener.request().wait().unwrap().accept(&AcceptParams::new(Qpn::MAX));
        let cancelling = thread::spawn(move || canceller.cancel());
        let result = connecting.wait();
        cancelling.join().unwrap();
        assert_eq!(scene.client.get_pdata(cid).is_ok(), result.is_ok());
        assert!(matches!(result, Ok(_) | Err(Error::Cancelled)));
        drop(result);
        // The peer is told in either case.
        let _ = accepting.wait().map(|theirs| theirs.disconnected().wait());
    });
}

#[test]
fn a_shutdown_that_races_calls_wakes_every_waiter_and_frees_the_port_first() {
    in_any_order(|scene| {
        let [ours, theirs] = scene.connect(2);
        thread::scope(|scope| {
            scope.spawn(|| while scene.listener.request().wait().is_ok() {});
            scope.spawn(|| {
                assert!(
                    scene
                        .client
                        .connect(scene.address(), &offer(3))
                        .wait_timeout(Duration::ZERO)
                        .is_none_or(|result| result.is_err())
                )
            });
            scope.spawn(|| theirs.disconnected().wait().unwrap());
            scene.server.shutdown(Duration::MAX).wait().unwrap();
            assert!(!scene.ports[1].is_bound.load(SeqCst));
        });
        assert_eq!(ours.disconnected().wait().unwrap(), Outcome::Disconnected);
    });
}

#[test]
fn a_send_that_fails_on_any_thread_wakes_every_waiter() {
    in_any_order(|scene| {
        let [ours, _theirs] = scene.connect(2);
        scene.ports[0].is_broken.store(true, SeqCst);
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(ours.disconnected().wait().unwrap(), Outcome::Broken));
            assert!(scene.client.connect(scene.address(), &offer(3)).wait().is_err());
        });
    });
}

#[test]
fn a_stalled_transport_stops_no_other_thread_and_loses_no_message() {
    in_any_order(|scene| {
        let [ours, theirs] = scene.connect(2);
        let stall = scene.ports[0].gate.lock().unwrap();
        thread::scope(|scope| {
            let stalled = scope.spawn(|| ours.disconnect().wait().unwrap());
            scene.client.counters();
            ours.qp_attrs(QpStage::ReadyToSend).unwrap();
            ours.pdata();
            drop(stall);
            stalled.join().unwrap();
        });
        theirs.disconnected().wait().unwrap();
    });
}

#[test]
fn an_end_action_runs_once_and_before_the_peer_is_told_whoever_ends_the_connection() {
    in_any_order(|scene| {
        let [ours, theirs] = scene.connect(2);
        let (has_run, client) = (Arc::new(AtomicBool::new(false)), scene.client.clone());
        ours.on_end(|| unreachable!("it was replaced"));
        ours.on_end({
            let has_run = has_run.clone();
            move || {
                // This takes the endpoint's lock, so it also shows that nobody holds that.
                let sent =
                    [Kind::Dreq, Kind::Drep].map(|kind| client.counters()[Counter::Tx(kind)]);
                assert_eq!((sent, has_run.swap(true, SeqCst)), ([0; 2], false));
            }
        });
        thread::scope(|scope| {
            scope.spawn(|| theirs.disconnect().wait().unwrap());
            scope.spawn(|| drop(scene.client.shutdown(Duration::MAX)));
            let ended = ours.disconnected();
            drop(ours);
            assert!(has_run.load(SeqCst), "the QP may be destroyed once its connection is dropped");
            ended.wait().unwrap();
        });
    });
}

#[test]
fn an_end_action_that_stalls_holds_up_only_its_own_connection() {
    in_any_order(|scene| {
        let [ours, theirs] = scene.connect(2);
        let [began, may_finish] = [(); 2].map(|()| Arc::new(Signal::default()));
        ours.on_end({
            let (began, may_finish) = (began.clone(), may_finish.clone());
            move || {
                began.raise();
                may_finish.wait_and_lower();
            }
        });
        let disconnecting = theirs.disconnect();
        began.wait_and_lower();
        let _others: Vec<_> = [3, 4].map(|qpn| scene.connect(qpn)).into();
        assert!(ours.disconnected().wait_timeout(Duration::ZERO).is_none());
        may_finish.raise();
        assert_eq!(
            [disconnecting, ours.disconnected()].map(|wait| wait.wait().unwrap()),
            [Outcome::Disconnected; 2]
        );

        let has_run = Arc::new(Signal::default());
        ours.on_end({
            let has_run = has_run.clone();
            move || has_run.raise()
        });
        has_run.wait_and_lower();
    });
}
