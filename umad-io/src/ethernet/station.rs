//! One address on an Ethernet: IP packets into frames and back, and finding the neighbours.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use etherparse::{EtherType, Ethernet2Header, IpSlice, SingleVlanHeader};
use rdma_mad::ServiceLevel;
use rdma_mad::linux::{self, Checksums, Objection};
use rdma_mad::roce::receive_data;

use super::batch;
use super::card::{Card, Mac};
use super::discovery::{self, Payload};
use super::groups::{self, Version};

/// A neighbour that has been silent for this long is asked for again, and a packet waits no longer
/// for one. It is less than a CM's usual interval, so that a repeat finds a peer that has moved.
const FRESH: Duration = Duration::from_secs(3);
const MAX_NEIGHBOURS: usize = 4096;
/// The most packets that wait for a neighbour, and the most frames that wait to be taken.
const MAX_QUEUED: usize = 4096;
/// A shorter frame is padded. This does not count the frame check sequence, which is never included.
const MIN_FRAME: usize = 60;

/// Why a frame is not for a [`Station`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Ignored {
    /// It is cut short, or of another protocol.
    #[error("the bytes are no Ethernet frame with ARP or a packet of our IP version")]
    NoPacket,
    /// Its IP header does not fit its EtherType or its length.
    #[error(transparent)]
    Malformed(Objection),
    /// The ID 0 stands for no tag.
    #[error("the frame has the VLAN ID {0}, which is not ours")]
    OtherVlan(u16),
    /// It is sent to this MAC.
    #[error("the frame is for {0}, which is not our MAC")]
    OtherMac(Mac),
    /// It is sent to this address, or asks for it.
    #[error("the frame is for {0}, which is not our address")]
    OtherIp(IpAddr),
}

#[derive(Debug, Clone, Copy)]
struct Neighbour {
    mac: Mac,
    heard_at: Duration,
}

#[derive(Debug)]
struct Waiting {
    since: Duration,
    hop: IpAddr,
    priority: ServiceLevel,
    packet: Vec<u8>,
}

/// The Ethernet side of a [`Card`]. It does no I/O, and takes times since any fixed moment. It has no
/// timer: a question that is lost is asked again with the next packet, such as a CM's repeat.
#[derive(Debug)]
pub struct Station {
    card: Card,
    /// For a peer behind a router, this has the router's MAC.
    neighbours: HashMap<IpAddr, Neighbour>,
    waiting: VecDeque<Waiting>,
    /// The latest question, which a burst of packets does not repeat.
    asked: Option<(Duration, IpAddr)>,
    frames: VecDeque<Vec<u8>>,
}

fn push_within_limit<T>(queue: &mut VecDeque<T>, item: T) {
    queue.drain(..(queue.len() + 1).saturating_sub(MAX_QUEUED));
    queue.push_back(item);
}

impl Station {
    /// A station that knows no neighbour.
    pub fn new(card: Card) -> Self {
        let (neighbours, waiting, frames) = Default::default();
        Self { card, neighbours, waiting, asked: None, frames }
    }

    /// The MAC to which the frames for `peer` go, if it is known.
    pub fn mac_of(&self, peer: IpAddr) -> Option<Mac> {
        let neighbour =
            self.neighbours.get(&peer).or_else(|| self.neighbours.get(&self.card.gateway?));
        neighbour.map(|neighbour| neighbour.mac)
    }

    /// Tells the switches that an IPv6 card listens for its neighbours' questions. A switch that asks
    /// again later is answered by [`handle_frame`](Self::handle_frame).
    pub fn join_groups(&mut self) {
        self.report(Version::Two);
    }

    fn report(&mut self, version: Version) {
        if let IpAddr::V6(own) = self.card.ip {
            self.put(groups::report(own, self.card.mac, version), ServiceLevel::default());
        }
    }

    /// The next frame to send.
    pub fn poll_frame(&mut self) -> Option<Vec<u8>> {
        self.frames.pop_front()
    }

    /// Sends an IP packet, once the MAC of its next hop is known. On a VLAN, the three low bits of
    /// `priority` go in the tag. It gives `false` for bytes that are no packet of the card's IP version.
    pub fn send(&mut self, now: Duration, packet: &[u8], priority: ServiceLevel) -> bool {
        let peer = IpSlice::from_slice(packet).map(|packet| packet.destination_addr()).ok();
        let Some(peer) = peer.filter(|peer| peer.is_ipv4() == self.card.ip.is_ipv4()) else {
            return false;
        };
        let hop = self.card.gateway.unwrap_or(peer);
        let is_fresh = |ip: &IpAddr| {
            self.neighbours.get(ip).is_some_and(|it| now.saturating_sub(it.heard_at) < FRESH)
        };
        if ![peer, hop].iter().any(is_fresh) && self.asked.replace((now, hop)) != Some((now, hop)) {
            self.put(discovery::question(&self.card, hop), ServiceLevel::default());
        }
        match self.mac_of(peer) {
            Some(mac) => self.put_packet(mac, packet.into(), priority),
            None => push_within_limit(
                &mut self.waiting,
                Waiting { since: now, hop, priority, packet: packet.into() },
            ),
        }
        true
    }

    /// Takes a frame, and gives its IP packet. ARP, neighbour discovery and MLD give none.
    pub fn handle_frame<'a>(
        &mut self,
        now: Duration,
        frame: &'a [u8],
    ) -> Result<Option<&'a [u8]>, Ignored> {
        let (header, mut bytes) = Ethernet2Header::from_slice(frame).or(Err(Ignored::NoPacket))?;
        let (sender, recipient) = (Mac(header.source), Mac(header.destination));
        let (mut kind, mut vlan) = (header.ether_type, 0);
        if kind == EtherType::VLAN_TAGGED_FRAME {
            let (tag, rest) = SingleVlanHeader::from_slice(bytes).or(Err(Ignored::NoPacket))?;
            (kind, vlan, bytes) = (tag.ether_type, tag.vlan_id.value(), rest);
        }
        // The VLAN ID 0 only carries a priority.
        if vlan != self.card.vlan.unwrap_or(0) {
            return Err(Ignored::OtherVlan(vlan));
        }
        if recipient.is_unicast() && recipient != self.card.mac {
            return Err(Ignored::OtherMac(recipient));
        }
        if let Some(heard) = discovery::read(sender, kind, bytes) {
            let is_for_us = heard.asks_for == Some(self.card.ip) && heard.mac != self.card.mac;
            let is_awaited = self.waiting.iter().any(|it| it.hop == heard.ip);
            if is_for_us {
                self.put(discovery::answer(&self.card, &heard), ServiceLevel::default());
            }
            if is_for_us || is_awaited || self.neighbours.contains_key(&heard.ip) {
                self.learn(now, heard.ip, heard.mac);
            }
            let other = heard.asks_for.filter(|ip| *ip != self.card.ip);
            return other.map_or(Ok(None), |ip| Err(Ignored::OtherIp(ip)));
        }
        if ![EtherType::IPV4, EtherType::IPV6].contains(&kind) {
            return Err(Ignored::NoPacket);
        }
        linux::check_ether_type(kind.0, bytes).map_err(Ignored::Malformed)?;
        let ip = IpSlice::from_slice(bytes).map_err(|_| {
            linux::check_headers(bytes, Checksums::Skip)
                .err()
                .map_or(Ignored::NoPacket, Ignored::Malformed)
        })?;
        if let IpAddr::V6(own) = self.card.ip
            && let Some(version) = groups::query_for(own, bytes)
        {
            self.report(version);
            return Ok(None);
        }
        if ip.destination_addr() != self.card.ip {
            return Err(Ignored::OtherIp(ip.destination_addr()));
        }
        if recipient != self.card.mac {
            return Err(Ignored::OtherMac(recipient));
        }
        // An answer goes back the way that its request came.
        let is_sound = |packet: &[u8]| receive_data(packet).is_ok();
        if is_sound(bytes) || batch::split(bytes).is_some_and(|packets| is_sound(&packets[0])) {
            self.learn(now, ip.source_addr(), sender);
        }
        Ok(Some(bytes))
    }

    fn learn(&mut self, now: Duration, ip: IpAddr, mac: Mac) {
        if !mac.is_unicast() || ip.is_unspecified() {
            return;
        }
        if self.neighbours.len() == MAX_NEIGHBOURS && !self.neighbours.contains_key(&ip) {
            // Whoever still matters is asked for again.
            self.neighbours.clear();
        }
        let before = self.neighbours.insert(ip, Neighbour { mac, heard_at: now });
        if before.is_none() {
            self.waiting.retain(|it| now.saturating_sub(it.since) < FRESH);
            let (ready, others): (VecDeque<_>, _) =
                self.waiting.drain(..).partition(|it| it.hop == ip);
            self.waiting = others;
            ready.into_iter().for_each(|it| self.put_packet(mac, it.packet, it.priority));
        }
    }

    fn ether_type(&self) -> EtherType {
        if self.card.ip.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 }
    }

    fn put_packet(&mut self, to: Mac, bytes: Vec<u8>, priority: ServiceLevel) {
        self.put(Payload { to, kind: self.ether_type(), bytes }, priority);
    }

    fn put(&mut self, Payload { to, kind, bytes }: Payload, priority: ServiceLevel) {
        let mut frame = [to.0, self.card.mac.0].concat();
        if let Some(id) = self.card.vlan {
            let tag = [EtherType::VLAN_TAGGED_FRAME.0, u16::from(priority.get() & 7) << 13 | id];
            frame.extend(tag.map(u16::to_be_bytes).as_flattened());
        }
        frame.extend(kind.0.to_be_bytes());
        frame.extend(bytes);
        frame.resize(frame.len().max(MIN_FRAME), 0);
        push_within_limit(&mut self.frames, frame);
    }
}
