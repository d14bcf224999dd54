//! What one user's programs may hold in the server.

use std::cell::Cell;
use std::rc::Rc;

use rustix::io::{Errno, Result};

pub(super) const MAX_OBJECTS: usize = 1 << 20;
/// Each ring is a mapping of the server, of which Linux allows 65,530 by default.
pub(super) const MAX_RINGS: usize = 15_000;
/// The sizes of all rings, in KiB. Only the parts that are used take memory.
const MAX_RING_SIZES: usize = 4 << 20;

/// How much is left of something.
#[derive(Clone)]
pub(super) struct Allowance(Rc<Cell<usize>>);

/// A part of an allowance, which goes back when this is dropped.
pub(super) struct Charge(Allowance, usize);

impl Allowance {
    pub(super) fn take(&self, amount: usize) -> Result<Charge> {
        self.0.set(self.0.get().checked_sub(amount).ok_or(Errno::NOMEM)?);
        Ok(Charge(self.clone(), amount))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.0.update(|left| left + self.1);
    }
}

#[derive(Clone)]
pub(super) struct Allowances {
    /// Domains, regions, windows, address handles and attachments to groups.
    pub(super) objects: Allowance,
    pub(super) descriptors: Allowance,
    pub(super) rings: Allowance,
    pub(super) ring_sizes: Allowance,
}

impl Allowances {
    pub(super) fn new(descriptors: usize) -> Self {
        let [objects, descriptors, rings, ring_sizes] =
            [MAX_OBJECTS, descriptors, MAX_RINGS, MAX_RING_SIZES]
                .map(|all| Allowance(Rc::new(Cell::new(all))));
        Self { objects, descriptors, rings, ring_sizes }
    }
}
