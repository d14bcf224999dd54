//! The CEP manager: every CEP's machine, and the tables, timers and queues round them.

mod accounts;
mod admit;
mod cep;
mod commands;
mod compose;
mod effects;
mod negotiate;
mod paths;
mod queries;
mod receive;
mod table;
mod timing;

use core::fmt;

use rdma_mad::{Datagram, Guid};
use slab::Slab;

use self::cep::Cep;
use self::table::{Events, Listeners, LocalIds, Outbox, Peers, RemoteIndex, Store};
use crate::cid::{Serials, Slot};
use crate::entropy::Entropy;
use crate::shuffle::Draws;
use crate::time::Span;
use crate::timers::Timers;
use crate::{CallError, Cid, Config, Counters, Event, Instant};

/// The connection manager itself. It does no I/O, reads no clock and takes no lock, and the same
/// inputs give the same outputs. Its calls may come in any order.
///
/// | | |
/// |---|---|
/// | Inputs | [`handle_mad`](Self::handle_mad), [`handle_timeout`](Self::handle_timeout) |
/// | Outputs | [`poll_transmit`](Self::poll_transmit) or [`poll_transmit_all`](Self::poll_transmit_all), [`poll_event`](Self::poll_event), [`poll_timeout`](Self::poll_timeout) |
/// | Commands | [`listen`](Self::listen), [`connect`](Self::connect), [`accept`](Self::accept), [`confirm`](Self::confirm), [`disconnect`](Self::disconnect), [`destroy`](Self::destroy) and more |
/// | Queries | [`get_pdata`](Self::get_pdata), [`qp_attrs`](Self::qp_attrs), [`state`](Self::state) and more |
///
/// ```
/// use rdma_cep::mad::{Route, ServiceId};
/// use rdma_cep::{Config, ConnectParams, Instant, ListenParams, Manager, Qpn, Target};
///
/// let (client_at, server_at) = ("192.0.2.1:50000".parse()?, "192.0.2.2:7471".parse()?);
/// let mut client = Manager::new(Config::default(), 1);
/// let mut server = Manager::new(Config::default(), 2);
/// server.listen(&ListenParams::new(ServiceId::tcp(7471)))?;
///
/// let now = Instant::ORIGIN;
/// let params = ConnectParams::new(Qpn::new(17)?).pdata(b"hello");
/// client.connect(now, &Target::ip(client_at, server_at), &params)?;
/// let req = client.poll_transmit().unwrap();
/// server.handle_mad(now, &Route::ip(server_at.ip(), client_at.ip()), req.mad());
///
/// let request = server.poll_event().unwrap();
/// assert!(server.get_pdata(request.cid)?.unwrap().data().starts_with(b"hello"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Manager {
    config: Config,
    /// Two of its times, converted once.
    max_wait: Span,
    max_peer_timeout: Span,
    ca_guid: Guid,
    entropy: Entropy,
    psns: Draws,
    serials: Serials,
    ceps: Slab<Cep>,
    store: Store,
    listeners: Listeners,
    peers: Peers,
    /// CEPs that can still be addressed, by our comm ID.
    by_local_id: LocalIds,
    /// Reveals a repeated request: by the peer's address, GUID and comm ID.
    by_remote_id: RemoteIndex,
    /// Reveals a stale connection: by the peer's address, GUID and QPN.
    by_remote_qp: RemoteIndex,
    half_open: usize,
    lingering: usize,
    disconnecting: usize,
    timers: Timers,
    datagrams: Outbox,
    events: Events,
    counters: Counters,
}

impl Manager {
    /// A manager with no CEPs. Outside tests, `seed` must be secret and new for each run: the
    /// comm IDs drawn from it are all that keeps an off-path host from forging messages.
    pub fn new(config: Config, seed: u128) -> Self {
        let mut entropy = Entropy::new(seed);
        // A locally administered, individual EUI-64.
        let random_guid = Guid::new(entropy.draw() & !(1 << 56) | 2 << 56);
        Self {
            ca_guid: config.ca_guid.unwrap_or(random_guid),
            max_wait: config.max_wait.into(),
            max_peer_timeout: config.max_peer_timeout.into(),
            config,
            by_local_id: LocalIds::new(entropy.draw()),
            psns: Draws::new(entropy.draw()),
            entropy,
            serials: Serials::default(),
            ceps: Slab::new(),
            store: Store::default(),
            listeners: Listeners::default(),
            peers: Peers::default(),
            by_remote_id: RemoteIndex::default(),
            by_remote_qp: RemoteIndex::default(),
            half_open: 0,
            lingering: 0,
            disconnecting: 0,
            timers: Timers::default(),
            datagrams: Outbox::default(),
            events: Events::default(),
            counters: Counters::default(),
        }
    }

    /// The next MAD to send.
    #[inline]
    pub fn poll_transmit(&mut self) -> Option<Datagram> {
        self.datagrams.take(1).first().copied()
    }

    /// All the MADs to send, in order and without a copy. They are not given again.
    #[inline]
    pub fn poll_transmit_all(&mut self) -> &[Datagram] {
        self.datagrams.take(usize::MAX)
    }

    /// The next event. None ever follows [`destroy`](Self::destroy).
    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop(&mut self.ceps)
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). Established connections need no timer.
    #[inline]
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| due)
    }

    /// The CEP of a cid that the application still holds.
    #[inline]
    fn cep(&self, cid: Cid) -> Result<&Cep, CallError> {
        cep::held(&self.ceps, cid).ok_or(CallError::UnknownCid(cid))
    }

    /// The CEP in a slot that a table gave. Tables hold only occupied slots.
    #[inline]
    fn at(&self, slot: Slot) -> &Cep {
        &self.ceps[slot as usize]
    }

    #[inline]
    fn at_mut(&mut self, slot: Slot) -> &mut Cep {
        &mut self.ceps[slot as usize]
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager")
            .field("ca_guid", &self.ca_guid)
            .field("ceps", &self.ceps.len())
            .field("counters", &self.counters)
            .finish_non_exhaustive()
    }
}
