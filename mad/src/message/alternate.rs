//! The messages that load an alternate path into a live connection.

use super::{INFO_LEN, TooLong, fill_info, stated_info};
use crate::{
    AprStatus, CommId, FlowLabel, Gid, Kind, Lid, PacketRate, Path, Qpn, ServiceLevel, TimeExponent,
};

words! {
    QpWord {
        #[bits(24)] remote_qpn: Qpn,
        #[bits(5)] remote_response_timeout: TimeExponent,
        #[bits(3)] __: u8,
    }
    FlowWord {
        #[bits(20)] flow_label: FlowLabel,
        #[bits(4)] __: u8,
        traffic_class: u8,
    }
    RateWord {
        hop_limit: u8,
        #[bits(2)] __: u8,
        #[bits(6)] packet_rate: PacketRate,
        #[bits(4)] service_level: ServiceLevel,
        subnet_local: bool,
        #[bits(3)] __: u8,
        #[bits(5)] ack_timeout: TimeExponent,
        #[bits(3)] __: u8,
    }
    StatusWord {
        info_len: u8,
        #[bits(8)] status: AprStatus,
        __: u16,
    }
}

layout! {
    /// LAP: a proposal of a new alternate path.
    pub struct Lap {
        local_comm_id: CommId,
        remote_comm_id: CommId,
        reserved: [u8; 4],
        qp: QpWord,
        also_reserved: [u8; 4],
        local_lid: Lid,
        remote_lid: Lid,
        local_gid: Gid,
        remote_gid: Gid,
        flow: FlowWord,
        rate: RateWord,
        pdata: [u8; 168],
    }
}

accessors! {
    Lap {
        /// The sender's name for the connection.
        local_comm_id, set_local_comm_id: CommId;
        /// The recipient's name for the connection.
        remote_comm_id, set_remote_comm_id: CommId;
        /// The recipient's QP.
        remote_qpn, set_remote_qpn: Qpn => qp;
        /// How long the recipient may take to answer.
        remote_response_timeout, set_remote_response_timeout: TimeExponent => qp;
    }
    shown alternate_path, pdata
}

impl Lap {
    /// The proposed path. A LAP orders its fields differently from a REQ.
    pub fn alternate_path(&self) -> Path {
        *Path::default()
            .set_local_lid(self.local_lid)
            .set_remote_lid(self.remote_lid)
            .set_local_gid(self.local_gid)
            .set_remote_gid(self.remote_gid)
            .set_flow_label(self.flow.flow_label())
            .set_traffic_class(self.flow.traffic_class())
            .set_hop_limit(self.rate.hop_limit())
            .set_packet_rate(self.rate.packet_rate())
            .set_service_level(self.rate.service_level())
            .set_subnet_local(self.rate.subnet_local())
            .set_ack_timeout(self.rate.ack_timeout())
    }

    /// Sets [`alternate_path`](Self::alternate_path).
    pub fn set_alternate_path(&mut self, path: Path) -> &mut Self {
        self.local_lid = path.local_lid();
        self.remote_lid = path.remote_lid();
        self.local_gid = path.local_gid();
        self.remote_gid = path.remote_gid();
        self.flow.set_flow_label(path.flow_label());
        self.flow.set_traffic_class(path.traffic_class());
        self.rate.set_hop_limit(path.hop_limit());
        self.rate.set_packet_rate(path.packet_rate());
        self.rate.set_service_level(path.service_level());
        self.rate.set_subnet_local(path.subnet_local());
        self.rate.set_ack_timeout(path.ack_timeout());
        self
    }
}

layout! {
    /// APR: the answer to a LAP.
    pub struct Apr {
        local_comm_id: CommId,
        remote_comm_id: CommId,
        word: StatusWord,
        info: [u8; INFO_LEN],
        pdata: [u8; 148],
    }
}

accessors! {
    Apr {
        /// The sender's name for the connection.
        local_comm_id, set_local_comm_id: CommId;
        /// The recipient's name for the connection.
        remote_comm_id, set_remote_comm_id: CommId;
        /// Whether the path was loaded.
        status, set_status: AprStatus => word;
    }
    shown info, pdata
}

impl Apr {
    /// The additional information, as long as the sender says it is.
    pub fn info(&self) -> &[u8] {
        stated_info(&self.info, self.word.info_len())
    }

    /// Sets [`info`](Self::info), up to 72 bytes.
    pub fn set_info(&mut self, info: &[u8]) -> Result<&mut Self, TooLong> {
        self.word.set_info_len(fill_info(&mut self.info, info, Kind::Apr)?);
        Ok(self)
    }
}
