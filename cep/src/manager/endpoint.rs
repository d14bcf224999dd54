//! One connection or look-up, and its entries in the tables.

use alloc::boxed::Box;

use rdma_mad::{CommId, Guid, Path, Psn, Qpn, Route, TimeExponent};
use slab::Slab;

use super::Manager;
use super::table::{History, PeerId, PeerKey};
use crate::cid::Slot;
use crate::machine::Machine;
use crate::{Cid, Instant};

/// Where a request of ours stands with the peer's window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Window {
    Outside,
    Waiting,
    Inside,
}

/// Kept only by connections that have had an alternate path.
#[derive(Default)]
pub(crate) struct Failover {
    /// The path after a migration, in place of the REQ's.
    pub(crate) primary: Option<Path>,
    pub(crate) alternate: Option<Path>,
    /// The peer's address before the migration. It may not have migrated yet.
    pub(crate) previous: Option<PeerKey>,
}

pub(crate) struct Endpoint {
    pub(crate) serial: u64,
    pub(crate) machine: Machine,
    pub(crate) route: Route,
    pub(crate) peer: PeerId,
    pub(crate) history: History,
    pub(crate) local_id: CommId,
    pub(crate) local_qpn: Qpn,
    pub(crate) local_psn: Psn,
    pub(crate) remote_id: CommId,
    pub(crate) remote_qpn: Qpn,
    pub(crate) remote_guid: Guid,
    /// Its hashes in `by_remote_id` and `by_remote_qp`, while it is in them.
    pub(crate) id_hash: Option<u32>,
    pub(crate) qp_hash: Option<u32>,
    /// The serial of the listener that took its request.
    pub(crate) listener: u64,
    pub(crate) packet_life: TimeExponent,
    pub(crate) window: Window,
    /// When the wait for the current answer ends, whatever the retries and MRAs.
    pub(crate) deadline: Instant,
    pub(crate) deadline_is_callers: bool,
    pub(crate) failover: Option<Box<Failover>>,
}

impl Endpoint {
    pub(crate) fn alternate_path(&self) -> Option<Path> {
        self.failover.as_ref()?.alternate
    }

    pub(crate) fn set_alternate_path(&mut self, path: Option<Path>) {
        if path.is_some() || self.failover.is_some() {
            self.failover.get_or_insert_default().alternate = path;
        }
    }

    /// The route of CM messages along another path of this connection.
    pub(crate) fn route_along(&self, path: &Path) -> Route {
        if self.route.is_roce() {
            Route::ip(path.local_gid().ip(), path.remote_gid().ip())
        } else {
            Route::infiniband(path, self.route.pkey)
        }
    }

    /// Whether a packet that came by `route` is from this connection's peer.
    #[inline]
    pub(crate) fn hears(&self, route: &Route) -> bool {
        let source = PeerKey::of(route);
        source == PeerKey::of(&self.route)
            || self.failover.as_ref().is_some_and(|failover| {
                let alternate =
                    failover.alternate.map(|path| PeerKey::of(&self.route_along(&path)));
                [failover.previous, alternate].contains(&Some(source))
            })
    }
}

/// The endpoint of `cid`, unless the application has destroyed it.
#[inline]
pub(crate) fn held(endpoints: &Slab<Endpoint>, cid: Cid) -> Option<&Endpoint> {
    endpoints
        .get(cid.slot as usize)
        .filter(|endpoint| endpoint.serial == cid.serial && !endpoint.machine.is_destroyed())
}

/// A comm ID or a QPN of one adapter at one address. The address is part of the key, so that a
/// host cannot disturb another's connection by naming its GUID.
#[derive(Clone, Copy)]
pub(crate) struct RemoteKey {
    pub(crate) peer: PeerId,
    pub(crate) guid: Guid,
    pub(crate) number: u32,
}

impl Manager {
    #[inline]
    pub(super) fn hash(&self, key: RemoteKey) -> u32 {
        let rest = u64::from(key.peer) << 32 | u64::from(key.number);
        self.entropy.hash([key.guid.get(), rest])
    }

    #[inline]
    pub(super) fn find_remote_id(&self, key: RemoteKey, hash: u32) -> Option<Slot> {
        self.by_remote_id.find(hash, |slot| {
            let own = self.at(slot);
            (own.peer, own.remote_guid, own.remote_id.get()) == (key.peer, key.guid, key.number)
        })
    }

    #[inline]
    pub(super) fn find_remote_qp(&self, key: RemoteKey, hash: u32) -> Option<Slot> {
        self.by_remote_qp.find(hash, |slot| {
            let own = self.at(slot);
            (own.peer, own.remote_guid, own.remote_qpn.get()) == (key.peer, key.guid, key.number)
        })
    }

    #[inline]
    pub(super) fn enter_remote_tables(&mut self, slot: Slot, id_hash: u32, qp_hash: Option<u32>) {
        self.by_remote_id.insert(id_hash, slot);
        if let Some(hash) = qp_hash {
            self.by_remote_qp.insert(hash, slot);
        }
        let endpoint = self.at_mut(slot);
        (endpoint.id_hash, endpoint.qp_hash) = (Some(id_hash), qp_hash);
    }

    /// Our comm IDs are uniformly random and all different, so each is its own hash.
    #[inline]
    pub(super) fn find_local_id(&self, id: CommId) -> Option<Slot> {
        self.by_local_id.find(id.get(), |_| true)
    }

    #[inline]
    pub(super) fn insert(&mut self, machine: Machine, route: Route) -> Cid {
        let local_id = loop {
            let id = CommId::new(self.comm_ids.next());
            if id != CommId::UNKNOWN && self.find_local_id(id).is_none() {
                break id;
            }
        };
        let endpoint = Endpoint {
            serial: self.next_serial(),
            machine,
            route,
            peer: self.peers.join(PeerKey::of(&route), &self.entropy),
            history: History::EMPTY,
            local_id,
            local_qpn: Qpn::default(),
            local_psn: Psn::masked(self.psns.next()),
            remote_id: CommId::UNKNOWN,
            remote_qpn: Qpn::default(),
            remote_guid: Guid::default(),
            id_hash: None,
            qp_hash: None,
            listener: 0,
            packet_life: TimeExponent::default(),
            window: Window::Outside,
            deadline: Instant::ORIGIN,
            deadline_is_callers: false,
            failover: None,
        };
        let cid = Cid { serial: endpoint.serial, slot: self.endpoints.insert(endpoint) as Slot };
        self.by_local_id.insert(local_id.get(), cid.slot);
        cid
    }
}
