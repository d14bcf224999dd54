//! Finding links by their IDs, their QPNs and their timers.

use std::collections::BTreeSet;

use rdma_mad::Qpn;
use rustc_hash::FxHashMap;

use super::link::Link;
use super::values::{LinkId, LinkInfo};
use crate::{CallError, Cid, Instant};

/// Invariant: a link is in `by_qpn` and `by_cid` until it ends, and in `by_time` at its `due`. We choose
/// every key, so none of the hashes needs a secret.
pub(super) struct Links {
    all: FxHashMap<LinkId, Link>,
    by_qpn: FxHashMap<Qpn, LinkId>,
    by_cid: FxHashMap<Cid, LinkId>,
    by_time: BTreeSet<(Instant, LinkId)>,
    last_id: LinkId,
    pub(super) last_qpn: Qpn,
}

impl Links {
    /// QPNs count up from a `random` one, so that a late packet of an earlier run finds no QP.
    pub(super) fn new(random: u32) -> Self {
        let (all, by_qpn, by_cid) =
            (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
        let (last_id, last_qpn) = (LinkId(0), Qpn::masked(random));
        Self { all, by_qpn, by_cid, by_time: BTreeSet::new(), last_id, last_qpn }
    }

    pub(super) fn add(&mut self, cid: Option<Cid>, info: LinkInfo) -> &mut Link {
        self.last_id.0 += 1;
        let id = self.last_id;
        self.by_cid.extend(cid.map(|cid| (cid, id)));
        self.by_qpn.extend(info.qpn.map(|qpn| (qpn, id)));
        self.all.entry(id).or_insert(Link::new(id, cid, info))
    }

    pub(super) fn get(&self, id: LinkId) -> Result<&Link, CallError> {
        self.all.get(&id).ok_or(UNKNOWN)
    }

    pub(super) fn get_mut(&mut self, id: LinkId) -> Result<&mut Link, CallError> {
        self.all.get_mut(&id).ok_or(UNKNOWN)
    }

    pub(super) fn with_cid(&self, cid: Cid) -> Option<LinkId> {
        self.by_cid.get(&cid).copied()
    }

    pub(super) fn with_qpn(&mut self, qpn: Qpn) -> Option<&mut Link> {
        self.all.get_mut(self.by_qpn.get(&qpn)?)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = LinkId> {
        self.all.keys().copied()
    }

    /// Checks the QPN that a call names, or for 0 finds one. Links are fewer than QPNs, so one is free.
    pub(super) fn free_qpn(&mut self, wanted: Qpn) -> Result<Qpn, CallError> {
        if wanted == Qpn::default() {
            loop {
                self.last_qpn = self.last_qpn.next_connectable();
                if !self.by_qpn.contains_key(&self.last_qpn) {
                    return Ok(self.last_qpn);
                }
            }
        }
        match (wanted.is_connectable(), self.by_qpn.contains_key(&wanted)) {
            (false, _) => Err(CallError::Invalid(Qpn::CONNECTABLE)),
            (_, true) => Err(CallError::Invalid(
                "another link has that QPN: choose another, or leave it to the stack",
            )),
            _ => Ok(wanted),
        }
    }

    pub(super) fn set_qpn(&mut self, id: LinkId, qpn: Qpn) {
        if let Some(link) = self.all.get_mut(&id) {
            link.info.qpn = Some(qpn);
            self.by_qpn.insert(qpn, id);
        }
    }

    /// Frees the QPN and the cid of a link that ends.
    pub(super) fn retire(&mut self, id: LinkId) {
        self.schedule(id, None);
        let Some(link) = self.all.get_mut(&id) else { return };
        if let Some(cid) = link.cid.take() {
            self.by_cid.remove(&cid);
        }
        if let Some(qpn) = link.info.qpn {
            self.by_qpn.remove(&qpn);
        }
    }

    /// Forgets a link that has ended.
    pub(super) fn remove(&mut self, id: LinkId) {
        self.schedule(id, None);
        self.all.remove(&id);
    }

    pub(super) fn schedule(&mut self, id: LinkId, due: Option<Instant>) {
        let Some(link) = self.all.get_mut(&id).filter(|link| link.due != due) else { return };
        if let Some(old) = std::mem::replace(&mut link.due, due) {
            self.by_time.remove(&(old, id));
        }
        self.by_time.extend(due.map(|due| (due, id)));
    }

    /// Has a link run before any whose timer is due.
    pub(super) fn wake(&mut self, id: LinkId) {
        self.schedule(id, Some(Instant::ORIGIN));
    }

    pub(super) fn first_due(&self) -> Option<(Instant, LinkId)> {
        self.by_time.first().copied()
    }
}

const UNKNOWN: CallError = CallError::Invalid("the link is unknown, or was released");
