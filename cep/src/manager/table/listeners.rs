//! Which listener takes a request.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use core::net::IpAddr;

use rdma_mad::{Kind, ServiceId};

use crate::{CallError, Cid, ListenParams};

/// The service IDs that are assigned on request, as in Linux.
const ASSIGNED: u64 = 0x02 << 56;

pub(crate) struct Listener {
    pub(crate) service: ServiceId,
    request: Kind,
    pub(crate) address: Option<IpAddr>,
    pattern_offset: usize,
    pattern: Box<[u8]>,
    pub(crate) backlog: usize,
    pub(crate) unanswered: usize,
}

impl Listener {
    fn covers(&self, ip: IpAddr) -> bool {
        self.address.is_none_or(|own| {
            own == ip || (own.is_unspecified() && (own.is_ipv6() || ip.is_ipv4()))
        })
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

#[derive(Default)]
pub(crate) struct Listeners {
    by_cid: BTreeMap<Cid, Listener>,
    by_service: BTreeSet<(ServiceId, Cid)>,
}

impl Listeners {
    pub(crate) fn add(
        &mut self,
        cid: Cid,
        params: &ListenParams<'_>,
        default_backlog: usize,
    ) -> Result<(), CallError> {
        let request = if params.lookups { Kind::SidrReq } else { Kind::Req };
        let (pattern_offset, pattern) = params.pattern;
        if pattern_offset.saturating_add(pattern.len()) > request.pdata_len() {
            return Err(CallError::Invalid("the pattern must end within the private data field"));
        }
        let listener = Listener {
            service: params.service.unwrap_or(ServiceId::new(ASSIGNED | cid.serial)),
            request,
            address: params.address.map(|ip| ip.to_canonical()),
            pattern_offset,
            pattern: pattern.into(),
            backlog: params.backlog.unwrap_or(default_backlog).max(1),
            unanswered: 0,
        };
        if self.of_service(listener.service).any(|(_, other)| listener.clashes_with(other)) {
            return Err(CallError::ServiceInUse(listener.service));
        }
        self.by_service.insert((listener.service, cid));
        self.by_cid.insert(cid, listener);
        Ok(())
    }

    /// Whether `cid` was a listener.
    pub(crate) fn remove(&mut self, cid: Cid) -> bool {
        self.by_cid
            .remove(&cid)
            .is_some_and(|listener| self.by_service.remove(&(listener.service, cid)))
    }

    #[inline]
    pub(crate) fn get(&self, cid: Cid) -> Option<&Listener> {
        self.by_cid.get(&cid)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, cid: Cid) -> Option<&mut Listener> {
        self.by_cid.get_mut(&cid)
    }

    #[inline]
    pub(crate) fn find(
        &self,
        service: ServiceId,
        request: Kind,
        local: IpAddr,
        pdata: &[u8],
    ) -> Option<(Cid, &Listener)> {
        self.of_service(service).find(|(_, listener)| {
            listener.request == request
                && listener.covers(local)
                && pdata[listener.pattern_offset..].starts_with(&listener.pattern)
        })
    }

    #[inline]
    fn of_service(&self, service: ServiceId) -> impl Iterator<Item = (Cid, &Listener)> {
        self.by_service
            .range((service, Cid::listener(0))..)
            .take_while(move |(own, _)| *own == service)
            .filter_map(|&(_, cid)| Some((cid, self.get(cid)?)))
    }
}
