//! When the worker takes its turns, and who sends a call's messages.

use std::mem;
use std::time::{Duration, Instant};

use nix::sys::time::TimeSpec;
use nix::time::ClockId;

use super::backlog::Backlog;
use super::{EndpointState, Life};

/// After a turn with this many packets the endpoint is busy, and calls leave their messages for the
/// worker to send as one batch. At other times each sends its own, and so never waits for a worker that
/// has lost its core, or whose runtime is not running.
const BUSY_PACKETS: usize = 8;
const BUSY_TIME: Duration = Duration::from_millis(5);

/// A turn that has left the endpoint busy, so that the next is about to follow.
#[derive(Clone, Copy)]
pub(super) struct BusyTurn {
    began: Instant,
    /// The scheduler's last tick when it began.
    tick: TimeSpec,
}

/// This clock moves only every few milliseconds, and is several times cheaper to read than the exact one.
/// It is read through the C library, since rustix's own way to it crashes under valgrind.
fn last_tick() -> Option<TimeSpec> {
    ClockId::CLOCK_MONOTONIC_COARSE.now().ok()
}

impl EndpointState {
    /// Gives a command its time. Between two busy turns that is the first one's, unless the worker is
    /// held up for a tick. The command's messages wait for the second turn in any case.
    pub(in crate::endpoint) fn begin_command(&mut self) -> Instant {
        self.busy_turn.take_if(|turn| Some(turn.tick) != last_tick());
        self.busy_turn.map(|turn| turn.began).unwrap_or_else(|| self.note_exact_time())
    }

    /// For a command that starts a timeout of the caller's, which must never end early.
    pub(in crate::endpoint) fn note_exact_time(&mut self) -> Instant {
        let now = Instant::now();
        self.backend.begin_command(now);
        now
    }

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
        self.busy_turn = last_tick().map(|tick| BusyTurn { began: now, tick });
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
        } else {
            self.busy_turn = None;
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

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::task::Waker;
    use std::thread;

    use umad_io::UdpOptions;

    use super::*;
    use crate::{Config, Provider};

    #[test]
    fn a_command_has_the_exact_time_once_the_worker_is_idle_or_held_up() {
        let udp = UdpOptions::new().port(0).bind(Ipv4Addr::LOCALHOST.into()).unwrap();
        let backend = Provider::from(udp).start(Config::default()).unwrap().backend;
        let mut state = EndpointState::new(backend, Waker::noop().clone());
        for (packets, pause) in [(1, Duration::ZERO), (BUSY_PACKETS, Duration::from_millis(50))] {
            let began = Instant::now();
            state.begin_turn(began);
            state.end_turn(began, packets);
            thread::sleep(pause);
            let before = Instant::now();
            assert!(state.begin_command() >= before, "after {packets} packets");
        }
    }
}
