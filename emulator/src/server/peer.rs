//! Who is at the other end of a Unix socket.

use std::os::fd::{AsFd, AsRawFd};
use std::{fs, io};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use crate::allowance::Owner;

const CAP_NET_BIND_SERVICE: u64 = 1 << 10;

/// `own_network` is the server's namespace, if that is to be told from others.
pub(super) fn owner(socket: &impl AsFd, own_network: Option<u64>) -> io::Result<Owner> {
    let peer = getsockopt(socket, PeerCredentials)?;
    Ok(Owner {
        pid: peer.pid(),
        user: peer.uid(),
        is_privileged: peer.uid() == 0 || may_bind_low_ports(peer.pid()).unwrap_or(false),
        foreign_network: own_network
            .and_then(|own| network_of(socket).filter(|theirs| *theirs != own)),
    })
}

/// The network namespace of a socket, which for an accepted one is the client's. Linux tells it since 5.14.
#[allow(unsafe_code, reason = "no crate wraps this option")]
pub(super) fn network_of(socket: &impl AsFd) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let (fd, mut cookie, mut len) = (socket.as_fd().as_raw_fd(), 0u64, 8);
    // SAFETY: the option's value has this length.
    let result = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &mut len)
    };
    (result == 0).then_some(cookie)
}

/// Only an ambient capability counts, as systemd grants it. Any other could belong to a program that
/// the client has executed since it connected. And one in a namespace of its own is free to all.
fn may_bind_low_ports(pid: i32) -> Option<bool> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let ambient = status.lines().find_map(|line| line.strip_prefix("CapAmb:"))?;
    let users = |process: &str| fs::read(format!("/proc/{process}/uid_map")).ok();
    let has_it = u64::from_str_radix(ambient.trim(), 16).ok()? & CAP_NET_BIND_SERVICE != 0;
    Some(has_it && users(&pid.to_string())? == users("self")?)
}
