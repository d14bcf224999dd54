//! The socket CM: the same connections over TCP, compatible with uDAPL's scm provider.
//!
//! | File | Job |
//! |---|---|
//! | [`machine`] | One link's transitions, with no I/O |
//! | [`codec`] | The messages |
//! | [`link`] | One TCP connection, and what its two sides have offered |
//! | [`effects`] | Serving a link's socket, and carrying out its steps |
//! | [`tcp`] | Listening for TCP connections, and opening them |
//! | [`usage`] | Who holds how much of each limit |
//! | [`calls`] | The application's calls |

mod calls;
pub(crate) mod codec;
mod effects;
mod link;
mod machine;
#[cfg(test)]
mod model;
mod tcp;
mod usage;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use mio::net::TcpListener;
use mio::{Events, Poll};
use rdma_mad::{Gid, Lid, Mtu};
use slab::Slab;

use self::link::Link;
use self::usage::Usage;
use crate::driver::catch_up::CatchUp;
use crate::driver::clock::Clock;
use crate::manager::tables::timers::Timers;
use crate::values::cid::Serials;
use crate::{Cid, Config, Counters, Event, Instant};

/// The provider that exchanges QP parameters over TCP, as uDAPL's scm does. It works beside a
/// loaded `ib_cm` and a RoCE device, but talks only to other socket CMs.
///
/// The port of an address is the connection qualifier; the TCP port is 1,000 above it.
#[derive(Debug, Clone)]
#[must_use]
pub struct SocketCm {
    ip: IpAddr,
    gid: Option<Gid>,
    lid: Lid,
    mtu: Mtu,
}

impl SocketCm {
    /// The most bytes of private data in any of its messages.
    pub const MAX_PDATA: usize = codec::MAX_PDATA;

    /// Runs TCP on the local address `ip`, which may be a wildcard.
    pub fn new(ip: IpAddr) -> Self {
        Self { ip: ip.to_canonical(), gid: None, lid: Lid::NONE, mtu: Mtu::BYTES_1024 }
    }

    setters! {
        /// The GID of our QPs. Default each connection's local IP address, which suits RoCEv2.
        /// uDAPL sends from its first GID, so on Soft-RoCE it needs our link-local one.
        gid: Gid,
        /// The LID of our QPs, on InfiniBand.
        lid: Lid,
        /// The largest path MTU that we offer or accept. Default 1,024.
        mtu: Mtu,
    }
}

struct Listener {
    socket: TcpListener,
    takes_lookups: bool,
}

pub(in crate::endpoint) struct SocketBackend {
    settings: SocketCm,
    config: Config,
    clock: Clock,
    catch_up: CatchUp,
    poll: Poll,
    ready: Events,
    serials: Serials,
    counters: Counters,

    links: Slab<Link>,
    listeners: BTreeMap<Cid, Listener>,
    usage: Usage,
    timers: Timers,
    events: VecDeque<Event>,
    /// When to try the listeners again, if one of them left connections in the kernel's queue.
    accept_again: Option<Instant>,
    /// The next slot to close, once a shutdown has begun.
    shutdown_at: Option<usize>,
}

impl SocketBackend {
    pub(in crate::endpoint) fn new(settings: SocketCm, config: Config) -> io::Result<Self> {
        std::net::UdpSocket::bind((settings.ip, 0)).map_err(|error| {
            let why = std::format!(
                "cannot use {} ({error}): choose an address of this host",
                settings.ip
            );
            io::Error::new(error.kind(), why)
        })?;
        Ok(Self {
            settings,
            config,
            clock: Clock::new(),
            catch_up: CatchUp::default(),
            poll: Poll::new()?,
            ready: Events::with_capacity(256),
            serials: Serials::default(),
            counters: Counters::default(),
            links: Slab::new(),
            listeners: BTreeMap::new(),
            usage: Usage::default(),
            timers: Timers::default(),
            events: VecDeque::new(),
            accept_again: None,
            shutdown_at: None,
        })
    }
}

/// It is readable when some socket is ready.
impl AsFd for SocketBackend {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poll.registry().as_fd()
    }
}
