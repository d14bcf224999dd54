//! Why no path was found.

use rdma_mad::sa::SaStatus;

/// Why the subnet administrator gave no path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum PathError {
    /// It knows of none.
    #[error(
        "no path: check the peer's GID, that its link is up, and that both ports are in the partition"
    )]
    NoPath,
    /// It was silent until the deadline.
    #[error("no answer from the subnet manager: check that one is running, with `sminfo`")]
    NoAnswer,
    /// It said until the deadline that it was busy.
    #[error("the subnet manager is too busy to give a path: try again, or wait longer")]
    Busy,
    /// Our port is not active, so it cannot be asked.
    #[error("the port is down: check its cable, and that a subnet manager has brought it up")]
    PortDown,
    /// It refused the query with this status.
    #[error("the subnet manager refused the path query with status {0}: see its log")]
    Refused(SaStatus),
}
