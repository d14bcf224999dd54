//! Which local address faces a peer.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use rdma_mad::{Route, roce};

/// `ip` as a socket address, in the interface `scope` if it is link-local.
pub(crate) fn scoped(ip: IpAddr, port: u16, scope: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => {
            SocketAddrV6::new(ip, port, 0, scope).into()
        }
        ip => SocketAddr::new(ip, port),
    }
}

/// The route from `local` to `peer`. The routing table picks the source if `local` is a wildcard.
pub(crate) fn route(local: IpAddr, peer: IpAddr, scope: u32) -> io::Result<Route> {
    let peer = peer.to_canonical();
    let refuse = |why: String| Err(io::Error::new(ErrorKind::InvalidInput, why));
    if peer.is_unspecified() || peer.is_multicast() {
        return refuse(format!("{peer} is not the address of one host: name the peer's own"));
    }
    if local.is_ipv4() != peer.is_ipv4() && local != Ipv6Addr::UNSPECIFIED {
        return refuse(format!("{local} cannot reach {peer}: use one IP version for both"));
    }
    let from = |local| {
        let mut route = Route::ip(local, peer);
        if let SocketAddr::V6(peer) = scoped(peer, 0, scope) {
            route.scope_id = peer.scope_id();
        }
        route
    };
    if !local.is_unspecified() {
        return Ok(from(local));
    }
    let any = if peer.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { local };
    // Connecting a UDP socket consults the routing table, and sends nothing.
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect(scoped(peer, roce::PORT, scope)).map_err(|error| {
        io::Error::new(error.kind(), format!("no route to {peer} ({error}): check `ip route`"))
    })?;
    Ok(from(probe.local_addr()?.ip()))
}
