//! The peers that the keepalive watches. It is empty unless there is a keepalive.

use alloc::collections::BTreeSet;

use rdma_mad::{CommId, Route};

use super::timers::Timers;
use crate::Instant;
use crate::values::cid::{BySlot, Slot};

/// A DREQ for no connection, which has had no answer yet.
#[derive(Clone, Copy)]
pub(crate) struct Probe {
    pub(crate) route: Route,
    pub(crate) id: CommId,
    pub(crate) transmissions: u8,
}

/// A peer is named by the slot of its `PeerId`.
///
/// Invariant: a peer has a timer exactly if it has an established CEP, and only then a probe.
#[derive(Default)]
pub(crate) struct Watches {
    /// Each peer, with each of its established CEPs.
    established: BTreeSet<(Slot, Slot)>,
    probes: BySlot<Option<Probe>>,
    timers: Timers,
}

impl Watches {
    /// Notes that a CEP came up. That is as good as an answer, so the next probe is due at `due`.
    pub(crate) fn add(&mut self, peer: Slot, cep: Slot, due: Instant) {
        self.probes.cover(peer);
        self.timers.reserve(peer);
        self.plan(peer, None, due);
        self.established.insert((peer, cep));
    }

    pub(crate) fn remove(&mut self, peer: Slot, cep: Slot) {
        self.established.remove(&(peer, cep));
        if self.ceps_of(peer).next().is_none() {
            self.probes[peer] = None;
            self.timers.stop(peer);
        }
    }

    pub(crate) fn reserve(&mut self, peers: usize) {
        self.probes.reserve(peers);
        self.timers.reserve_all(peers);
    }

    pub(crate) fn shrink_to(&mut self, peers: usize) {
        self.probes.shrink_to(peers);
        self.timers.shrink_to(peers);
    }

    pub(crate) fn ceps_of(&self, peer: Slot) -> impl Iterator<Item = Slot> {
        let from_its_first = self.established.range((peer, Slot::new(0))..);
        from_its_first.take_while(move |(owner, _)| *owner == peer).map(|&(_, cep)| cep)
    }

    /// The peer whose turn is next.
    #[inline]
    pub(crate) fn first(&self) -> Option<(Instant, Slot)> {
        self.timers.first()
    }

    /// The probe of the peer with this index, which may be any number.
    pub(crate) fn probe(&self, index: usize) -> Option<Probe> {
        *self.probes.values().get(index)?
    }

    /// Sets what a watched peer has yet to answer, and the time of its next turn.
    pub(crate) fn plan(&mut self, peer: Slot, probe: Option<Probe>, due: Instant) {
        self.probes[peer] = probe;
        self.timers.set(peer, due);
    }

    /// Panics unless the invariant holds, given the established CEPs and their peers.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, established: impl Iterator<Item = (Slot, Slot)>) {
        assert_eq!(self.established, established.collect());
        let peers: BTreeSet<_> = self.established.iter().map(|&(peer, _)| peer).collect();
        assert!(peers.iter().all(|&peer| self.timers.get(peer).is_some()));
        self.timers.audit(peers.len());
        for (index, probe) in self.probes.values().iter().enumerate() {
            assert!(probe.is_none() || peers.contains(&Slot::new(index)));
        }
    }
}
