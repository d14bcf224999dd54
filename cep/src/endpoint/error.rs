//! What the address-level API fails with.

use std::boxed::Box;
use std::net::SocketAddr;
use std::string::String;
use std::{fmt, io};

use crate::{CallError, Outcome, PrivateData};

/// A failure of the address-level API. It converts to a [`std::io::Error`] of the fitting kind.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection or look-up ended before the wait had what it waited for.
    #[error("{0}")]
    Ended(Box<Ending>),
    /// The call was refused.
    #[error(transparent)]
    Call(#[from] CallError),
    /// Work on a QP has failed.
    #[cfg(feature = "stack")]
    #[error(transparent)]
    Work(#[from] crate::WorkError),
    /// The system refused, or the transport is dead.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The wait was cancelled.
    #[error("the wait was cancelled")]
    Cancelled,
    /// The listener was dropped, or the endpoint was shut down.
    #[error("the listener, the endpoint or the device is closed: open a new one")]
    Closed,
    /// The endpoint was opened by this process's parent, whose thread did not survive the `fork`.
    #[error("the endpoint belongs to the parent process: open a new one after the fork")]
    Forked,
}

impl Error {
    /// How the connection ended, if that is the failure.
    pub fn outcome(&self) -> Option<Outcome> {
        match self {
            Self::Ended(ending) => Some(ending.outcome),
            _ => None,
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Io(error) => return error,
            Error::Ended(ref ending) => ending.outcome.io_kind(),
            Error::Call(CallError::ServiceInUse(_)) => io::ErrorKind::AddrInUse,
            Error::Call(CallError::Busy(_)) => io::ErrorKind::ResourceBusy,
            Error::Call(_) => io::ErrorKind::InvalidInput,
            #[cfg(feature = "stack")]
            Error::Work(_) => io::ErrorKind::BrokenPipe,
            Error::Cancelled => io::ErrorKind::ConnectionAborted,
            Error::Closed | Error::Forked => io::ErrorKind::NotConnected,
        };
        Self::new(kind, error)
    }
}

/// The end of a connection that did not come up.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Ending {
    /// How it ended.
    pub outcome: Outcome,
    /// Our address.
    pub local: SocketAddr,
    /// The peer's address.
    pub peer: SocketAddr,
    /// The private data of the peer's refusal, if it sent one.
    pub pdata: Option<PrivateData>,
    pub(crate) cause: Option<String>,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "between {} and {}: {}", self.local, self.peer, self.outcome)?;
        self.cause.iter().try_for_each(|cause| write!(f, ": {cause}"))
    }
}

/// A call whose parameters were refused. It changed nothing, so the handle can be used again.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<T> {
    /// The handle that the call would have used up.
    pub handle: T,
    /// What is wrong with the parameters.
    pub error: CallError,
}
