//! The host of the rdma_cm device: a driver for each port that the server owns, and the kernel's
//! routes and neighbours.

mod fabric;
mod loopback;
mod opening;
mod probe;
mod routing;
mod soft_port;
mod umad_ports;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufWriter};
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{self, Duration};

use rdma_cep::mad::{Mtu, Route, ServiceLevel};
use rdma_cep::rdma_cm::RouteCache;
use rdma_cep::transport::{Location, Recorder, Tap, Transport};
use rdma_cep::{Counters, Driver, Instant, Manager};
use rustix::io::{Errno, Result};

pub(crate) use self::fabric::Fabric;
use self::opening::Opened;
pub use self::opening::{Ports, Settings};
pub(crate) use self::routing::Notice;
use self::routing::{Link, Routing};
use self::soft_port::SoftPort;
use self::umad_ports::UmadPorts;
use crate::faults::transport::Faulty;
use crate::faults::{Faults, Subject};
use crate::report::LogEntry;
use crate::ucma::host::{Adapter, AdapterKey, Host, IpRoute, Mac, NextHop, RouteQuery};

/// Each joined group takes a socket.
const MAX_GROUPS: usize = 64;

type SharedRecorder = Arc<Mutex<Recorder<BufWriter<File>>>>;

/// A port that is being served.
pub(crate) struct Served {
    pub(crate) driver: Driver<Faulty>,
    pub(crate) name: String,
    pub(crate) adapter: Adapter,
}

impl Served {
    pub(crate) fn deadline(&self) -> Option<time::Instant> {
        self.driver.deadline().into_iter().chain(self.driver.transport().deadline()).min()
    }
}

/// The ports, and what the kernel knows of the network.
pub struct Machine {
    began: time::Instant,
    pub(crate) served: BTreeMap<AdapterKey, Served>,
    last_key: AdapterKey,
    /// `None` unless the ports are RDMA ports, which can go and return.
    umad_ports: Option<UmadPorts>,
    /// The software device's port, if the QPs are ours too.
    pub(crate) soft_port: Option<SoftPort>,
    pub(crate) fabric: Fabric,
    pub(crate) is_private: bool,
    pub(crate) faults: Faults,
    pub(crate) time_scale: f64,
    default_tos: u8,
    repeats_early: bool,
    recorder: Option<SharedRecorder>,
    /// The private device asks the kernel nothing.
    pub(crate) routing: Option<Routing>,
    routes: RouteCache<RouteQuery, IpRoute>,
    links: RouteCache<u32, Link>,
    /// The socket that holds each membership, and how many IDs share it.
    groups: HashMap<(u32, Ipv4Addr), (UdpSocket, usize)>,
    /// What the ports that have gone had counted.
    past_counters: Counters,
    pub(crate) log: Vec<LogEntry>,
}

impl Machine {
    fn serve(
        &mut self,
        Opened { mut transport, name, adapter, mut config }: Opened,
    ) -> io::Result<Adapter> {
        if let Some(recorder) = &self.recorder {
            transport = Box::new(Tap::sharing(transport, Arc::clone(recorder)));
        }
        let transport = Faulty::new(transport, self.faults.clone(), self.is_private);
        config.repeats_early = self.repeats_early;
        let driver = Driver::with_time_scale(transport, config, self.time_scale)?;
        self.last_key += 1;
        let adapter = Adapter { key: self.last_key, default_tos: self.default_tos, ..adapter };
        self.served.insert(adapter.key, Served { driver, name, adapter });
        Ok(adapter)
    }

    /// The names of the ports.
    pub fn names(&self) -> Vec<&str> {
        self.served.values().map(|port| &*port.name).collect()
    }

    /// The umad devices of the ports.
    pub fn nodes(&self) -> Vec<PathBuf> {
        self.umad_ports.as_ref().map(UmadPorts::nodes).unwrap_or_default()
    }

    /// The sum over all ports, past ones too.
    pub fn counters(&self) -> Counters {
        self.served
            .values()
            .fold(self.past_counters.clone(), |sum, port| sum + &port.driver.counters())
    }

    /// When [`claim_new_ports`](Self::claim_new_ports) should next be called.
    pub(crate) fn next_scan(&self) -> Option<time::Instant> {
        self.umad_ports.as_ref().map(UmadPorts::next_scan)
    }

    pub(crate) fn claim_new_ports(&mut self) -> io::Result<Vec<Adapter>> {
        let opened =
            self.umad_ports.as_mut().map(|ports| ports.scan(&mut self.log)).unwrap_or_default();
        self.log.extend(opened.iter().map(|port| LogEntry::PortAdded(port.name.clone())));
        opened.into_iter().map(|port| self.serve(port)).collect()
    }

    /// Whether the server can go on after a port's transport has failed with `error`. Only an RDMA
    /// port that was removed can be done without, and not, say, a recording whose disk is full.
    pub(crate) fn can_bear(&self, error: &io::Error) -> bool {
        self.umad_ports.is_some() && error.kind() == io::ErrorKind::NetworkDown
    }

    pub(crate) fn drop_port(&mut self, adapter: AdapterKey) {
        let port =
            self.served.remove(&adapter).expect("the server names only ports that are served");
        self.past_counters = port.driver.counters() + &self.past_counters;
        self.umad_ports.iter_mut().for_each(|ports| ports.forget(&port.name));
        self.log.push(LogEntry::PortRemoved(port.name));
    }

    /// The QPs' time, which like the managers' runs at the time scale.
    pub(crate) fn qp_time(&self) -> Duration {
        self.began.elapsed().div_f64(self.time_scale)
    }

    pub(crate) fn qp_time_to_system(&self, time: Duration) -> time::Instant {
        self.began + time.mul_f64(self.time_scale)
    }

    /// The next change that the kernel has announced, after which nothing that was cached holds.
    pub(crate) fn next_notice(&mut self) -> Option<Notice> {
        let notice = self.routing.as_mut()?.next_notice()?;
        (self.routes, self.links) = Default::default();
        Some(notice)
    }

    fn routing(&mut self) -> Result<&mut Routing> {
        self.routing.as_mut().ok_or(Errno::NETUNREACH)
    }

    pub(crate) fn to_system(&self, time: Instant) -> time::Instant {
        self.began + time.duration_since(Instant::ORIGIN)
    }

    fn driver(&mut self, adapter: AdapterKey) -> &mut Driver<Faulty> {
        &mut self
            .served
            .get_mut(&adapter)
            .expect("the device forgets an adapter before the machine does")
            .driver
    }

    fn link(&mut self, interface: u32) -> Result<Link> {
        let now = time::Instant::now();
        if let Some((link, true)) = self.links.get(now, interface) {
            return Ok(link);
        }
        self.routing()?.link(interface).inspect(|&link| self.links.insert(now, interface, link))
    }

    /// A socket on one address sends from it, whichever source the routing table would choose.
    fn socket_source(&self, peer: IpAddr) -> Option<IpAddr> {
        let addresses = self.served.values().map(|port| port.driver.transport().local_ip());
        addresses
            .filter(|_| self.umad_ports.is_none())
            .find(|ip| !ip.is_unspecified() && ip.is_ipv4() == peer.is_ipv4())
    }

    fn ask_for_route(&mut self, query: RouteQuery) -> Result<IpRoute> {
        let mut way = self.routing()?.route(query)?;
        let is_served = self.served.values().any(|port| port.driver.transport().serves(way.source));
        if let Some(source) =
            self.socket_source(query.peer).filter(|_| !is_served && query.source.is_none())
        {
            way = self.routing()?.route(RouteQuery { source: Some(source), ..query })?;
        }
        let mut route = Route::ip(way.source, query.peer);
        if matches!(way.source, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
            route.scope_id = if way.is_local { query.interface } else { way.interface };
        }
        // A route to this host is over loopback, but the QPs' packets go by the port that has the address.
        let own =
            self.served.values_mut().find_map(|port| port.driver.transport_mut().locate(&route));
        let own = own.or_else(|| self.soft_port.as_ref()?.locate(route.local_gid));
        let link = own.map(|at| at.interface).filter(|&index| way.is_local && index != 0);
        let mtu = Mtu::for_ip_mtu(self.link(link.unwrap_or(way.interface))?.mtu);
        route.max_mtu = Some(mtu).filter(|mtu| *mtu < Mtu::BYTES_4096);
        Ok(match way.is_local {
            true => IpRoute { route, interface: 0, next_hop: NextHop::Resolved(None) },
            false => IpRoute {
                route,
                interface: way.interface,
                next_hop: self.routing()?.next_hop(&way, query.peer),
            },
        })
    }
}

impl Host for Machine {
    fn now(&self) -> Instant {
        Instant::ORIGIN + self.began.elapsed()
    }

    fn manager(&mut self, adapter: AdapterKey) -> (Instant, &mut Manager) {
        let driver = self.driver(adapter);
        (driver.now(), driver.manager_mut())
    }

    fn locate(&mut self, adapter: AdapterKey, route: &Route) -> Option<Location> {
        let transport = self.served.get_mut(&adapter)?.driver.transport_mut();
        if let Some(port) = &self.soft_port {
            return port.locate(route.local_gid).filter(|_| transport.serves(route.local_gid.ip()));
        }
        match transport.ca_guid() {
            Some(_) => transport.locate(route),
            None => transport.serves(route.local_gid.ip()).then(Location::default),
        }
    }

    fn has_address(&mut self, ip: IpAddr) -> bool {
        UdpSocket::bind((ip, 0)).is_ok()
    }

    fn route(&mut self, query: RouteQuery) -> Result<IpRoute> {
        if let Some(port) = self.soft_port.as_ref().filter(|_| self.is_private) {
            return port.private_route(query);
        }
        let now = time::Instant::now();
        if let Some((route, true)) = self.routes.get(now, query) {
            return Ok(route);
        }
        let route = self.ask_for_route(query)?;
        if route.next_hop != NextHop::Unresolved {
            self.routes.insert(now, query, route);
        }
        Ok(route)
    }

    fn mac(&mut self, interface: u32) -> Option<Mac> {
        (interface != 0).then(|| self.link(interface).ok()?.mac)?
    }

    fn service_level(&mut self, interface: u32, tos: u8) -> ServiceLevel {
        self.link(interface).map(|link| link.service_level(tos)).unwrap_or_default()
    }

    fn join_group(&mut self, interface: u32, group: Ipv4Addr) -> Result<()> {
        if self.soft_port.is_some() {
            // The software device's groups are its own.
            return Ok(());
        }
        let is_full = self.groups.len() >= MAX_GROUPS;
        match self.groups.get_mut(&(interface, group)) {
            Some((_, members)) => *members += 1,
            None if is_full => return Err(Errno::NOBUFS),
            None => {
                _ = self
                    .groups
                    .insert((interface, group), (routing::member_of(interface, group)?, 1))
            }
        }
        Ok(())
    }

    fn has_faults(&self) -> bool {
        self.faults.are_counted()
    }

    fn injects(&mut self, subject: Subject) -> bool {
        !self.faults.strike(subject).is_empty()
    }

    fn leave_group(&mut self, interface: u32, group: Ipv4Addr) {
        if let Some((socket, members @ 2..)) = self.groups.remove(&(interface, group)) {
            self.groups.insert((interface, group), (socket, members - 1));
        }
    }
}
