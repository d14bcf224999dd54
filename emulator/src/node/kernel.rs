//! What a host on a real network asks of the kernel: routes, links and multicast groups.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Instant;

use rdma_cep::rdma_cm::RouteCache;
use rustix::io::{Errno, Result};

use super::routing::{self, ADDRESSES, LINKS_AND_NEIGHBOURS, Link, Notice, Routing};
use crate::ucma::host::{IpRoute, RouteQuery};

/// Each joined group takes a socket.
const MAX_GROUPS: usize = 64;

pub(super) struct Kernel {
    pub(super) routing: Routing,
    pub(super) routes: RouteCache<RouteQuery, IpRoute>,
    links: RouteCache<u32, Link>,
    /// The socket that holds each membership, and how many IDs share it.
    groups: HashMap<(u32, Ipv4Addr), (UdpSocket, usize)>,
}

impl Kernel {
    pub(super) fn open() -> io::Result<Self> {
        let routing = Routing::open(LINKS_AND_NEIGHBOURS | ADDRESSES)?;
        Ok(Self {
            routing,
            routes: RouteCache::default(),
            links: RouteCache::default(),
            groups: HashMap::new(),
        })
    }

    /// The next change that the kernel has announced, after which nothing that was cached holds.
    pub(super) fn next_notice(&mut self) -> Option<Notice> {
        let notice = self.routing.next_notice()?;
        self.routes = RouteCache::default();
        self.links = RouteCache::default();
        Some(notice)
    }

    pub(super) fn link(&mut self, interface: u32) -> Result<Link> {
        let now = Instant::now();
        if let Some((link, true)) = self.links.get(now, interface) {
            return Ok(link);
        }
        let link = self.routing.link(interface)?;
        self.links.insert(now, interface, link);
        Ok(link)
    }

    pub(super) fn join_group(&mut self, interface: u32, group: Ipv4Addr) -> Result<()> {
        if let Some((_, members)) = self.groups.get_mut(&(interface, group)) {
            *members += 1;
        } else if self.groups.len() < MAX_GROUPS {
            self.groups.insert((interface, group), (routing::member_of(interface, group)?, 1));
        } else {
            return Err(Errno::NOBUFS);
        }
        Ok(())
    }

    pub(super) fn leave_group(&mut self, interface: u32, group: Ipv4Addr) {
        if let Some((socket, members @ 2..)) = self.groups.remove(&(interface, group)) {
            self.groups.insert((interface, group), (socket, members - 1));
        }
    }
}
