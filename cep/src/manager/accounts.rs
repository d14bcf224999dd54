//! What a CEP holds in each state: its places under the limits, and its entries in the tables.

use rdma_mad::Kind;

use super::Manager;
use super::table::{Direction, Which};
use crate::cid::Slot;
use crate::machine::{Machine, Role};
use crate::{Counter, State};

/// The messages that a destroyed CEP may still have to repeat.
const LAST_WORDS: Which = Which::any_of(Direction::Sent, &[Kind::Rej, Kind::Drep, Kind::SidrRep]);

impl Manager {
    /// Charges a new request to its listener's backlog and to the half-open limit.
    #[inline]
    pub(super) fn count_admitted(&mut self, slot: Slot) {
        let cep = &self.ceps[slot as usize];
        let peer = &mut self.peers[cep.peer];
        peer.unanswered += 1;
        peer.half_open += 1;
        self.half_open += 1;
        if let Some(listener) = cep.listener.and_then(|cid| self.listeners.get_mut(cid)) {
            listener.unanswered += 1;
        }
    }

    /// Releases what the old state held and the new one does not.
    #[inline(always)]
    pub(super) fn settle(&mut self, slot: Slot, before: Machine, after: State) {
        let is_unanswered = |state| matches!(state, State::ReqReceived | State::SidrReqReceived);
        let is_half_open = |state| is_unanswered(state) || state == State::RepSent;

        if is_unanswered(before.state()) {
            let cep = &self.ceps[slot as usize];
            self.peers[cep.peer].unanswered -= 1;
            if let Some(listener) = cep.listener.and_then(|cid| self.listeners.get_mut(cid)) {
                listener.unanswered -= 1;
            }
        }
        if is_half_open(before.state()) && !is_half_open(after) {
            self.peers[self.ceps[slot as usize].peer].half_open -= 1;
            self.half_open -= 1;
        }
        self.disconnecting += usize::from(after == State::DreqSent);
        self.disconnecting -= usize::from(before.state() == State::DreqSent);
        if matches!(after, State::Timewait | State::Closed) {
            self.wind_down(slot, before);
        }
    }

    /// Takes a CEP that has ended out of the tables, step by step, until nothing is left of it.
    fn wind_down(&mut self, slot: Slot, before: Machine) {
        let is_lingering =
            |machine: Machine| machine.is_destroyed() && machine.state() == State::Timewait;
        let cep = &mut self.ceps[slot as usize];
        let machine = cep.machine;
        let mut closed = machine.state() == State::Closed;
        self.lingering -= usize::from(is_lingering(before));
        if is_lingering(machine) {
            // An active side that has no answer to repeat would only do what a stranger does.
            let needed = machine.role() != Role::Active || cep.history.has(LAST_WORDS);
            if needed && self.lingering < self.config.max_timewait {
                self.lingering += 1;
                self.store.retain(&mut cep.history, LAST_WORDS);
            } else {
                self.counters.add(Counter::TimewaitFull, needed.into());
                self.timers.stop(slot);
                closed = true;
            }
        }

        // A Linux peer may use its QPN again at once.
        if core::mem::take(&mut cep.in_remote_qps) {
            self.by_remote_qp.remove(slot);
        }
        // The ID of a request stays through timewait, so that a late repeat is not taken for new.
        if closed && before.state() != State::Closed {
            self.by_local_id.remove(cep.local_id);
            if cep.listener.is_some() {
                self.by_remote_id.remove(slot);
            }
        }
        if closed && machine.is_destroyed() {
            self.store.retain(&mut cep.history, Which::NONE);
            self.peers.leave(cep.peer);
            self.ceps.remove(slot as usize);
        }
    }
}
