//! What a stack's calls take and give.

use std::net::SocketAddr;
use std::string::String;
use std::vec::Vec;

use rdma_mad::linux::Objection;
use rdma_mad::{PKey, Qpn};

use crate::{Cid, DisconnectReason, FlatQpAttrs, Outcome, PrivateData, WorkError};

/// Names a link. No other link of its stack ever has the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// Names some work that was posted. No other work of its stack ever has the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WorkId(pub u64);

/// How much of a stack's memory each link may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest SEND that is taken. A longer one fails the QP. Once so many bytes are unread, the
    /// next message draws an RNR NAK, which makes the peer wait. Default 64 MiB.
    pub max_message: u32,
    /// With so many messages unread, the next draws an RNR NAK too. Default 1,024.
    pub max_unread: usize,
    /// The most work that is posted and not complete. Default 65,536.
    pub max_posted: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_message: 64 << 20, max_unread: 1024, max_posted: 1 << 16 }
    }
}

/// A place in the peer's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Remote {
    /// The address that the peer has told us. In a region of this crate, it counts from 0.
    pub address: u64,
    /// The key of its region or window.
    pub key: u32,
}

/// Something for a link's QP to do.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named as in verbs")]
pub enum Work {
    /// Sends a message, perhaps with immediate data.
    Send { data: Vec<u8>, immediate: Option<u32> },
    /// Sends a message that also invalidates the peer's window with this `key`.
    SendAndInvalidate { data: Vec<u8>, key: u32 },
    /// Writes to the peer's memory. With immediate data, the peer gets a message too.
    Write { to: Remote, data: Vec<u8>, immediate: Option<u32> },
    /// Reads the peer's memory.
    Read { from: Remote, len: u32 },
    /// Adds to 8 aligned bytes, and gives their old value in this machine's byte order.
    FetchAdd { at: Remote, add: u64 },
    /// Replaces 8 aligned bytes if they are `compare`, and gives their old value likewise.
    CompareSwap { at: Remote, compare: u64, swap: u64 },
}

impl Work {
    /// A plain SEND.
    pub fn send(data: impl Into<Vec<u8>>) -> Self {
        Self::Send { data: data.into(), immediate: None }
    }
}

/// A SEND of the peer, or with no data its WRITE with immediate data.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// What was sent.
    pub data: Vec<u8>,
    /// Its immediate data.
    pub immediate: Option<u32>,
    /// The key of our window that it has invalidated.
    pub invalidated: Option<u32>,
}

/// Something that has happened to a link.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's words say what its fields are")]
pub enum Event {
    /// A peer asks a listener for a new link. Call `accept` or `reject`.
    Request { link: LinkId, listener: Cid },
    /// The link is up, and takes work.
    Established(LinkId),
    /// `receive` has a message or a failure to give. Call it until it gives no more, since this comes
    /// again only after that.
    Readable(LinkId),
    /// Some work has ended. A READ or an atomic has bytes, and other work has none.
    Completed { work: WorkId, result: Result<Vec<u8>, WorkError> },
    /// The link's last event. Its messages can still be read, until `release`.
    Ended(LinkId),
}

/// What is known of a link.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LinkInfo {
    /// Our address.
    pub local: SocketAddr,
    /// The peer's.
    pub peer: SocketAddr,
    /// Our QP. A request has none until it is accepted.
    pub qpn: Option<Qpn>,
    /// The private data of the peer's REQ or REP.
    pub pdata: Option<PrivateData>,
    /// What the handshake has settled.
    pub attrs: Option<FlatQpAttrs>,
    /// Whether the link has ever been up.
    pub was_established: bool,
    /// How it has ended, if it has.
    pub end: Option<End>,
}

/// How a link has ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct End {
    /// The kind of end.
    pub outcome: Outcome,
    /// Why it was disconnected, if it was.
    pub why: Option<DisconnectReason>,
    /// The private data of the peer's REJ.
    pub pdata: Option<PrivateData>,
    /// What the network said of our packets, or what we held against the peer's reply.
    pub cause: Option<String>,
}

/// Why a packet was not taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Dropped {
    /// Linux would not take it.
    #[error("Linux would {} a packet in which {}", .0.fate(), .0)]
    Objection(Objection),
    /// It is for this QP, which does not exist or is connected to another host.
    #[error("the packet is data for QP {0}, which has no connection to its sender")]
    NoQp(Qpn),
    /// It has the first P_Key, and its QP the second.
    #[error("the BTH's P_Key is {0}, and its QP's is {1}")]
    PKey(PKey, PKey),
}
