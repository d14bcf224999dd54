//! The form in which a service is described.

use rdma_cep::mad::Mad;

pub(super) struct Field {
    pub(super) name: &'static str,
    pub(super) offset: usize,
    pub(super) size: usize,
    pub(super) form: Form,
}

#[derive(Clone, Copy)]
pub(super) enum Form {
    /// In the service's byte order.
    Number,
    /// A small number in the byte order of whoever sent it.
    HostNumber,
    /// One less than a count of KiB, and shown in bytes.
    Kib,
    /// Shown in hex, with its highest byte first. A 64-bit ID is one too, since many readers of JSON would round it.
    Id,
    Address,
    /// A Lustre network ID, as in `192.0.2.3@o2ib1`.
    Nid,
}

pub(crate) struct Service {
    /// What scripts match on.
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    pub(super) ports: &'static [u16],
    pub(super) is_little_endian: bool,
    /// Whether a message has its mark, such as a magic number, which is better than a port.
    pub(super) marks: fn(&Mad, &[u8]) -> bool,
    pub(super) request: &'static [Field],
    pub(super) reply: &'static [Field],
    /// Its field `reason` has one of `reasons`.
    pub(super) refusal: &'static [Field],
    /// The number, its meaning, and the fields of the request that it is about.
    pub(super) reasons: &'static [(u64, &'static str, &'static [&'static str])],
}
