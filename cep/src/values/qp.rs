//! The attributes that bring a QP up.

use rdma_mad::{Mtu, PKey, Path, Psn, QpType, Qpn, RetryCount, RnrTimer, TimeExponent};

use super::pdata::Depths;
use crate::{CallError, State};

/// A step in bringing a QP up.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpStage {
    /// To INIT.
    Init,
    /// To RTR.
    ReadyToReceive,
    /// To RTS.
    ReadyToSend,
    /// From RTS to RTS, loading and arming the alternate path that a LAP agreed.
    Rearm,
}

/// The attributes of one [`QpStage`], named as in `ibv_qp_attr`. Those that the stage does not set
/// are `None`, as they would be missing from the mask of `rdma_init_qp_attr`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpAttrs {
    /// The step that they are for.
    pub stage: QpStage,
    /// The transport service.
    pub qp_type: QpType,
    /// INIT: the partition.
    pub pkey: Option<PKey>,
    /// INIT: whether to allow remote reads and atomics. Remote writes are always allowed.
    pub remote_reads: Option<bool>,
    /// RTR: the address vector.
    pub path: Option<Path>,
    /// RTR: the path MTU.
    pub path_mtu: Option<Mtu>,
    /// RTR: the peer's QP.
    pub dest_qp_num: Option<Qpn>,
    /// RTR: the first PSN to expect.
    pub rq_psn: Option<Psn>,
    /// RTR: the reads and atomics to serve at once.
    pub max_dest_rd_atomic: Option<u8>,
    /// RTR: the wait that our RNR NAKs ask for.
    pub min_rnr_timer: Option<RnrTimer>,
    /// RTR and rearm: the path to fail over to, with its own ACK timeout.
    pub alt_path: Option<Path>,
    /// With an alternate path: its partition.
    pub alt_pkey: Option<PKey>,
    /// RTS: the first PSN to send.
    pub sq_psn: Option<Psn>,
    /// RTS: the reads and atomics to have outstanding.
    pub max_rd_atomic: Option<u8>,
    /// RTS: how often to repeat a packet.
    pub retry_cnt: Option<RetryCount>,
    /// RTS: how often to repeat after an RNR NAK.
    pub rnr_retry: Option<RetryCount>,
    /// RTS: the ACK timeout.
    pub timeout: Option<TimeExponent>,
    /// RTS and rearm: whether to arm path migration.
    pub rearm: bool,
}

/// All that a handshake settles about our QP.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Negotiated {
    pub(crate) qp_type: QpType,
    pub(crate) active: bool,
    pub(crate) pkey: PKey,
    pub(crate) path: Path,
    pub(crate) alternate_path: Option<Path>,
    pub(crate) mtu: Mtu,
    pub(crate) remote_qpn: Qpn,
    pub(crate) receive_psn: Psn,
    pub(crate) send_psn: Psn,
    pub(crate) depths: Depths,
    pub(crate) min_rnr_timer: RnrTimer,
    pub(crate) retry_count: RetryCount,
    pub(crate) rnr_retry_count: RetryCount,
}

impl Negotiated {
    /// `peer_is_known` is whether the peer's REQ or REP has come.
    pub(crate) fn attrs(
        &self,
        stage: QpStage,
        state: State,
        peer_is_known: bool,
    ) -> Result<QpAttrs, CallError> {
        if stage != QpStage::Init && !peer_is_known {
            return Err(no_attrs(state, "only those of INIT are known before the reply"));
        }
        if stage == QpStage::Rearm && self.alternate_path.is_none() {
            return Err(no_attrs(state, "there is no alternate path to arm"));
        }
        let [init, rtr, rts, rearm] =
            [QpStage::Init, QpStage::ReadyToReceive, QpStage::ReadyToSend, QpStage::Rearm]
                .map(|each| each == stage);
        let reliable = self.qp_type != QpType::Uc;
        // An XRC initiator only requests, and its target only responds.
        let both_ways = self.qp_type == QpType::Rc;
        let responds = both_ways || (reliable && !self.active);
        let requests = both_ways || (reliable && self.active);
        Ok(QpAttrs {
            stage,
            qp_type: self.qp_type,
            pkey: init.then_some(self.pkey),
            remote_reads: init.then_some(self.depths.responder_resources != 0),
            path: rtr.then_some(self.path),
            path_mtu: rtr.then_some(self.mtu),
            dest_qp_num: rtr.then_some(self.remote_qpn),
            rq_psn: rtr.then_some(self.receive_psn),
            max_dest_rd_atomic: (rtr && responds).then_some(self.depths.responder_resources),
            min_rnr_timer: (rtr && responds).then_some(self.min_rnr_timer),
            alt_path: self.alternate_path.filter(|_| rtr || rearm),
            alt_pkey: self.alternate_path.filter(|_| rtr || rearm).map(|_| self.pkey),
            sq_psn: rts.then_some(self.send_psn),
            max_rd_atomic: (rts && requests).then_some(self.depths.initiator_depth),
            retry_cnt: (rts && requests).then_some(self.retry_count),
            rnr_retry: (rts && requests).then_some(self.rnr_retry_count),
            timeout: (rts && reliable).then_some(self.path.ack_timeout()),
            rearm: (rts || rearm) && self.alternate_path.is_some(),
        })
    }
}

pub(crate) fn no_attrs(state: State, remedy: &'static str) -> CallError {
    CallError::WrongState { call: "give QP attributes", state, remedy }
}
