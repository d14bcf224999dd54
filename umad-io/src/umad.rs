//! QP 1 of a real port, through the kernel's umad device.

mod addressing;
mod agent;
mod lanes;
mod owner;
mod port;
mod recent;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rdma_mad::sa::{SaMad, Subnet};
use rdma_mad::{Datagram, Gid, Guid, Mad, PKey, Route, Unreachable};

use self::addressing::Addressing;
use self::agent::{Agent, Duty, Reading, Record, WriteError};
use self::lanes::Lanes;
pub use self::port::Port;
use self::recent::RecentPeers;
use crate::mtu::{self, Mtus};
use crate::{Deliver, Location, Stats, Transport, source};

/// The most MADs read in one call.
const BATCH: usize = 64;

/// The transport over a port's own QP 1, on InfiniBand or RoCEv2.
///
/// A port has one owner of CM messages, so the `ib_cm` module must not have taken it.
#[derive(Debug)]
pub struct Umad {
    // Declared first, so that its last MADs go out while the port is still ours.
    lanes: Lanes,
    agent: Agent,
    addressing: Addressing,
    recent: RecentPeers,
    mtus: Mtus,
    ip: IpAddr,
    pkey: PKey,
    has_global_queries: bool,
    stats: Stats,
}

impl Umad {
    /// Opens the port that has the address `ip`. A wildcard opens the first active port.
    pub fn open(ip: IpAddr) -> io::Result<Self> {
        let ip = ip.to_canonical();
        Ok(Self { ip, ..Self::open_port(&Port::with_address(ip)?)? })
    }

    /// Opens a port, for all its addresses.
    pub fn open_port(port: &Port) -> io::Result<Self> {
        Ok(Self {
            agent: Agent::open(port, Duty::Receive)?,
            lanes: Lanes::new(port.clone()),
            addressing: Addressing::new(port.clone()),
            recent: RecentPeers::new(Instant::now()),
            mtus: Mtus::new(None),
            ip: Ipv6Addr::UNSPECIFIED.into(),
            pkey: PKey::DEFAULT,
            has_global_queries: false,
            stats: Stats::default(),
        })
    }

    /// Makes `pkey` the partition of the routes that it gives, in place of the default one. It fails
    /// unless the port is on InfiniBand, and in that partition.
    pub fn in_partition(self, pkey: PKey) -> io::Result<Self> {
        let port = self.port();
        let why = match (port.is_roce(), port.pkey_index(pkey)) {
            (false, Some(_)) => return Ok(Self { pkey, ..self }),
            (false, None) => format!("{port} is not in partition {pkey}: see `cepctl ports`"),
            (true, _) => format!("{port} is on Ethernet, which has no partitions: use a VLAN"),
        };
        Err(io::Error::new(ErrorKind::InvalidInput, why))
    }

    fn route_by_gid(&self, peer: IpAddr) -> io::Result<Route> {
        let port = self.port();
        if peer.to_canonical().is_ipv4() || peer.is_unspecified() || peer.is_multicast() {
            let why = format!(
                "{port} is on InfiniBand, where {peer} names no port: \
                 use the GID that `cepctl ports` shows on the peer, as in [fe80::2:c903:0:1]:7471"
            );
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        let own = Some(Gid::from(self.ip)).filter(|_| !self.ip.is_unspecified());
        let local = own.or(port.gids().next()).unwrap_or(Gid::NONE);
        Ok(Route::unresolved(local, peer.into(), self.pkey))
    }

    /// Gives each path query a global route header, as the ports of some virtual functions require.
    /// Only verbs can tell whether a port does: it has the flag `IBV_QPF_GRH_REQUIRED`.
    #[must_use]
    pub fn with_global_queries(self) -> Self {
        Self { has_global_queries: true, ..self }
    }

    /// The port.
    pub fn port(&self) -> &Port {
        self.addressing.port()
    }
}

/// The subnet administrator has a well-known GUID, under the subnet's prefix.
fn global_to_sa(mut route: Route) -> Route {
    let mut gid = route.local_gid.octets();
    gid[8..].copy_from_slice(&0x0200_0000_0000_0002u64.to_be_bytes());
    route.remote_gid = Gid::new(gid);
    route
}

impl AsFd for Umad {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.agent.as_fd()
    }
}

impl Transport for Umad {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        let now = Instant::now();
        self.recent.age(now);
        for datagram in batch {
            let is_query = SaMad::parse(datagram.mad()).is_some();
            let global =
                (is_query && self.has_global_queries).then(|| global_to_sa(*datagram.route()));
            let route = global.as_ref().unwrap_or(datagram.route());
            let Some(header) = self.addressing.header(route, now) else {
                self.lanes.note_loss(route, Unreachable::BadAddress);
                continue;
            };
            let record = Record::new(header, datagram.mad());
            if is_query {
                match self.agent.write_query(record, datagram.is_repeat()) {
                    Ok(()) => {}
                    Err(WriteError::Gone) => return Err(self.port().gone()),
                    Err(_) => self.lanes.note_loss(route, Unreachable::BadAddress),
                }
                continue;
            }
            let may_block = route.is_roce() && !self.recent.contains(route.remote_gid);
            if may_block || self.lanes.is_busy(route) {
                self.lanes.push(route, record, !may_block);
                continue;
            }
            match self.agent.write(record) {
                Ok(()) => {}
                Err(WriteError::Invalid) => self.lanes.push(route, record, true),
                Err(WriteError::Refused) => self.lanes.note_loss(route, Unreachable::NoNeighbour),
                Err(WriteError::Gone) => return Err(self.port().gone()),
            }
        }
        Ok(())
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        let now = Instant::now();
        self.recent.age(now);
        for taken in 0..BATCH {
            let record = match self.agent.read().map_err(|_| self.port().gone())? {
                Reading::Mad(record) => record,
                Reading::OtherSize => {
                    self.stats.malformed += 1;
                    continue;
                }
                Reading::Unanswered => continue,
                Reading::Nothing => return Ok(taken),
            };
            match self.addressing.route(&record.header, now) {
                Some(mut route) => {
                    if route.is_roce() && mtu::is_req(&record.mad) {
                        route.max_mtu = self.mtus.along(&route);
                    } else if let Some(req) = Mad::parse(&record.mad).ok().and_then(Mad::get) {
                        self.addressing.vet(&mut route, req, now);
                    }
                    self.recent.insert(route.remote_gid);
                    deliver(&route, &record.mad);
                }
                None => self.stats.malformed += 1,
            }
        }
        Ok(BATCH)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        if !self.port().is_roce() {
            return self.route_by_gid(peer);
        }
        let mut route = source::route(self.ip, peer, self.addressing.link_local_scope())?;
        if !self.addressing.has_gid(route.local_gid) {
            let (port, local) = (self.port(), route.local_gid.ip());
            let why = format!(
                "{peer} is reached from {local}, which is not an address of {port}: \
                               open the transport on {local}, whose port it then takes"
            );
            return Err(io::Error::new(ErrorKind::AddrNotAvailable, why));
        }
        // To our own address the IP route is over loopback, whose MTU is not the port's.
        route.max_mtu = match self.port().gid_index(route.remote_gid) {
            Some(own) => self.port().read_mtu(own),
            None => self.mtus.along(&route),
        };
        Ok(route)
    }

    fn local_ip(&self) -> IpAddr {
        self.ip
    }

    fn serves(&self, ip: IpAddr) -> bool {
        // On InfiniBand a request's header can name an address of IPoIB, of which the port knows
        // nothing. But what has the port's subnet prefix is a GID.
        let (port, gid) = (self.port(), Gid::from(ip));
        let is_gid = port.gids().any(|own| own.octets()[..8] == gid.octets()[..8]);
        port.gid_index(gid).is_some() || !(port.is_roce() || is_gid)
    }

    fn ca_guid(&self) -> Option<Guid> {
        Some(self.port().ca_guid())
    }

    fn locate(&mut self, route: &Route) -> Option<Location> {
        let header = self.addressing.header(route, Instant::now())?;
        Some(Location {
            port_num: self.port().number(),
            sgid_index: header.gid_index,
            pkey_index: header.pkey_index,
            src_path_bits: header.path_bits,
            interface: self.addressing.interface(header.gid_index),
        })
    }

    fn subnet(&mut self) -> Option<Subnet> {
        (!self.port().is_roce()).then(|| self.addressing.subnet(Instant::now()))
    }

    fn stats(&self) -> Stats {
        Stats { send_errors: self.lanes.lost(), ..self.stats }
    }

    fn poll_unreachable(&mut self) -> Option<(Route, Unreachable)> {
        self.lanes.poll_unreachable()
    }
}
