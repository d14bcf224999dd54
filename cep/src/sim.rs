//! A simulated network of managers on a virtual clock, for testing what is built on them.
//! With one version of this crate, the same seed and the same calls give the same run.
//!
//! ```
//! use rdma_cep::sim::{Faults, Network};
//! use rdma_cep::{Config, ConnectParams, EventKind, Qpn, Target};
//!
//! let mut network = Network::new(7);
//! network.set_faults(Faults::new().loss(0.2).duplication(0.1));
//! let client = network.add_host("192.0.2.1".parse()?, Config::default());
//! network.add_host("192.0.2.2".parse()?, Config::default());
//!
//! let target = Target::ip("192.0.2.1:50000".parse()?, "192.0.2.2:7471".parse()?);
//! let now = network.now();
//! network.manager_mut(client).connect(now, &target, &ConnectParams::new(Qpn::new(17)?))?;
//! let (_host, event) = network.next_event().unwrap();
//! assert!(matches!(event.kind, EventKind::Ended(_)), "nothing listens");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::boxed::Box;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::net::IpAddr;
use std::time::{Duration, SystemTime};
use std::vec::Vec;

use rdma_mad::{Datagram, Gid, Lid, Route};
use umad_io::Recorder;

use crate::manager::Entropy;
use crate::{Config, Event, Instant, Manager};

/// What the network does to each packet.
#[derive(Debug, Clone)]
#[must_use]
pub struct Faults {
    loss: f64,
    duplication: f64,
    delay: Duration,
    jitter: Duration,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            loss: 0.0,
            duplication: 0.0,
            delay: Duration::from_micros(10),
            jitter: Duration::ZERO,
        }
    }
}

impl Faults {
    /// None: every packet arrives once and in order, after 10 µs.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The chance that a packet is lost, from 0 to 1.
        loss: f64,
        /// The chance that a packet is sent twice. Each copy has its own fate.
        duplication: f64,
        /// The least time that a packet takes.
        delay: Duration,
        /// The most that it takes beyond that, drawn for each packet. This is what reorders them.
        jitter: Duration,
    }
}

/// A host of one [`Network`]. Using it with another may panic.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(usize);

/// Hosts, and the packets in flight between them.
#[derive(Debug)]
pub struct Network {
    now: Instant,
    entropy: Entropy,
    faults: Faults,
    managers: Vec<Manager>,
    by_gid: BTreeMap<Gid, Host>,
    by_lid: BTreeMap<Lid, Host>,
    partitions: BTreeSet<[Host; 2]>,
    /// By time of arrival, then in the order sent. Each route is as its recipient sees it.
    in_flight: BTreeMap<(Instant, u64), (Host, Datagram)>,
    sent: u64,
    capture: Option<io::Result<Recorder<Box<dyn Write + Send>>>>,
}

impl Network {
    /// A network with no hosts and no faults, at [`Instant::ORIGIN`].
    pub fn new(seed: u64) -> Self {
        Self {
            now: Instant::ORIGIN,
            entropy: Entropy::new(seed.into()),
            faults: Faults::new(),
            managers: Vec::new(),
            by_gid: BTreeMap::new(),
            by_lid: BTreeMap::new(),
            partitions: BTreeSet::new(),
            in_flight: BTreeMap::new(),
            sent: 0,
            capture: None,
        }
    }

    /// Adds a host with a manager of its own. Packets for an address that no host has are lost.
    pub fn add_host(&mut self, ip: IpAddr, config: Config) -> Host {
        let host = Host(self.managers.len());
        self.managers.push(Manager::new(config, self.entropy.draw().into()));
        self.by_gid.insert(ip.into(), host);
        host
    }

    /// Gives a host an InfiniBand address too. It may have several.
    pub fn add_lid(&mut self, host: Host, lid: Lid) {
        self.by_lid.insert(lid, host);
    }

    /// A host's manager, for commands and queries.
    pub fn manager_mut(&mut self, host: Host) -> &mut Manager {
        &mut self.managers[host.0]
    }

    /// The virtual time.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// Applies to the packets that are sent from now on.
    pub fn set_faults(&mut self, faults: Faults) {
        self.faults = faults;
    }

    /// Cuts the link between two hosts in both directions, or mends it.
    pub fn set_partitioned(&mut self, a: Host, b: Host, partitioned: bool) {
        for pair in [[a, b], [b, a]] {
            if partitioned {
                self.partitions.insert(pair)
            } else {
                self.partitions.remove(&pair)
            };
        }
    }

    /// Crashes a host and boots it again. It keeps its settings and its GUID, and nothing else:
    /// forget its cids, whose numbers start again.
    pub fn restart(&mut self, host: Host) {
        let old = &self.managers[host.0];
        let config = Config { ca_guid: Some(old.ca_guid()), ..old.config().clone() };
        self.managers[host.0] = Manager::new(config, self.entropy.draw().into());
    }

    /// Writes every packet that is sent from now on, lost or not, as a pcap file.
    pub fn start_capture(&mut self, output: impl Write + Send + 'static) {
        self.capture = Some(Recorder::new(Box::new(output)));
    }

    /// Flushes the capture, and reports the first failure to write it.
    pub fn finish_capture(&mut self) -> io::Result<()> {
        self.capture.take().map_or(Ok(()), |recorder| recorder?.flush())
    }

    /// Runs until some host has an event. `None` means that nothing more can happen.
    pub fn next_event(&mut self) -> Option<(Host, Event)> {
        self.run(None)
    }

    /// Runs until some host has an event, or gives `None` with the clock at `deadline`.
    pub fn next_event_until(&mut self, deadline: Instant) -> Option<(Host, Event)> {
        self.run(Some(deadline)).or_else(|| {
            self.now = self.now.max(deadline);
            None
        })
    }

    fn run(&mut self, deadline: Option<Instant>) -> Option<(Host, Event)> {
        loop {
            for host in (0..self.managers.len()).map(Host) {
                #[cfg(debug_assertions)]
                self.manager_mut(host).audit_if_small();
                while let Some(datagram) = self.manager_mut(host).poll_transmit() {
                    self.launch(host, &datagram);
                }
            }
            let mut managers = self.managers.iter_mut().enumerate();
            if let Some(event) =
                managers.find_map(|(index, manager)| Some((Host(index), manager.poll_event()?)))
            {
                return Some(event);
            }
            let arrival = self.in_flight.first_key_value().map(|(&(time, _), _)| time);
            let next = self.managers.iter().filter_map(Manager::poll_timeout).chain(arrival).min();
            let now = self
                .now
                .max(next.filter(|next| deadline.is_none_or(|deadline| *next <= deadline))?);
            self.now = now;
            if let Some(first) = self.in_flight.first_entry().filter(|first| first.key().0 <= now) {
                let (host, datagram) = first.remove();
                self.manager_mut(host).handle_mad(now, datagram.route(), datagram.mad());
            } else {
                self.managers.iter_mut().for_each(|manager| manager.handle_timeout(now));
            }
        }
    }

    fn launch(&mut self, from: Host, datagram: &Datagram) {
        let route = datagram.route();
        if let Some(Ok(recorder)) = &mut self.capture
            && let Err(error) = recorder.sent(
                SystemTime::UNIX_EPOCH + self.now.duration_since(Instant::ORIGIN),
                route,
                datagram.mad(),
            )
        {
            self.capture = Some(Err(error));
        }
        let to = if route.is_roce() {
            self.by_gid.get(&route.remote_gid)
        } else {
            self.by_lid.get(&route.remote_lid)
        };
        let Some(&to) = to.filter(|&&to| !self.partitions.contains(&[from, to])) else { return };
        let arriving = Datagram::new(reversed(route), datagram.mad());
        for _ in 0..=u8::from(self.fraction() < self.faults.duplication) {
            if self.fraction() >= self.faults.loss {
                let jitter = Duration::from_nanos(
                    (self.faults.jitter.as_nanos() as f64 * self.fraction()) as u64,
                );
                self.sent += 1;
                self.in_flight
                    .insert((self.now + self.faults.delay + jitter, self.sent), (to, arriving));
            }
        }
    }

    /// Uniform from 0 up to, and without, 1.
    fn fraction(&mut self) -> f64 {
        (self.entropy.draw() >> 11) as f64 / (1u64 << 53) as f64
    }
}

fn reversed(sent: &Route) -> Route {
    let mut seen = *sent;
    (seen.local_lid, seen.remote_lid) = (sent.remote_lid, sent.local_lid);
    seen.local_gid = sent.remote_gid;
    seen.remote_gid = if sent.remote_gid == Gid::NONE { Gid::NONE } else { sent.local_gid };
    seen
}
