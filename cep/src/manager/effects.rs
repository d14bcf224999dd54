//! Carrying out a machine's step: its message, its timer and its event.

use rdma_mad::{Kind, Mad, Mra, Rej, Route};

use super::Manager;
use super::cep::Window;
use super::table::Direction;
use crate::cid::Slot;
use crate::machine::{Machine, Role, Send, Step, Timer, Verdict};
use crate::{Cid, Counter, Counters, EventKind, Instant, Outcome, State};

/// What led to a step.
#[derive(Clone, Copy)]
pub(super) enum Cause<'a> {
    /// A call, which has written the step's message in the store's draft.
    Call,
    /// A message, and the route that it came by.
    Message(&'a Route, &'a Mad),
    /// A timer, or another CEP.
    Own,
}

impl Manager {
    /// Carries out the step that took the CEP's machine from `before`. It is inlined so that each
    /// caller keeps only what its steps need, which makes a cycle markedly cheaper.
    #[inline(always)]
    pub(super) fn perform(
        &mut self,
        now: Instant,
        slot: Slot,
        before: Machine,
        step: Step,
        cause: Cause<'_>,
    ) {
        let cep = self.at(slot);
        let machine = &cep.machine;
        let moved =
            before.state() != machine.state() || before.is_destroyed() != machine.is_destroyed();
        let (cid, after) = (Cid { serial: cep.serial, slot }, machine.state());
        // A REQ that is still waiting for the window needs no withdrawal.
        let peer_knows_of_it = !(cep.window == Window::Waiting && before.state() == State::ReqSent);
        #[cfg(feature = "std")]
        if before.state() != after || step.timer == Timer::Await {
            let (from, peer) = (before.state(), cep.route.remote_gid);
            tracing::debug!(%cid, %peer, ?from, to = ?after, "transition");
        }

        // Linux may never answer a DREQ, so one that is repeated no longer holds others back.
        let keeps_place = step.timer == Timer::Keep
            || (step.timer == Timer::Retry && before.state() != State::DreqSent);
        if !keeps_place && cep.window != Window::Outside {
            self.leave_window(now, slot);
        }
        match (step.send.filter(|_| peer_knows_of_it), cause) {
            (Some(send), Cause::Call) => self.send_draft(slot, send.kind(), None, step.timer),
            (Some(send), _) => self.send(slot, send, step, cause),
            (None, _) => {}
        }
        self.run_timer(now, cid, step.timer, cause);
        if let Some(kind) = step.event {
            self.raise(cid, kind);
        }
        if moved {
            self.settle(slot, before, after);
        }
    }

    /// Sends a message that no call wrote.
    #[inline(never)]
    fn send(&mut self, slot: Slot, send: Send, step: Step, cause: Cause<'_>) {
        let cep = self.at(slot);
        let route = if let Cause::Message(route, _) = cause { *route } else { cep.route };

        let sent = |kind| self.store.get(cep.history, Direction::Sent, kind);
        let earlier = match send {
            Send::Again(kind) => sent(kind),
            Send::Mra(subject) => {
                sent(Kind::Mra).filter(|mad| mad.get().map(Mra::subject) == Some(subject))
            }
            _ => None,
        };
        let repeat = earlier.is_some();
        let mut mad = earlier.copied().unwrap_or_else(|| *self.compose(slot, send));
        if let Cause::Message(_, answered) = cause {
            mad.set_tid(answered.tid());
        }
        if repeat {
            self.send_droppable(&route, &mad, true);
        } else if step.verdict == Verdict::Duplicate && !matches!(send, Send::Mra(_)) {
            self.send_stateless(&route, &mad);
        } else {
            *self.store.draft() = mad;
            self.send_draft(slot, mad.kind(), Some(&route), step.timer);
        }
    }

    /// Keeps the draft for its repeats. One that awaits an answer leaves when its timer starts.
    #[inline(always)]
    fn send_draft(&mut self, slot: Slot, kind: Kind, route: Option<&Route>, timer: Timer) {
        let cep = &mut self.ceps[slot as usize];
        if timer != Timer::Await {
            let draft = self.store.draft();
            count_sent(&mut self.counters, draft);
            self.datagrams.push(route.unwrap_or(&cep.route), draft);
        }
        self.store.keep_draft(&mut cep.history, Direction::Sent, kind);
    }

    /// Sends the message whose answer the CEP awaits, for the first time.
    #[inline]
    pub(super) fn send_awaited(&mut self, slot: Slot) {
        let cep = &self.ceps[slot as usize];
        let awaited = cep.machine.awaited();
        if let Some(mad) =
            awaited.and_then(|kind| self.store.get(cep.history, Direction::Sent, kind))
        {
            self.counters.count(Counter::Tx(mad.kind()));
            self.datagrams.push(&cep.route, mad);
        }
    }

    pub(super) fn send_stateless(&mut self, route: &Route, mad: &Mad) {
        self.send_droppable(route, mad, false);
    }

    /// Peers and timers can ask for these without end, and a loss is repaired by the next repeat.
    fn send_droppable(&mut self, route: &Route, mad: &Mad, repeat: bool) {
        if self.datagrams.len() >= self.config.max_queued_datagrams {
            return self.counters.count(Counter::SendQueueFull);
        }
        count_sent(&mut self.counters, mad);
        self.counters.add(Counter::Retry(mad.kind()), repeat.into());
        let datagram = self.datagrams.push(route, mad);
        if repeat {
            *datagram = datagram.repeated();
        }
    }

    #[inline(always)]
    pub(super) fn raise(&mut self, cid: Cid, kind: EventKind) {
        #[cfg(feature = "std")]
        tracing::debug!(%cid, ?kind, "event");
        let cep = &mut self.ceps[cid.slot as usize];
        match kind {
            EventKind::Established if cep.machine.role() == Role::Active => {
                self.counters.count(Counter::EstablishedActive);
            }
            EventKind::Established => self.counters.count(Counter::EstablishedPassive),
            EventKind::Ended(Outcome::Resolved) => self.counters.count(Counter::Resolved),
            _ => {}
        }
        self.events.push(cid, cep, kind);
    }

    /// The counter of a queue that the application has let fill up.
    #[inline]
    pub(super) fn full_queue(&self) -> Option<Counter> {
        if self.events.len() >= self.config.max_queued_events {
            Some(Counter::EventsFull)
        } else if self.datagrams.len() >= self.config.max_queued_datagrams {
            Some(Counter::SendQueueFull)
        } else {
            None
        }
    }
}

#[inline(always)]
fn count_sent(counters: &mut Counters, mad: &Mad) {
    counters.count(Counter::Tx(mad.kind()));
    if let Some(rej) = mad.get::<Rej>() {
        counters.count(Counter::rej_tx(rej.reason()));
    }
}
