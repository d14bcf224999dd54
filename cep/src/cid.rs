//! The handle of an endpoint.

use core::fmt;

/// Names a connection, a look-up or a listener, within one manager.
///
/// No number is given out twice, so a cid that outlives its endpoint reaches no other.
/// Cids order by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cid {
    pub(crate) serial: u64,
    pub(crate) slot: Slot,
}

/// An index into a table of endpoints. Slots are reused, so a slot alone is never a handle.
pub(crate) type Slot = u32;

impl Cid {
    /// Listeners are not in the table of endpoints.
    pub(crate) const fn listener(serial: u64) -> Self {
        Self { serial, slot: Slot::MAX }
    }

    /// Its number, counting from 1, for logs.
    pub const fn number(self) -> u64 {
        self.serial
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
