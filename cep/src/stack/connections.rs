//! The CM's calls and events, and what they mean for a link's QP.

use std::format;
use std::net::SocketAddr;
use std::string::ToString;
use std::vec::Vec;

use rdma_mad::{Kind, Mad, QpType, Qpn, RejectReason, TimeExponent, linux};
use rdma_qp::{Attributes, Qp, Service, State};

use super::Stack;
use super::link::{Link, Shared};
use super::memory::Memory;
use super::values::{Dropped, End, Event, LinkId, LinkInfo};
use crate::{
    AcceptParams, CallError, Cid, ConnectParams, DisconnectReason, EventKind, Instant, Outcome,
    QpStage, RejectParams, Target,
};

const NO_XRC: CallError = CallError::Invalid("a stack's QPs are RC or UC, and not XRC");

fn blank_info([local, peer]: [SocketAddr; 2], qpn: Option<Qpn>) -> LinkInfo {
    LinkInfo { local, peer, qpn, pdata: None, attrs: None, was_established: false, end: None }
}

impl<M: Memory> Stack<M> {
    /// Sends a REQ for a new link. Its QP is ready before the RTU leaves, and `Established` or `Ended`
    /// follows. With `ConnectParams::default()`, the stack chooses the QPN.
    pub fn connect(
        &mut self,
        now: Instant,
        target: &Target,
        params: &ConnectParams<'_>,
    ) -> Result<LinkId, CallError> {
        if params.qp_type == QpType::Xrc {
            return Err(NO_XRC);
        }
        let params = ConnectParams { qpn: self.links.free_qpn(params.qpn)?, ..*params };
        let cid = self.manager.connect(now, target, &params)?;
        let link =
            self.links.add(Some(cid), blank_info(self.manager.addresses(cid)?, Some(params.qpn)));
        link.asked_depth = params.initiator_depth.unwrap_or(self.manager.config().read_depth);
        Ok(link.id)
    }

    /// Accepts a request. Its QP is ready before the REP leaves, and `Established` or `Ended` follows.
    pub fn accept(
        &mut self,
        now: Instant,
        link: LinkId,
        params: &AcceptParams<'_>,
    ) -> Result<(), CallError> {
        let cid = self.cid(link)?;
        let params = AcceptParams { qpn: self.links.free_qpn(params.qpn)?, ..*params };
        self.manager.accept(now, cid, &params)?;
        self.links.set_qpn(link, params.qpn);
        self.bring_up(link, cid)
    }

    /// Refuses a request. `Ended` follows.
    pub fn reject(
        &mut self,
        now: Instant,
        link: LinkId,
        params: &RejectParams<'_>,
    ) -> Result<(), CallError> {
        self.manager.reject(now, self.cid(link)?, params)
    }

    /// Sends an MRA, which tells the peer that the answer to its request may take `service_timeout`.
    pub fn delay(
        &mut self,
        now: Instant,
        link: LinkId,
        service_timeout: TimeExponent,
    ) -> Result<(), CallError> {
        self.manager.delay(now, self.cid(link)?, service_timeout, &[])
    }

    /// Makes a link of a QP that was connected without this stack's manager. It is up at once, and
    /// `disconnect` only stops it.
    pub fn attach(
        &mut self,
        qpn: Qpn,
        qp_type: QpType,
        attributes: Attributes,
    ) -> Result<LinkId, CallError> {
        let (service, qpn) = (service_of(qp_type)?, self.links.free_qpn(qpn)?);
        crate::values::params::check_mtu(attributes.path_mtu)?;
        let ends = [attributes.path.local_gid(), attributes.path.remote_gid()];
        let link =
            self.links.add(None, blank_info(ends.map(|gid| (gid.ip(), 0).into()), Some(qpn)));
        link.info.was_established = true;
        let id = link.id;
        self.start_qp(id, service, attributes).map(|()| id)
    }

    /// Stops the link's QP, which fails its work, and disconnects. `Ended` follows, unless it has come.
    pub fn disconnect(&mut self, now: Instant, id: LinkId) -> Result<(), CallError> {
        let link = self.links.get(id)?;
        match link.cid {
            Some(cid) => self.manager.disconnect(now, cid, &[])?,
            None if link.info.end.is_none() => self.end(now, id, Outcome::Disconnected),
            None => {}
        }
        let (link, shared) = self.lend(id)?;
        link.stop(shared, "the link was disconnected by us");
        Ok(())
    }

    /// Forgets a link in any state, and rejects or disconnects whatever is under way. Every link needs
    /// this once. Events that are queued for it still come.
    pub fn release(&mut self, now: Instant, id: LinkId) -> Result<(), CallError> {
        if self.links.get(id)?.info.end.is_none() {
            self.end(now, id, Outcome::Cancelled);
        }
        self.links.remove(id);
        Ok(())
    }

    /// Ends every link at once. The manager goes on repeating their DREQs while it has `unanswered_dreqs`.
    pub fn end_all(&mut self, now: Instant) {
        let is_open = |id: &LinkId| self.links.get(*id).is_ok_and(|link| link.info.end.is_none());
        for id in self.links.ids().filter(is_open).collect::<Vec<_>>() {
            self.end(now, id, Outcome::Cancelled);
        }
    }

    /// What is known of a link.
    pub fn link(&self, id: LinkId) -> Result<&LinkInfo, CallError> {
        Ok(&self.links.get(id)?.info)
    }

    fn cid(&self, id: LinkId) -> Result<Cid, CallError> {
        self.links.get(id)?.cid.ok_or(CallError::Invalid("the link has ended"))
    }

    /// A link, and all that its QP shares with the others.
    pub(super) fn lend(&mut self, id: LinkId) -> Result<(&mut Link, Shared<'_, M>), CallError> {
        let Self { links, memory, events, outbox, .. } = self;
        Ok((links.get_mut(id)?, Shared { limits: self.limits, memory, events, outbox }))
    }

    /// Gives a link its QP, with the attributes that the handshake has settled.
    fn bring_up(&mut self, id: LinkId, cid: Cid) -> Result<(), CallError> {
        let of = |stage| self.manager.qp_attrs(cid, stage);
        let (init, rtr, rts) =
            (of(QpStage::Init)?, of(QpStage::ReadyToReceive)?, of(QpStage::ReadyToSend)?);
        // An attribute that the QP's type does not have keeps its default.
        let unset = Attributes::default();
        let attributes = Attributes {
            path: rtr.path.unwrap_or(unset.path),
            path_mtu: rtr.path_mtu.unwrap_or(unset.path_mtu),
            pkey: init.pkey.unwrap_or(unset.pkey),
            dest_qp_num: rtr.dest_qp_num.unwrap_or_default(),
            rq_psn: rtr.rq_psn.unwrap_or_default(),
            sq_psn: rts.sq_psn.unwrap_or_default(),
            max_rd_atomic: rts.max_rd_atomic.unwrap_or_default(),
            max_dest_rd_atomic: rtr.max_dest_rd_atomic.unwrap_or_default(),
            min_rnr_timer: rtr.min_rnr_timer.unwrap_or_default(),
            timeout: rts.timeout.unwrap_or_default(),
            retry_cnt: rts.retry_cnt.unwrap_or_default(),
            rnr_retry: rts.rnr_retry.unwrap_or_default(),
            ..unset
        };
        self.note_offer(id, cid)?;
        self.start_qp(id, service_of(init.qp_type)?, attributes)
    }

    fn note_offer(&mut self, id: LinkId, cid: Cid) -> Result<(), CallError> {
        let (info, of) =
            (&mut self.links.get_mut(id)?.info, |kind| self.manager.get_pdata_of(cid, kind));
        info.pdata = of(Kind::Req)?.or(of(Kind::Rep)?);
        info.attrs = Some(self.manager.flat_qp_attrs(cid)?);
        Ok(())
    }

    fn start_qp(
        &mut self,
        id: LinkId,
        service: Service,
        attributes: Attributes,
    ) -> Result<(), CallError> {
        let (link, shared) = self.lend(id)?;
        let qp =
            link.qp.insert(Qp::new(service, link.info.qpn.expect("a link gets its QPN first")));
        *qp.attributes_mut() = attributes;
        link.with_qp(shared, |qp, host| {
            for state in [State::Init, State::ReadyToReceive, State::ReadyToSend] {
                qp.set_state(state, host);
            }
        });
        Ok(())
    }

    /// Carries out what the manager's events call for.
    pub(super) fn follow_manager(&mut self, now: Instant) {
        while let Some(crate::Event { cid, kind, listener }) = self.manager.poll_event() {
            // A call fails if the peer has given up meanwhile, and `Ended` is then queued already.
            let _ = match (kind, self.links.with_cid(cid), listener) {
                (EventKind::Request, _, Some(listener)) => self.on_request(now, cid, listener),
                (EventKind::Reply, Some(id), _) => self.on_reply(now, id, cid),
                (EventKind::Established, Some(id), _) => self.establish(id),
                (EventKind::Ended(outcome), Some(id), _) => {
                    self.end(now, id, outcome);
                    Ok(())
                }
                // A stack serves no look-ups, and nobody else will answer these.
                (EventKind::Lookup | EventKind::Ended(_), None, _) => {
                    self.manager.destroy(now, cid)
                }
                _ => Ok(()),
            };
        }
    }

    fn on_request(&mut self, now: Instant, cid: Cid, listener: Cid) -> Result<(), CallError> {
        if self.manager.flat_qp_attrs(cid)?.qp_type == QpType::Xrc {
            let refusal = RejectParams::new().reason(RejectReason::INVALID_TRANSPORT_TYPE);
            return self.manager.reject(now, cid, &refusal);
        }
        let link = self.links.add(Some(cid), blank_info(self.manager.addresses(cid)?, None)).id;
        self.events.push_back(Event::Request { link, listener });
        self.note_offer(link, cid)
    }

    fn on_reply(&mut self, now: Instant, id: LinkId, cid: Cid) -> Result<(), CallError> {
        let link = self.links.get_mut(id)?;
        let rep = self.manager.received(cid, Kind::Rep)?.and_then(Mad::get);
        let objection = rep.and_then(|rep| linux::against_reply(link.asked_depth, rep));
        if let Some(objection) = objection.filter(|_| self.judges_as_linux) {
            link.objection = Some(Dropped::Objection(objection).to_string());
            self.note_dropped(Dropped::Objection(objection));
            return self.manager.reject(now, cid, &RejectParams::new());
        }
        self.bring_up(id, cid)?;
        self.manager.confirm(now, cid, &[])
    }

    fn establish(&mut self, id: LinkId) -> Result<(), CallError> {
        if !std::mem::replace(&mut self.links.get_mut(id)?.info.was_established, true) {
            self.events.push_back(Event::Established(id));
        }
        Ok(())
    }

    /// Stops the QP, and only then lets the manager answer a DREQ or send one.
    fn end(&mut self, now: Instant, id: LinkId, outcome: Outcome) {
        // A DREQ that overtakes the RTU proves that the peer's side was up.
        if outcome == Outcome::Disconnected {
            self.establish(id).expect("callers have found the link");
        }
        let link = self.links.get_mut(id).expect("callers have found the link");
        let mut end = End { outcome, why: None, pdata: None, cause: link.objection.take() };
        match link.cid {
            Some(cid) => {
                let unreachable = self.manager.unreachable(cid).ok().flatten();
                end.why = self.manager.disconnect_reason(cid).ok().flatten();
                end.pdata = self.manager.get_pdata_of(cid, Kind::Rej).ok().flatten();
                end.cause = end.cause.or(unreachable.map(|why| why.to_string()));
                self.manager.destroy(now, cid).expect("a link holds its cid until it ends");
            }
            None => end.why = Some(DisconnectReason::ByUs),
        }
        let cause = match end.why {
            Some(why) => format!("the link was disconnected {why}"),
            None => format!("the link has ended: {outcome}"),
        };
        let (link, shared) = self.lend(id).expect("callers have found the link");
        link.stop(shared, &cause);
        link.info.end = Some(end);
        if let Some(qpn) = link.info.qpn {
            self.memory.close_windows(qpn);
        }
        self.links.retire(id);
        self.events.push_back(Event::Ended(id));
    }
}

fn service_of(qp_type: QpType) -> Result<Service, CallError> {
    match qp_type {
        QpType::Rc => Ok(Service::Rc),
        QpType::Uc => Ok(Service::Uc),
        _ => Err(NO_XRC),
    }
}
