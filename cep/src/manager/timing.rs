//! When messages leave and how long their answers are awaited: the window and the timers.

use core::time::Duration;

use rdma_mad::{Kind, Mra, TimeExponent};

use super::Manager;
use super::effects::Cause;
use super::endpoint::{Endpoint, Window};
use crate::cid::Slot;
use crate::machine::{Expiry, Role, Timer};
use crate::{Cid, Counter, Instant};

/// The shortest wait, as in Linux. An exponent can name 4 µs.
const MIN_WAIT: Duration = Duration::from_millis(1);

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
        let endpoint = self.at(slot);
        let (before, awaited) = (endpoint.machine, endpoint.machine.awaited());
        let expiry =
            match (awaited.is_some() && now >= endpoint.deadline, endpoint.deadline_is_callers) {
                (false, _) => Expiry::Interval,
                (true, true) => Expiry::Deadline,
                (true, false) => Expiry::Cap,
            };
        if endpoint.window == Window::Waiting && awaited == Some(Kind::Dreq) {
            // Its turn never came, but the peer must still be told.
            self.send_awaited(slot);
        }
        let step = self.at_mut(slot).machine.expire(expiry);
        if let Some(kind) = awaited.filter(|_| step.timer != Timer::Retry) {
            self.counters.count(Counter::Timeout(kind));
            self.counters.add(Counter::TimeoutCapped, (expiry == Expiry::Cap).into());
        }
        self.perform(now, slot, before, step, None, None);
    }

    /// Lets the caller's deadline end the current wait, unless `max_wait` ends it sooner.
    pub(super) fn set_deadline(&mut self, slot: Slot, deadline: Instant) {
        let endpoint = self.at_mut(slot);
        if deadline <= endpoint.deadline {
            (endpoint.deadline, endpoint.deadline_is_callers) = (deadline, true);
            self.timers.set(slot, self.timers.get(slot).map_or(deadline, |due| due.min(deadline)));
        }
    }

    #[inline(always)]
    pub(super) fn run_timer(
        &mut self,
        now: Instant,
        cid: Cid,
        timer: Timer,
        cause: Option<Cause<'_>>,
    ) {
        let slot = cid.slot;
        match timer {
            Timer::Keep => {}
            Timer::Stop => self.timers.stop(slot),
            Timer::Await => self.begin_wait(now, cid),
            Timer::Retry => self.wait_interval(now, slot),
            Timer::Extend => {
                let asked = cause.and_then(|(_, mad)| mad.get()).map(Mra::service_timeout);
                let round_trip = self.ack_timeout(self.at(slot)).duration();
                let extended = now + self.capped(asked.unwrap_or_default().duration() + round_trip);
                let due = self.timers.get(slot).map_or(extended, |due| due.max(extended));
                self.timers.set(slot, due.min(self.at(slot).deadline));
            }
            Timer::Timewait => {
                let time = self.capped(self.ack_timeout(self.at(slot)).duration());
                self.timers.set(slot, now + time);
            }
            Timer::Linger => {
                let req = self.req(self.at(slot));
                let interval =
                    req.map_or(self.config.response_timeout, |req| req.remote_response_timeout());
                let time = self.capped(interval.doubled().duration());
                self.timers.set(slot, now + time);
            }
        }
    }

    #[inline]
    fn begin_wait(&mut self, now: Instant, cid: Cid) {
        let endpoint = &mut self.endpoints[cid.slot as usize];
        (endpoint.deadline, endpoint.deadline_is_callers) = (now + self.config.max_wait, false);
        // A REP is a reply. If it waited, two hosts with full windows would wait for each other.
        if endpoint.machine.awaited() != Some(Kind::Rep) {
            let peer = &mut self.peers[endpoint.peer];
            if peer.outstanding >= self.config.window.max(1) {
                endpoint.window = Window::Waiting;
                self.timers.set(cid.slot, endpoint.deadline);
                self.counters.count(Counter::SendQueueWaits);
                if peer.waiting.len() > 2 * peer.endpoints {
                    peer.waiting
                        .retain(|&cid| is_waiting(self.endpoints.get(cid.slot as usize), cid));
                }
                return peer.waiting.push_back(cid);
            }
            endpoint.window = Window::Inside;
            peer.outstanding += 1;
        }
        self.send_awaited(cid.slot);
        self.wait_interval(now, cid.slot);
    }

    /// The endpoint's request was answered, acknowledged or abandoned, so the next one may go.
    #[inline]
    pub(super) fn leave_window(&mut self, now: Instant, slot: Slot) {
        let endpoint = &mut self.endpoints[slot as usize];
        if core::mem::replace(&mut endpoint.window, Window::Outside) != Window::Inside {
            return;
        }
        let peer = &mut self.peers[endpoint.peer];
        while let Some(next) = peer.waiting.pop_front() {
            // A request whose deadline has passed would only be withdrawn at once.
            let waiter =
                self.endpoints.get(next.slot as usize).filter(|waiter| waiter.deadline > now);
            if is_waiting(waiter, next) {
                self.at_mut(next.slot).window = Window::Inside;
                self.send_awaited(next.slot);
                return self.wait_interval(now, next.slot);
            }
        }
        peer.outstanding -= 1;
    }

    #[inline]
    fn wait_interval(&mut self, now: Instant, slot: Slot) {
        let endpoint = self.at(slot);
        let (retries, deadline) = (endpoint.machine.retries(), endpoint.deadline);
        let mut interval = match endpoint.machine.role() {
            Role::Passive => {
                let named = self.req(endpoint).map(|req| req.local_response_timeout());
                self.capped(named.unwrap_or_default().duration())
            }
            Role::Active => {
                endpoint.packet_life.doubled().duration() + self.config.response_timeout.duration()
            }
            Role::Resolver | Role::Answerer => self.config.response_timeout.duration(),
        };
        if let Some(ceiling) = self.config.backoff {
            interval = interval.saturating_mul(1 << retries).min(ceiling).max(interval);
            interval += interval / 1024 * u32::from(self.entropy.draw() as u8);
        }
        self.timers.set(slot, (now + interval.max(MIN_WAIT)).min(deadline));
    }

    /// Bounds a time that a peer had a say in.
    #[inline]
    fn capped(&mut self, time: Duration) -> Duration {
        self.counters.add(Counter::TimeoutCapped, (time > self.config.max_peer_timeout).into());
        time.min(self.config.max_peer_timeout).max(MIN_WAIT)
    }

    /// The ACK timeout of our QP, which is also the length of timewait.
    #[inline]
    pub(super) fn ack_timeout(&self, endpoint: &Endpoint) -> TimeExponent {
        if endpoint.machine.role() == Role::Active {
            let round_trip = endpoint.packet_life.doubled();
            self.rep(endpoint).map_or(round_trip, |rep| round_trip.plus(rep.target_ack_delay()))
        } else {
            // To a QP, 0 would mean that it waits for ever.
            let named = self.req(endpoint).map(|req| req.primary_path().ack_timeout());
            named.unwrap_or_default().max(TimeExponent::masked(1))
        }
    }
}

#[inline]
fn is_waiting(endpoint: Option<&Endpoint>, cid: Cid) -> bool {
    endpoint
        .is_some_and(|endpoint| endpoint.serial == cid.serial && endpoint.window == Window::Waiting)
}
