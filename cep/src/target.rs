//! Where a request goes.

use core::net::SocketAddr;

use rdma_mad::{FlowLabel, IpCmHeader, Kind, Lid, Mad, PKey, Path, Route, ServiceId, TooLong};

pub(crate) const ROCE_HOP_LIMIT: u8 = 64;

/// A service on a peer, and the path to it.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Target {
    pub(crate) service: ServiceId,
    pub(crate) route: Route,
    pub(crate) path: Path,
    pub(crate) ip_header: Option<IpCmHeader>,
}

impl Target {
    /// An rdma_cm listener for connections, over RoCEv2. `source` is our address, with any port.
    #[inline]
    pub fn tcp(source: SocketAddr, destination: SocketAddr) -> Self {
        Self::ip(source, destination, ServiceId::tcp(destination.port()))
    }

    /// An rdma_cm listener for look-ups, over RoCEv2.
    pub fn udp(source: SocketAddr, destination: SocketAddr) -> Self {
        Self::ip(source, destination, ServiceId::udp(destination.port()))
    }

    #[inline]
    fn ip(source: SocketAddr, destination: SocketAddr, service: ServiceId) -> Self {
        let mut target = Self::roce(Route::ip(source.ip(), destination.ip()), service);
        if let SocketAddr::V6(source) = source {
            target.route.scope_id = source.scope_id();
        }
        // As in Linux, so that connections between two hosts spread over equal-cost paths.
        let label = 31 * u32::from(source.port()) + u32::from(destination.port());
        target.path.set_flow_label(FlowLabel::masked(label));
        target.ip_header(IpCmHeader::new(source, destination.ip()))
    }

    /// A bare service ID, over RoCEv2.
    #[inline]
    pub fn roce(route: Route, service: ServiceId) -> Self {
        let mut path = Path::default();
        path.set_local_gid(route.local_gid)
            .set_remote_gid(route.remote_gid)
            .set_local_lid(Lid::PERMISSIVE)
            .set_remote_lid(Lid::PERMISSIVE)
            .set_hop_limit(ROCE_HOP_LIMIT);
        Self { service, route, path, ip_header: None }
    }

    /// A bare service ID, at the end of a path that the subnet administrator gave.
    pub fn infiniband(mut path: Path, pkey: PKey, service: ServiceId) -> Self {
        let route = Route::infiniband(&path, pkey);
        path.set_subnet_local(path.hop_limit() <= 1);
        if !path.subnet_local() {
            // Our subnet's LIDs mean nothing in the peer's.
            path.set_local_lid(Lid::PERMISSIVE).set_remote_lid(Lid::PERMISSIVE);
        }
        Self { service, route, path, ip_header: None }
    }

    setters! {
        /// Begins the private data with an IP CM header, as an rdma_cm listener requires.
        ip_header: IpCmHeader,
    }

    /// Fills the private data of a request: the IP CM header if there is one, then `data`.
    #[inline]
    pub(crate) fn write_pdata(&self, request: &mut Mad, data: &[u8]) -> Result<(), TooLong> {
        let Some(header) = &self.ip_header else {
            return request.set_pdata(data).map(drop);
        };
        let kind = request.kind();
        TooLong::check_pdata(kind, data, kind.pdata_len() - IpCmHeader::LEN)?;
        let mut field = [0; Kind::SidrReq.pdata_len()];
        field[..IpCmHeader::LEN].copy_from_slice(header.as_bytes());
        field[IpCmHeader::LEN..][..data.len()].copy_from_slice(data);
        request.set_pdata(&field[..kind.pdata_len()]).map(drop)
    }
}
