//! The peers that the keepalive watches. It is empty unless there is a keepalive.

use rdma_mad::{CommId, Route};

use super::queue::{Queue, Ticket};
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

#[derive(Clone, Copy, Default)]
struct Watch {
    established: Queue,
    probe: Option<Probe>,
}

/// A peer is named by the slot of its `PeerId`.
///
/// Invariant: a peer has a timer exactly if it has an established CEP, and only then a probe.
#[derive(Default)]
pub(crate) struct Watches {
    by_peer: BySlot<Watch>,
    tickets: BySlot<Ticket<()>>,
    timers: Timers,
}

impl Watches {
    /// Notes that a CEP came up. That is as good as an answer, so the next probe is due at `due`.
    pub(crate) fn add(&mut self, peer: Slot, cep: Slot, due: Instant) {
        self.by_peer.cover(peer);
        self.tickets.cover(cep);
        self.timers.reserve(peer);
        self.plan(peer, None, due);
        self.by_peer[peer].established.push(&mut self.tickets, cep, ());
    }

    pub(crate) fn remove(&mut self, peer: Slot, cep: Slot) {
        let watch = &mut self.by_peer[peer];
        watch.established.remove(&mut self.tickets, cep);
        if watch.established.first.is_none() {
            watch.probe = None;
            self.timers.stop(peer);
        }
    }

    pub(crate) fn reserve(&mut self, ceps: usize) {
        self.by_peer.reserve(ceps);
        self.tickets.reserve(ceps);
        self.timers.reserve_all(ceps);
    }

    pub(crate) fn shrink_to(&mut self, peers: usize, ceps: usize) {
        self.by_peer.shrink_to(peers);
        self.tickets.shrink_to(ceps);
        self.timers.shrink_to(peers);
    }

    pub(crate) fn ceps_of(&self, peer: Slot) -> impl Iterator<Item = Slot> {
        self.by_peer[peer].established.iter(&self.tickets)
    }

    /// The peer whose turn is next.
    #[inline]
    pub(crate) fn first(&self) -> Option<(Instant, Slot)> {
        self.timers.first()
    }

    /// The probe of the peer with this index, which may be any number.
    pub(crate) fn probe(&self, index: usize) -> Option<Probe> {
        self.by_peer.values().get(index)?.probe
    }

    /// Sets what a watched peer has yet to answer, and the time of its next turn.
    pub(crate) fn plan(&mut self, peer: Slot, probe: Option<Probe>, due: Instant) {
        self.by_peer[peer].probe = probe;
        self.timers.set(peer, due);
    }

    /// Panics unless the invariant holds, given the established CEPs and their peers.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, established: impl Iterator<Item = (Slot, Slot)>) {
        let (mut listed, mut watched) = (alloc::collections::BTreeSet::new(), 0);
        for (index, watch) in self.by_peer.values().iter().enumerate() {
            let (peer, ceps) = (Slot::new(index), watch.established.audit(&self.tickets));
            assert_eq!(self.timers.get(peer).is_none(), ceps.is_empty());
            assert!(watch.probe.is_none() || !ceps.is_empty());
            watched += usize::from(!ceps.is_empty());
            listed.extend(ceps.into_iter().map(|cep| (peer, cep)));
        }
        assert_eq!(listed, established.collect());
        self.timers.audit(watched);
    }
}
