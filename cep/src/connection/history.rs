//! The messages that a CEP keeps. They serve `get_pdata`, the QP attributes and repeats.
//!
//! A CEP keeps the last message of each kind that it received. Of those that it sent it keeps only
//! what the application wrote into, since it can compose the others again.

use alloc::vec::Vec;

use rdma_mad::{Kind, Mad, Payload};
use smallvec::SmallVec;

use crate::values::cid::Slot;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Sent,
    Received,
}

#[derive(Debug, Clone, Copy)]
struct Kept {
    direction: Direction,
    kind: Kind,
    slot: Slot,
}

/// Where one CEP's messages are in the [`MessageStore`], oldest first. The five of an ordinary
/// connection fit without an allocation.
#[derive(Debug, Default)]
pub(crate) struct History(SmallVec<[Kept; 5]>);

/// The MADs of all histories. It is one pool, so that a connection allocates nothing of its own,
/// and pays only for the messages that it has.
///
/// Invariant: each slot is either vacant or in exactly one history, which has no other message of
/// its kind and direction.
#[derive(Default)]
pub(crate) struct MessageStore {
    mads: Vec<Mad>,
    /// It has room for every slot, so that freeing a message never allocates.
    vacant: Vec<Slot>,
    limit: Option<usize>,
}

impl MessageStore {
    pub(crate) fn reserve(&mut self, messages: usize) {
        self.mads.reserve_exact(messages.saturating_sub(self.mads.len()));
        self.vacant.reserve_exact(messages.saturating_sub(self.vacant.len()));
        self.limit = Some(messages);
    }

    /// Moves the messages of all `histories` to the front, and frees the rest.
    pub(crate) fn compact<'a>(&mut self, histories: impl Iterator<Item = &'a mut History>) {
        let mut mads = Vec::with_capacity(self.mads.len() - self.vacant.len());
        for kept in histories.flat_map(|history| &mut history.0) {
            mads.push(self.mads[kept.slot.index()]);
            kept.slot = Slot::new(mads.len() - 1);
        }
        (self.vacant, self.mads) = (Vec::with_capacity(mads.len()), mads);
    }

    /// Whether one more would pass what was reserved.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.limit.is_some_and(|limit| self.mads.len() - self.vacant.len() >= limit)
    }

    /// Makes `mad` the newest message, in place of any other of its kind and direction.
    #[inline]
    pub(crate) fn keep(&mut self, history: &mut History, direction: Direction, mad: &Mad) {
        let kind = mad.kind();
        // A connection has only one of each other kind.
        if matches!(kind, Kind::Mra | Kind::Lap | Kind::Apr) {
            self.forget(history, direction, kind);
        }
        let slot = self.vacant.pop().unwrap_or_else(|| self.grow(mad));
        self.mads[slot.index()] = *mad;
        history.0.push(Kept { direction, kind, slot });
    }

    /// Adds a slot.
    #[cold]
    fn grow(&mut self, filler: &Mad) -> Slot {
        self.mads.push(*filler);
        self.vacant.reserve(self.mads.len());
        Slot::new(self.mads.len() - 1)
    }

    #[inline(never)]
    pub(crate) fn forget(&mut self, history: &mut History, direction: Direction, kind: Kind) {
        if let Some(at) =
            history.0.iter().position(|kept| (kept.direction, kept.kind) == (direction, kind))
        {
            self.vacant.push(history.0.remove(at).slot);
        }
    }

    pub(crate) fn forget_all(&mut self, history: &mut History) {
        self.vacant.extend(history.0.iter().map(|kept| kept.slot));
        history.0.clear();
    }

    /// Frees each message for which `keeps` is false.
    pub(crate) fn retain(
        &mut self,
        history: &mut History,
        keeps: impl Fn(Direction, Kind) -> bool,
    ) {
        history.0.retain(|kept| {
            let stays = keeps(kept.direction, kept.kind);
            if !stays {
                self.vacant.push(kept.slot);
            }
            stays
        });
    }

    /// The newest message that went in `direction`, and is of one of the `kinds`.
    #[inline]
    pub(crate) fn newest(
        &self,
        history: &History,
        direction: Direction,
        kinds: &[Kind],
    ) -> Option<&Mad> {
        let kept = history
            .0
            .iter()
            .rfind(|kept| kept.direction == direction && kinds.contains(&kept.kind))?;
        Some(&self.mads[kept.slot.index()])
    }

    /// The message of a kind that only one side of a connection sends, whichever side that was.
    pub(crate) fn either_way<P: Payload>(&self, history: &History) -> Option<&P> {
        self.mads[history.0.iter().find(|kept| kept.kind == P::KIND)?.slot.index()].get()
    }

    /// Panics unless the invariant holds, given all the histories.
    #[cfg(debug_assertions)]
    pub(crate) fn audit<'a>(&self, histories: impl Iterator<Item = &'a History>) {
        let mut slots = self.vacant.clone();
        for history in histories {
            for kept in &history.0 {
                let newest = self.newest(history, kept.direction, &[kept.kind]);
                let own = &self.mads[kept.slot.index()];
                assert!(
                    own.kind() == kept.kind
                        && newest.is_some_and(|newest| core::ptr::eq(newest, own))
                );
                slots.push(kept.slot);
            }
        }
        slots.sort_unstable();
        assert!(
            slots.into_iter().map(Slot::index).eq(0..self.mads.len()),
            "a slot is lost or shared"
        );
    }
}
