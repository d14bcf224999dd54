//! A hash table of slots, whose keys live in the table that the slots are of.
//!
//! It is not `hashbrown`, because removal there leaves tombstones. Under steady churn they make the
//! table rehash or double, and a warm manager must not allocate (`tests/load/resources.rs`).

use alloc::vec;
use alloc::vec::Vec;
use core::{iter, mem};

use crate::values::cid::{BySlot, Slot};

const MIN_BUCKETS: usize = 16;

#[derive(Clone, Copy, Default)]
struct Link {
    hash: u32,
    next: Option<Slot>,
}

/// Each bucket is a chain through the slots.
///
/// Invariant: a slot is in at most one chain, that of its hash, and there are at least two buckets
/// for each.
pub(crate) struct Index {
    buckets: Vec<Option<Slot>>,
    links: BySlot<Link>,
    len: usize,
}

impl Default for Index {
    fn default() -> Self {
        Self { buckets: vec![None; MIN_BUCKETS], links: BySlot::default(), len: 0 }
    }
}

impl Index {
    /// Allocates for `slots`, so that inserting them does not.
    pub(crate) fn reserve(&mut self, slots: usize) {
        self.links.reserve(slots);
        if 2 * slots > self.buckets.len() {
            self.resize((2 * slots).next_power_of_two());
        }
    }

    /// Frees what it does not need, given that it lists only the first `slots`.
    pub(crate) fn shrink_to(&mut self, slots: usize) {
        self.resize((2 * self.len).next_power_of_two().max(MIN_BUCKETS));
        self.links.shrink_to(slots);
    }

    fn bucket(&self, hash: u32) -> usize {
        // The number of buckets is a power of two.
        hash as usize & (self.buckets.len() - 1)
    }

    fn chain(&self, hash: u32) -> impl Iterator<Item = Slot> {
        iter::successors(self.buckets[self.bucket(hash)], |&slot| self.links[slot].next)
    }

    pub(crate) fn find(&self, hash: u32, has_key: impl Fn(Slot) -> bool) -> Option<Slot> {
        self.chain(hash).find(|&slot| self.links[slot].hash == hash && has_key(slot))
    }

    pub(crate) fn insert(&mut self, hash: u32, slot: Slot) {
        debug_assert!(self.chain(hash).all(|other| other != slot), "{slot:?} is listed twice");
        self.len += 1;
        if self.len * 2 > self.buckets.len() {
            self.resize(self.buckets.len() * 2);
        }
        self.links.cover(slot);
        self.link(hash, slot);
    }

    fn link(&mut self, hash: u32, slot: Slot) {
        let bucket = self.bucket(hash);
        self.links[slot] = Link { hash, next: self.buckets[bucket].replace(slot) };
    }

    #[cold]
    fn resize(&mut self, buckets: usize) {
        for mut next in mem::replace(&mut self.buckets, vec![None; buckets]) {
            while let Some(slot) = next {
                next = self.links[slot].next;
                self.link(self.links[slot].hash, slot);
            }
        }
    }

    pub(crate) fn remove(&mut self, slot: Slot) {
        let Link { hash, next } = self.links[slot];
        debug_assert!(self.chain(hash).any(|other| other == slot), "{slot:?} is not listed");
        let bucket = self.bucket(hash);
        let earlier = self.chain(hash).take_while(|&other| other != slot).last();
        match earlier {
            Some(earlier) => self.links[earlier].next = next,
            None => self.buckets[bucket] = next,
        }
        self.len -= 1;
    }

    /// Panics unless the invariant holds, and it lists `len` slots.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, len: usize) {
        let chained = (0..self.buckets.len() as u32).map(|bucket| self.chain(bucket).count());
        assert_eq!([self.len, chained.sum()], [len; 2]);
        assert!(len * 2 <= self.buckets.len());
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;

    use super::*;
    use crate::manager::Entropy;

    #[test]
    fn it_finds_what_a_map_would_though_hashes_collide() {
        let (mut index, mut model, mut random) =
            (Index::default(), BTreeMap::new(), Entropy::new(1));
        for _ in 0..20_000 {
            let (slot, hash) =
                (Slot::new(random.draw() as usize % 500), random.draw() as u32 & 0x333);
            match model.remove(&slot) {
                Some(old) => {
                    assert_eq!(index.find(old, |found| found == slot), Some(slot));
                    index.remove(slot);
                    assert_eq!(index.find(old, |found| found == slot), None);
                }
                None => {
                    index.insert(hash, slot);
                    model.insert(slot, hash);
                }
            }
            assert_eq!(
                index.find(hash, |_| true).is_some(),
                model.values().any(|&own| own == hash)
            );
        }
    }
}
