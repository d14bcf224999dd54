//! What the device needs of the machine that it runs on.

use std::net::IpAddr;

use rdma_cep::mad::{Gid, Guid, Route};
use rdma_cep::{Instant, Manager};
use rustix::io::Result;

/// The port that the server owns.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Adapter {
    /// Zero if MADs travel by UDP, where there is no device.
    pub(crate) guid: Guid,
    pub(crate) port: u8,
    pub(crate) is_roce: bool,
    pub(crate) first_gid: Gid,
}

/// The local end of a route, in the port's tables.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Indexes {
    pub(crate) gid: u8,
    pub(crate) pkey: u16,
    pub(crate) path_bits: u8,
}

pub(crate) trait Host {
    /// The time, and the manager.
    fn manager(&mut self) -> (Instant, &mut Manager);

    fn adapter(&self) -> Adapter;

    /// `None` if the port lacks the route's local GID or its partition.
    fn locate(&mut self, route: &Route) -> Option<Indexes>;

    /// Whether any interface of the machine has `ip`.
    fn has_address(&mut self, ip: IpAddr) -> bool;

    /// The way to `peer`. ENODEV says that it is not by our port.
    fn route(&mut self, peer: IpAddr) -> Result<Route>;
}
