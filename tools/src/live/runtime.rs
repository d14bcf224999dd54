//! The runtime and the signals of the commands that hold connections.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// How long an exit waits for peers to acknowledge their disconnects. It covers one lost DREQ.
pub(crate) const SHUTDOWN_LIMIT: Duration = Duration::from_secs(6);

pub(crate) fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

/// SIGINT, SIGTERM and SIGHUP, caught from the moment that this is made.
pub(crate) struct Stop(Signal, Signal, Option<Signal>);

/// Whether SIGHUP is ignored, as under `nohup`.
fn ignores_hangups() -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    Some(u64::from_str_radix(ignored.trim(), 16).ok()? & 1 != 0)
}

impl Stop {
    pub(crate) fn new() -> io::Result<Self> {
        let hangup =
            (ignores_hangups() != Some(true)).then(|| signal(SignalKind::hangup())).transpose()?;
        Ok(Self(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, hangup))
    }

    /// Runs `work`, or gives `None` at the next signal.
    pub(crate) async fn unless_signalled<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            _ = self.0.recv() => None,
            _ = self.1.recv() => None,
            Some(()) = async { self.2.as_mut()?.recv().await } => None,
            result = work => Some(result),
        }
    }
}
