//! One timer for each slot.

use alloc::vec::Vec;

use crate::Instant;
use crate::values::cid::{BySlot, Slot};

/// Four children fill a cache line, and halve the depth of the heap.
const FAN_OUT: usize = 4;

/// A heap that can cancel a timer without leaving anything behind, which the standard one cannot.
/// An ordered set could, but it allocates as timers come and go, and the manager must not.
///
/// Invariant: no timer is due before its parent, and `positions` leads to each.
#[derive(Debug, Default)]
pub(crate) struct Timers {
    heap: Vec<(Instant, Slot)>,
    positions: BySlot<Option<Slot>>,
}

impl Timers {
    /// Makes room for a timer in `slot`. Doing so up front means that closing every connection at
    /// once, which starts a timer for each, needs no new memory.
    pub(crate) fn reserve(&mut self, slot: Slot) {
        self.positions.cover(slot);
        self.heap.reserve(self.positions.values().len() - self.heap.len());
    }

    pub(crate) fn reserve_all(&mut self, slots: usize) {
        self.positions.reserve(slots);
        self.heap.reserve_exact(slots.saturating_sub(self.heap.len()));
    }

    pub(crate) fn shrink_to(&mut self, slots: usize) {
        self.positions.shrink_to(slots);
        self.heap.shrink_to(slots);
    }

    /// The timer that is due first.
    pub(crate) fn first(&self) -> Option<(Instant, Slot)> {
        self.heap.first().copied()
    }

    pub(crate) fn get(&self, slot: Slot) -> Option<Instant> {
        self.positions[slot].map(|at| self.heap[at.index()].0)
    }

    #[inline]
    pub(crate) fn set(&mut self, slot: Slot, due: Instant) {
        if let Some(at) = self.positions[slot] {
            return self.replace(at.index(), (due, slot));
        }
        self.heap.push((due, slot));
        let at = self.rise(self.heap.len() - 1, due);
        self.put(at, (due, slot));
    }

    #[inline]
    pub(crate) fn stop(&mut self, slot: Slot) {
        let Some(at) = self.positions[slot].take().map(Slot::index) else { return };
        if let Some(last) = self.heap.pop().filter(|_| at < self.heap.len()) {
            self.replace(at, last);
        }
    }

    /// Overwrites the timer at `at`, and moves the new one up or down to where it belongs.
    fn replace(&mut self, at: usize, timer: (Instant, Slot)) {
        let at =
            if timer.0 > self.heap[at].0 { self.sink(at, timer.0) } else { self.rise(at, timer.0) };
        self.put(at, timer);
    }

    fn rise(&mut self, mut at: usize, due: Instant) -> usize {
        while let Some(parent) = parent_of(at).filter(|&parent| self.heap[parent].0 > due) {
            self.put(at, self.heap[parent]);
            at = parent;
        }
        at
    }

    fn sink(&mut self, mut at: usize, due: Instant) -> usize {
        loop {
            let first = at * FAN_OUT + 1;
            let children = self.heap.get(first..).unwrap_or_default().iter().take(FAN_OUT);
            match children.zip(first..).min_by_key(|(timer, _)| timer.0) {
                Some((&timer, child)) if timer.0 < due => {
                    self.put(at, timer);
                    at = child;
                }
                _ => return at,
            }
        }
    }

    fn put(&mut self, at: usize, timer: (Instant, Slot)) {
        self.heap[at] = timer;
        self.positions[timer.1] = Some(Slot::new(at));
    }

    /// Panics unless the invariant holds, and `running` timers run.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, running: usize) {
        for (at, &(due, slot)) in self.heap.iter().enumerate() {
            assert_eq!(self.positions[slot], Some(Slot::new(at)));
            assert!(parent_of(at).is_none_or(|parent| self.heap[parent].0 <= due));
        }
        assert_eq!(
            [self.heap.len(), self.positions.values().iter().flatten().count()],
            [running; 2]
        );
    }
}

fn parent_of(at: usize) -> Option<usize> {
    Some(at.checked_sub(1)? / FAN_OUT)
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;
    use core::time::Duration;

    use super::*;
    use crate::manager::Entropy;

    #[test]
    fn the_first_timer_is_the_earliest_after_any_sets_and_stops() {
        let (mut timers, mut model, mut random) =
            (Timers::default(), BTreeMap::new(), Entropy::new(1));
        for _ in 0..20_000 {
            let mut slot = Slot::new(random.draw() as usize % 200);
            timers.reserve(slot);
            if random.draw().is_multiple_of(4) {
                slot = timers.first().map_or(slot, |(_, first)| first);
            }
            if random.draw().is_multiple_of(3) {
                timers.stop(slot);
                model.remove(&slot);
            } else {
                let due = Instant::ORIGIN + Duration::from_nanos(random.draw() % 1000);
                timers.set(slot, due);
                model.insert(slot, due);
            }
            assert_eq!(timers.first().map(|(due, _)| due), model.values().min().copied());
            assert_eq!(timers.get(slot), model.get(&slot).copied());
        }
    }
}
