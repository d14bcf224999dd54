//! Which IP addresses a request is between.
//!
//! On RoCE the packet's addresses are better evidence than what the IP CM header claims. On
//! InfiniBand the packet has none, and the header is all there is.

use core::net::IpAddr;

use rdma_mad::{Mad, Route};

/// Whether a listener on `own` takes requests for `ip`. `0.0.0.0` takes IPv4, and `::` both versions.
pub(crate) fn covers(own: IpAddr, ip: IpAddr) -> bool {
    own == ip || (own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4()))
}

/// The local address that a received request asks for.
pub(crate) fn requested_ip(route: &Route, request: &Mad) -> IpAddr {
    match request.ip_pdata() {
        Ok((header, _)) if !route.is_roce() => header.destination(),
        _ => route.local_gid.ip(),
    }
}

/// Our address and the peer's, if the received request is for an IP service.
#[cfg(feature = "std")]
pub(crate) fn ends_of(route: &Route, request: &Mad) -> Option<[core::net::SocketAddr; 2]> {
    let (claimed, port) =
        (request.ip_pdata().ok()?.0.source(), request.requested_service()?.port()?);
    let peer = if route.is_roce() { route.remote_gid.ip() } else { claimed.ip() };
    Some([(requested_ip(route, request), port).into(), (peer, claimed.port()).into()])
}
