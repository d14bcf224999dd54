//! The cache of messages, which holds the private data.
//!
//! A CEP keeps the last MAD of each kind that it sent and received. They serve `get_pdata`, the QP
//! attributes and every repeat.

use alloc::vec::Vec;

use rdma_mad::{Kind, Mad, Rtu};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Sent,
    Received,
}

/// A set of messages, by direction and kind.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Which(u32);

impl Which {
    pub(crate) const NONE: Self = Self(0);

    #[inline(always)]
    pub(crate) const fn one(direction: Direction, kind: Kind) -> Self {
        Self(1 << (direction as u32 * 16 + kind as u32 % 16))
    }

    #[inline(always)]
    pub(crate) const fn any_of(direction: Direction, kinds: &[Kind]) -> Self {
        let (mut bits, mut index) = (0, 0);
        while index < kinds.len() {
            bits |= Self::one(direction, kinds[index]).0;
            index += 1;
        }
        Self(bits)
    }

    #[inline(always)]
    pub(crate) const fn either_way(kinds: &[Kind]) -> Self {
        Self(Self::any_of(Direction::Sent, kinds).0 | Self::any_of(Direction::Received, kinds).0)
    }

    #[inline(always)]
    fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// An index into the store.
type Place = u32;
const NOWHERE: Place = Place::MAX;

/// One CEP's messages, as a list from the newest to the oldest.
#[derive(Debug, Clone, Copy)]
pub(crate) struct History {
    newest: Place,
    holds: Which,
}

impl History {
    pub(crate) const EMPTY: Self = Self { newest: NOWHERE, holds: Which::NONE };

    #[inline]
    pub(crate) fn has(self, wanted: Which) -> bool {
        self.holds.meets(wanted)
    }
}

#[derive(Clone, Copy)]
struct Link {
    older: Place,
    message: Which,
}

/// The links are apart from the MADs, so that a search reads one cache line, not one for each.
/// Free places are a list too, and never an empty one: its first is the [`draft`](Self::draft).
pub(crate) struct Store {
    links: Vec<Link>,
    mads: Vec<Mad>,
    free: Place,
    used: usize,
}

impl Default for Store {
    fn default() -> Self {
        let mut store = Self { links: Vec::new(), mads: Vec::new(), free: NOWHERE, used: 0 };
        store.grow();
        store
    }
}

impl Store {
    /// Where to write the next message, so that keeping it takes no copy.
    #[inline(always)]
    pub(crate) fn draft(&mut self) -> &mut Mad {
        &mut self.mads[self.free as usize]
    }

    /// Makes the draft the newest message, in place of any other of its kind and direction.
    #[inline(always)]
    pub(crate) fn keep_draft(&mut self, history: &mut History, direction: Direction, kind: Kind) {
        let (place, message) = (self.free, Which::one(direction, kind));
        self.free = self.links[place as usize].older;
        if history.has(message) {
            self.retain(history, Which(!message.0));
        }
        self.links[place as usize] = Link { older: history.newest, message };
        *history = History { newest: place, holds: Which(history.holds.0 | message.0) };
        self.used += 1;
        if self.free == NOWHERE {
            self.grow();
        }
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, history: &mut History, direction: Direction, mad: &Mad) {
        *self.draft() = *mad;
        let kind = self.draft().kind();
        self.keep_draft(history, direction, kind);
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.links.len() as Place;
        self.links.push(Link { older: NOWHERE, message: Which::NONE });
        self.mads.push(Mad::new(0, &Rtu::default()));
    }

    /// The newest message that is `wanted`.
    #[inline(always)]
    pub(crate) fn newest(&self, history: History, wanted: Which) -> Option<&Mad> {
        let mut place = history.has(wanted).then_some(history.newest)?;
        loop {
            let link = self.links.get(place as usize)?;
            if link.message.meets(wanted) {
                return self.mads.get(place as usize);
            }
            place = link.older;
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self, history: History, direction: Direction, kind: Kind) -> Option<&Mad> {
        self.newest(history, Which::one(direction, kind))
    }

    #[inline]
    pub(crate) fn retain(&mut self, history: &mut History, keep: Which) {
        let (mut newer, mut place) = (None, history.newest);
        history.holds.0 &= keep.0;
        while let Some(link) = self.links.get_mut(place as usize) {
            let older = link.older;
            if link.message.meets(keep) {
                newer = Some(place as usize);
            } else {
                link.older = core::mem::replace(&mut self.free, place);
                self.used -= 1;
                *newer.map_or(&mut history.newest, |newer| &mut self.links[newer].older) = older;
            }
            place = older;
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.used == 0
    }
}
