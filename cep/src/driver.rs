//! A manager joined to a transport and a clock.

pub(crate) mod catch_up;
pub(crate) mod clock;
pub(crate) mod engine;
pub(crate) mod input;
mod trim;

use std::net::{IpAddr, SocketAddr};
use std::time::{self, Duration};
use std::{format, io};

use rdma_mad::Route;
use umad_io::{Stats, Transport};

use self::engine::Engine;
use crate::rdma_cm::RouteCache;
use crate::{Config, Counter, Counters, Event, Instant, Manager, Target};

/// How long a close waits for peers to acknowledge their disconnects, where the caller gives no limit.
pub const CLOSE_LIMIT: Duration = Duration::from_millis(250);

/// While a timer is overdue, one turn goes on reading until it has taken this many packets.
const MAX_PACKETS_TO_CATCH_UP: usize = 256;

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
    engine: Engine,
    transport: T,
    routes: RouteCache<IpAddr, Route>,
}

impl<T: Transport> Driver<T> {
    /// Makes a manager for `transport`, with a seed from the operating system.
    pub fn new(mut transport: T, config: Config) -> io::Result<Self> {
        let engine = Engine::for_transport(&mut transport, config)?;
        Ok(Self { engine, transport, routes: RouteCache::default() })
    }

    /// The same, where each of the manager's times takes `scale` times as long, and so does each
    /// timeout that is given to this driver. With 0.01, a test of a 77 s timeout takes under a second.
    pub fn with_time_scale(transport: T, config: Config, scale: f64) -> io::Result<Self> {
        if !(1e-4..=1e4).contains(&scale) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "give a time scale from 0.0001 to 10000",
            ));
        }
        let mut driver = Self::new(transport, config)?;
        driver.engine.clock.scale = Some(scale).filter(|scale| *scale != 1.0);
        Ok(driver)
    }

    /// The manager, for queries.
    pub fn manager(&self) -> &Manager {
        &self.engine.manager
    }

    /// The manager, for commands and events.
    pub fn manager_mut(&mut self) -> &mut Manager {
        &mut self.engine.manager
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
        self.engine.clock.now()
    }

    /// When the next turn is due, if no packet comes first.
    pub fn deadline(&self) -> Option<time::Instant> {
        self.engine.system_deadline()
    }

    /// Fails unless requests for `ip` can arrive here. Ask before [`Manager::listen_at`].
    pub fn check_local(&self, ip: IpAddr) -> io::Result<()> {
        check_local(&self.transport, ip)
    }

    /// The transport's route to `peer`. An answer is used again for up to a second.
    pub fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        let now = time::Instant::now();
        if let Some((route, true)) = self.routes.get(now, peer) {
            return Ok(route);
        }
        self.transport.route(peer).inspect(|&route| self.routes.insert(now, peer, route))
    }

    /// The target for `peer`, along its route. A `source_port` of 0 takes an ephemeral port.
    pub fn target(&mut self, source_port: u16, peer: SocketAddr) -> io::Result<Target> {
        let route = self.route(peer.ip())?;
        Ok(self.engine.manager.target_along(&route, source_port, peer.port()))
    }

    /// The manager's counters, with the transport's drops added.
    pub fn counters(&self) -> Counters {
        with_drops(self.engine.manager.counters().clone(), self.transport.stats())
    }

    /// Sends what the manager has queued. An error means that the transport is dead.
    pub fn flush(&mut self) -> io::Result<()> {
        while let batch @ [_, ..] = self.engine.manager.poll_transmit_all() {
            self.transport.send(batch)?;
        }
        Ok(())
    }

    /// Sends what is queued, then serves one batch of packets. If none is waiting, it first sleeps
    /// until one comes, a timer is due or `timeout` passes. Returns how many packets it took.
    ///
    /// A timer that is due is served once the packets that came before it have been, which may be
    /// some turns later. So a pause in this process is not taken for silence from its peers.
    pub fn turn(&mut self, timeout: Option<Duration>) -> io::Result<usize> {
        self.flush()?;
        let mut packets = self.receive()?;
        if packets == 0 && timeout != Some(Duration::ZERO) {
            let until_timer = self.engine.deadline().map(|due| due.duration_since(self.now()));
            let wait = [timeout, until_timer].into_iter().flatten().min();
            self.transport.wait(wait.map(|wait| self.engine.clock.system_duration(wait)))?;
            packets = self.receive()?;
        }
        // A caller that finds a few packets on every turn would otherwise never see an empty queue.
        while packets < MAX_PACKETS_TO_CATCH_UP && self.engine.is_held_back() {
            packets += self.receive()?;
        }
        self.engine.run_timers();
        self.engine.continue_shutdown();
        self.flush().map(|()| packets)
    }

    fn receive(&mut self) -> io::Result<usize> {
        let now = self.now();
        self.engine.read(now, now, &mut self.transport)
    }

    /// Rejects or disconnects everything, and turns until each DREQ is answered or `limit` passes.
    /// Gives how many were not answered. Each peer has been tried up to eight times by then.
    pub fn shutdown(mut self, limit: Duration) -> io::Result<usize> {
        self.begin_shutdown(limit);
        let deadline = self.now() + limit;
        while !self.is_shut_down() && self.now() < deadline {
            self.turn(Some(deadline.duration_since(self.now())))?;
            while let Some(event) = self.engine.manager.poll_event() {
                let _ = self.engine.manager.destroy(self.engine.clock.now(), event.cid);
            }
        }
        // With no time left, whatever has not been sent leaves at once.
        self.begin_shutdown(Duration::ZERO);
        while self.engine.continue_shutdown() {
            self.flush()?;
        }
        self.flush().map(|()| self.engine.manager.unanswered_dreqs())
    }

    /// Begins a [`shutdown`](Self::shutdown) in a loop of your own. Go on turning until
    /// [`is_shut_down`](Self::is_shut_down), or until `limit` has passed.
    pub fn begin_shutdown(&mut self, limit: Duration) {
        self.engine.begin_shutdown(limit);
    }

    /// Whether a shutdown has ended everything, and no DREQ waits for its answer.
    pub fn is_shut_down(&self) -> bool {
        self.engine.is_shut_down()
    }

    /// Sends what is queued, and turns until there is an event. It gives `None` once `timeout` has
    /// passed. To send the answers to many events as one batch, poll the manager between turns.
    pub fn next_event(&mut self, timeout: Option<Duration>) -> io::Result<Option<Event>> {
        self.flush()?;
        if let Some(event) = self.engine.manager.poll_event() {
            return Ok(Some(event));
        }
        let deadline = timeout.map(|timeout| self.now() + timeout);
        loop {
            let left = deadline.map(|deadline| deadline.duration_since(self.now()));
            self.turn(left)?;
            let event = self.engine.manager.poll_event();
            if event.is_some() || left == Some(Duration::ZERO) {
                return Ok(event);
            }
        }
    }
}

/// Fails unless `ip` is a wildcard, or an address that `transport` serves.
pub(crate) fn check_local(transport: &impl Transport, ip: IpAddr) -> io::Result<()> {
    let ip = ip.to_canonical();
    (ip.is_unspecified() || transport.serves(ip)).then_some(()).ok_or_else(|| not_local(ip))
}

pub(crate) fn not_local(ip: IpAddr) -> io::Error {
    let why = format!(
        "{ip} is not an address of this endpoint: listen on the one it was opened on, or on a wildcard"
    );
    io::Error::new(io::ErrorKind::AddrNotAvailable, why)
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
