//! One timer for each slot, in a heap that can cancel without leaving anything behind.

use alloc::vec::Vec;

use crate::Instant;
use crate::cid::Slot;

const STOPPED: u32 = u32::MAX;
/// Four children fill a cache line, and halve the depth.
const FAN_OUT: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct Timers {
    heap: Vec<(Instant, Slot)>,
    /// Where each slot's timer is in the heap.
    positions: Vec<u32>,
}

impl Timers {
    /// The timer that is due first.
    #[inline]
    pub(crate) fn first(&self) -> Option<(Instant, Slot)> {
        self.heap.first().copied()
    }

    #[inline]
    fn position(&self, slot: Slot) -> Option<usize> {
        self.positions.get(slot as usize).filter(|&&at| at != STOPPED).map(|&at| at as usize)
    }

    pub(crate) fn get(&self, slot: Slot) -> Option<Instant> {
        self.position(slot).map(|at| self.heap[at].0)
    }

    #[inline]
    pub(crate) fn set(&mut self, slot: Slot, due: Instant) {
        if let Some(at) = self.position(slot) {
            return self.settle(at, (due, slot));
        }
        if self.positions.len() <= slot as usize {
            self.positions.resize(slot as usize + 1, STOPPED);
        }
        self.heap.push((due, slot));
        self.rise(self.heap.len() - 1, (due, slot));
    }

    #[inline]
    pub(crate) fn stop(&mut self, slot: Slot) {
        let Some(at) = self.position(slot) else { return };
        self.positions[slot as usize] = STOPPED;
        if let Some(last) = self.heap.pop().filter(|_| at < self.heap.len()) {
            self.settle(at, last);
        }
    }

    /// Moves the hole at `at` up or down until `timer` belongs in it.
    #[inline]
    fn settle(&mut self, at: usize, timer: (Instant, Slot)) {
        if timer.0 > self.heap[at].0 { self.sink(at, timer) } else { self.rise(at, timer) }
    }

    #[inline(always)]
    fn rise(&mut self, mut at: usize, timer: (Instant, Slot)) {
        while at > 0 && self.heap[(at - 1) / FAN_OUT].0 > timer.0 {
            let parent = (at - 1) / FAN_OUT;
            self.put(at, self.heap[parent]);
            at = parent;
        }
        self.put(at, timer);
    }

    fn sink(&mut self, mut at: usize, timer: (Instant, Slot)) {
        loop {
            let children = at * FAN_OUT + 1..self.heap.len().min((at + 1) * FAN_OUT + 1);
            match children.min_by_key(|&child| self.heap[child].0) {
                Some(child) if self.heap[child].0 < timer.0 => {
                    self.put(at, self.heap[child]);
                    at = child;
                }
                _ => return self.put(at, timer),
            }
        }
    }

    #[inline]
    fn put(&mut self, at: usize, timer: (Instant, Slot)) {
        self.heap[at] = timer;
        self.positions[timer.1 as usize] = at as u32;
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;
    use core::time::Duration;

    use super::*;
    use crate::entropy::Entropy;

    #[test]
    fn the_first_timer_is_the_earliest_after_any_sets_and_stops() {
        let (mut timers, mut model, mut random) =
            (Timers::default(), BTreeMap::new(), Entropy::new(1));
        for _ in 0..20_000 {
            let mut slot = (random.draw() % 200) as Slot;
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
