//! Queues of CEPs, as lists through a link that each CEP has.
//!
//! They are no containers of their own, so that a CEP can leave from the middle, and so that queueing
//! every CEP at once needs no new memory.

use core::{iter, mem};

use crate::values::cid::{BySlot, Slot};

/// What a table says of a CEP, and the CEP's neighbours if it is queued.
#[derive(Clone, Copy, Default)]
pub(super) struct Ticket<T> {
    pub(super) standing: T,
    earlier: Option<Slot>,
    later: Option<Slot>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Queue {
    pub(super) first: Option<Slot>,
    last: Option<Slot>,
}

impl Queue {
    pub(super) fn push<T>(&mut self, tickets: &mut BySlot<Ticket<T>>, slot: Slot, standing: T) {
        let earlier = self.last.replace(slot);
        *earlier.map_or(&mut self.first, |earlier| &mut tickets[earlier].later) = Some(slot);
        tickets[slot] = Ticket { standing, earlier, later: None };
    }

    /// The CEP's standing becomes the default.
    pub(super) fn remove<T: Default>(&mut self, tickets: &mut BySlot<Ticket<T>>, slot: Slot) {
        let Ticket { earlier, later, .. } = mem::take(&mut tickets[slot]);
        *earlier.map_or(&mut self.first, |slot| &mut tickets[slot].later) = later;
        *later.map_or(&mut self.last, |slot| &mut tickets[slot].earlier) = earlier;
    }

    /// The CEPs, oldest first.
    pub(super) fn iter<T>(self, tickets: &BySlot<Ticket<T>>) -> impl Iterator<Item = Slot> {
        iter::successors(self.first, |&slot| tickets[slot].later)
    }

    /// The CEPs, oldest first. Panics unless the links agree in both directions.
    #[cfg(debug_assertions)]
    pub(super) fn audit<T>(self, tickets: &BySlot<Ticket<T>>) -> alloc::vec::Vec<Slot> {
        let forward: alloc::vec::Vec<_> = self.iter(tickets).collect();
        let backward = iter::successors(self.last, |&slot| tickets[slot].earlier);
        assert!(backward.eq(forward.iter().rev().copied()));
        forward
    }
}
