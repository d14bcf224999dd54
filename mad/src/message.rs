//! The 11 CM messages. "Local" and "remote" in a field's name are from the sender's point of view.

mod alternate;
mod disconnect;
mod rej;
mod rep;
mod req;
mod sidr;

pub use alternate::{Apr, Lap};
pub use disconnect::{Drep, Dreq};
pub use rej::{Redirect, Rej};
pub use rep::{Mra, Rep, Rtu};
pub use req::{QpType, Req};
pub use sidr::{SidrRep, SidrReq};

use crate::{Kind, Value, VendorId};

pub(crate) const PAYLOAD_LEN: usize = 232;
/// The room for additional information in a REJ, an APR and a SIDR_REP.
const INFO_LEN: usize = 72;

/// Bytes did not fit a field of a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{len} bytes of {field} do not fit a {kind}: the limit is {limit}")]
pub struct TooLong {
    kind: Kind,
    field: &'static str,
    len: usize,
    limit: usize,
}

impl TooLong {
    /// Fails if `data` is longer than `limit`, the room for private data in a `kind` of message.
    #[inline]
    pub fn check_pdata(kind: Kind, data: &[u8], limit: usize) -> Result<(), Self> {
        Self::check(kind, "private data", data.len(), limit)
    }

    #[inline]
    fn check(kind: Kind, field: &'static str, len: usize, limit: usize) -> Result<(), Self> {
        if len <= limit { Ok(()) } else { Err(Self { kind, field, len, limit }) }
    }

    /// The most bytes that fit.
    pub fn limit(&self) -> usize {
        self.limit
    }
}

#[inline]
pub(crate) fn fill(
    field: &mut [u8],
    data: &[u8],
    kind: Kind,
    name: &'static str,
) -> Result<(), TooLong> {
    TooLong::check(kind, name, data.len(), field.len())?;
    let (used, padding) = field.split_at_mut(data.len());
    used.copy_from_slice(data);
    if !padding.is_empty() {
        padding.fill(0);
    }
    Ok(())
}

/// Writes additional information, and gives the value of its length field.
fn fill_info(field: &mut [u8; INFO_LEN], data: &[u8], kind: Kind) -> Result<u8, TooLong> {
    fill(field, data, kind, "additional information").map(|()| data.len() as u8)
}

/// A peer may state more than the field holds.
fn stated_info(field: &[u8; INFO_LEN], len: u8) -> &[u8] {
    field.get(..len.into()).unwrap_or(field)
}

/// Enhanced connection establishment: options that a vendor's adapters negotiate.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Ece {
    vendor: VendorId,
    options: u32,
}

impl Ece {
    /// The `options` that `vendor` defines. The default, 0 and 0, offers none.
    pub const fn new(vendor: VendorId, options: u32) -> Self {
        Self { vendor, options }
    }

    /// Who defines the options.
    pub const fn vendor(self) -> VendorId {
        self.vendor
    }

    /// The option bits.
    pub const fn options(self) -> u32 {
        self.options
    }
}

mod sealed {
    use super::PAYLOAD_LEN;

    pub trait Layout {
        #[doc(hidden)]
        fn payload(&self) -> &[u8; PAYLOAD_LEN];
        #[doc(hidden)]
        fn view(payload: &[u8; PAYLOAD_LEN]) -> &Self;
        #[doc(hidden)]
        fn view_mut(payload: &mut [u8; PAYLOAD_LEN]) -> &mut Self;
    }
}
use sealed::Layout;

/// One of the 11 message types.
pub trait Payload: Layout {
    /// Which one.
    const KIND: Kind;
}

macro_rules! messages {
    ($($name:ident)*) => {
        /// A borrowed CM message.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Message<'a> {
            $(
                #[doc = concat!("See [`", stringify!($name), "`].")]
                $name(&'a $name),
            )*
        }

        impl<'a> Message<'a> {
            #[inline]
            pub(crate) fn view(kind: Kind, payload: &'a [u8; PAYLOAD_LEN]) -> Self {
                match kind {
                    $(Kind::$name => Self::$name($name::view(payload)),)*
                }
            }

            /// Calls `visit` with the name and value of each field.
            pub fn for_each_field(&self, visit: impl FnMut(&'static str, Value<'_>)) {
                match self {
                    $(Self::$name(message) => message.for_each_field(visit),)*
                }
            }
        }

        $(
            impl Payload for $name {
                const KIND: Kind = Kind::$name;
            }

            // The transmutes compile only if the layout is exactly one payload long.
            impl Layout for $name {
                #[inline]
                fn payload(&self) -> &[u8; PAYLOAD_LEN] {
                    zerocopy::transmute_ref!(self)
                }

                #[inline]
                fn view(payload: &[u8; PAYLOAD_LEN]) -> &Self {
                    zerocopy::transmute_ref!(payload)
                }

                #[inline]
                fn view_mut(payload: &mut [u8; PAYLOAD_LEN]) -> &mut Self {
                    zerocopy::transmute_mut!(payload)
                }
            }

            impl $name {
                /// The whole private data field.
                #[inline]
                pub fn pdata(&self) -> &[u8] {
                    &self.payload()[PAYLOAD_LEN - Self::KIND.pdata_len()..]
                }

                /// Fills the private data field with `data`, then zeros.
                #[inline]
                pub fn set_pdata(&mut self, data: &[u8]) -> Result<&mut Self, TooLong> {
                    let payload = zerocopy::IntoBytes::as_mut_bytes(self);
                    let field = &mut payload[PAYLOAD_LEN - Self::KIND.pdata_len()..];
                    fill(field, data, Self::KIND, "private data")?;
                    Ok(self)
                }
            }
        )*
    };
}

messages!(Req Mra Rej Rep Rtu Dreq Drep SidrReq SidrRep Lap Apr);
