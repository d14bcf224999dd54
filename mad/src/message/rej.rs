//! The message that refuses or abandons a connection.

use zerocopy::FromBytes;

use super::{INFO_LEN, TooLong, fill_info, stated_info};
use crate::{
    CommId, FlowLabel, Gid, Guid, Kind, Lid, PKey, QKey, Qpn, RejSubject, RejectReason,
    ServiceLevel,
};

words! {
    ReasonWord {
        #[bits(2)] subject: RejSubject,
        #[bits(6)] __: u8,
        #[bits(7)] ari_len: u8,
        __: bool,
        #[bits(16)] reason: RejectReason,
    }
    ClassWord {
        traffic_class: u8,
        #[bits(4)] service_level: ServiceLevel,
        #[bits(20)] flow_label: FlowLabel,
    }
    QpWord {
        __: u8,
        #[bits(24)] qpn: Qpn,
    }
}

layout! {
    /// REJ: a connection is refused or given up.
    pub struct Rej {
        local_comm_id: CommId,
        remote_comm_id: CommId,
        word: ReasonWord,
        ari: [u8; INFO_LEN],
        pdata: [u8; 148],
    }
}

accessors! {
    Rej {
        /// The sender's name for the connection. When a REQ is rejected, it may be anything.
        local_comm_id, set_local_comm_id: CommId;
        /// The recipient's name for the connection, or 0 when a REQ is withdrawn.
        remote_comm_id, set_remote_comm_id: CommId;
        /// The message that is refused.
        subject, set_subject: RejSubject => word;
        /// Why.
        reason, set_reason: RejectReason => word;
    }
    shown ari, pdata
}

impl Rej {
    /// The additional reject information, as long as the sender says it is.
    pub fn ari(&self) -> &[u8] {
        stated_info(&self.ari, self.word.ari_len())
    }

    /// Sets [`ari`](Self::ari), up to 72 bytes.
    pub fn set_ari(&mut self, ari: &[u8]) -> Result<&mut Self, TooLong> {
        self.word.set_ari_len(fill_info(&mut self.ari, ari, Kind::Rej)?);
        Ok(self)
    }

    /// The adapter that gave up, if the reason is a timeout. As in Linux, the ARI's stated length
    /// is ignored.
    pub fn timed_out_guid(&self) -> Option<Guid> {
        let (guid, _) = Guid::read_from_prefix(&self.ari).ok()?;
        (self.reason() == RejectReason::TIMEOUT).then_some(guid)
    }

    /// Where to ask instead, if the reason is a redirect and the ARI is long enough to say.
    /// A port redirect names only a GID, and leaves the other fields 0.
    pub fn redirect(&self) -> Option<Redirect> {
        match self.reason() {
            RejectReason::CM_REDIRECT => Some(Redirect::read_from_prefix(self.ari()).ok()?.0),
            RejectReason::PORT_REDIRECT => {
                let (gid, _) = Gid::read_from_prefix(self.ari()).ok()?;
                Some(Redirect { gid, ..Redirect::default() })
            }
            _ => None,
        }
    }
}

layout! {
    /// The CM that a REJ points to, from the ClassPortInfo in its ARI.
    pub struct Redirect {
        class_port_info: [u8; 8],
        gid: Gid,
        class: ClassWord,
        lid: Lid,
        pkey: PKey,
        qp: QpWord,
        qkey: QKey,
    }
}

accessors! {
    Redirect {
        /// The port's GID.
        gid, set_gid: Gid;
        /// The port's LID.
        lid, set_lid: Lid;
        /// The traffic class to use.
        traffic_class, set_traffic_class: u8 => class;
        /// The service level to use.
        service_level, set_service_level: ServiceLevel => class;
        /// The flow label to use.
        flow_label, set_flow_label: FlowLabel => class;
        /// The partition to use.
        pkey, set_pkey: PKey;
        /// The QP of that CM.
        qpn, set_qpn: Qpn => qp;
        /// That QP's key.
        qkey, set_qkey: QKey;
    }
}
