//! A client and a listening server on loopback.

use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use rdma_cep::transport::{Udp, UdpOptions};
use rdma_cep::*;

pub(crate) const SERVER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(127, 0, 0, 1));
pub(crate) const CLIENT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(127, 0, 0, 2));
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Via {
    Udp,
    Socket,
}

/// The server's and the client's, on one free port.
pub(crate) fn udp_pair() -> [Udp; 2] {
    let pair = || {
        let server = UdpOptions::new().port(0).bind(SERVER).ok()?;
        let client = UdpOptions::new().port(server.local_addr().port()).bind(CLIENT).ok()?;
        Some([server, client])
    };
    (0..10).find_map(|_| pair()).unwrap()
}

impl Via {
    /// The server's and the client's. This is the one line in which the providers differ.
    pub(crate) fn providers(self) -> [Provider; 2] {
        if self == Self::Udp {
            udp_pair().map(Provider::from)
        } else {
            [SERVER, CLIENT].map(|ip| SocketCm::new(ip).into())
        }
    }
}

pub(crate) fn fresh_qpn() -> Qpn {
    static NEXT: AtomicU32 = AtomicU32::new(2);
    Qpn::masked(NEXT.fetch_add(1, Ordering::Relaxed))
}

pub(crate) fn offer() -> ConnectParams<'static> {
    ConnectParams::new(fresh_qpn())
}

pub(crate) fn grant() -> AcceptParams<'static> {
    AcceptParams::new(fresh_qpn())
}

struct Wakes(Sender<()>);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// A wait that is looked at again only once it has been woken. Looking on a timeout, as
/// `wait_timeout` does, would hide a lost wake-up.
pub(crate) struct Watched<T> {
    wait: Wait<T>,
    waker: Waker,
    wakes: Receiver<()>,
}

impl<T> Watched<T> {
    fn new(wait: Wait<T>) -> Self {
        let (sender, wakes) = channel();
        Self { wait, waker: Arc::new(Wakes(sender)).into(), wakes }
    }

    fn look(&mut self) -> Poll<Result<T, Error>> {
        Pin::new(&mut self.wait).poll(&mut Context::from_waker(&self.waker))
    }

    /// Drops the wait, and says whether the endpoint let go of its waker.
    pub(crate) fn releases_its_waker(self) -> bool {
        drop((self.wait, self.waker));
        self.wakes.try_recv() == Err(std::sync::mpsc::TryRecvError::Disconnected)
    }

    #[track_caller]
    pub(crate) fn finish(mut self) -> Result<T, Error> {
        loop {
            self.wakes.recv_timeout(PATIENCE).expect("the wait was never woken");
            if let Poll::Ready(result) = self.look() {
                return result;
            }
        }
    }
}

/// Puts `wait` to sleep before its cause, so that only a wake-up can finish it.
#[track_caller]
pub(crate) fn watch<T>(wait: Wait<T>) -> Watched<T> {
    let mut watched = Watched::new(wait);
    assert!(watched.look().is_pending(), "the wait has completed already");
    watched
}

/// Fails where `wait` would hang.
#[track_caller]
pub(crate) fn finish<T>(wait: Wait<T>) -> Result<T, Error> {
    let mut watched = Watched::new(wait);
    match watched.look() {
        Poll::Ready(result) => result,
        Poll::Pending => watched.finish(),
    }
}

#[track_caller]
pub(crate) fn ending<T: std::fmt::Debug>(wait: Wait<T>) -> Ending {
    match finish(wait) {
        Err(Error::Ended(ending)) => *ending,
        other => panic!("it did not end: {other:?}"),
    }
}

pub(crate) struct Scene {
    pub(crate) server: Endpoint,
    pub(crate) client: Endpoint,
    pub(crate) listener: Listener,
    pub(crate) address: SocketAddr,
}

impl Scene {
    pub(crate) fn new(via: Via) -> Self {
        Self::on(via.providers(), &Config::default())
    }

    pub(crate) fn on(providers: [Provider; 2], config: &Config) -> Self {
        let [server, client] =
            providers.map(|provider| Endpoint::with_config(provider, config.clone()).unwrap());
        let listener = server.listen((SERVER, 0).into()).unwrap();
        Self { address: listener.local_addr(), server, client, listener }
    }

    pub(crate) fn request(&self) -> Request {
        finish(self.listener.request()).unwrap()
    }

    /// The client's end and the server's.
    pub(crate) fn connect(&self) -> [Connection; 2] {
        let connecting = self.client.connect(self.address, &offer());
        let accepting = self.request().accept(&grant());
        [connecting, accepting].map(|wait| finish(wait).unwrap())
    }
}

/// A runtime that runs only while a test blocks on it.
/// How many messages of `kind` were sent, leaving out repeats, which a busy machine can cause at any time.
pub(crate) fn sent(endpoint: &Endpoint, kind: mad::Kind) -> u64 {
    let counters = endpoint.counters();
    counters[Counter::Tx(kind)] - counters[Counter::Retry(kind)]
}

/// How many messages of `kind` were received, leaving out duplicates.
pub(crate) fn received(endpoint: &Endpoint, kind: mad::Kind) -> u64 {
    let counters = endpoint.counters();
    counters[Counter::Rx(kind)] - counters[Counter::Dup(kind)]
}

pub(crate) fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
