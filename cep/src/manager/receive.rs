//! Finding the CEP that a received message is for.

use rdma_mad::{AprStatus, CommId, Failover, Kind, Mad, Message, Rej, Rep, Route};

use super::effects::Cause;
use super::table::{Direction, PeerKey, RemoteKey};
use super::{Manager, compose};
use crate::cid::Slot;
use crate::machine::{Call, Received, Step, Verdict};
use crate::pdata::Depths;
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
        let cep = self.at(slot);
        // The messages of every connection are named here, so that each gets code of its own.
        match mad.message() {
            Message::Rep(rep) if cep.machine.state() == State::ReqSent => {
                self.on_first_rep(now, slot, route, mad, rep);
            }
            Message::Rtu(_) => self.advance(now, slot, route, mad, Received::Rtu),
            Message::Dreq(dreq) if dreq.remote_qpn() != cep.local_qpn => {
                self.counters.count(Counter::Unexpected);
            }
            Message::Dreq(_) => self.advance(now, slot, route, mad, Received::Dreq),
            Message::Drep(_) => self.advance(now, slot, route, mad, Received::Drep),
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
        let cep = self.at(slot);
        if !cep.hears(route) {
            self.counters.count(Counter::Foreign);
            return None;
        }
        let matches = match cep.remote_id {
            CommId::UNKNOWN => {
                matches!(mad.kind(), Kind::Rep | Kind::Rej | Kind::Mra | Kind::SidrRep)
            }
            known => known == mad.local_comm_id(),
        };
        matches.then_some(slot)
    }

    /// A peer that gives up before it has our comm ID names the connection by its own, and its GUID.
    fn match_withdrawal(&mut self, route: &Route, mad: &Mad) -> Option<Slot> {
        let guid = mad.get::<Rej>()?.timed_out_guid()?;
        let peer = self.peers.find(PeerKey::of(route), &self.entropy)?;
        let key = RemoteKey { peer, guid, number: mad.local_comm_id().get() };
        self.find_remote_id(key).ok()
    }

    #[inline]
    fn on_first_rep(&mut self, now: Instant, slot: Slot, route: &Route, mad: &Mad, rep: &Rep) {
        let cep = self.at(slot);
        let qpn = if self.is_xrc(cep) { rep.xrc_qpn() } else { rep.local_qpn() };
        if rep.local_comm_id() == CommId::UNKNOWN {
            return self.counters.count(Counter::Unexpected);
        }
        let qp = RemoteKey { peer: cep.peer, guid: rep.local_ca_guid(), number: qpn.get() };
        let holder = self.find_remote_qp(qp);
        let cep = &mut self.ceps[slot as usize];
        (cep.remote_id, cep.remote_guid, cep.remote_qpn) = (rep.local_comm_id(), qp.guid, qpn);
        cep.depths = Depths::facing(rep.initiator_depth(), rep.responder_resources());
        cep.ack_timeout = cep.ack_timeout.plus(rep.target_ack_delay());
        if rep.failover() != Failover::ACCEPTED {
            cep.set_alternate_path(None);
        }
        let spot = match holder {
            Ok(old) => {
                self.deliver(now, slot, route, mad, Received::StaleRep);
                return self.retire_stale(now, old);
            }
            Err(spot) => spot,
        };
        cep.in_remote_qps = true;
        self.by_remote_qp.insert(spot, slot);
        self.advance(now, slot, route, mad, Received::Rep);
    }

    /// The peer offered the QP of the connection in `slot` again, so it has forgotten that one.
    pub(super) fn retire_stale(&mut self, now: Instant, slot: Slot) {
        self.counters.count(Counter::Stale);
        let before = self.at(slot).machine;
        if before.state() == State::Established
            && let Ok(step) = self.at_mut(slot).machine.call(Call::Disconnect)
        {
            self.perform(now, slot, before, step, Cause::Own);
        }
    }

    /// [`advance`](Self::advance), as one copy for all the rarer messages.
    #[inline(never)]
    pub(super) fn deliver(
        &mut self,
        now: Instant,
        slot: Slot,
        route: &Route,
        mad: &Mad,
        message: Received,
    ) {
        self.advance(now, slot, route, mad, message);
    }

    /// Gives a message to its CEP's machine, and carries out the step.
    #[inline(always)]
    fn advance(&mut self, now: Instant, slot: Slot, route: &Route, mad: &Mad, message: Received) {
        let cep = &mut self.ceps[slot as usize];
        let before = cep.machine;
        let step = cep.machine.receive(message);
        if step.verdict != Verdict::Accepted {
            return self.decline(now, slot, step, route, mad);
        }
        // This is the only writer of received private data after the request's, and it runs
        // before the event is queued.
        self.store.put(&mut cep.history, Direction::Received, mad);
        if message == Received::Apr(AprStatus::SUCCESS) {
            self.load_proposed_path(slot, Direction::Sent);
        }
        self.perform(now, slot, before, step, Cause::Message(route, mad));
    }

    /// A duplicate, or a message that the state ignores, may draw an answer and changes no state.
    #[cold]
    fn decline(&mut self, now: Instant, slot: Slot, step: Step, route: &Route, mad: &Mad) {
        let duplicate = step.verdict == Verdict::Duplicate;
        self.counters.count(if duplicate { Counter::Dup(mad.kind()) } else { Counter::Unexpected });
        self.perform(now, slot, self.at(slot).machine, step, Cause::Message(route, mad));
    }
}
