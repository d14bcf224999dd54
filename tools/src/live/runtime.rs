//! The runtime and the signals of the commands that hold connections.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// How long an exit waits for peers to acknowledge their disconnects. It covers one lost DREQ.
pub(crate) const SHUTDOWN_LIMIT: Duration = Duration::from_secs(6);

pub(crate) fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

/// SIGINT and SIGTERM, caught from the moment that this is made.
pub(crate) struct Stop(Signal, Signal);

impl Stop {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    /// Runs `work`, or gives `None` at the next signal.
    pub(crate) async fn unless_signalled<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            _ = self.0.recv() => None,
            _ = self.1.recv() => None,
            result = work => Some(result),
        }
    }
}
