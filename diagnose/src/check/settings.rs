//! What a check is asked to do.

use std::net::SocketAddr;
use std::time::Duration;

use rdma_cep::mad::{Route, TooLong};

/// What to check.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The listener's address, which is ours if there is no `route`.
    pub address: SocketAddr,
    /// The way to the listener under test. With none we listen, and so test a client.
    pub route: Option<Route>,
    /// The cases to run. With none, all are run.
    pub cases: Vec<String>,
    /// How long each answer may take.
    pub timeout: Duration,
    /// The peer's timers take this many times as long as the protocol says.
    pub time_scale: f64,
    /// The private data of our REQs or REPs.
    pub pdata: Vec<u8>,
    /// With the same seed and answers, the same packets are sent.
    pub seed: u64,
}

/// Why [`Settings`] make no sense.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    /// A name is no case's. The second field lists those that there are.
    #[error("there is no case {0:?}: choose from {1}")]
    UnknownCase(String, String),
    /// The time scale is out of range.
    #[error("the time scale must be from 0.000000001 to 1000000")]
    TimeScale,
    /// The private data does not fit.
    #[error(transparent)]
    TooLong(#[from] TooLong),
}
