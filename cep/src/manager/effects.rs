//! Carrying out a machine's step: its message, its event, and the bookkeeping of its new state.

use rdma_mad::{Datagram, Kind, Mad, Mra, Rej, Route};

use super::Manager;
use super::endpoint::Window;
use super::table::{Direction, History};
use crate::cid::Slot;
use crate::machine::{Machine, Role, Send, Step, Timer, Verdict};
use crate::{Cid, Counter, Event, EventKind, Instant, Outcome, State};

/// The received message that caused a step, and the route that it came by.
pub(super) type Cause<'a> = (&'a Route, &'a Mad);

impl Manager {
    /// Carries out the step that took the endpoint's machine from `before`. `composed` is the
    /// step's message, if a call wrote it.
    #[inline(always)]
    pub(super) fn perform(
        &mut self,
        now: Instant,
        slot: Slot,
        before: Machine,
        step: Step,
        composed: Option<&Mad>,
        cause: Option<Cause<'_>>,
    ) {
        let endpoint = self.at(slot);
        let machine = &endpoint.machine;
        let moved =
            before.state() != machine.state() || before.is_destroyed() != machine.is_destroyed();
        let cid = Cid { serial: endpoint.serial, slot };
        // A REQ that is still waiting for the window needs no withdrawal.
        let peer_knows_of_it =
            !(endpoint.window == Window::Waiting && before.state() == State::ReqSent);
        #[cfg(feature = "std")]
        if before.state() != machine.state() || step.timer == Timer::Await {
            let (from, to, peer) = (before.state(), machine.state(), endpoint.route.remote_gid);
            tracing::debug!(%cid, %peer, ?from, ?to, "transition");
        }

        // Linux may never answer a DREQ, so one that is repeated no longer holds others back.
        let keeps_place = step.timer == Timer::Keep
            || (step.timer == Timer::Retry && before.state() != State::DreqSent);
        if !keeps_place && endpoint.window != Window::Outside {
            self.leave_window(now, slot);
        }
        match (step.send.filter(|_| peer_knows_of_it), composed) {
            (Some(_), Some(mad)) => self.send_new(slot, None, mad, step.timer),
            (Some(send), None) => self.send(slot, send, step, cause),
            (None, _) => {}
        }
        self.run_timer(now, cid, step.timer, cause);
        if let Some(kind) = step.event {
            self.raise(Event { cid, kind });
        }
        if moved {
            self.settle(slot, before);
        }
    }

    /// Sends a message that no call wrote.
    fn send(&mut self, slot: Slot, send: Send, step: Step, cause: Option<Cause<'_>>) {
        let endpoint = self.at(slot);
        let route = *cause.map_or(&endpoint.route, |(route, _)| route);

        let sent = |kind| self.store.get(endpoint.history, Direction::Sent, kind);
        let earlier = match send {
            Send::Again(kind) => sent(kind),
            Send::Mra(subject) => {
                sent(Kind::Mra).filter(|mad| mad.get().map(Mra::subject) == Some(subject))
            }
            _ => None,
        };
        let repeat = earlier.is_some();
        let mut mad = earlier.copied().unwrap_or_else(|| self.compose(endpoint, send));
        if let Some((_, cause)) = cause {
            mad.set_tid(cause.tid());
        }
        if repeat {
            self.send_droppable(&route, &mad, true);
        } else if step.verdict == Verdict::Duplicate && !matches!(send, Send::Mra(_)) {
            self.send_stateless(&route, &mad);
        } else {
            self.send_new(slot, Some(&route), &mad, step.timer);
        }
    }

    /// Keeps a message for its repeats. One that awaits an answer leaves when its timer starts.
    #[inline]
    fn send_new(&mut self, slot: Slot, route: Option<&Route>, mad: &Mad, timer: Timer) {
        let endpoint = &mut self.endpoints[slot as usize];
        self.store.put(&mut endpoint.history, Direction::Sent, mad);
        if timer != Timer::Await {
            self.datagrams
                .push_back(Datagram::new(*route.unwrap_or(&endpoint.route), mad.as_bytes()));
            self.count_sent(mad);
        }
    }

    /// Sends the message whose answer the endpoint awaits, for the first time.
    #[inline]
    pub(super) fn send_awaited(&mut self, slot: Slot) {
        let endpoint = &self.endpoints[slot as usize];
        let awaited = endpoint.machine.awaited();
        if let Some(mad) =
            awaited.and_then(|kind| self.store.get(endpoint.history, Direction::Sent, kind))
        {
            self.counters.count(Counter::Tx(mad.kind()));
            self.datagrams.push_back(Datagram::new(endpoint.route, mad.as_bytes()));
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
        self.count_sent(mad);
        self.counters.add(Counter::Retry(mad.kind()), repeat.into());
        let datagram = Datagram::new(*route, mad.as_bytes());
        self.datagrams.push_back(if repeat { datagram.repeated() } else { datagram });
    }

    #[inline]
    fn count_sent(&mut self, mad: &Mad) {
        self.counters.count(Counter::Tx(mad.kind()));
        if let Some(rej) = mad.get::<Rej>() {
            self.counters.count(Counter::rej_tx(rej.reason()));
        }
    }

    #[inline(always)]
    pub(super) fn raise(&mut self, event: Event) {
        #[cfg(feature = "std")]
        tracing::debug!(cid = %event.cid, kind = ?event.kind, "event");
        match event.kind {
            EventKind::Established if self.at(event.cid.slot).machine.role() == Role::Active => {
                self.counters.count(Counter::EstablishedActive);
            }
            EventKind::Established => self.counters.count(Counter::EstablishedPassive),
            EventKind::Ended(Outcome::Resolved) => self.counters.count(Counter::Resolved),
            _ => {}
        }
        self.events.push(event);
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

    /// Charges a new request to its listener's backlog and to the half-open limit.
    #[inline]
    pub(super) fn count_admitted(&mut self, slot: Slot) {
        let endpoint = &self.endpoints[slot as usize];
        let peer = &mut self.peers[endpoint.peer];
        peer.unanswered += 1;
        peer.half_open += 1;
        self.half_open += 1;
        if let Some(listener) = self.listeners.get_mut(Cid::listener(endpoint.listener)) {
            listener.unanswered += 1;
        }
    }

    /// Releases what the old state held and the new one does not.
    #[inline]
    fn settle(&mut self, slot: Slot, before: Machine) {
        let is_unanswered = |state| matches!(state, State::ReqReceived | State::SidrReqReceived);
        let is_half_open = |state| is_unanswered(state) || state == State::RepSent;
        let is_lingering =
            |machine: Machine| machine.is_destroyed() && machine.state() == State::Timewait;

        let endpoint = &mut self.endpoints[slot as usize];
        let (machine, mut state) = (endpoint.machine, endpoint.machine.state());
        let peer = &mut self.peers[endpoint.peer];
        if is_unanswered(before.state()) {
            peer.unanswered -= 1;
            if let Some(listener) = self.listeners.get_mut(Cid::listener(endpoint.listener)) {
                listener.unanswered -= 1;
            }
        }
        if is_half_open(before.state()) && !is_half_open(state) {
            peer.half_open -= 1;
            self.half_open -= 1;
        }
        self.disconnecting += usize::from(state == State::DreqSent);
        self.disconnecting -= usize::from(before.state() == State::DreqSent);
        self.lingering -= usize::from(is_lingering(before));
        if is_lingering(machine) {
            self.store.retain(&mut endpoint.history, |direction, kind| {
                direction == Direction::Sent
                    && matches!(kind, Kind::Rej | Kind::Drep | Kind::SidrRep)
            });
            // An active side that has no answer to repeat would only do what a stranger does.
            let needed = machine.role() != Role::Active || endpoint.history != History::EMPTY;
            if needed && self.lingering < self.config.max_timewait {
                self.lingering += 1;
            } else {
                self.counters.add(Counter::TimewaitFull, needed.into());
                self.timers.stop(slot);
                state = State::Closed;
            }
        }
        if !matches!(state, State::Timewait | State::Closed) {
            return;
        }

        // A Linux peer may use its QPN again at once. The ID of a request stays through timewait,
        // so that a late repeat is not taken for a new one.
        if let Some(hash) = endpoint.qp_hash.take() {
            self.by_remote_qp.remove(hash, slot);
        }
        if let Some(hash) =
            endpoint.id_hash.take_if(|_| state == State::Closed || machine.role() == Role::Active)
        {
            self.by_remote_id.remove(hash, slot);
        }
        if state == State::Closed && before.state() != State::Closed {
            self.by_local_id.remove(endpoint.local_id.get(), slot);
        }
        if state == State::Closed && machine.is_destroyed() {
            self.store.retain(&mut endpoint.history, |_, _| false);
            self.peers.leave(endpoint.peer);
            self.endpoints.remove(slot as usize);
        }
    }
}
