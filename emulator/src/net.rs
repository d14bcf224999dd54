//! The one network, for the CM's MADs and for the QPs' packets. It knows which device has each
//! address, carries out the faults of packets, holds the delayed ones, and keeps the recording.
//!
//! A packet between two of our devices never reaches a socket. Any other leaves by its port's wire.

mod packets;
mod recording;
mod socket;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_cep::mad::roce::{self, DataPacket};
use rdma_cep::mad::{Datagram, Gid, Kind, Mad, Rej, RejSubject, RejectReason, Route};
use rdma_cep::transport::Udp;
use rdma_qp::Outgoing;
use rustc_hash::FxHashMap;

use self::packets::{Envelope, Packets};
pub(crate) use self::recording::Recording;
use self::socket::DataSocket;
use crate::faults::{Action, Faults, Rule, Site, Subject};
use crate::ucma::host::AdapterKey;
use crate::verbs::{DeviceKey, Network, Step, Verbs};

/// The most packets that wait for their time. More are lost.
const MAX_DELAYED: usize = 1 << 14;
/// About how many packets one turn carries, before the server receives and looks for other work.
const PACKETS_AT_ONCE: usize = 256;

/// A port of a host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PortKey {
    pub(crate) site: Site,
    pub(crate) adapter: AdapterKey,
    /// Whether its MADs go by UDP or umad.
    pub(crate) is_wired: bool,
}

/// Where a MAD goes next. Its route is as that port sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hop {
    /// To the port's manager.
    In(PortKey),
    /// Out by the port's wire.
    Out(PortKey),
}

/// The software device that has an address.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Station {
    pub(crate) port: PortKey,
    pub(crate) device: DeviceKey,
}

enum Delayed {
    Mad(Hop, Box<Datagram>),
    Data(Envelope, Vec<u8>),
}

/// A fault that a QP's packet has set off, and that acts on a connection or a device.
pub(crate) struct Triggered {
    pub(crate) rule: Rule,
    /// The packet's sender and recipient, as far as they are ours, and the QP that it was for.
    pub(crate) sites: [Option<Site>; 2],
    pub(crate) qpn: Qpn,
}

/// How many copies of a packet the rules leave, and how late those are.
fn fate(rules: &[Rule]) -> (usize, Option<Duration>) {
    rules.iter().fold((1, None), |(copies, delay), rule| match rule.action {
        Action::Drop | Action::Reject(_) => (0, delay),
        Action::Duplicate => ((copies * 2).min(MAX_COPIES), delay),
        Action::Delay(time) => (copies, Some(time).max(delay)),
        _ => (copies, delay),
    })
}

/// Each rule that duplicates a packet doubles its copies, up to this many.
const MAX_COPIES: usize = 64;

/// The REJ with which the recipient of a REQ or a REP would refuse it.
fn rejection(message: &Mad, reason: RejectReason) -> Mad {
    let subject = if message.kind() == Kind::Req { RejSubject::REQ } else { RejSubject::REP };
    let mut rej = Rej::default();
    rej.set_local_comm_id(message.remote_comm_id()).set_remote_comm_id(message.local_comm_id());
    Mad::new(message.tid(), rej.set_subject(subject).set_reason(reason))
}

#[derive(Default)]
pub(crate) struct Net {
    pub(crate) stations: FxHashMap<Gid, Station>,
    /// Where each software device is.
    pub(crate) sites: Vec<Site>,
    /// The devices whose ports are down.
    pub(crate) down: BTreeSet<Site>,
    pub(crate) recording: Recording,
    pub(crate) triggered: Vec<Triggered>,
    /// Whether a fault has struck a packet of a QP that is not RC, which nobody repeats.
    pub(crate) has_struck_unreliable: bool,
    mads: VecDeque<(Hop, Datagram)>,
    data: Packets,
    /// Its memory is kept for the next batch.
    spare: Packets,
    /// What the sockets have received. Each turn empties it.
    arrived: Arc<Mutex<Packets>>,
    sockets: Vec<(Gid, DataSocket)>,
    /// Each packet by its time, and then by the order in which it came.
    delayed: BTreeMap<(Duration, u64), Delayed>,
    last_delayed: u64,
}

/// The network and its faults, as the QPs use them.
pub(crate) struct Sending<'a> {
    pub(crate) net: &'a mut Net,
    pub(crate) faults: &'a mut Faults,
}

impl Network for Sending<'_> {
    fn transmit(&mut self, device: DeviceKey, packet: &Outgoing<'_>) {
        if !self.net.down.contains(&self.net.sites[device]) {
            let route = Route::ip(packet.path.remote_gid().ip(), packet.path.local_gid().ip());
            let mut route = route.in_class_of(packet.path);
            route.hop_limit = packet.path.hop_limit();
            self.net
                .data
                .push(Envelope { route, source_port: None }, |bytes| packet.write_to(bytes));
        }
    }

    fn injects(&mut self, device: DeviceKey, step: Step) -> bool {
        let subject = if step == Step::Receive { Subject::Rnr } else { Subject::Access };
        self.faults.are_counted()
            && !self.faults.fire(subject, [Some(self.net.sites[device]), None]).is_empty()
    }
}

impl Net {
    /// Lets the QPs share a socket with the CM.
    pub(crate) fn attach(&mut self, udp: &mut Udp) {
        let (address, arrived) = (udp.local_addr(), Arc::clone(&self.arrived));
        self.sockets.push((address.ip().into(), DataSocket::new(udp.data_sender())));
        udp.on_data_with_port(move |route, port, packet| {
            // Readers know RoCEv2 by its port, so a recording shows that for one that stands in for it.
            let source_port = Some(if port == address.port() { roce::PORT } else { port });
            let mut arrived = arrived.lock().unwrap_or_else(PoisonError::into_inner);
            arrived.push(Envelope { route: *route, source_port }, |bytes| {
                bytes.extend_from_slice(packet.as_bytes())
            });
        });
    }

    /// When a packet is to be carried.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        match self.data.is_empty() && self.mads.is_empty() {
            true => self.delayed.first_key_value().map(|((due, _), _)| *due),
            false => Some(Duration::ZERO),
        }
    }

    /// Whether no packet of a QP is under way.
    pub(crate) fn is_quiet(&self) -> bool {
        self.data.is_empty() && self.delayed.is_empty()
    }

    /// The addresses whose sockets have no room. The QPs wait until they have.
    pub(crate) fn full_sockets(&self) -> impl Iterator<Item = Gid> {
        self.sockets.iter().filter(|(_, socket)| socket.is_full).map(|(gid, _)| *gid)
    }

    fn delay(&mut self, until: Duration, packet: Delayed) {
        self.last_delayed += 1;
        if self.delayed.len() < MAX_DELAYED {
            self.delayed.insert((until, self.last_delayed), packet);
        }
    }

    fn is_down(&self, sites: [Option<Site>; 2]) -> bool {
        sites.iter().flatten().any(|site| self.down.contains(site))
    }

    /// The sites of a port, and of the other end of `route`.
    fn sites_of(&self, port: PortKey, route: &Route) -> [Option<Site>; 2] {
        [Some(port.site), self.stations.get(&route.remote_gid).map(|station| station.port.site)]
    }

    /// Takes a MAD that a port's manager sends, or that has come by its wire.
    pub(crate) fn carry_mad(
        &mut self,
        now: Duration,
        hop: Hop,
        datagram: &Datagram,
        faults: &mut Faults,
    ) {
        let (Hop::In(port) | Hop::Out(port), route) = (hop, datagram.route());
        let sites = self.sites_of(port, route);
        if self.is_down(sites) {
            return;
        }
        // A MAD that a wire brings back to us is judged only as it arrives.
        let comes_back =
            port.is_wired && hop == Hop::Out(port) && route.local_gid == route.remote_gid;
        let mut rules = Vec::new();
        if let Some(mad) =
            (faults.are_counted() && !comes_back).then(|| Mad::parse(datagram.mad()).ok()).flatten()
        {
            rules = [Subject::Message(mad.kind()), Subject::AnyMessage]
                .map(|it| faults.fire(it, sites))
                .concat();
            if let Some(reason) = rules.iter().find_map(|it| {
                if let Action::Reject(reason) = it.action { Some(reason) } else { None }
            }) {
                let back = if hop == Hop::In(port) { Hop::Out(port) } else { Hop::In(port) };
                self.record(hop, datagram);
                return self.forge(back, *route, &rejection(mad, reason));
            }
        }
        let (copies, delay) = fate(&rules);
        for _ in 0..copies.max(1) {
            self.record(hop, datagram);
        }
        for _ in 0..copies {
            match delay {
                Some(delay) => self.delay(now + delay, Delayed::Mad(hop, Box::new(*datagram))),
                None => self.pass_mad(hop, *datagram),
            }
        }
    }

    /// Adds a MAD that nobody has sent. `route` is as the hop's port sees it.
    pub(crate) fn forge(&mut self, hop: Hop, route: Route, mad: &Mad) {
        let datagram = Datagram::new(route, mad.as_bytes());
        self.record(hop, &datagram);
        self.pass_mad(hop, datagram);
    }

    /// A wire's MADs are recorded where they cross it.
    fn record(&mut self, hop: Hop, datagram: &Datagram) {
        match hop {
            Hop::Out(port) if !port.is_wired => self.recording.mad(datagram),
            Hop::In(port) if !port.is_wired => self.recording.mad(&reversed(datagram)),
            _ => {}
        }
    }

    fn pass_mad(&mut self, hop: Hop, datagram: Datagram) {
        match hop {
            Hop::Out(port) if !port.is_wired => {
                if let Some(station) = self.stations.get(&datagram.route().remote_gid) {
                    self.mads.push_back((Hop::In(station.port), reversed(&datagram)));
                }
            }
            _ => self.mads.push_back((hop, datagram)),
        }
    }

    /// The next MAD that has reached a port.
    pub(crate) fn poll_mad(&mut self) -> Option<(Hop, Datagram)> {
        self.mads.pop_front()
    }

    /// The next MAD, if it has reached `hop`.
    pub(crate) fn poll_mad_at(&mut self, hop: Hop) -> Option<Datagram> {
        self.mads.front().filter(|(reached, _)| *reached == hop)?;
        self.poll_mad().map(|(_, datagram)| datagram)
    }
}

/// The same MAD, as the other end sees it.
pub(crate) fn reversed(datagram: &Datagram) -> Datagram {
    Datagram::new(datagram.route().reversed(), datagram.mad())
}

impl Sending<'_> {
    /// Carries what has arrived or is due, and runs the QPs until all is quiet or enough is done.
    pub(crate) fn turn(&mut self, now: Duration, verbs: &mut Verbs) {
        if !self.net.sockets.is_empty() {
            let arrived = Arc::clone(&self.net.arrived);
            self.carry_all(now, &mut arrived.lock().unwrap_or_else(PoisonError::into_inner), verbs);
        }
        while let Some(entry) = self.net.delayed.first_entry().filter(|entry| entry.key().0 <= now)
        {
            match entry.remove() {
                Delayed::Mad(hop, datagram) => self.net.pass_mad(hop, *datagram),
                Delayed::Data(envelope, bytes) => {
                    if let Ok(packet) = DataPacket::parse(&bytes) {
                        self.pass_data(now, &envelope, &packet, verbs);
                    }
                }
            }
        }
        let may_run = self.flush_sockets();
        let mut done = 0;
        while done < PACKETS_AT_ONCE
            && self.net.triggered.is_empty()
            && (!self.net.data.is_empty() || (may_run && verbs.run_next(now, self)))
        {
            let mut batch = mem::replace(&mut self.net.data, mem::take(&mut self.net.spare));
            done += 1 + batch.list.len();
            self.carry_all(now, &mut batch, verbs);
            self.net.spare = batch;
        }
        if may_run {
            self.flush_sockets();
        }
    }

    /// Gives `true` if every socket has taken all of its packets.
    fn flush_sockets(&mut self) -> bool {
        for (_, socket) in &mut self.net.sockets {
            socket.flush();
        }
        self.net.full_sockets().next().is_none()
    }

    /// Empties `batch`.
    fn carry_all(&mut self, now: Duration, batch: &mut Packets, verbs: &mut Verbs) {
        for (envelope, bytes) in batch.iter() {
            match DataPacket::parse(bytes) {
                Ok(packet) if self.faults.are_counted() || self.net.recording.is_on() => {
                    self.judge(now, envelope, &packet, verbs)
                }
                Ok(packet) => self.pass_data(now, envelope, &packet, verbs),
                Err(_) => {}
            }
        }
        batch.clear();
    }

    fn judge(
        &mut self,
        now: Duration,
        envelope: &Envelope,
        packet: &DataPacket<'_>,
        verbs: &mut Verbs,
    ) {
        let route = &envelope.route;
        let sites = [route.remote_gid, route.local_gid]
            .map(|gid| Some(self.net.stations.get(&gid)?.port.site));
        let rules = self.faults.fire(Subject::Data, sites);
        // The opcodes of RC are those whose top three bits are clear.
        self.net.has_struck_unreliable |= !rules.is_empty() && packet.bth().opcode().get() >= 0x20;
        let qpn = packet.bth().dest_qpn();
        let of_devices = rules
            .iter()
            .filter(|it| !matches!(it.action, Action::Drop | Action::Duplicate | Action::Delay(_)));
        self.net.triggered.extend(of_devices.map(|&rule| Triggered { rule, sites, qpn }));
        let (copies, delay) = fate(&rules);
        let source_port = envelope.source_port.or(self.socket_for(route).map(|_| roce::PORT));
        for _ in 0..copies.max(1) {
            self.net.recording.data(route, source_port, packet);
        }
        for _ in 0..copies {
            match delay {
                Some(delay) => {
                    self.net.delay(now + delay, Delayed::Data(*envelope, packet.as_bytes().into()))
                }
                None => self.pass_data(now, envelope, packet, verbs),
            }
        }
    }

    /// The socket that a packet leaves by, unless it stays among our own devices.
    fn socket_for(&mut self, route: &Route) -> Option<&mut DataSocket> {
        let sockets = &mut self.net.sockets;
        let stays = sockets.iter().any(|(own, _)| *own == route.local_gid)
            || route.local_gid.ip().is_multicast();
        sockets
            .iter_mut()
            .find(|(own, _)| !stays && *own == route.remote_gid)
            .map(|(_, socket)| socket)
    }

    fn pass_data(
        &mut self,
        now: Duration,
        envelope: &Envelope,
        packet: &DataPacket<'_>,
        verbs: &mut Verbs,
    ) {
        let route = &envelope.route;
        match self.socket_for(route) {
            Some(socket) => socket.push(*envelope, packet.as_bytes()),
            None => {
                let device = self.net.stations.get(&route.local_gid).map(|station| station.device);
                verbs.handle_packet(now, device, route, packet, self);
            }
        }
    }
}
