//! Listening for TCP connections, and opening them.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Token};
use rdma_mad::{Qpn, ServiceId};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::codec::Offer;
use super::link::{Link, Phase};
use super::{PORT_OFFSET, Sockets};
use crate::cid::Slot;
use crate::provider::error::not_local;
use crate::{CallError, Cid, Counter, Error, Outcome, share};

/// The token of every listener. A link's token is its slot.
pub(super) const LISTENERS: Token = Token(usize::MAX);
const OVERDUE: Duration = Duration::from_secs(1);
const ACCEPTS_AT_ONCE: usize = 64;
const OUT_OF_DESCRIPTORS_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Listener {
    socket: TcpListener,
    pub(super) lookups: bool,
    pub(super) unanswered: usize,
}

fn tcp_address(mut address: SocketAddr) -> Result<SocketAddr, CallError> {
    address.set_port(address.port().wrapping_add(PORT_OFFSET));
    match address.port() {
        0 => Err(CallError::Invalid("qualifier 64536 would be TCP port 0: choose another")),
        _ => Ok(address),
    }
}

fn qualifier_address(tcp: SocketAddr) -> SocketAddr {
    SocketAddr::new(tcp.ip().to_canonical(), tcp.port().wrapping_sub(PORT_OFFSET))
}

impl Sockets {
    pub(super) fn open_listener(
        &mut self,
        address: SocketAddr,
        lookups: bool,
    ) -> Result<(Cid, SocketAddr), Error> {
        let mut tcp = if address.port() == 0 { address } else { tcp_address(address)? };
        let own = self.settings.ip;
        if address.ip().is_unspecified() && !own.is_unspecified() {
            tcp.set_ip(own);
        } else if !own.is_unspecified() && address.ip() != own {
            return Err(not_local(address));
        }
        let mut socket = TcpListener::bind(tcp).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => CallError::ServiceInUse(ServiceId::tcp(address.port())).into(),
            ErrorKind::AddrNotAvailable => not_local(address),
            kind => {
                io::Error::new(kind, std::format!("cannot listen on TCP {tcp}: {error}")).into()
            }
        })?;
        rustix::net::listen(&socket, self.config.backlog.try_into().unwrap_or(i32::MAX))
            .map_err(io::Error::from)?;
        self.poll.registry().register(&mut socket, LISTENERS, Interest::READABLE)?;
        let bound = SocketAddr::new(address.ip(), qualifier_address(socket.local_addr()?).port());
        let cid = Cid::listener(self.serials.next(), 0);
        self.listeners.insert(cid, Listener { socket, lookups, unanswered: 0 });
        self.counters.count(Counter::Listens);
        Ok((cid, bound))
    }

    /// Takes a bounded number of connections from each listener.
    pub(super) fn accept_connections(&mut self) {
        self.accept_again = None;
        for cid in self.listeners.keys().copied().collect::<std::vec::Vec<_>>() {
            let pause = (0..ACCEPTS_AT_ONCE).try_for_each(|_| self.accept_one(cid)).err();
            // Readiness is reported once, so whatever is left in the queue needs a timer.
            if let Some(pause) = pause.unwrap_or(Some(Duration::ZERO)) {
                let due = self.now() + pause;
                self.accept_again = Some(self.accept_again.map_or(due, |other| other.min(due)));
            }
        }
    }

    /// Fails when there is no more to do, or with the time after which there may be.
    fn accept_one(&mut self, listener: Cid) -> Result<(), Option<Duration>> {
        match self.listeners.get(&listener).ok_or(None)?.socket.accept() {
            Ok((stream, peer)) => {
                if self.admit(listener, stream, peer).is_err() {
                    self.counters.count(Counter::Errors);
                }
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(None),
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => Ok(()),
            Err(_) => {
                self.counters.count(Counter::DescriptorsFull);
                let idle = self
                    .silent
                    .first()
                    .map(|cid| cid.slot)
                    .or_else(|| self.overdue_link_of_a_hoarder());
                self.end(idle.ok_or(Some(OUT_OF_DESCRIPTORS_PAUSE))?, Outcome::Unreachable);
                Ok(())
            }
        }
    }

    /// A link that has waited long for its RTU, from an address that holds most of the half-open ones.
    fn overdue_link_of_a_hoarder(&self) -> Option<Slot> {
        let (hoarder, _) = self
            .half_open
            .iter()
            .find(|(_, held)| **held > 1 && **held * 2 > self.half_open_total)?;
        let waiting = self
            .links
            .iter()
            .filter(|(_, link)| link.phase == Phase::RepSent && link.peer.ip() == *hoarder);
        let (due, slot) = waiting
            .filter_map(|(slot, _)| Some((self.timers.get(slot as Slot)?, slot as Slot)))
            .min()?;
        (due + OVERDUE < self.now() + self.patience()).then_some(slot)
    }

    fn admit(&mut self, listener: Cid, stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let held = self.half_open.get(&peer.ip()).copied().unwrap_or(0);
        if !share::has_room(held, self.half_open_total, self.config.max_half_open) {
            self.counters.count(Counter::HalfOpenFull);
        } else if self.links.len() >= self.config.max_connections {
            self.counters.count(Counter::ConnectionsFull);
        } else {
            let local = qualifier_address(stream.local_addr()?);
            let ours = self.offer(local.ip(), Qpn::default(), None, false);
            let cid = self.insert(stream, Phase::Silent, [local, peer], ours)?;
            self.links[cid.slot as usize].listener = Some(listener);
            *self.half_open.entry(peer.ip()).or_default() += 1;
            self.half_open_total += 1;
            self.silent.insert(cid);
            self.timers
                .set(cid.slot, self.now() + self.config.response_timeout.doubled().duration());
            // The REQ has usually come already.
            self.on_ready(cid.slot);
        }
        Ok(())
    }

    /// Starts a TCP connection. Gives the stream, and the error if it failed at once.
    pub(super) fn dial(
        &mut self,
        peer: SocketAddr,
    ) -> Result<(TcpStream, Option<io::Error>), Error> {
        if self.links.len() >= self.config.max_connections {
            self.counters.count(Counter::ConnectionsFull);
            return Err(CallError::Busy(Counter::ConnectionsFull).into());
        }
        let tcp = tcp_address(peer)?;
        let family = if tcp.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let failed = |errno: Errno| {
            let why = std::format!("cannot open TCP from {} to {tcp}: {errno}", self.settings.ip);
            io::Error::new(errno.kind(), why)
        };
        let socket =
            rustix::net::socket_with(family, SocketType::STREAM, flags, None).map_err(failed)?;
        if !self.settings.ip.is_unspecified() {
            rustix::net::bind(&socket, &SocketAddr::new(self.settings.ip, 0)).map_err(failed)?;
        }
        let refused = match rustix::net::connect(&socket, &tcp) {
            Ok(()) | Err(Errno::INPROGRESS) => None,
            Err(errno @ Errno::CONNREFUSED) => Some(errno.into()),
            Err(errno) => return Err(failed(errno).into()),
        };
        Ok((TcpStream::from_std(socket.into()), refused))
    }

    pub(super) fn insert(
        &mut self,
        mut stream: TcpStream,
        phase: Phase,
        ends: [SocketAddr; 2],
        ours: Offer,
    ) -> io::Result<Cid> {
        stream.set_nodelay(true)?;
        // The protocol itself would never notice that a peer's host has gone.
        sockopt::set_socket_keepalive(&stream, true)?;
        let slot = self.links.vacant_key();
        self.poll.registry().register(
            &mut stream,
            Token(slot),
            Interest::READABLE | Interest::WRITABLE,
        )?;
        let serial = self.serials.next();
        self.links.insert(Link::new(serial, stream, phase, ends, ours));
        Ok(Cid { serial, slot: slot as Slot })
    }
}
