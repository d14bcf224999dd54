//! The waits that sleep on one thing, and the wake-ups that are owed to them.

use std::boxed::Box;
use std::collections::BTreeMap;
use std::task::Waker;
use std::vec::Vec;

/// The waits that sleep on a connection, a listener or the endpoint, each under its number.
///
/// Most things have one wait at a time, which then needs no search and no allocation.
#[derive(Default)]
pub(super) struct Waiters {
    newest: Option<(u64, Waker)>,
    #[expect(clippy::box_collection, reason = "every connection has this field, and few use it")]
    older: Option<Box<BTreeMap<u64, Waker>>>,
}

impl Waiters {
    /// `number` is higher than any before it.
    pub(super) fn insert(&mut self, number: u64, waker: Waker) {
        if let Some((number, waker)) = self.newest.replace((number, waker)) {
            self.older.get_or_insert_default().insert(number, waker);
        }
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<Waker> {
        let newest = self.newest.take_if(|(own, _)| *own == number).map(|(_, waker)| waker);
        newest.or_else(|| self.older.as_mut()?.remove(&number))
    }

    /// Removes the wait that fell asleep last, so that a busy thread stays warm and idle ones stay idle.
    fn pop(&mut self) -> Option<Waker> {
        self.newest.take().or_else(|| self.older.as_mut()?.pop_last()).map(|(_, waker)| waker)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.newest.is_none() && self.older.as_ref().is_none_or(|older| older.is_empty())
    }
}

/// Wakers that are to be woken, or just dropped, once the lock is released: either can run any code.
#[derive(Default)]
#[must_use]
pub(super) struct Wakeups {
    woken: Vec<Waker>,
    discarded: Option<Waker>,
}

impl Wakeups {
    pub(super) fn wake_one(&mut self, waiters: &mut Waiters) {
        if let Some(waker) = waiters.pop() {
            self.woken.push(waker);
        }
    }

    pub(super) fn wake_all(&mut self, waiters: &mut Waiters) {
        while let Some(waker) = waiters.pop() {
            self.woken.push(waker);
        }
    }

    /// Wakes something that is not a wait.
    pub(super) fn wake_also(&mut self, waker: &Waker) {
        self.woken.push(waker.clone());
    }

    /// Call it at most once under each lock.
    pub(super) fn discard(&mut self, waker: Waker) {
        debug_assert!(self.discarded.is_none());
        self.discarded = Some(waker);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.woken.is_empty() && self.discarded.is_none()
    }

    pub(super) fn deliver(self) {
        self.woken.into_iter().for_each(Waker::wake);
    }
}
