//! Putting waits to sleep, and waking them.

use std::task::Waker;
use std::time::{Duration, Instant};

use super::EndpointState;
use crate::Cid;
use crate::endpoint::waiters::{Waiters, Wakeups};
use crate::values::cid::Slot;

/// A request wakes one of its listener's waiters. That one may be a future that nobody polls any
/// more, so if the request is still there after this long, they are all woken.
const WAKE_ALL_AFTER: Duration = Duration::from_millis(50);
/// How many connections have their waits woken under one lock, once the endpoint has stopped.
const WAKE_BATCH: usize = 256;

/// What a wait is on: a cid, or with `None` the endpoint as a whole.
type On = Option<Cid>;

impl EndpointState {
    /// The waits on a thing, unless it is destroyed, and the place for their wake-ups.
    fn waiters(&mut self, on: On) -> Option<(&mut Waiters, &mut Wakeups)> {
        let waiters = match on {
            None => &mut self.waiters,
            Some(cid) if cid.listener_index().is_some() => {
                &mut self.backlogs.get_mut(&cid)?.waiters
            }
            Some(cid) => {
                self.places.values().get(cid.slot.index())?.progress_of(cid)?;
                &mut self.places[cid.slot].waiters
            }
        };
        Some((waiters, &mut self.wakeups))
    }

    /// Gives a wait a waker and a `number`, in place of any that it had.
    /// Call this or [`unwatch`](Self::unwatch) at most once under each lock.
    pub(in crate::endpoint) fn watch(&mut self, on: On, number: &mut Option<u64>, waker: &Waker) {
        self.unwatch(on, *number);
        self.last_wait += 1;
        let number = *number.insert(self.last_wait);
        let (waiters, _) = self.waiters(on).expect("a wait on a destroyed cid has its result");
        waiters.insert(number, waker.clone());
    }

    pub(in crate::endpoint) fn unwatch(&mut self, on: On, number: Option<u64>) {
        if let Some(number) = number
            && let Some((waiters, wakeups)) = self.waiters(on)
            && let Some(waker) = waiters.remove(number)
        {
            wakeups.discard(waker);
        }
    }

    pub(in crate::endpoint) fn wake(&mut self, on: On) {
        if let Some((waiters, wakeups)) = self.waiters(on) {
            wakeups.wake_all(waiters);
        }
    }

    /// Wakes one waiter, if `listener` is one and has a request that nobody has taken.
    pub(in crate::endpoint) fn wake_acceptor(&mut self, listener: On) {
        let backlog = listener.and_then(|listener| self.backlogs.get_mut(&listener));
        let Some(backlog) = backlog.filter(|backlog| !backlog.is_empty()) else { return };
        self.wakeups.wake_one(&mut backlog.waiters);
        if !backlog.waiters.is_empty() {
            self.wake_all_at.get_or_insert_with(|| Instant::now() + WAKE_ALL_AFTER);
            self.wake_worker_if_needed();
        }
    }

    /// Wakes the waits on the endpoint and its listeners, and on a batch of slots from `first` on. Gives the
    /// next slot, if any is left. Waking all at once would need memory in proportion to the connections.
    pub(in crate::endpoint) fn wake_from(&mut self, first: usize) -> Option<usize> {
        self.wake(None);
        for backlog in self.backlogs.values_mut() {
            self.wakeups.wake_all(&mut backlog.waiters);
        }
        let (slots, next) = (self.places.values().len(), first + WAKE_BATCH);
        for slot in (first..next.min(slots)).map(Slot::new) {
            self.wakeups.wake_all(&mut self.places[slot].waiters);
        }
        (next < slots).then_some(next)
    }
}
