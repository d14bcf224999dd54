//! What reading a capture gives.

use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::time::Duration;
use std::{fmt, io};

use rdma_cep::mad::roce::{self, Frame, FrameError};
use rdma_cep::mad::sa::SaMad;
use rdma_cep::mad::{Lid, MAD_LEN, Mad, Psn, Qpn};
use rdma_cep::transport::Mac;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Address {
    /// An IP address or a GID.
    Ip(IpAddr),
    Lid(Lid),
    /// The MAD came without a packet.
    Unknown,
}

/// The addresses of every packet are hashed, so each takes one write, where a derived hash takes three.
impl Hash for Address {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Ip(IpAddr::V4(ip)) => ip.to_bits().hash(hasher),
            Self::Ip(IpAddr::V6(ip)) => ip.to_bits().hash(hasher),
            Self::Lid(lid) => lid.hash(hasher),
            Self::Unknown => {}
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Lid(lid) => write!(f, "LID {lid}"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carrier {
    RoceV2,
    RoceV1,
    InfiniBand,
    None,
}

impl Carrier {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::RoceV2 => "RoCEv2",
            Self::RoceV1 => "RoCEv1",
            Self::InfiniBand => "InfiniBand",
            Self::None => "none",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Icrc {
    Good,
    Bad {
        expected: u32,
    },
    /// The headers that it covers are not there.
    Unchecked,
}

/// A CM message, and the packet that it came in.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seen<'a, M = Mad> {
    pub(crate) mad: &'a M,
    pub(crate) frame: Option<&'a Frame>,
    pub(crate) carrier: Carrier,
    pub(crate) icrc: Icrc,
}

#[derive(Debug)]
pub(crate) enum Content<'a> {
    Message(Seen<'a>),
    /// A query for a path, or its answer.
    Administration(Seen<'a, SaMad>),
    /// It was meant for a CM, which would drop it for this reason.
    Broken(String),
    /// The start of a MAD, whose packet was cut short on its way into the capture.
    Cut(Carrier, &'a [u8]),
    Data(Data<'a>),
    /// A congestion notification (CNP) for this QP.
    Congestion(Qpn),
    /// A packet of a datagram QP.
    Datagram,
    Icmp(Undelivered<'a>),
    /// The start of an iWARP connection.
    Iwarp,
}

impl Content<'_> {
    /// The message that begins with `bytes`, with zeros for the rest, if they hold its IDs and its QP.
    pub(crate) fn padded(bytes: &[u8]) -> Option<Mad> {
        const LEAST: usize = 48;
        let mut whole = [0; MAD_LEN];
        whole.iter_mut().zip(bytes).for_each(|(to, byte)| *to = *byte);
        Mad::parse(&whole).ok().filter(|_| bytes.len() >= LEAST).copied()
    }
}

/// What an ICMP message says of a RoCEv2 packet.
#[derive(Debug)]
pub(crate) struct Undelivered<'a> {
    /// The source and the destination of that packet.
    pub(crate) ends: [Address; 2],
    /// As much of it as is quoted, from its BTH on.
    pub(crate) quoted: &'a [u8],
    pub(crate) why: String,
}

/// What a packet's Ethernet header says.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Link {
    /// The source and the destination.
    pub(crate) macs: Option<[Mac; 2]>,
    /// The EtherType before the IP packet.
    pub(crate) ether_type: Option<u16>,
    /// The innermost VLAN tag.
    pub(crate) tag: Option<u16>,
}

impl Link {
    pub(crate) fn vlan(self) -> Option<u16> {
        self.tag.map(|tag| tag & 0xfff)
    }

    pub(crate) fn priority(self) -> Option<u8> {
        self.tag.map(|tag| (tag >> 13) as u8)
    }
}

/// A packet of a connected QP.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Data<'a> {
    pub(crate) qpn: Qpn,
    pub(crate) psn: Psn,
    /// From its BTH on, which is whole.
    pub(crate) bytes: &'a [u8],
    /// Its length on the wire, from its BTH to its ICRC.
    pub(crate) len: usize,
    /// On RoCEv2.
    pub(crate) traffic_class: Option<u8>,
    /// As for an [`Item`].
    pub(crate) ip_packet: &'a [u8],
}

impl Data<'_> {
    pub(crate) fn has_bad_icrc(&self) -> bool {
        matches!(roce::verify_icrc(self.ip_packet), Err(FrameError::Icrc { .. }))
    }
}

/// One frame that concerns RDMA.
#[derive(Debug)]
pub struct Item<'a> {
    /// From 1, as Wireshark counts.
    pub number: u64,
    /// Since the Unix epoch. Hex has none.
    pub(crate) time: Option<Duration>,
    /// A hash of the outer headers, which differ between interfaces. `None` where the link layer is
    /// that of many interfaces at once.
    pub(crate) vantage: Option<u32>,
    pub(crate) link: Link,
    pub(crate) source: Address,
    pub(crate) destination: Address,
    /// From the IP header on, on RoCEv2. Otherwise it is empty.
    pub(crate) ip_packet: &'a [u8],
    pub(crate) content: Content<'a>,
}

/// Why reading stopped before the end.
#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    /// The input could not be read or unpacked.
    #[error("cannot be read: {0}")]
    Read(io::Error),
    /// The content is damaged, or is no capture.
    #[error("{0}")]
    Invalid(String),
    /// The sink failed.
    #[error(transparent)]
    Sink(io::Error),
}

/// Takes each frame that concerns RDMA.
pub type Sink<'a> = dyn FnMut(Item<'_>) -> io::Result<()> + 'a;
