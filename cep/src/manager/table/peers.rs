//! What each remote address holds, for sharing limits and for the send window.

use alloc::collections::VecDeque;
use core::ops;

use rdma_mad::{Gid, Route};
use slab::Slab;

use super::Index;
use crate::Cid;
use crate::entropy::Entropy;

/// The identity of a remote port, the same whichever way its packet was addressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PeerKey([u64; 2]);

impl PeerKey {
    #[inline(always)]
    pub(crate) fn of(route: &Route) -> Self {
        let halves = |gid: Gid| -> [u64; 2] { zerocopy::transmute!(gid) };
        let [prefix, interface] = halves(route.remote_gid);
        // Within an InfiniBand subnet a packet may or may not carry GIDs, but always has LIDs.
        if !route.is_roce()
            && ([prefix, interface] == [0; 2] || prefix == halves(route.local_gid)[0])
        {
            Self([0, route.remote_lid.get().into()])
        } else {
            // The scope goes into bits that a link-local address leaves zero.
            Self([prefix ^ u64::from(route.scope_id).to_be(), interface])
        }
    }
}

pub(crate) type PeerId = u32;

pub(crate) struct Peer {
    key: PeerKey,
    pub(crate) ceps: usize,
    pub(crate) half_open: usize,
    pub(crate) unanswered: usize,
    /// Our requests that are in the window.
    pub(crate) outstanding: usize,
    /// Our requests that wait for the window. Some may have ended meanwhile.
    pub(crate) waiting: VecDeque<Cid>,
}

/// A peer is here for as long as it has CEPs.
#[derive(Default)]
pub(crate) struct Peers {
    peers: Slab<Peer>,
    index: Index,
    /// The last peer joined. Traffic comes in runs, so this often saves a hash.
    recent: PeerId,
}

impl Peers {
    #[inline(always)]
    pub(crate) fn find(&self, key: PeerKey, entropy: &Entropy) -> Option<PeerId> {
        let has_key = |id: PeerId| self.peers.get(id as usize).is_some_and(|peer| peer.key == key);
        if has_key(self.recent) {
            return Some(self.recent);
        }
        self.index.find(entropy.hash(key.0), has_key)
    }

    /// Counts one more CEP of the peer.
    #[inline(always)]
    pub(crate) fn join(&mut self, key: PeerKey, entropy: &Entropy) -> PeerId {
        let id = self.find(key, entropy).unwrap_or_else(|| self.add(key, entropy.hash(key.0)));
        self.recent = id;
        self[id].ceps += 1;
        id
    }

    fn add(&mut self, key: PeerKey, hash: u32) -> PeerId {
        let (ceps, half_open, unanswered, outstanding, waiting) = Default::default();
        let peer = Peer { key, ceps, half_open, unanswered, outstanding, waiting };
        let id = self.peers.insert(peer) as PeerId;
        self.index.insert(hash, id);
        id
    }

    #[inline]
    pub(crate) fn leave(&mut self, id: PeerId) {
        self[id].ceps -= 1;
        if self[id].ceps == 0 {
            self.peers.remove(id as usize);
            self.index.remove(id);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.peers.is_empty() && self.index.is_empty()
    }
}

impl ops::Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, id: PeerId) -> &Peer {
        &self.peers[id as usize]
    }
}

impl ops::IndexMut<PeerId> for Peers {
    #[inline]
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id as usize]
    }
}
