//! A path between two ports, as a REQ carries it.

use crate::{FlowLabel, Gid, Lid, PacketRate, ServiceLevel, TimeExponent};

words! {
    FlowWord {
        #[bits(20)] flow_label: FlowLabel,
        #[bits(6)] __: u8,
        #[bits(6)] packet_rate: PacketRate,
    }
    ClassWord {
        traffic_class: u8,
        hop_limit: u8,
        #[bits(4)] service_level: ServiceLevel,
        subnet_local: bool,
        #[bits(3)] __: u8,
        #[bits(5)] ack_timeout: TimeExponent,
        #[bits(3)] __: u8,
    }
}

layout! {
    /// The path that a connection's data takes, seen from its local end.
    pub struct Path {
        local_lid: Lid,
        remote_lid: Lid,
        local_gid: Gid,
        remote_gid: Gid,
        flow: FlowWord,
        class: ClassWord,
    }
}

accessors! {
    Path {
        /// The local port's LID.
        local_lid, set_local_lid: Lid;
        /// The remote port's LID.
        remote_lid, set_remote_lid: Lid;
        /// The local port's GID.
        local_gid, set_local_gid: Gid;
        /// The remote port's GID.
        remote_gid, set_remote_gid: Gid;
        /// The flow label. On RoCEv2 it picks the UDP source port of the data.
        flow_label, set_flow_label: FlowLabel => flow;
        /// The static rate.
        packet_rate, set_packet_rate: PacketRate => flow;
        /// The traffic class, which is IP's type of service on RoCEv2.
        traffic_class, set_traffic_class: u8 => class;
        /// The hop limit. Above 1, packets carry a global route header.
        hop_limit, set_hop_limit: u8 => class;
        /// The service level.
        service_level, set_service_level: ServiceLevel => class;
        /// Whether both ports are in one subnet.
        subnet_local, set_subnet_local: bool => class;
        /// The ACK timeout. In a message, it is for the recipient's QP.
        ack_timeout, set_ack_timeout: TimeExponent => class;
    }
}

impl Path {
    /// The same path seen from its other end.
    #[inline]
    #[must_use]
    pub fn reversed(self) -> Self {
        Self {
            local_lid: self.remote_lid,
            remote_lid: self.local_lid,
            local_gid: self.remote_gid,
            remote_gid: self.local_gid,
            ..self
        }
    }
}
