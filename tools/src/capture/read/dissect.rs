//! Finding the MAD in a frame, under each link layer.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use rdma_cep::mad::roce::{FRAME_LEN, Frame, FrameError, Packet};
use rdma_cep::mad::sa::SaMad;
use rdma_cep::mad::{Lid, Mad, Qpn};

use super::item::{Address, Carrier, Content, Icrc, Seen};

pub(super) const ETHERNET: u32 = 1;
pub(super) const RAW_IP: u32 = 101;
pub(super) const LINUX_COOKED: u32 = 113;
pub(super) const LINUX_COOKED_2: u32 = 276;
pub(super) const INFINIBAND: u32 = 247;
const ERF: u32 = 197;

const LRH_LEN: usize = 8;
const GRH_LEN: usize = 40;
const CM_CLASS: u8 = 7;

pub(super) struct UnknownLinkType;

pub(super) struct Found<'a> {
    /// The source and the destination.
    pub(super) ends: [Address; 2],
    pub(super) content: Content<'a>,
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
        Ok(match link_type {
            ETHERNET => self.typed(bytes, 12, 14),
            LINUX_COOKED => self.typed(bytes, 14, 16),
            LINUX_COOKED_2 => self.typed(bytes, 0, 20),
            // Some systems number raw IP 12 or 14, and each version has a type of its own too.
            RAW_IP | 12 | 14 | 228 | 229 => self.ip(bytes),
            // BSD loopback.
            0 | 108 => bytes.get(4..).and_then(|bytes| self.ip(bytes)),
            INFINIBAND => infiniband(bytes),
            ERF => self.erf(bytes),
            _ => return Err(UnknownLinkType),
        })
    }

    /// A header of `len` bytes with an EtherType at `type_at`, then any VLAN tags.
    fn typed<'a>(&self, bytes: &'a [u8], type_at: usize, len: usize) -> Option<Found<'a>> {
        let (mut ether_type, mut rest) = (be16(bytes, type_at)?, bytes.get(len..)?);
        while matches!(ether_type, 0x8100 | 0x88a8 | 0x9100) {
            (ether_type, rest) = (be16(rest, 2)?, rest.get(4..)?);
        }
        match ether_type {
            0x0800 | 0x86dd => self.ip(rest),
            0x8915 => global(rest, Carrier::RoceV1, None),
            _ => None,
        }
    }

    fn erf<'a>(&self, bytes: &'a [u8]) -> Option<Found<'a>> {
        // The top bit of the type, and of each extension header, says that another follows.
        let (kind, mut rest) = (*bytes.get(8)?, bytes.get(16..)?);
        let mut more = kind;
        while more & 0x80 != 0 {
            (more, rest) = (*rest.first()?, rest.get(8..)?);
        }
        match kind & 0x7f {
            21 => infiniband(rest),
            2 => self.typed(rest.get(2..)?, 12, 14),
            _ => None,
        }
    }

    fn ip<'a>(&self, bytes: &'a [u8]) -> Option<Found<'a>> {
        let sliced = LaxSlicedPacket::from_ip(bytes).ok()?;
        let Some(TransportSlice::Udp(udp)) = sliced.transport else { return None };
        let ips: [IpAddr; 2] = match sliced.net? {
            _ if udp.destination_port() != self.udp_port => return None,
            LaxNetSlice::Ipv4(ip) => {
                [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into)
            }
            LaxNetSlice::Ipv6(ip) => {
                [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into)
            }
            _ => return None,
        };
        transport(udp.payload(), ips.map(Address::Ip), Carrier::RoceV2, |_| {
            match Packet::parse(bytes).map(|packet| packet.verify()) {
                Ok(Err(FrameError::Icrc { expected, .. })) => Icrc::Bad { expected },
                Ok(_) => Icrc::Good,
                Err(_) => Icrc::Unchecked,
            }
        })
    }
}

/// A packet from its local route header on.
fn infiniband(bytes: &[u8]) -> Option<Found<'_>> {
    let lids = [be16(bytes, 6)?, be16(bytes, 2)?].map(|lid| Address::Lid(Lid::new(lid)));
    let len = usize::from(be16(bytes, 4)? & 0x7ff) * 4;
    let rest = bytes.get(LRH_LEN..len.min(bytes.len()))?;
    match bytes[1] & 3 {
        2 => transport(rest, lids, Carrier::InfiniBand, |frame| {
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
    let rest = &rest[..usize::from(be16(grh, 4)?).min(rest.len())];
    transport(rest, lids.unwrap_or([gid(8)?, gid(24)?]), carrier, |frame| {
        // Ones stand for the traffic class, the flow label and the hop limit.
        let mut masked = *grh;
        masked[0] |= 0x0f;
        masked[1..4].fill(0xff);
        masked[7] = 0xff;
        native_icrc(&[&[0xff; LRH_LEN], &masked], frame)
    })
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

/// A packet from its base transport header to its ICRC.
pub(super) fn transport(
    bytes: &[u8],
    ends: [Address; 2],
    carrier: Carrier,
    check: impl FnOnce(&Frame) -> Icrc,
) -> Option<Found<'_>> {
    let &[opcode, _, _, _, _, high, middle, low] = bytes.first_chunk()?;
    let qpn = Qpn::masked(u32::from_be_bytes([0, high, middle, low]));
    let for_the_cm = qpn.get() == 1 && bytes.get(21) == Some(&CM_CLASS);
    let content = match Frame::parse(bytes) {
        // The top three bits are the transport service: 0 is RC, 1 is UC and 5 is XRC.
        _ if matches!(opcode >> 5, 0 | 1 | 5) && qpn.get() > 1 => Content::Data(qpn),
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
        Err(error) => Content::Broken(error.to_string()),
    };
    Some(Found { ends, content })
}
