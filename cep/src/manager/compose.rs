//! Writing the messages that an endpoint sends.

use rdma_mad::{
    Apr, CommId, Drep, Dreq, Kind, Lap, Lid, Mad, Mra, Path, QpType, Rej, RejSubject, RejectReason,
    Rep, Req, Rtu, SidrRep, SidrReq, SidrStatus, TimeExponent,
};

use super::Manager;
use super::endpoint::Endpoint;
use super::table::Direction;
use crate::machine::Send;
use crate::{AcceptParams, AnswerParams, CallError, ConnectParams, LookupParams, Target};

impl Manager {
    /// A REQ, but for what [`address_request`] adds.
    #[inline]
    pub(super) fn compose_req(
        &self,
        target: &Target,
        params: &ConnectParams<'_>,
    ) -> Result<Mad, CallError> {
        if params
            .alternate_path
            .is_some_and(|path| target.route.is_roce() || path.local_lid() == Lid::NONE)
        {
            return Err(CallError::Invalid(
                "a REQ's alternate path must be an InfiniBand path with LIDs",
            ));
        }
        let mut path = self.offered(target.path, params.packet_life);
        path.set_traffic_class(params.traffic_class.unwrap_or(path.traffic_class()));
        let mut req = Req::default();
        req.set_service_id(target.service)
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
                params.alternate_path.map(|path| self.offered(path, params.packet_life)),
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
        let mut mad = Mad::new(0, &req);
        target.write_pdata(mad.set_ece_options(params.ece.options()), params.pdata)?;
        Ok(mad)
    }

    /// `path` with the ACK timeout that the peer's QP needs to reach ours.
    #[inline]
    pub(super) fn offered(&self, mut path: Path, packet_life: TimeExponent) -> Path {
        *path.set_ack_timeout(packet_life.doubled().plus(self.config.ca_ack_delay))
    }

    #[inline]
    pub(super) fn fill_rep(&self, endpoint: &Endpoint, rep: &mut Rep, params: &AcceptParams<'_>) {
        let Some(req) = self.req(endpoint) else { return };
        let depths = self.granted_depths(req, params.initiator_depth, params.responder_resources);
        rep.set_local_ca_guid(self.ca_guid)
            .set_starting_psn(params.psn.unwrap_or(endpoint.local_psn))
            .set_responder_resources(depths.responder_resources)
            .set_target_ack_delay(self.config.ca_ack_delay)
            .set_failover(params.failover)
            .set_rnr_retry_count(params.rnr_retry_count)
            .set_ece_vendor(params.ece.vendor());
        if req.qp_type() == Some(QpType::Xrc) {
            rep.set_xrc_qpn(params.qpn).set_srq(true);
        } else {
            rep.set_local_qpn(params.qpn)
                .set_initiator_depth(depths.initiator_depth)
                .set_flow_control(params.flow_control)
                .set_srq(params.srq);
        }
    }

    /// The message for `send`, with all that the endpoint knows and no private data.
    #[inline(always)]
    pub(super) fn compose(&self, endpoint: &Endpoint, send: Send) -> Mad {
        macro_rules! message {
            ($type:ident $($setters:tt)*) => {
                Mad::new(0, $type::default()
                    .set_local_comm_id(endpoint.local_id)
                    .set_remote_comm_id(endpoint.remote_id)
                    $($setters)*)
            };
        }
        let newest = |wanted: &[Kind]| {
            self.store.newest(endpoint.history, |way, kind| {
                way == Direction::Received && wanted.contains(&kind)
            })
        };
        let (mut mad, answers): (_, &[Kind]) = match send {
            Send::Mra(subject) => {
                let timeout = self.config.service_timeout.unwrap_or(self.config.response_timeout);
                let mra = message!(Mra.set_subject(subject).set_service_timeout(timeout));
                (mra, &[Kind::Req, Kind::Rep, Kind::Lap])
            }
            Send::Rej(subject, reason) => {
                let mut rej = Rej::default();
                rej.set_local_comm_id(endpoint.local_id).set_remote_comm_id(endpoint.remote_id);
                if reason == RejectReason::TIMEOUT {
                    rej.set_ari(&self.ca_guid.get().to_be_bytes()).expect("a GUID fits the ARI");
                }
                (Mad::new(0, rej.set_subject(subject).set_reason(reason)), &[Kind::Req, Kind::Rep])
            }
            Send::Stale => {
                (rej_of_req(0, endpoint.remote_id, RejectReason::STALE_CONNECTION, &[]), &[])
            }
            Send::New(kind) | Send::Again(kind) => match kind {
                Kind::Rep => (message!(Rep), &[Kind::Req]),
                Kind::Rtu => (message!(Rtu), &[Kind::Rep]),
                Kind::Dreq => (message!(Dreq.set_remote_qpn(endpoint.remote_qpn)), &[]),
                Kind::Drep => (message!(Drep), &[Kind::Dreq]),
                Kind::Apr => (message!(Apr), &[Kind::Lap]),
                Kind::Lap => {
                    let timeout = self.config.response_timeout;
                    (
                        message!(
                            Lap.set_remote_qpn(endpoint.remote_qpn)
                                .set_remote_response_timeout(timeout)
                        ),
                        &[],
                    )
                }
                // Requests are only ever repeated from the store, which leaves the SIDR_REP.
                _ => {
                    let service = newest(&[Kind::SidrReq]).and_then(Mad::requested_service);
                    let mut rep = SidrRep::default();
                    rep.set_request_id(endpoint.remote_id).set_status(SidrStatus::REJECTED);
                    (Mad::new(0, rep.set_service_id(service.unwrap_or_default())), &[Kind::SidrReq])
                }
            },
        };
        let tid = newest(answers).map_or_else(|| own_tid(endpoint.local_id, mad.kind()), Mad::tid);
        mad.set_tid(tid);
        mad
    }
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

/// Gives a REQ or a SIDR_REQ the numbers that were drawn for its new endpoint.
#[inline]
pub(super) fn address_request(request: &mut Mad, endpoint: &Endpoint) {
    request.set_tid(own_tid(endpoint.local_id, request.kind()));
    if let Some(req) = request.get_mut::<Req>() {
        req.set_local_comm_id(endpoint.local_id).set_starting_psn(endpoint.local_psn);
    } else if let Some(req) = request.get_mut::<SidrReq>() {
        req.set_request_id(endpoint.local_id);
    }
}

pub(super) fn sidr_req(target: &Target, params: &LookupParams<'_>) -> Result<Mad, CallError> {
    let mut mad =
        Mad::new(0, SidrReq::default().set_service_id(target.service).set_pkey(target.route.pkey));
    target.write_pdata(&mut mad, params.pdata)?;
    Ok(mad)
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

/// A REJ for a REQ that has no endpoint. `ari` is at most a GID.
pub(super) fn rej_of_req(tid: u64, id: CommId, reason: RejectReason, ari: &[u8]) -> Mad {
    let mut rej = Rej::default();
    rej.set_remote_comm_id(id).set_subject(RejSubject::REQ).set_reason(reason);
    Mad::new(tid, rej.set_ari(ari).expect("a GID fits the ARI"))
}

/// A SIDR_REP for a SIDR_REQ that has no endpoint.
pub(super) fn refusal_of_lookup(request: &Mad, status: SidrStatus) -> Mad {
    let mut rep = SidrRep::default();
    rep.set_request_id(request.local_comm_id())
        .set_service_id(request.requested_service().unwrap_or_default());
    Mad::new(request.tid(), rep.set_status(status))
}

/// A DREP for a DREQ that has no endpoint.
pub(super) fn drep_of_unknown(dreq: &Mad) -> Mad {
    let mut drep = Drep::default();
    drep.set_local_comm_id(dreq.remote_comm_id()).set_remote_comm_id(dreq.local_comm_id());
    Mad::new(dreq.tid(), &drep)
}
