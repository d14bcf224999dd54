//! What happens to a REQ or a SIDR_REQ before it has a CEP.

use rdma_mad::{CommId, Mad, RejectReason, Req, Route};

use super::effects::Arrival;
use super::tables::ceps::Adapter;
use super::tables::listeners::Listener;
use super::tables::peers::Tally;
use super::{Manager, fair_share};
use crate::connection::history::Direction;
use crate::connection::machine::Role;
use crate::connection::machine::receive::Received;
use crate::connection::peer_address::PeerAddress;
use crate::connection::{compose, negotiate};
use crate::{Counter, Instant, State, rdma_cm};

impl Manager {
    #[inline(never)]
    pub(super) fn on_request(&mut self, now: Instant, arrival: Arrival<'_>, message: Received) {
        let Arrival { route, mad } = arrival;
        let req = mad.get::<Req>();
        if req.is_some() && mad.local_comm_id() == CommId::UNKNOWN {
            return self.counters.count(Counter::Unexpected);
        }
        let mut peer = self.peers.find(PeerAddress::of(route));
        if let Some(peer) = peer {
            self.peers.note_heard(peer);
            let adapter = Adapter { peer, guid: negotiate::requester_guid(mad) };
            if let Some(slot) = self.ceps.with_remote_id(adapter, mad.local_comm_id()) {
                return self.deliver(now, slot, arrival, message);
            }
            if let Some(old) =
                req.and_then(|req| self.ceps.with_remote_qp(adapter, req.local_qpn()))
            {
                self.refuse(arrival, RejectReason::STALE_CONNECTION);
                return self.disconnect_stale(now, old);
            }
        }
        let listener = match self.listener_for(route, mad) {
            Ok(listener) => listener,
            Err(reason) => return self.refuse(arrival, reason),
        };
        let held = peer.map_or_else(Tally::default, |peer| self.peers[peer]);
        let (limit, listener) = (self.lack_of_room(held, listener), listener.cid);
        if let Some(limit) = limit {
            // A place that is in a handshake or closing may soon be free, so the peer's retry is left
            // to find it. An established one may never be.
            if limit == Counter::ConnectionsFull
                && self.ceps.established() == self.peers.total().live()
            {
                self.refuse(arrival, RejectReason::NO_RESOURCES);
            }
            return self.counters.count(limit);
        }
        if self.ceps.len() >= self.settings.config.max_connections && self.make_room() {
            peer = self.peers.find(PeerAddress::of(route));
        }

        let (role, retries) = match req {
            Some(req) => (Role::Passive, req.max_cm_retries()),
            // A SIDR_REQ does not say how often it is repeated, so take it to be as ours are.
            None => (Role::Answerer, self.settings.config.max_cm_retries),
        };
        let (mut cep, step) = self.new_cep(role, retries, &negotiate::route_of(route, mad));
        cep.note_request(mad);
        self.messages.keep(&mut cep.history, Direction::Received, mad);
        let cid = self.insert(cep, peer, Some(listener));
        self.carry_out(now, cid.slot, State::Closed, step, Some(arrival));
    }

    fn listener_for(&self, route: &Route, mad: &Mad) -> Result<&Listener, RejectReason> {
        let service = mad.requested_service().unwrap_or_default();
        let local = rdma_cm::Requested::by(route, mad);
        let find = |service| self.listeners.find(service, mad.kind(), local, mad.pdata());
        let found = find(service).or_else(|| find(rdma_cm::tcp_twin(mad.get()?)?));
        let listener = found.ok_or(RejectReason::INVALID_SERVICE_ID)?;
        if let Some(req) = mad.get::<Req>() {
            negotiate::check_req(route, req)?;
        }
        // Without a header, a request on InfiniBand is for the port's GID, as with Linux's AF_IB.
        let needs_header =
            route.is_roce() && listener.address.is_some() && service.port().is_some();
        if needs_header && mad.ip_pdata().is_err() {
            return Err(RejectReason::CONSUMER);
        }
        Ok(listener)
    }

    /// The counter of the first limit that keeps out a request, from a peer that has `held`.
    fn lack_of_room(&self, held: Tally, listener: &Listener) -> Option<Counter> {
        let (config, total) = (&self.settings.config, self.peers.total());
        let is_full = |held: u32, used: u32, limit| {
            !fair_share::has_room(held as usize, used as usize, limit)
        };
        if is_full(held.unanswered, listener.unanswered, listener.backlog) {
            Some(Counter::BacklogFull)
        } else if is_full(held.half_open, total.half_open, config.max_half_open) {
            Some(Counter::HalfOpenFull)
        } else if is_full(held.live(), total.live(), config.max_connections) {
            Some(Counter::ConnectionsFull)
        } else {
            self.full_queue()
        }
    }

    fn refuse(&mut self, Arrival { route, mad }: Arrival<'_>, reason: RejectReason) {
        let refusal = compose::refusal_of(mad, route, reason);
        // The REQ's own path may be what is wrong, and then only the packet's can be trusted.
        let is_path_wrong =
            !route.is_roce() && (route.refusal.is_some() || reason == RejectReason::INVALID_GID);
        let route = if is_path_wrong { *route } else { negotiate::route_of(route, mad) };
        self.send_if_room(&route, &refusal, false);
    }
}
