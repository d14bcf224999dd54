//! Ending every connection and look-up, a batch at a time, so that it needs no more memory for a
//! million than for a hundred.

use core::time::Duration;

use rdma_mad::Kind;

use super::Manager;
use super::tables::windows::Purpose;
use crate::connection::machine::calls::Call;
use crate::values::cid::Slot;
use crate::{Counter, Instant};

/// How many CEPs one step visits, and so about how many messages and events it queues.
const BATCH: usize = 256;

/// A walk over the CEPs that ends each by the call that fits its state.
///
/// DREQs take their turns in the windows as ever, which suits a peer that answers them. But Linux
/// answers only once its application lets go, so each DREQ also has a time at which it leaves
/// regardless. Those times are evenly spread, to spare the peer's receive queue.
pub(crate) struct Shutdown {
    next_slot: usize,
    next_dreq_by: Instant,
    between_dreqs: Duration,
}

impl Shutdown {
    /// Every DREQ will have left within `time`. The manager must be given no new work.
    pub(crate) fn begin(manager: &mut Manager, now: Instant, time: Duration) -> Self {
        manager.is_shutting_down = true;
        let between_dreqs = time / manager.peers.total().ceps.max(1);
        Self { next_slot: 0, next_dreq_by: now, between_dreqs }
    }

    /// Ends the next batch, and says whether any CEP is left to visit.
    pub(crate) fn step(&mut self, manager: &mut Manager, now: Instant) -> bool {
        let slots = (self.next_slot..manager.ceps.capacity()).map(Slot::new);
        let mut visited = 0;
        for slot in slots {
            if visited == BATCH {
                return true;
            }
            self.next_slot += 1;
            let Some(entry) = manager.ceps.get(slot) else { continue };
            visited += 1;
            if !entry.cep.machine.is_destroyed() {
                manager.make_call(now, slot, Call::Close).expect("every state allows a close");
            }
            if manager.windows.queued_for(slot) == Some(Purpose::Closing) {
                self.next_dreq_by = self.next_dreq_by + self.between_dreqs;
                manager.send_by(now, slot, self.next_dreq_by);
            }
        }
        false
    }
}

impl Manager {
    fn send_by(&mut self, now: Instant, slot: Slot, time: Instant) {
        if time <= now {
            self.send_out_of_turn(now, slot);
        } else {
            self.timers.set(slot, self.timers.get(slot).map_or(time, |due| due.min(time)));
        }
    }

    /// Counts those as never answered, since the manager will run no more.
    pub(crate) fn abandon_dreqs(&mut self) {
        self.counters.add(Counter::Timeout(Kind::Dreq), self.unanswered_dreqs() as u64);
    }
}
