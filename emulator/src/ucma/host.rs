//! What the device needs of the machine that it runs on.

use std::net::{IpAddr, Ipv4Addr};

use rdma_cep::mad::{Gid, Guid, Route, ServiceLevel};
use rdma_cep::transport::Location;
use rdma_cep::{Instant, Manager};
use rustix::io::Result;

/// The server's name for an adapter. An adapter that goes and returns gets a new one.
pub type AdapterKey = u32;

/// A resolution, which can be made to fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    Address,
    Route,
}

/// An Ethernet address.
pub type Mac = [u8; 6];

/// A port that the server owns, with its own manager.
#[derive(Debug, Clone, Copy)]
pub struct Adapter {
    pub key: AdapterKey,
    /// Zero if MADs travel by UDP, and there is no device for QPs.
    pub guid: Guid,
    /// The kernel's number for the device, which tells apart two that have one GUID.
    pub device_index: Option<u32>,
    pub port: u8,
    pub is_roce: bool,
    pub first_gid: Gid,
    /// The type of service of an ID whose program sets none.
    pub default_tos: u8,
}

/// A question for the routing table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RouteQuery {
    pub source: Option<IpAddr>,
    pub peer: IpAddr,
    /// The interface to leave by, or 0 for any.
    pub interface: u32,
}

/// The routing table's answer.
#[derive(Debug, Clone, Copy)]
pub struct IpRoute {
    pub route: Route,
    /// The interface that it leaves by, or 0 if any adapter that has the source will do.
    pub interface: u32,
    pub next_hop: NextHop,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextHop {
    /// The neighbour has been asked for its Ethernet address, and has not answered yet.
    Unresolved,
    /// Packets can leave. This has the peer's own address, if the peer is a neighbour.
    Resolved(Option<Mac>),
}

pub trait Host {
    /// The time by which programs' timeouts are counted.
    fn now(&self) -> Instant;

    /// An adapter's manager, and the time to give it.
    fn manager(&mut self, adapter: AdapterKey) -> (Instant, &mut Manager);

    /// `None` if the adapter lacks the route's local GID or its partition.
    fn locate(&mut self, adapter: AdapterKey, route: &Route) -> Option<Location>;

    /// Whether any interface of the machine has `ip`.
    fn has_address(&mut self, ip: IpAddr) -> bool;

    /// Whether another host of a cluster has `ip`, though it is in loopback's range.
    fn is_of_another_host(&self, _ip: IpAddr) -> bool {
        false
    }

    fn route(&mut self, query: RouteQuery) -> Result<IpRoute>;

    /// An interface's Ethernet address.
    fn mac(&mut self, _interface: u32) -> Option<Mac> {
        None
    }

    /// The priority that an interface's VLAN tags give to a type of service.
    fn service_level(&mut self, interface: u32, tos: u8) -> ServiceLevel;

    /// Tells an interface's switch that it wants the group, until as many leaves as joins have followed.
    fn join_group(&mut self, interface: u32, group: Ipv4Addr) -> Result<()>;

    fn leave_group(&mut self, interface: u32, group: Ipv4Addr);

    /// Whether steps are counted, so that some can be made to fail.
    fn has_faults(&self) -> bool {
        false
    }

    /// Whether the life of each ID is watched.
    fn is_strict(&self) -> bool {
        false
    }

    /// Whether this resolution, by an ID that may be on an adapter, is to fail on purpose.
    fn injects(&mut self, _resolution: Resolution, _adapter: Option<AdapterKey>) -> bool {
        false
    }
}
