//! One connection or look-up, and its entries in the tables.

use alloc::boxed::Box;

use rdma_mad::{CommId, Guid, Path, Psn, Qpn, Route, TimeExponent};
use slab::Slab;

use super::Manager;
use super::table::{History, PeerId, PeerKey, RemoteKey, Spot};
use crate::cid::{Serial, Slot};
use crate::machine::Machine;
use crate::pdata::Depths;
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

pub(crate) struct Cep {
    pub(crate) serial: Serial,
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
    pub(crate) in_remote_qps: bool,
    pub(crate) listener: Option<Cid>,
    pub(crate) queued_events: u32,
    /// The REP's once there is one, and before that the peer's offer.
    pub(crate) depths: Depths,
    pub(crate) packet_life: TimeExponent,
    /// That of our QP, which is also the length of timewait.
    pub(crate) ack_timeout: TimeExponent,
    pub(crate) window: Window,
    /// When the wait for the current answer ends, whatever the retries and MRAs.
    pub(crate) deadline: Instant,
    pub(crate) deadline_is_callers: bool,
    pub(crate) failover: Option<Box<Failover>>,
}

impl Cep {
    /// Whether the application holds it, under this cid.
    #[inline(always)]
    pub(crate) fn is_held_as(&self, cid: Cid) -> bool {
        self.serial == cid.serial && !self.machine.is_destroyed()
    }

    fn remote_key(&self, number: u32) -> RemoteKey {
        RemoteKey { peer: self.peer, guid: self.remote_guid, number }
    }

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

/// The CEP of `cid`, unless the application has destroyed it.
#[inline]
pub(crate) fn held(ceps: &Slab<Cep>, cid: Cid) -> Option<&Cep> {
    ceps.get(cid.slot as usize).filter(|cep| cep.is_held_as(cid))
}

impl Manager {
    /// The CEP whose peer has this comm ID, or else the spot for one.
    #[inline(always)]
    pub(super) fn find_remote_id(&mut self, key: RemoteKey) -> Result<Slot, Spot> {
        let spot = self.by_remote_id.spot(key, &self.entropy);
        let has_key = |slot| key == self.at(slot).remote_key(self.at(slot).remote_id.get());
        self.by_remote_id.find(spot, has_key).ok_or(spot)
    }

    /// The CEP whose peer has this QP, or else the spot for one.
    #[inline(always)]
    pub(super) fn find_remote_qp(&mut self, key: RemoteKey) -> Result<Slot, Spot> {
        let spot = self.by_remote_qp.spot(key, &self.entropy);
        let has_key = |slot| key == self.at(slot).remote_key(self.at(slot).remote_qpn.get());
        self.by_remote_qp.find(spot, has_key).ok_or(spot)
    }

    #[inline]
    pub(super) fn find_local_id(&self, id: CommId) -> Option<Slot> {
        self.by_local_id.candidate(id).filter(|&slot| self.at(slot).local_id == id)
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, machine: Machine, route: &Route) -> Cid {
        let cid = Cid { serial: self.serials.next(), slot: self.ceps.vacant_key() as Slot };
        let local_id = self.by_local_id.assign(cid.slot, |slot| self.ceps[slot as usize].local_id);
        let cep = Cep {
            serial: cid.serial,
            machine,
            route: *route,
            peer: self.peers.join(PeerKey::of(route), &self.entropy),
            history: History::EMPTY,
            local_id,
            local_qpn: Qpn::default(),
            local_psn: Psn::masked(self.psns.next()),
            remote_id: CommId::UNKNOWN,
            remote_qpn: Qpn::default(),
            remote_guid: Guid::default(),
            in_remote_qps: false,
            listener: None,
            queued_events: 0,
            depths: Depths::default(),
            ack_timeout: TimeExponent::default(),
            packet_life: TimeExponent::default(),
            window: Window::Outside,
            deadline: Instant::ORIGIN,
            deadline_is_callers: false,
            failover: None,
        };
        self.ceps.insert(cep);
        cid
    }
}
