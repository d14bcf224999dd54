//! When requests leave, and when their answers are given up on: the windows and the timers.

use rdma_mad::Mra;

use super::Manager;
use super::effects::Arrival;
use super::paths::PathWork;
use super::tables::windows::Purpose;
use crate::connection::machine::calls::Expiry;
use crate::connection::machine::{Outgoing, Timer};
use crate::connection::record::Copies;
use crate::values::cid::Slot;
use crate::{Counter, Instant, PathError};

impl Manager {
    /// Serves the timers that are due, up to `max_timers_per_call`. If more are,
    /// [`poll_timeout`](Self::poll_timeout) says so.
    ///
    /// Give the manager the MADs that arrived before `now` first. Otherwise a pause in your process
    /// would look like silence from its peers.
    pub fn handle_timeout(&mut self, now: Instant) {
        // This comes first, so that a request which never had a path ends for that reason.
        self.work_on_paths(now, PathWork::Timers);
        let is_due = |&(due, _): &(Instant, Slot)| due <= now;
        for _ in 0..self.settings.config.max_timers_per_call.max(1) {
            if let Some((_, slot)) = self.timers.first().filter(is_due) {
                self.expire(now, slot);
            } else if let Some((_, peer)) = self.watches.first().filter(is_due) {
                self.serve_watch(now, peer);
            } else {
                return;
            }
        }
        let has_more = self.poll_timeout().is_some_and(|due| due <= now);
        self.counters.add(Counter::TimersDeferred, has_more.into());
    }

    fn expire(&mut self, now: Instant, slot: Slot) {
        if self.windows.queued_for(slot) == Some(Purpose::Closing) {
            return self.send_out_of_turn(now, slot);
        }
        if let (Copies::Early(copies), None) = (self.ceps[slot].cep.times.copies, self.closes_at) {
            return self.repeat_early(now, slot, copies);
        }
        // A timer runs out this early only if the port had not been described when the request began.
        let cep = &self.ceps[slot].cep;
        if cep.awaits_path() && now < cep.times.deadline {
            if self.paths.is_some() {
                return self.take_turn(now, slot);
            }
            self.counters.count(Counter::PathFailures);
            return self.lose_path(now, slot, PathError::PortDown);
        }
        // Lingering ends by forgetting the REJ, so it must not end while that is still owed.
        if !self.ceps[slot].owed.is_empty() && self.ceps[slot].cep.machine.awaited().is_none() {
            return self.timers.set(slot, now + self.settings.config.response_timeout.duration());
        }
        let cep = &mut self.ceps[slot].cep;
        let (before, expiry) = (cep.machine, cep.expiry(now));
        let step = cep.machine.expire(expiry);
        if let Some(unanswered) = before.awaited().filter(|_| step.timer != Timer::Retry) {
            self.counters.count(Counter::Timeout(unanswered.kind()));
            self.counters.add(Counter::TimeoutCapped, (expiry == Expiry::MaxWait).into());
        }
        if step.timer == Timer::Retry {
            self.work_on_paths(now, PathWork::Seek(slot));
        }
        self.carry_out(now, slot, before.state(), step, None);
    }

    /// Sends a DREQ whose turn has not come in time, since its peer must be told all the same.
    pub(super) fn send_out_of_turn(&mut self, now: Instant, slot: Slot) {
        self.leave_window(now, slot);
        self.send_awaited(now, slot);
    }

    pub(super) fn run_timer(
        &mut self,
        now: Instant,
        slot: Slot,
        timer: Timer,
        arrival: Option<Arrival<'_>>,
    ) {
        let times = &mut self.ceps[slot].cep.times;
        let copies = times.copies;
        times.copies = if timer == Timer::Keep { copies } else { Copies::Untimed };
        let (cep, config) = (&self.ceps[slot].cep, &self.settings.config);
        let due = match timer {
            Timer::Keep => return,
            Timer::Stop => return self.timers.stop(slot),
            Timer::Await => return self.take_turn(now, slot),
            Timer::Retry => self.ordinary_due(now, slot),
            Timer::Extend => {
                let mra = arrival.and_then(|arrival| arrival.mad.get());
                let asked = mra.map(Mra::service_timeout).unwrap_or_default();
                let extended = cep.extended_until(now, asked, config, &mut self.counters);
                let due = match copies {
                    Copies::Early(_) => Some(self.ordinary_due(cep.times.sent_at, slot)),
                    _ => self.timers.get(slot),
                };
                due.map_or(extended, |due| due.max(extended))
            }
            Timer::Timewait => now + cep.timewait(config, &mut self.counters),
            Timer::Outlast => now + cep.peers_retries(config, &mut self.counters),
        };
        self.timers.set(slot, due);
    }

    /// When the protocol repeats the message that was sent at `sent_at`.
    #[inline]
    pub(super) fn ordinary_due(&mut self, sent_at: Instant, slot: Slot) -> Instant {
        let (cep, config) = (&self.ceps[slot].cep, &self.settings.config);
        let due = cep.repeat_at(sent_at, config, &mut self.counters, || self.entropy.draw() as u8);
        self.closes_at.and_then(|end| cep.repeat_before(sent_at, end)).map_or(due, |at| at.min(due))
    }

    /// Sends the message that the CEP now awaits an answer to, or queues it for the peer's window.
    fn take_turn(&mut self, now: Instant, slot: Slot) {
        let entry = &mut self.ceps[slot];
        let awaited = entry.cep.machine.awaited();
        // The deadline of a CEP's first request is set where the caller's timeout is known.
        if !matches!(awaited, Some(Outgoing::Req | Outgoing::SidrReq)) {
            entry.cep.set_deadline(now, None, &self.settings.config);
        }
        if entry.cep.awaits_path() {
            let deadline = entry.cep.times.deadline;
            let is_sought = self.work_on_paths(now, PathWork::Seek(slot));
            return self.timers.set(slot, if is_sought { deadline } else { now });
        }
        let may_leave = match awaited {
            // A REP is a reply. If it queued, two hosts with full windows would wait for each other.
            Some(Outgoing::Rep) => true,
            Some(Outgoing::Dreq) => self.windows.enter(entry.peer, slot, Purpose::Closing),
            _ => self.windows.enter(entry.peer, slot, Purpose::Opening),
        };
        if may_leave {
            self.send_awaited(now, slot);
        } else {
            self.counters.count(Counter::SendQueueWaits);
            self.timers.set(slot, entry.cep.times.deadline);
        }
    }

    /// Sends the awaited message for the first time, and starts the wait for its answer.
    fn send_awaited(&mut self, now: Instant, slot: Slot) {
        if let Some(message) = self.ceps[slot].cep.machine.awaited() {
            self.send(slot, message, None);
            let ordinary = self.ordinary_due(now, slot);
            let due = self.first_due(now, slot, message, ordinary);
            self.timers.set(slot, due);
        }
    }

    /// The CEP's request was answered, acknowledged or abandoned, so those behind it may go.
    pub(super) fn leave_window(&mut self, now: Instant, slot: Slot) {
        let peer = self.ceps[slot].peer;
        let Some(purpose) = self.windows.leave(peer, slot) else { return };
        while let Some(next) = self.windows.next_in_turn(peer, purpose) {
            // Such a request would only be withdrawn at once. Its end brings us back here.
            let is_doomed = self.closes_at.is_some() || self.ceps[next].cep.times.deadline <= now;
            if purpose == Purpose::Opening && is_doomed {
                return;
            }
            self.windows.leave(peer, next);
            self.windows.enter(peer, next, purpose);
            self.send_awaited(now, next);
        }
    }
}
