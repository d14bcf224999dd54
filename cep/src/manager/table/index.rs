//! A hash table of slots, whose keys live in the slots.

use alloc::vec;
use alloc::vec::Vec;

use crate::cid::Slot;

const END: Slot = Slot::MAX;

#[derive(Clone, Copy)]
struct Entry {
    hash: u32,
    next: Slot,
}

/// Each bucket is a chain through the slots. Unlike an open table it leaves no tombstones, so it
/// grows only when it holds more than ever, and not at some moment of steady churn.
pub(crate) struct Index {
    buckets: Vec<Slot>,
    /// By slot. Only those that a chain reaches are in the table.
    entries: Vec<Entry>,
    len: usize,
}

impl Default for Index {
    fn default() -> Self {
        Self { buckets: vec![END; 16], entries: Vec::new(), len: 0 }
    }
}

impl Index {
    #[inline(always)]
    fn bucket(&self, hash: u32) -> usize {
        hash as usize & (self.buckets.len() - 1)
    }

    #[inline(always)]
    pub(crate) fn find(&self, hash: u32, has_key: impl Fn(Slot) -> bool) -> Option<Slot> {
        let mut slot = self.buckets[self.bucket(hash)];
        loop {
            let entry = self.entries.get(slot as usize)?;
            if entry.hash == hash && has_key(slot) {
                return Some(slot);
            }
            slot = entry.next;
        }
    }

    /// `slot` must not be in the table.
    #[inline(always)]
    pub(crate) fn insert(&mut self, hash: u32, slot: Slot) {
        self.len += 1;
        if self.len * 2 > self.buckets.len() || self.entries.len() <= slot as usize {
            self.make_room(slot);
        }
        self.link(hash, slot);
    }

    #[inline(always)]
    fn link(&mut self, hash: u32, slot: Slot) {
        let bucket = self.bucket(hash);
        let next = core::mem::replace(&mut self.buckets[bucket], slot);
        self.entries[slot as usize] = Entry { hash, next };
    }

    #[cold]
    fn make_room(&mut self, slot: Slot) {
        let len = self.entries.len().max(slot as usize + 1);
        self.entries.resize(len, Entry { hash: 0, next: END });
        if self.len * 2 > self.buckets.len() {
            let doubled = vec![END; self.buckets.len() * 2];
            for mut slot in core::mem::replace(&mut self.buckets, doubled) {
                while let Some(&Entry { hash, next }) = self.entries.get(slot as usize) {
                    self.link(hash, slot);
                    slot = next;
                }
            }
        }
    }

    /// `slot` must be in the table.
    #[inline(always)]
    pub(crate) fn remove(&mut self, slot: Slot) {
        let Entry { hash, next } = self.entries[slot as usize];
        let bucket = self.bucket(hash);
        let mut pointer = &mut self.buckets[bucket];
        while *pointer != slot {
            let earlier = *pointer as usize;
            pointer = &mut self.entries[earlier].next;
        }
        *pointer = next;
        self.len -= 1;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }
}

#[cfg(test)]
mod tests {
    use alloc::collections::BTreeMap;

    use super::*;
    use crate::entropy::Entropy;

    #[test]
    fn it_finds_what_a_map_would_though_hashes_collide() {
        let (mut index, mut model, mut random) =
            (Index::default(), BTreeMap::new(), Entropy::new(1));
        for _ in 0..20_000 {
            let (slot, hash) = ((random.draw() % 500) as Slot, random.draw() as u32 & 0x333);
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
