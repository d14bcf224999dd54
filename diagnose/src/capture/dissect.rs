//! Finding the MAD in a frame, under each link layer.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::{IpNumber, LaxNetSlice, LaxSlicedPacket, TransportSlice, UdpSlice};
use rdma_cep::mad::roce::{FRAME_LEN, Frame, FrameError, Packet};
use rdma_cep::mad::sa::SaMad;
use rdma_cep::mad::{Lid, MAD_LEN, Mad, Psn, Qpn};

use rdma_cep::transport::Mac;

use super::icmp;
use super::item::{Address, Carrier, Content, Data, Icrc, Link, Seen};

pub(super) const ETHERNET: u32 = 1;
pub(super) const RAW_IP: u32 = 101;
pub(super) const LINUX_COOKED: u32 = 113;
pub(super) const LINUX_COOKED_2: u32 = 276;
pub(super) const INFINIBAND: u32 = 247;
const ERF: u32 = 197;

/// EtherTypes. The first also stands for an IP packet of either version.
const IPV4: u16 = 0x0800;
const BRIDGED_ETHERNET: u16 = 0x6558;
const VXLAN_PORTS: [u16; 2] = [4789, 8472];
/// Headers of any kind, one inside the other.
const MAX_LAYERS: usize = 24;

const LRH_LEN: usize = 8;
const GRH_LEN: usize = 40;
/// Where a MAD begins, after its BTH and DETH.
pub(crate) const MAD_AT: usize = FRAME_LEN - 4 - MAD_LEN;
const CM_CLASS: u8 = 7;

pub(super) struct UnknownLinkType;

pub(super) struct Found<'a> {
    /// The source and the destination.
    pub(super) ends: [Address; 2],
    pub(super) link: Link,
    pub(super) ip_packet: &'a [u8],
    pub(super) content: Content<'a>,
}

impl<'a> Found<'a> {
    pub(super) fn new(ends: [Address; 2], content: Content<'a>) -> Self {
        Self { ends, link: Link::default(), ip_packet: &[], content }
    }
}

pub(super) struct Dissector {
    pub(super) udp_port: u16,
}

fn be16(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().map(|&pair| u16::from_be_bytes(pair))
}

impl Dissector {
    /// `None` is other traffic.
    pub(super) fn frame<'a>(
        &self,
        link_type: u32,
        bytes: &'a [u8],
    ) -> Result<Option<Found<'a>>, UnknownLinkType> {
        let start = match link_type {
            ETHERNET => Some(Layer::ethernet(bytes)),
            LINUX_COOKED => Layer::typed(bytes, 14, 16),
            LINUX_COOKED_2 => Layer::typed(bytes, 0, 20),
            // Some systems number raw IP 12 or 14, and each version has a type of its own too.
            RAW_IP | 12 | 14 | 228 | 229 => Some(Layer::Typed(IPV4, bytes)),
            // BSD loopback.
            0 | 108 => bytes.get(4..).map(|bytes| Layer::Typed(IPV4, bytes)),
            INFINIBAND => infiniband(bytes).map(Layer::Found),
            ERF => erf(bytes),
            _ => return Err(UnknownLinkType),
        };
        let (mut layer, mut link) = (start, Link::default());
        for _ in 0..MAX_LAYERS {
            layer = match layer {
                Some(Layer::Typed(ether_type, bytes)) => self.inside(ether_type, bytes, &mut link),
                Some(Layer::Found(found)) => return Ok(Some(Found { link, ..found })),
                None => break,
            };
        }
        Ok(None)
    }

    fn inside<'a>(&self, ether_type: u16, bytes: &'a [u8], link: &mut Link) -> Option<Layer<'a>> {
        match ether_type {
            BRIDGED_ETHERNET => {
                let mac = |at: usize| bytes.get(at..)?.first_chunk().copied().map(Mac);
                *link = Link { macs: Some([mac(6)?, mac(0)?]), ..Link::default() };
                Layer::typed(bytes, 12, 14)
            }
            // VLAN tags.
            0x8100 | 0x88a8 | 0x9100 => {
                link.tag = be16(bytes, 0);
                Layer::typed(bytes, 2, 4)
            }
            // A tunnel's own frame says nothing of the packet inside it.
            IPV4 | 0x86dd => self.ip(bytes).inspect(|inner| match inner {
                Layer::Typed(..) => *link = Link::default(),
                Layer::Found(_) => link.ether_type = link.macs.and(Some(ether_type)),
            }),
            0x8915 => global(bytes, Carrier::RoceV1, None).map(Layer::Found),
            _ => None,
        }
    }

    fn ip<'a>(&self, bytes: &'a [u8]) -> Option<Layer<'a>> {
        let sliced = LaxSlicedPacket::from_ip(bytes).ok()?;
        let (ips, traffic_class): ([IpAddr; 2], _) = match sliced.net.as_ref()? {
            LaxNetSlice::Ipv4(ip) => (
                [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into),
                bytes[1],
            ),
            LaxNetSlice::Ipv6(ip) => {
                let header = ip.header();
                (
                    [header.source_addr(), header.destination_addr()].map(Into::into),
                    header.traffic_class(),
                )
            }
            _ => return None,
        };
        let (ends, inner) = (ips.map(Address::Ip), sliced.ip_payload()?);
        // A first fragment may hold a whole message, which its recipient never gets.
        let is_first_fragment = inner.fragmented
            && inner.ip_number == IpNumber::UDP
            && ips[0].is_ipv4()
            && be16(bytes, 6)? & 0x1fff == 0;
        let fragment = is_first_fragment.then(|| UdpSlice::from_slice_lax(inner.payload).ok());
        let udp = match &sliced.transport.clone().or(fragment.flatten().map(TransportSlice::Udp)) {
            Some(TransportSlice::Udp(udp)) if udp.destination_port() == self.udp_port => {
                udp.clone()
            }
            Some(TransportSlice::Udp(udp)) if VXLAN_PORTS.contains(&udp.destination_port()) => {
                return udp.payload().get(8..).map(Layer::ethernet);
            }
            Some(TransportSlice::Tcp(tcp)) if tcp.payload().starts_with(b"MPA ID Re") => {
                return Some(Layer::Found(Found::new(ends, Content::Iwarp)));
            }
            Some(icmp @ (TransportSlice::Icmpv4(_) | TransportSlice::Icmpv6(_))) => {
                let report = icmp::undelivered(icmp, self.udp_port)?;
                return Some(Layer::Found(Found::new(ends, Content::Icmp(report))));
            }
            None if inner.ip_number == IpNumber::GRE && !inner.fragmented => {
                return gre(inner.payload);
            }
            _ => return None,
        };
        let len = usize::from(udp.length()).saturating_sub(8);
        let mut found = transport(
            udp.payload(),
            if inner.incomplete { len } else { 0 },
            ends,
            Carrier::RoceV2,
            |_| match Packet::parse(bytes).map(|packet| packet.verify()) {
                Ok(Err(FrameError::Icrc { expected, .. })) => Icrc::Bad { expected },
                Ok(_) => Icrc::Good,
                Err(_) => Icrc::Unchecked,
            },
        )?;
        found.ip_packet = bytes;
        if let Content::Data(data) = &mut found.content {
            (data.ip_packet, data.traffic_class) = (bytes, Some(traffic_class));
        }
        Some(Layer::Found(found))
    }
}

/// What is inside a header.
enum Layer<'a> {
    /// Bytes, and their EtherType.
    Typed(u16, &'a [u8]),
    Found(Found<'a>),
}

impl<'a> Layer<'a> {
    fn ethernet(bytes: &'a [u8]) -> Self {
        Self::Typed(BRIDGED_ETHERNET, bytes)
    }

    /// Inside a header of `len` bytes, with an EtherType at `type_at`.
    fn typed(bytes: &'a [u8], type_at: usize, len: usize) -> Option<Self> {
        Some(Self::Typed(be16(bytes, type_at)?, bytes.get(len..)?))
    }
}

fn gre(bytes: &[u8]) -> Option<Layer<'_>> {
    // A checksum, a key and a sequence number each take four bytes, if their bit is set.
    let flags = *bytes.first()?;
    let rest = bytes.get(4 + 4 * (flags & 0xb0).count_ones() as usize..)?;
    let mirrored = match be16(bytes, 2)? {
        // ERSPAN's type I has no sequence number, and no header of its own.
        0x88be if flags & 0x10 == 0 => rest,
        0x88be => rest.get(8..)?,
        // Type III ends with a bit that says whether its platform adds 8 bytes.
        0x22eb => rest.get(12 + 8 * usize::from(rest.get(11)? & 1)..)?,
        ether_type => return Some(Layer::Typed(ether_type, rest)),
    };
    Some(Layer::ethernet(mirrored))
}

fn erf(bytes: &[u8]) -> Option<Layer<'_>> {
    // The top bit of the type, and of each extension header, says that another follows.
    let (kind, mut rest) = (*bytes.get(8)?, bytes.get(16..)?);
    let mut more = kind;
    while more & 0x80 != 0 {
        (more, rest) = (*rest.first()?, rest.get(8..)?);
    }
    match kind & 0x7f {
        21 => infiniband(rest).map(Layer::Found),
        // Ethernet: plain, and with three kinds of colouring.
        2 | 11 | 16 | 20 => rest.get(2..).map(Layer::ethernet),
        22 | 23 => Some(Layer::Typed(IPV4, rest)),
        _ => None,
    }
}

/// A packet from its local route header on.
fn infiniband(bytes: &[u8]) -> Option<Found<'_>> {
    let lids = [be16(bytes, 6)?, be16(bytes, 2)?].map(|lid| Address::Lid(Lid::new(lid)));
    let len = usize::from(be16(bytes, 4)? & 0x7ff) * 4;
    let rest = bytes.get(LRH_LEN..len.min(bytes.len()))?;
    match bytes[1] & 3 {
        2 => transport(rest, len - LRH_LEN, lids, Carrier::InfiniBand, |frame| {
            // With no router on the way, only the virtual lane can change.
            native_icrc(&[&[bytes[0] | 0xf0], &bytes[1..LRH_LEN]], frame)
        }),
        3 => global(rest, Carrier::InfiniBand, Some(lids)),
        _ => None,
    }
}

/// A packet from its global route header on. LIDs name the ends where there are any, since one
/// connection's packets may come both with and without GIDs.
fn global(bytes: &[u8], carrier: Carrier, lids: Option<[Address; 2]>) -> Option<Found<'_>> {
    let (grh, rest) = bytes.split_first_chunk::<GRH_LEN>()?;
    let gid = |at: usize| {
        grh[at..].first_chunk::<16>().map(|&gid| Address::Ip(Ipv6Addr::from(gid).to_canonical()))
    };
    let len = usize::from(be16(grh, 4)?);
    transport(
        &rest[..len.min(rest.len())],
        len,
        lids.unwrap_or([gid(8)?, gid(24)?]),
        carrier,
        |frame| {
            // Ones stand for the traffic class, the flow label and the hop limit.
            let mut masked = *grh;
            masked[0] |= 0x0f;
            masked[1..4].fill(0xff);
            masked[7] = 0xff;
            native_icrc(&[&[0xff; LRH_LEN], &masked], frame)
        },
    )
}

fn native_icrc(masked_route_headers: &[&[u8]], frame: &Frame) -> Icrc {
    let mut covered = *frame.as_bytes();
    covered[4] = 0xff;
    let mut crc = crc32fast::Hasher::new();
    masked_route_headers.iter().for_each(|part| crc.update(part));
    crc.update(&covered[..FRAME_LEN - 4]);
    match crc.finalize() {
        expected if expected == frame.icrc() => Icrc::Good,
        expected => Icrc::Bad { expected },
    }
}

/// A packet from its base transport header to its ICRC. If `len` is more than it has, it was cut.
pub(super) fn transport(
    bytes: &[u8],
    len: usize,
    ends: [Address; 2],
    carrier: Carrier,
    check: impl FnOnce(&Frame) -> Icrc,
) -> Option<Found<'_>> {
    let &[opcode, _, _, _, _, high, middle, low, _, psn @ ..] = bytes.first_chunk::<12>()?;
    let qpn = Qpn::masked(u32::from_be_bytes([0, high, middle, low]));
    let for_the_cm = qpn.get() == 1 && bytes.get(21) == Some(&CM_CLASS);
    let content = match Frame::parse(bytes) {
        // The top three bits are the transport service: 0 is RC, 1 is UC and 5 is XRC.
        _ if matches!(opcode >> 5, 0 | 1 | 5) && qpn.get() > 1 => {
            let psn = Psn::masked(u32::from_be_bytes([0, psn[0], psn[1], psn[2]]));
            Content::Data(Data {
                qpn,
                psn,
                bytes,
                len: len.max(bytes.len()),
                traffic_class: None,
                ip_packet: &[],
            })
        }
        // InfiniBand and RoCEv2 each have an opcode of their own for it.
        _ if matches!(opcode, 0x80 | 0x81) => Content::Congestion(qpn),
        _ if opcode >> 5 == 3 && qpn.get() > 1 => Content::Datagram,
        Ok(frame) if !for_the_cm => {
            let mad = SaMad::parse(frame.mad()).filter(|mad| mad.path_record().is_some())?;
            Content::Administration(Seen { mad, frame: Some(frame), carrier, icrc: check(frame) })
        }
        _ if !for_the_cm => return None,
        Ok(frame) => match Mad::parse(frame.mad()) {
            Ok(mad) => {
                Content::Message(Seen { mad, frame: Some(frame), carrier, icrc: check(frame) })
            }
            Err(error) => Content::Broken(error.to_string()),
        },
        // A simulation, or a capture card, may leave the ICRC off.
        Err(error) => match bytes.get(MAD_AT..).map(Mad::parse) {
            Some(Ok(mad)) if matches!(error, FrameError::Length(_)) => {
                Content::Message(Seen { mad, frame: None, carrier, icrc: Icrc::Unchecked })
            }
            Some(_) if len == FRAME_LEN && bytes.len() < len => {
                Content::Cut(carrier, &bytes[MAD_AT..])
            }
            _ => Content::Broken(error.to_string()),
        },
    };
    Some(Found::new(ends, content))
}
