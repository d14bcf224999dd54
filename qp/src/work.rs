//! Work that is posted to a QP, and its completions.

use alloc::string::String;
use alloc::vec::Vec;

use rdma_mad::{Path, QKey, Qpn};

use crate::{Access, Denied, Span};

/// The longest message. At the smallest MTU it takes a quarter of the PSNs.
pub const MAX_MESSAGE: u32 = 1 << 30;

/// What travels with a message besides its data.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Extra {
    /// Nothing.
    #[default]
    None,
    /// Immediate data, in the order of the wire.
    Immediate([u8; 4]),
    /// A key of the recipient, which the message invalidates.
    Invalidate(u32),
}

/// The binding of a memory window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bind {
    /// The window's key as it is now.
    pub window: u32,
    /// Its key from now on.
    pub new_key: u32,
    /// The local key of the region.
    pub region: u32,
    /// Where the window begins in the region.
    pub address: u64,
    /// Its length.
    pub len: u64,
    /// What peers may do through it.
    pub access: Access,
}

/// What a request does. A remote `address` and `key` name the peer's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of verbs")]
pub enum Operation {
    Send(Extra),
    Write {
        address: u64,
        key: u32,
        immediate: Option<[u8; 4]>,
    },
    Read {
        address: u64,
        key: u32,
    },
    CompareSwap {
        address: u64,
        key: u32,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        address: u64,
        key: u32,
        add: u64,
    },
    /// Eight bytes, which the peer stores at once.
    AtomicWrite {
        address: u64,
        key: u32,
    },
    Invalidate {
        key: u32,
    },
    Bind(Bind),
    /// Work that its owner could not read. It fails in its turn.
    Malformed,
}

impl Operation {
    /// Whether its answer is more than an ACK, so that the peer must keep a place for it.
    pub fn has_response(self) -> bool {
        matches!(
            self,
            Self::Read { .. }
                | Self::CompareSwap { .. }
                | Self::FetchAdd { .. }
                | Self::AtomicWrite { .. }
        )
    }

    /// The opcode of its completion.
    pub fn kind(self) -> Kind {
        match self {
            Self::Send(_) | Self::Malformed => Kind::Send,
            Self::Write { .. } => Kind::Write,
            Self::Read { .. } => Kind::Read,
            Self::CompareSwap { .. } => Kind::CompareSwap,
            Self::FetchAdd { .. } => Kind::FetchAdd,
            Self::AtomicWrite { .. } => Kind::AtomicWrite,
            Self::Invalidate { .. } => Kind::Invalidate,
            Self::Bind(_) => Kind::Bind,
        }
    }
}

/// A request's local bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Data {
    /// In registered memory, in this order.
    Spans(Vec<Span>),
    /// Copied when the request was posted.
    Inline(Vec<u8>),
}

impl Data {
    /// How many bytes it has.
    #[allow(clippy::len_without_is_empty, reason = "nobody asks")]
    pub fn len(&self) -> u64 {
        match self {
            Self::Spans(spans) => spans.iter().map(|span| u64::from(span.len)).sum(),
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }

    /// The registered memory that it names.
    pub fn spans(&self) -> &[Span] {
        if let Self::Spans(spans) = self { spans } else { &[] }
    }
}

/// Where a datagram goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Destination {
    /// Its addresses and its traffic class.
    pub path: Path,
    /// The recipient's QP.
    pub qpn: Qpn,
    /// The recipient's key. One with its highest bit set stands for the sender's own.
    pub qkey: QKey,
}

/// An entry of the send queue.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Request {
    /// The owner's name for it.
    pub id: u64,
    /// What it does.
    pub operation: Operation,
    /// What it sends, or where its response goes.
    pub data: Data,
    /// Only UD has one, and must.
    pub destination: Option<Destination>,
    /// It is passed on to the completion.
    pub is_signaled: bool,
    /// Whether the recipient is to be woken.
    pub is_solicited: bool,
    /// Whether it waits for all earlier READs and atomics.
    pub is_fenced: bool,
}

impl Request {
    /// A signaled request, for a connected QP.
    pub fn new(id: u64, operation: Operation, data: Data) -> Self {
        Self {
            id,
            operation,
            data,
            destination: None,
            is_signaled: true,
            is_solicited: false,
            is_fenced: false,
        }
    }
}

/// An entry of the receive queue.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Receive {
    /// The owner's name for it.
    pub id: u64,
    /// Where the message goes. A datagram follows 40 bytes that end with its IP header.
    pub spans: Vec<Span>,
}

/// `enum ibv_wc_status`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of verbs")]
pub enum Status {
    Success = 0,
    LocalLength = 1,
    LocalOperation = 2,
    LocalProtection = 4,
    Flushed = 5,
    WindowBind = 6,
    BadResponse = 7,
    LocalAccess = 8,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetriesExceeded = 12,
    RnrRetriesExceeded = 13,
}

/// `enum ibv_wc_opcode`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of verbs")]
pub enum Kind {
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Bind = 5,
    Invalidate = 6,
    AtomicWrite = 9,
    Receive = 128,
    /// A receive that a WRITE with immediate data has used up.
    ReceiveOfWrite = 129,
}

/// The end of a request or of a receive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Completion {
    /// The owner's name for the work.
    pub id: u64,
    /// Which work it was.
    pub kind: Kind,
    /// How it ended.
    pub status: Status,
    /// The length of the message.
    pub len: u32,
    /// What came with a received message.
    pub extra: Extra,
    /// The sender of a datagram.
    pub source: Option<Qpn>,
    /// `false` for a request that succeeded and was not signaled.
    pub is_wanted: bool,
    /// Whether the sender of a received message asked that its recipient be woken.
    pub is_solicited: bool,
}

impl Completion {
    /// A completion that is wanted, of no bytes.
    pub fn new(id: u64, kind: Kind, status: Status) -> Self {
        Self {
            id,
            kind,
            status,
            len: 0,
            extra: Extra::None,
            source: None,
            is_wanted: true,
            is_solicited: false,
        }
    }

    /// Whether it belongs to the receive queue.
    pub fn is_receive(&self) -> bool {
        matches!(self.kind, Kind::Receive | Kind::ReceiveOfWrite)
    }
}

/// A status other than success, and its cause in words.
#[derive(Debug, Clone)]
pub(crate) struct Failure(pub(crate) Status, pub(crate) String);

impl Status {
    pub(crate) fn because(self, cause: impl Into<String>) -> Failure {
        Failure(self, cause.into())
    }

    pub(crate) fn denied(self) -> impl Fn(Denied) -> Failure {
        move |Denied(cause)| Failure(self, cause)
    }
}
