//! The private device's transport: each MAD comes straight back, and none reaches a socket.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rdma_cep::mad::{Datagram, Route};
use rdma_cep::transport::{Deliver, Transport};
use rustix::event::{EventfdFlags, eventfd};

pub(super) struct Loopback {
    waiting: Vec<Datagram>,
    /// It is readable while MADs wait.
    ready: OwnedFd,
    /// What a recording has yet to take, once there is one.
    unrecorded: Option<Vec<Vec<u8>>>,
}

impl Loopback {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            waiting: Vec::new(),
            ready: eventfd(0, EventfdFlags::CLOEXEC)?,
            unrecorded: None,
        })
    }
}

impl AsFd for Loopback {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl Transport for Loopback {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        if self.waiting.is_empty() && !batch.is_empty() {
            rustix::io::write(&self.ready, &1u64.to_ne_bytes())?;
        }
        if let Some(packets) = &mut self.unrecorded {
            packets.extend(
                batch.iter().filter_map(|sent| Some(sent.packet().ok()?.as_bytes().to_vec())),
            );
        }
        self.waiting.extend(batch);
        Ok(())
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        if !self.waiting.is_empty() {
            rustix::io::read(&self.ready, &mut [0; 8])?;
        }
        Ok(self.waiting.drain(..).map(|sent| deliver(&sent.route().reversed(), sent.mad())).count())
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        Ok(Route::ip(peer, peer))
    }

    fn local_ip(&self) -> IpAddr {
        Ipv6Addr::UNSPECIFIED.into()
    }

    fn serves(&self, _: IpAddr) -> bool {
        true
    }

    fn take_packets(&mut self) -> Option<Vec<Vec<u8>>> {
        Some(self.unrecorded.replace(Vec::new()).unwrap_or_default())
    }
}
