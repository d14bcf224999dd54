//! Which addresses a request is between, and which listener's address takes it.
//!
//! On RoCE the packet's addresses are trusted over what the IP CM header claims. On InfiniBand a
//! request is for the port's GID, and also for the IP address in its header, if it has one. A GID
//! has the form of an IPv6 address.

use core::net::{IpAddr, SocketAddr};

use rdma_mad::{Gid, Mad, Req, Route, ServiceId};

/// Whether a listener on `own` takes requests for `ip`. `0.0.0.0` takes IPv4, and `::` both versions.
pub(crate) fn covers(own: IpAddr, ip: IpAddr) -> bool {
    own == ip || (own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4()))
}

/// The local addresses that a received request asks for.
#[derive(Debug, Clone, Copy)]
pub struct Requested {
    ip: Option<IpAddr>,
    /// The port's GID, on InfiniBand.
    gid: Option<IpAddr>,
}

impl Requested {
    /// Reads them from a REQ or a SIDR_REQ that came by `route`.
    pub fn by(route: &Route, request: &Mad) -> Self {
        let local = Some(route.local_gid.ip());
        if route.is_roce() {
            return Self { ip: local, gid: None };
        }
        Self { ip: request.ip_pdata().ok().map(|(header, _)| header.destination()), gid: local }
    }

    /// Whether a listener on `own` takes the request. If that names no IP version, any wildcard does.
    pub fn is_for(self, own: IpAddr) -> bool {
        self.ip.map_or(own.is_unspecified(), |ip| covers(own, ip)) || self.gid == Some(own)
    }
}

/// Our address and the peer's, for a received request. A port that the request does not tell is 0.
pub fn ends_of(route: &Route, request: &Mad) -> [SocketAddr; 2] {
    let named = request.get().map(|req: &Req| req.primary_path().local_gid());
    let [local, peer] = match request.ip_pdata() {
        _ if route.is_roce() => [route.local_gid.ip(), route.remote_gid.ip()],
        Ok((header, _)) => [header.destination(), header.source().ip()],
        Err(_) => [route.local_gid.ip(), named.unwrap_or(route.remote_gid).ip()],
    };
    let [source_port, port] = ports_of(request);
    [(local, port).into(), (peer, source_port).into()]
}

/// Our address and the peer's, for a request that we sent.
pub(crate) fn ends_of_own(route: &Route, request: &Mad) -> [SocketAddr; 2] {
    let named = request.get().map(|req: &Req| req.primary_path().remote_gid());
    let peer = named.filter(|_| route.remote_gid == Gid::NONE).unwrap_or(route.remote_gid);
    let [source_port, port] = ports_of(request);
    [(route.local_gid.ip(), source_port).into(), (peer.ip(), port).into()]
}

/// The sender's port, and the one that it asks for.
fn ports_of(request: &Mad) -> [u16; 2] {
    let source = request.ip_pdata().map_or(0, |(header, _)| header.source().port());
    [source, request.requested_service().and_then(ServiceId::port).unwrap_or(0)]
}
