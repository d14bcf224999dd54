//! The manager's log lines. They are kept out of line, so that they cost one test when off.

use rdma_mad::Gid;

use crate::{Cid, EventKind, State};

#[inline(always)]
pub(crate) fn is_on() -> bool {
    tracing::Level::DEBUG <= tracing::level_filters::LevelFilter::current()
}

#[cold]
pub(crate) fn transition(cid: Cid, peer: Gid, from: State, to: State) {
    tracing::debug!(%cid, %peer, ?from, ?to, "transition");
}

#[cold]
pub(crate) fn event(cid: Cid, kind: EventKind) {
    tracing::debug!(%cid, ?kind, "event");
}
