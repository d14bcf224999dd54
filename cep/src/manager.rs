//! Many connections: finding the CEP that a call or a message is for, and carrying out its steps.
//!
//! | File | Job |
//! |---|---|
//! | [`commands`], [`queries`] | The application's calls |
//! | [`addresses`] | The calls that take IP addresses and ports |
//! | [`receive`] | Matching a message to its CEP |
//! | [`admit`] | A request that has no CEP yet |
//! | [`effects`] | Carrying out a step, and bringing the tables up to date |
//! | [`sending`] | Queueing messages, and owing those that find no room |
//! | [`lingering`] | CEPs that stay after their end, and making room by forgetting them |
//! | [`waiting`] | The timers, and the turns in the send windows |
//! | [`early`] | Timing the peers, and repeating early what they are late to answer |
//! | [`keepalive`] | Probing the peers, and ending the connections of one that is gone |
//! | [`paths`] | Finding the path of a request that names its peer by GID |
//! | [`reserve`] | Tables that never grow, and tables that shrink |
//! | [`shutdown`] | Closing everything, a batch at a time |
//! | [`tables`] | The containers, each with its invariant |
//!
//! The `inline` attributes are set by two measurements: the instructions of a cycle, and the depth
//! of the firmware's stack. `always` saves copying a large value, and `never` keeps a rare or
//! stack-hungry path out of its caller's frame.

mod addresses;
mod admit;
#[cfg(debug_assertions)]
mod audit;
mod commands;
mod early;
mod effects;
mod entropy;
pub(crate) mod fair_share;
mod keepalive;
mod lingering;
mod paths;
mod queries;
mod receive;
mod reserve;
mod sending;
#[cfg(feature = "std")]
pub(crate) mod shutdown;
pub(crate) mod tables;
mod waiting;

use alloc::boxed::Box;
use core::fmt;

use rdma_mad::{Datagram, Guid};

pub(crate) use self::entropy::Entropy;
use self::tables::ceps::Ceps;
use self::tables::events::Events;
use self::tables::listeners::Listeners;
use self::tables::outbox::Outbox;
use self::tables::peers::Peers;
use self::tables::timers::Timers;
use self::tables::watches::Watches;
use self::tables::windows::Windows;
use crate::connection::history::MessageStore;
use crate::connection::record::Settings;
use crate::rdma_cm::EphemeralPorts;
use crate::values::cid::Serials;
use crate::{Config, Counters, Event, Instant};

/// The connection manager itself. It does no I/O, reads no clock and takes no lock, and the same
/// inputs give the same outputs. Its calls may come in any order.
///
/// | | |
/// |---|---|
/// | Inputs | [`handle_mad`](Self::handle_mad), [`handle_timeout`](Self::handle_timeout), [`handle_unreachable`](Self::handle_unreachable) |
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
    settings: Settings,
    entropy: Entropy,
    serials: Serials,
    counters: Counters,
    ports: EphemeralPorts,
    /// Once a shutdown has begun, when it ends.
    closes_at: Option<Instant>,
    is_reserved: bool,

    ceps: Ceps,
    messages: MessageStore,
    listeners: Listeners,
    peers: Peers,
    windows: Windows,
    timers: Timers,
    watches: Watches,
    outbox: Outbox,
    events: Events,
    paths: Option<Box<paths::Paths>>,
}

impl Manager {
    /// A manager with no CEPs. Outside tests, `seed` must be secret and new for each run: the
    /// comm IDs drawn from it are all that keeps an off-path host from forging messages.
    pub fn new(config: Config, seed: u128) -> Self {
        let mut entropy = Entropy::new(seed);
        // The first byte marks it as a locally administered, individual EUI-64.
        let mut random_guid = entropy.draw().to_be_bytes();
        let first_port = u16::from_be_bytes([random_guid[0], random_guid[1]]);
        random_guid[0] = 0x02;
        let ca_guid = config.ca_guid.unwrap_or(Guid::new(u64::from_be_bytes(random_guid)));
        Self {
            ceps: Ceps::new(&mut entropy),
            messages: MessageStore::default(),
            listeners: Listeners::default(),
            peers: Peers::new(entropy.keyed_hash()),
            windows: Windows::new(config.window),
            timers: Timers::default(),
            watches: Watches::default(),
            outbox: Outbox::default(),
            events: Events::default(),
            paths: None,
            settings: Settings { config, ca_guid },
            entropy,
            serials: Serials::default(),
            counters: Counters::default(),
            ports: EphemeralPorts::new(first_port),
            closes_at: None,
            is_reserved: false,
        }
    }

    /// A source of numbers for whatever is built on this manager, so that one seed serves both.
    #[cfg(feature = "stack")]
    pub(crate) fn split_entropy(&self) -> Entropy {
        self.entropy.split()
    }

    /// The next MAD to send.
    #[inline]
    pub fn poll_transmit(&mut self) -> Option<Datagram> {
        self.queue_owed();
        self.outbox.take(1).first().copied()
    }

    /// All the MADs to send, in order and without a copy. They are not given again. With
    /// [`reserve`](Self::reserve)d tables more may follow, so call this until it gives none.
    #[inline]
    pub fn poll_transmit_all(&mut self) -> &[Datagram] {
        self.queue_owed();
        self.outbox.take(usize::MAX)
    }

    /// The next event. None ever follows [`destroy`](Self::destroy).
    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop(&mut self.ceps)
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). Established connections need no timer,
    /// unless there is a keepalive.
    #[inline]
    pub fn poll_timeout(&self) -> Option<Instant> {
        let timers = [self.timers.first(), self.watches.first()].into_iter().flatten();
        timers.map(|(due, _)| due).chain(self.paths_due()).min()
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager")
            .field("ca_guid", &self.settings.ca_guid)
            .field("ceps", &self.ceps.len())
            .field("counters", &self.counters)
            .finish_non_exhaustive()
    }
}
