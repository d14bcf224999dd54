//! A field's value, for programs that show messages.

use core::fmt;

use crate::{
    CmRetries, CommId, FlowLabel, Gid, Guid, Lid, PKey, PacketRate, Path, Psn, QKey, Qpn,
    RetryCount, RnrTimer, ServiceId, ServiceLevel, TimeExponent, VendorId,
};

/// The value of a field, as [`Message::for_each_field`](crate::Message::for_each_field) gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value<'a> {
    /// A quantity, or a flag as 0 or 1.
    Number(u32),
    /// An identifier, shown in hex.
    Id(u32),
    /// A 64-bit identifier, shown in hex.
    LongId(u64),
    /// A code, and its name if it has one.
    Code(u32, Option<&'static str>),
    /// A global address.
    Gid(Gid),
    /// Opaque bytes, shown in hex.
    Bytes(&'a [u8]),
    /// A path, which has fields of its own.
    Path(Path),
    /// An optional part that the message does not carry.
    Absent,
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Id(id) => write!(f, "{id:#x}"),
            Self::LongId(id) => write!(f, "{id:#018x}"),
            Self::Code(number, name) => write!(f, "{number} ({})", name.unwrap_or("unknown")),
            Self::Gid(gid) => write!(f, "{gid}"),
            Self::Bytes(bytes) => bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
            Self::Path(path) => write!(f, "{} to {}", path.local_gid(), path.remote_gid()),
            Self::Absent => f.write_str("none"),
        }
    }
}

macro_rules! conversions {
    ($($type:ty => $variant:ident,)*) => {$(
        impl<'a> From<$type> for Value<'a> {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions! {
    u8 => Number,
    bool => Number,
    Gid => Gid,
    Path => Path,
    &'a [u8] => Bytes,
}

macro_rules! numbers {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl From<$type> for Value<'_> {
            fn from(number: $type) -> Self {
                Self::$variant(number.get().into())
            }
        }
    )*)*};
}

numbers! {
    Id: CommId, PKey, QKey, Qpn, Psn, VendorId, FlowLabel;
    LongId: Guid, ServiceId;
    Number: Lid, TimeExponent, RetryCount, CmRetries, ServiceLevel, PacketRate, RnrTimer;
}

impl From<Option<Path>> for Value<'_> {
    fn from(path: Option<Path>) -> Self {
        path.map_or(Self::Absent, Self::Path)
    }
}
