//! Who counts as one peer.

use rdma_mad::{Gid, Route};

/// The identity of a remote port, the same whichever way its packet was addressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PeerAddress(pub(crate) (u64, u64));

impl PeerAddress {
    pub(crate) fn of(route: &Route) -> Self {
        let halves = |gid: Gid| -> [u64; 2] { zerocopy::transmute!(gid) };
        let ([prefix, interface], [own_prefix, _]) =
            (halves(route.remote_gid), halves(route.local_gid));
        // Within an InfiniBand subnet a packet may or may not carry GIDs, but always has LIDs.
        if !route.is_roce() && (route.remote_gid == Gid::NONE || prefix == own_prefix) {
            Self((0, route.remote_lid.get().into()))
        } else {
            // Only a link-local address has a scope, and it leaves these bits of its prefix zero.
            Self((prefix ^ u64::from(route.scope_id).to_be(), interface))
        }
    }
}
