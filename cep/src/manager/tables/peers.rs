//! How many CEPs each remote address has, and of which sorts, so that the limits can be shared.

use alloc::vec::Vec;
use core::ops;

use rdma_mad::Unreachable;
use slab::Slab;

use super::footprint::{Change, Footprint};
use super::index::Index;
use super::round_trip::RoundTrip;
use crate::Instant;
use crate::connection::peer_address::PeerAddress;
use crate::manager::entropy::KeyedHash;
use crate::values::cid::Slot;

/// So many peers that have no CEP left may have their round trips remembered.
const DEPARTED: usize = 1024;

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
        change.apply(Footprint::LINGERING, &mut self.lingering);
    }
}

struct Peer {
    address: PeerAddress,
    tally: Tally,
    /// What the network has said of it since it was last heard from.
    unreachable: Option<Unreachable>,
    round_trip: RoundTrip,
    /// Whether it has been sent an early repeat since it was last heard from.
    is_probed: bool,
    /// It has got as far as what we sent at this time.
    answered_until: Instant,
}

/// Invariant: between calls, each peer has CEPs and a tally that is their sum, and `total` is the
/// sum of all.
pub(crate) struct Peers {
    peers: Slab<Peer>,
    by_address: Index,
    hash: KeyedHash,
    total: Tally,
    /// Each has the one place that its hash names. A table that is reserved has none.
    departed: Option<Vec<Option<(PeerAddress, RoundTrip)>>>,
}

impl Peers {
    pub(crate) fn new(hash: KeyedHash) -> Self {
        Self {
            peers: Slab::new(),
            by_address: Index::default(),
            hash,
            total: Tally::default(),
            departed: Some(Vec::new()),
        }
    }

    pub(crate) fn reserve(&mut self, peers: usize) {
        self.peers.reserve_exact(peers.saturating_sub(self.peers.len()));
        self.by_address.reserve(peers);
        self.departed = None;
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
        let hash = self.hash.of(address.0);
        let departed = self.departed.as_ref().and_then(|all| *all.get(hash as usize % DEPARTED)?);
        let slot = Slot::new(self.peers.insert(Peer {
            round_trip: departed.filter(|it| it.0 == address).map(|it| it.1).unwrap_or_default(),
            is_probed: false,
            answered_until: Instant::ORIGIN,
            address,
            tally: Tally::default(),
            unreachable: None,
        }));
        self.by_address.insert(hash, slot);
        PeerId(slot)
    }

    pub(crate) fn unreachable(&self, id: PeerId) -> Option<Unreachable> {
        self.peers[id.0.index()].unreachable
    }

    pub(crate) fn set_unreachable(&mut self, id: PeerId, why: Unreachable) {
        self.peers[id.0.index()].unreachable = Some(why);
    }

    pub(crate) fn note_heard(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.0.index()];
        (peer.unreachable, peer.is_probed) = (None, false);
    }

    /// Notes an answer to what left at `sent_at`.
    pub(crate) fn note_answered(&mut self, id: PeerId, sent_at: Instant) {
        let until = &mut self.peers[id.0.index()].answered_until;
        *until = sent_at.max(*until);
    }

    /// Whether to repeat early what left at `sent_at`. That is lost if the peer has answered something
    /// later. Otherwise the peer may be overloaded, and gets one repeat until it is heard from.
    pub(crate) fn allows_repeat(&mut self, id: PeerId, sent_at: Instant) -> bool {
        let peer = &mut self.peers[id.0.index()];
        sent_at < peer.answered_until || !core::mem::replace(&mut peer.is_probed, true)
    }

    pub(crate) fn round_trip(&mut self, id: PeerId) -> &mut RoundTrip {
        &mut self.peers[id.0.index()].round_trip
    }

    /// Counts a change in one of the peer's CEPs, and forgets the peer with its last.
    #[inline]
    pub(crate) fn update(&mut self, id: PeerId, change: Change) {
        let tally = &mut self.peers[id.0.index()].tally;
        tally.update(change);
        self.total.update(change);
        if tally.ceps == 0 {
            self.remove(id);
        }
    }

    #[cold]
    fn remove(&mut self, id: PeerId) {
        let Peer { address, round_trip, .. } = self.peers.remove(id.0.index());
        self.by_address.remove(id.0);
        if let Some(departed) = self.departed.as_mut().filter(|_| round_trip.is_known()) {
            departed.resize(DEPARTED, None);
            departed[self.hash.of(address.0) as usize % DEPARTED] = Some((address, round_trip));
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
