//! The cache of messages, which holds the private data.
//!
//! An endpoint keeps the last MAD of each kind that it sent and received. They serve `get_pdata`,
//! the QP attributes and every repeat, so none of their fields is stored twice.

use alloc::vec::Vec;

use rdma_mad::{Kind, Mad};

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

#[derive(Clone, Copy)]
struct Link {
    older: History,
    direction: Direction,
    kind: Kind,
}

/// The links are apart from the MADs, so that a search reads one cache line, not one for each.
/// Free places are a list too: a slab would copy each MAD once more on its way in.
pub(crate) struct Store {
    links: Vec<Link>,
    mads: Vec<Mad>,
    free: History,
    used: usize,
}

impl Default for Store {
    fn default() -> Self {
        Self { links: Vec::new(), mads: Vec::new(), free: History::EMPTY, used: 0 }
    }
}

impl Store {
    /// Adds `mad` as the newest, in place of any other of its kind and direction.
    #[inline(always)]
    pub(crate) fn put(&mut self, history: &mut History, direction: Direction, mad: &Mad) {
        let kind = mad.kind();
        if self.get(*history, direction, kind).is_some() {
            self.retain(history, |way, own| (way, own) != (direction, kind));
        }
        let link = Link { older: *history, direction, kind };
        if let Some(free) = self.links.get_mut(self.free.0 as usize) {
            *history = core::mem::replace(&mut self.free, free.older);
            *free = link;
            self.mads[history.0 as usize] = *mad;
        } else {
            *history = History(self.links.len() as u32);
            self.links.push(link);
            self.mads.extend_from_slice(core::slice::from_ref(mad));
        }
        self.used += 1;
    }

    /// The newest message that is `wanted`.
    #[inline]
    pub(crate) fn newest(
        &self,
        mut history: History,
        wanted: impl Fn(Direction, Kind) -> bool,
    ) -> Option<&Mad> {
        loop {
            let link = self.links.get(history.0 as usize)?;
            if wanted(link.direction, link.kind) {
                return self.mads.get(history.0 as usize);
            }
            history = link.older;
        }
    }

    #[inline]
    pub(crate) fn get(&self, history: History, direction: Direction, kind: Kind) -> Option<&Mad> {
        self.newest(history, |way, own| (way, own) == (direction, kind))
    }

    #[inline]
    pub(crate) fn retain(&mut self, history: &mut History, keep: impl Fn(Direction, Kind) -> bool) {
        let (mut newer, mut current) = (None, *history);
        while let Some(link) = self.links.get_mut(current.0 as usize) {
            let older = link.older;
            if keep(link.direction, link.kind) {
                newer = Some(current.0 as usize);
            } else {
                link.older = core::mem::replace(&mut self.free, current);
                self.used -= 1;
                *newer.map_or(&mut *history, |newer| &mut self.links[newer].older) = older;
            }
            current = older;
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.used == 0
    }
}
