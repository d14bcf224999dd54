//! How many CEPs each remote address has, and of which sorts, so that the limits can be shared.

use core::ops;

use rdma_mad::Unreachable;
use slab::Slab;

use super::footprint::{Change, Footprint};
use super::index::Index;
use crate::connection::peer_address::PeerAddress;
use crate::manager::entropy::KeyedHash;
use crate::values::cid::Slot;

/// Names a peer for as long as it has CEPs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PeerId(Slot);

impl PeerId {
    pub(crate) fn slot(self) -> Slot {
        self.0
    }
}

/// A count of CEPs: of all, and of those with each of these flags in their footprint.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) ceps: u32,
    pub(crate) unanswered: u32,
    pub(crate) half_open: u32,
    pub(crate) disconnecting: u32,
    pub(crate) lingering: u32,
}

impl Tally {
    /// The CEPs that do more than linger.
    pub(crate) fn live(self) -> u32 {
        self.ceps - self.lingering
    }

    #[inline]
    fn update(&mut self, change: Change) {
        change.apply(Footprint::EXISTS, &mut self.ceps);
        change.apply(Footprint::UNANSWERED, &mut self.unanswered);
        change.apply(Footprint::HALF_OPEN, &mut self.half_open);
        change.apply(Footprint::DISCONNECTING, &mut self.disconnecting);
        change.apply(Footprint::LINGERING, &mut self.lingering);
    }
}

struct Peer {
    address: PeerAddress,
    tally: Tally,
    /// What the network has said of it since it was last heard from.
    unreachable: Option<Unreachable>,
}

/// Invariant: between calls, each peer has CEPs and a tally that is their sum, and `total` is the
/// sum of all.
pub(crate) struct Peers {
    peers: Slab<Peer>,
    by_address: Index,
    hash: KeyedHash,
    total: Tally,
}

impl Peers {
    pub(crate) fn new(hash: KeyedHash) -> Self {
        Self { peers: Slab::new(), by_address: Index::default(), hash, total: Tally::default() }
    }

    pub(crate) fn reserve(&mut self, peers: usize) {
        self.peers.reserve_exact(peers.saturating_sub(self.peers.len()));
        self.by_address.reserve(peers);
    }

    /// Gives a number that every peer's index is below.
    pub(crate) fn shrink(&mut self) -> usize {
        let slots = super::shrink_slab(&mut self.peers);
        self.by_address.shrink_to(slots);
        slots
    }

    pub(crate) fn total(&self) -> Tally {
        self.total
    }

    pub(crate) fn find(&mut self, address: PeerAddress) -> Option<PeerId> {
        let has_key = |slot: Slot| self.peers[slot.index()].address == address;
        self.by_address.find(self.hash.of(address.0), has_key).map(PeerId)
    }

    /// Adds a peer that is not here yet. Its first CEP must follow.
    pub(crate) fn add(&mut self, address: PeerAddress) -> PeerId {
        debug_assert_eq!(self.find(address), None);
        let slot = Slot::new(self.peers.insert(Peer {
            address,
            tally: Tally::default(),
            unreachable: None,
        }));
        self.by_address.insert(self.hash.of(address.0), slot);
        PeerId(slot)
    }

    pub(crate) fn unreachable(&self, id: PeerId) -> Option<Unreachable> {
        self.peers[id.0.index()].unreachable
    }

    pub(crate) fn set_unreachable(&mut self, id: PeerId, why: Option<Unreachable>) {
        self.peers[id.0.index()].unreachable = why;
    }

    /// Counts a change in one of the peer's CEPs, and forgets the peer with its last.
    #[inline]
    pub(crate) fn update(&mut self, id: PeerId, change: Change) {
        let tally = &mut self.peers[id.0.index()].tally;
        tally.update(change);
        self.total.update(change);
        if tally.ceps == 0 {
            self.peers.remove(id.0.index());
            self.by_address.remove(id.0);
        }
    }

    /// Panics unless the invariant holds, given every CEP.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, ceps: impl Iterator<Item = (PeerId, Footprint)> + Clone) {
        let sum = |of: Option<PeerId>| {
            let mut sum = Tally::default();
            let own = ceps.clone().filter(|&(peer, _)| of.is_none_or(|of| of == peer));
            own.for_each(|(_, footprint)| {
                sum.update(Change::between(Footprint::empty(), footprint))
            });
            sum
        };
        for (index, peer) in &self.peers {
            let id = Some(PeerId(Slot::new(index)));
            let found = self
                .by_address
                .find(self.hash.clone().of(peer.address.0), |slot| slot.index() == index);
            assert_eq!((found.map(PeerId), peer.tally), (id, sum(id)));
            assert_ne!(peer.tally.ceps, 0);
        }
        assert_eq!(self.total, sum(None));
        self.by_address.audit(self.peers.len());
    }
}

impl ops::Index<PeerId> for Peers {
    type Output = Tally;

    fn index(&self, id: PeerId) -> &Tally {
        &self.peers[id.0.index()].tally
    }
}
