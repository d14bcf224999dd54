//! The layouts of `rdma/ib_user_verbs.h`, in the machine's own byte order. A command's structure is
//! given here without the response address that begins it.
#![allow(missing_docs, reason = "the names are those of verbs")]

use rdma_cep::mad::{Gid, Guid};
use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

layouts! {
    /// Where a ring is in the device's descriptor.
    MapInfo { offset: u64, len: u32, reserved: u32 }
    DeviceAttributes {
        firmware: u64, node_guid: Guid, system_guid: Guid, max_mr_size: u64, page_sizes: u64,
        vendor: u32, part: u32, hardware: u32, max_qp: u32, max_qp_wr: u32, capabilities: u32,
        max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32,
        max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32, max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32, atomic_cap: u32, max_ee_and_rdd: [u32; 2], max_mw: u32, max_raw_qps: [u32; 2],
        max_mcast_grp: u32, max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, max_fmr: [u32; 2],
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, local_ca_ack_delay: u8, ports: u8, reserved: u32,
    }
    /// What the extended query adds, as far as we have anything to say.
    MoreDeviceAttributes { comp_mask: u32, response_len: u32, paging_and_clock: [u64; 5], capabilities: u64 }
    PortAttributes {
        capabilities: u32, max_message: u32, violations: [u32; 2], gid_table_len: u32, pkey_table_len: u16, lids: [u16; 2],
        state: u8, max_mtu: u8, active_mtu: u8, lmc: u8, max_vl: u8, subnet: [u8; 3], width: u8, speed: u8,
        physical_state: u8, link_layer: u8, flags: u8, reserved: u8,
    }
    RegisterRegion { start: u64, len: u64, address: u64, domain: u32, access: u32 }
    CreateCq { name: u64, capacity: u32, vector: u32, channel: i32, reserved: u32 }
    CreateCqExtension { flags: u32 }
    CreateQpExtension { comp_mask: u32, flags: u32 }
    CreateAddress { name: u64, domain: u32, reserved: u32, attributes: AddressAttributes }
    /// `ib_uverbs_ah_attr`.
    AddressAttributes {
        dgid: Gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, reserved: u8,
        dlid: u16, sl: u8, path_bits: u8, rate: u8, is_global: u8, port: u8, more_reserved: u8,
    }
    /// The start of `rxe_av`, which an older provider puts in each datagram's request.
    CopiedAddress {
        port: u8, link: [u8; 7], dgid: Gid, flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, reserved: u8,
    }
    ModifySrq { srq: u32, mask: u32, capacity: u32, limit: u32 }
    CreateQp {
        name: u64, domain: u32, send_cq: u32, receive_cq: u32, srq: u32, sizes: QpSizes,
        signals_all: u8, qp_type: u8, has_srq: u8, reserved: u8,
    }
    QpSizes { send_wr: u32, receive_wr: u32, send_sge: u32, receive_sge: u32, inline: u32 }
    /// `ib_uverbs_qp_dest`.
    AddressVector {
        dgid: Gid, flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8, traffic_class: u8,
        sl: u8, path_bits: u8, rate: u8, is_global: u8, port: u8,
    }
    ModifyQp {
        vector: AddressVector, alternate: AddressVector, qp: u32, mask: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, access: u32, pkey_index: u16, alt_pkey_index: u16, state: u8, current_state: u8, path_mtu: u8,
        migration_state: u8, tells_drained: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, alt_port: u8, alt_timeout: u8, reserved: [u8; 2],
    }
    QueriedQp {
        vector: AddressVector, alternate: AddressVector, sizes: QpSizes, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, access: u32, pkey_indexes: [u16; 2], states: [u8; 2], path_mtu: u8, migration_state: u8,
        is_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, alt_port: u8, alt_timeout: u8, signals_all: u8, reserved: [u8; 5],
    }
    SrqSizes { domain: u32, capacity: u32, sges: u32, limit: u32 }
}

const _: () = assert!(size_of::<DeviceAttributes>() == 176 && size_of::<PortAttributes>() == 40);
const _: () = assert!(size_of::<ModifyQp>() == 112 && size_of::<QueriedQp>() == 128);

impl From<AddressAttributes> for AddressVector {
    fn from(attributes: AddressAttributes) -> Self {
        let AddressAttributes {
            dgid,
            flow_label,
            sgid_index,
            hop_limit,
            traffic_class,
            dlid,
            sl,
            path_bits,
            rate,
            is_global,
            port,
            ..
        } = attributes;
        Self {
            dgid,
            flow_label,
            dlid,
            reserved: 0,
            sgid_index,
            hop_limit,
            traffic_class,
            sl,
            path_bits,
            rate,
            is_global,
            port,
        }
    }
}
