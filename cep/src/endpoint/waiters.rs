//! Who waits on what.

use std::collections::BTreeMap;
use std::mem;
use std::task::Waker;
use std::vec::Vec;

use crate::Cid;

/// What a wait is on, or `None` for the endpoint as a whole, and the wait's own number.
type Key = (Option<Cid>, u64);

#[derive(Default)]
pub(super) struct Waiters {
    asleep: BTreeMap<Key, Waker>,
    last_number: u64,
    wakeups: Wakeups,
}

/// Wakers that are to be woken, or just dropped, once the lock is released: either can run any code.
#[derive(Default)]
#[must_use]
pub(super) struct Wakeups {
    some: Vec<Waker>,
    /// Moved here whole, since a list of them would need memory in proportion.
    all: BTreeMap<Key, Waker>,
    replaced: Option<Waker>,
}

impl Wakeups {
    pub(super) fn deliver(self) {
        self.some.into_iter().chain(self.all.into_values()).for_each(Waker::wake);
    }
}

impl Waiters {
    pub(super) fn new_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Sets or clears the waker of one wait. Call it at most once under each lock.
    pub(super) fn watch(&mut self, on: Option<Cid>, number: u64, waker: Option<&Waker>) {
        debug_assert!(self.wakeups.replaced.is_none());
        self.wakeups.replaced = match waker {
            Some(waker) => self.asleep.insert((on, number), waker.clone()),
            None => self.asleep.remove(&(on, number)),
        };
    }

    pub(super) fn wake(&mut self, on: Option<Cid>) {
        while let Some((&key, _)) = self.asleep.range((on, 0)..=(on, u64::MAX)).next() {
            self.wakeups.some.extend(self.asleep.remove(&key));
        }
    }

    pub(super) fn wake_all(&mut self) {
        self.wakeups.all.append(&mut self.asleep);
    }

    /// Wakes something that is not a wait.
    pub(super) fn wake_also(&mut self, waker: &Waker) {
        self.wakeups.some.push(waker.clone());
    }

    pub(super) fn take_wakeups(&mut self) -> Wakeups {
        mem::take(&mut self.wakeups)
    }
}
