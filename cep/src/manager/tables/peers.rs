//! How many CEPs each remote address has, and of which sorts, so that the limits can be shared.

use core::ops;

use slab::Slab;

use super::index::Index;
use crate::State;
use crate::connection::machine::Machine;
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

/// A count of CEPs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) ceps: u32,
    /// Requests that the application has yet to answer.
    pub(crate) unanswered: u32,
    /// Those, and the accepted ones that the peer has yet to confirm.
    pub(crate) half_open: u32,
    /// Those whose DREQ has had no answer.
    pub(crate) disconnecting: u32,
    /// Those that are destroyed and over.
    pub(crate) lingering: u32,
}

impl Tally {
    /// What one CEP counts as.
    pub(crate) fn of(machine: Option<Machine>) -> Self {
        let Some(machine) = machine else { return Self::default() };
        Self {
            ceps: 1,
            unanswered: machine.is_unanswered().into(),
            half_open: (machine.is_unanswered() || machine.state() == State::RepSent).into(),
            disconnecting: (machine.state() == State::DreqSent).into(),
            lingering: (machine.is_destroyed() && machine.is_over()).into(),
        }
    }

    fn exchange(&mut self, old: Self, new: Self) {
        self.ceps = self.ceps + new.ceps - old.ceps;
        self.unanswered = self.unanswered + new.unanswered - old.unanswered;
        self.half_open = self.half_open + new.half_open - old.half_open;
        self.disconnecting = self.disconnecting + new.disconnecting - old.disconnecting;
        self.lingering = self.lingering + new.lingering - old.lingering;
    }
}

struct Peer {
    address: PeerAddress,
    tally: Tally,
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

    pub(crate) fn total(&self) -> Tally {
        self.total
    }

    fn hash_of(&self, address: PeerAddress) -> u32 {
        self.hash.of(address.0) as u32
    }

    pub(crate) fn find(&self, address: PeerAddress) -> Option<PeerId> {
        let has_key = |slot: Slot| self.peers[slot.index()].address == address;
        self.by_address.find(self.hash_of(address), has_key).map(PeerId)
    }

    /// Adds a peer that is not here yet. Its first CEP must follow.
    pub(crate) fn add(&mut self, address: PeerAddress) -> PeerId {
        debug_assert_eq!(self.find(address), None);
        let slot = Slot::new(self.peers.insert(Peer { address, tally: Tally::default() }));
        self.by_address.insert(self.hash_of(address), slot);
        PeerId(slot)
    }

    /// Counts a change in one of the peer's CEPs, and forgets the peer with its last.
    pub(crate) fn update(&mut self, id: PeerId, before: Option<Machine>, after: Option<Machine>) {
        let (old, new) = (Tally::of(before), Tally::of(after));
        let tally = &mut self.peers[id.0.index()].tally;
        tally.exchange(old, new);
        self.total.exchange(old, new);
        if tally.ceps == 0 {
            self.peers.remove(id.0.index());
            self.by_address.remove(id.0);
        }
    }

    /// Panics unless the invariant holds, given every CEP.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, ceps: impl Iterator<Item = (PeerId, Machine)> + Clone) {
        let sum = |of: Option<PeerId>| {
            let mut sum = Tally::default();
            let own = ceps.clone().filter(|&(peer, _)| of.is_none_or(|of| of == peer));
            own.for_each(|(_, machine)| sum.exchange(Tally::default(), Tally::of(Some(machine))));
            sum
        };
        for (index, peer) in &self.peers {
            let id = Some(PeerId(Slot::new(index)));
            assert_eq!((self.find(peer.address), peer.tally), (id, sum(id)));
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
