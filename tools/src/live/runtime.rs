//! The runtime and the signals of the commands that hold connections.

use std::io;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// How long an exit waits for peers to acknowledge their disconnects. It covers one lost DREQ.
pub(crate) const SHUTDOWN_LIMIT: Duration = Duration::from_secs(6);

pub(crate) fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

/// SIGINT, SIGTERM and SIGHUP, caught from the moment that this is made.
pub(crate) struct Stop {
    interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
    has_come: bool,
}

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
        let (interrupt, terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        Ok(Self { interrupt, terminate, hangup, has_come: false })
    }

    /// Whether a signal has cut some work short.
    pub(crate) fn has_come(&self) -> bool {
        self.has_come
    }

    /// Runs `work`, or gives `None` at the next signal.
    pub(crate) async fn unless_signalled<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let result = tokio::select! {
            _ = self.interrupt.recv() => None,
            _ = self.terminate.recv() => None,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => None,
            result = work => Some(result),
        };
        self.has_come |= result.is_none();
        result
    }
}
