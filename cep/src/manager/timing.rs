//! When messages leave and how long their answers are awaited: the window and the timers.

use rdma_mad::{Kind, Mra};

use super::Manager;
use super::cep::{Cep, Window};
use super::effects::Cause;
use crate::cid::Slot;
use crate::machine::{Expiry, Role, Timer};
use crate::time::Span;
use crate::{Cid, Counter, Instant};

/// The shortest wait, as in Linux. An exponent can name 4 µs.
const MIN_WAIT: Span = Span(1_000_000);

impl Manager {
    /// Serves the timers that are due, up to `max_timers_per_call`. If more are,
    /// [`poll_timeout`](Self::poll_timeout) says so.
    pub fn handle_timeout(&mut self, now: Instant) {
        let mut budget = self.config.max_timers_per_call.max(1);
        while let Some((_, slot)) = self.timers.first().filter(|&(due, _)| due <= now) {
            if budget == 0 {
                return self.counters.count(Counter::TimersDeferred);
            }
            budget -= 1;
            self.expire(now, slot);
        }
    }

    fn expire(&mut self, now: Instant, slot: Slot) {
        let cep = self.at(slot);
        let (before, awaited) = (cep.machine, cep.machine.awaited());
        let expiry = match (awaited.is_some() && now >= cep.deadline, cep.deadline_is_callers) {
            (false, _) => Expiry::Interval,
            (true, true) => Expiry::Deadline,
            (true, false) => Expiry::Cap,
        };
        if cep.window == Window::Waiting && awaited == Some(Kind::Dreq) {
            // Its turn never came, but the peer must still be told.
            self.send_awaited(slot);
        }
        let step = self.at_mut(slot).machine.expire(expiry);
        if let Some(kind) = awaited.filter(|_| step.timer != Timer::Retry) {
            self.counters.count(Counter::Timeout(kind));
            self.counters.add(Counter::TimeoutCapped, (expiry == Expiry::Cap).into());
        }
        self.perform(now, slot, before, step, Cause::Own);
    }

    /// Lets the caller's deadline end the current wait, unless `max_wait` ends it sooner.
    pub(super) fn set_deadline(&mut self, slot: Slot, deadline: Instant) {
        let cep = self.at_mut(slot);
        if deadline <= cep.deadline {
            (cep.deadline, cep.deadline_is_callers) = (deadline, true);
            self.timers.set(slot, self.timers.get(slot).map_or(deadline, |due| due.min(deadline)));
        }
    }

    #[inline(always)]
    pub(super) fn run_timer(&mut self, now: Instant, cid: Cid, timer: Timer, cause: Cause<'_>) {
        let slot = cid.slot;
        match timer {
            Timer::Keep => {}
            Timer::Stop => self.timers.stop(slot),
            Timer::Await => self.begin_wait(now, cid),
            Timer::Retry => self.wait_interval(now, slot),
            Timer::Extend => {
                let mra = if let Cause::Message(_, mad) = cause { mad.get() } else { None };
                let asked = mra.map(Mra::service_timeout);
                let asked =
                    Span::from(asked.unwrap_or_default()) + self.at(slot).ack_timeout.into();
                let extended = now.after(self.capped(asked));
                let due = self.timers.get(slot).map_or(extended, |due| due.max(extended));
                self.timers.set(slot, due.min(self.at(slot).deadline));
            }
            Timer::Timewait => {
                let time = self.capped(self.at(slot).ack_timeout.into());
                self.timers.set(slot, now.after(time));
            }
            Timer::Linger => {
                let req = self.req(self.at(slot));
                let interval =
                    req.map_or(self.config.response_timeout, |req| req.remote_response_timeout());
                let time = self.capped(interval.doubled().into());
                self.timers.set(slot, now.after(time));
            }
        }
    }

    #[inline(always)]
    fn begin_wait(&mut self, now: Instant, cid: Cid) {
        let cep = &mut self.ceps[cid.slot as usize];
        (cep.deadline, cep.deadline_is_callers) = (now.after(self.max_wait), false);
        // A REP is a reply. If it waited, two hosts with full windows would wait for each other.
        if cep.machine.awaited() != Some(Kind::Rep) {
            let peer = &mut self.peers[cep.peer];
            if peer.outstanding >= self.config.window.max(1) {
                return self.wait_for_window(cid);
            }
            cep.window = Window::Inside;
            peer.outstanding += 1;
        }
        self.launch(now, cid.slot);
    }

    fn wait_for_window(&mut self, cid: Cid) {
        let cep = &mut self.ceps[cid.slot as usize];
        cep.window = Window::Waiting;
        self.timers.set(cid.slot, cep.deadline);
        self.counters.count(Counter::SendQueueWaits);
        let peer = &mut self.peers[cep.peer];
        if peer.waiting.len() > 2 * peer.ceps {
            peer.waiting.retain(|&cid| is_waiting(self.ceps.get(cid.slot as usize), cid));
        }
        peer.waiting.push_back(cid);
    }

    /// Sends the awaited message for the first time, and starts its timer.
    fn launch(&mut self, now: Instant, slot: Slot) {
        self.send_awaited(slot);
        self.wait_interval(now, slot);
    }

    /// The CEP's request was answered, acknowledged or abandoned, so the next one may go.
    #[inline]
    pub(super) fn leave_window(&mut self, now: Instant, slot: Slot) {
        let cep = &mut self.ceps[slot as usize];
        if core::mem::replace(&mut cep.window, Window::Outside) != Window::Inside {
            return;
        }
        let peer = &mut self.peers[cep.peer];
        while let Some(next) = peer.waiting.pop_front() {
            // A request whose deadline has passed would only be withdrawn at once.
            let waiter = self.ceps.get(next.slot as usize).filter(|waiter| waiter.deadline > now);
            if is_waiting(waiter, next) {
                self.at_mut(next.slot).window = Window::Inside;
                return self.launch(now, next.slot);
            }
        }
        peer.outstanding -= 1;
    }

    #[inline(always)]
    fn wait_interval(&mut self, now: Instant, slot: Slot) {
        let cep = self.at(slot);
        let (retries, deadline) = (cep.machine.retries(), cep.deadline);
        let mut interval = match cep.machine.role() {
            Role::Passive => {
                let named = self.req(cep).map(|req| req.local_response_timeout());
                self.capped(named.unwrap_or_default().into())
            }
            Role::Active => {
                Span::from(cep.packet_life.doubled()) + self.config.response_timeout.into()
            }
            Role::Resolver | Role::Answerer => self.config.response_timeout.into(),
        };
        if let Some(ceiling) = self.config.backoff {
            let doubled = Span(interval.0 << retries).min(ceiling.into()).max(interval);
            interval = doubled + Span(doubled.0 / 1024 * u64::from(self.entropy.draw() as u8));
        }
        self.timers.set(slot, now.after(interval.max(MIN_WAIT)).min(deadline));
    }

    /// Bounds a time that a peer had a say in.
    #[inline]
    fn capped(&mut self, time: Span) -> Span {
        self.counters.add(Counter::TimeoutCapped, (time > self.max_peer_timeout).into());
        time.min(self.max_peer_timeout).max(MIN_WAIT)
    }
}

#[inline]
fn is_waiting(cep: Option<&Cep>, cid: Cid) -> bool {
    cep.is_some_and(|cep| cep.serial == cid.serial && cep.window == Window::Waiting)
}
