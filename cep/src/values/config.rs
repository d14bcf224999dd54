//! Timing and limits.

use core::time::Duration;

use rdma_mad::{CmRetries, Guid, RnrTimer, TimeExponent};

/// The settings of a manager. The timing defaults are those of Linux's rdma_cm.
///
/// ```
/// let mut config = rdma_cep::Config::default();
/// config.response_timeout = rdma_cep::mad::TimeExponent::new(16)?; // 268 ms
/// # Ok::<(), rdma_cep::mad::RangeError>(())
/// ```
///
/// One address can fill only eight ninths of `backlog`, `max_half_open` and `max_connections`,
/// rounded up, so that a flood leaves room for the others.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The GUID that peers know us by. The default is the transport's, or else a random one.
    /// Keep it across restarts, and peers will notice their stale connections.
    pub ca_guid: Option<Guid>,
    /// How long either side may take to answer, on connections that we open. Default 20, 4.3 s.
    pub response_timeout: TimeExponent,
    /// How often either side repeats a message, on connections that we open. Default 15.
    pub max_cm_retries: CmRetries,
    /// If set, each wait for an answer is twice the last, up to this, plus a random part of up to
    /// a quarter. Default none: the interval is fixed.
    pub backoff: Option<Duration>,
    /// Whether a REQ or a DREQ is repeated after three of its peer's round trips, or 20 ms if that is
    /// longer, once the peer's answers have been timed. Up to four such copies come before the
    /// protocol's own first repeat, and use up no retry. Default true.
    pub repeats_early: bool,
    /// The time that an MRA asks for, when a peer repeats a message that the application has not
    /// answered yet. With none, only [`delay`](crate::Manager::delay) sends MRAs. Default 24, 69 s.
    pub service_timeout: Option<TimeExponent>,
    /// How long our adapter may take to acknowledge a packet. Default 15, 134 ms.
    pub ca_ack_delay: TimeExponent,
    /// The RNR timer in our QP attributes. Default 0.
    pub min_rnr_timer: RnrTimer,
    /// The initiator depth and responder resources, where a call gives none. Default 16.
    pub read_depth: u8,
    /// Whether read depths are lowered to what the REQ offered, in our REP and in the peer's. Linux
    /// takes both on trust, which suits a program that knows its adapter's limits. Default true.
    pub lowers_read_depths: bool,
    /// The most unanswered requests to one peer, and apart from them the most unanswered DREQs.
    /// Others wait their turn; replies never do. Default 128, a quarter of a Linux peer's receive
    /// queue.
    pub window: usize,
    /// The most unanswered requests of a listener that names no backlog. Default 4,096.
    pub backlog: usize,
    /// The most connections and look-ups. Lingering ones count, but give way to new ones, oldest
    /// first. When all the others are established, a request draws REJ 3. Default 2,097,152.
    pub max_connections: usize,
    /// The most incoming requests that are neither established nor over. Default 32,768.
    pub max_half_open: usize,
    /// The most destroyed CEPs that linger, in timewait or to repeat a refusal. More are forgotten
    /// at once. Default 16,384.
    pub max_timewait: usize,
    /// The length of the send queue at which repeats and new requests are dropped. Default 65,536.
    pub max_queued_datagrams: usize,
    /// The length of the event queue at which new work is refused. Events of existing connections
    /// are never dropped. Default 262,144.
    pub max_queued_events: usize,
    /// The cap on any one wait whose length a peer names. Default 80 s.
    pub max_peer_timeout: Duration,
    /// The longest that we wait for one answer, over all repeats and MRAs. Default 300 s.
    pub max_wait: Duration,
    /// The most timers that one call of `handle_timeout` serves. Default 1,024.
    pub max_timers_per_call: usize,
    /// If set, each peer with an established connection is probed this often, at least 10 ms apart.
    /// A probe is repeated `max_cm_retries` times, after half of this or `response_timeout` if that
    /// is less. If none is answered, the peer's connections end. Default none.
    pub keepalive: Option<Duration>,
}

impl Config {
    /// The most copies of one message that [`repeats_early`](Self::repeats_early) adds.
    pub const MAX_EARLY_REPEATS: u8 = 4;

    /// How long the keepalive waits for the answer to one probe, if it probes every `interval`.
    pub(crate) fn probe_timeout(&self, interval: Duration) -> Duration {
        (interval / 2).min(self.response_timeout.duration())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            ca_guid: None,
            response_timeout: TimeExponent::masked(20),
            max_cm_retries: CmRetries::MAX,
            backoff: None,
            repeats_early: true,
            service_timeout: Some(TimeExponent::masked(24)),
            ca_ack_delay: TimeExponent::masked(15),
            min_rnr_timer: RnrTimer::default(),
            read_depth: 16,
            lowers_read_depths: true,
            window: 128,
            backlog: 4096,
            max_connections: 1 << 21,
            max_half_open: 1 << 15,
            max_timewait: 1 << 14,
            max_queued_datagrams: 1 << 16,
            max_queued_events: 1 << 18,
            max_peer_timeout: Duration::from_secs(80),
            max_wait: Duration::from_secs(300),
            max_timers_per_call: 1024,
            keepalive: None,
        }
    }
}
