//! The side that connects and disconnects.

use std::time;

use rdma_cep::mad::Kind;
use rdma_cep::{
    CallError, Cid, ConnectParams, Event, EventKind, Instant, Manager, Outcome, Qpn, Target,
};
use rustc_hash::FxHashMap;

use super::payload;
use super::tally::{CONNECT_TIMEOUT, Goal, Tally};
use rdma_cep_diagnose::check::random_qpn;

pub(super) struct Client {
    target: Target,
    window: usize,
    /// Only our own listener's private data is known.
    compares: bool,
    qpn: Qpn,
    /// When each cycle began, until its reply is found to be wrong.
    running: FxHashMap<Cid, Option<Instant>>,
    pub(super) tally: Tally,
    pub(super) finished: Option<time::Instant>,
}

impl Client {
    pub(super) fn new(target: Target, window: usize, compares: bool, tally: Tally) -> Self {
        let (qpn, running) = (random_qpn(), FxHashMap::default());
        Self { target, window, compares, qpn, running, tally, finished: None }
    }

    /// Starts cycles until the window is full, and says whether any is under way.
    pub(super) fn refill(
        &mut self,
        manager: &mut Manager,
        now: Instant,
    ) -> Result<bool, CallError> {
        while self.running.len() < self.window && self.tally.start_next() {
            self.qpn = self.qpn.next_connectable();
            let params =
                ConnectParams::new(self.qpn).pdata(payload::of(Kind::Req)).timeout(CONNECT_TIMEOUT);
            self.running.insert(manager.connect(now, &self.target, &params)?, Some(now));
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
        let is_right =
            |manager: &Manager, kind| !self.compares || payload::arrived(manager, cid, kind);
        match kind {
            EventKind::Reply => {
                let Some(start) = self.running.get_mut(&cid) else { return false };
                self.tally.note_reply(now.duration_since(start.unwrap_or(now)));
                *start = start.filter(|_| is_right(manager, Kind::Rep));
                // If these are refused the peer has given up, and the final event is on its way.
                let _ = manager.confirm(now, cid, payload::of(Kind::Rtu));
                if self.tally.goal == Goal::Cycle {
                    let _ = manager.disconnect(now, cid, payload::of(Kind::Dreq));
                }
            }
            EventKind::Established if self.tally.goal == Goal::Hold => {
                let Some(start) = self.running.remove(&cid) else { return false };
                self.tally.note_end(start.is_none().then(|| "wrong private data".into()));
            }
            EventKind::Ended(outcome) => {
                let Some(start) = self.running.remove(&cid) else { return false };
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
                self.tally.note_end(failure);
                let _ = manager.destroy(now, cid);
            }
            _ => return self.running.contains_key(&cid),
        }
        true
    }
}

fn has_retried(manager: &Manager) -> bool {
    manager.counters()[rdma_cep::Counter::Retry(Kind::Dreq)] > 0
}
