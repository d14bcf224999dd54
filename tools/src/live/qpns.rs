//! The QPNs of a listener's connections, of which no two may be the same.

use std::cell::{Cell, RefCell};

use anyhow::ensure;
use rdma_cep::Qpn;
use rustc_hash::FxHashSet;

pub(super) struct Qpns {
    next: Cell<Qpn>,
    taken: RefCell<FxHashSet<Qpn>>,
}

/// A QPN that is a connection's own, until this is dropped.
pub(super) struct Claim<'a> {
    qpns: &'a Qpns,
    pub(super) qpn: Qpn,
}

impl Qpns {
    pub(super) fn new(first: Qpn) -> Self {
        Self { next: Cell::new(first), taken: RefCell::default() }
    }

    /// Counts up to the next that is free. There is one, since QPNs outnumber connections.
    pub(super) fn claim_next(&self) -> Claim<'_> {
        loop {
            let qpn = self.next.replace(self.next.get().next_connectable());
            if let Ok(claim) = self.claim(qpn) {
                return claim;
            }
        }
    }

    pub(super) fn claim(&self, qpn: Qpn) -> anyhow::Result<Claim<'_>> {
        let is_free = self.taken.borrow_mut().insert(qpn);
        ensure!(
            is_free,
            "QPN {qpn} belongs to a connection that has not ended: choose another, or reject"
        );
        Ok(Claim { qpns: self, qpn })
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut taken = self.qpns.taken.borrow_mut();
        taken.remove(&self.qpn);
        // The table gives its memory back after a storm.
        if taken.len() < taken.capacity() / 8 {
            let room = 2 * taken.len().max(64);
            taken.shrink_to(room);
        }
    }
}
