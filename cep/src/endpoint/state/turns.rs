//! When the worker takes its turns, and who sends a call's messages.

use std::mem;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::{EndpointState, Life};

/// After a turn with this many packets the endpoint is busy, and calls leave their messages for the
/// worker to send as one batch. At other times each sends its own, and so never waits for a worker that
/// has lost its core, or whose runtime is not running.
const BUSY_PACKETS: usize = 8;
const BUSY_TIME: Duration = Duration::from_millis(5);

impl EndpointState {
    pub(in crate::endpoint) fn wake_worker(&mut self) {
        if !mem::replace(&mut self.worker_is_coming, true) {
            self.wakeups.wake_also(&self.worker);
        }
    }

    /// Wakes the worker if a command has given it something to do before its next turn.
    pub(in crate::endpoint) fn wake_worker_if_needed(&mut self) {
        let is_sooner = |due| self.worker_due.is_none_or(|known| due < known);
        if !self.worker_is_coming
            && [self.backend.deadline(), self.wake_all_at].into_iter().flatten().any(is_sooner)
        {
            self.wake_worker();
        }
    }

    /// Whether a call has left messages that it is to send by itself.
    pub(in crate::endpoint) fn caller_sends(&mut self, now: Instant) -> bool {
        if !self.backend.has_outgoing() {
            return false;
        }
        self.busy_until.take_if(|until| *until < now);
        let is_batching = self.busy_until.is_some() && !self.backend.is_outgoing_crowded();
        if is_batching {
            self.wake_worker();
        }
        !is_batching
    }

    pub(in crate::endpoint) fn begin_turn(&mut self, now: Instant) {
        // Nothing in this turn needs to wake it.
        self.worker_is_coming = true;
        self.wake_all_if_due(now);
    }

    /// Gives the time of the worker's next turn, if nothing wakes it. After any `packets` that is at once.
    pub(in crate::endpoint) fn end_turn(
        &mut self,
        now: Instant,
        packets: usize,
    ) -> Option<Instant> {
        self.worker_is_coming = packets > 0;
        if packets >= BUSY_PACKETS {
            self.busy_until = Some(now + BUSY_TIME);
        }
        let closing = if let Life::Closing(deadline) = self.life { deadline } else { None };
        // Keeping an earlier plan costs one idle turn. Dropping it would cost a wake-up for every
        // later command that starts a timer.
        let planned = self.worker_due.filter(|&due| due > now);
        self.worker_due = [self.backend.deadline(), self.wake_all_at, closing, planned]
            .into_iter()
            .flatten()
            .min();
        self.worker_due
    }

    fn wake_all_if_due(&mut self, now: Instant) {
        if self.wake_all_at.take_if(|due| *due <= now).is_some() {
            for backlog in self.backlogs.values_mut().filter(|backlog| !backlog.is_empty()) {
                self.wakeups.wake_all(&mut backlog.waiters);
            }
        }
    }

    /// Gives back the memory that a storm has left unused.
    pub(in crate::endpoint) fn shrink(&mut self) {
        let last = self.places.values().iter().rposition(|place| place.progress.is_some());
        self.places.shrink_to(last.map_or(0, |last| last + 1));
        self.backlogs.values_mut().for_each(Backlog::shrink);
    }
}
