//! Why a call was refused.

use rdma_mad::{ServiceId, TooLong};

use crate::{Cid, Counter, State};

fn limit_of(counter: Counter) -> &'static str {
    match counter {
        Counter::EventsFull => "max_queued_events",
        Counter::SendQueueFull => "max_queued_datagrams",
        Counter::MemoryFull => "messages",
        _ => "max_connections",
    }
}

/// A call that was refused. It changed nothing, and sent nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// No CEP has this cid.
    #[error("cid {0} is unknown or was destroyed")]
    UnknownCid(Cid),
    /// The CEP's state does not allow the call.
    #[error("cannot {call} in state {state:?}: {remedy}")]
    #[non_exhaustive]
    WrongState {
        /// What was asked.
        call: &'static str,
        /// The state at the time.
        state: State,
        /// What would be right in that state.
        remedy: &'static str,
    },
    /// Private data or additional information does not fit its field.
    #[error(transparent)]
    TooLong(#[from] TooLong),
    /// A limit is reached. This is its counter.
    #[error("`{}` is reached: poll the manager, destroy what has ended, or raise the limit", limit_of(*.0))]
    Busy(Counter),
    /// Another listener would take some of the same requests.
    #[error("service {0} already has a listener: choose another port, address or pattern")]
    ServiceInUse(ServiceId),
    /// A parameter makes no sense, for this reason.
    #[error("{0}")]
    Invalid(&'static str),
}
