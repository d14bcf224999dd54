//! The socket CM: the same connections over TCP, compatible with uDAPL's scm provider.

mod calls;
mod codec;
mod link;
mod listen;
mod receive;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::time::{self, Duration};

use mio::{Events, Poll};
use rdma_mad::{Gid, Kind, Lid, Mtu, Qpn};
use slab::Slab;

use self::codec::Offer;
use self::link::{Link, Phase};
use self::listen::Listener;
use crate::cid::{Serials, Slot};
use crate::timers::Timers;
use crate::{CallError, Cid, Config, Counter, Counters, Event, EventKind, Instant, Outcome};

/// uDAPL's TCP port is the connection qualifier plus this, modulo 65,536.
const PORT_OFFSET: u16 = 1000;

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

pub(super) struct Sockets {
    settings: SocketCm,
    config: Config,
    origin: time::Instant,
    poll: Poll,
    ready: Events,
    serials: Serials,
    links: Slab<Link>,
    listeners: BTreeMap<Cid, Listener>,
    /// Incoming connections that have yet to say anything, oldest first.
    silent: BTreeSet<Cid>,
    half_open: HashMap<IpAddr, usize>,
    half_open_total: usize,
    timers: Timers,
    /// When to try the listeners again, if one of them left connections in the kernel's queue.
    accept_again: Option<Instant>,
    events: VecDeque<Event>,
    counters: Counters,
}

impl Sockets {
    pub(super) fn new(settings: SocketCm, config: Config) -> io::Result<Self> {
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
            origin: time::Instant::now(),
            poll: Poll::new()?,
            ready: Events::with_capacity(256),
            serials: Serials::default(),
            links: Slab::new(),
            listeners: BTreeMap::new(),
            silent: BTreeSet::new(),
            half_open: HashMap::new(),
            half_open_total: 0,
            timers: Timers::default(),
            accept_again: None,
            events: VecDeque::new(),
            counters: Counters::default(),
        })
    }

    fn now(&self) -> Instant {
        Instant::ORIGIN + self.origin.elapsed()
    }

    fn link(&self, cid: Cid) -> Result<&Link, CallError> {
        let link = self.links.get(cid.slot as usize);
        link.filter(|link| link.serial == cid.serial && link.held).ok_or(CallError::UnknownCid(cid))
    }

    fn offer(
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

    /// How long an answer may take: as long as the same settings would repeat a MAD.
    fn patience(&self) -> Duration {
        let transmissions = u32::from(self.config.max_cm_retries.get()) + 1;
        (self.config.response_timeout.duration() * transmissions).min(self.config.max_wait)
    }

    fn raise(&mut self, slot: Slot, kind: EventKind) {
        let link = &self.links[slot as usize];
        let cid = Cid { serial: link.serial, slot };
        tracing::debug!(%cid, ?kind, "event");
        if link.held {
            self.events.push_back(Event { cid, kind, listener: link.listener });
        }
    }

    /// Changes phase, stops the timer, and releases the places that the old phase held.
    fn enter(&mut self, slot: Slot, phase: Phase) {
        let link = &mut self.links[slot as usize];
        let (cid, before) =
            (Cid { serial: link.serial, slot }, std::mem::replace(&mut link.phase, phase));
        tracing::debug!(%cid, peer = %link.peer, from = ?before, to = ?phase, "transition");
        self.timers.stop(slot);
        self.silent.remove(&cid);
        if let Some(listener) = link.listener.and_then(|listener| self.listeners.get_mut(&listener))
        {
            listener.unanswered += usize::from(phase == Phase::ReqReceived);
            listener.unanswered -= usize::from(before == Phase::ReqReceived);
        }
        if before.is_half_open() && !phase.is_half_open() {
            self.half_open_total -= 1;
            let peer = link.peer.ip();
            match self.half_open.get_mut(&peer) {
                Some(held) if *held > 1 => *held -= 1,
                _ => drop(self.half_open.remove(&peer)),
            }
        }
    }

    /// Closes the socket. `outcome` is the final event, unless the link has had one.
    fn end(&mut self, slot: Slot, outcome: Outcome) {
        if !std::mem::replace(&mut self.links[slot as usize].ended, true) {
            self.raise(slot, EventKind::Ended(outcome));
        }
        self.enter(slot, Phase::Closed);
        let link = &mut self.links[slot as usize];
        link.stream = None;
        if !link.held {
            self.links.remove(slot as usize);
        }
    }

    /// Writes a message. If that fails, the link has ended.
    fn send(&mut self, slot: Slot, kind: Kind, bytes: &[u8]) -> bool {
        let written = self.links[slot as usize].write(bytes);
        match &written {
            Ok(()) => self.counters.count(Counter::Tx(kind)),
            Err(error) => self.on_closed(slot, Some(error)),
        }
        written.is_ok()
    }
}
