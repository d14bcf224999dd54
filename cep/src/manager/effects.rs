//! Carrying out a machine's step: its message, its timer, its event, and the change in the tables.

use rdma_mad::{CmRetries, Datagram, Kind, Mad, Psn, Rej, Route};

use super::Manager;
use super::tables::ceps::Entry;
use super::tables::peers::PeerId;
use crate::connection::history::Direction;
use crate::connection::machine::{Machine, Outgoing, Role, Step, Timer, Verdict};
use crate::connection::peer_address::PeerAddress;
use crate::connection::record::Cep;
use crate::values::cid::Slot;
use crate::{Cid, Counter, Counters, EventKind, Instant, State};

/// A received message, and the route that it came by.
#[derive(Clone, Copy)]
pub(super) struct Heard<'a> {
    pub(super) route: &'a Route,
    pub(super) mad: &'a Mad,
}

impl Manager {
    /// A CEP that is in no table yet, and its first step.
    pub(super) fn new_cep(&mut self, role: Role, retries: CmRetries, route: &Route) -> (Cep, Step) {
        let config = &self.settings.config;
        let (machine, step) = Machine::start(role, retries, config.service_timeout.is_some());
        let psn = Psn::masked(self.entropy.draw() as u32);
        (Cep::new(machine, route, self.ceps.draw_comm_id(), psn, config), step)
    }

    /// Gives a new CEP its slot and its cid. `peer` is `None` for the first with its address.
    pub(super) fn insert(&mut self, cep: Cep, peer: Option<PeerId>, listener: Option<Cid>) -> Cid {
        let peer = peer.unwrap_or_else(|| self.peers.add(PeerAddress::of(&cep.route)));
        let serial = self.serials.next();
        let slot = self.ceps.insert(Entry { serial, peer, listener, queued_events: 0, cep });
        self.timers.reserve(slot);
        self.windows.reserve(peer, slot);
        Cid { serial, slot }
    }

    /// Carries out the step that took the CEP's machine from `before`, which is `None` for its
    /// first. `heard` is the message that caused the step, if one did.
    pub(super) fn carry_out(
        &mut self,
        now: Instant,
        slot: Slot,
        before: Option<Machine>,
        step: Step,
        heard: Option<Heard<'_>>,
    ) {
        let from = before.map(|before| before.state());
        // A REQ that is still queued for the window needs no withdrawal.
        let is_unknown_to_peer =
            from == Some(State::ReqSent) && self.windows.queued_for(slot).is_some();
        // Linux may never answer a DREQ, so one that is repeated no longer holds others back.
        let still_awaits = step.timer == Timer::Keep
            || (step.timer == Timer::Retry && from != Some(State::DreqSent));
        if !still_awaits {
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

        let entry = &self.ceps[slot];
        let cid = Cid { serial: entry.serial, slot };
        #[cfg(feature = "std")]
        if from != Some(entry.cep.machine.state()) {
            let (peer, to) = (entry.cep.route.remote_gid, entry.cep.machine.state());
            tracing::debug!(%cid, %peer, ?from, ?to, "transition");
        }
        if let Some(kind) = step.event {
            self.raise(cid, kind);
        }
        self.update_tables(slot, before);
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
        self.outbox.push(Datagram::new(*route.unwrap_or(&cep.route), mad.as_bytes()));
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
        let route = heard.map_or(cep.route, |heard| *heard.route);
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
        let datagram = Datagram::new(*route, mad.as_bytes());
        self.outbox.push(if is_repeat { datagram.repeated() } else { datagram });
    }

    fn raise(&mut self, cid: Cid, kind: EventKind) {
        #[cfg(feature = "std")]
        tracing::debug!(%cid, ?kind, "event");
        self.counters.count_event(kind, self.ceps[cid.slot].listener.is_none());
        self.events.push(cid, kind, &mut self.ceps);
    }

    /// Tells each table how the CEP's machine has changed, and frees a CEP that has no more use.
    fn update_tables(&mut self, slot: Slot, before: Option<Machine>) {
        let Entry { peer, listener, cep: Cep { machine, .. }, .. } = self.ceps[slot];
        let is_finished = machine.is_destroyed() && machine.is_over();
        let after = (!is_finished || self.linger(slot, before)).then_some(machine);
        if after.is_none() {
            self.messages.retain(&mut self.ceps[slot].cep.history, |_, _| false);
            self.timers.stop(slot);
        }
        if let Some(listener) = listener {
            self.listeners.update(listener, before, after);
        }
        self.peers.update(peer, before, after);
        self.ceps.update(slot, before, after);
    }

    /// Whether a CEP that is destroyed and over stays. If so, it keeps only what it may repeat.
    fn linger(&mut self, slot: Slot, before: Option<Machine>) -> bool {
        let cep = &mut self.ceps[slot].cep;
        if !cep.machine.has_reason_to_linger() {
            return false;
        }
        let has_place = before.is_some_and(|before| before.is_destroyed() && before.is_over());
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
