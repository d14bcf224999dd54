//! The kinds of CM message.

use core::fmt;

use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

/// Which CM message a MAD holds. The value is its attribute ID.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    TryFromBytes,
    IntoBytes,
    KnownLayout,
    Immutable,
    Unaligned,
)]
#[repr(u8)]
#[non_exhaustive]
pub enum Kind {
    /// A request to connect.
    Req = 0x10,
    /// Message receipt acknowledged: the answer will take longer.
    Mra,
    /// A rejection.
    Rej,
    /// The reply that accepts a request.
    Rep,
    /// Ready to use: the reply is confirmed.
    Rtu,
    /// A request to disconnect.
    Dreq,
    /// The reply to a DREQ.
    Drep,
    /// A look-up of the QP behind a datagram service.
    SidrReq,
    /// The answer to a look-up.
    SidrRep,
    /// Load alternate path.
    Lap,
    /// Alternate path response.
    Apr,
}

impl Kind {
    /// Every kind, in the order of their attribute IDs.
    pub const ALL: &'static [Self] = &[
        Self::Req,
        Self::Mra,
        Self::Rej,
        Self::Rep,
        Self::Rtu,
        Self::Dreq,
        Self::Drep,
        Self::SidrReq,
        Self::SidrRep,
        Self::Lap,
        Self::Apr,
    ];

    /// The protocol's name for the message, such as `REQ` or `SIDR_REP`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Req => "REQ",
            Self::Mra => "MRA",
            Self::Rej => "REJ",
            Self::Rep => "REP",
            Self::Rtu => "RTU",
            Self::Dreq => "DREQ",
            Self::Drep => "DREP",
            Self::SidrReq => "SIDR_REQ",
            Self::SidrRep => "SIDR_REP",
            Self::Lap => "LAP",
            Self::Apr => "APR",
        }
    }

    /// The size in bytes of the private data field, which ends every message.
    #[inline]
    pub const fn pdata_len(self) -> usize {
        match self {
            Self::Req => 92,
            Self::Mra => 222,
            Self::Rej | Self::Apr => 148,
            Self::Rep => 196,
            Self::Rtu | Self::Drep => 224,
            Self::Dreq => 220,
            Self::SidrReq => 216,
            Self::SidrRep => 136,
            Self::Lap => 168,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
