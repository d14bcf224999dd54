//! The messages that close a connection.

use crate::{CommId, Qpn};

words! {
    QpWord {
        #[bits(24)] remote_qpn: Qpn,
        __: u8,
    }
}

layout! {
    /// DREQ: a request to disconnect.
    pub struct Dreq {
        local_comm_id: CommId,
        remote_comm_id: CommId,
        qp: QpWord,
        pdata: [u8; 220],
    }
}

accessors! {
    Dreq {
        /// The sender's name for the connection.
        local_comm_id, set_local_comm_id: CommId;
        /// The recipient's name for the connection.
        remote_comm_id, set_remote_comm_id: CommId;
        /// The recipient's QP. With any other, the DREQ is dropped.
        remote_qpn, set_remote_qpn: Qpn => qp;
    }
    shown pdata
}

layout! {
    /// DREP: the answer to a DREQ.
    pub struct Drep {
        local_comm_id: CommId,
        remote_comm_id: CommId,
        pdata: [u8; 224],
    }
}

accessors! {
    Drep {
        /// The sender's name for the connection.
        local_comm_id, set_local_comm_id: CommId;
        /// The recipient's name for the connection.
        remote_comm_id, set_remote_comm_id: CommId;
    }
    shown pdata
}
