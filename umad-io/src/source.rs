//! Which local address faces a peer.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use nix::ifaddrs::getifaddrs;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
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
    let unbound = local.is_unspecified();
    let source = match probe(local, peer, scope).and_then(|probe| probe.local_addr()) {
        Ok(source) => source.ip(),
        Err(error) if unbound || is_about_addresses(&error) => {
            return Err(explain(&error, local, peer));
        }
        // A lack of descriptors, say, is no reason why the transport's own socket should fail.
        Err(_) => local,
    };
    let mut route = Route::ip(source, peer);
    route.scope_id = scope_of(scoped(peer, 0, scope));
    Ok(route)
}

pub(crate) fn scope_of(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}

/// A socket that is connected to `peer`. That consults the routing table, and sends nothing.
pub(crate) fn probe(local: IpAddr, peer: IpAddr, scope: u32) -> io::Result<UdpSocket> {
    let is_dual = local.is_unspecified() && peer.is_ipv4();
    let probe = UdpSocket::bind(scoped(
        if is_dual { Ipv4Addr::UNSPECIFIED.into() } else { local },
        0,
        scope,
    ))?;
    probe.connect(scoped(peer, roce::PORT, scope))?;
    Ok(probe)
}

fn is_about_addresses(error: &io::Error) -> bool {
    use ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkDown, NetworkUnreachable};
    matches!(error.kind(), AddrNotAvailable | HostUnreachable | NetworkDown | NetworkUnreachable)
}

fn explain(error: &io::Error, local: IpAddr, peer: IpAddr) -> io::Error {
    let why = match link_that_is_down(local, peer) {
        Some(name) => format!("no route to {peer}: the link {name} is down, so see `ip link`"),
        None if error.kind() == ErrorKind::AddrNotAvailable && !local.is_unspecified() => {
            format!("{local} is not an address of this host any more: see `ip address`")
        }
        None if matches!(peer, IpAddr::V6(ip) if ip.is_unicast_link_local()) => format!(
            "no route to {peer} ({error}): name its interface, as in {peer}%eth0, or for an InfiniBand GID use umad"
        ),
        None => format!("no route to {peer} ({error}): check `ip route`"),
    };
    io::Error::new(error.kind(), why)
}

/// An interface that is down, and has the address `local` or the subnet of `peer`.
fn link_that_is_down(local: IpAddr, peer: IpAddr) -> Option<String> {
    let bits = |ip: IpAddr| match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let ip_of = |address: Option<SockaddrStorage>| {
        let ipv4 = address?.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        ipv4.or(address?.as_sockaddr_in6().map(|address| address.ip().into()))
    };
    getifaddrs().ok()?.find_map(|link| {
        let (ip, mask) = (ip_of(link.address)?, ip_of(link.netmask)?);
        let faces_peer =
            ip.is_ipv4() == peer.is_ipv4() && (bits(ip) ^ bits(peer)) & bits(mask) == 0;
        let is_down = !link.flags.contains(InterfaceFlags::IFF_RUNNING);
        (is_down && (ip == local || faces_peer)).then_some(link.interface_name)
    })
}
