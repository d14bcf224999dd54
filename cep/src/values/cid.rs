//! The handle of a CEP, and the table position inside it.

use alloc::vec::Vec;
use core::num::{NonZeroU32, NonZeroU64};
use core::{fmt, ops};

/// Names a connection, a look-up or a listener, within one manager.
///
/// No number is given out twice, so a cid that outlives its CEP reaches no other.
/// Cids order by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cid {
    pub(crate) serial: Serial,
    pub(crate) slot: Slot,
}

/// Listeners have a table of their own. Their slots count from here, where no CEP's can reach.
const FIRST_LISTENER: usize = 1 << 31;
/// In a cid as an integer. The other bits tell 134 million places apart.
const SERIAL_BITS: u32 = 36;

impl Cid {
    pub(crate) fn listener(serial: Serial, index: usize) -> Self {
        Self { serial, slot: Slot::new(FIRST_LISTENER + index) }
    }

    /// Its position in the table of listeners, if it names one.
    pub(crate) fn listener_index(self) -> Option<usize> {
        self.slot.index().checked_sub(FIRST_LISTENER)
    }

    /// The cid as an integer, never 0, for callers in other languages.
    /// [`Manager::cid`](crate::Manager::cid) turns it back.
    pub fn to_bits(self) -> u64 {
        let index = self.listener_index().unwrap_or(self.slot.index()) as u64;
        let place = index << 1 | u64::from(self.listener_index().is_some());
        (place + 1) << SERIAL_BITS | self.number() & ((1 << SERIAL_BITS) - 1)
    }

    /// The slot of the cid that gave `bits`.
    pub(crate) fn slot_in(bits: u64) -> Option<Slot> {
        let place = (bits >> SERIAL_BITS).checked_sub(1)? as usize;
        Some(Slot::new((place >> 1) + (place & 1) * FIRST_LISTENER))
    }

    /// Its number, counting from 1, for logs.
    pub const fn number(self) -> u64 {
        self.serial.get()
    }
}

impl fmt::Display for Cid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

impl fmt::Debug for Cid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cid({self})")
    }
}

/// The part of a cid that is never used again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
// A cid then needs no padding. Each event holds two cids, and a small board has little room.
#[repr(Rust, packed(4))]
pub(crate) struct Serial(NonZeroU64);

impl Serial {
    pub(crate) const MIN: Self = Self(NonZeroU64::MIN);

    pub(crate) const fn get(self) -> u64 {
        self.0.get()
    }
}

/// Gives out serials, from 1.
#[derive(Debug, Default)]
pub(crate) struct Serials(u64);

impl Serials {
    pub(crate) fn next(&mut self) -> Serial {
        self.0 += 1;
        Serial(NonZeroU64::new(self.0).unwrap_or(NonZeroU64::MAX))
    }
}

/// A position in a table. Slots are used again, so a slot alone is never a handle.
///
/// It holds the index plus one, so that an `Option<Slot>` takes four bytes too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(NonZeroU32);

impl Slot {
    pub(crate) fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    pub(crate) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// One value for each slot of some table, kept beside that table.
#[derive(Debug, Default)]
pub(crate) struct BySlot<T>(Vec<T>);

impl<T: Default> BySlot<T> {
    /// Makes room for `slot`, and for all before it. New values are the default.
    pub(crate) fn cover(&mut self, slot: Slot) {
        if self.0.len() <= slot.index() {
            self.grow(slot);
        }
    }

    #[cold]
    fn grow(&mut self, slot: Slot) {
        self.0.resize_with(slot.index() + 1, T::default);
    }

    /// Allocates for `slots`, and no more.
    pub(crate) fn reserve(&mut self, slots: usize) {
        self.0.reserve_exact(slots.saturating_sub(self.0.len()));
    }

    /// Forgets all but the first `slots`, and frees their memory.
    pub(crate) fn shrink_to(&mut self, slots: usize) {
        self.0.truncate(slots);
        self.0.shrink_to_fit();
    }

    pub(crate) fn values(&self) -> &[T] {
        &self.0
    }
}

impl<T> ops::Index<Slot> for BySlot<T> {
    type Output = T;

    fn index(&self, slot: Slot) -> &T {
        &self.0[slot.index()]
    }
}

impl<T> ops::IndexMut<Slot> for BySlot<T> {
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.0[slot.index()]
    }
}
