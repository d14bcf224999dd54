//! RoCEv2 from an ordinary UDP socket.

mod options;
mod receive;
mod send;
mod socket;
mod sys;

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use rdma_mad::{Datagram, Route};

pub use self::options::UdpOptions;
use self::receive::Receiver;
use self::send::Sender;
use crate::{Deliver, Stats, Transport, source};

impl UdpOptions {
    /// Opens the transport on a local address. `0.0.0.0` takes all IPv4 addresses, and `::` all of
    /// both versions.
    pub fn bind(&self, ip: IpAddr) -> io::Result<Udp> {
        let socket =
            socket::open(source::scoped(ip.to_canonical(), self.port, self.scope_id), self)?;
        let local = socket.local_addr()?;
        Ok(Udp {
            sender: Sender::new(&socket, local, self.clone()),
            receiver: Receiver::new(local, self.verify_icrc),
            scope_id: self.scope_id,
            socket,
            local,
            stats: Stats::default(),
        })
    }
}

/// The RoCEv2 transport that needs no RDMA device, no kernel module and no privilege.
/// It carries QP 1 only.
#[derive(Debug)]
pub struct Udp {
    socket: UdpSocket,
    local: SocketAddr,
    scope_id: u32,
    sender: Sender,
    receiver: Receiver,
    stats: Stats,
}

impl Udp {
    /// Opens port 4791 of a local address, with the default [`UdpOptions`].
    pub fn bind(ip: IpAddr) -> io::Result<Self> {
        UdpOptions::new().bind(ip)
    }

    /// The socket's address. Peers are expected on the same port.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Transport for Udp {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        self.stats.send_errors += self.sender.send(&self.socket, batch);
        Ok(())
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        self.receiver.receive(&self.socket, &mut self.stats, deliver)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        source::route(self.local.ip(), peer, self.scope_id)
    }

    fn local_ip(&self) -> IpAddr {
        self.local.ip()
    }

    fn serves(&self, ip: IpAddr) -> bool {
        let family = self.local.is_ipv6() || ip.is_ipv4();
        let is_local = || UdpSocket::bind(source::scoped(ip, 0, self.scope_id)).is_ok();
        ip == self.local.ip() || (self.local.ip().is_unspecified() && family && is_local())
    }

    fn stats(&self) -> Stats {
        self.stats
    }
}
