//! The messages that a CEP keeps. They serve `get_pdata`, the QP attributes and repeats.
//!
//! A CEP keeps the last message of each kind that it received. Of those that it sent it keeps only
//! what the application wrote into, since it can compose the others again.

use core::iter;

use rdma_mad::{Kind, Mad, Payload};
use slab::Slab;

use crate::values::cid::Slot;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Sent,
    Received,
}

/// One CEP's messages in the [`MessageStore`], as a list from the newest to the oldest.
#[derive(Debug, Default)]
pub(crate) struct History {
    newest: Option<Slot>,
}

struct Kept {
    mad: Mad,
    direction: Direction,
    older: Option<Slot>,
}

/// The memory of all histories. It is one pool, so that a connection allocates nothing of its own,
/// and pays only for the messages that it has.
///
/// Invariant: each message is in exactly one history, which has no other of its kind and direction.
#[derive(Default)]
pub(crate) struct MessageStore(Slab<Kept>);

impl MessageStore {
    /// Makes `mad` the newest message, in place of any other of its kind and direction.
    pub(crate) fn keep(&mut self, history: &mut History, direction: Direction, mad: &Mad) {
        self.forget(history, direction, mad.kind());
        let kept = Kept { mad: *mad, direction, older: history.newest };
        history.newest = Some(Slot::new(self.0.insert(kept)));
    }

    pub(crate) fn forget(&mut self, history: &mut History, direction: Direction, kind: Kind) {
        self.retain(history, |own_direction, own_kind| {
            (own_direction, own_kind) != (direction, kind)
        });
    }

    /// Frees each message for which `keeps` is false.
    pub(crate) fn retain(
        &mut self,
        history: &mut History,
        keeps: impl Fn(Direction, Kind) -> bool,
    ) {
        let (mut newer, mut next) = (None::<Slot>, history.newest);
        while let Some(slot) = next {
            let kept = &self.0[slot.index()];
            next = kept.older;
            if keeps(kept.direction, kept.mad.kind()) {
                newer = Some(slot);
                continue;
            }
            self.0.remove(slot.index());
            match newer {
                Some(newer) => self.0[newer.index()].older = next,
                None => history.newest = next,
            }
        }
    }

    /// The newest message that went in `direction`, and is of one of the `kinds`.
    pub(crate) fn newest(
        &self,
        history: &History,
        direction: Direction,
        kinds: &[Kind],
    ) -> Option<&Mad> {
        let wanted = |kept: &&Kept| kept.direction == direction && kinds.contains(&kept.mad.kind());
        self.messages(history).find(wanted).map(|kept| &kept.mad)
    }

    /// The message of a kind that only one side of a connection sends, whichever side that was.
    pub(crate) fn either_way<P: Payload>(&self, history: &History) -> Option<&P> {
        self.messages(history).find_map(|kept| kept.mad.get())
    }

    fn messages(&self, history: &History) -> impl Iterator<Item = &Kept> {
        let at = |slot: Slot| &self.0[slot.index()];
        iter::successors(history.newest.map(at), move |kept| kept.older.map(at))
    }

    /// Panics unless the invariant holds, given all the histories.
    #[cfg(debug_assertions)]
    pub(crate) fn audit<'a>(&self, histories: impl Iterator<Item = &'a History>) {
        let mut reached = 0;
        for history in histories {
            for kept in self.messages(history) {
                let first = self.newest(history, kept.direction, &[kept.mad.kind()]);
                assert!(first.is_some_and(|first| core::ptr::eq(first, &kept.mad)));
                reached += 1;
            }
        }
        assert_eq!(reached, self.0.len(), "a kept message belongs to no CEP");
    }
}
