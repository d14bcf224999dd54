//! A manager joined to a transport and a clock.

pub(crate) mod catch_up;
pub(crate) mod clock;
pub(crate) mod trim;

use std::io;
use std::time::{self, Duration};

use umad_io::{Stats, Transport};

use self::catch_up::CatchUp;
use self::clock::Clock;
use self::trim::Trim;
use crate::manager::shutdown::Shutdown;
use crate::{Config, Counter, Counters, Event, Instant, Manager};

/// Runs a [`Manager`] over a [`Transport`], on the caller's thread. It is the fastest way to use
/// either: what the calls between two turns send goes out as one batch.
///
/// ```
/// use rdma_cep::transport::{Transport, UdpOptions};
/// use rdma_cep::{Config, ConnectParams, Driver, EventKind, Qpn, Target};
///
/// let udp = UdpOptions::new().port(0).bind("127.0.0.1".parse()?)?;
/// let mut driver = Driver::new(udp, Config::default())?;
/// let target = Target::ip("127.0.0.1:50000".parse()?, "127.0.0.1:7471".parse()?);
/// let now = driver.now();
/// driver.manager_mut().connect(now, &target, &ConnectParams::new(Qpn::new(17)?))?;
///
/// let event = driver.next_event(None)?.unwrap();
/// assert!(matches!(event.kind, EventKind::Ended(_)), "nothing listens");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Driver<T> {
    manager: Manager,
    transport: T,
    clock: Clock,
    catch_up: CatchUp,
    trim: Trim,
}

impl<T: Transport> Driver<T> {
    /// Makes a manager for `transport`, with a seed from the operating system.
    pub fn new(mut transport: T, config: Config) -> io::Result<Self> {
        let manager = manager_for(&mut transport, config)?;
        Ok(Self {
            manager,
            transport,
            clock: Clock::new(),
            catch_up: CatchUp::default(),
            trim: Trim::default(),
        })
    }

    /// The manager, for queries.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// The manager, for commands and events.
    pub fn manager_mut(&mut self) -> &mut Manager {
        &mut self.manager
    }

    /// The transport. In an event loop of your own, watch its descriptor and
    /// [`deadline`](Self::deadline), and [`turn`](Self::turn) with a zero timeout.
    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// The transport, to ask it for routes.
    pub fn transport_mut(&mut self) -> &mut T {
        &mut self.transport
    }

    /// The time to give the manager's commands.
    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    /// When the next timer is due.
    pub fn deadline(&self) -> Option<time::Instant> {
        self.clock.to_system(self.trim.or_timer(&self.manager)?)
    }

    /// The manager's counters, with the transport's drops added.
    pub fn counters(&self) -> Counters {
        with_drops(self.manager.counters().clone(), self.transport.stats())
    }

    /// Sends what the manager has queued. An error means that the transport is dead.
    pub fn flush(&mut self) -> io::Result<()> {
        match self.manager.poll_transmit_all() {
            [] => Ok(()),
            batch => self.transport.send(batch),
        }
    }

    /// Sends what is queued, then serves one batch of packets. If none is waiting, it first sleeps
    /// until one comes, a timer is due or `timeout` passes. Returns how many packets it took.
    ///
    /// A timer that is due is served once the packets that came before it have been, which may be
    /// some turns later. So a pause in this process is not taken for silence from its peers.
    pub fn turn(&mut self, timeout: Option<Duration>) -> io::Result<usize> {
        self.flush()?;
        let mut packets = self.receive()?;
        let read_until = self.catch_up.read_until();
        let until_timer =
            self.trim.or_timer(&self.manager).map(|due| due.duration_since(read_until));
        let sleep = [timeout, until_timer].into_iter().flatten().min();
        if packets == 0 && sleep != Some(Duration::ZERO) {
            self.transport.wait(sleep)?;
            packets = self.receive()?;
        }
        self.manager.handle_timeout(self.catch_up.read_until());
        self.trim.run_if_due(&mut self.manager, self.catch_up.read_until());
        self.flush().map(|()| packets)
    }

    fn receive(&mut self) -> io::Result<usize> {
        let now = self.now();
        if let Some(subnet) = self.transport.subnet() {
            self.manager.set_subnet(subnet);
        }
        let packets =
            self.transport.receive(&mut |route, mad| self.manager.handle_mad(now, route, mad))?;
        while let Some((route, why)) = self.transport.poll_unreachable() {
            self.manager.handle_unreachable(&route, why);
        }
        self.catch_up.note_read(now, packets);
        Ok(packets)
    }

    /// Rejects or disconnects everything, and turns until each DREQ is answered or `limit` passes.
    /// Gives how many were not answered. Every peer has been sent its message either way.
    pub fn shutdown(mut self, limit: Duration) -> io::Result<usize> {
        let (now, deadline) = (self.now(), self.now() + limit);
        // The second half of the time is for the answers.
        let mut shutdown = Shutdown::begin(&mut self.manager, now, limit / 2);
        loop {
            let now = self.now();
            let has_more = shutdown.step(&mut self.manager, now);
            while let Some(event) = self.manager.poll_event() {
                let _ = self.manager.destroy(now, event.cid);
            }
            self.flush()?;
            let unanswered = self.manager.unanswered_dreqs();
            if !has_more && (unanswered == 0 || now >= deadline) {
                self.manager.handle_timeout(now);
                return self.flush().map(|()| unanswered);
            }
            self.turn(Some(if has_more { Duration::ZERO } else { deadline.duration_since(now) }))?;
        }
    }

    /// Sends what is queued, and turns until there is an event. It gives `None` once `timeout` has
    /// passed. To send the answers to many events as one batch, poll the manager between turns.
    pub fn next_event(&mut self, timeout: Option<Duration>) -> io::Result<Option<Event>> {
        self.flush()?;
        if let Some(event) = self.manager.poll_event() {
            return Ok(Some(event));
        }
        let deadline = timeout.map(|timeout| self.now() + timeout);
        loop {
            let left = deadline.map(|deadline| deadline.duration_since(self.now()));
            self.turn(left)?;
            let event = self.manager.poll_event();
            if event.is_some() || left == Some(Duration::ZERO) {
                return Ok(event);
            }
        }
    }
}

/// A manager with the transport's GUID, and a seed from the operating system.
pub(crate) fn manager_for(
    transport: &mut impl Transport,
    mut config: Config,
) -> io::Result<Manager> {
    // This starts the reports, before there is a packet to report on.
    transport.poll_unreachable();
    let mut seed = [0; 16];
    getrandom::fill(&mut seed)?;
    config.ca_guid = config.ca_guid.or(transport.ca_guid());
    Ok(Manager::new(config, u128::from_ne_bytes(seed)))
}

/// A manager's counters, with what its transport dropped added.
pub(crate) fn with_drops(mut counters: Counters, stats: Stats) -> Counters {
    counters.add(Counter::Malformed, stats.malformed);
    counters.add(Counter::BadIcrc, stats.bad_icrc);
    counters.add(Counter::Errors, stats.send_errors);
    counters.add(Counter::DataPackets, stats.data_packets);
    counters.add(Counter::IcmpUnreachable, stats.icmp_unreachable);
    counters
}
