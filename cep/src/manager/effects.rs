//! Carrying out a machine's step: its message, its timer, its event, and the change in the tables.

use core::mem;

use rdma_mad::{CmRetries, Mad, Psn, RejectReason, Route};

use super::Manager;
use super::paths::PathWork;
use super::tables::ceps::Entry;
use super::tables::footprint::{Change, Footprint};
use super::tables::outbox::Owed;
use super::tables::peers::PeerId;
use crate::connection::machine::{Machine, Role, Step, Timer, Verdict};
use crate::connection::peer_address::PeerAddress;
use crate::connection::record::Cep;
use crate::values::cid::Slot;
use crate::{Cid, Counter, DisconnectReason, EventKind, Instant, Outcome, State};

/// A received message, and the route that it came by.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a> {
    pub(super) route: &'a Route,
    pub(super) mad: &'a Mad,
}

impl Manager {
    /// A CEP that is in no table yet, and its first step.
    #[inline(always)]
    pub(super) fn new_cep(&mut self, role: Role, retries: CmRetries, route: &Route) -> (Cep, Step) {
        let config = &self.settings.config;
        let (machine, step) = Machine::start(role, retries, config.service_timeout.is_some());
        let psn = Psn::masked(self.entropy.draw_half());
        (Cep::new(machine, route, self.ceps.draw_comm_id(), psn, config), step)
    }

    /// Gives a new CEP its slot and its cid. `peer` is `None` for the first with its address.
    #[inline(always)]
    pub(super) fn insert(&mut self, cep: Cep, peer: Option<PeerId>, listener: Option<Cid>) -> Cid {
        let peer = peer.unwrap_or_else(|| self.peers.add(PeerAddress::of(&cep.route)));
        let serial = self.serials.next();
        let slot = self.ceps.insert(Entry {
            serial,
            peer,
            listener,
            user_data: 0,
            queued_events: 0,
            owed: Owed::default(),
            footprint: Footprint::empty(),
            cep,
        });
        self.timers.reserve(slot);
        self.windows.reserve(peer, slot);
        Cid { serial, slot }
    }

    /// Carries out the step that took the CEP's machine from the state `before`, which for a new CEP
    /// is `Closed`. `arrival` is the message that caused the step, if one did.
    pub(super) fn carry_out(
        &mut self,
        now: Instant,
        slot: Slot,
        before: State,
        step: Step,
        arrival: Option<Arrival<'_>>,
    ) {
        // A REQ that still waits for its path or its turn needs no withdrawal.
        let cep = &self.ceps[slot].cep;
        let is_unknown_to_peer = before == State::ReqSent
            && (cep.awaits_path() || self.windows.queued_for(slot).is_some());
        if cep.search.is_some() && (arrival.is_some() || cep.machine.awaited().is_none()) {
            self.end_path_search(now, slot, step.event);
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
                self.send_again(slot, message, arrival, step.is_repeat);
            } else {
                self.send(slot, message, arrival.map(|arrival| arrival.route));
            }
        }
        self.run_timer(now, slot, step.timer, arrival);

        #[cfg(feature = "std")]
        if tracing::level_filters::LevelFilter::current() >= tracing::Level::DEBUG {
            self.trace(slot, before, step.event);
        }
        if let Some(kind) = step.event {
            let entry = &mut self.ceps[slot];
            if kind == EventKind::Ended(Outcome::Disconnected) {
                entry.cep.disconnect_reason.get_or_insert(match (before, arrival) {
                    (State::DreqSent, Some(_)) => DisconnectReason::ByUs,
                    (State::DreqSent, None) => DisconnectReason::NoAnswer,
                    _ => DisconnectReason::ByPeer,
                });
            }
            self.counters.count_event(kind, entry.listener.is_none());
            self.events.push(slot, entry, kind);
        }
        if self.settings.config.keepalive.is_some() {
            self.follow_for_keepalive(now, slot, before);
        }
        self.update_tables(slot);
    }

    #[cold]
    fn end_path_search(&mut self, now: Instant, slot: Slot, event: Option<EventKind>) {
        // A LID that has passed to another port draws REJ 12, or REJ 8 if nothing listens there.
        let was_path_wrong = matches!(
            event,
            Some(EventKind::Ended(
                Outcome::Unreachable
                    | Outcome::TimedOut
                    | Outcome::Refused(
                        RejectReason::INVALID_GID | RejectReason::INVALID_SERVICE_ID
                    )
            ))
        );
        self.work_on_paths(now, PathWork::End { slot, was_path_wrong });
        self.ceps[slot].cep.search = None;
    }

    #[cfg(feature = "std")]
    #[cold]
    fn trace(&self, slot: Slot, from: State, event: Option<EventKind>) {
        let Entry { serial, cep, .. } = &self.ceps[slot];
        if from != cep.machine.state() {
            let (peer, to) = (cep.route.remote_gid, cep.machine.state());
            tracing::debug!(cid = serial.get(), %peer, ?from, ?to, "transition");
        }
        if let Some(kind) = event {
            tracing::debug!(cid = serial.get(), ?kind, "event");
        }
    }

    /// Tells each table how the CEP's footprint has changed, and frees a CEP that has no more use.
    #[inline(always)]
    pub(super) fn update_tables(&mut self, slot: Slot) {
        let after = self.ceps[slot].due_footprint();
        if after.contains(Footprint::LINGERING) && !self.linger(slot) {
            return self.forget(slot);
        }
        self.set_footprint(slot, after);
    }

    #[inline(always)]
    pub(super) fn set_footprint(&mut self, slot: Slot, after: Footprint) {
        let entry = &mut self.ceps[slot];
        let change = Change::between(mem::replace(&mut entry.footprint, after), after);
        if let Some(listener) = entry.listener.filter(|_| change.touches(Footprint::UNANSWERED)) {
            self.listeners.update(listener, change);
        }
        if change.touches(Footprint::OF_PEER) {
            self.peers.update(entry.peer, change);
        }
        self.ceps.update(slot, change);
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
