//! The layouts of `rdma/ib_user_verbs.h` and `rdma/rdma_user_rxe.h`, in the machine's own byte order.
//! A command's structure is given here without the response address that begins it.

use rdma_cep::mad::{Gid, Guid};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) use crate::protocol::verbs_code as code;

/// `enum ibv_access_flags`.
pub(super) mod access {
    pub(crate) const LOCAL_WRITE: u32 = 1;
    pub(crate) const REMOTE_WRITE: u32 = 2;
    pub(crate) const REMOTE_READ: u32 = 4;
    pub(crate) const REMOTE_ATOMIC: u32 = 8;
    pub(crate) const MW_BIND: u32 = 16;
    pub(crate) const ZERO_BASED: u32 = 32;
    pub(crate) const ON_DEMAND: u32 = 64;
    /// All that Linux knows, with the range that a device may ignore.
    pub(crate) const KNOWN: u32 = 0x3ff | 0x3ff << 20;
}

/// `enum ibv_event_type`.
pub(super) mod event {
    pub(crate) const CQ_ERROR: u32 = 0;
    pub(crate) const SQ_DRAINED: u32 = 5;
    pub(crate) const DEVICE_FATAL: u32 = 8;
    pub(crate) const SRQ_LIMIT_REACHED: u32 = 15;
    pub(crate) const LAST_WQE_REACHED: u32 = 16;
}

/// The limits on one queue, which are Soft-RoCE's.
pub(super) const MAX_WORK_REQUESTS: u32 = 1 << 20;
pub(super) const MAX_SGES: u32 = 32;
pub(super) const MAX_INLINE: u32 = MAX_SGES * size_of::<Sge>() as u32;
pub(super) const MAX_COMPLETIONS: u32 = (1 << 15) - 1;
pub(super) const MAX_READS: u8 = 128;
pub(super) const COMPLETION_VECTORS: u32 = 1;

pub(super) fn require(holds: bool) -> Result<()> {
    holds.then_some(()).ok_or(Errno::INVAL)
}

/// Reads the start of a command.
pub(super) fn read<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    T::read_from_prefix(bytes).map(|(value, _)| value).or(Err(Errno::NOSPC))
}

macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(super) struct $name { $(pub(super) $field: $type),* }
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
    /// `ib_uverbs_wc`, an entry of a CQ's ring.
    WorkCompletion {
        id: u64, status: u32, kind: u32, vendor_error: u32, len: u32, extra: [u8; 4], qpn: u32, source_qpn: u32,
        flags: u32, pkey_lid_and_level: [u8; 6], port: u8, reserved: u8,
    }
    Sge { address: u64, len: u32, key: u32 }
    /// `rxe_dma_info`. The SGEs, or the inline data, follow it.
    Buffers { len: u32, progress: [u32; 2], count: u32, reserved: [u32; 2] }
    /// `rxe_recv_wqe`.
    ReceiveEntry { id: u64, reserved: u64, buffers: Buffers }
    /// `rxe_send_wqe`. The operands depend on the opcode.
    SendEntry { id: u64, reserved: u32, opcode: u32, flags: u32, extra: [u8; 4], operands: [u8; 120], kernel_state: [u8; 40], buffers: Buffers }
    RdmaOperands { address: u64, key: u32, reserved: u32 }
    AtomicOperands { address: u64, compare_or_add: u64, swap: u64, key: u32, reserved: u32 }
    BindOperands { address: u64, len: u64, region: u32, window: u32, new_key: u32, access: u32 }
    DatagramOperands { qpn: u32, qkey: u32, reserved: u32, address_handle: u32 }
}

const _: () = assert!(size_of::<DeviceAttributes>() == 176 && size_of::<PortAttributes>() == 40);
const _: () = assert!(
    size_of::<ModifyQp>() == 112
        && size_of::<QueriedQp>() == 128
        && size_of::<WorkCompletion>() == 48
);
