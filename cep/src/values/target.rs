//! Where a request goes.

use core::net::SocketAddr;

use rdma_mad::sa::PathRecord;
use rdma_mad::{
    FlowLabel, Gid, IpCmHeader, Kind, Lid, Mad, Mtu, PKey, Path, Route, ServiceId, TimeExponent,
    TooLong,
};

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
    /// What a request offers, unless its parameters say otherwise.
    pub(crate) mtu: Mtu,
    pub(crate) packet_life: TimeExponent,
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
        target.path.set_flow_label(FlowLabel::of_ports(source.port(), destination.port()));
        target.ip_header(IpCmHeader::new(source, destination.ip()))
    }

    /// A bare service ID, over RoCEv2, in the class of `route`.
    #[inline]
    pub fn roce(route: Route, service: ServiceId) -> Self {
        let mut path = route.path();
        path.set_local_lid(Lid::PERMISSIVE).set_remote_lid(Lid::PERMISSIVE);
        Self::new(route, *path.set_hop_limit(ROCE_HOP_LIMIT), service)
    }

    /// A bare service ID, at the InfiniBand port `peer`. The manager asks the subnet administrator
    /// for the path from `local`, and a failure ends with [`Outcome::NoPath`](crate::Outcome::NoPath).
    ///
    /// The request has no IP CM header, as with Linux's AF_IB. Linux takes such a request only if
    /// its private data begins with a zero byte.
    pub fn gid(local: Gid, peer: Gid, pkey: PKey, service: ServiceId) -> Self {
        let route = Route::unresolved(local, peer, pkey);
        Self::new(route, route.path(), service)
    }

    /// A bare service ID, at the end of a path that the subnet administrator gave. A record
    /// with the permissive LID or none, as Linux makes on RoCE, is a RoCEv2 path between its GIDs.
    pub fn path(record: &PathRecord, service: ServiceId) -> Self {
        let target = if [Lid::NONE, Lid::PERMISSIVE].contains(&record.remote_lid()) {
            let mut route = Route::ip(record.local_gid().ip(), record.remote_gid().ip());
            route.pkey = record.pkey();
            Self::roce(route.in_class_of(&record.path()), service)
        } else {
            Self::infiniband(record.path(), record.pkey(), service)
        };
        let target = target.max_mtu(Some(record.mtu()));
        Self { mtu: record.mtu(), packet_life: record.packet_life(), ..target }
    }

    /// The same, for a path whose MTU and packet life time the request's parameters give.
    pub fn infiniband(path: Path, pkey: PKey, service: ServiceId) -> Self {
        Self::new(Route::infiniband(&path, pkey), on_infiniband(path), service)
    }

    /// An rdma_cm port at the end of a `route` that a transport gave: by [`ip`](Self::ip) on RoCE,
    /// where `source_port` labels the connection, and by [`gid`](Self::gid) on InfiniBand.
    #[inline]
    pub fn along(route: &Route, source_port: u16, port: u16) -> Self {
        if !route.is_roce() {
            let target =
                Self::gid(route.local_gid, route.remote_gid, route.pkey, ServiceId::default());
            return Self { service: Service::Port(port), ..target };
        }
        let mut source = SocketAddr::new(route.local_gid.ip(), source_port);
        if let SocketAddr::V6(source) = &mut source {
            source.set_scope_id(route.scope_id);
        }
        Self::ip(source, (route.remote_gid.ip(), port).into()).max_mtu(route.max_mtu)
    }

    #[inline]
    fn new(route: Route, path: Path, service: ServiceId) -> Self {
        let (mtu, packet_life) = (Mtu::BYTES_1024, TimeExponent::masked(16));
        Self { service: Service::Id(service), route, path, mtu, packet_life, ip_header: None }
    }

    #[inline]
    pub(crate) fn needs_path(&self) -> bool {
        self.route.remote_lid == Lid::PERMISSIVE
    }

    /// Asks for this service ID, in place of the one that follows from the port and the type of QP.
    pub fn service(self, service: ServiceId) -> Self {
        Self { service: Service::Id(service), ..self }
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

    /// Fails if `data` does not fit a `request` to this target, after its IP CM header.
    pub(crate) fn check_pdata(&self, request: Kind, data: &[u8]) -> Result<(), TooLong> {
        let header_len = self.ip_header.map_or(0, |_| IpCmHeader::LEN);
        TooLong::check_pdata(request, data, request.pdata_len() - header_len)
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

/// An InfiniBand path as a REQ carries it.
pub(crate) fn on_infiniband(mut path: Path) -> Path {
    path.set_subnet_local(path.hop_limit() <= 1);
    if !path.subnet_local() {
        // Our subnet's LIDs mean nothing in the peer's.
        path.set_local_lid(Lid::PERMISSIVE).set_remote_lid(Lid::PERMISSIVE);
    }
    path
}
