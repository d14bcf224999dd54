//! Writing the messages that a CEP sends.
//!
//! [`Cep::compose`] writes what the CEP knows, and a `fill_` function adds what the application
//! gave. The last functions here answer messages that have no CEP.

use rdma_mad::{
    Apr, AprStatus, CommId, Drep, Dreq, Kind, Lap, Mad, Mra, Mtu, Path, Payload, QpType, Rej,
    RejSubject, RejectReason, Rep, Req, Route, Rtu, ServiceId, SidrRep, SidrReq, SidrStatus,
    TimeExponent,
};

use super::history::{Direction, MessageStore};
use super::machine::Outgoing;
use super::record::{Cep, Settings};
use crate::values::pdata::Depths;
use crate::values::target::on_infiniband;
use crate::{
    AcceptParams, AnswerParams, CallError, Config, ConnectParams, RejectParams, ResolveParams,
    Target, rdma_cm,
};

impl Cep {
    /// The message as the application wrote it, if it did.
    pub(crate) fn written<'a>(
        &self,
        messages: &'a MessageStore,
        message: Outgoing,
    ) -> Option<&'a Mad> {
        let kept = messages.newest(&self.history, Direction::Sent, &[message.kind()])?;
        match message {
            Outgoing::Mra(subject) => {
                (kept.get().map(Mra::subject) == Some(subject)).then_some(kept)
            }
            _ => Some(kept),
        }
    }

    /// The received message that `message` answers, unless it begins a transaction.
    pub(crate) fn answered_by<'a>(
        &self,
        messages: &'a MessageStore,
        message: Outgoing,
    ) -> Option<&'a Mad> {
        let kinds: &[Kind] = match message {
            Outgoing::Req | Outgoing::SidrReq | Outgoing::Dreq | Outgoing::Lap => return None,
            Outgoing::Mra(_) => &[Kind::Req, Kind::Rep, Kind::Lap],
            Outgoing::Rej(..) | Outgoing::StaleRej | Outgoing::Rep | Outgoing::Rtu => {
                &[Kind::Req, Kind::Rep]
            }
            Outgoing::Drep => &[Kind::Dreq],
            Outgoing::SidrRep => &[Kind::SidrReq],
            Outgoing::Apr => &[Kind::Lap],
        };
        messages.newest(&self.history, Direction::Received, kinds)
    }

    /// The message with all that the CEP knows, and no private data.
    #[inline]
    pub(crate) fn compose(
        &self,
        message: Outgoing,
        answered: Option<&Mad>,
        Settings { config, ca_guid }: &Settings,
    ) -> Mad {
        let tid = answered.map_or_else(|| self.own_tid(message), Mad::tid);
        // Each message is written where it will lie, since a MAD is large to move.
        let mut mad;
        macro_rules! blank {
            ($type:ident) => {{
                mad = Mad::new(tid, &$type::default());
                payload::<$type>(&mut mad)
            }};
        }
        macro_rules! addressed {
            ($type:ident) => {
                blank!($type).set_local_comm_id(self.local_id).set_remote_comm_id(self.remote_id)
            };
        }
        match message {
            Outgoing::Req => {
                blank!(Req)
                    .set_local_comm_id(self.local_id)
                    .set_local_ca_guid(*ca_guid)
                    .set_local_qpn(self.local_qpn)
                    .set_starting_psn(self.local_psn)
                    .set_remote_response_timeout(config.response_timeout)
                    .set_local_response_timeout(config.response_timeout)
                    .set_max_cm_retries(config.max_cm_retries);
            }
            Outgoing::Mra(subject) => {
                let timeout = config.service_timeout.unwrap_or(config.response_timeout);
                addressed!(Mra).set_subject(subject).set_service_timeout(timeout);
            }
            Outgoing::Rej(subject, reason) => {
                let rej = addressed!(Rej).set_subject(subject).set_reason(reason);
                if reason == RejectReason::TIMEOUT {
                    rej.set_ari(&ca_guid.get().to_be_bytes()).expect("a GUID fits the ARI");
                }
            }
            Outgoing::StaleRej => {
                mad = rej_of_req(tid, self.remote_id, RejectReason::STALE_CONNECTION, &[]);
            }
            Outgoing::Rep => {
                addressed!(Rep)
                    .set_local_ca_guid(*ca_guid)
                    .set_starting_psn(self.local_psn)
                    .set_target_ack_delay(config.ca_ack_delay);
            }
            Outgoing::Rtu => _ = addressed!(Rtu),
            Outgoing::Dreq => _ = addressed!(Dreq).set_remote_qpn(self.remote_qpn),
            Outgoing::Drep => _ = addressed!(Drep),
            Outgoing::SidrReq => {
                _ = blank!(SidrReq).set_request_id(self.local_id).set_pkey(self.route.pkey)
            }
            Outgoing::SidrRep => {
                let service = answered.and_then(Mad::requested_service).unwrap_or_default();
                mad = sidr_rep(tid, self.remote_id, service, SidrStatus::REJECTED);
            }
            Outgoing::Lap => {
                addressed!(Lap)
                    .set_remote_qpn(self.remote_qpn)
                    .set_remote_response_timeout(config.response_timeout);
            }
            Outgoing::Apr => _ = addressed!(Apr),
        }
        mad
    }

    /// Each transaction of a connection has a TID of its own: the comm ID, with some bits flipped.
    /// umad refuses a MAD while another with the same low 32 bits of TID is in flight, and an RTU
    /// is often followed at once by a DREQ.
    fn own_tid(&self, message: Outgoing) -> u64 {
        let transaction = match message {
            Outgoing::Dreq => DREQ_TRANSACTION,
            Outgoing::Lap => {
                FIRST_LAP_TRANSACTION ^ self.alternate.as_ref().map_or(0, |paths| paths.proposals)
            }
            _ => 0,
        };
        (self.local_id.get() ^ transaction).into()
    }
}

const DREQ_TRANSACTION: u32 = 0x4000_0000;
const FIRST_LAP_TRANSACTION: u32 = 0x8000_0000;

/// Which of our proposals, counting from 0, had this TID. A umad peer echoes only the low half.
pub(crate) fn proposal_of(local_id: CommId, tid: u64) -> u32 {
    tid as u32 ^ local_id.get() ^ FIRST_LAP_TRANSACTION
}

/// The payload of a message that was composed as a `P`.
fn payload<P: Payload>(mad: &mut Mad) -> &mut P {
    mad.get_mut().expect("a call fills the kind of message that its step sends")
}

/// `path` with the ACK timeout that the peer's QP needs to reach ours.
pub(crate) fn offered(mut path: Path, packet_life: TimeExponent, config: &Config) -> Path {
    *path.set_ack_timeout(packet_life.doubled().plus(config.ca_ack_delay))
}

pub(crate) fn fill_pdata(mad: &mut Mad, pdata: &[u8]) -> Result<(), CallError> {
    mad.set_pdata(pdata)?;
    Ok(())
}

/// Writes what a REQ says of the way to `target`. `mtu` is the largest that the application wants.
#[inline]
pub(crate) fn address_req(
    req: &mut Req,
    target: &Target,
    mtu: Option<Mtu>,
    packet_life: TimeExponent,
    config: &Config,
) {
    let mtu = mtu.unwrap_or(target.mtu);
    req.set_primary_path(offered(target.path, packet_life, config))
        .set_mtu(target.route.max_mtu.map_or(mtu, |max| max.min(mtu)))
        .set_pkey(target.route.pkey);
}

pub(crate) fn fill_req(
    mad: &mut Mad,
    target: &Target,
    params: &ConnectParams<'_>,
    config: &Config,
) -> Result<(), CallError> {
    let (req, life) = (payload::<Req>(mad), params.packet_life.unwrap_or(target.packet_life));
    address_req(req, target, params.mtu, life, config);
    if let Some(class) = params.traffic_class {
        req.set_primary_path(*req.primary_path().set_traffic_class(class));
    }
    if let Some(level) = params.service_level {
        req.set_primary_path(*req.primary_path().set_service_level(level));
    }
    if let Some(timeout) = params.ack_timeout {
        req.set_primary_path(*req.primary_path().set_ack_timeout(timeout));
    }
    let alternate = params.alternate_path.map(|path| offered(on_infiniband(path), life, config));
    req.set_service_id(target.service_id(rdma_cm::port_space(params.qp_type)))
        .set_qp_type(params.qp_type)
        .set_initiator_depth(params.initiator_depth.unwrap_or(config.read_depth))
        .set_flow_control(params.flow_control)
        .set_ece_vendor(params.ece.vendor())
        .set_alternate_path(alternate);
    // An XRC initiator only sends, and its target has no retries to be told of.
    if params.qp_type != QpType::Xrc {
        req.set_responder_resources(params.responder_resources.unwrap_or(config.read_depth))
            .set_retry_count(params.retry_count)
            .set_rnr_retry_count(params.rnr_retry_count)
            .set_srq(params.srq);
    }
    Ok(target.write_pdata(mad.set_ece_options(params.ece.options()), params.pdata)?)
}

/// `xrc` is whether the REQ was for XRC, and `depths` are those granted.
pub(crate) fn fill_rep(
    mad: &mut Mad,
    params: &AcceptParams<'_>,
    xrc: bool,
    depths: Depths,
) -> Result<(), CallError> {
    let rep = payload::<Rep>(mad.set_pdata(params.pdata)?.set_ece_options(params.ece.options()));
    rep.set_starting_psn(params.psn.unwrap_or(rep.starting_psn()))
        .set_responder_resources(depths.responder_resources)
        .set_initiator_depth(depths.initiator_depth)
        .set_failover(params.failover)
        .set_rnr_retry_count(params.rnr_retry_count)
        .set_ece_vendor(params.ece.vendor());
    if xrc {
        rep.set_xrc_qpn(params.qpn).set_srq(true);
    } else {
        rep.set_local_qpn(params.qpn).set_flow_control(params.flow_control).set_srq(params.srq);
    }
    Ok(())
}

pub(crate) fn fill_rej(mad: &mut Mad, params: &RejectParams<'_>) -> Result<(), CallError> {
    let rej = payload::<Rej>(mad.set_pdata(params.pdata)?);
    if rej.reason() != RejectReason::TIMEOUT {
        rej.set_ari(params.ari)?;
    }
    Ok(())
}

pub(crate) fn fill_mra(
    mad: &mut Mad,
    timeout: TimeExponent,
    pdata: &[u8],
) -> Result<(), CallError> {
    payload::<Mra>(mad.set_pdata(pdata)?).set_service_timeout(timeout);
    Ok(())
}

pub(crate) fn fill_lap(mad: &mut Mad, path: Path, pdata: &[u8]) -> Result<(), CallError> {
    payload::<Lap>(mad.set_pdata(pdata)?).set_alternate_path(path);
    Ok(())
}

pub(crate) fn fill_apr(mad: &mut Mad, status: AprStatus, pdata: &[u8]) -> Result<(), CallError> {
    payload::<Apr>(mad.set_pdata(pdata)?).set_status(status);
    Ok(())
}

pub(crate) fn fill_sidr_req(
    mad: &mut Mad,
    target: &Target,
    params: &ResolveParams<'_>,
) -> Result<(), CallError> {
    payload::<SidrReq>(mad).set_service_id(target.service_id(ServiceId::udp));
    Ok(target.write_pdata(mad, params.pdata)?)
}

pub(crate) fn fill_sidr_rep(mad: &mut Mad, params: &AnswerParams<'_>) -> Result<(), CallError> {
    payload::<SidrRep>(mad.set_pdata(params.pdata)?.set_ece_options(params.ece.options()))
        .set_status(params.status)
        .set_qpn(params.qpn)
        .set_qkey(params.qkey)
        .set_ece_vendor(params.ece.vendor())
        .set_info(params.info)?;
    Ok(())
}

/// The refusal of a REQ or a SIDR_REQ that gets no CEP. It came to the GID of `route`.
pub(crate) fn refusal_of(request: &Mad, route: &Route, reason: RejectReason) -> Mad {
    let (tid, id) = (request.tid(), request.local_comm_id());
    let service = request.requested_service().unwrap_or_default();
    match (request.kind(), reason) {
        (Kind::Req, RejectReason::INVALID_GID | RejectReason::INVALID_ALT_GID) => {
            rej_of_req(tid, id, reason, &route.local_gid.octets())
        }
        (Kind::Req, RejectReason::INVALID_MTU) => {
            // The ARI's first four bits are an MTU that would do.
            rej_of_req(tid, id, reason, &[route.max_mtu.unwrap_or(Mtu::BYTES_4096).get() << 4])
        }
        (Kind::Req, _) => rej_of_req(tid, id, reason, &[]),
        (_, RejectReason::INVALID_SERVICE_ID) => {
            sidr_rep(tid, id, service, SidrStatus::UNSUPPORTED_SERVICE)
        }
        _ => sidr_rep(tid, id, service, SidrStatus::REJECTED),
    }
}

fn rej_of_req(tid: u64, id: CommId, reason: RejectReason, ari: &[u8]) -> Mad {
    let mut rej = Rej::default();
    rej.set_remote_comm_id(id).set_subject(RejSubject::REQ).set_reason(reason);
    Mad::new(tid, rej.set_ari(ari).expect("a GID fits the ARI"))
}

fn sidr_rep(tid: u64, id: CommId, service: ServiceId, status: SidrStatus) -> Mad {
    Mad::new(tid, SidrRep::default().set_request_id(id).set_service_id(service).set_status(status))
}

/// The DREP for a DREQ that has no CEP.
pub(crate) fn drep_of_unknown(dreq: &Mad) -> Mad {
    let mut drep = Drep::default();
    drep.set_local_comm_id(dreq.remote_comm_id()).set_remote_comm_id(dreq.local_comm_id());
    Mad::new(dreq.tid(), &drep)
}
