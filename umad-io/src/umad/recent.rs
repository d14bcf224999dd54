//! The peers that can be written to without blocking.

use std::collections::HashSet;
use std::mem;
use std::time::{Duration, Instant};

use rdma_mad::Gid;

/// A peer is remembered for at most twice this. The kernel keeps a neighbour that it has just
/// used for 8 s, even if it no longer answers.
const GENERATION: Duration = Duration::from_secs(3);
const MAX_PEERS: usize = 1 << 16;

/// The peers heard from lately. The kernel resolved their MAC addresses to deliver their MADs.
#[derive(Debug)]
pub(super) struct RecentPeers {
    young: HashSet<Gid>,
    old: HashSet<Gid>,
    born: Instant,
}

impl RecentPeers {
    pub(super) fn new(now: Instant) -> Self {
        Self { young: HashSet::new(), old: HashSet::new(), born: now }
    }

    pub(super) fn age(&mut self, now: Instant) {
        if now - self.born >= 2 * GENERATION {
            *self = Self::new(now);
        } else if now - self.born >= GENERATION {
            mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
            self.born += GENERATION;
        }
    }

    pub(super) fn insert(&mut self, peer: Gid) {
        if self.young.len() < MAX_PEERS {
            self.young.insert(peer);
        }
    }

    pub(super) fn contains(&self, peer: Gid) -> bool {
        self.young.contains(&peer) || self.old.contains(&peer)
    }
}
