//! Every CEP, and the ways to find one: by cid, by our comm ID, and by the peer's numbers.

use core::ops;

use rdma_mad::{CommId, Guid, Qpn};
use slab::Slab;

use super::comm_ids::CommIds;
use super::footprint::{Change, Footprint};
use super::index::Index;
use super::outbox::Owed;
use super::peers::PeerId;
use crate::Cid;
use crate::connection::history::History;
use crate::connection::record::Cep;
use crate::manager::entropy::{Entropy, KeyedHash};
use crate::values::cid::{Serial, Slot};

/// A CEP, and what ties it to the other tables.
pub(crate) struct Entry {
    pub(crate) serial: Serial,
    pub(crate) peer: PeerId,
    /// The listener that took its request, if the peer began it.
    pub(crate) listener: Option<Cid>,
    pub(crate) user_data: usize,
    pub(crate) queued_events: u32,
    /// The first messages that found no room in a reserved send queue.
    pub(crate) owed: Owed,
    /// As of the last update of the tables.
    pub(crate) footprint: Footprint,
    pub(crate) cep: Cep,
}

/// An adapter at one address. A peer's numbers are only ever looked up under both, so that a host
/// cannot disturb another's connection by naming its GUID.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Adapter {
    pub(crate) peer: PeerId,
    pub(crate) guid: Guid,
}

impl Entry {
    /// What the tables should hold of the CEP now. One that owes a message cannot yet be forgotten.
    #[inline]
    pub(crate) fn due_footprint(&self) -> Footprint {
        let footprint = Footprint::of(self.cep.machine);
        if self.owed.is_empty() { footprint } else { footprint - Footprint::LINGERING }
    }

    pub(crate) fn adapter(&self) -> Adapter {
        Adapter { peer: self.peer, guid: self.cep.remote_guid }
    }
}

/// Invariant: each index lists exactly the CEPs whose footprint says so, no two under one key.
pub(crate) struct Ceps {
    entries: Slab<Entry>,
    /// No peer chooses these keys, so an ID's hash is just its count, which no other has. Connections that are made
    /// together then share cache lines.
    by_local_id: Index,
    /// Reveals a repeated request.
    by_remote_id: Index,
    /// Reveals a stale connection.
    by_remote_qp: Index,
    id_hash: KeyedHash,
    qp_hash: KeyedHash,
    comm_ids: CommIds,
    established: u32,
    disconnecting: u32,
}

impl Ceps {
    pub(crate) fn new(entropy: &mut Entropy) -> Self {
        Self {
            entries: Slab::new(),
            by_local_id: Index::default(),
            by_remote_id: Index::default(),
            by_remote_qp: Index::default(),
            id_hash: entropy.keyed_hash(),
            qp_hash: entropy.keyed_hash(),
            comm_ids: CommIds::new(entropy.draw()),
            established: 0,
            disconnecting: 0,
        }
    }

    pub(crate) fn reserve(&mut self, ceps: usize) {
        self.entries.reserve_exact(ceps.saturating_sub(self.len()));
        for index in [&mut self.by_local_id, &mut self.by_remote_id, &mut self.by_remote_qp] {
            index.reserve(ceps);
        }
    }

    /// Gives a number that every occupied slot's index is below.
    pub(crate) fn shrink(&mut self) -> usize {
        let slots = super::shrink_slab(&mut self.entries);
        for index in [&mut self.by_local_id, &mut self.by_remote_id, &mut self.by_remote_qp] {
            index.shrink_to(slots);
        }
        slots
    }

    pub(crate) fn histories_mut(&mut self) -> impl Iterator<Item = &mut History> {
        self.entries.iter_mut().map(|(_, entry)| &mut entry.cep.history)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn established(&self) -> u32 {
        self.established
    }

    pub(crate) fn disconnecting(&self) -> u32 {
        self.disconnecting
    }

    /// The comm ID of the next CEP to be inserted. One can be in use only after they have gone round.
    pub(crate) fn draw_comm_id(&mut self) -> CommId {
        loop {
            let id = self.comm_ids.next();
            if id != CommId::UNKNOWN
                && self.by_local_id.find(self.comm_ids.count(), |_| true).is_none()
            {
                return id;
            }
        }
    }

    /// No index lists it until its first [`update`](Self::update).
    #[inline]
    pub(crate) fn insert(&mut self, entry: Entry) -> Slot {
        Slot::new(self.entries.insert(entry))
    }

    /// Counts, lists, unlists or removes the CEP.
    #[inline]
    pub(crate) fn update(&mut self, slot: Slot, change: Change) {
        change.apply(Footprint::ESTABLISHED, &mut self.established);
        change.apply(Footprint::DISCONNECTING, &mut self.disconnecting);
        if change.touches(Footprint::LISTINGS) {
            self.relist(slot, change);
        }
    }

    #[inline(never)]
    fn relist(&mut self, slot: Slot, Change { gained, lost }: Change) {
        let entry = &self.entries[slot.index()];
        if gained.contains(Footprint::BY_LOCAL_ID) {
            debug_assert_eq!(self.comm_ids.count_of(entry.cep.local_id), self.comm_ids.count());
            self.by_local_id.insert(self.comm_ids.count(), slot);
        }
        if gained.contains(Footprint::BY_REMOTE_ID) {
            self.by_remote_id.insert(
                hash_of(&mut self.id_hash, entry.adapter(), entry.cep.remote_id.get()),
                slot,
            );
        }
        if gained.contains(Footprint::BY_REMOTE_QP) {
            self.by_remote_qp.insert(
                hash_of(&mut self.qp_hash, entry.adapter(), entry.cep.remote_qpn.get()),
                slot,
            );
        }
        if lost.contains(Footprint::BY_LOCAL_ID) {
            self.by_local_id.remove(slot);
        }
        if lost.contains(Footprint::BY_REMOTE_ID) {
            self.by_remote_id.remove(slot);
        }
        if lost.contains(Footprint::BY_REMOTE_QP) {
            self.by_remote_qp.remove(slot);
        }
        if lost.contains(Footprint::EXISTS) {
            self.entries.remove(slot.index());
        }
    }

    /// The CEP of `cid`, unless the application has destroyed it.
    pub(crate) fn held(&self, cid: Cid) -> Option<&Entry> {
        self.get(cid.slot)
            .filter(|entry| entry.serial == cid.serial && !entry.cep.machine.is_destroyed())
    }

    pub(crate) fn get(&self, slot: Slot) -> Option<&Entry> {
        self.entries.get(slot.index())
    }

    pub(crate) fn with_local_id(&self, id: CommId) -> Option<Slot> {
        self.by_local_id.find(self.comm_ids.count_of(id), |_| true)
    }

    /// The CEP that began with the request `id` of `adapter`.
    pub(crate) fn with_remote_id(&mut self, adapter: Adapter, id: CommId) -> Option<Slot> {
        let hash = hash_of(&mut self.id_hash, adapter, id.get());
        self.by_remote_id
            .find(hash, |slot| self[slot].adapter() == adapter && self[slot].cep.remote_id == id)
    }

    /// The CEP that is connected, or connecting, to the QP `qpn` of `adapter`.
    pub(crate) fn with_remote_qp(&mut self, adapter: Adapter, qpn: Qpn) -> Option<Slot> {
        let hash = hash_of(&mut self.qp_hash, adapter, qpn.get());
        self.by_remote_qp
            .find(hash, |slot| self[slot].adapter() == adapter && self[slot].cep.remote_qpn == qpn)
    }

    /// A number that every occupied slot's index is below.
    pub(crate) fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    #[cfg(debug_assertions)]
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Slot, &Entry)> + Clone {
        self.entries.iter().map(|(index, entry)| (Slot::new(index), entry))
    }

    /// Panics unless the invariant holds.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self) {
        let mut counts = [0; 3];
        for (slot, entry @ Entry { cep, .. }) in self.iter() {
            assert_eq!(entry.footprint, entry.due_footprint());
            let hash =
                |hash: &KeyedHash, number| hash_of(&mut hash.clone(), entry.adapter(), number);
            let has = |same: fn(&Cep, &Cep) -> bool| {
                move |other| self[other].adapter() == entry.adapter() && same(&self[other].cep, cep)
            };
            let found = [
                self.with_local_id(cep.local_id),
                self.by_remote_id.find(
                    hash(&self.id_hash, cep.remote_id.get()),
                    has(|a, b| a.remote_id == b.remote_id),
                ),
                self.by_remote_qp.find(
                    hash(&self.qp_hash, cep.remote_qpn.get()),
                    has(|a, b| a.remote_qpn == b.remote_qpn),
                ),
            ];
            let expected =
                [Footprint::BY_LOCAL_ID, Footprint::BY_REMOTE_ID, Footprint::BY_REMOTE_QP]
                    .map(|flag| entry.footprint.contains(flag));
            assert_eq!(found.map(|found| found == Some(slot)), expected, "{:?}", cep.machine);
            (0..3).for_each(|index| counts[index] += usize::from(expected[index]));
        }
        let count = |flag| self.iter().filter(|(_, it)| it.footprint.contains(flag)).count() as u32;
        assert_eq!(count(Footprint::ESTABLISHED), self.established);
        assert_eq!(count(Footprint::DISCONNECTING), self.disconnecting);
        let indexes = [&self.by_local_id, &self.by_remote_id, &self.by_remote_qp];
        indexes.into_iter().zip(counts).for_each(|(index, count)| index.audit(count));
    }
}

/// Adapters count their QPNs, and Linux its comm IDs. So each run of numbers shares one keyed hash,
/// and lies in order in the index, where the CPU fetches ahead.
#[inline]
fn hash_of(hash: &mut KeyedHash, Adapter { peer, guid }: Adapter, number: u32) -> u32 {
    const RUN: u32 = 128;
    let run = (peer.slot().index() as u64) << 32 | u64::from(number / RUN);
    hash.of((guid.get(), run)).wrapping_add(number % RUN)
}

/// Slots come from the tables, which hold only occupied ones.
impl ops::Index<Slot> for Ceps {
    type Output = Entry;

    fn index(&self, slot: Slot) -> &Entry {
        &self.entries[slot.index()]
    }
}

impl ops::IndexMut<Slot> for Ceps {
    fn index_mut(&mut self, slot: Slot) -> &mut Entry {
        &mut self.entries[slot.index()]
    }
}
