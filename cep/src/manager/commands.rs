//! What the application asks for.

use alloc::vec::Vec;
use core::time::Duration;

use rdma_mad::{Failover, Mad, Mra, Rej, RejectReason, TimeExponent};

use super::Manager;
use super::compose;
use super::effects::Cause;
use crate::machine::{Call, Machine, Role};
use crate::pdata::Depths;
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, ConnectParams, Counter, Instant, ListenParams,
    RejectParams, ResolveParams, State, Target,
};

impl Manager {
    /// Starts to take requests. Each one makes a new CEP, and an event that names it.
    pub fn listen(&mut self, params: &ListenParams<'_>) -> Result<Cid, CallError> {
        let cid = self.listeners.add(self.serials.next(), params, self.config.backlog)?;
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
        self.draft_req(target, params)?;
        self.open(now, Role::Active, target, params.timeout, |cep| {
            cep.local_qpn = params.qpn;
            cep.local_psn = params.psn.unwrap_or(cep.local_psn);
            (cep.packet_life, cep.ack_timeout) = (params.packet_life, params.packet_life.doubled());
            cep.set_alternate_path(params.alternate_path);
        })
    }

    /// Sends a SIDR_REQ. The final event follows, and then [`received`](Self::received) has the
    /// SIDR_REP with its QPN and Q_Key.
    pub fn resolve(
        &mut self,
        now: Instant,
        target: &Target,
        params: &ResolveParams<'_>,
    ) -> Result<Cid, CallError> {
        compose::draft_sidr_req(self.store.draft(), target, params)?;
        self.open(now, Role::Resolver, target, params.timeout, |_| {})
    }

    /// Makes the CEP of the request that is drafted, and sends it.
    #[inline(always)]
    fn open(
        &mut self,
        now: Instant,
        role: Role,
        target: &Target,
        timeout: Option<Duration>,
        complete: impl FnOnce(&mut super::Cep),
    ) -> Result<Cid, CallError> {
        let full =
            (self.ceps.len() >= self.config.max_connections).then_some(Counter::ConnectionsFull);
        if let Some(counter) = full.or_else(|| self.full_queue()) {
            return Err(self.busy(counter));
        }
        let acknowledges = self.config.service_timeout.is_some();
        let (machine, step) = Machine::start(role, self.config.max_cm_retries, acknowledges);
        let cid = self.insert(machine, &target.route);
        let cep = &mut self.ceps[cid.slot as usize];
        complete(cep);
        compose::address_request(self.store.draft(), cep);
        self.perform(now, cid.slot, machine, step, Cause::Call);
        if let Some(timeout) = timeout {
            self.set_deadline(cid.slot, now + timeout);
        }
        Ok(cid)
    }

    pub(super) fn busy(&mut self, counter: Counter) -> CallError {
        self.counters.count(counter);
        self.counters.count(Counter::Errors);
        CallError::Busy(counter)
    }

    /// Runs a call. `fill` completes the message that it sends, and if that fails nothing changes.
    #[inline(always)]
    pub(super) fn call(
        &mut self,
        now: Instant,
        cid: Cid,
        call: Call,
        fill: impl FnOnce(&mut Mad) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        let before = self.cep(cid).map(|cep| cep.machine).map_err(|unknown| {
            self.listeners.get(cid).map_or(unknown, |_| call.refused_in(State::Listening))
        })?;
        let step = self.at_mut(cid.slot).machine.call(call)?;
        if let Some(send) = step.send {
            fill(self.compose(cid.slot, send))
                .inspect_err(|_| self.at_mut(cid.slot).machine = before)?;
        }
        self.perform(now, cid.slot, before, step, Cause::Call);
        Ok(())
    }

    /// Accepts a request with a REP. The peer may send data as soon as it has that, so move the QP
    /// to RTS first.
    pub fn accept(
        &mut self,
        now: Instant,
        cid: Cid,
        params: &AcceptParams<'_>,
    ) -> Result<(), CallError> {
        let request = self.cep(cid).ok();
        let xrc = request.is_some_and(|cep| self.is_xrc(cep));
        let offered = request.map(|cep| cep.depths).unwrap_or_default();
        let depths =
            self.granted_depths(offered, params.initiator_depth, params.responder_resources);
        self.call(now, cid, Call::Accept, |rep| compose::fill_rep(rep, params, xrc, depths))?;
        let cep = self.at_mut(cid.slot);
        // An XRC target only responds.
        cep.depths =
            Depths { initiator_depth: if xrc { 0 } else { depths.initiator_depth }, ..depths };
        cep.local_qpn = params.qpn;
        cep.local_psn = params.psn.unwrap_or(cep.local_psn);
        if params.failover != Failover::ACCEPTED {
            cep.set_alternate_path(None);
        }
        Ok(())
    }

    /// Confirms a reply with an RTU, which holds up to 224 bytes. The connection is then up.
    pub fn confirm(&mut self, now: Instant, cid: Cid, pdata: &[u8]) -> Result<(), CallError> {
        self.call(now, cid, Call::Confirm, |rtu| Ok(rtu.set_pdata(pdata).map(drop)?))
    }

    /// Refuses a request or a reply, or withdraws our own. A REQ is always withdrawn with reason 4,
    /// since a peer can match no other.
    pub fn reject(
        &mut self,
        now: Instant,
        cid: Cid,
        params: &RejectParams<'_>,
    ) -> Result<(), CallError> {
        self.call(now, cid, Call::Reject(params.reason), |mad| {
            let rej = mad.set_pdata(params.pdata)?.get_mut::<Rej>();
            if let Some(rej) = rej.filter(|rej| rej.reason() != RejectReason::TIMEOUT) {
                rej.set_ari(params.ari)?;
            }
            Ok(())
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
        if self.datagrams.len() >= self.config.max_queued_datagrams {
            return Err(self.busy(Counter::SendQueueFull));
        }
        self.call(now, cid, Call::Delay, |mad| {
            if let Some(mra) = mad.set_pdata(pdata)?.get_mut::<Mra>() {
                mra.set_service_timeout(service_timeout);
            }
            Ok(())
        })
    }

    /// Says that data arrived on an accepted connection, which proves that the RTU was sent.
    /// It does nothing if the RTU came first.
    pub fn notify_established(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        self.call(now, cid, Call::NotifyEstablished, |_| Ok(()))
    }

    /// Sends a DREQ, which holds up to 220 bytes, or answers the peer's with a DREP, which holds
    /// 224. It may be repeated, and may race with the peer's.
    pub fn disconnect(&mut self, now: Instant, cid: Cid, pdata: &[u8]) -> Result<(), CallError> {
        self.call(now, cid, Call::Disconnect, |mad| Ok(mad.set_pdata(pdata).map(drop)?))
    }

    /// Answers a look-up with a SIDR_REP.
    pub fn answer(
        &mut self,
        now: Instant,
        cid: Cid,
        params: &AnswerParams<'_>,
    ) -> Result<(), CallError> {
        params.check()?;
        self.call(now, cid, Call::Answer(params.status), |mad| compose::fill_sidr_rep(mad, params))
    }

    /// Gives up a cid, in any state, and rejects or disconnects whatever is under way. The CEP
    /// lingers unseen to finish that. A listener takes with it the requests not yet polled.
    pub fn destroy(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        if self.listeners.remove(cid) {
            let is_orphan =
                |&request: &Cid| self.cep(request).is_ok_and(|cep| cep.listener == Some(cid));
            let orphans: Vec<_> = self.events.requests().filter(is_orphan).collect();
            return orphans.into_iter().try_for_each(|orphan| self.destroy(now, orphan));
        }
        let queued = self.cep(cid)?.queued_events;
        self.call(now, cid, Call::Destroy, |_| Ok(()))?;
        self.events.note_destroyed(queued, &self.ceps);
        Ok(())
    }
}
