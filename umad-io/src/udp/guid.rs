//! A GUID for a UDP socket, which has no adapter to give it one.

use std::net::SocketAddr;

use nix::ifaddrs::getifaddrs;
use rdma_mad::{Gid, Guid};

/// The GUID of the socket at `local`. No two sockets of a network share an address and a port, so those
/// make it. A wildcard or a link-local address is the same on many hosts, so a MAC goes in too.
pub(super) fn of_socket(local: SocketAddr) -> Guid {
    let gid = Gid::from(local.ip()).octets();
    let mut name = [&gid[..], &local.port().to_be_bytes()].concat();
    if local.ip().is_unspecified() || gid.starts_with(&[0xfe, 0x80]) {
        name.extend(first_mac().unwrap_or_default());
    }
    // This is FNV-1a, which unlike the standard hashers stays the same in every release.
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    let hash = name.iter().fold(0xcbf2_9ce4_8422_2325, mix);
    // The first byte marks it as a locally administered, individual EUI-64.
    Guid::new(2 << 56 | (hash ^ hash >> 56) & (u64::MAX >> 8))
}

/// The MAC of the interface that came first, since later ones, such as a container's, come and go.
fn first_mac() -> Option<[u8; 6]> {
    let links = getifaddrs().ok()?.filter_map(|it| it.address?.as_link_addr().copied());
    let macs = links.filter_map(|link| Some((link.ifindex(), link.addr()?)));
    macs.filter(|(_, mac)| *mac != [0; 6]).min().map(|(_, mac)| mac)
}
