//! The messages that carry a handshake forward.

use crate::{
    CommId, Failover, Guid, MraSubject, Psn, QKey, Qpn, RetryCount, TimeExponent, VendorId,
};

// The ECE vendor was fitted into the three reserved bytes that follow the 24-bit fields.
words! {
    QpWord {
        #[bits(24)] local_qpn: Qpn,
        vendor_high: u8,
    }
    EecWord {
        #[bits(24)] xrc_qpn: Qpn,
        vendor_middle: u8,
    }
    PsnWord {
        #[bits(24)] starting_psn: Psn,
        vendor_low: u8,
    }
    OptionWord {
        responder_resources: u8,
        initiator_depth: u8,
        #[bits(5)] target_ack_delay: TimeExponent,
        #[bits(2)] failover: Failover,
        flow_control: bool,
        #[bits(3)] rnr_retry_count: RetryCount,
        srq: bool,
        #[bits(4)] __: u8,
    }
    MraWord {
        #[bits(2)] subject: MraSubject,
        #[bits(6)] __: u8,
        #[bits(5)] service_timeout: TimeExponent,
        #[bits(3)] __: u8,
        _start_of_pdata: u16,
    }
}

layout! {
    /// REP: the passive side accepts a REQ.
    pub struct Rep {
        local_comm_id: CommId,
        remote_comm_id: CommId,
        local_qkey: QKey,
        qp: QpWord,
        eec: EecWord,
        psn: PsnWord,
        options: OptionWord,
        local_ca_guid: Guid,
        pdata: [u8; 196],
    }
}

accessors! {
    Rep {
        /// The sender's name for the connection.
        local_comm_id, set_local_comm_id: CommId;
        /// The recipient's name for the connection.
        remote_comm_id, set_remote_comm_id: CommId;
        /// The sender's adapter.
        local_ca_guid, set_local_ca_guid: Guid;
        /// Unused by connected QPs.
        local_qkey, set_local_qkey: QKey;
        /// The sender's QP, or 0 for XRC.
        local_qpn, set_local_qpn: Qpn => qp;
        /// The sender's QP for XRC, which travels in the EE context field.
        xrc_qpn, set_xrc_qpn: Qpn => eec;
        /// The first PSN that the sender expects to receive.
        starting_psn, set_starting_psn: Psn => psn;
        /// How many reads and atomics the sender will serve at once.
        responder_resources, set_responder_resources: u8 => options;
        /// How many reads and atomics the sender will have outstanding.
        initiator_depth, set_initiator_depth: u8 => options;
        /// How long the sender's adapter may take to acknowledge a packet.
        target_ack_delay, set_target_ack_delay: TimeExponent => options;
        /// Whether the sender took the alternate path.
        failover, set_failover: Failover => options;
        /// Whether the sender has end-to-end flow control.
        flow_control, set_flow_control: bool => options;
        /// The RNR retry count of the recipient's QP.
        rnr_retry_count, set_rnr_retry_count: RetryCount => options;
        /// Whether the sender's QP uses a shared receive queue.
        srq, set_srq: bool => options;
    }
    shown ece_vendor, pdata
}

impl Rep {
    /// The vendor of the ECE options.
    #[inline]
    pub fn ece_vendor(&self) -> VendorId {
        let bytes = [0, self.qp.vendor_high(), self.eec.vendor_middle(), self.psn.vendor_low()];
        VendorId::masked(u32::from_be_bytes(bytes))
    }

    /// Sets [`ece_vendor`](Self::ece_vendor).
    #[inline]
    pub fn set_ece_vendor(&mut self, vendor: VendorId) -> &mut Self {
        let [_, high, middle, low] = vendor.get().to_be_bytes();
        self.qp.set_vendor_high(high);
        self.eec.set_vendor_middle(middle);
        self.psn.set_vendor_low(low);
        self
    }
}

layout! {
    /// RTU: the active side confirms a REP.
    pub struct Rtu {
        local_comm_id: CommId,
        remote_comm_id: CommId,
        pdata: [u8; 224],
    }
}

accessors! {
    Rtu {
        /// The sender's name for the connection.
        local_comm_id, set_local_comm_id: CommId;
        /// The recipient's name for the connection.
        remote_comm_id, set_remote_comm_id: CommId;
    }
    shown pdata
}

layout! {
    /// MRA: a REQ, REP or LAP arrived, and its answer will take longer.
    pub struct Mra {
        local_comm_id: CommId,
        remote_comm_id: CommId,
        word: MraWord,
        rest_of_pdata: [u8; 220],
    }
}

accessors! {
    Mra {
        /// The sender's name for the connection.
        local_comm_id, set_local_comm_id: CommId;
        /// The recipient's name for the connection.
        remote_comm_id, set_remote_comm_id: CommId;
        /// The message that arrived.
        subject, set_subject: MraSubject => word;
        /// How long the answer may take.
        service_timeout, set_service_timeout: TimeExponent => word;
    }
    shown pdata
}
