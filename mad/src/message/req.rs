//! The message that opens a connection.

use crate::{
    CmRetries, CommId, Guid, Lid, Mtu, PKey, Path, Psn, QKey, Qpn, RetryCount, ServiceId,
    TimeExponent, Value, VendorId,
};

/// The transport service of a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum QpType {
    /// Reliable connected.
    #[default]
    Rc,
    /// Unreliable connected.
    Uc,
    /// Extended reliable connected. The active side is the initiator, the passive side the target.
    Xrc,
}

words! {
    VendorWord {
        __: u8,
        #[bits(24)] ece_vendor: VendorId,
    }
    QpWord {
        #[bits(24)] local_qpn: Qpn,
        responder_resources: u8,
    }
    DepthWord {
        #[bits(24)] _local_eecn: u32,
        initiator_depth: u8,
    }
    ServiceWord {
        #[bits(24)] _remote_eecn: u32,
        #[bits(5)] remote_response_timeout: TimeExponent,
        #[bits(2)] transport_type: u8,
        flow_control: bool,
    }
    PsnWord {
        #[bits(24)] starting_psn: Psn,
        #[bits(5)] local_response_timeout: TimeExponent,
        #[bits(3)] retry_count: RetryCount,
    }
    OptionWord {
        pkey: u16,
        #[bits(4)] mtu: Mtu,
        _rdc_exists: bool,
        #[bits(3)] rnr_retry_count: RetryCount,
        #[bits(4)] max_cm_retries: CmRetries,
        srq: bool,
        #[bits(3)] extended_type: u8,
    }
}

layout! {
    /// REQ: a request to connect.
    pub struct Req {
        local_comm_id: CommId,
        vendor: VendorWord,
        service_id: ServiceId,
        local_ca_guid: Guid,
        reserved: [u8; 4],
        local_qkey: QKey,
        qp: QpWord,
        depth: DepthWord,
        service: ServiceWord,
        psn: PsnWord,
        options: OptionWord,
        primary_path: Path,
        alternate_path: Path,
        pdata: [u8; 92],
    }
}

accessors! {
    Req {
        /// The sender's name for the connection.
        local_comm_id, set_local_comm_id: CommId;
        /// The service asked for.
        service_id, set_service_id: ServiceId;
        /// The sender's adapter. With the QPN, it reveals a stale connection.
        local_ca_guid, set_local_ca_guid: Guid;
        /// Unused by connected QPs.
        local_qkey, set_local_qkey: QKey;
        /// The sender's QP.
        local_qpn, set_local_qpn: Qpn => qp;
        /// The first PSN that the sender expects to receive.
        starting_psn, set_starting_psn: Psn => psn;
        /// How many reads and atomics the sender can serve at once.
        responder_resources, set_responder_resources: u8 => qp;
        /// How many reads and atomics the sender wants to have outstanding.
        initiator_depth, set_initiator_depth: u8 => depth;
        /// How long the recipient may take to answer.
        remote_response_timeout, set_remote_response_timeout: TimeExponent => service;
        /// How long the sender may take to answer.
        local_response_timeout, set_local_response_timeout: TimeExponent => psn;
        /// How often either side repeats a CM message.
        max_cm_retries, set_max_cm_retries: CmRetries => options;
        /// The retry count of both QPs.
        retry_count, set_retry_count: RetryCount => psn;
        /// The RNR retry count of the recipient's QP.
        rnr_retry_count, set_rnr_retry_count: RetryCount => options;
        /// Whether the sender has end-to-end flow control.
        flow_control, set_flow_control: bool => service;
        /// Whether the sender's QP uses a shared receive queue.
        srq, set_srq: bool => options;
        /// The path MTU. It is not negotiated.
        mtu, set_mtu: Mtu => options;
        /// The vendor of the ECE options.
        ece_vendor, set_ece_vendor: VendorId => vendor;
        /// The path of the data.
        primary_path, set_primary_path: Path;
    }
    shown pkey, transport_type, alternate_path, pdata
}

impl QpType {
    /// `RC`, `UC` or `XRC`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Xrc => "XRC",
        }
    }
}

impl Req {
    /// The connection's partition.
    #[inline]
    pub fn pkey(&self) -> PKey {
        PKey::new(self.options.pkey())
    }

    /// Sets [`pkey`](Self::pkey).
    #[inline]
    pub fn set_pkey(&mut self, pkey: PKey) -> &mut Self {
        self.options.set_pkey(pkey.get());
        self
    }

    /// The transport service, or `None` for reliable datagram and for unknown extended types.
    #[inline]
    pub fn qp_type(&self) -> Option<QpType> {
        match (self.service.transport_type(), self.options.extended_type()) {
            (0, _) => Some(QpType::Rc),
            (1, _) => Some(QpType::Uc),
            (3, 1) => Some(QpType::Xrc),
            _ => None,
        }
    }

    /// Sets [`qp_type`](Self::qp_type).
    #[inline]
    pub fn set_qp_type(&mut self, qp_type: QpType) -> &mut Self {
        let (transport, extended) = match qp_type {
            QpType::Rc => (0, 0),
            QpType::Uc => (1, 0),
            QpType::Xrc => (3, 1),
        };
        self.service.set_transport_type(transport);
        self.options.set_extended_type(extended);
        self
    }

    fn transport_type(&self) -> Value<'static> {
        let number = self.service.transport_type();
        let name = match self.qp_type() {
            Some(QpType::Rc) => Some("RC"),
            Some(QpType::Uc) => Some("UC"),
            Some(QpType::Xrc) => Some("XRC"),
            None => (number == 2).then_some("RD"),
        };
        Value::Code(number.into(), name)
    }

    /// The path to fail over to. It is present if its local LID is not 0.
    #[inline]
    pub fn alternate_path(&self) -> Option<Path> {
        (self.alternate_path.local_lid() != Lid::NONE).then_some(self.alternate_path)
    }

    /// Sets [`alternate_path`](Self::alternate_path).
    #[inline]
    pub fn set_alternate_path(&mut self, path: Option<Path>) -> &mut Self {
        self.alternate_path = path.unwrap_or_default();
        self
    }
}
