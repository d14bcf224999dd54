//! CEPs that are destroyed and over, and stay only to answer their peer's repeats. They never keep
//! out new work: the oldest is forgotten to make room.

use rdma_mad::Kind;

use super::Manager;
use super::tables::ceps::Entry;
use super::tables::footprint::Footprint;
use crate::Counter;
use crate::connection::history::Direction;
use crate::values::cid::Slot;

impl Manager {
    /// Whether a CEP that is destroyed and over stays. If so, it keeps only what it may repeat.
    #[inline(never)]
    pub(super) fn linger(&mut self, slot: Slot) -> bool {
        let Entry { cep, footprint, .. } = &mut self.ceps[slot];
        if !cep.machine.has_reason_to_linger() {
            return false;
        }
        if !footprint.contains(Footprint::LINGERING) {
            if self.peers.total().lingering as usize >= self.settings.config.max_timewait {
                self.counters.count(Counter::TimewaitFull);
                return false;
            }
            self.windows.begin_lingering(slot);
        }
        self.messages.retain(&mut cep.history, |direction, kind| {
            direction == Direction::Sent && matches!(kind, Kind::Rej | Kind::Drep | Kind::SidrRep)
        });
        true
    }

    /// Frees a CEP that is destroyed and over.
    pub(super) fn forget(&mut self, slot: Slot) {
        self.messages.forget_all(&mut self.ceps[slot].cep.history);
        self.timers.stop(slot);
        self.windows.end_lingering(slot);
        self.set_footprint(slot, Footprint::empty());
    }

    /// Whether `max_connections` allows one more CEP, if need be after forgetting the oldest that
    /// lingers. That may also remove its peer from the table of peers.
    pub(super) fn make_room(&mut self) -> bool {
        if self.ceps.len() < self.settings.config.max_connections {
            return true;
        }
        let Some(oldest) = self.windows.oldest_lingering() else { return false };
        self.counters.count(Counter::TimewaitFull);
        self.forget(oldest);
        true
    }
}
