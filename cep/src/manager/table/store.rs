//! The cache of messages, which holds the private data.
//!
//! An endpoint keeps the last MAD of each kind that it sent and received. They serve `get_pdata`,
//! the QP attributes and every repeat, so none of their fields is stored twice.

use rdma_mad::{Kind, Mad};
use slab::Slab;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Sent,
    Received,
}

/// One endpoint's messages, as a list from the newest to the oldest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct History(u32);

impl History {
    pub(crate) const EMPTY: Self = Self(u32::MAX);
}

struct Entry {
    older: History,
    direction: Direction,
    mad: Mad,
}

#[derive(Default)]
pub(crate) struct Store(Slab<Entry>);

impl Store {
    /// Adds `mad` as the newest, in place of any other of its kind and direction.
    #[inline]
    pub(crate) fn put(&mut self, history: &mut History, direction: Direction, mad: &Mad) {
        self.retain(history, |way, kind| (way, kind) != (direction, mad.kind()));
        *history = History(self.0.insert(Entry { older: *history, direction, mad: *mad }) as u32);
    }

    /// The newest message that is `wanted`.
    #[inline]
    pub(crate) fn newest(
        &self,
        mut history: History,
        wanted: impl Fn(Direction, Kind) -> bool,
    ) -> Option<&Mad> {
        loop {
            let entry = self.0.get(history.0 as usize)?;
            if wanted(entry.direction, entry.mad.kind()) {
                return Some(&entry.mad);
            }
            history = entry.older;
        }
    }

    #[inline]
    pub(crate) fn get(&self, history: History, direction: Direction, kind: Kind) -> Option<&Mad> {
        self.newest(history, |way, own| (way, own) == (direction, kind))
    }

    #[inline]
    pub(crate) fn retain(&mut self, history: &mut History, keep: impl Fn(Direction, Kind) -> bool) {
        let (mut newer, mut current) = (None, *history);
        while let Some(entry) = self.0.get(current.0 as usize) {
            let older = entry.older;
            if keep(entry.direction, entry.mad.kind()) {
                newer = Some(current.0 as usize);
            } else {
                self.0.remove(current.0 as usize);
                *newer.map_or(&mut *history, |newer| &mut self.0[newer].older) = older;
            }
            current = older;
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
