//! Carrying out a machine's step: its message, its timer, its event, and the change in the tables.

use core::mem;

use rdma_mad::{CmRetries, Kind, Mad, Psn, Rej, RejectReason, Route};

use super::tables::ceps::Entry;
use super::tables::footprint::{Change, Footprint};
use super::tables::peers::PeerId;
use super::{IS_WHOLE, Manager};
use crate::connection::history::Direction;
use crate::connection::machine::{Machine, Outgoing, Role, Step, Timer, Verdict};
use crate::connection::peer_address::PeerAddress;
use crate::connection::record::Cep;
use crate::values::cid::Slot;
use crate::{Cid, Counter, Counters, DisconnectReason, EventKind, Instant, Outcome, State};

/// A received message, and the route that it came by.
#[derive(Clone, Copy)]
pub(super) struct Heard<'a> {
    pub(super) route: &'a Route,
    pub(super) mad: &'a Mad,
}

impl Manager {
    /// A CEP that is in no table yet, and its first step.
    #[inline]
    pub(super) fn new_cep(&mut self, role: Role, retries: CmRetries, route: &Route) -> (Cep, Step) {
        let config = &self.settings.config;
        let (machine, step) = Machine::start(role, retries, config.service_timeout.is_some());
        let psn = Psn::masked(self.entropy.draw() as u32);
        (Cep::new(machine, route, self.ceps.draw_comm_id(), psn, config), step)
    }

    /// Gives a new CEP its slot and its cid. `peer` is `None` for the first with its address.
    #[inline]
    pub(super) fn insert(&mut self, cep: Cep, peer: Option<PeerId>, listener: Option<Cid>) -> Cid {
        let peer = peer.unwrap_or_else(|| self.peers.add(PeerAddress::of(&cep.route)));
        let serial = self.serials.next();
        let slot = self.ceps.insert(Entry {
            serial,
            peer,
            listener,
            queued_events: 0,
            footprint: Footprint::empty(),
            cep,
        });
        self.timers.reserve(slot);
        self.windows.reserve(peer, slot);
        Cid { serial, slot }
    }

    /// Carries out the step that took the CEP's machine from the state `before`, which for a new CEP
    /// is `Closed`. `heard` is the message that caused the step, if one did.
    pub(super) fn carry_out(
        &mut self,
        now: Instant,
        slot: Slot,
        before: State,
        step: Step,
        heard: Option<Heard<'_>>,
    ) {
        // A REQ that still waits for its path or its turn needs no withdrawal.
        let cep = &self.ceps[slot].cep;
        let is_unknown_to_peer = before == State::ReqSent
            && (cep.awaits_path() || self.windows.queued_for(slot).is_some());
        if IS_WHOLE && cep.search.is_some() && (heard.is_some() || cep.machine.awaited().is_none())
        {
            // A LID that has passed to another port draws REJ 12.
            let was_path_wrong = matches!(
                step.event,
                Some(EventKind::Ended(
                    Outcome::Unreachable
                        | Outcome::TimedOut
                        | Outcome::Refused(RejectReason::INVALID_GID)
                ))
            );
            self.end_search(now, slot, was_path_wrong);
        }
        // Linux may never answer a DREQ, so one that is repeated no longer holds others back.
        let still_awaits =
            step.timer == Timer::Keep || (step.timer == Timer::Retry && before != State::DreqSent);
        if !still_awaits && self.windows.has(slot) {
            self.leave_window(now, slot);
        }
        // A message that awaits an answer leaves when its turn comes, and that starts its timer.
        if let Some(message) =
            step.send.filter(|_| step.timer != Timer::Await && !is_unknown_to_peer)
        {
            if step.is_repeat || step.verdict == Verdict::Duplicate {
                self.send_again(slot, message, heard, step.is_repeat);
            } else {
                self.send(slot, message, heard.map(|heard| heard.route));
            }
        }
        self.run_timer(now, slot, step.timer, heard);

        #[cfg(feature = "std")]
        if tracing::level_filters::LevelFilter::current() >= tracing::Level::DEBUG {
            self.trace(slot, before, step.event);
        }
        if let Some(kind) = step.event {
            let entry = &mut self.ceps[slot];
            if kind == EventKind::Ended(Outcome::Disconnected) {
                entry.cep.disconnect_reason.get_or_insert(match (before, heard) {
                    (State::DreqSent, Some(_)) => DisconnectReason::ByUs,
                    (State::DreqSent, None) => DisconnectReason::NoAnswer,
                    _ => DisconnectReason::ByPeer,
                });
            }
            self.counters.count_event(kind, entry.listener.is_none());
            self.events.push(slot, entry, kind);
        }
        if IS_WHOLE && self.settings.config.keepalive.is_some() {
            self.follow_for_keepalive(now, slot, before);
        }
        self.update_tables(slot);
    }

    /// Sends a message for the first time, by the CEP's own route unless it answers one that came
    /// by another.
    pub(super) fn send(&mut self, slot: Slot, message: Outgoing, route: Option<&Route>) {
        let cep = &self.ceps[slot].cep;
        let composed;
        let mad = match cep.written(&self.messages, message) {
            Some(written) => written,
            None => {
                composed =
                    cep.compose(message, cep.answered_by(&self.messages, message), &self.settings);
                &composed
            }
        };
        count_sent(&mut self.counters, mad);
        self.outbox.push(&route.map_or(cep.route, |route| cep.route_back(route)), mad);
    }

    /// Sends what the timer asks for, or what the repeat that was `heard` does.
    fn send_again(
        &mut self,
        slot: Slot,
        message: Outgoing,
        heard: Option<Heard<'_>>,
        is_repeat: bool,
    ) {
        let cep = &self.ceps[slot].cep;
        let answered = heard.map(|heard| heard.mad);
        let written = cep.written(&self.messages, message).filter(|_| is_repeat).copied();
        let mut mad = written.unwrap_or_else(|| cep.compose(message, answered, &self.settings));
        mad.set_tid(answered.unwrap_or(&mad).tid());
        let route = heard.map_or(cep.route, |heard| cep.route_back(heard.route));
        self.send_if_room(&route, &mad, is_repeat);
    }

    /// Sends a message that peers or timers can ask for without end. If there is no room, the next
    /// repeat makes up for the loss.
    pub(super) fn send_if_room(&mut self, route: &Route, mad: &Mad, is_repeat: bool) {
        if self.is_outbox_full() {
            return self.counters.count(Counter::SendQueueFull);
        }
        count_sent(&mut self.counters, mad);
        self.counters.add(Counter::Retry(mad.kind()), is_repeat.into());
        if let Some(datagram) = self.outbox.push(route, mad).filter(|_| is_repeat) {
            *datagram = datagram.repeated();
        }
    }

    #[cfg(feature = "std")]
    #[cold]
    fn trace(&self, slot: Slot, from: State, event: Option<EventKind>) {
        let Entry { serial, cep, .. } = &self.ceps[slot];
        if from != cep.machine.state() {
            let (peer, to) = (cep.route.remote_gid, cep.machine.state());
            tracing::debug!(cid = %serial, %peer, ?from, ?to, "transition");
        }
        if let Some(kind) = event {
            tracing::debug!(cid = %serial, ?kind, "event");
        }
    }

    /// Tells each table how the CEP's footprint has changed, and frees a CEP that has no more use.
    fn update_tables(&mut self, slot: Slot) {
        let mut after = Footprint::of(self.ceps[slot].cep.machine);
        if after.contains(Footprint::LINGERING) && !self.linger(slot) {
            self.messages.retain(&mut self.ceps[slot].cep.history, |_, _| false);
            self.timers.stop(slot);
            after = Footprint::empty();
        }
        let entry = &mut self.ceps[slot];
        let change = Change::between(mem::replace(&mut entry.footprint, after), after);
        if let Some(listener) = entry.listener.filter(|_| change.touches(Footprint::UNANSWERED)) {
            self.listeners.update(listener, change);
        }
        if change.touches(!Footprint::INDEXES) {
            self.peers.update(entry.peer, change);
        }
        if change.touches(Footprint::INDEXES | Footprint::EXISTS) {
            self.ceps.update(slot, change);
        }
    }

    /// Whether a CEP that is destroyed and over stays. If so, it keeps only what it may repeat.
    fn linger(&mut self, slot: Slot) -> bool {
        let Entry { cep, footprint, .. } = &mut self.ceps[slot];
        if !cep.machine.has_reason_to_linger() {
            return false;
        }
        let has_place = footprint.contains(Footprint::LINGERING);
        if !has_place && self.peers.total().lingering as usize >= self.settings.config.max_timewait
        {
            self.counters.count(Counter::TimewaitFull);
            return false;
        }
        self.messages.retain(&mut cep.history, |direction, kind| {
            direction == Direction::Sent && matches!(kind, Kind::Rej | Kind::Drep | Kind::SidrRep)
        });
        true
    }

    pub(super) fn is_outbox_full(&self) -> bool {
        self.outbox.len() >= self.settings.config.max_queued_datagrams
    }

    /// The counter of a queue that the application has let fill up.
    pub(super) fn full_queue(&self) -> Option<Counter> {
        if self.events.len() >= self.settings.config.max_queued_events {
            Some(Counter::EventsFull)
        } else if self.messages.is_full() {
            Some(Counter::MemoryFull)
        } else {
            self.is_outbox_full().then_some(Counter::SendQueueFull)
        }
    }
}

fn count_sent(counters: &mut Counters, mad: &Mad) {
    counters.count(Counter::Tx(mad.kind()));
    if let Some(rej) = mad.get::<Rej>() {
        counters.count(Counter::rej_tx(rej.reason()));
    }
}
