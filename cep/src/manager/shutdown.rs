//! Ending every connection and look-up, a batch at a time, so that it needs no more memory for a
//! million than for a hundred.

use core::time::Duration;

use rdma_mad::Kind;

use super::Manager;
use super::tables::windows::Purpose;
use crate::connection::machine::calls::Call;
use crate::connection::timing::SHUTDOWN_TRIES;
use crate::values::cid::Slot;
use crate::{Counter, Instant, State};

/// How many CEPs one step visits, and so about how many messages and events it queues.
const BATCH: usize = 256;

/// A walk over the CEPs that ends each by the call that fits its state.
///
/// DREQs take their turns in the send windows as usual, which suits a peer that answers them. But
/// Linux answers only once its application lets go, so each DREQ also has a time at which it leaves
/// regardless. Those times are evenly spread, to spare the peer's receive queue.
#[derive(Debug)]
pub(crate) struct Shutdown {
    next_slot: usize,
    next_dreq_by: Instant,
    between_dreqs: Duration,
}

impl Shutdown {
    /// Every DREQ will have left within the first half of `limit`, and its repeats within the
    /// whole. The manager must be given no new work.
    pub(crate) fn begin(manager: &mut Manager, now: Instant, limit: Duration) -> Self {
        manager.closes_at = Some(now + limit);
        let between_dreqs = limit / 2 / manager.peers.total().ceps.max(1);
        Self { next_slot: 0, next_dreq_by: now, between_dreqs }
    }

    pub(crate) fn has_more(&self, manager: &Manager) -> bool {
        self.next_slot < manager.ceps.capacity()
    }

    /// Ends the next batch, and says whether any CEP is left to visit.
    pub(crate) fn step(&mut self, manager: &mut Manager, now: Instant) -> bool {
        let slots = (self.next_slot..manager.ceps.capacity()).map(Slot::new);
        let mut visited = 0;
        for slot in slots {
            if visited >= BATCH {
                return true;
            }
            self.next_slot += 1;
            let Some(entry) = manager.ceps.get(slot) else { continue };
            let is_half_open = entry.cep.machine.state() == State::RepSent;
            visited += if is_half_open { SHUTDOWN_TRIES.into() } else { 1 };
            manager.close(now, slot);
            if manager.windows.queued_for(slot) == Some(Purpose::Closing) {
                self.next_dreq_by = self.next_dreq_by + self.between_dreqs;
                manager.send_by(now, slot, self.next_dreq_by);
            }
        }
        false
    }
}

impl Manager {
    fn close(&mut self, now: Instant, slot: Slot) {
        let cep = &self.ceps[slot].cep;
        let (state, is_destroyed) = (cep.machine.state(), cep.machine.is_destroyed());
        if state == State::DreqSent && self.windows.queued_for(slot).is_none() {
            // This DREQ left before the shutdown, and its next repeat may be too far off.
            if let Some(time) = self.closes_at.and_then(|end| cep.repeat_before(now, end)) {
                self.expire_by(slot, time);
            }
        } else if !is_destroyed {
            self.make_call(now, slot, Call::Close).expect("every state allows a close");
        }
        if state == State::RepSent {
            // If only the RTU was lost, the peer is connected and will send nothing more. No message
            // acknowledges a REJ, so all of its tries leave at once.
            let rej = self.ceps[slot].cep.machine.rej();
            (1..SHUTDOWN_TRIES).for_each(|_| self.send_again(slot, rej, None, true));
        }
    }

    fn send_by(&mut self, now: Instant, slot: Slot, time: Instant) {
        if time <= now { self.send_out_of_turn(now, slot) } else { self.expire_by(slot, time) }
    }

    fn expire_by(&mut self, slot: Slot, time: Instant) {
        self.timers.set(slot, self.timers.get(slot).map_or(time, |due| due.min(time)));
    }

    /// Counts the DREQs that are still unanswered as timed out, since the manager will run no more.
    pub(crate) fn abandon_dreqs(&mut self) {
        self.counters.add(Counter::Timeout(Kind::Dreq), self.unanswered_dreqs() as u64);
    }
}
