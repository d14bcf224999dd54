//! Where listens and connects begin.

use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{format, io};

use rdma_mad::{Kind, Mad, ServiceId, Unreachable};

use super::backend::{self, Backend, DatagramPeer, Destination};
use super::connection::{Connection, Reply};
use super::core::Core;
use super::error::Error;
use super::listener::{Listener, LookupListener};
use super::notifier::Notifier;
use super::ownership::{KeepOpen, OwnedCid};
use super::provider::{Provider, Started};
use super::state::Life;
use super::wait::{Probe, Wait};
use super::worker::{self, Worker};
use crate::{
    Cid, Config, ConnectParams, Counters, Outcome, PrivateData, ResolveParams, Target, driver,
};

/// A connection manager on one provider, which runs in the background.
///
/// Clones, and every handle made from it, share it. When the last of them is dropped it closes as
/// [`shutdown`](Self::shutdown) does, with a limit of a quarter of a second.
///
/// It does not survive a `fork`. In the child its calls fail with [`Error::Forked`], and dropping
/// its handles does nothing, so the parent's connections are safe.
#[derive(Debug, Clone)]
pub struct Endpoint(pub(super) Arc<KeepOpen>);

impl Endpoint {
    /// Opens an endpoint with the default [`Config`], on a thread of its own.
    pub fn open(provider: impl Into<Provider>) -> io::Result<Self> {
        Self::with_config(provider, Config::default())
    }

    /// Opens an endpoint on a thread of its own.
    pub fn with_config(provider: impl Into<Provider>, config: Config) -> io::Result<Self> {
        Self::start(provider.into(), config, |worker, input, woken| {
            worker::on_thread(worker, input, woken).map(Some)
        })
    }

    /// Opens an endpoint that runs as a task of the current tokio runtime. It receives, repeats and,
    /// while it is busy, sends only as long as that runtime runs.
    ///
    /// # Panics
    ///
    /// As tokio's own sockets do, if the runtime was built without I/O or without time.
    #[cfg(feature = "tokio")]
    pub fn on_tokio(provider: impl Into<Provider>, config: Config) -> io::Result<Self> {
        Self::start(provider.into(), config, |worker, input, woken| {
            worker::on_tokio(worker, input, woken).map(|()| None)
        })
    }

    fn start(
        provider: Provider,
        config: Config,
        run: impl FnOnce(Worker, OwnedFd, Notifier) -> io::Result<Option<JoinHandle<()>>>,
    ) -> io::Result<Self> {
        let (Started { backend, transport, input }, woken) =
            (provider.start(config)?, Notifier::new()?);
        let core = Core::new(backend, transport, woken.waker());
        let thread = run(Worker::new(Arc::clone(&core)), input, woken)?;
        Ok(Self(Arc::new(KeepOpen { core, thread })))
    }

    /// Listens for connections. The address may be a wildcard, and port 0 takes a free port.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener, Error> {
        self.open_listener(address, false).map(|owned| Listener { owned })
    }

    /// Listens for connections to a bare service ID, on every address. Where a request tells no
    /// port, its addresses have port 0.
    pub fn listen_on(&self, service: ServiceId) -> Result<Listener, Error> {
        self.0.core.own()?.command(|state| {
            state.check_open()?;
            let cid = state.backend.listen_on(service)?;
            state.add_listener(cid);
            let address = (Ipv6Addr::UNSPECIFIED, service.port().unwrap_or(0)).into();
            Ok(Listener { owned: OwnedCid::new(&self.0, cid, [address; 2]) })
        })
    }

    /// Listens for look-ups of a datagram service.
    pub fn listen_for_lookups(&self, address: SocketAddr) -> Result<LookupListener, Error> {
        self.open_listener(address, true).map(|owned| LookupListener { owned })
    }

    fn open_listener(&self, address: SocketAddr, lookups: bool) -> Result<OwnedCid, Error> {
        let is_local = self.0.core.own()?.transport.check_local(address.ip());
        self.0.core.command(|state| {
            state.check_open()?;
            is_local?;
            let (cid, address) = state.backend.listen(address, lookups)?;
            state.add_listener(cid);
            Ok(OwnedCid::new(&self.0, cid, [address; 2]))
        })
    }

    /// Connects, and confirms the peer's reply as soon as it comes. If a real QP has to be ready
    /// before the peer may send, use [`start_connect`](Self::start_connect).
    ///
    /// On InfiniBand the peer's address is its port's GID, as in `[fe80::b1]:7001`. See
    /// [`Target::gid`].
    pub fn connect(&self, peer: SocketAddr, params: &ConnectParams<'_>) -> Wait<Connection> {
        self.begin(self.to(peer), true, Connection::when_established, |backend, to| {
            backend.connect(to, params)
        })
    }

    /// Connects as far as the peer's reply, which the caller then confirms or rejects.
    pub fn start_connect(&self, peer: SocketAddr, params: &ConnectParams<'_>) -> Wait<Reply> {
        self.begin(self.to(peer), false, Reply::when_received, |backend, to| {
            backend.connect(to, params)
        })
    }

    /// As [`connect`](Self::connect), to any service ID, in any partition or by a path of your own.
    pub fn connect_to(&self, target: &Target, params: &ConnectParams<'_>) -> Wait<Connection> {
        self.begin(
            Ok(Destination::Target(target)),
            true,
            Connection::when_established,
            |backend, to| backend.connect(to, params),
        )
    }

    /// As [`start_connect`](Self::start_connect), to a [`Target`].
    pub fn start_connect_to(&self, target: &Target, params: &ConnectParams<'_>) -> Wait<Reply> {
        self.begin(Ok(Destination::Target(target)), false, Reply::when_received, |backend, to| {
            backend.connect(to, params)
        })
    }

    /// Looks up the QP behind a datagram service.
    pub fn resolve(&self, peer: SocketAddr, params: &ResolveParams<'_>) -> Wait<DatagramPeer> {
        let probe: Probe<_> = |state, subject| {
            let owned = subject.owned.as_ref().ok_or(Error::Closed)?;
            match state.progress(owned.cid).and_then(|progress| progress.outcome) {
                Some(Outcome::Resolved) => Ok(state.backend.datagram_peer(owned.cid)),
                _ => owned.check_alive(state).map(|_| None),
            }
        };
        self.begin(self.to(peer), false, probe, |backend, to| backend.resolve(to, params))
    }

    fn to(&self, peer: SocketAddr) -> Result<Destination<'static>, Error> {
        Ok(Destination::Address(peer, self.0.core.own()?.transport.route(peer.ip())?))
    }

    fn begin<T>(
        &self,
        to: Result<Destination<'_>, Error>,
        confirms_by_itself: bool,
        probe: Probe<T>,
        start: impl FnOnce(&mut dyn Backend, Destination<'_>) -> Result<backend::Started, Error>,
    ) -> Wait<T> {
        let started = self.0.core.own().and_then(|core| {
            core.command(|state| {
                state.check_open()?;
                state.note_exact_time();
                let (cid, addresses) = start(&mut *state.backend, to?)?;
                state.add_connection(cid, confirms_by_itself);
                Ok(OwnedCid::new(&self.0, cid, addresses))
            })
        });
        match started {
            Ok(owned) => Wait::owning(owned, probe),
            Err(error) => Wait::on(&self.0, None, probe).unless(Some(error)),
        }
    }

    /// The private data of the peer's newest message on `cid`, as
    /// [`Manager::get_pdata`](crate::Manager::get_pdata) gives it.
    pub fn get_pdata(&self, cid: Cid) -> Result<Option<PrivateData>, Error> {
        self.0.core.query(|backend| backend.pdata(cid, None))
    }

    /// The private data of the peer's last message of one kind.
    pub fn get_pdata_of(&self, cid: Cid, message: Kind) -> Result<Option<PrivateData>, Error> {
        self.0.core.query(|backend| backend.pdata(cid, Some(message)))
    }

    /// The whole of the peer's last message of one kind, for its ECE options or its ARI.
    /// The socket CM has no MADs, and gives `None`.
    pub fn received(&self, cid: Cid, message: Kind) -> Result<Option<Mad>, Error> {
        self.0.core.query(|backend| backend.received(cid, message))
    }

    /// What the network has said of packets to the peer of `cid`, while its retries go on.
    pub fn unreachable(&self, cid: Cid) -> Result<Option<Unreachable>, Error> {
        self.0.core.query(|backend| backend.unreachable(cid))
    }

    /// Completes an accept whose RTU is late, because data has arrived on its QP.
    pub fn notify_established(&self, cid: Cid) -> Result<(), Error> {
        Ok(self.0.core.own()?.command(|state| state.backend.notify_established(cid))?)
    }

    /// What has been sent, received and refused so far. In a forked child, all are 0.
    pub fn counters(&self) -> Counters {
        let Ok(core) = self.0.core.own() else { return Counters::default() };
        driver::with_drops(core.with(|state| state.backend.counters()), core.transport.stats())
    }

    /// Stops listening, rejects what is not yet connected, disconnects the rest and frees the port.
    ///
    /// It completes when each DREQ is answered or out of retries, or fails with `TimedOut` after
    /// `limit`. Either way every peer has been tried up to eight times, and the counter `timeout.dreq`
    /// has those that never answered. If the last handle is dropped meanwhile, only a quarter of a
    /// second is left.
    pub fn shutdown(&self, limit: Duration) -> Wait<()> {
        self.0.core.ending_command(None, |state| state.close(limit));
        Wait::on(&self.0, None, |state, _| match state.life {
            Life::Open | Life::Closing(_) | Life::Failing(_) => Ok(None),
            Life::Closed(0) => Ok(Some(())),
            Life::Closed(unanswered) => {
                let why = format!(
                    "{unanswered} of the disconnects were sent, but not acknowledged in time: \
                     their peers may be gone, or still hold the connections"
                );
                Err(io::Error::new(io::ErrorKind::TimedOut, why).into())
            }
            Life::Failed(_) => state.check_open().map(Some),
        })
    }
}
