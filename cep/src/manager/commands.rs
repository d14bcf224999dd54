//! What the application asks for.

use alloc::vec::Vec;
use core::time::Duration;

use rdma_mad::{AprStatus, Kind, Mad, Path, TimeExponent};

use super::Manager;
use crate::connection::history::Direction;
use crate::connection::machine::calls::Call;
use crate::connection::machine::{Outgoing, Role, Step};
use crate::connection::peer_address::PeerAddress;
use crate::connection::record::Cep;
use crate::connection::{compose, negotiate};
use crate::values::cid::Slot;
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, ConnectParams, Counter, Instant, ListenParams,
    RejectParams, ResolveParams, State, Target,
};

impl Manager {
    /// Starts to take requests. Each one makes a new CEP, and an event that names it.
    pub fn listen(&mut self, params: &ListenParams<'_>) -> Result<Cid, CallError> {
        let cid = self.listeners.add(self.serials.next(), params, self.settings.config.backlog)?;
        self.counters.count(Counter::Listens);
        Ok(cid)
    }

    /// Sends a REQ. A [`Reply`](crate::EventKind::Reply) or the final event follows.
    pub fn connect(
        &mut self,
        now: Instant,
        target: &Target,
        params: &ConnectParams<'_>,
    ) -> Result<Cid, CallError> {
        params.check(target)?;
        self.make_room_or_refuse()?;
        let retries = self.settings.config.max_cm_retries;
        let (mut cep, step) = self.new_cep(Role::Active, retries, &target.route);
        cep.note_connect(target, params);
        let mut req = cep.compose(Outgoing::Req, None, &self.settings);
        compose::fill_req(&mut req, target, params, &self.settings.config)?;
        cep.route = negotiate::route_of(&cep.route, &req);
        cep.note_target(target, &req, params.mtu);
        Ok(self.open(now, cep, step, &req, params.timeout))
    }

    /// Sends a SIDR_REQ. The final event follows, and then [`received`](Self::received) has the
    /// SIDR_REP with its QPN and Q_Key.
    pub fn resolve(
        &mut self,
        now: Instant,
        target: &Target,
        params: &ResolveParams<'_>,
    ) -> Result<Cid, CallError> {
        target.check_pdata(Kind::SidrReq, params.pdata)?;
        self.make_room_or_refuse()?;
        let retries = self.settings.config.max_cm_retries;
        let (mut cep, step) = self.new_cep(Role::Resolver, retries, &target.route);
        let mut req = cep.compose(Outgoing::SidrReq, None, &self.settings);
        compose::fill_sidr_req(&mut req, target, params)?;
        cep.note_target(target, &req, None);
        Ok(self.open(now, cep, step, &req, params.timeout))
    }

    /// Fails unless a CEP of ours can be added. This comes before any number is drawn for it, so
    /// that a refused call changes nothing.
    fn make_room_or_refuse(&mut self) -> Result<(), CallError> {
        self.refuse_at(self.full_queue())?;
        let has_room = self.make_room();
        self.refuse_at((!has_room).then_some(Counter::ConnectionsFull))
    }

    /// Adds a CEP of ours, and sends its `request`.
    fn open(
        &mut self,
        now: Instant,
        mut cep: Cep,
        step: Step,
        request: &Mad,
        timeout: Option<Duration>,
    ) -> Cid {
        cep.set_deadline(now, timeout, &self.settings.config);
        self.messages.keep(&mut cep.history, Direction::Sent, request);
        let peer = self.peers.find(PeerAddress::of(&cep.route));
        let cid = self.insert(cep, peer, None);
        self.carry_out(now, cid.slot, State::Closed, step, None);
        cid
    }

    /// Accepts a request with a REP. The peer may send data as soon as it has that, so move the QP
    /// to RTS first.
    pub fn accept(
        &mut self,
        now: Instant,
        cid: Cid,
        params: &AcceptParams<'_>,
    ) -> Result<(), CallError> {
        let cep = &self.ceps[self.slot_for(cid, Call::Accept)?].cep;
        let xrc = self.messages.either_way(&cep.history).is_some_and(negotiate::is_xrc);
        let mut depths = cep.granted_depths(params, &self.settings.config);
        if xrc {
            // An XRC target only responds.
            depths.initiator_depth = 0;
        }
        self.call_and_write(now, cid, Call::Accept, |rep| {
            compose::fill_rep(rep, params, xrc, depths)
        })?;
        self.ceps[cid.slot].cep.note_accept(params, depths);
        Ok(())
    }

    /// Confirms a reply with an RTU, which holds up to 224 bytes. The connection is then up.
    pub fn confirm(&mut self, now: Instant, cid: Cid, pdata: &[u8]) -> Result<(), CallError> {
        self.call_with_pdata(now, cid, Call::Confirm, pdata)
    }

    /// Refuses a request or a reply, or withdraws our own. A REQ is always withdrawn with reason 4,
    /// since a peer can match no other.
    pub fn reject(
        &mut self,
        now: Instant,
        cid: Cid,
        params: &RejectParams<'_>,
    ) -> Result<(), CallError> {
        self.call_and_write(now, cid, Call::Reject(params.reason), |rej| {
            compose::fill_rej(rej, params)
        })
    }

    /// Sends an MRA at once, which holds up to 222 bytes: the answer to the peer's REQ, REP or LAP
    /// may take `service_timeout`.
    pub fn delay(
        &mut self,
        now: Instant,
        cid: Cid,
        service_timeout: TimeExponent,
        pdata: &[u8],
    ) -> Result<(), CallError> {
        self.refuse_at(self.is_outbox_full().then_some(Counter::SendQueueFull))?;
        self.call_and_write(now, cid, Call::Delay, |mra| {
            compose::fill_mra(mra, service_timeout, pdata)
        })?;
        // Reserved tables have no room for MRAs, so a repeat asks for the configuration's time.
        if self.is_reserved {
            self.messages.forget(&mut self.ceps[cid.slot].cep.history, Direction::Sent, Kind::Mra);
        }
        Ok(())
    }

    /// Says that data arrived on an accepted connection, which proves that the RTU was sent.
    /// It does nothing if the RTU came first.
    pub fn notify_established(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        self.call(now, cid, Call::NotifyEstablished)
    }

    /// Sends a DREQ, which holds up to 220 bytes, or answers the peer's with a DREP, which holds
    /// 224. It may be repeated, and may race with the peer's.
    pub fn disconnect(&mut self, now: Instant, cid: Cid, pdata: &[u8]) -> Result<(), CallError> {
        self.call_with_pdata(now, cid, Call::Disconnect, pdata)
    }

    /// Answers a look-up with a SIDR_REP.
    pub fn answer(
        &mut self,
        now: Instant,
        cid: Cid,
        params: &AnswerParams<'_>,
    ) -> Result<(), CallError> {
        params.check()?;
        self.call_and_write(now, cid, Call::Answer(params.status), |rep| {
            compose::fill_sidr_rep(rep, params)
        })
    }

    /// Proposes an alternate path with a LAP, which holds up to 168 bytes. Only the active side
    /// may. Linux never answers one.
    pub fn propose_path(
        &mut self,
        now: Instant,
        cid: Cid,
        path: &Path,
        pdata: &[u8],
    ) -> Result<(), CallError> {
        self.refuse_at(self.full_queue())?;
        let packet_life = self.ceps[self.slot_for(cid, Call::ProposePath)?].cep.times.packet_life;
        let path = compose::offered(*path, packet_life, &self.settings.config);
        self.call_and_write(now, cid, Call::ProposePath, |lap| {
            compose::fill_lap(lap, path, pdata)
        })?;
        self.ceps[cid.slot].cep.note_own_proposal();
        Ok(())
    }

    /// Answers a proposed path with an APR, which holds up to 148 bytes. Success loads the path.
    pub fn answer_path(
        &mut self,
        now: Instant,
        cid: Cid,
        status: AprStatus,
        pdata: &[u8],
    ) -> Result<(), CallError> {
        self.call_and_write(now, cid, Call::AnswerPath, |apr| {
            compose::fill_apr(apr, status, pdata)
        })?;
        if status == AprStatus::SUCCESS {
            self.ceps[cid.slot].cep.load_proposed_path(&self.messages, Direction::Received);
        }
        Ok(())
    }

    /// Records that the QP failed over: the alternate path becomes the primary, for CM messages too.
    pub fn migrate(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        self.call(now, cid, Call::Migrate)?;
        let cep = &mut self.ceps[cid.slot].cep;
        cep.migrate_to(cep.alternate_path().ok_or(Call::Migrate.refused_in(State::Established))?);
        Ok(())
    }

    /// Keeps a number of the application's with a cid, such as the index of its QP.
    pub fn set_user_data(&mut self, cid: Cid, value: usize) -> Result<(), CallError> {
        match self.listeners.get_mut(cid) {
            Some(listener) => listener.user_data = value,
            None => {
                self.ceps.held(cid).ok_or(CallError::UnknownCid(cid))?;
                self.ceps[cid.slot].user_data = value;
            }
        }
        Ok(())
    }

    /// Gives up a cid, in any state, and rejects or disconnects whatever is under way. The CEP
    /// lingers unseen to finish that. A listener takes with it the requests not yet polled.
    pub fn destroy(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        if self.listeners.remove(cid) {
            let is_orphan = |&request: &Cid| {
                self.ceps.held(request).is_some_and(|entry| entry.listener == Some(cid))
            };
            let orphans: Vec<_> = self.events.requests().filter(is_orphan).collect();
            return orphans.into_iter().try_for_each(|orphan| self.destroy(now, orphan));
        }
        let slot = self.slot_for(cid, Call::Destroy)?;
        let queued_events = self.ceps[slot].queued_events;
        self.make_call(now, slot, Call::Destroy)?;
        self.events.note_destroyed(queued_events, &self.ceps);
        Ok(())
    }

    /// Fails if some `limit` is reached, given as its counter.
    fn refuse_at(&mut self, limit: Option<Counter>) -> Result<(), CallError> {
        let Some(counter) = limit else { return Ok(()) };
        self.counters.count(counter);
        self.counters.count(Counter::Errors);
        Err(CallError::Busy(counter))
    }

    fn slot_for(&self, cid: Cid, call: Call) -> Result<Slot, CallError> {
        match self.ceps.held(cid) {
            Some(_) => Ok(cid.slot),
            None if self.listeners.get(cid).is_some() => Err(call.refused_in(State::Listening)),
            None => Err(CallError::UnknownCid(cid)),
        }
    }

    fn call(&mut self, now: Instant, cid: Cid, call: Call) -> Result<(), CallError> {
        self.make_call(now, self.slot_for(cid, call)?, call)
    }

    /// Makes a call whose message, if it sends one, has nothing of the application's in it.
    pub(super) fn make_call(
        &mut self,
        now: Instant,
        slot: Slot,
        call: Call,
    ) -> Result<(), CallError> {
        let machine = &mut self.ceps[slot].cep.machine;
        let before = machine.state();
        let step = machine.call(call)?;
        self.carry_out(now, slot, before, step, None);
        Ok(())
    }

    fn call_with_pdata(
        &mut self,
        now: Instant,
        cid: Cid,
        call: Call,
        pdata: &[u8],
    ) -> Result<(), CallError> {
        if pdata.is_empty() {
            return self.call(now, cid, call);
        }
        self.call_and_write(now, cid, call, |mad| compose::fill_pdata(mad, pdata))
    }

    /// Makes a call whose message `fill` completes, and keeps that message for its repeats. If
    /// `fill` fails, nothing changes.
    fn call_and_write(
        &mut self,
        now: Instant,
        cid: Cid,
        call: Call,
        fill: impl FnOnce(&mut Mad) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        let slot = self.slot_for(cid, call)?;
        self.refuse_at(self.messages.is_full().then_some(Counter::MemoryFull))?;
        let cep = &mut self.ceps[slot].cep;
        let (before, mut after) = (cep.machine.state(), cep.machine);
        let step = after.call(call)?;
        if let Some(message) = step.send {
            let mut mad =
                cep.compose(message, cep.answered_by(&self.messages, message), &self.settings);
            fill(&mut mad)?;
            self.messages.keep(&mut cep.history, Direction::Sent, &mad);
        }
        cep.machine = after;
        self.carry_out(now, slot, before, step, None);
        Ok(())
    }
}
