//! What kind a QP is, which state it is in, and how it is set up.

use rdma_mad::{Mtu, PKey, Path, Psn, QKey, Qpn, RetryCount, RnrTimer, TimeExponent};

/// A transport service. Its number is the high bits of its opcodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// Reliable and connected.
    Rc = 0x00,
    /// Unreliable and connected.
    Uc = 0x20,
    /// Unreliable datagrams.
    Ud = 0x60,
}

/// `enum ibv_qp_state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It holds no work.
    Reset = 0,
    /// Receives may be posted, but packets are dropped.
    Init = 1,
    /// It answers requests.
    ReadyToReceive = 2,
    /// It sends too.
    ReadyToSend = 3,
    /// It finishes the requests that it has begun, and begins no more.
    SendQueueDrain = 4,
    /// All its work is flushed.
    Error = 6,
}

/// The names are those of `ibv_qp_attr`. The PSNs take effect with the state that first uses them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of verbs")]
pub struct Attributes {
    pub path: Path,
    pub path_mtu: Mtu,
    pub pkey: PKey,
    pub qkey: QKey,
    pub dest_qp_num: Qpn,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: RnrTimer,
    /// 0 waits for ever.
    pub timeout: TimeExponent,
    pub retry_cnt: RetryCount,
    /// 7 retries for ever.
    pub rnr_retry: RetryCount,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            path: Path::default(),
            path_mtu: Mtu::BYTES_256,
            pkey: PKey::DEFAULT,
            qkey: QKey::default(),
            dest_qp_num: Qpn::default(),
            rq_psn: Psn::default(),
            sq_psn: Psn::default(),
            max_rd_atomic: 0,
            max_dest_rd_atomic: 0,
            min_rnr_timer: RnrTimer::default(),
            timeout: TimeExponent::default(),
            retry_cnt: RetryCount::default(),
            rnr_retry: RetryCount::default(),
        }
    }
}

/// What both halves know of their QP.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Setting {
    pub(crate) service: Service,
    pub(crate) qpn: Qpn,
    /// The path MTU in bytes, as it was when the QP became ready to receive.
    pub(crate) mtu: u32,
    pub(crate) attributes: Attributes,
}

/// A half has met an error that ends the QP, and has completed the work that caused it.
pub(crate) struct Broken;
