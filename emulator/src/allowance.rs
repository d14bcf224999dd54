//! Who a client is, and what one user's programs may hold in the server.

use std::cell::Cell;
use std::rc::Rc;

use rustix::io::Errno;

use crate::refusal::{Refusal, Result};

/// The most domains, regions, windows, address handles and attachments to groups of one user.
pub const MAX_OBJECTS: u64 = 1 << 20;
/// The sizes of all of one user's queues. Only the parts that are used take memory.
const MAX_QUEUE_BYTES: u64 = 4 << 30;

/// Who has opened a channel.
#[derive(Debug, Clone, Copy, Default)]
pub struct Owner {
    /// The process, or 0 if it is outside the server's PID namespace.
    pub pid: i32,
    /// Its user.
    pub user: u32,
    /// Whether it may bind to ports below 1,024.
    pub is_privileged: bool,
    /// Its network namespace, if that is not the server's. No adapter has an IP address there.
    pub foreign_network: Option<u64>,
}

/// How much is left of something. Clones share the count.
#[derive(Clone)]
pub struct Allowance(Rc<Pool>);

struct Pool {
    left: Cell<u64>,
    /// What is said when too little is left.
    refusal: Refusal,
    /// A larger allowance, of which this is one share.
    whole: Option<Allowance>,
}

/// A part of an allowance, which goes back when this is dropped.
pub struct Charge(Allowance, u64);

impl Allowance {
    /// An allowance of `amount`.
    pub fn new(amount: u64, refusal: Refusal) -> Self {
        Self(Rc::new(Pool { left: Cell::new(amount), refusal, whole: None }))
    }

    /// An allowance whose charges count against this one too.
    pub fn share(&self, amount: u64, refusal: Refusal) -> Self {
        Self(Rc::new(Pool { left: Cell::new(amount), refusal, whole: Some(self.clone()) }))
    }

    fn pools(&self) -> impl Iterator<Item = &Pool> {
        std::iter::successors(Some(&*self.0), |pool| pool.whole.as_ref().map(|whole| &*whole.0))
    }

    /// Takes `amount`, if that much is left.
    pub fn take(&self, amount: u64) -> Result<Charge> {
        if let Some(short) = self.pools().find(|pool| pool.left.get() < amount) {
            return Err(short.refusal.clone());
        }
        for pool in self.pools() {
            pool.left.update(|left| left - amount);
        }
        Ok(Charge(self.clone(), amount))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        for pool in self.0.pools() {
            pool.left.update(|left| left + self.1);
        }
    }
}

/// What one user may hold in the verbs device.
#[derive(Clone)]
pub struct Allowances {
    /// Domains, regions, windows, address handles and attachments to groups.
    pub objects: Allowance,
    /// The bytes of queues.
    pub queue_bytes: Allowance,
    /// The server's descriptors and mappings.
    pub descriptors: Allowance,
}

impl Allowances {
    /// The allowances of a user who has these `descriptors`.
    pub fn new(descriptors: Allowance) -> Self {
        let of = |amount, what: String| {
            let why = format!("one user may have {what}: destroy some");
            Allowance::new(amount, Refusal::at_limit(Errno::NOMEM, why))
        };
        Self {
            objects: of(
                MAX_OBJECTS,
                format!("{MAX_OBJECTS} domains, regions, windows and address handles"),
            ),
            queue_bytes: of(MAX_QUEUE_BYTES, format!("{} GiB of queues", MAX_QUEUE_BYTES >> 30)),
            descriptors,
        }
    }
}
