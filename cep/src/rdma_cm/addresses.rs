//! Which addresses a request is between.
//!
//! On RoCE the packet's addresses are better evidence than what the IP CM header claims. On
//! InfiniBand a request is for the port's GID, and also for the IP address in its header, if it has
//! one. A GID has the form of an IPv6 address.

use core::net::IpAddr;

use rdma_mad::{Mad, Route};

/// Whether a listener on `own` takes requests for `ip`. `0.0.0.0` takes IPv4, and `::` both versions.
pub(crate) fn covers(own: IpAddr, ip: IpAddr) -> bool {
    own == ip || (own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4()))
}

/// The local addresses that a received request asks for.
#[derive(Clone, Copy)]
pub(crate) struct Requested {
    ip: Option<IpAddr>,
    /// On InfiniBand.
    gid: Option<IpAddr>,
}

impl Requested {
    pub(crate) fn by(route: &Route, request: &Mad) -> Self {
        let local = Some(route.local_gid.ip());
        if route.is_roce() {
            return Self { ip: local, gid: None };
        }
        Self { ip: request.ip_pdata().ok().map(|(header, _)| header.destination()), gid: local }
    }

    /// Whether a listener on `own` takes it. With no IP version to go by, any wildcard does.
    pub(crate) fn is_for(self, own: IpAddr) -> bool {
        self.ip.map_or(own.is_unspecified(), |ip| covers(own, ip)) || self.gid == Some(own)
    }
}

/// Our address and the peer's, for a received request. A port that it does not tell is 0.
#[cfg(feature = "std")]
pub(crate) fn ends_of(route: &Route, request: &Mad) -> [core::net::SocketAddr; 2] {
    let header = request.ip_pdata().ok().map(|(header, _)| header);
    let named = request.get().map(|req: &rdma_mad::Req| req.primary_path().local_gid());
    let [local, peer] = match header {
        _ if route.is_roce() => [route.local_gid.ip(), route.remote_gid.ip()],
        Some(header) => [header.destination(), header.source().ip()],
        None => [route.local_gid.ip(), named.unwrap_or(route.remote_gid).ip()],
    };
    let port = request.requested_service().and_then(rdma_mad::ServiceId::port).unwrap_or(0);
    [(local, port).into(), (peer, header.map_or(0, |header| header.source().port())).into()]
}
