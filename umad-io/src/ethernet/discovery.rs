//! The messages that ask for a neighbour's MAC and give it: ARP, and IPv6's neighbour discovery.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::icmpv6::NeighborAdvertisementHeader;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, ArpPacket, EtherType, Icmpv6Slice, Icmpv6Type, IpNumber,
    Ipv6Slice, PacketBuilder,
};

use super::card::{Card, Mac};

/// A message that has a lower hop limit has passed a router, and so is forged.
const ON_LINK: u8 = 255;
const SOURCE_MAC_OPTION: u8 = 1;
const TARGET_MAC_OPTION: u8 = 2;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// What a neighbour says of itself, and which address it asks for.
pub(super) struct Heard {
    /// It is unspecified if the neighbour only tests whether an address is free.
    pub(super) ip: IpAddr,
    pub(super) mac: Mac,
    pub(super) asks_for: Option<IpAddr>,
}

/// What follows the Ethernet header, and where it goes.
pub(super) struct Payload {
    pub(super) to: Mac,
    pub(super) kind: EtherType,
    pub(super) bytes: Vec<u8>,
}

/// `sender` is the source of the frame.
pub(super) fn read(sender: Mac, kind: EtherType, bytes: &[u8]) -> Option<Heard> {
    if kind == EtherType::ARP {
        let arp = ArpPacket::from_slice(bytes).ok()?.try_eth_ipv4().ok()?;
        let asks_for = (arp.operation == ArpOperation::REQUEST).then_some(arp.target_ipv4.into());
        return Some(Heard { ip: arp.sender_ipv4.into(), mac: Mac(arp.sender_mac), asks_for });
    }
    let packet = Ipv6Slice::from_slice(bytes).ok().filter(|_| kind == EtherType::IPV6)?;
    let (header, payload) = (packet.header(), packet.payload());
    let icmp = Icmpv6Slice::from_slice(payload.payload).ok().filter(|icmp| {
        (payload.ip_number, header.hop_limit()) == (IpNumber::IPV6_ICMP, ON_LINK)
            && icmp.is_checksum_valid(header.source(), header.destination())
    })?;
    let (&target, options) = icmp.payload().split_first_chunk::<16>()?;
    let mac = match *options {
        [SOURCE_MAC_OPTION | TARGET_MAC_OPTION, 1, a, b, c, d, e, f, ..] => Mac([a, b, c, d, e, f]),
        _ => sender,
    };
    match icmp.icmp_type() {
        Icmpv6Type::NeighborSolicitation => {
            Some(Heard { ip: header.source().into(), mac, asks_for: Some(target.into()) })
        }
        Icmpv6Type::NeighborAdvertisement(_) => {
            Some(Heard { ip: target.into(), mac, asks_for: None })
        }
        _ => None,
    }
}

/// Asks who has `ip`, which is of the card's IP version.
pub(super) fn question(card: &Card, ip: IpAddr) -> Payload {
    let IpAddr::V6(ip) = ip else {
        return Payload { to: Mac([0xff; 6]), ..arp(card, ArpOperation::REQUEST, ip, Mac([0; 6])) };
    };
    let group = solicited_node_group(ip);
    icmp(card, group, mac_of_group(group), Icmpv6Type::NeighborSolicitation, ip, SOURCE_MAC_OPTION)
}

/// Tells one who has asked that the card has its address.
pub(super) fn answer(card: &Card, asker: &Heard) -> Payload {
    let (IpAddr::V6(own), IpAddr::V6(ip)) = (card.ip, asker.ip) else {
        return arp(card, ArpOperation::REPLY, asker.ip, asker.mac);
    };
    let solicited = !ip.is_unspecified();
    let (ip, mac) = if solicited { (ip, asker.mac) } else { (ALL_NODES, mac_of_group(ALL_NODES)) };
    let header = NeighborAdvertisementHeader { router: false, solicited, r#override: true };
    icmp(card, ip, mac, Icmpv6Type::NeighborAdvertisement(header), own, TARGET_MAC_OPTION)
}

/// The group in which neighbours ask who has `ip`.
pub(super) fn solicited_node_group(ip: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | ip.to_bits() & 0xff_ffff)
}

pub(super) fn mac_of_group(group: Ipv6Addr) -> Mac {
    let [.., c, d, e, f] = group.octets();
    Mac([0x33, 0x33, c, d, e, f])
}

/// An IPv4 address is the last four of these.
fn octets(ip: IpAddr) -> [u8; 16] {
    rdma_mad::Gid::from(ip).octets()
}

fn arp(card: &Card, operation: ArpOperation, ip: IpAddr, mac: Mac) -> Payload {
    let [sender_ipv4, target_ipv4] = [card.ip, ip].map(octets).map(|[.., a, b, c, d]| [a, b, c, d]);
    let arp = ArpEthIpv4Packet {
        operation,
        sender_mac: card.mac.0,
        sender_ipv4,
        target_mac: mac.0,
        target_ipv4,
    };
    Payload { to: mac, kind: EtherType::ARP, bytes: arp.to_bytes().into() }
}

fn icmp(
    card: &Card,
    ip: Ipv6Addr,
    mac: Mac,
    kind: Icmpv6Type,
    target: Ipv6Addr,
    option: u8,
) -> Payload {
    let (body, mut bytes) =
        ([&target.octets()[..], &[option, 1], &card.mac.0].concat(), Vec::new());
    let builder = PacketBuilder::ipv6(octets(card.ip), ip.octets(), ON_LINK).icmpv6(kind);
    builder.write(&mut bytes, &body).expect("it is short, and a Vec takes any write");
    Payload { to: mac, kind: EtherType::IPV6, bytes }
}
