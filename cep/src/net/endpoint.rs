//! Where listens and connects begin.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rdma_mad::{Kind, Mad};

use super::hub::{Hub, Life};
use super::shared::{Lease, Owner, Shared};
use super::wait::Probe;
use super::{Connection, Listener, LookupListener, Reply, Wait, pump};
use crate::{
    Cid, Config, ConnectParams, Counters, DatagramPeer, Error, Outcome, PrivateData, Provider,
    ResolveParams,
};

/// A connection manager on one provider, which runs in the background.
///
/// Clones, and every handle made from it, share it. When the last of them is dropped it closes,
/// giving peers a quarter of a second to acknowledge; [`shutdown`](Self::shutdown) gives longer.
#[derive(Debug, Clone)]
pub struct Endpoint(Arc<Lease>);

impl Endpoint {
    /// Opens an endpoint with the default [`Config`], on a thread of its own.
    pub fn open(provider: impl Into<Provider>) -> io::Result<Self> {
        Self::with_config(provider, Config::default())
    }

    /// Opens an endpoint on a thread of its own.
    pub fn with_config(provider: impl Into<Provider>, config: Config) -> io::Result<Self> {
        let shared = Shared::new(provider.into().start(config)?)?;
        let thread = pump::on_thread(Arc::clone(&shared))?;
        Ok(Self(Lease::new(shared, Some(thread))))
    }

    /// Opens an endpoint that runs as a task of the current tokio runtime.
    ///
    /// # Panics
    ///
    /// As tokio's own sockets do, if the runtime was built without I/O or without time.
    #[cfg(feature = "tokio")]
    pub fn on_tokio(provider: impl Into<Provider>, config: Config) -> io::Result<Self> {
        let shared = Shared::new(provider.into().start(config)?)?;
        pump::on_tokio(Arc::clone(&shared))?;
        Ok(Self(Lease::new(shared, None)))
    }

    /// Listens for connections. The address may be a wildcard, and port 0 takes a free port.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener, Error> {
        self.open_listener(address, false).map(|(owner, address)| Listener { owner, address })
    }

    /// Listens for look-ups of a datagram service.
    pub fn listen_for_lookups(&self, address: SocketAddr) -> Result<LookupListener, Error> {
        self.open_listener(address, true).map(|(owner, address)| LookupListener { owner, address })
    }

    fn open_listener(
        &self,
        address: SocketAddr,
        lookups: bool,
    ) -> Result<(Owner, SocketAddr), Error> {
        let (cid, address) = self.0.shared().command(|hub| {
            hub.check_open()?;
            let (cid, address) = hub.engine.listen(address, lookups)?;
            hub.add(cid, [address; 2]);
            Ok::<_, Error>((cid, address))
        })?;
        Ok((Owner { lease: Arc::clone(&self.0), cid }, address))
    }

    /// Connects, and confirms the peer's reply as soon as it comes. If a real QP has to be ready
    /// before the peer may send, use [`start_connect`](Self::start_connect).
    pub fn connect(&self, peer: SocketAddr, params: &ConnectParams<'_>) -> Wait<Connection> {
        self.begin(peer, true, Connection::when_established, |hub| hub.engine.connect(peer, params))
    }

    /// Connects as far as the peer's reply, which the caller then confirms or rejects.
    pub fn start_connect(&self, peer: SocketAddr, params: &ConnectParams<'_>) -> Wait<Reply> {
        self.begin(peer, false, Reply::when_received, |hub| hub.engine.connect(peer, params))
    }

    /// Looks up the QP behind a datagram service.
    pub fn resolve(&self, peer: SocketAddr, params: &ResolveParams<'_>) -> Wait<DatagramPeer> {
        let probe: Probe<_> = |hub, subject| {
            let cid = subject.cid.ok_or(Error::Closed)?;
            match hub.entry(cid)?.outcome {
                Some(Outcome::Resolved) => {
                    hub.engine.datagram_peer(cid).ok_or(Error::Closed).map(Some)
                }
                _ => hub.check_alive(cid).map(|()| None),
            }
        };
        self.begin(peer, false, probe, |hub| hub.engine.resolve(peer, params))
    }

    fn begin<T>(
        &self,
        peer: SocketAddr,
        confirms_by_itself: bool,
        probe: Probe<T>,
        start: impl FnOnce(&mut Hub) -> Result<(Cid, SocketAddr), Error>,
    ) -> Wait<T> {
        let started = self.0.shared().command(|hub| {
            hub.check_open()?;
            let (cid, local) = start(hub)?;
            hub.add(cid, [local, peer]).confirms_by_itself = confirms_by_itself;
            Ok(cid)
        });
        match started {
            Ok(cid) => Wait::owning(Owner { lease: Arc::clone(&self.0), cid }, probe),
            Err(error) => Wait::on(&self.0, None, probe).unless(Some(error)),
        }
    }

    /// The private data of the peer's newest message on `cid`, as
    /// [`Manager::get_pdata`](crate::Manager::get_pdata) gives it.
    pub fn get_pdata(&self, cid: Cid) -> Result<Option<PrivateData>, Error> {
        Ok(self.0.shared().with(|hub| hub.engine.pdata(cid, None))?)
    }

    /// The private data of the peer's last message of one kind.
    pub fn get_pdata_of(&self, cid: Cid, message: Kind) -> Result<Option<PrivateData>, Error> {
        Ok(self.0.shared().with(|hub| hub.engine.pdata(cid, Some(message)))?)
    }

    /// The whole of the peer's last message of one kind, for its ECE options or its ARI.
    /// The socket CM has no MADs, and gives `None`.
    pub fn received(&self, cid: Cid, message: Kind) -> Result<Option<Mad>, Error> {
        Ok(self.0.shared().with(|hub| hub.engine.received(cid, message))?)
    }

    /// Completes an accept whose RTU is late, because data has arrived on its QP.
    pub fn notify_established(&self, cid: Cid) -> Result<(), Error> {
        Ok(self.0.shared().command(|hub| hub.engine.notify_established(cid))?)
    }

    /// What has been sent, received and refused so far.
    pub fn counters(&self) -> Counters {
        self.0.shared().with(|hub| hub.engine.counters())
    }

    /// Stops listening, rejects what is not yet connected and disconnects the rest. It completes
    /// when each DREQ is answered or out of retries, or fails with `TimedOut` after `limit`. If the
    /// last handle is dropped meanwhile, only a quarter of a second is left.
    pub fn shutdown(&self, limit: Duration) -> Wait<()> {
        self.0.shared().command(|hub| hub.close(limit));
        Wait::on(&self.0, None, |hub, _| match hub.life {
            Life::Open | Life::Closing(_) => Ok(None),
            Life::Closed { in_time: true } => Ok(Some(())),
            Life::Closed { in_time: false } => {
                let why = "some peers did not acknowledge their disconnects in time";
                Err(io::Error::new(io::ErrorKind::TimedOut, why).into())
            }
            Life::Dead(..) => hub.check_open().map(Some),
        })
    }
}
