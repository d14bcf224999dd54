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

use rdma_mad::{Datagram, Gid, Guid, Route, Unreachable};

use self::addressing::Addressing;
use self::agent::{Agent, Duty, Reading, Record, WriteError};
use self::lanes::Lanes;
pub use self::port::Port;
use self::recent::RecentPeers;
use crate::mtu::{self, Mtus};
use crate::{Deliver, Stats, Transport, source};

/// The most MADs read in one call.
const BATCH: usize = 64;

/// The transport over a port's own QP 1, on InfiniBand or RoCEv2.
///
/// A port has one owner of CM messages, so the `ib_cm` module must not be loaded.
#[derive(Debug)]
pub struct Umad {
    // Declared first, so that its last MADs go out while the port is still ours.
    lanes: Lanes,
    agent: Agent,
    addressing: Addressing,
    recent: RecentPeers,
    mtus: Mtus,
    ip: IpAddr,
    stats: Stats,
}

impl Umad {
    /// Opens the port that has the address `ip`. A wildcard opens the first active port.
    pub fn open(ip: IpAddr) -> io::Result<Self> {
        let ip = ip.to_canonical();
        let ports = Port::all()?;
        if ports.is_empty() {
            let why = "no umad device: this host needs an RDMA port and `modprobe ib_umad`; \
                       without them, use the UDP transport";
            return Err(io::Error::new(ErrorKind::NotFound, why));
        }
        let fits = |port: &&Port| match ip.is_unspecified() {
            true => port.is_active(),
            false => port.gid_index(ip.into()).is_some(),
        };
        let port = ports.iter().find(fits).ok_or_else(|| {
            let why = format!("{ip} is not an address of an active RDMA port: see `rdma link`");
            io::Error::new(ErrorKind::AddrNotAvailable, why)
        })?;
        Ok(Self { ip, ..Self::open_port(port)? })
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
            stats: Stats::default(),
        })
    }

    /// The port.
    pub fn port(&self) -> &Port {
        self.addressing.port()
    }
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
            let route = datagram.route();
            let Some(header) = self.addressing.header(route, now) else {
                self.lanes.note_loss(route, Unreachable::BadAddress);
                continue;
            };
            let record = Record::new(header, datagram.mad());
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
                Reading::Nothing => return Ok(taken),
            };
            match self.addressing.route(&record.header, now) {
                Some(mut route) => {
                    if route.is_roce() && mtu::is_req(&record.mad) {
                        route.max_mtu = self.mtus.along(&route);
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
            let why = "an IP address gives no path on InfiniBand: \
                       ask the subnet administrator, and connect by that path";
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        let mut route = source::route(self.ip, peer, 0)?;
        if !self.addressing.has_gid(route.local_gid) {
            let (port, local) = (self.port(), route.local_gid.ip());
            let why = format!(
                "{peer} is reached from {local}, which is not an address of {port}: \
                               open the transport on {local}, whose port it then takes"
            );
            return Err(io::Error::new(ErrorKind::AddrNotAvailable, why));
        }
        route.max_mtu = self.mtus.along(&route);
        Ok(route)
    }

    fn local_ip(&self) -> IpAddr {
        self.ip
    }

    fn serves(&self, ip: IpAddr) -> bool {
        // On InfiniBand an IP address belongs to IPoIB, of which the port knows nothing.
        !self.port().is_roce() || self.port().gid_index(Gid::from(ip)).is_some()
    }

    fn ca_guid(&self) -> Option<Guid> {
        Some(self.port().ca_guid())
    }

    fn stats(&self) -> Stats {
        Stats { send_errors: self.lanes.lost(), ..self.stats }
    }

    fn poll_unreachable(&mut self) -> Option<(Route, Unreachable)> {
        self.lanes.poll_unreachable()
    }
}
