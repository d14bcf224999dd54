//! Finding the endpoint that a received message is for.

use rdma_mad::{AprStatus, CommId, Failover, Kind, Mad, Message, QpType, Rej, Rep, Route};

use super::endpoint::RemoteKey;
use super::table::{Direction, PeerKey};
use super::{Manager, compose};
use crate::cid::Slot;
use crate::machine::{Call, Received, Verdict};
use crate::{Counter, Instant, State};

impl Manager {
    /// Takes a received MAD. `route` holds the addresses of the packet that carried it, which is
    /// where any answer goes. Bytes that are not a CM MAD are counted and dropped.
    pub fn handle_mad(&mut self, now: Instant, route: &Route, bytes: &[u8]) {
        let Some((mad, message)) =
            Mad::parse(bytes).ok().and_then(|mad| Some((mad, Received::of(mad)?)))
        else {
            return self.counters.count(Counter::Malformed);
        };
        self.counters.count(Counter::Rx(mad.kind()));
        match message {
            Received::Req | Received::SidrReq => return self.on_request(now, route, mad),
            Received::Rej(reason) => self.counters.count(Counter::rej_rx(reason)),
            _ => {}
        }
        let matched = self.match_ids(route, mad).or_else(|| self.match_withdrawal(route, mad));
        let Some(slot) = matched else {
            if message != Received::Dreq {
                return self.counters.count(Counter::Unexpected);
            }
            // Most likely our DREP was lost, and the connection has been forgotten since.
            self.counters.count(Counter::Dup(Kind::Dreq));
            return self.send_stateless(route, &compose::drep_of_unknown(mad));
        };
        let endpoint = self.at(slot);
        match mad.message() {
            Message::Rep(rep) if endpoint.machine.state() == State::ReqSent => {
                self.on_first_rep(now, slot, route, mad, rep);
            }
            Message::Dreq(dreq) if dreq.remote_qpn() != endpoint.local_qpn => {
                self.counters.count(Counter::Unexpected);
            }
            Message::Lap(_) => match self.full_queue() {
                Some(counter) => self.counters.count(counter),
                None => self.deliver(now, slot, route, mad, message),
            },
            _ => self.deliver(now, slot, route, mad, message),
        }
    }

    /// Matches on both comm IDs, or on ours alone while the peer's is unknown. Never on the TID.
    #[inline]
    fn match_ids(&mut self, route: &Route, mad: &Mad) -> Option<Slot> {
        let slot = self.find_local_id(mad.remote_comm_id())?;
        let endpoint = self.at(slot);
        if !endpoint.hears(route) {
            self.counters.count(Counter::Foreign);
            return None;
        }
        let matches = match endpoint.remote_id {
            CommId::UNKNOWN => {
                matches!(mad.kind(), Kind::Rep | Kind::Rej | Kind::Mra | Kind::SidrRep)
            }
            known => known == mad.local_comm_id(),
        };
        matches.then_some(slot)
    }

    /// A peer that gives up before it has our comm ID names the connection by its own, and its GUID.
    fn match_withdrawal(&self, route: &Route, mad: &Mad) -> Option<Slot> {
        let guid = mad.get::<Rej>()?.timed_out_guid()?;
        let peer = self.peers.find(PeerKey::of(route), &self.entropy)?;
        let key = RemoteKey { peer, guid, number: mad.local_comm_id().get() };
        self.find_remote_id(key, self.hash(key))
    }

    #[inline]
    fn on_first_rep(&mut self, now: Instant, slot: Slot, route: &Route, mad: &Mad, rep: &Rep) {
        let endpoint = self.at(slot);
        let xrc = self.req(endpoint).is_some_and(|req| req.qp_type() == Some(QpType::Xrc));
        let qpn = if xrc { rep.xrc_qpn() } else { rep.local_qpn() };
        let id = RemoteKey {
            peer: endpoint.peer,
            guid: rep.local_ca_guid(),
            number: rep.local_comm_id().get(),
        };
        let qp = RemoteKey { number: qpn.get(), ..id };
        let (id_hash, qp_hash) = (self.hash(id), self.hash(qp));
        if rep.local_comm_id() == CommId::UNKNOWN || self.find_remote_id(id, id_hash).is_some() {
            return self.counters.count(Counter::Unexpected);
        }
        let stale = self.find_remote_qp(qp, qp_hash);
        let endpoint = self.at_mut(slot);
        (endpoint.remote_id, endpoint.remote_guid, endpoint.remote_qpn) =
            (rep.local_comm_id(), id.guid, qpn);
        if rep.failover() != Failover::ACCEPTED {
            endpoint.set_alternate_path(None);
        }
        if let Some(old) = stale {
            self.deliver(now, slot, route, mad, Received::StaleRep);
            return self.retire_stale(now, old);
        }
        self.enter_remote_tables(slot, id_hash, Some(qp_hash));
        self.deliver(now, slot, route, mad, Received::Rep);
    }

    /// The peer offered the QP of the connection in `slot` again, so it has forgotten that one.
    pub(super) fn retire_stale(&mut self, now: Instant, slot: Slot) {
        self.counters.count(Counter::Stale);
        let before = self.at(slot).machine;
        if before.state() == State::Established
            && let Ok(step) = self.at_mut(slot).machine.call(Call::Disconnect)
        {
            self.perform(now, slot, before, step, None, None);
        }
    }

    #[inline]
    pub(super) fn deliver(
        &mut self,
        now: Instant,
        slot: Slot,
        route: &Route,
        mad: &Mad,
        message: Received,
    ) {
        let endpoint = &mut self.endpoints[slot as usize];
        let before = endpoint.machine;
        let step = endpoint.machine.receive(message);
        match step.verdict {
            // This is the only writer of received private data after the request's, and it runs
            // before the event is queued.
            Verdict::Accepted => self.store.put(&mut endpoint.history, Direction::Received, mad),
            Verdict::Duplicate => self.counters.count(Counter::Dup(mad.kind())),
            Verdict::Ignored => self.counters.count(Counter::Unexpected),
        }
        if step.verdict == Verdict::Accepted && message == Received::Apr(AprStatus::SUCCESS) {
            self.load_proposed_path(slot, Direction::Sent);
        }
        self.perform(now, slot, before, step, None, Some((route, mad)));
    }
}
