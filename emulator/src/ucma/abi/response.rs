//! What the commands give back.

use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{Gid, Guid, Lid, PKey};
use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::address::Address;

/// librdmacm then finds the device by its GUID.
pub const UNKNOWN_DEVICE_INDEX: u32 = u32::MAX;

/// `enum rdma_cm_event_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    RouteError = 3,
    Request = 4,
    Response = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
    DeviceRemoval = 11,
    MulticastJoin = 12,
    AddressChange = 14,
    TimewaitExit = 15,
    User = 18,
    Internal = 19,
}

impl EventKind {
    /// What follows `RDMA_CM_EVENT_` in its name.
    pub fn name(self) -> &'static str {
        match self {
            Self::AddressResolved => "ADDR_RESOLVED",
            Self::AddressError => "ADDR_ERROR",
            Self::RouteResolved => "ROUTE_RESOLVED",
            Self::RouteError => "ROUTE_ERROR",
            Self::Request => "CONNECT_REQUEST",
            Self::Response => "CONNECT_RESPONSE",
            Self::Unreachable => "UNREACHABLE",
            Self::Rejected => "REJECTED",
            Self::Established => "ESTABLISHED",
            Self::Disconnected => "DISCONNECTED",
            Self::DeviceRemoval => "DEVICE_REMOVAL",
            Self::MulticastJoin => "MULTICAST_JOIN",
            Self::AddressChange => "ADDR_CHANGE",
            Self::TimewaitExit => "TIMEWAIT_EXIT",
            Self::User => "USER",
            Self::Internal => "INTERNAL",
        }
    }
}

/// Copies as much of `bytes` as fits, and gives how much that was.
pub fn fill(field: &mut [u8], bytes: &[u8]) -> usize {
    let len = field.len().min(bytes.len());
    field[..len].copy_from_slice(&bytes[..len]);
    len
}

/// `rdma_ucm_event_resp`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Event {
    pub uid: u64,
    pub id: u32,
    pub kind: u32,
    pub status: i32,
    /// A [`ConnParam`](super::ConnParam), or for a UD ID a [`UdParam`].
    pub param: [u8; size_of::<UdParam>()],
    reserved: u32,
    pub ece: [u32; 2],
}

impl Event {
    pub const SHORTEST: usize = std::mem::offset_of!(Self, reserved);
}

/// `rdma_ucm_ud_param`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct UdParam {
    pub qp_num: u32,
    pub qkey: u32,
    pub ah_attr: AhAttr,
    pub private_data: [u8; 256],
    pub private_data_len: u8,
    reserved: [u8; 7],
}

/// `ib_uverbs_ah_attr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AhAttr {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    reserved: u8,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
    reserved_too: u8,
}

/// `enum ibv_qp_attr_mask`.
pub mod mask {
    pub const STATE: u32 = 1;
    pub const CUR_STATE: u32 = 1 << 1;
    pub const EN_SQD_ASYNC_NOTIFY: u32 = 1 << 2;
    pub const ACCESS_FLAGS: u32 = 1 << 3;
    pub const PKEY_INDEX: u32 = 1 << 4;
    pub const PORT: u32 = 1 << 5;
    pub const QKEY: u32 = 1 << 6;
    pub const AV: u32 = 1 << 7;
    pub const PATH_MTU: u32 = 1 << 8;
    pub const TIMEOUT: u32 = 1 << 9;
    pub const RETRY_CNT: u32 = 1 << 10;
    pub const RNR_RETRY: u32 = 1 << 11;
    pub const RQ_PSN: u32 = 1 << 12;
    pub const MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    pub const ALT_PATH: u32 = 1 << 14;
    pub const MIN_RNR_TIMER: u32 = 1 << 15;
    pub const SQ_PSN: u32 = 1 << 16;
    pub const MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    pub const PATH_MIG_STATE: u32 = 1 << 18;
    pub const DEST_QPN: u32 = 1 << 20;
}

/// `ib_uverbs_qp_attr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QpAttr {
    pub mask: u32,
    pub qp_state: u32,
    cur_qp_state: u32,
    pub path_mtu: u32,
    path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub access_flags: u32,
    pub ah_attr: AhAttr,
    alt_ah_attr: AhAttr,
    capabilities: [u32; 5],
    pub pkey_index: u16,
    alt_pkey_index: u16,
    en_sqd_async_notify: u8,
    sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    alt_port_num: u8,
    alt_timeout: u8,
    reserved: [u8; 5],
}

/// `rdma_ucm_query_addr_resp`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Addresses {
    pub node_guid: Guid,
    pub port_num: u8,
    reserved: u8,
    pub pkey: PKey,
    sizes: [u16; 2],
    ends: [[u8; 128]; 2],
    pub device_index: u32,
    reserved_too: u32,
}

impl Addresses {
    pub const SHORTEST: usize = std::mem::offset_of!(Self, device_index);

    /// With our address and the peer's, and no device.
    pub fn of(ends: [Option<Address>; 2]) -> Self {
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
pub struct FlaggedPath {
    pub flags: zerocopy::native_endian::U32,
    pub reserved: [u8; 4],
    pub record: PathRecord,
}

impl FlaggedPath {
    /// For management packets too, primary, and in both directions.
    pub const FLAGS: u32 = 0x2b;
}

/// `rdma_ucm_query_route_resp`, which libraries use when they cannot bind to AF_IB.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Route {
    pub node_guid: Guid,
    pub paths: [UnpackedPath; 2],
    pub ends: [[u8; 28]; 2],
    pub path_count: u32,
    pub port_num: u8,
    reserved: [u8; 3],
    pub device_index: u32,
    reserved_too: u32,
}

impl Route {
    pub const SHORTEST: usize = std::mem::offset_of!(Self, device_index);
}

/// `ib_user_path_rec`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct UnpackedPath {
    pub dgid: Gid,
    pub sgid: Gid,
    lids: [Lid; 2],
    raw_traffic: u32,
    flow_label: U32,
    reversible: u32,
    mtu: u32,
    pub pkey: PKey,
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
