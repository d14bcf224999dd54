//! The side that connects and disconnects.

use std::time::{self, Duration};

use hdrhistogram::Histogram;
use rdma_cep::mad::Kind;
use rdma_cep::{
    CallError, Cid, ConnectParams, Event, EventKind, Instant, Manager, Outcome, Qpn, Target,
};
use rustc_hash::FxHashMap;

use super::payload;
use rdma_cep_diagnose::check::random_qpn;

/// Long enough for a few lost packets, and short enough to notice a wrong address.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Client {
    target: Target,
    pub(super) window: usize,
    unstarted: u64,
    /// Only our own listener's private data is known.
    compares: bool,
    qpn: Qpn,
    /// When each cycle began, until its reply is found to be wrong.
    running: FxHashMap<Cid, Option<Instant>>,
    pub(super) done: u64,
    pub(super) failed: u64,
    pub(super) first_failure: Option<String>,
    /// From the call of connect to the reply, in nanoseconds.
    pub(super) latency: Histogram<u64>,
    pub(super) finished: Option<time::Instant>,
}

impl Client {
    pub(super) fn new(
        target: Target,
        window: usize,
        cycles: u64,
        compares: bool,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            target,
            window,
            unstarted: cycles,
            compares,
            qpn: random_qpn(),
            running: FxHashMap::default(),
            done: 0,
            failed: 0,
            first_failure: None,
            latency: Histogram::new_with_max(2 * CONNECT_TIMEOUT.as_nanos() as u64, 2)?,
            finished: None,
        })
    }

    /// Starts cycles until the window is full, and says whether any is under way.
    pub(super) fn refill(
        &mut self,
        manager: &mut Manager,
        now: Instant,
    ) -> Result<bool, CallError> {
        // If nothing at all has worked, the rest would only take as long to fail.
        let hopeless = self.done == 0 && self.failed > 0;
        while self.unstarted > 0 && self.running.len() < self.window && !hopeless {
            self.qpn = self.qpn.next_connectable();
            let params =
                ConnectParams::new(self.qpn).pdata(payload::of(Kind::Req)).timeout(CONNECT_TIMEOUT);
            self.running.insert(manager.connect(now, &self.target, &params)?, Some(now));
            self.unstarted -= 1;
        }
        if self.running.is_empty() {
            self.finished = Some(time::Instant::now());
        }
        Ok(!self.running.is_empty())
    }

    /// Says whether the event was for one of its cycles.
    pub(super) fn on_event(
        &mut self,
        manager: &mut Manager,
        now: Instant,
        Event { cid, kind, .. }: Event,
    ) -> bool {
        let Some(start) = self.running.get_mut(&cid) else { return false };
        let is_right =
            |manager: &Manager, kind| !self.compares || payload::arrived(manager, cid, kind);
        match kind {
            EventKind::Reply => {
                self.latency
                    .saturating_record(now.duration_since(start.unwrap_or(now)).as_nanos() as u64);
                *start = start.filter(|_| is_right(manager, Kind::Rep));
                // If these are refused the peer has given up, and the final event is on its way.
                let _ = manager.confirm(now, cid, payload::of(Kind::Rtu));
                let _ = manager.disconnect(now, cid, payload::of(Kind::Dreq));
            }
            EventKind::Ended(outcome) => {
                let answered = || {
                    [Kind::Drep, Kind::Dreq]
                        .iter()
                        .any(|&kind| matches!(manager.received(cid, kind), Ok(Some(_))))
                };
                let failure = match outcome {
                    Outcome::Disconnected if !answered() => Some("no answer to the DREQ".into()),
                    // A DREP that is repeated after timewait has no data, so a loss excuses that.
                    Outcome::Disconnected
                        if start.is_some()
                            && (is_right(manager, Kind::Drep) || has_retried(manager)) =>
                    {
                        None
                    }
                    Outcome::Disconnected => Some("wrong private data".into()),
                    outcome => Some(outcome.to_string()),
                };
                *if failure.is_some() { &mut self.failed } else { &mut self.done } += 1;
                self.first_failure = self.first_failure.take().or(failure);
                self.running.remove(&cid);
                let _ = manager.destroy(now, cid);
            }
            _ => {}
        }
        true
    }
}

fn has_retried(manager: &Manager) -> bool {
    manager.counters()[rdma_cep::Counter::Retry(Kind::Dreq)] > 0
}
