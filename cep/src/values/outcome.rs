//! How a connection or a look-up ends.

use core::fmt;

use rdma_mad::{RejectReason, SidrStatus};

use crate::PathError;

/// How a connection or a look-up ended, with the distinctions that uDAPL makes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The peer's application refused our request: REJ 28. Its private data is cached.
    /// A peer that dies holding the request does the same, with all-zero data.
    Rejected,
    /// Any other REJ: the peer's CM refused, or the peer walked away from its own request.
    Refused(RejectReason),
    /// The peer never answered.
    Unreachable,
    /// Our own deadline passed.
    TimedOut,
    /// The transport failed, or the peer broke its framing.
    Broken,
    /// One side disconnected. A [`DisconnectReason`] says why.
    Disconnected,
    /// We rejected or withdrew.
    Cancelled,
    /// The look-up found its service.
    Resolved,
    /// The look-up failed: the peer's application rejected it, or its CM could not answer.
    Unresolved(SidrStatus),
    /// The subnet administrator gave no path to the peer's GID.
    NoPath(PathError),
}

impl Outcome {
    pub(crate) fn of_lookup(status: SidrStatus) -> Self {
        if status == SidrStatus::SUCCESS { Self::Resolved } else { Self::Unresolved(status) }
    }

    /// The reason of the REJ that ended it, if one did.
    pub fn reject_reason(self) -> Option<RejectReason> {
        match self {
            Self::Rejected => Some(RejectReason::CONSUMER),
            Self::Refused(reason) => Some(reason),
            _ => None,
        }
    }

    /// The `RDMA_CM_EVENT_*` number that librdmacm gives a connection that ends so.
    pub fn rdma_cm_event(self) -> u32 {
        match self {
            Self::NoPath(_) => 3,
            Self::Cancelled => 6,
            Self::Unreachable | Self::TimedOut | Self::Unresolved(_) => 7,
            Self::Rejected | Self::Refused(_) => 8,
            Self::Resolved => 9,
            Self::Disconnected => 10,
            Self::Broken => 11,
        }
    }

    /// The `DAT_CONNECTION_EVENT_*` number that uDAPL gives a connection that ends so.
    pub fn dat_event(self) -> u32 {
        match self {
            Self::Resolved => 0x4001,
            Self::Rejected | Self::Unresolved(SidrStatus::REJECTED) => 0x4002,
            Self::Refused(_) | Self::Unresolved(_) => 0x4003,
            Self::Disconnected | Self::Cancelled => 0x4005,
            Self::Broken => 0x4006,
            Self::TimedOut => 0x4007,
            Self::Unreachable | Self::NoPath(_) => 0x4008,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Rejected => f.write_str("rejected by the peer's application"),
            Self::Refused(reason @ RejectReason::INVALID_SERVICE_ID) => {
                write!(f, "rejected with reason {reason}: nothing listens on that port")
            }
            Self::Refused(reason @ RejectReason::STALE_CONNECTION) => {
                write!(f, "rejected with reason {reason}: the QPN was still in use; try again")
            }
            Self::Refused(reason @ RejectReason::INVALID_MTU) => {
                write!(f, "rejected with reason {reason}: offer a smaller MTU, or raise the peer's")
            }
            Self::Refused(reason) => write!(f, "rejected with reason {reason}"),
            Self::Unreachable => f.write_str("no answer to any retry: check the peer's address"),
            Self::TimedOut => f.write_str("no answer in time: check the peer, or wait longer"),
            Self::Broken => f.write_str("the transport failed"),
            Self::Disconnected => f.write_str("disconnected"),
            Self::Cancelled => f.write_str("given up on this side"),
            Self::Resolved => f.write_str("resolved"),
            Self::Unresolved(status) => write!(f, "the look-up failed with status {status}"),
            Self::NoPath(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for Outcome {}

#[cfg(feature = "std")]
impl Outcome {
    pub(crate) fn io_kind(self) -> std::io::ErrorKind {
        use std::io::ErrorKind;
        match self {
            Self::Rejected | Self::Refused(_) | Self::Unresolved(_) => ErrorKind::ConnectionRefused,
            Self::NoPath(PathError::PortDown) => ErrorKind::NetworkDown,
            Self::Unreachable | Self::NoPath(PathError::NoPath) => ErrorKind::HostUnreachable,
            Self::NoPath(_) => ErrorKind::NetworkUnreachable,
            Self::TimedOut => ErrorKind::TimedOut,
            Self::Broken => ErrorKind::ConnectionReset,
            Self::Cancelled => ErrorKind::ConnectionAborted,
            Self::Disconnected | Self::Resolved => ErrorKind::NotConnected,
        }
    }
}

#[cfg(feature = "std")]
impl From<Outcome> for std::io::Error {
    fn from(outcome: Outcome) -> Self {
        Self::new(outcome.io_kind(), outcome)
    }
}

/// Why a connection ended with [`Outcome::Disconnected`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DisconnectReason {
    /// The peer sent a DREQ.
    ByPeer,
    /// We sent a DREQ, and the peer answered it or sent its own.
    ByUs,
    /// We sent a DREQ, and it was not answered.
    NoAnswer,
    /// The peer offered the connection's QP again, so it has forgotten the connection.
    Stale,
    /// The peer did not answer the keepalive.
    Keepalive,
}

impl DisconnectReason {
    /// One word for it: `peer`, `us`, `no_answer`, `stale` or `keepalive`.
    pub fn name(self) -> &'static str {
        match self {
            Self::ByPeer => "peer",
            Self::ByUs => "us",
            Self::NoAnswer => "no_answer",
            Self::Stale => "stale",
            Self::Keepalive => "keepalive",
        }
    }
}

impl fmt::Display for DisconnectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ByPeer => "by the peer",
            Self::ByUs => "by us",
            Self::NoAnswer => "by us, with no answer from the peer",
            Self::Stale => "as stale: the peer used its QP again",
            Self::Keepalive => "by the keepalive: the peer stopped answering",
        })
    }
}
