//! RoCEv2 from an ordinary UDP socket.

mod data;
mod guid;
mod icmp;
mod options;
mod packet_log;
mod receive;
mod send;
mod socket;
mod sys;

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::{io, mem};

use rdma_mad::roce::DataPacket;
use rdma_mad::{Datagram, Guid, Route, Unreachable};

pub use self::data::DataSender;
pub use self::options::UdpOptions;
use self::receive::Receiver;
use self::send::Sender;
use crate::transport::Undelivered;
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
            receiver: Receiver::new(local, self),
            scope_id: self.scope_id,
            socket: Arc::new(socket),
            local,
            stats: Stats::default(),
            undelivered: Undelivered::default(),
            hears_icmp: false,
            guid: self.lasting_guid.then(|| guid::of_socket(local)),
        })
    }
}

/// The RoCEv2 transport that needs no RDMA device, no kernel module and no privilege.
///
/// It takes the whole of its port, so a data path on the same address shares it, through
/// [`on_data`](Self::on_data) and [`data_sender`](Self::data_sender).
#[derive(Debug)]
pub struct Udp {
    socket: Arc<UdpSocket>,
    local: SocketAddr,
    scope_id: u32,
    sender: Sender,
    receiver: Receiver,
    stats: Stats,
    undelivered: Undelivered,
    hears_icmp: bool,
    guid: Option<Guid>,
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

    /// Gives `handler` each packet for a QP other than 0 and 1, where it lies in the receive buffer,
    /// once its ICRC is checked. Without a handler they are only counted.
    ///
    /// It runs on the thread that receives, so the CM waits for it. It may send with a
    /// [`DataSender`], but must not wait on an endpoint that owns this transport, or make it
    /// listen or connect.
    pub fn on_data(&mut self, mut handler: impl FnMut(&Route, &DataPacket<'_>) + Send + 'static) {
        self.on_data_with_port(move |route, _, packet| handler(route, packet));
    }

    /// The same, where `handler` is also given the UDP port that each packet came from.
    pub fn on_data_with_port(
        &mut self,
        handler: impl FnMut(&Route, u16, &DataPacket<'_>) + Send + 'static,
    ) {
        self.receiver.sorter.handler = Mutex::new(Some(Box::new(handler)));
    }

    /// A way to send a data path's packets from this socket. It does not keep the port open.
    pub fn data_sender(&self) -> DataSender {
        DataSender {
            socket: Arc::downgrade(&self.socket),
            local: self.local,
            scope_id: self.scope_id,
            offload: self.sender.offload,
        }
    }
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Transport for Udp {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        self.stats.send_errors += self.sender.send(&self.socket, batch, &mut self.undelivered);
        Ok(())
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        self.receiver.receive(&self.socket, &mut self.stats, &mut self.undelivered, deliver)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        let mut route = source::route(self.local.ip(), peer, self.scope_id)?;
        route.max_mtu = self.receiver.sorter.mtus.along(&route);
        Ok(route)
    }

    fn local_ip(&self) -> IpAddr {
        self.local.ip()
    }

    fn serves(&self, ip: IpAddr) -> bool {
        let family = self.local.is_ipv6() || ip.is_ipv4();
        let is_local = || UdpSocket::bind(source::scoped(ip, 0, self.scope_id)).is_ok();
        ip == self.local.ip() || (self.local.ip().is_unspecified() && family && is_local())
    }

    fn ca_guid(&self) -> Option<Guid> {
        self.guid
    }

    fn take_packets(&mut self) -> Option<Vec<Vec<u8>>> {
        Some([self.receiver.sorter.packet_log.take(), self.sender.packet_log.take()].concat())
    }

    fn stats(&self) -> Stats {
        self.stats
    }

    fn poll_unreachable(&mut self) -> Option<(Route, Unreachable)> {
        if !mem::replace(&mut self.hears_icmp, true) {
            icmp::subscribe(&self.socket);
        }
        self.undelivered.pop()
    }
}
