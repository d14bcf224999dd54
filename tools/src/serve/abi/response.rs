//! What the commands give back.

use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{Gid, Guid, Lid, PKey};
use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::address::Address;

/// librdmacm then finds the device by its GUID.
pub(crate) const UNKNOWN_DEVICE_INDEX: u32 = u32::MAX;

/// `enum rdma_cm_event_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum EventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    Request = 4,
    Response = 5,
    ConnectError = 6,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    TimewaitExit = 15,
}

/// Copies as much of `bytes` as fits, and gives how much that was.
pub(crate) fn fill(field: &mut [u8], bytes: &[u8]) -> usize {
    let len = field.len().min(bytes.len());
    field[..len].copy_from_slice(&bytes[..len]);
    len
}

/// `rdma_ucm_event_resp`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Event {
    pub(crate) uid: u64,
    pub(crate) id: u32,
    pub(crate) kind: u32,
    pub(crate) status: i32,
    /// A [`ConnParam`](super::ConnParam), or for a UD ID a [`UdParam`].
    pub(crate) param: [u8; size_of::<UdParam>()],
    reserved: u32,
    pub(crate) ece: [u32; 2],
}

impl Event {
    pub(crate) const SHORTEST: usize = std::mem::offset_of!(Self, reserved);
}

/// `rdma_ucm_ud_param`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct UdParam {
    pub(crate) qp_num: u32,
    pub(crate) qkey: u32,
    pub(crate) ah_attr: AhAttr,
    pub(crate) private_data: [u8; 256],
    pub(crate) private_data_len: u8,
    reserved: [u8; 7],
}

/// `ib_uverbs_ah_attr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct AhAttr {
    pub(crate) dgid: Gid,
    pub(crate) flow_label: u32,
    pub(crate) sgid_index: u8,
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
    reserved: u8,
    pub(crate) dlid: u16,
    pub(crate) sl: u8,
    pub(crate) src_path_bits: u8,
    pub(crate) static_rate: u8,
    pub(crate) is_global: u8,
    pub(crate) port_num: u8,
    reserved_too: u8,
}

/// `enum ibv_qp_attr_mask`.
pub(crate) mod mask {
    pub(crate) const STATE: u32 = 1;
    pub(crate) const ACCESS_FLAGS: u32 = 1 << 3;
    pub(crate) const PKEY_INDEX: u32 = 1 << 4;
    pub(crate) const PORT: u32 = 1 << 5;
    pub(crate) const QKEY: u32 = 1 << 6;
    pub(crate) const AV: u32 = 1 << 7;
    pub(crate) const PATH_MTU: u32 = 1 << 8;
    pub(crate) const TIMEOUT: u32 = 1 << 9;
    pub(crate) const RETRY_CNT: u32 = 1 << 10;
    pub(crate) const RNR_RETRY: u32 = 1 << 11;
    pub(crate) const RQ_PSN: u32 = 1 << 12;
    pub(crate) const MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    pub(crate) const MIN_RNR_TIMER: u32 = 1 << 15;
    pub(crate) const SQ_PSN: u32 = 1 << 16;
    pub(crate) const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    pub(crate) const DEST_QPN: u32 = 1 << 20;
}

/// `ib_uverbs_qp_attr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct QpAttr {
    pub(crate) mask: u32,
    pub(crate) qp_state: u32,
    cur_qp_state: u32,
    pub(crate) path_mtu: u32,
    path_mig_state: u32,
    pub(crate) qkey: u32,
    pub(crate) rq_psn: u32,
    pub(crate) sq_psn: u32,
    pub(crate) dest_qp_num: u32,
    pub(crate) access_flags: u32,
    pub(crate) ah_attr: AhAttr,
    alt_ah_attr: AhAttr,
    capabilities: [u32; 5],
    pub(crate) pkey_index: u16,
    alt_pkey_index: u16,
    en_sqd_async_notify: u8,
    sq_draining: u8,
    pub(crate) max_rd_atomic: u8,
    pub(crate) max_dest_rd_atomic: u8,
    pub(crate) min_rnr_timer: u8,
    pub(crate) port_num: u8,
    pub(crate) timeout: u8,
    pub(crate) retry_cnt: u8,
    pub(crate) rnr_retry: u8,
    alt_port_num: u8,
    alt_timeout: u8,
    reserved: [u8; 5],
}

/// `rdma_ucm_query_addr_resp`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Addresses {
    pub(crate) node_guid: Guid,
    pub(crate) port_num: u8,
    reserved: u8,
    pub(crate) pkey: PKey,
    sizes: [u16; 2],
    ends: [[u8; 128]; 2],
    pub(crate) device_index: u32,
    reserved_too: u32,
}

impl Addresses {
    pub(crate) const SHORTEST: usize = std::mem::offset_of!(Self, device_index);

    /// With our address and the peer's, and no device.
    pub(crate) fn of(ends: [Option<Address>; 2]) -> Self {
        let mut response = Self::new_zeroed();
        for (index, end) in ends.into_iter().enumerate() {
            let bytes = end.map(Address::to_bytes).unwrap_or_default();
            response.sizes[index] = fill(&mut response.ends[index], &bytes) as u16;
        }
        response
    }
}

/// `ib_path_rec_data`, which `QUERY` gives and the path option takes.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct FlaggedPath {
    pub(crate) flags: zerocopy::native_endian::U32,
    pub(crate) reserved: [u8; 4],
    pub(crate) record: PathRecord,
}

impl FlaggedPath {
    /// For management packets too, primary, and in both directions.
    pub(crate) const FLAGS: u32 = 0x2b;
}

/// `rdma_ucm_query_route_resp`, which libraries use when they cannot bind to AF_IB.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Route {
    pub(crate) node_guid: Guid,
    pub(crate) paths: [UnpackedPath; 2],
    pub(crate) ends: [[u8; 28]; 2],
    pub(crate) path_count: u32,
    pub(crate) port_num: u8,
    reserved: [u8; 3],
    pub(crate) device_index: u32,
    reserved_too: u32,
}

impl Route {
    pub(crate) const SHORTEST: usize = std::mem::offset_of!(Self, device_index);
}

/// `ib_user_path_rec`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct UnpackedPath {
    pub(crate) dgid: Gid,
    pub(crate) sgid: Gid,
    lids: [Lid; 2],
    raw_traffic: u32,
    flow_label: U32,
    reversible: u32,
    mtu: u32,
    pub(crate) pkey: PKey,
    hop_limit: u8,
    traffic_class: u8,
    path_count: u8,
    sl: u8,
    mtu_selector: u8,
    /// Each of these two follows its selector.
    rate: [u8; 2],
    packet_life: [u8; 2],
    preference: u8,
}

impl From<&PathRecord> for UnpackedPath {
    fn from(record: &PathRecord) -> Self {
        const EXACTLY: u8 = 2;
        Self {
            dgid: record.remote_gid(),
            sgid: record.local_gid(),
            lids: [record.remote_lid(), record.local_lid()],
            flow_label: record.flow_label().get().into(),
            reversible: record.reversible().into(),
            mtu: record.mtu().get().into(),
            pkey: record.pkey(),
            hop_limit: record.hop_limit(),
            traffic_class: record.traffic_class(),
            sl: record.service_level().get(),
            mtu_selector: EXACTLY,
            rate: [EXACTLY, record.packet_rate().get()],
            packet_life: [EXACTLY, record.packet_life().get()],
            ..Self::new_zeroed()
        }
    }
}

const _: () = assert!(size_of::<Event>() == 336 && size_of::<QpAttr>() == 144);
const _: () = assert!(size_of::<Addresses>() == 280 && size_of::<Route>() == 208);
