//! Finding a CEP by a number that its peer chose.

use rdma_mad::Guid;

use super::{Index, PeerId};
use crate::cid::Slot;
use crate::entropy::Entropy;

/// A comm ID or a QPN of one adapter at one address. The address is part of the key, so that a
/// host cannot disturb another's connection by naming its GUID.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RemoteKey {
    pub(crate) peer: PeerId,
    pub(crate) guid: Guid,
    pub(crate) number: u32,
}

/// Adapters count their QPNs, and Linux its comm IDs. So a run of this many numbers shares one keyed
/// hash, and lies in order in the table, where the CPU fetches ahead.
const RUN: u32 = 128;

#[derive(Default)]
pub(crate) struct RemoteIndex {
    index: Index,
    last_run: Option<(RemoteKey, u32)>,
}

/// Where a key is in a [`RemoteIndex`], or would be.
#[derive(Clone, Copy)]
pub(crate) struct Spot(u32);

impl RemoteIndex {
    #[inline(always)]
    pub(crate) fn spot(&mut self, key: RemoteKey, entropy: &Entropy) -> Spot {
        let run = RemoteKey { number: key.number / RUN, ..key };
        let hash = match self.last_run {
            Some((last, hash)) if last == run => hash,
            _ => entropy.hash([run.guid.get(), u64::from(run.peer) << 32 | u64::from(run.number)]),
        };
        self.last_run = Some((run, hash));
        Spot(hash.wrapping_add(key.number % RUN))
    }

    #[inline(always)]
    pub(crate) fn find(&self, spot: Spot, has_key: impl Fn(Slot) -> bool) -> Option<Slot> {
        self.index.find(spot.0, has_key)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, spot: Spot, slot: Slot) {
        self.index.insert(spot.0, slot);
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, slot: Slot) {
        self.index.remove(slot);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.index.is_empty()
    }
}
