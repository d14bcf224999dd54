//! Writing the messages that a CEP sends.

use rdma_mad::{
    Apr, CommId, Drep, Dreq, Kind, Lap, Lid, Mad, Mra, Path, Payload, QpType, Rej, RejSubject,
    RejectReason, Rep, Req, Rtu, ServiceId, SidrRep, SidrReq, SidrStatus, TimeExponent,
};

use super::Manager;
use super::cep::Cep;
use super::table::{Direction, Which};
use crate::cid::Slot;
use crate::machine::Send;
use crate::pdata::Depths;
use crate::{AcceptParams, AnswerParams, CallError, Config, ConnectParams, ResolveParams, Target};

impl Manager {
    /// Drafts a REQ, but for what [`address_request`] adds.
    #[inline]
    pub(super) fn draft_req(
        &mut self,
        target: &Target,
        params: &ConnectParams<'_>,
    ) -> Result<(), CallError> {
        if params
            .alternate_path
            .is_some_and(|path| target.route.is_roce() || path.local_lid() == Lid::NONE)
        {
            return Err(CallError::Invalid(
                "a REQ's alternate path must be an InfiniBand path with LIDs",
            ));
        }
        let mut path = offered(target.path, params.packet_life, &self.config);
        path.set_traffic_class(params.traffic_class.unwrap_or(path.traffic_class()));
        let mad = self.store.draft();
        let req: &mut Req = begin(mad, 0);
        req.set_service_id(target.service_id(ServiceId::tcp))
            .set_local_ca_guid(self.ca_guid)
            .set_local_qpn(params.qpn)
            .set_qp_type(params.qp_type)
            .set_initiator_depth(params.initiator_depth.unwrap_or(self.config.read_depth))
            .set_remote_response_timeout(self.config.response_timeout)
            .set_local_response_timeout(self.config.response_timeout)
            .set_max_cm_retries(self.config.max_cm_retries)
            .set_flow_control(params.flow_control)
            .set_pkey(target.route.pkey)
            .set_mtu(params.mtu)
            .set_ece_vendor(params.ece.vendor())
            .set_primary_path(path)
            .set_alternate_path(
                params.alternate_path.map(|path| offered(path, params.packet_life, &self.config)),
            );
        // An XRC initiator only sends, and its target has no retries to be told of.
        if params.qp_type != QpType::Xrc {
            req.set_responder_resources(
                params.responder_resources.unwrap_or(self.config.read_depth),
            )
            .set_retry_count(params.retry_count)
            .set_rnr_retry_count(params.rnr_retry_count)
            .set_srq(params.srq);
        }
        Ok(target.write_pdata(mad.set_ece_options(params.ece.options()), params.pdata)?)
    }

    /// Drafts the message for `send`, with all that the CEP knows and no private data.
    #[inline(always)]
    pub(super) fn compose(&mut self, slot: Slot, send: Send) -> &mut Mad {
        let (cep, config) = (&self.ceps[slot as usize], &self.config);
        let answers = match send.kind() {
            Kind::Mra => const { received(&[Kind::Req, Kind::Rep, Kind::Lap]) },
            Kind::Rej | Kind::Rep | Kind::Rtu => const { received(&[Kind::Req, Kind::Rep]) },
            Kind::Drep => const { received(&[Kind::Dreq]) },
            Kind::Apr => const { received(&[Kind::Lap]) },
            Kind::SidrRep => const { received(&[Kind::SidrReq]) },
            _ => Which::NONE,
        };
        let answered = self.store.newest(cep.history, answers);
        let tid = answered.map_or_else(|| own_tid(cep.local_id, send.kind()), Mad::tid);
        let service = answered.and_then(Mad::requested_service).unwrap_or_default();

        let mad = self.store.draft();
        macro_rules! message {
            ($type:ident) => {
                begin::<$type>(mad, tid)
                    .set_local_comm_id(cep.local_id)
                    .set_remote_comm_id(cep.remote_id)
            };
        }
        match send {
            Send::Mra(subject) => {
                let timeout = config.service_timeout.unwrap_or(config.response_timeout);
                message!(Mra).set_subject(subject).set_service_timeout(timeout);
            }
            Send::Rej(subject, reason) => {
                let rej = message!(Rej).set_subject(subject).set_reason(reason);
                if reason == RejectReason::TIMEOUT {
                    rej.set_ari(&self.ca_guid.get().to_be_bytes()).expect("a GUID fits the ARI");
                }
            }
            Send::Stale => {
                *mad = rej_of_req(tid, cep.remote_id, RejectReason::STALE_CONNECTION, &[])
            }
            Send::New(kind) | Send::Again(kind) => match kind {
                Kind::Rep => {
                    _ = message!(Rep)
                        .set_local_ca_guid(self.ca_guid)
                        .set_starting_psn(cep.local_psn)
                        .set_target_ack_delay(config.ca_ack_delay)
                }
                Kind::Rtu => _ = message!(Rtu),
                Kind::Dreq => _ = message!(Dreq).set_remote_qpn(cep.remote_qpn),
                Kind::Drep => _ = message!(Drep),
                Kind::Apr => _ = message!(Apr),
                Kind::Lap => {
                    message!(Lap)
                        .set_remote_qpn(cep.remote_qpn)
                        .set_remote_response_timeout(config.response_timeout);
                }
                // Requests are only ever repeated from the store, which leaves the SIDR_REP.
                _ => {
                    begin::<SidrRep>(mad, tid)
                        .set_request_id(cep.remote_id)
                        .set_status(SidrStatus::REJECTED)
                        .set_service_id(service);
                }
            },
        }
        mad
    }
}

const fn received(kinds: &[Kind]) -> Which {
    Which::any_of(Direction::Received, kinds)
}

/// Makes `mad` an empty `P`, where it lies.
#[inline(always)]
fn begin<P: Payload + Default>(mad: &mut Mad, tid: u64) -> &mut P {
    *mad = Mad::new(tid, &P::default());
    mad.get_mut().expect("it was just made a `P`")
}

/// `path` with the ACK timeout that the peer's QP needs to reach ours.
#[inline]
pub(super) fn offered(mut path: Path, packet_life: TimeExponent, config: &Config) -> Path {
    *path.set_ack_timeout(packet_life.doubled().plus(config.ca_ack_delay))
}

/// `xrc` is whether the REQ was for XRC, and `depths` are those granted.
#[inline]
pub(super) fn fill_rep(
    mad: &mut Mad,
    params: &AcceptParams<'_>,
    xrc: bool,
    depths: Depths,
) -> Result<(), CallError> {
    mad.set_pdata(params.pdata)?.set_ece_options(params.ece.options());
    let Some(rep) = mad.get_mut::<Rep>() else { return Ok(()) };
    rep.set_starting_psn(params.psn.unwrap_or(rep.starting_psn()))
        .set_responder_resources(depths.responder_resources)
        .set_failover(params.failover)
        .set_rnr_retry_count(params.rnr_retry_count)
        .set_ece_vendor(params.ece.vendor());
    if xrc {
        rep.set_xrc_qpn(params.qpn).set_srq(true);
    } else {
        rep.set_local_qpn(params.qpn)
            .set_initiator_depth(depths.initiator_depth)
            .set_flow_control(params.flow_control)
            .set_srq(params.srq);
    }
    Ok(())
}

/// umad refuses a MAD while another with the same low 32 bits of TID is in flight, and an RTU is
/// often followed at once by a DREQ. So each transaction of a connection has a TID of its own.
#[inline]
fn own_tid(id: CommId, kind: Kind) -> u64 {
    let transaction = match kind {
        Kind::Dreq => 1,
        Kind::Lap => 2,
        _ => 0,
    };
    u64::from(id.get() ^ transaction << 30)
}

/// Gives a REQ or a SIDR_REQ the numbers that were drawn for its new CEP.
#[inline]
pub(super) fn address_request(request: &mut Mad, cep: &Cep) {
    request.set_tid(own_tid(cep.local_id, request.kind()));
    if let Some(req) = request.get_mut::<Req>() {
        req.set_local_comm_id(cep.local_id).set_starting_psn(cep.local_psn);
    } else if let Some(req) = request.get_mut::<SidrReq>() {
        req.set_request_id(cep.local_id);
    }
}

pub(super) fn draft_sidr_req(
    mad: &mut Mad,
    target: &Target,
    params: &ResolveParams<'_>,
) -> Result<(), CallError> {
    begin::<SidrReq>(mad, 0)
        .set_service_id(target.service_id(ServiceId::udp))
        .set_pkey(target.route.pkey);
    Ok(target.write_pdata(mad, params.pdata)?)
}

pub(super) fn fill_sidr_rep(mad: &mut Mad, params: &AnswerParams<'_>) -> Result<(), CallError> {
    mad.set_pdata(params.pdata)?.set_ece_options(params.ece.options());
    if let Some(rep) = mad.get_mut::<SidrRep>() {
        rep.set_status(params.status)
            .set_qpn(params.qpn)
            .set_qkey(params.qkey)
            .set_ece_vendor(params.ece.vendor())
            .set_info(params.info)?;
    }
    Ok(())
}

/// A REJ for a REQ that has no CEP. `ari` is at most a GID.
pub(super) fn rej_of_req(tid: u64, id: CommId, reason: RejectReason, ari: &[u8]) -> Mad {
    let mut rej = Rej::default();
    rej.set_remote_comm_id(id).set_subject(RejSubject::REQ).set_reason(reason);
    Mad::new(tid, rej.set_ari(ari).expect("a GID fits the ARI"))
}

/// A SIDR_REP for a SIDR_REQ that has no CEP.
pub(super) fn refusal_of_lookup(request: &Mad, status: SidrStatus) -> Mad {
    let mut rep = SidrRep::default();
    rep.set_request_id(request.local_comm_id())
        .set_service_id(request.requested_service().unwrap_or_default());
    Mad::new(request.tid(), rep.set_status(status))
}

/// A DREP for a DREQ that has no CEP.
pub(super) fn drep_of_unknown(dreq: &Mad) -> Mad {
    let mut drep = Drep::default();
    drep.set_local_comm_id(dreq.remote_comm_id()).set_remote_comm_id(dreq.local_comm_id());
    Mad::new(dreq.tid(), &drep)
}
