//! Every CEP, and the ways to find one: by cid, by our comm ID, and by the peer's numbers.

use core::ops;

use rdma_mad::{CommId, Guid, Qpn};
use slab::Slab;

use super::comm_ids::CommIds;
use super::index::Index;
use super::peers::PeerId;
use crate::connection::machine::{Machine, Role};
use crate::connection::record::Cep;
use crate::manager::entropy::{Entropy, KeyedHash};
use crate::values::cid::{Serial, Slot};
use crate::{Cid, State};

/// A CEP, and what ties it to the other tables.
pub(crate) struct Entry {
    pub(crate) serial: Serial,
    pub(crate) peer: PeerId,
    /// The listener that took its request, if the peer began it.
    pub(crate) listener: Option<Cid>,
    pub(crate) queued_events: u32,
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
    pub(crate) fn adapter(&self) -> Adapter {
        Adapter { peer: self.peer, guid: self.cep.remote_guid }
    }
}

/// Which indexes list a CEP.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Listed {
    by_local_id: bool,
    by_remote_id: bool,
    by_remote_qp: bool,
}

impl Listed {
    fn of(machine: Option<Machine>) -> Self {
        let Some(machine) = machine else { return Self::default() };
        let role = machine.role();
        Self {
            by_local_id: machine.takes_messages(),
            // The ID of a request outlasts it, so that a late repeat is not taken for a new one.
            by_remote_id: machine.takes_messages()
                && matches!(role, Role::Passive | Role::Answerer),
            // Its QPN does not, since a Linux peer may use that again at once.
            by_remote_qp: matches!(role, Role::Active | Role::Passive)
                && machine.state() != State::ReqSent
                && !machine.is_over(),
        }
    }
}

/// Invariant: each index lists exactly the CEPs that [`Listed`] says, no two under one key.
pub(crate) struct Ceps {
    entries: Slab<Entry>,
    by_local_id: Index,
    /// Reveals a repeated request.
    by_remote_id: Index,
    /// Reveals a stale connection.
    by_remote_qp: Index,
    hash: KeyedHash,
    comm_ids: CommIds,
}

impl Ceps {
    pub(crate) fn new(entropy: &mut Entropy) -> Self {
        Self {
            entries: Slab::new(),
            by_local_id: Index::default(),
            by_remote_id: Index::default(),
            by_remote_qp: Index::default(),
            hash: entropy.keyed_hash(),
            comm_ids: CommIds::new(entropy.draw()),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// A comm ID that no CEP has. One can be in use only after the IDs have gone round.
    pub(crate) fn draw_comm_id(&mut self) -> CommId {
        loop {
            let id = self.comm_ids.next();
            if id != CommId::UNKNOWN && self.with_local_id(id).is_none() {
                return id;
            }
        }
    }

    /// No index lists it until its first [`update`](Self::update).
    pub(crate) fn insert(&mut self, entry: Entry) -> Slot {
        Slot::new(self.entries.insert(entry))
    }

    /// Lists and unlists the CEP as its machine now demands, and removes it if there is none.
    pub(crate) fn update(&mut self, slot: Slot, before: Option<Machine>, after: Option<Machine>) {
        let (was, is) = (Listed::of(before), Listed::of(after));
        let entry = &self.entries[slot.index()];
        let remote_hash = |number| hash_of(self.hash, entry.adapter(), number);
        // Our own IDs are random, and no peer chooses them, so each is its own hash.
        match (was.by_local_id, is.by_local_id) {
            (false, true) => self.by_local_id.insert(entry.cep.local_id.get(), slot),
            (true, false) => self.by_local_id.remove(slot),
            _ => {}
        }
        match (was.by_remote_id, is.by_remote_id) {
            (false, true) => self.by_remote_id.insert(remote_hash(entry.cep.remote_id.get()), slot),
            (true, false) => self.by_remote_id.remove(slot),
            _ => {}
        }
        match (was.by_remote_qp, is.by_remote_qp) {
            (false, true) => {
                self.by_remote_qp.insert(remote_hash(entry.cep.remote_qpn.get()), slot)
            }
            (true, false) => self.by_remote_qp.remove(slot),
            _ => {}
        }
        if after.is_none() {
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
        self.by_local_id.find(id.get(), |slot| self[slot].cep.local_id == id)
    }

    /// The CEP that began with the request `id` of `adapter`.
    pub(crate) fn with_remote_id(&self, adapter: Adapter, id: CommId) -> Option<Slot> {
        let has_key = |slot| self[slot].adapter() == adapter && self[slot].cep.remote_id == id;
        self.by_remote_id.find(hash_of(self.hash, adapter, id.get()), has_key)
    }

    /// The CEP that is connected, or connecting, to the QP `qpn` of `adapter`.
    pub(crate) fn with_remote_qp(&self, adapter: Adapter, qpn: Qpn) -> Option<Slot> {
        let has_key = |slot| self[slot].adapter() == adapter && self[slot].cep.remote_qpn == qpn;
        self.by_remote_qp.find(hash_of(self.hash, adapter, qpn.get()), has_key)
    }

    /// A number that every occupied slot's index is below.
    #[cfg(feature = "std")]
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
            let listed = Listed::of(Some(cep.machine));
            let found = [
                self.with_local_id(cep.local_id),
                self.with_remote_id(entry.adapter(), cep.remote_id),
                self.with_remote_qp(entry.adapter(), cep.remote_qpn),
            ];
            let expected = [listed.by_local_id, listed.by_remote_id, listed.by_remote_qp];
            assert_eq!(found.map(|found| found == Some(slot)), expected, "{:?}", cep.machine);
            (0..3).for_each(|index| counts[index] += usize::from(expected[index]));
        }
        let indexes = [&self.by_local_id, &self.by_remote_id, &self.by_remote_qp];
        indexes.into_iter().zip(counts).for_each(|(index, count)| index.audit(count));
    }
}

fn hash_of(hash: KeyedHash, Adapter { peer, guid }: Adapter, number: u32) -> u32 {
    hash.of([guid.get(), (peer.slot().index() as u64) << 32 | u64::from(number)]) as u32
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
