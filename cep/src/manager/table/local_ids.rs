//! Our comm IDs: drawing them, and finding the CEP that has one.

use alloc::vec;
use alloc::vec::Vec;

use rdma_mad::CommId;

use crate::cid::Slot;
use crate::shuffle::{self, Shuffle};

const VACANT: Slot = Slot::MAX;

/// We choose these keys, so we choose ones that never collide: an ID's low bits are its bucket, and
/// a draw whose bucket is taken is passed over. At most half of the buckets are.
pub(crate) struct LocalIds {
    buckets: Vec<Slot>,
    used: usize,
    shuffle: Shuffle,
    /// The first `left` had vacant buckets when they were drawn.
    drawn: [u32; shuffle::BATCH],
    left: usize,
}

impl LocalIds {
    pub(crate) fn new(key: u64) -> Self {
        let (buckets, drawn) = (vec![VACANT; 16], [0; shuffle::BATCH]);
        Self { buckets, used: 0, shuffle: Shuffle::new(key), drawn, left: 0 }
    }

    #[inline(always)]
    fn bucket(&self, id: u32) -> usize {
        id as usize & (self.buckets.len() - 1)
    }

    /// The only slot whose CEP may have `id`.
    #[inline(always)]
    pub(crate) fn candidate(&self, id: CommId) -> Option<Slot> {
        Some(self.buckets[self.bucket(id.get())]).filter(|&slot| slot != VACANT)
    }

    /// Gives `slot` an ID. `id_of` tells those of the other slots, when the table grows.
    #[inline]
    pub(crate) fn assign(&mut self, slot: Slot, id_of: impl Fn(Slot) -> CommId) -> CommId {
        self.used += 1;
        if self.used * 2 > self.buckets.len() {
            self.grow(id_of);
        }
        loop {
            while self.left == 0 {
                self.draw();
            }
            self.left -= 1;
            let id = CommId::new(self.drawn[self.left]);
            let bucket = self.bucket(id.get());
            if self.buckets[bucket] == VACANT && id != CommId::UNKNOWN {
                self.buckets[bucket] = slot;
                return id;
            }
        }
    }

    /// Tries a whole batch with no branch, so that its cache misses overlap.
    fn draw(&mut self) {
        let mut left = 0;
        for id in self.shuffle.next_batch() {
            self.drawn[left] = id;
            left += usize::from(self.buckets[self.bucket(id)] == VACANT);
        }
        self.left = left;
    }

    /// IDs that differ in their low bits still do with one bit more.
    #[cold]
    fn grow(&mut self, id_of: impl Fn(Slot) -> CommId) {
        let doubled = vec![VACANT; self.buckets.len() * 2];
        for slot in core::mem::replace(&mut self.buckets, doubled) {
            if slot != VACANT {
                let bucket = self.bucket(id_of(slot).get());
                self.buckets[bucket] = slot;
            }
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, id: CommId) {
        let bucket = self.bucket(id.get());
        self.buckets[bucket] = VACANT;
        self.used -= 1;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.used == 0
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_id_comes_twice_and_each_finds_its_slot_as_the_table_grows() {
        let (mut table, mut held, mut seen) = (LocalIds::new(7), Vec::new(), BTreeSet::new());
        for round in 0..20_000 {
            let slot = if round % 3 == 2 { round * 7 % held.len() } else { held.len() };
            if let Some(&old) = held.get(slot) {
                table.remove(old);
                assert_eq!(table.candidate(old), None);
            }
            let id = table.assign(slot as Slot, |slot| held[slot as usize]);
            assert!(seen.insert(id));
            held.resize(held.len().max(slot + 1), id);
            held[slot] = id;
        }
        assert!(held.iter().zip(0..).all(|(&id, slot)| table.candidate(id) == Some(slot)));
    }
}
