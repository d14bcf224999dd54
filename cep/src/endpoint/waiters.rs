//! Who waits on what.

use std::boxed::Box;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::mem;
use std::task::Waker;
use std::vec::Vec;

use rustc_hash::FxHashMap;

use crate::Cid;

/// What a wait is on: a cid, or with `None` the endpoint as a whole.
type On = Option<Cid>;

/// The waits that sleep, each with its number. Most things have one, which a hash finds quickly.
#[derive(Default)]
struct Asleep {
    first: FxHashMap<On, (u64, Waker)>,
    others: BTreeMap<(On, u64), Waker>,
}

impl Asleep {
    fn newest_other(&self, on: On) -> Option<(On, u64)> {
        self.others.range((on, 0)..=(on, u64::MAX)).next_back().map(|(&key, _)| key)
    }

    /// Removes one that fell asleep lately, so that a busy thread stays warm and idle ones stay idle.
    fn take_one(&mut self, on: On) -> Option<Waker> {
        let first = self.first.remove(&on).map(|(_, waker)| waker);
        first.or_else(|| self.others.remove(&self.newest_other(on)?))
    }

    fn remove(&mut self, on: On, number: u64) -> Option<Waker> {
        match self.first.entry(on) {
            Entry::Occupied(first) if first.get().0 == number => Some(first.remove().1),
            _ => self.others.remove(&(on, number)),
        }
    }

    fn insert(&mut self, on: On, number: u64, waker: Waker) {
        match self.first.entry(on) {
            Entry::Vacant(first) => _ = first.insert((number, waker)),
            Entry::Occupied(_) => _ = self.others.insert((on, number), waker),
        }
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    asleep: Asleep,
    last_number: u64,
    wakeups: Wakeups,
}

/// Wakers that are to be woken, or just dropped, once the lock is released: either can run any code.
#[derive(Default)]
#[must_use]
pub(super) struct Wakeups {
    some: Vec<Waker>,
    /// Moved here whole, since a list of them would need memory in proportion.
    all: Option<Box<Asleep>>,
    replaced: Option<Waker>,
}

impl Wakeups {
    pub(super) fn deliver(self) {
        self.some.into_iter().for_each(Waker::wake);
        if let Some(all) = self.all {
            let first = all.first.into_values().map(|(_, waker)| waker);
            first.chain(all.others.into_values()).for_each(Waker::wake);
        }
    }
}

impl Waiters {
    /// Gives a wait a waker and a `number`, in place of any that it had.
    /// Call this or [`unwatch`](Self::unwatch) at most once under each lock.
    pub(super) fn watch(&mut self, on: On, number: &mut Option<u64>, waker: &Waker) {
        self.unwatch(on, *number);
        self.last_number += 1;
        self.asleep.insert(on, *number.insert(self.last_number), waker.clone());
    }

    pub(super) fn unwatch(&mut self, on: On, number: Option<u64>) {
        debug_assert!(self.wakeups.replaced.is_none());
        self.wakeups.replaced = number.and_then(|number| self.asleep.remove(on, number));
    }

    pub(super) fn wake(&mut self, on: On) {
        while self.wake_one(on) {}
    }

    /// Says whether others sleep on.
    pub(super) fn wake_one(&mut self, on: On) -> bool {
        self.wakeups.some.extend(self.asleep.take_one(on));
        self.asleep.newest_other(on).is_some()
    }

    /// Call it at most once under each lock.
    pub(super) fn wake_all(&mut self) {
        self.wakeups.all = Some(Box::new(mem::take(&mut self.asleep)));
    }

    /// Wakes something that is not a wait.
    pub(super) fn wake_also(&mut self, waker: &Waker) {
        self.wakeups.some.push(waker.clone());
    }

    pub(super) fn take_wakeups(&mut self) -> Wakeups {
        mem::take(&mut self.wakeups)
    }

    pub(super) fn shrink(&mut self) {
        self.asleep.first.shrink_to_fit();
    }
}
