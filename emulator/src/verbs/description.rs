//! What a device and its port say of themselves, and the limits that the device keeps.

use std::fmt;
use std::ops::{Index, IndexMut};

use rdma_cep::mad::{Gid, Guid, Mtu};
use rdma_qp::MAX_MESSAGE;
use zerocopy::FromZeros;

use super::layouts::{DeviceAttributes, PortAttributes};
use crate::abi::work::MAX_SGES;
use crate::allowance::MAX_OBJECTS;
use crate::refusal::{Result, require};

/// Of `enum ibv_device_cap_flags`: events of the port, a system GUID, RNR NAKs, resizing an SRQ, memory
/// windows of both types, invalidation, and atomic writes.
pub const CAPABILITIES: u64 =
    1 << 10 | 1 << 11 | 1 << 12 | 1 << 13 | 1 << 17 | 1 << 24 | 1 << 21 | 1 << 40;
/// Of `enum ibv_port_cap_flags`: the port has a CM, and GIDs that are IP addresses.
pub const PORT_CAPABILITIES: u32 = 1 << 16 | 1 << 26;
/// An address vector has one byte for a GID's index, and the table ends with an empty entry.
pub const MAX_GIDS: usize = 255;
/// A table has room for this many, so that a few addresses can be added without changing its length.
const SHORTEST_GID_TABLE: usize = 8;

macro_rules! limits {
    ($($variant:ident: $name:literal = $most:expr,)*) => {
        /// One of a device's limits.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Limit { $(#[doc = $name] $variant),* }

        impl Limit {
            /// Each limit.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// Its name in `ibv_devinfo -v`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// The most that this device can give, which is also its default.
            pub fn most(self) -> u64 {
                match self { $(Self::$variant => $most),* }
            }
        }
    };
}

limits! {
    Qps: "max_qp" = 1 << 16,
    Cqs: "max_cq" = 1 << 16,
    Srqs: "max_srq" = 1 << 16,
    Regions: "max_mr" = MAX_OBJECTS,
    Domains: "max_pd" = MAX_OBJECTS,
    Windows: "max_mw" = MAX_OBJECTS,
    Addresses: "max_ah" = MAX_OBJECTS,
    RegionLen: "max_mr_size" = u64::MAX,
    WorkRequests: "max_qp_wr" = 1 << 20,
    Sges: "max_sge" = MAX_SGES as u64,
    ReadSges: "max_sge_rd" = MAX_SGES as u64,
    Completions: "max_cqe" = (1 << 22) - 1,
    SrqRequests: "max_srq_wr" = 1 << 20,
    SrqSges: "max_srq_sge" = MAX_SGES as u64,
    ReadsAnswered: "max_qp_rd_atom" = 128,
    ReadsAsked: "max_qp_init_rd_atom" = 128,
    Atomics: "atomic_cap" = 1,
    Message: "max_msg_sz" = MAX_MESSAGE as u64,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The value of each [`Limit`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits([u64; Limit::ALL.len()]);

impl Default for Limits {
    fn default() -> Self {
        Self(Limit::ALL.map(Limit::most))
    }
}

impl Index<Limit> for Limits {
    type Output = u64;

    fn index(&self, limit: Limit) -> &u64 {
        &self.0[limit as usize]
    }
}

impl IndexMut<Limit> for Limits {
    fn index_mut(&mut self, limit: Limit) -> &mut u64 {
        &mut self.0[limit as usize]
    }
}

impl Limits {
    /// Refuses a call whose `field` is over the limit.
    pub(super) fn check(&self, field: &str, value: impl Into<u64>, limit: Limit) -> Result<()> {
        let (value, most) = (value.into(), self[limit]);
        require!(value <= most, "{field} is {value}, and the device's {limit} is {most}");
        Ok(())
    }
}

/// One device, which has one port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Description {
    /// The device's GUID.
    pub guid: Guid,
    /// The port's addresses. One that has gone leaves a gap, so that the others keep their indexes.
    pub gids: Vec<Option<Gid>>,
    /// The port's active MTU.
    pub mtu: Mtu,
    /// Whether the port is active.
    pub is_up: bool,
    /// The device's limits.
    pub limits: Limits,
}

impl Description {
    /// The table ends with an empty entry, as an adapter's does.
    pub fn gid_table_len(&self) -> usize {
        SHORTEST_GID_TABLE.max(self.gids.len() + 1)
    }

    /// `enum ibv_port_state` and the physical state: active with its link up, or down and polling for a link.
    pub fn port_states(&self) -> [(u8, &'static str); 2] {
        if self.is_up { [(4, "ACTIVE"), (5, "LinkUp")] } else { [(1, "DOWN"), (2, "Polling")] }
    }

    pub(super) fn device_attributes(&self) -> DeviceAttributes {
        let limit = |limit| self.limits[limit] as u32;
        DeviceAttributes {
            node_guid: self.guid,
            system_guid: self.guid,
            max_mr_size: self.limits[Limit::RegionLen],
            page_sizes: 0xffff_f000,
            // Programs know Soft-RoCE by this.
            vendor: 0xff_ffff,
            capabilities: CAPABILITIES as u32,
            max_qp: limit(Limit::Qps),
            max_qp_wr: limit(Limit::WorkRequests),
            max_sge: limit(Limit::Sges),
            max_sge_rd: limit(Limit::ReadSges),
            max_cq: limit(Limit::Cqs),
            max_cqe: limit(Limit::Completions),
            max_mr: limit(Limit::Regions),
            max_pd: limit(Limit::Domains),
            max_mw: limit(Limit::Windows),
            max_ah: limit(Limit::Addresses),
            max_qp_rd_atom: limit(Limit::ReadsAnswered),
            max_qp_init_rd_atom: limit(Limit::ReadsAsked),
            max_res_rd_atom: limit(Limit::ReadsAnswered) * limit(Limit::Qps),
            atomic_cap: limit(Limit::Atomics),
            max_mcast_grp: MAX_OBJECTS as u32,
            max_mcast_qp_attach: limit(Limit::Qps),
            max_total_mcast_qp_attach: MAX_OBJECTS as u32,
            max_srq: limit(Limit::Srqs),
            max_srq_wr: limit(Limit::SrqRequests),
            max_srq_sge: limit(Limit::SrqSges),
            max_pkeys: 1,
            local_ca_ack_delay: 15,
            ports: 1,
            ..FromZeros::new_zeroed()
        }
    }

    pub(super) fn port_attributes(&self) -> PortAttributes {
        const ETHERNET: u8 = 2;
        let [(state, _), (physical_state, _)] = self.port_states();
        PortAttributes {
            capabilities: PORT_CAPABILITIES,
            max_message: self.limits[Limit::Message] as u32,
            gid_table_len: self.gid_table_len() as u32,
            pkey_table_len: 1,
            state,
            max_mtu: Mtu::BYTES_4096.get(),
            active_mtu: self.mtu.get(),
            max_vl: 1,
            width: 1,
            speed: 1,
            physical_state,
            link_layer: ETHERNET,
            ..FromZeros::new_zeroed()
        }
    }
}
