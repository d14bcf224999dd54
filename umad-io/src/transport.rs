//! What every transport offers.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use rdma_mad::sa::Subnet;
use rdma_mad::{Datagram, Guid, MAD_LEN, Route, Unreachable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// Takes each received MAD, with the route that answers it.
pub type Deliver<'a> = dyn FnMut(&Route, &[u8; MAD_LEN]) + 'a;

/// A lossy carrier of MADs. Its descriptor is readable when [`receive`](Self::receive) has work.
///
/// An error from `send` or `receive` means that the transport is dead. Trouble with one packet or
/// one peer is not an error: it is counted in [`Stats`], and the protocol's retries cover it.
pub trait Transport: AsFd + Send {
    /// Sends a batch without blocking, in order for each peer.
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()>;

    /// Delivers a bounded batch without blocking. Returns how many packets it took, dropped ones
    /// included; 0 means that none is waiting.
    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize>;

    /// The route to an IP address, or why there is none. It sends nothing. On InfiniBand the
    /// address is a GID, and the route is [unresolved](Route::unresolved).
    fn route(&mut self, peer: IpAddr) -> io::Result<Route>;

    /// The address that the transport was opened on, which may be a wildcard.
    fn local_ip(&self) -> IpAddr;

    /// Whether packets for `ip` can arrive here.
    fn serves(&self, ip: IpAddr) -> bool {
        ip == self.local_ip()
    }

    /// The adapter's GUID, if there is an adapter.
    fn ca_guid(&self) -> Option<Guid> {
        None
    }

    /// Where the local end of `route` is in the adapter's tables, as a QP's attributes name it.
    /// It is `None` if there is no adapter, or if the port lacks the GID or the partition.
    fn locate(&mut self, _route: &Route) -> Option<Location> {
        None
    }

    /// How the port stands now, if it is on InfiniBand. It is asked before each batch, so it must
    /// be cheap. Such a transport also carries the subnet administrator's MADs.
    fn subnet(&mut self) -> Option<Subnet> {
        None
    }

    /// For a recording: the IP packets that have crossed the wire since the last call, those that
    /// were dropped as damaged too, but not a data path's. The first call starts them, so it must be
    /// repeated after each send and receive. It is `None` if the transport does not see its packets.
    fn take_packets(&mut self) -> Option<Vec<Vec<u8>>> {
        None
    }

    /// What has been dropped so far.
    fn stats(&self) -> Stats {
        Stats::default()
    }

    /// The next report that a packet along a route was not delivered. Only the route's remote end
    /// is sure to be right. Ask after [`receive`](Self::receive); reports that are left are few,
    /// since the oldest are dropped.
    ///
    /// The first call starts the reports. From then on the descriptor may also show an error
    /// (`POLLERR`), which is work for `receive` too.
    fn poll_unreachable(&mut self) -> Option<(Route, Unreachable)> {
        None
    }

    /// Sleeps until there may be something to receive, a signal arrives, or `timeout` passes.
    fn wait(&self, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match poll(&mut [PollFd::new(&self.as_fd(), PollFlags::IN)], timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl<T: Transport + ?Sized> Transport for Box<T> {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        T::send(self, batch)
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        T::receive(self, deliver)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        T::route(self, peer)
    }

    fn local_ip(&self) -> IpAddr {
        T::local_ip(self)
    }

    fn serves(&self, ip: IpAddr) -> bool {
        T::serves(self, ip)
    }

    fn ca_guid(&self) -> Option<Guid> {
        T::ca_guid(self)
    }

    fn locate(&mut self, route: &Route) -> Option<Location> {
        T::locate(self, route)
    }

    fn subnet(&mut self) -> Option<Subnet> {
        T::subnet(self)
    }

    fn take_packets(&mut self) -> Option<Vec<Vec<u8>>> {
        T::take_packets(self)
    }

    fn stats(&self) -> Stats {
        T::stats(self)
    }

    fn poll_unreachable(&mut self) -> Option<(Route, Unreachable)> {
        T::poll_unreachable(self)
    }

    fn wait(&self, timeout: Option<Duration>) -> io::Result<()> {
        T::wait(self, timeout)
    }
}

/// The local end of a route, in the terms of `ibv_qp_attr` and `ibv_ah_attr`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The port's number in its device.
    pub port_num: u8,
    /// The local GID's place in the port's table.
    pub sgid_index: u8,
    /// The partition's place in the port's table.
    pub pkey_index: u16,
    /// The bits of the local LID that choose among the port's paths.
    pub src_path_bits: u8,
    /// On RoCE, the index of the network interface that has the local GID.
    pub interface: u32,
}

/// The packets that a transport dropped, or took for others than the CM.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Received packets that were neither a MAD for QP 1 nor a packet for another QP.
    pub malformed: u64,
    /// Received packets whose ICRC was wrong.
    pub bad_icrc: u64,
    /// MADs that the system would not send, as to a peer with no route.
    pub send_errors: u64,
    /// Received packets for a QP other than 0 and 1.
    pub data_packets: u64,
    /// ICMP messages that said a packet was not delivered.
    pub icmp_unreachable: u64,
}

/// The newest reports for [`Transport::poll_unreachable`].
#[derive(Debug, Default)]
pub(crate) struct Undelivered(VecDeque<(Route, Unreachable)>);

impl Undelivered {
    const MAX_LEN: usize = 256;

    pub(crate) fn push(&mut self, route: Route, why: Unreachable) {
        if self.0.len() == Self::MAX_LEN {
            self.0.pop_front();
        }
        self.0.push_back((route, why));
    }

    pub(crate) fn pop(&mut self) -> Option<(Route, Unreachable)> {
        self.0.pop_front()
    }
}
