//! The event queue, from which a destroyed CEP's events vanish.

use alloc::collections::VecDeque;

use super::ceps::{Ceps, Entry};
use crate::values::cid::Slot;
use crate::{Cid, Event, EventKind};

/// An event is dead once its CEP is destroyed. Dead ones are skipped when they reach the front, and
/// swept out before they can pile up.
///
/// Invariant: `dead` counts those, and each CEP that is held counts its own in `queued_events`.
#[derive(Default)]
pub(crate) struct Events {
    queue: VecDeque<(Cid, EventKind)>,
    dead: usize,
}

impl Events {
    pub(crate) fn push(&mut self, slot: Slot, entry: &mut Entry, kind: EventKind) {
        debug_assert!(!entry.cep.machine.is_destroyed(), "{kind:?} follows destroy");
        entry.queued_events += 1;
        self.queue.push_back((Cid { serial: entry.serial, slot }, kind));
    }

    #[inline]
    pub(crate) fn pop(&mut self, ceps: &mut Ceps) -> Option<Event> {
        loop {
            let (cid, kind) = self.queue.pop_front()?;
            if ceps.held(cid).is_some() {
                let entry = &mut ceps[cid.slot];
                entry.queued_events -= 1;
                return Some(Event { cid, kind, listener: entry.listener });
            }
            self.dead -= 1;
        }
    }

    /// A CEP with `queued` events has been destroyed.
    pub(crate) fn note_destroyed(&mut self, queued: u32, ceps: &Ceps) {
        self.dead += queued as usize;
        if self.dead * 4 > self.queue.len() {
            self.queue.retain(|&(cid, _)| ceps.held(cid).is_some());
            self.dead = 0;
        }
    }

    pub(crate) fn reserve(&mut self, events: usize) {
        self.queue.reserve_exact(events.saturating_sub(self.len()));
    }

    pub(crate) fn shrink(&mut self) {
        self.queue.shrink_to_fit();
    }

    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    /// The CEPs whose requests have yet to be polled. Some may be destroyed.
    pub(crate) fn requests(&self) -> impl Iterator<Item = Cid> {
        let is_request = |kind| matches!(kind, EventKind::Request | EventKind::Lookup);
        self.queue.iter().filter(move |&&(_, kind)| is_request(kind)).map(|&(cid, _)| cid)
    }

    /// Panics unless the invariant holds.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, ceps: &Ceps) {
        let mut alive = 0;
        for (slot, entry) in ceps.iter().filter(|(_, entry)| !entry.cep.machine.is_destroyed()) {
            let own = Cid { serial: entry.serial, slot };
            let queued = self.queue.iter().filter(|&&(cid, _)| cid == own).count();
            assert_eq!(entry.queued_events as usize, queued);
            alive += queued;
        }
        assert_eq!(self.dead, self.queue.len() - alive);
    }
}
