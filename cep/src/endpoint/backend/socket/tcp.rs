//! Listening for TCP connections, and opening them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::vec::Vec;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Token};
use nix::sys::socket::{setsockopt, sockopt::IpBindAddressNoPort};
use rdma_mad::{Qpn, ServiceId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::codec::Offer;
use super::link::Link;
use super::machine::{Input, Machine};
use super::{Listener, SocketBackend};
use crate::driver::not_local;
use crate::endpoint::error::Error;
use crate::manager::fair_share;
use crate::values::cid::Slot;
use crate::{CallError, Cid, Config, Counter, Outcome};

/// The token of every listener. A link's token is its slot.
pub(super) const LISTENERS: Token = Token(usize::MAX);
/// uDAPL's TCP port is the connection qualifier plus this, modulo 65,536.
const PORT_OFFSET: u16 = 1000;
const ACCEPTS_AT_ONCE: usize = 64;
const OUT_OF_DESCRIPTORS_PAUSE: Duration = Duration::from_millis(50);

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

impl SocketBackend {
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
            return Err(not_local(address.ip()).into());
        }
        let mut socket = TcpListener::bind(tcp).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => CallError::ServiceInUse(ServiceId::tcp(address.port())).into(),
            ErrorKind::AddrNotAvailable => Error::from(not_local(address.ip())),
            kind => {
                io::Error::new(kind, std::format!("cannot listen on TCP {tcp}: {error}")).into()
            }
        })?;
        rustix::net::listen(&socket, self.config.backlog.try_into().unwrap_or(i32::MAX))
            .map_err(io::Error::from)?;
        self.poll.registry().register(&mut socket, LISTENERS, Interest::READABLE)?;
        let bound = SocketAddr::new(address.ip(), qualifier_address(socket.local_addr()?).port());
        let cid = Cid::listener(self.serials.next(), 0);
        self.listeners.insert(cid, Listener { socket, takes_lookups: lookups });
        self.counters.count(Counter::Listens);
        Ok((cid, bound))
    }

    /// Takes a bounded number of connections from each listener.
    pub(super) fn accept_connections(&mut self) {
        let listeners: Vec<_> = self.listeners.keys().copied().collect();
        // Readiness is reported once, so whatever is left in a queue needs a timer.
        let pause = listeners.into_iter().filter_map(|cid| self.accept_from(cid)).min();
        self.accept_again = pause.map(|pause| self.clock.now() + pause);
    }

    /// Gives the time after which to try again, unless it emptied the listener's queue.
    fn accept_from(&mut self, listener: Cid) -> Option<Duration> {
        for _ in 0..ACCEPTS_AT_ONCE {
            let socket = &self.listeners[&listener].socket;
            match socket.accept() {
                Ok((stream, peer)) => {
                    let failed = self.admit(listener, stream, peer).is_err();
                    self.counters.add(Counter::Errors, failed.into());
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                // Linux reports the lack of a descriptor before it looks at the queue.
                Err(_) if !has_queued_connection(socket) => return None,
                Err(_) => {
                    self.counters.count(Counter::DescriptorsFull);
                    let Some(overdue) = self.usage.most_overdue(self.clock.now()) else {
                        return Some(OUT_OF_DESCRIPTORS_PAUSE);
                    };
                    self.give(overdue, Input::Timeout(Outcome::Unreachable));
                }
            }
        }
        Some(Duration::ZERO)
    }

    fn admit(&mut self, listener: Cid, stream: TcpStream, peer: SocketAddr) -> io::Result<()> {
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        if let Some(limit) = self.lack_of_room(listener, peer.ip()) {
            self.counters.count(limit);
            return Ok(());
        }
        let local = qualifier_address(stream.local_addr()?);
        let ours = self.offer(local.ip(), Qpn::default(), None, false);
        let link = Link::new(self.serials.next(), Machine::INCOMING, stream, [local, peer], ours);
        let slot = self.insert(
            Link { listener: Some(listener), ..link },
            self.config.response_timeout.doubled().duration(),
        )?;
        // The REQ has usually come already.
        self.on_ready(slot);
        Ok(())
    }

    /// The counter of the first limit that keeps out a connection from `peer`.
    fn lack_of_room(&self, listener: Cid, peer: IpAddr) -> Option<Counter> {
        let held = self.usage.of_address(peer);
        // A listener that has others beside it leaves them room, as an address does.
        let of_listener =
            if self.listeners.len() > 1 { self.usage.of_listener(listener).links } else { 0 };
        if !fair_share::has_room(
            held.half_open,
            self.usage.total().half_open,
            self.config.max_half_open,
        ) {
            Some(Counter::HalfOpenFull)
        } else if !fair_share::has_room(
            held.links.max(of_listener),
            self.links.len(),
            self.config.max_connections,
        ) {
            Some(Counter::ConnectionsFull)
        } else {
            None
        }
    }

    pub(super) fn offer(
        &self,
        local: IpAddr,
        qpn: Qpn,
        responder_resources: Option<u8>,
        datagram: bool,
    ) -> Offer {
        Offer {
            qpn,
            lid: self.settings.lid,
            gid: self.settings.gid.unwrap_or(local.into()),
            mtu: self.settings.mtu,
            responder_resources: responder_resources.unwrap_or(self.config.read_depth),
            datagram,
        }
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
            // A port that is chosen by the connect need only be free towards this one peer.
            setsockopt(&socket, IpBindAddressNoPort, &true).map_err(io::Error::from)?;
            rustix::net::bind(&socket, &SocketAddr::new(self.settings.ip, 0)).map_err(failed)?;
        }
        let refused = match rustix::net::connect(&socket, &tcp) {
            Ok(()) | Err(Errno::INPROGRESS) => None,
            Err(errno @ Errno::CONNREFUSED) => Some(errno.into()),
            Err(errno) => return Err(failed(errno).into()),
        };
        Ok((TcpStream::from_std(socket.into()), refused))
    }

    /// Adds a new link, whose peer has `patience` to say something.
    pub(super) fn insert(&mut self, mut link: Link, timeout: Duration) -> io::Result<Slot> {
        let slot = Slot::new(self.links.vacant_key());
        if let Some(stream) = &mut link.stream {
            stream.set_nodelay(true)?;
            // The protocol itself would never notice that a peer's host has gone.
            sockopt::set_socket_keepalive(&*stream, true)?;
            let interest = Interest::READABLE | Interest::WRITABLE;
            self.poll.registry().register(stream, Token(slot.index()), interest)?;
        }
        link.since = self.clock.now();
        self.usage.add(slot, &link, link.machine.phase());
        self.timers.reserve(slot);
        self.timers.set(slot, link.since + timeout);
        self.links.insert(link);
        Ok(slot)
    }
}

/// Has TCP probe an established link as the manager would, in the whole seconds that it counts.
pub(super) fn start_keepalive(stream: &TcpStream, config: &Config) -> io::Result<()> {
    let Some(interval) = config.keepalive else { return Ok(()) };
    let [idle, timeout] = [interval, config.probe_timeout(interval)]
        .map(|time| time.clamp(Duration::from_secs(1), Duration::from_secs(i16::MAX as u64)));
    sockopt::set_tcp_keepidle(stream, idle)?;
    sockopt::set_tcp_keepintvl(stream, timeout)?;
    // A count of probes would not do: none is sent while our last message is unacknowledged.
    let silence = idle + timeout * (u32::from(config.max_cm_retries.get()) + 1);
    Ok(sockopt::set_tcp_user_timeout(stream, silence.as_millis() as u32)?)
}

fn has_queued_connection(listener: &TcpListener) -> bool {
    poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}
