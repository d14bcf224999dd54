//! Opening a socket whose packets have a predictable ICRC.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};

use rustix::io::Errno;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::options::UdpOptions;
use super::sys::{self, Flag};

/// The kernel charges a lone datagram about 1 KiB, and each request may have an RTU beside it.
const BYTES_PER_REQUEST: usize = 2048;
const MAX_BUFFER: usize = 256 << 20;

pub(super) fn open(address: SocketAddr, options: &UdpOptions) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, flags, None)?;

    // The ICRC covers the IPv4 identification and flags. An unconnected socket that never
    // fragments sends identification 0, with "don't fragment" set.
    sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;
    // An IPv6 socket needs this too, for its IPv4 peers.
    sys::enable(&socket, Flag::TosV4)?;
    if address.is_ipv6() {
        sys::enable(&socket, Flag::TrafficClassV6)?;
        sockopt::set_ipv6_v6only(&socket, false)?;
        sys::enable(&socket, Flag::ZeroChecksumV6)?;
    }
    if address.ip().is_unspecified() {
        sys::enable(
            &socket,
            if address.is_ipv4() { Flag::PacketInfoV4 } else { Flag::PacketInfoV6 },
        )?;
    }
    if options.offload {
        // Without GRO, datagrams only arrive one at a time.
        let _ = sys::enable(&socket, Flag::Gro);
    }
    let size = options.requests.max(128).saturating_mul(BYTES_PER_REQUEST).min(MAX_BUFFER);
    sockopt::set_socket_recv_buffer_size_force(&socket, size)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, size))?;
    sockopt::set_socket_send_buffer_size(&socket, size)?;

    rustix::net::bind(&socket, &address).map_err(|errno| explain(errno, address))?;
    Ok(socket.into())
}

fn explain(errno: Errno, address: SocketAddr) -> io::Error {
    let (ip, port) = (address.ip(), address.port());
    let (kind, message) = match errno {
        Errno::ADDRINUSE => (
            ErrorKind::AddrInUse,
            format!(
                "UDP port {port} is taken on {ip}, by another program or by the rdma_rxe module: \
                 stop it, or use another address or another transport"
            ),
        ),
        Errno::ADDRNOTAVAIL => (
            ErrorKind::AddrNotAvailable,
            format!("{ip} is not an address of this host: choose one that `ip address` lists"),
        ),
        Errno::ACCESS => (
            ErrorKind::PermissionDenied,
            format!("no permission to bind UDP port {port}: choose a port above 1023"),
        ),
        Errno::INVAL if address.is_ipv6() => (
            ErrorKind::InvalidInput,
            format!("cannot bind {ip}: a link-local address needs its interface's scope ID"),
        ),
        _ => (errno.kind(), format!("cannot bind {address}: {errno}")),
    };
    io::Error::new(kind, message)
}
