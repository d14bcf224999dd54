//! RoCEv2 from an ordinary UDP socket.

mod receive;
mod send;
mod socket;
mod sys;

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use rdma_mad::{Datagram, Route, roce};

use self::receive::Receiver;
use self::send::Sender;
use crate::{Deliver, Stats, Transport, source};

/// How to open a [`Udp`] transport.
#[derive(Debug, Clone)]
#[must_use]
pub struct UdpOptions {
    port: u16,
    scope_id: u32,
    requests: usize,
    offload: bool,
    verify_icrc: bool,
}

impl Default for UdpOptions {
    fn default() -> Self {
        Self { port: roce::PORT, scope_id: 0, requests: 2048, offload: true, verify_icrc: true }
    }
}

impl UdpOptions {
    /// The defaults, which Linux peers need.
    pub fn new() -> Self {
        Self::default()
    }

    /// The port to bind and to send to, in place of 4791. 0 takes a free one.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// The index of the interface that link-local IPv6 addresses are on.
    pub fn scope_id(self, scope_id: u32) -> Self {
        Self { scope_id, ..self }
    }

    /// How many requests, from all peers together, the socket's buffers should have room for. The
    /// default is 2,048. Without `CAP_NET_ADMIN`, `net.core.rmem_max` caps the size.
    pub fn buffer_for(self, requests: usize) -> Self {
        Self { requests, ..self }
    }

    /// Whether to use segmentation offload and GRO where the kernel has them. The default is yes.
    pub fn offload(self, offload: bool) -> Self {
        Self { offload, ..self }
    }

    /// Whether to drop packets with a wrong ICRC. The default is yes; RoCE has no other checksum.
    pub fn verify_icrc(self, verify_icrc: bool) -> Self {
        Self { verify_icrc, ..self }
    }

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
