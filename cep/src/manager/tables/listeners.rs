//! Which listener takes a request.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::net::IpAddr;

use rdma_mad::{Kind, ServiceId};
use slab::Slab;

use super::footprint::{Change, Footprint};
use crate::values::cid::{Serial, Slot};
use crate::{CallError, Cid, ListenParams, rdma_cm};

/// The service IDs that are assigned on request, as in Linux.
const ASSIGNED: u64 = 0x02 << 56;

pub(crate) struct Listener {
    pub(crate) cid: Cid,
    pub(crate) service: ServiceId,
    request: Kind,
    pub(crate) address: Option<IpAddr>,
    pattern_offset: usize,
    pattern: Box<[u8]>,
    pub(crate) backlog: usize,
    /// How many of its requests the application has yet to answer.
    pub(crate) unanswered: u32,
    pub(crate) user_data: usize,
}

impl Listener {
    fn covers(&self, ip: IpAddr) -> bool {
        self.address.is_none_or(|own| rdma_cm::covers(own, ip))
    }

    fn pattern_at(&self, offset: usize) -> Option<&u8> {
        self.pattern.get(offset.checked_sub(self.pattern_offset)?)
    }

    /// Whether some request would match both.
    fn clashes_with(&self, other: &Self) -> bool {
        let covers_other = |a: &Self, b: &Self| b.address.is_none_or(|ip| a.covers(ip));
        let differ_at = |offset| {
            self.pattern_at(offset).zip(other.pattern_at(offset)).is_some_and(|(a, b)| a != b)
        };
        self.request == other.request
            && (covers_other(self, other) || covers_other(other, self))
            && !(0..self.request.pdata_len()).any(differ_at)
    }
}

/// Invariant: no two listeners take the same address and data, and each is listed once, under its own service.
#[derive(Default)]
pub(crate) struct Listeners {
    all: Slab<Listener>,
    /// Sorted. Listeners are few and seldom change, and a tree would cost firmware kilobytes of code.
    by_service: Vec<(ServiceId, usize)>,
}

impl Listeners {
    pub(crate) fn reserve(&mut self, listeners: usize) {
        let more = listeners.saturating_sub(self.all.len());
        self.all.reserve_exact(more);
        self.by_service.reserve_exact(more);
    }

    pub(crate) fn add(
        &mut self,
        serial: Serial,
        params: &ListenParams<'_>,
        default_backlog: usize,
    ) -> Result<Cid, CallError> {
        let request = if params.lookups { Kind::SidrReq } else { Kind::Req };
        let (pattern_offset, pattern) = params.pattern;
        if pattern_offset.saturating_add(pattern.len()) > request.pdata_len() {
            return Err(CallError::Invalid("the pattern must end within the private data field"));
        }
        let cid = Cid::listener(serial, self.all.vacant_key());
        let listener = Listener {
            cid,
            service: params.service.unwrap_or(ServiceId::new(ASSIGNED | serial.get())),
            request,
            address: params.address.map(|ip| ip.to_canonical()),
            pattern_offset,
            pattern: pattern.into(),
            backlog: params.backlog.unwrap_or(default_backlog).max(1),
            unanswered: 0,
            user_data: 0,
        };
        if self.of_service(listener.service).any(|other| listener.clashes_with(other)) {
            return Err(CallError::ServiceInUse(listener.service));
        }
        let entry = (listener.service, self.all.insert(listener));
        self.by_service.insert(self.by_service.partition_point(|other| *other < entry), entry);
        Ok(cid)
    }

    /// Whether `cid` was a listener.
    pub(crate) fn remove(&mut self, cid: Cid) -> bool {
        let Some(index) = self.get(cid).and(cid.listener_index()) else { return false };
        let entry = (self.all.remove(index).service, index);
        self.by_service.remove(self.by_service.partition_point(|other| *other < entry));
        true
    }

    pub(crate) fn get(&self, cid: Cid) -> Option<&Listener> {
        self.all.get(cid.listener_index()?).filter(|listener| listener.cid == cid)
    }

    pub(crate) fn get_mut(&mut self, cid: Cid) -> Option<&mut Listener> {
        self.all.get_mut(cid.listener_index()?).filter(|listener| listener.cid == cid)
    }

    pub(crate) fn in_slot(&self, slot: Slot) -> Option<Cid> {
        let index = Cid { serial: Serial::MIN, slot }.listener_index()?;
        self.all.get(index).map(|listener| listener.cid)
    }

    /// Counts a change in one of the requests that the listener `cid` took. It may be gone by now.
    pub(crate) fn update(&mut self, cid: Cid, change: Change) {
        let listener = cid.listener_index().and_then(|index| self.all.get_mut(index));
        if let Some(listener) = listener.filter(|listener| listener.cid == cid) {
            change.apply(Footprint::UNANSWERED, &mut listener.unanswered);
        }
    }

    pub(crate) fn find(
        &self,
        service: ServiceId,
        request: Kind,
        local: rdma_cm::Requested,
        pdata: &[u8],
    ) -> Option<&Listener> {
        self.of_service(service).find(|listener| {
            listener.request == request
                && listener.address.is_none_or(|own| local.is_for(own))
                // Comparing no bytes at a dangling address takes some processors 100 ns.
                && (listener.pattern.is_empty()
                    || pdata[listener.pattern_offset..].starts_with(&listener.pattern))
        })
    }

    pub(crate) fn has(&self, service: ServiceId) -> bool {
        self.of_service(service).next().is_some()
    }

    fn of_service(&self, service: ServiceId) -> impl Iterator<Item = &Listener> {
        let first = self.by_service.partition_point(|(other, _)| *other < service);
        let own = self.by_service[first..].iter().take_while(move |(other, _)| *other == service);
        own.map(|&(_, index)| &self.all[index])
    }

    /// Panics unless the invariant holds. `unanswered` counts a listener's waiting requests.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, unanswered: impl Fn(Cid) -> usize) {
        assert!(self.by_service.is_sorted() && self.by_service.len() == self.all.len());
        for (_, listener) in &self.all {
            let clashing =
                self.of_service(listener.service).filter(|other| listener.clashes_with(other));
            assert!(clashing.map(|other| other.cid).eq([listener.cid]));
            assert_eq!(listener.unanswered as usize, unanswered(listener.cid));
        }
    }
}
