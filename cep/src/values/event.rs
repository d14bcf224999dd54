//! What a manager tells its application.

use rdma_mad::AprStatus;

use crate::{Cid, Outcome};

/// Something happened to a CEP. An event only notifies: what the peer sent is read by cid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The CEP. For a request, it is a new one.
    pub cid: Cid,
    /// What happened.
    pub kind: EventKind,
    /// The listener that took the request, if the peer began it. It may be destroyed by now.
    pub listener: Option<Cid>,
}

/// The kinds of [`Event`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// A REQ reached a listener. Call `accept` or `reject`.
    Request,
    /// A SIDR_REQ reached a listener. Call `answer`.
    Lookup,
    /// The peer accepted. Move the QP to RTS and call `confirm`, or call `reject`.
    Reply,
    /// The peer sent an MRA: its answer will take longer.
    Delayed,
    /// The connection is up.
    Established,
    /// The peer proposes an alternate path. Call `answer_path`.
    PathProposed,
    /// The peer answered our proposal of a path.
    PathAnswered(AprStatus),
    /// The peer never answered our proposal of a path.
    PathTimedOut,
    /// The final event, of which each connection and look-up has exactly one. Call `destroy` once
    /// its data is read. If the peer disconnected, that or `disconnect` sends the DREP.
    Ended(Outcome),
    /// After [`Ended`](Self::Ended): no packet of the old connection is left, so its QP may be
    /// used again. It does not come for a look-up, or if the CEP went straight to [`State::Closed`].
    TimewaitExit,
}

/// Where a CEP is in the protocol.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// It is a listener.
    Listening,
    /// Waiting for the peer's REP.
    ReqSent,
    /// Waiting for the application to accept or reject.
    ReqReceived,
    /// Waiting for the peer's RTU.
    RepSent,
    /// Waiting for the application to confirm or reject.
    RepReceived,
    /// Connected.
    Established,
    /// Waiting for the peer's DREP.
    DreqSent,
    /// Ended by the peer, and waiting for the application to release the DREP.
    DreqReceived,
    /// Waiting for the peer's SIDR_REP.
    SidrReqSent,
    /// Waiting for the application to answer a look-up.
    SidrReqReceived,
    /// Ended, and still answering the peer's repeats.
    Timewait,
    /// Ended. Only its cached data is left, and the memory of a REJ that the peer may have missed.
    Closed,
}
