//! What the application asks for.

use alloc::vec::Vec;
use core::time::Duration;

use rdma_mad::{
    Apr, AprStatus, Failover, Kind, Lap, Mad, Mra, Path, Qpn, Rej, RejectReason, Rep, SidrStatus,
    TimeExponent,
};

use super::Manager;
use super::compose;
use super::table::{Direction, PeerKey};
use crate::cid::Slot;
use crate::machine::{Call, Machine, Role};
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, ConnectParams, Counter, EventKind, Instant,
    ListenParams, LookupParams, RejectParams, State, Target,
};

impl Manager {
    /// Starts to take requests. Each one makes a new endpoint, and an event that names it.
    pub fn listen(&mut self, params: &ListenParams<'_>) -> Result<Cid, CallError> {
        let cid = Cid::listener(self.next_serial());
        self.listeners.add(cid, params, self.config.backlog)?;
        self.counters.count(Counter::Listens);
        Ok(cid)
    }

    /// Sends a REQ. A [`Reply`](EventKind::Reply) or the final event follows.
    pub fn connect(
        &mut self,
        now: Instant,
        target: &Target,
        params: &ConnectParams<'_>,
    ) -> Result<Cid, CallError> {
        let mut req = self.compose_req(target, params)?;
        self.open(now, Role::Active, target, params.timeout, |endpoint| {
            endpoint.local_qpn = params.qpn;
            endpoint.local_psn = params.psn.unwrap_or(endpoint.local_psn);
            endpoint.packet_life = params.packet_life;
            endpoint.set_alternate_path(params.alternate_path);
            compose::address_request(&mut req, endpoint);
            &req
        })
    }

    /// Sends a SIDR_REQ. The final event follows, and then [`received`](Self::received) has the
    /// SIDR_REP with its QPN and Q_Key.
    pub fn resolve(
        &mut self,
        now: Instant,
        target: &Target,
        params: &LookupParams<'_>,
    ) -> Result<Cid, CallError> {
        let mut req = compose::sidr_req(target, params)?;
        self.open(now, Role::Resolver, target, params.timeout, |endpoint| {
            compose::address_request(&mut req, endpoint);
            &req
        })
    }

    #[inline]
    fn open<'a>(
        &mut self,
        now: Instant,
        role: Role,
        target: &Target,
        timeout: Option<Duration>,
        complete: impl FnOnce(&mut super::Endpoint) -> &'a Mad,
    ) -> Result<Cid, CallError> {
        let full =
            (self.endpoints.len() >= self.config.max_endpoints).then_some(Counter::EndpointsFull);
        if let Some(counter) = full.or_else(|| self.full_queue()) {
            return Err(self.busy(counter));
        }
        let acknowledges = self.config.service_timeout.is_some();
        let (machine, step) = Machine::start(role, self.config.max_cm_retries, acknowledges);
        let cid = self.insert(machine, target.route);
        let request = complete(self.at_mut(cid.slot));
        self.perform(now, cid.slot, machine, step, Some(request), None);
        if let Some(timeout) = timeout {
            self.set_deadline(cid.slot, now + timeout);
        }
        Ok(cid)
    }

    fn busy(&mut self, counter: Counter) -> CallError {
        self.counters.count(counter);
        self.counters.count(Counter::Errors);
        CallError::Busy(counter)
    }

    /// Runs a call. `fill` completes the message that it sends, and if that fails nothing changes.
    #[inline(always)]
    fn call(
        &mut self,
        now: Instant,
        cid: Cid,
        call: Call,
        fill: impl FnOnce(&Self, &mut Mad) -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        let before = self.endpoint(cid).map(|endpoint| endpoint.machine).map_err(|unknown| {
            self.listeners.get(cid).map_or(unknown, |_| call.refused_in(State::Listening))
        })?;
        let step = self.at_mut(cid.slot).machine.call(call)?;
        let Some(send) = step.send else {
            self.perform(now, cid.slot, before, step, None, None);
            return Ok(());
        };
        let mut mad = self.compose(self.at(cid.slot), send);
        fill(self, &mut mad).inspect_err(|_| self.at_mut(cid.slot).machine = before)?;
        self.perform(now, cid.slot, before, step, Some(&mad), None);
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
        self.call(now, cid, Call::Accept, |manager, mad| {
            mad.set_pdata(params.pdata)?.set_ece_options(params.ece.options());
            if let Some(rep) = mad.get_mut::<Rep>() {
                manager.fill_rep(manager.at(cid.slot), rep, params);
            }
            Ok(())
        })?;
        let endpoint = self.at_mut(cid.slot);
        endpoint.local_qpn = params.qpn;
        endpoint.local_psn = params.psn.unwrap_or(endpoint.local_psn);
        if params.failover != Failover::ACCEPTED {
            endpoint.set_alternate_path(None);
        }
        Ok(())
    }

    /// Confirms a reply with an RTU, which holds up to 224 bytes. The connection is then up.
    pub fn confirm(&mut self, now: Instant, cid: Cid, pdata: &[u8]) -> Result<(), CallError> {
        self.call(now, cid, Call::Confirm, |_, rtu| Ok(rtu.set_pdata(pdata).map(drop)?))
    }

    /// Refuses a request or a reply, or withdraws our own. A REQ is always withdrawn with reason 4,
    /// since a peer can match no other.
    pub fn reject(
        &mut self,
        now: Instant,
        cid: Cid,
        params: &RejectParams<'_>,
    ) -> Result<(), CallError> {
        self.call(now, cid, Call::Reject(params.reason), |_, mad| {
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
        self.call(now, cid, Call::Delay, |_, mad| {
            if let Some(mra) = mad.set_pdata(pdata)?.get_mut::<Mra>() {
                mra.set_service_timeout(service_timeout);
            }
            Ok(())
        })
    }

    /// Says that data arrived on an accepted connection, which proves that the RTU was sent.
    /// It does nothing if the RTU came first.
    pub fn notify_established(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        self.call(now, cid, Call::NotifyEstablished, |_, _| Ok(()))
    }

    /// Sends a DREQ, which holds up to 220 bytes, or answers the peer's with a DREP, which holds
    /// 224. It may be repeated, and may race with the peer's.
    pub fn disconnect(&mut self, now: Instant, cid: Cid, pdata: &[u8]) -> Result<(), CallError> {
        self.call(now, cid, Call::Disconnect, |_, mad| Ok(mad.set_pdata(pdata).map(drop)?))
    }

    /// Answers a look-up with a SIDR_REP.
    pub fn answer(
        &mut self,
        now: Instant,
        cid: Cid,
        params: &AnswerParams<'_>,
    ) -> Result<(), CallError> {
        if (params.status, params.qpn) == (SidrStatus::SUCCESS, Qpn::default()) {
            return Err(CallError::Invalid(
                "a service cannot be at QP 0: give its QPN, or a status that refuses",
            ));
        }
        self.call(now, cid, Call::Answer(params.status), |_, mad| {
            compose::fill_sidr_rep(mad, params)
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
        if let Some(counter) = self.full_queue() {
            return Err(self.busy(counter));
        }
        self.call(now, cid, Call::ProposePath, |manager, mad| {
            if let Some(lap) = mad.set_pdata(pdata)?.get_mut::<Lap>() {
                lap.set_alternate_path(manager.offered(*path, manager.at(cid.slot).packet_life));
            }
            Ok(())
        })
    }

    /// Answers a proposed path with an APR, which holds up to 148 bytes. Success loads the path.
    pub fn answer_path(
        &mut self,
        now: Instant,
        cid: Cid,
        status: AprStatus,
        pdata: &[u8],
    ) -> Result<(), CallError> {
        self.call(now, cid, Call::AnswerPath, |_, mad| {
            if let Some(apr) = mad.set_pdata(pdata)?.get_mut::<Apr>() {
                apr.set_status(status);
            }
            Ok(())
        })?;
        if status == AprStatus::SUCCESS {
            self.load_proposed_path(cid.slot, Direction::Received);
        }
        Ok(())
    }

    /// Records that the QP failed over: the alternate path becomes the primary, for CM messages too.
    pub fn migrate(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        self.call(now, cid, Call::Migrate, |_, _| Ok(()))?;
        let endpoint = self.at_mut(cid.slot);
        let path = endpoint.alternate_path().ok_or(Call::Migrate.refused_in(State::Established))?;
        let route = endpoint.route_along(&path);
        let previous = PeerKey::of(&core::mem::replace(&mut endpoint.route, route));
        let failover = endpoint.failover.get_or_insert_default();
        (failover.primary, failover.alternate) = (Some(path), None);
        failover.previous = Some(previous);
        Ok(())
    }

    /// Gives up a cid, in any state, and rejects or disconnects whatever is under way. The endpoint
    /// lingers unseen to finish that. A listener takes with it the requests not yet polled.
    pub fn destroy(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        if self.listeners.remove(cid) {
            let of_listener = [EventKind::Request(cid), EventKind::Lookup(cid)];
            let unseen = self.events.iter().filter(|event| of_listener.contains(&event.kind));
            for orphan in unseen.map(|event| event.cid).collect::<Vec<_>>() {
                // A request that is destroyed already needs nothing more.
                let _ = self.destroy(now, orphan);
            }
            return Ok(());
        }
        self.call(now, cid, Call::Destroy, |_, _| Ok(()))?;
        self.events.note_destroyed(&self.endpoints);
        Ok(())
    }

    pub(super) fn load_proposed_path(&mut self, slot: Slot, direction: Direction) {
        let lap =
            self.store.get(self.at(slot).history, direction, Kind::Lap).and_then(Mad::get::<Lap>);
        let path = lap.map(Lap::alternate_path);
        let path = if direction == Direction::Sent { path } else { path.map(Path::reversed) };
        self.at_mut(slot).set_alternate_path(path);
    }
}
