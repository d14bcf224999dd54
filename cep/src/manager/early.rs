//! Repeating a REQ or a DREQ after a few of its peer's round trips, long before the protocol's interval.
//!
//! These copies are extra. They use up no retry, and move none of the protocol's own repeats.

use rdma_mad::RejectReason;

use super::Manager;
use crate::connection::machine::Outgoing;
use crate::connection::machine::receive::Received;
use crate::connection::record::Copies;
use crate::values::cid::Slot;
use crate::{Config, Counter, Instant, State};

/// Each copy leaves when the message has waited this many times as long as at the last.
const BACKOFF: u32 = 4;

impl Manager {
    /// The time for the timer of a message that has just left for the first time, and whose first
    /// ordinary repeat is at `ordinary`.
    #[inline]
    pub(super) fn first_due(
        &mut self,
        now: Instant,
        slot: Slot,
        message: Outgoing,
        ordinary: Instant,
    ) -> Instant {
        let entry = &mut self.ceps[slot];
        (entry.cep.times.sent_at, entry.cep.times.copies) = (now, Copies::One);
        if !self.settings.config.repeats_early || !matches!(message, Outgoing::Req | Outgoing::Dreq)
        {
            return ordinary;
        }
        let round_trip = *self.peers.round_trip(entry.peer);
        if !round_trip.is_known() {
            self.windows.list_as_untimed(entry.peer, slot);
            return ordinary;
        }
        self.early_or(slot, now + round_trip.first_wait(), 0, ordinary)
    }

    /// Chooses `early` for the next copy, unless the protocol's own repeat would soon follow it.
    fn early_or(&mut self, slot: Slot, early: Instant, copies: u8, ordinary: Instant) -> Instant {
        let times = &mut self.ceps[slot].cep.times;
        let is_worth_it = early + early.duration_since(times.sent_at) <= ordinary;
        if is_worth_it && copies < Config::MAX_EARLY_REPEATS && self.closes_at.is_none() {
            times.copies = Copies::Early(copies);
            return early;
        }
        times.copies = if copies == 0 { Copies::One } else { Copies::Untimed };
        ordinary
    }

    /// Serves a timer that was set for an early copy, after `copies` others.
    pub(super) fn repeat_early(&mut self, now: Instant, slot: Slot, mut copies: u8) {
        let (peer, sent_at) = (self.ceps[slot].peer, self.ceps[slot].cep.times.sent_at);
        let (waited, ordinary) = (now.duration_since(sent_at), self.ordinary_due(sent_at, slot));
        let overdue_at = sent_at + self.peers.round_trip(peer).overdue_after();
        let next = match self.ceps[slot].cep.machine.awaited() {
            _ if ordinary <= now => ordinary,
            // The peer's answers have become slower since this message left.
            _ if now < overdue_at => overdue_at,
            Some(message) if self.peers.allows_repeat(peer, sent_at) || copies > 0 => {
                copies += 1;
                self.peers.round_trip(peer).note_repeat(waited);
                self.counters.count(Counter::EarlyRepeats);
                self.send_again(slot, message, None, true);
                sent_at + waited * BACKOFF
            }
            // Another message is to get through first.
            _ => sent_at + waited * 2,
        };
        let due = self.early_or(slot, next, copies, ordinary);
        self.timers.set(slot, due);
    }

    /// Notes how long the peer took, if `message` is the first answer to what the CEP sent in the state `before`.
    #[inline]
    pub(super) fn time_answer(
        &mut self,
        now: Instant,
        slot: Slot,
        before: State,
        message: Received,
    ) {
        let entry = &mut self.ceps[slot];
        let is_answer = matches!(
            (before, message),
            (State::ReqSent, Received::Rep | Received::Rej(_) | Received::Mra(_))
                | (State::RepSent, Received::Rtu)
                | (State::DreqSent, Received::Drep)
        );
        let (peer, times) = (entry.peer, &entry.cep.times);
        match times.copies {
            Copies::One | Copies::Early(0) if is_answer => {
                let round_trip = self.peers.round_trip(peer);
                let was_known = round_trip.is_known();
                round_trip.note_answer(now.duration_since(times.sent_at));
                self.peers.note_answered(peer, times.sent_at);
                if !was_known {
                    self.shorten_waits(slot);
                }
            }
            // Some hardware takes a repeat for a stale connection.
            Copies::Early(1..) if message == Received::Rej(RejectReason::STALE_CONNECTION) => {
                self.peers.round_trip(peer).never_repeat_early();
            }
            Copies::Early(1..) if is_answer => self.peers.note_answered(peer, now),
            _ => {}
        }
    }

    /// Gives early copies to the messages that were waiting for the peer of `answered` to be timed.
    #[cold]
    fn shorten_waits(&mut self, answered: Slot) {
        let peer = self.ceps[answered].peer;
        let wait = self.peers.round_trip(peer).first_wait();
        while let Some(slot) = self.windows.next_untimed(peer) {
            let times = &self.ceps[slot].cep.times;
            if let (Some(ordinary), Copies::One, false) =
                (self.timers.get(slot), times.copies, slot == answered)
            {
                let due = self.early_or(slot, times.sent_at + wait, 0, ordinary);
                self.timers.set(slot, due);
            }
        }
    }
}
