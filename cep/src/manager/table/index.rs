//! A hash table of slots, whose keys live in the slots.

use hashbrown::HashTable;

use crate::cid::Slot;

/// Each entry keeps its hash, so that growing and removing neither hash again nor touch a slot.
#[derive(Default)]
pub(crate) struct Index(HashTable<(u32, Slot)>);

/// The table takes its buckets from the low bits, and its tags from the high ones.
#[inline(always)]
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Index {
    #[inline(always)]
    pub(crate) fn find(&self, hash: u32, has_key: impl Fn(Slot) -> bool) -> Option<Slot> {
        self.0.find(widen(hash), |&(own, slot)| own == hash && has_key(slot)).map(|&(_, slot)| slot)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, hash: u32, slot: Slot) {
        self.0.insert_unique(widen(hash), (hash, slot), |&(hash, _)| widen(hash));
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, hash: u32, slot: Slot) {
        if let Ok(entry) = self.0.find_entry(widen(hash), |&entry| entry == (hash, slot)) {
            entry.remove();
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
