//! Why work on a QP has failed.

use std::string::String;

use rdma_qp::Status;

/// A SEND, a WRITE, a READ, an atomic or a receive has failed, and so has its QP.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{status:?}: {cause}")]
#[non_exhaustive]
pub struct WorkError {
    /// The status that verbs would give. It is `Flushed` if the QP had stopped before this work's turn.
    pub status: Status,
    /// What stopped the QP, in words.
    pub cause: String,
}
