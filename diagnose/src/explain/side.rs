//! The two sides of a connection.

use std::fmt;
use std::ops::{Index, IndexMut, Not};

/// It indexes an array of two, which has the active side's value first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    /// The side that sent the request.
    Active,
    Passive,
}

impl Side {
    pub(super) const BOTH: [Self; 2] = [Self::Active, Self::Passive];

    /// This side's value, and then the other's.
    pub(super) fn first<T: Copy>(self, values: [T; 2]) -> [T; 2] {
        [values[self], values[!self]]
    }
}

impl Not for Side {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Active => Self::Passive,
            Self::Passive => Self::Active,
        }
    }
}

impl<T> Index<Side> for [T; 2] {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        &self[side as usize]
    }
}

impl<T> IndexMut<Side> for [T; 2] {
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self[side as usize]
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Active => "active",
            Self::Passive => "passive",
        })
    }
}
