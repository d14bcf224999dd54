//! The subnet administrator (SA) of an InfiniBand subnet, which knows the paths between its ports.
//!
//! ```
//! use rdma_mad::sa::{PathRecord, SaMad};
//! use rdma_mad::{Gid, PKey};
//!
//! let mut wanted = PathRecord::default();
//! wanted.set_remote_gid(Gid::new([1; 16])).set_pkey(PKey::DEFAULT);
//! let bytes = *SaMad::path_query(7, &wanted).as_bytes();
//!
//! assert_eq!(SaMad::parse(&bytes).and_then(SaMad::path_record), Some(&wanted));
//! ```

mod path_record;
mod subnet;

use core::fmt;

use zerocopy::FromBytes;
use zerocopy::network_endian::{U16, U32, U64};

pub use self::path_record::PathRecord;
pub use self::subnet::Subnet;
pub use crate::code::{SaAttribute, SaMethod, SaStatus};
use crate::{MAD_LEN, Value};

/// The base version, the management class and the class version.
const PREAMBLE: [u8; 3] = [1, 3, 2];

/// The fields that rdma_cm names: the service ID, both GIDs, the traffic class, reversible, the
/// number of paths and the P_Key.
const PATH_QUERY_MASK: u64 = 0x3c0f;

layout! {
    /// A MAD to or from the subnet administrator.
    pub struct SaMad {
        preamble: [u8; 3],
        method: u8,
        status: U16,
        class_specific: [u8; 2],
        tid: U64,
        attribute: U16,
        reserved: [u8; 2],
        modifier: U32,
        segmentation: [u8; 12],
        sm_key: U64,
        record_words: U16,
        reserved_too: [u8; 2],
        component_mask: U64,
        record: PathRecord,
        rest: [u8; 136],
    }
}

impl SaMad {
    /// Borrows `bytes`, if they are a whole MAD of the SA's class.
    pub fn parse(bytes: &[u8]) -> Option<&Self> {
        Self::ref_from_bytes(bytes).ok().filter(|mad| mad.preamble == PREAMBLE)
    }

    /// Asks, as rdma_cm does, for one reversible path with the service ID, GIDs, traffic class and
    /// P_Key of `wanted`. Its other fields are sent too, and the SA ignores them.
    pub fn path_query(tid: u64, wanted: &PathRecord) -> Self {
        Self {
            preamble: PREAMBLE,
            method: SaMethod::GET.get(),
            tid: tid.into(),
            attribute: SaAttribute::PATH_RECORD.get().into(),
            component_mask: PATH_QUERY_MASK.into(),
            record: *wanted,
            ..Self::default()
        }
    }

    /// What an SA would answer to this query: a path, or a status that says why there is none.
    #[must_use]
    pub fn answer(&self, result: Result<&PathRecord, SaStatus>) -> Self {
        Self {
            method: SaMethod::GET_RESPONSE.get(),
            status: result.err().unwrap_or(SaStatus::SUCCESS).get().into(),
            record_words: result.map_or(0, |_| size_of::<PathRecord>() as u16 / 8).into(),
            record: result.copied().unwrap_or_default(),
            ..*self
        }
    }

    /// The MAD as it goes on the wire.
    pub fn as_bytes(&self) -> &[u8; MAD_LEN] {
        zerocopy::transmute_ref!(self)
    }

    /// What it does.
    pub fn method(&self) -> SaMethod {
        SaMethod::masked(self.method)
    }

    /// Whether it answers a request.
    pub fn is_response(&self) -> bool {
        self.method & 0x80 != 0
    }

    /// In a response, how the request fared.
    pub fn status(&self) -> SaStatus {
        SaStatus::masked(self.status.get())
    }

    /// The transaction ID, which a response echoes. umad overwrites its upper half.
    pub fn tid(&self) -> u64 {
        self.tid.get()
    }

    /// The kind of record that it is about.
    pub fn attribute(&self) -> SaAttribute {
        SaAttribute::masked(self.attribute.get())
    }

    /// Which fields of the record a request names.
    pub fn component_mask(&self) -> u64 {
        self.component_mask.get()
    }

    /// The record, if it is about a path. Of a table, it is the first.
    pub fn path_record(&self) -> Option<&PathRecord> {
        (self.attribute() == SaAttribute::PATH_RECORD).then_some(&self.record)
    }

    /// Calls `visit` with the name and value of each field, those of a path record too.
    pub fn for_each_field(&self, mut visit: impl FnMut(&'static str, Value<'_>)) {
        visit("method", self.method().into());
        visit("attribute", self.attribute().into());
        visit("status", self.status().into());
        visit("component_mask", Value::LongId(self.component_mask()));
        if let Some(record) = self.path_record() {
            record.for_each_field(visit);
        }
    }
}

impl fmt::Debug for SaMad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("SaMad");
        fields.field("tid", &format_args!("{:#x}", self.tid()));
        self.for_each_field(|name, value| _ = fields.field(name, &format_args!("{value}")));
        fields.finish()
    }
}
