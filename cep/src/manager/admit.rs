//! What happens to a REQ or a SIDR_REQ before it has a CEP.

use rdma_mad::{
    CmRetries, CommId, Guid, Kind, Mad, PKey, Path, RejectReason, Req, Route, SidrStatus,
    TimeExponent,
};

use super::table::{Direction, Listener, Peer, PeerKey, RemoteKey};
use super::{Manager, compose};
use crate::machine::{Machine, Received, Role};
use crate::pdata::Depths;
use crate::{Counter, EventKind, Instant, share};

/// Stands in for the GUID that a SIDR_REQ lacks, and keeps its IDs apart from those of REQs.
const LOOKUP_GUID: Guid = Guid::new(u64::MAX);

impl Manager {
    pub(super) fn on_request(&mut self, now: Instant, route: &Route, mad: &Mad) {
        let req = mad.get::<Req>();
        if req.is_some() && mad.local_comm_id() == CommId::UNKNOWN {
            return self.counters.count(Counter::Unexpected);
        }
        // The peer is held for the length of the call, so that its ID in the keys stays valid.
        let peer = self.peers.join(PeerKey::of(route), &self.entropy);
        let guid = req.map_or(LOOKUP_GUID, Req::local_ca_guid);
        self.admit(now, route, mad, RemoteKey { peer, guid, number: mad.local_comm_id().get() });
        self.peers.leave(peer);
    }

    #[inline]
    fn admit(&mut self, now: Instant, route: &Route, mad: &Mad, id: RemoteKey) {
        let req = mad.get::<Req>();
        let id_spot = match self.find_remote_id(id) {
            Ok(slot) if req.is_some() => return self.deliver(now, slot, route, mad, Received::Req),
            Ok(slot) => return self.deliver(now, slot, route, mad, Received::SidrReq),
            Err(spot) => spot,
        };
        let qp = req.map(|req| RemoteKey { number: req.local_qpn().get(), ..id });
        let qp_spot = match qp.map(|qp| self.find_remote_qp(qp)) {
            Some(Ok(old)) => {
                self.refuse(route, mad, RejectReason::STALE_CONNECTION);
                return self.retire_stale(now, old);
            }
            Some(Err(spot)) => Some(spot),
            None => None,
        };
        let listener = match self.listener_for(route, mad) {
            Ok(listener) => match self.lack_of_room(&self.peers[id.peer], listener) {
                None => listener.cid,
                // Silence, so that the peer's retry can find room.
                Some(limit) => return self.counters.count(limit),
            },
            Err(reason) => return self.refuse(route, mad, reason),
        };

        let (role, kind, retries) = match req {
            Some(req) => (Role::Passive, EventKind::Request, req.max_cm_retries()),
            None => (Role::Answerer, EventKind::Lookup, CmRetries::default()),
        };
        let (machine, _) = Machine::start(role, retries, self.config.service_timeout.is_some());
        let cid = self.insert(machine, route);
        let cep = &mut self.ceps[cid.slot as usize];
        (cep.remote_id, cep.remote_guid) = (mad.local_comm_id(), id.guid);
        cep.listener = Some(listener);
        if let Some(req) = req {
            cep.remote_qpn = req.local_qpn();
            cep.depths = Depths::facing(req.initiator_depth(), req.responder_resources());
            // To a QP, 0 would mean that it waits for ever.
            cep.ack_timeout = req.primary_path().ack_timeout().max(TimeExponent::masked(1));
            cep.set_alternate_path(req.alternate_path().map(Path::reversed));
        }
        self.store.put(&mut cep.history, Direction::Received, mad);
        cep.in_remote_qps = qp_spot.is_some();
        self.by_remote_id.insert(id_spot, cid.slot);
        if let Some(spot) = qp_spot {
            self.by_remote_qp.insert(spot, cid.slot);
        }
        self.count_admitted(cid.slot);
        self.raise(cid, kind);
    }

    #[inline]
    fn listener_for(&self, route: &Route, mad: &Mad) -> Result<&Listener, RejectReason> {
        let service = mad.requested_service().unwrap_or_default();
        let header = mad.ip_pdata().ok().map(|(header, _)| header);
        let local = match header {
            Some(header) if !route.is_roce() => header.destination(),
            _ => route.local_gid.ip(),
        };
        let found = self.listeners.find(service, mad.kind(), local, mad.pdata());
        let listener = found.ok_or(RejectReason::INVALID_SERVICE_ID)?;
        if let Some(req) = mad.get::<Req>() {
            check_req(route, req)?;
        }
        if listener.address.is_some() && service.port().is_some() && header.is_none() {
            return Err(RejectReason::CONSUMER);
        }
        Ok(listener)
    }

    /// The counter of the first limit that keeps a request out.
    #[inline]
    fn lack_of_room(&self, peer: &Peer, listener: &Listener) -> Option<Counter> {
        let config = &self.config;
        // `on_request` itself counts as one of the peer's CEPs.
        let limits = [
            (peer.unanswered, listener.unanswered, listener.backlog, Counter::BacklogFull),
            (peer.half_open, self.half_open, config.max_half_open, Counter::HalfOpenFull),
            (peer.ceps - 1, self.ceps.len(), config.max_connections, Counter::ConnectionsFull),
        ];
        let full =
            limits.into_iter().find(|&(held, used, limit, _)| !share::has_room(held, used, limit));
        full.map(|(.., counter)| counter).or_else(|| self.full_queue())
    }

    fn refuse(&mut self, route: &Route, request: &Mad, reason: RejectReason) {
        let refusal = if request.kind() == Kind::Req {
            let gid = route.local_gid.octets();
            let names_gid =
                [RejectReason::INVALID_GID, RejectReason::INVALID_ALT_GID].contains(&reason);
            let ari: &[u8] = if names_gid { &gid } else { &[] };
            compose::rej_of_req(request.tid(), request.local_comm_id(), reason, ari)
        } else if reason == RejectReason::INVALID_SERVICE_ID {
            compose::refusal_of_lookup(request, SidrStatus::UNSUPPORTED_SERVICE)
        } else {
            compose::refusal_of_lookup(request, SidrStatus::REJECTED)
        };
        self.send_stateless(route, &refusal);
    }
}

#[inline]
fn check_req(route: &Route, req: &Req) -> Result<(), RejectReason> {
    // Older InfiniBand hosts send every MAD in the default partition, whatever the connection's.
    let vouched_for = !route.is_roce() && route.pkey.same_partition(PKey::DEFAULT);
    if req.qp_type().is_none() {
        Err(RejectReason::INVALID_TRANSPORT_TYPE)
    } else if !req.pkey().same_partition(route.pkey) && !vouched_for {
        Err(RejectReason::INVALID_GID)
    } else if route.is_roce() && req.alternate_path().is_some() {
        Err(RejectReason::INVALID_ALT_GID)
    } else {
        Ok(())
    }
}
