//! Finding the CEP that a received message is for, and giving it to that CEP's machine.

use rdma_mad::sa::SaMad;
use rdma_mad::{AprStatus, CommId, Kind, Mad, Message, Rej, Rep, Req, Route, Unreachable};

use super::Manager;
use super::effects::Arrival;
use super::paths::PathWork;
use super::tables::ceps::Adapter;
use crate::connection::compose;
use crate::connection::history::Direction;
use crate::connection::machine::Verdict;
use crate::connection::machine::calls::Call;
use crate::connection::machine::receive::Received;
use crate::connection::peer_address::PeerAddress;
use crate::values::cid::Slot;
use crate::{Counter, DisconnectReason, Instant, State};

impl Manager {
    /// Takes a received MAD. `route` holds the addresses of the packet that carried it, which is
    /// where any answer goes. Bytes that are neither a CM MAD nor the subnet administrator's answer
    /// are counted and dropped.
    pub fn handle_mad(&mut self, now: Instant, route: &Route, bytes: &[u8]) {
        let parsed = Mad::parse(bytes).ok().and_then(|mad| Some((mad, Received::of(mad)?)));
        let Some((mad, message)) = parsed else { return self.on_other_class(now, route, bytes) };
        let arrival = Arrival { route, mad };
        self.counters.count(Counter::Rx(mad.kind()));
        if self.cannot_take_mads() {
            return self.counters.count(Counter::MemoryFull);
        }
        match message {
            Received::Req | Received::SidrReq => return self.on_request(now, arrival, message),
            Received::Rej(reason) => self.counters.count(Counter::rej_rx(reason)),
            _ => {}
        }
        let Some(slot) = self.match_ids(arrival).or_else(|| self.match_withdrawal(arrival)) else {
            return self.on_unmatched(now, arrival);
        };
        self.peers.note_heard(self.ceps[slot].peer);
        let cep = &self.ceps[slot].cep;
        match mad.message() {
            Message::Rep(rep) if cep.machine.state() == State::ReqSent => {
                self.on_first_rep(now, slot, arrival, rep);
            }
            Message::Dreq(dreq) if dreq.remote_qpn() != cep.local_qpn => {
                self.counters.count(Counter::Unexpected);
            }
            // A peer can propose paths without end, and each proposal is an event.
            Message::Lap(_) => match self.full_queue() {
                Some(counter) => self.counters.count(counter),
                None => {
                    self.deliver(now, slot, arrival, cep.classify(&self.messages, mad, message))
                }
            },
            _ => self.deliver(now, slot, arrival, cep.classify(&self.messages, mad, message)),
        }
    }

    #[cold]
    fn on_other_class(&mut self, now: Instant, route: &Route, bytes: &[u8]) {
        if !self.work_on_paths(now, PathWork::Mad(route, bytes)) {
            let is_answer = SaMad::parse(bytes).is_some_and(SaMad::is_response);
            self.counters.count(if is_answer { Counter::Unexpected } else { Counter::Malformed });
        }
    }

    /// Takes the network's word that a packet along `route` was not delivered. The retries go on,
    /// and [`unreachable`](Self::unreachable) can tell why they fail.
    pub fn handle_unreachable(&mut self, route: &Route, why: Unreachable) {
        if let Some(peer) = self.peers.find(PeerAddress::of(route)) {
            self.peers.set_unreachable(peer, why);
        }
    }

    fn match_ids(&mut self, Arrival { route, mad }: Arrival<'_>) -> Option<Slot> {
        let slot = self.ceps.with_local_id(mad.remote_comm_id())?;
        let cep = &self.ceps[slot].cep;
        if !cep.is_from_peer(route) || cep.awaits_path() {
            self.counters.count(Counter::Foreign);
            return None;
        }
        cep.is_named_by(mad).then_some(slot)
    }

    /// A peer that gives up before it has our comm ID names the connection by its own, and its GUID.
    fn match_withdrawal(&mut self, Arrival { route, mad }: Arrival<'_>) -> Option<Slot> {
        let guid = mad.get::<Rej>()?.timed_out_guid()?;
        let peer = self.peers.find(PeerAddress::of(route))?;
        self.ceps.with_remote_id(Adapter { peer, guid }, mad.local_comm_id())
    }

    fn on_unmatched(&mut self, now: Instant, arrival @ Arrival { route, mad }: Arrival<'_>) {
        if self.take_probe_answer(now, arrival) {
            return;
        }
        if mad.kind() != Kind::Dreq {
            return self.counters.count(Counter::Unexpected);
        }
        // Most likely our DREP was lost, and the connection has been forgotten since.
        self.counters.count(Counter::Dup(Kind::Dreq));
        self.send_if_room(route, &compose::drep_of_unknown(mad), false);
    }

    fn on_first_rep(&mut self, now: Instant, slot: Slot, arrival: Arrival<'_>, rep: &Rep) {
        if rep.local_comm_id() == CommId::UNKNOWN {
            return self.counters.count(Counter::Unexpected);
        }
        let entry = &mut self.ceps[slot];
        let req = self.messages.either_way::<Req>(&entry.cep.history);
        entry.cep.note_reply(
            req.expect("a CEP keeps its REQ until it is destroyed"),
            rep,
            &self.settings.config,
        );
        let (adapter, qpn) = (entry.adapter(), entry.cep.remote_qpn);
        match self.ceps.with_remote_qp(adapter, qpn) {
            None => self.deliver(now, slot, arrival, Received::Rep),
            Some(old) => {
                self.deliver(now, slot, arrival, Received::StaleRep);
                self.disconnect_stale(now, old);
            }
        }
    }

    /// The peer offered the QP of the connection in `slot` again, so it has forgotten that one.
    pub(super) fn disconnect_stale(&mut self, now: Instant, slot: Slot) {
        self.counters.count(Counter::Stale);
        let machine = &mut self.ceps[slot].cep.machine;
        let before = machine.state();
        if before == State::Established
            && let Ok(step) = machine.call(Call::Disconnect)
        {
            self.ceps[slot].cep.disconnect_reason = Some(DisconnectReason::Stale);
            self.carry_out(now, slot, before, step, None);
        }
    }

    /// Gives a message to its CEP's machine, and carries out the step.
    pub(super) fn deliver(
        &mut self,
        now: Instant,
        slot: Slot,
        arrival: Arrival<'_>,
        message: Received,
    ) {
        let machine = &mut self.ceps[slot].cep.machine;
        let before = machine.state();
        let step = machine.receive(message);
        match step.verdict {
            // This comes before the step's event is queued.
            Verdict::Accepted => {
                self.cache(slot, arrival.mad, message);
                self.time_answer(now, slot, before, message);
            }
            Verdict::Duplicate => self.counters.count(Counter::Dup(arrival.mad.kind())),
            Verdict::Ignored => self.counters.count(Counter::Unexpected),
        }
        self.carry_out(now, slot, before, step, Some(arrival));
    }

    /// Keeps a message that the machine accepted. After a CEP's request, nothing else writes the
    /// private data that it received.
    fn cache(&mut self, slot: Slot, mad: &Mad, message: Received) {
        let cep = &mut self.ceps[slot].cep;
        match message {
            // A shutdown draws one from every connection at once, and must not need the memory.
            Received::Drep
                if self.closes_at.is_some() && mad.pdata().iter().all(|&byte| byte == 0) =>
            {
                return;
            }
            Received::Mra(..) if self.is_reserved => return,
            // What has been answered is never repeated again, so its answer can have its memory.
            Received::Drep => self.messages.forget(&mut cep.history, Direction::Sent, Kind::Dreq),
            Received::Rtu => self.messages.forget(&mut cep.history, Direction::Sent, Kind::Rep),
            Received::Lap => cep.note_peers_proposal(&self.messages),
            Received::Apr(AprStatus::SUCCESS) => {
                cep.load_proposed_path(&self.messages, Direction::Sent);
            }
            _ => {}
        }
        self.messages.keep(&mut cep.history, Direction::Received, mad);
    }
}
