//! The handle of a CEP.

use core::fmt;
use core::num::NonZeroU64;

/// Names a connection, a look-up or a listener, within one manager.
///
/// No number is given out twice, so a cid that outlives its CEP reaches no other.
/// Cids order by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cid {
    pub(crate) serial: Serial,
    pub(crate) slot: Slot,
}

/// An index into a table of CEPs. Slots are reused, so a slot alone is never a handle.
pub(crate) type Slot = u32;

/// Set in the slot of a listener, since listeners have a table of their own.
const LISTENER: Slot = 1 << 31;

/// The part of a cid that is never used again.
pub(crate) type Serial = NonZeroU64;

/// Gives out serials, from 1.
#[derive(Debug, Default)]
pub(crate) struct Serials(u64);

impl Serials {
    #[inline]
    pub(crate) fn next(&mut self) -> Serial {
        self.0 += 1;
        Serial::new(self.0).unwrap_or(Serial::MAX)
    }
}

impl Cid {
    pub(crate) const fn listener(serial: Serial, index: usize) -> Self {
        Self { serial, slot: LISTENER | index as Slot }
    }

    /// Its place in the table of listeners, if it names one.
    #[inline]
    pub(crate) fn listener_index(self) -> Option<usize> {
        (self.slot & LISTENER != 0).then_some((self.slot ^ LISTENER) as usize)
    }

    /// Its number, counting from 1, for logs.
    pub const fn number(self) -> u64 {
        self.serial.get()
    }
}

impl fmt::Display for Cid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serial.fmt(f)
    }
}

impl fmt::Debug for Cid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cid({self})")
    }
}
