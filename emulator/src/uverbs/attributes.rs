//! What the device and its port say of themselves.

use rdma_cep::mad::Mtu;
use rdma_qp::MAX_MESSAGE;
use zerocopy::FromZeros;

use super::Description;
use super::abi::{self, DeviceAttributes, PortAttributes};
use super::allowance::{MAX_OBJECTS, MAX_RINGS};

/// Of `enum ibv_device_cap_flags`: a system GUID, RNR NAKs, resizing an SRQ, memory windows of both
/// types, invalidation, and atomic writes.
pub(super) const CAPABILITIES: u64 =
    1 << 11 | 1 << 12 | 1 << 13 | 1 << 17 | 1 << 24 | 1 << 21 | 1 << 40;

pub(super) fn device_attributes(device: &Description) -> DeviceAttributes {
    let (objects, rings, reads) = (MAX_OBJECTS as u32, MAX_RINGS as u32, u32::from(abi::MAX_READS));
    DeviceAttributes {
        node_guid: device.guid,
        system_guid: device.guid,
        max_mr_size: u64::MAX,
        page_sizes: 0xffff_f000,
        // Programs know Soft-RoCE by this.
        vendor: 0xff_ffff,
        capabilities: CAPABILITIES as u32,
        max_qp: rings / 2,
        max_qp_wr: abi::MAX_WORK_REQUESTS,
        max_sge: abi::MAX_SGES,
        max_sge_rd: abi::MAX_SGES,
        max_cq: rings,
        max_cqe: abi::MAX_COMPLETIONS,
        max_mr: objects,
        max_pd: objects,
        max_mw: objects,
        max_ah: objects,
        max_qp_rd_atom: reads,
        max_qp_init_rd_atom: reads,
        max_res_rd_atom: reads * rings / 2,
        atomic_cap: 1,
        max_mcast_grp: objects,
        max_mcast_qp_attach: rings / 2,
        max_total_mcast_qp_attach: objects,
        max_srq: rings,
        max_srq_wr: abi::MAX_WORK_REQUESTS,
        max_srq_sge: abi::MAX_SGES,
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        ports: 1,
        ..FromZeros::new_zeroed()
    }
}

/// An active Ethernet port, whose link is up, with a CM and GIDs that are IP addresses.
pub(super) fn port_attributes(device: &Description) -> PortAttributes {
    PortAttributes {
        capabilities: 1 << 16 | 1 << 26,
        max_message: MAX_MESSAGE,
        gid_table_len: device.gid_table_len() as u32,
        pkey_table_len: 1,
        state: 4,
        max_mtu: Mtu::BYTES_4096.get(),
        active_mtu: device.mtu.get(),
        max_vl: 1,
        width: 1,
        speed: 1,
        physical_state: 5,
        link_layer: 2,
        ..FromZeros::new_zeroed()
    }
}
