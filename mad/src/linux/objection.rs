//! One thing that Linux holds against a packet, and what it then does.

use core::fmt;
use core::net::IpAddr;

use crate::roce::FrameError;
use crate::{Gid, IpCmError, PKey, ParseError, RejectReason};

/// The most READs and atomics that a Soft-RoCE QP can have outstanding.
pub(super) const MAX_READS: u8 = 128;

/// What Linux does with a packet that it objects to. It is shown as the words after "Linux would".
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// It sends nothing.
    Dropped,
    /// It answers with a REJ for this reason.
    Refused(RejectReason),
    /// It answers, but to another address than the sender's.
    Misdirected,
}

impl fmt::Display for Fate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dropped => f.write_str("drop in silence"),
            Self::Refused(reason) => write!(f, "refuse with REJ {}", reason.get()),
            Self::Misdirected => f.write_str("answer to another address"),
        }
    }
}

/// A field that Linux does not take. Its words name the field, its value and the right one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's words say what it and its fields are")]
pub enum Objection {
    #[error("the EtherType is {found:#06x}, and the packet's IP version has {expected:#06x}")]
    EtherType { found: u16, expected: u16 },
    #[error("the IP version is {0}, and must be 4 or 6")]
    IpVersion(u8),
    #[error("the IPv4 header's length is {0} words, and must be 5, since RoCEv2 has no IP options")]
    IpHeaderLength(u8),
    #[error("the IPv4 header's checksum is {found:#06x}, and its bytes give {expected:#06x}")]
    IpChecksum { found: u16, expected: u16 },
    #[error("the IP header's length field makes the packet {stated} bytes, and it has {present}")]
    IpLength { stated: usize, present: usize },
    #[error("the IP source is {0}, which no peer can have")]
    IpSource(IpAddr),
    #[error("the IPv4 flags and fragment offset are {0:#06x}, and RoCEv2 is never fragmented")]
    Fragment(u16),
    #[error("the IP protocol is {0}, and must be UDP, 17, with no header between")]
    IpProtocol(u8),
    #[error("the UDP length is {stated}, and the IP header's length leaves {room} bytes")]
    UdpLength { stated: usize, room: usize },
    /// `is_partial` says that the field has what a host leaves there for its adapter to complete.
    #[error("the UDP checksum is {found:#06x}, and must be {expected:#06x}, or 0 for none")]
    UdpChecksum { found: u16, expected: u16, is_partial: bool },
    #[error("the BTH's P_Key is {0}, not 0xffff")]
    PKey(PKey),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Mad(#[from] ParseError),

    #[error("the REQ's P_Key is {0}, not 0xffff")]
    RequestPKey(PKey),
    #[error("the REQ's remote GID is {found}, not {expected}")]
    RemoteGid { found: Gid, expected: Gid },
    #[error("the REQ's GIDs {local} and {remote} are of different IP versions")]
    MixedGids { local: Gid, remote: Gid },
    #[error("RoCE has no alternate paths, so the alternate path's local LID must be 0")]
    AlternatePath,
    #[error("the REQ's transport type is not RC, UC or XRC")]
    TransportType,
    #[error(transparent)]
    IpCm(IpCmError),
    #[error("the IP CM header names the source {0}, which no peer can have")]
    IpCmSource(IpAddr),
    #[error("the IP CM header asks for {found}, and the packet goes to {expected}")]
    IpCmDestination { found: IpAddr, expected: IpAddr },
    #[error("the REQ's local GID is {found}, and the packet's source is {sender}")]
    LocalGid { found: Gid, sender: IpAddr },
    #[error(
        "the REP's responder resources are {found}, which is more than a QP can use: grant no more \
         than the REQ's initiator depth, {asked}"
    )]
    ResponderResources { found: u8, asked: u8 },
}

impl Objection {
    /// What Linux does about it.
    pub fn fate(&self) -> Fate {
        match self {
            Self::RequestPKey(_) | Self::RemoteGid { .. } | Self::MixedGids { .. } => {
                Fate::Refused(RejectReason::INVALID_GID)
            }
            Self::AlternatePath => Fate::Refused(RejectReason::INVALID_ALT_GID),
            Self::TransportType
            | Self::IpCm(_)
            | Self::IpCmSource(_)
            | Self::IpCmDestination { .. }
            | Self::ResponderResources { .. } => Fate::Refused(RejectReason::CONSUMER),
            Self::LocalGid { .. } => Fate::Misdirected,
            _ => Fate::Dropped,
        }
    }

    /// Whether it is a checksum as a host leaves it to its adapter. A capture on that host shows such
    /// a value, although the right one is on the wire.
    pub fn may_be_offloaded(&self) -> bool {
        matches!(
            self,
            Self::IpChecksum { found: 0, .. } | Self::UdpChecksum { is_partial: true, .. }
        )
    }
}
