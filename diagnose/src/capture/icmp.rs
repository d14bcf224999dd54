//! ICMP messages which say that a RoCEv2 packet was not delivered.

use std::net::IpAddr;

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};

use super::item::{Address, Undelivered};

const NO_ROUTE: &str = "network unreachable: no route leads there";
const NO_HOST: &str =
    "host unreachable: nobody answers ARP or neighbour discovery for that address";
const FORBIDDEN: &str = "administratively prohibited: a firewall refuses it";
const NO_PORT: &str = "port unreachable: the host takes RoCEv2 for plain UDP, so it has no RDMA device at that address, or a firewall refuses it";
const LOOP: &str = "time exceeded: the hop limit is too low, or the routes form a loop";

pub(super) fn undelivered<'a>(icmp: &TransportSlice<'a>, udp_port: u16) -> Option<Undelivered<'a>> {
    let (is_ipv4, bytes) = match icmp {
        TransportSlice::Icmpv4(icmp) => (true, icmp.slice()),
        TransportSlice::Icmpv6(icmp) => (false, icmp.slice()),
        _ => return None,
    };
    let (&[kind, code, .., high, low], quoted) = bytes.split_first_chunk::<8>()?;
    let why = match (is_ipv4, kind, code) {
        (true, 3, 4) | (false, 2, _) => {
            format!(
                "packet too big: a link on the way has an MTU of {}",
                u16::from_be_bytes([high, low])
            )
        }
        (true, 3, 3) | (false, 1, 4) => NO_PORT.into(),
        (true, 3, 1 | 7) | (false, 1, 3) => NO_HOST.into(),
        (true, 3, 9 | 10 | 13) | (false, 1, 1 | 5 | 6) => FORBIDDEN.into(),
        (true, 3, _) | (false, 1, _) => NO_ROUTE.into(),
        (true, 11, _) | (false, 3, _) => LOOP.into(),
        _ => return None,
    };
    let packet = LaxSlicedPacket::from_ip(quoted).ok()?;
    let ends: [IpAddr; 2] = match packet.net? {
        LaxNetSlice::Ipv4(ip) => [ip.header().source(), ip.header().destination()].map(Into::into),
        LaxNetSlice::Ipv6(ip) => [ip.header().source(), ip.header().destination()].map(Into::into),
        _ => return None,
    };
    let Some(TransportSlice::Udp(udp)) = packet.transport else { return None };
    let report = Undelivered { ends: ends.map(Address::Ip), quoted: udp.payload(), why };
    (udp.destination_port() == udp_port).then_some(report)
}
