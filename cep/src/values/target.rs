//! Where a request goes.

use core::net::SocketAddr;

use rdma_mad::{IpCmHeader, Lid, Mad, Mtu, PKey, Path, Route, ServiceId, TooLong};

use crate::rdma_cm;

pub(crate) const ROCE_HOP_LIMIT: u8 = 64;

#[derive(Debug, Clone, Copy)]
enum Service {
    /// An rdma_cm port, whose port space follows from the kind of request.
    Port(u16),
    Id(ServiceId),
}

/// A service on a peer, and the path to it.
#[derive(Debug, Clone)]
#[must_use]
pub struct Target {
    service: Service,
    pub(crate) route: Route,
    pub(crate) path: Path,
    pub(crate) ip_header: Option<IpCmHeader>,
}

impl Target {
    /// An rdma_cm port, over RoCEv2. `source` is our address, with any port. As in librdmacm, an RC
    /// connect goes to the TCP port space, UC and XRC to IB's, and a look-up to UDP's.
    #[inline]
    pub fn ip(source: SocketAddr, destination: SocketAddr) -> Self {
        let mut target = Self::roce(Route::ip(source.ip(), destination.ip()), ServiceId::default());
        target.service = Service::Port(destination.port());
        if let SocketAddr::V6(source) = source {
            target.route.scope_id = source.scope_id();
        }
        target.path.set_flow_label(rdma_cm::flow_label(source.port(), destination.port()));
        target.ip_header(IpCmHeader::new(source, destination.ip()))
    }

    /// A bare service ID, over RoCEv2, in the class of `route`.
    #[inline]
    pub fn roce(route: Route, service: ServiceId) -> Self {
        let mut path = Path::default();
        path.set_local_gid(route.local_gid)
            .set_remote_gid(route.remote_gid)
            .set_local_lid(Lid::PERMISSIVE)
            .set_remote_lid(Lid::PERMISSIVE)
            .set_traffic_class(route.traffic_class)
            .set_flow_label(route.flow_label)
            .set_service_level(route.service_level)
            .set_hop_limit(ROCE_HOP_LIMIT);
        Self { service: Service::Id(service), route, path, ip_header: None }
    }

    /// A bare service ID, at the end of a path that the subnet administrator gave.
    pub fn infiniband(mut path: Path, pkey: PKey, service: ServiceId) -> Self {
        let route = Route::infiniband(&path, pkey);
        path.set_subnet_local(path.hop_limit() <= 1);
        if !path.subnet_local() {
            // Our subnet's LIDs mean nothing in the peer's.
            path.set_local_lid(Lid::PERMISSIVE).set_remote_lid(Lid::PERMISSIVE);
        }
        Self { service: Service::Id(service), route, path, ip_header: None }
    }

    /// Offers no path MTU above `mtu`, which is the `max_mtu` of the route that a transport gives.
    pub fn max_mtu(mut self, mtu: Option<Mtu>) -> Self {
        self.route.max_mtu = mtu;
        self
    }

    setters! {
        /// Begins the private data with an IP CM header, as an rdma_cm listener requires.
        ip_header: IpCmHeader,
    }

    /// The service ID, where `in_port_space` gives that of a port.
    #[inline]
    pub(crate) fn service_id(&self, in_port_space: fn(u16) -> ServiceId) -> ServiceId {
        match self.service {
            Service::Port(port) => in_port_space(port),
            Service::Id(id) => id,
        }
    }

    /// Fills the private data of a request: the IP CM header if there is one, then `data`.
    #[inline]
    pub(crate) fn write_pdata(&self, request: &mut Mad, data: &[u8]) -> Result<(), TooLong> {
        match &self.ip_header {
            Some(header) => request.set_ip_pdata(header, data).map(drop),
            None => request.set_pdata(data).map(drop),
        }
    }
}
