//! Multicast listener discovery (MLD), by which an IPv6 card joins its solicited-node group.
//!
//! Neighbours ask for the card's MAC in that group, and a switch that snoops passes a group's frames only
//! to the ports that have reported it.

use std::net::Ipv6Addr;

use etherparse::{EtherType, Icmpv6Header, Icmpv6Type, IpNumber, Ipv6Header, Ipv6Slice};

use super::card::Mac;
use super::discovery::{Payload, mac_of_group, solicited_node_group};

const QUERY: u8 = 130;
const ALL_REPORTS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x16);
/// A hop-by-hop header with the router alert for MLD, before ICMPv6.
const ROUTER_ALERT: [u8; 8] = [IpNumber::IPV6_ICMP.0, 0, 5, 2, 0, 0, 1, 0];

/// A querier understands only the reports of its own version, or an older one.
#[derive(Clone, Copy)]
pub(super) enum Version {
    One,
    Two,
}

/// The version of a packet, if it is a query that asks about the group of `own`.
pub(super) fn query_for(own: Ipv6Addr, bytes: &[u8]) -> Option<Version> {
    let packet = Ipv6Slice::from_slice(bytes).ok()?;
    let (&[QUERY, _, _, _, _, _, _, _, ref group @ ..], rest) =
        packet.payload().payload.split_first_chunk::<24>()?
    else {
        return None;
    };
    let group = Ipv6Addr::from(*group);
    let is_for_us = packet.payload().ip_number == IpNumber::IPV6_ICMP
        && (group.is_unspecified() || group == solicited_node_group(own));
    is_for_us.then_some(if rest.is_empty() { Version::One } else { Version::Two })
}

/// Says that the card with the address `own` listens to its group.
pub(super) fn report(own: Ipv6Addr, mac: Mac, version: Version) -> Payload {
    let group = solicited_node_group(own);
    // The second version has one record, which excludes no source.
    let (to, type_u8, count, record): (_, _, _, &[u8]) = match version {
        Version::One => (group, 131, 0, &[]),
        Version::Two => (ALL_REPORTS, 143, 1, &[2, 0, 0, 0]),
    };
    let body = [record, &group.octets()].concat();
    // A report counts only if it comes from a link-local address, so one is made of the MAC.
    let source = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(mac.guid().get())).octets();
    let kind = Icmpv6Type::Unknown { type_u8, code_u8: 0, bytes5to8: [0, 0, 0, count] };
    let icmp = Icmpv6Header::with_checksum(kind, source, to.octets(), &body).expect("it is short");
    let payload = [&ROUTER_ALERT[..], &icmp.to_bytes(), &body].concat();
    let header = Ipv6Header {
        payload_length: payload.len() as u16,
        next_header: IpNumber::IPV6_HEADER_HOP_BY_HOP,
        hop_limit: 1,
        source,
        destination: to.octets(),
        ..Ipv6Header::default()
    };
    Payload {
        to: mac_of_group(to),
        kind: EtherType::IPV6,
        bytes: [&header.to_bytes()[..], &payload].concat(),
    }
}
