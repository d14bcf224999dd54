//! One wait, for blocking callers, async callers and event loops alike.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::Notifier;
use super::hub::Hub;
use super::shared::{Lease, Owner, Shared};
use crate::{CallError, Cid, Error};

/// What a wait is about.
pub(super) struct Subject {
    pub(super) lease: Arc<Lease>,
    /// `None` for the endpoint as a whole.
    pub(super) cid: Option<Cid>,
    /// The cid, while the wait owns it. Success moves it into the result.
    pub(super) owner: Option<Owner>,
}

/// Looks at the hub, under its lock, and gives the wait's result if it has one.
pub(super) type Probe<T> = fn(&mut Hub, &mut Subject) -> Result<Option<T>, Error>;

/// Something that has begun, and completes exactly once.
///
/// Block on it with [`wait`](Self::wait), `.await` it on any runtime, or
/// [`check`](Self::check) it from an event loop. Dropping it cancels it: a connect is withdrawn and
/// an accept rejected, but a wait for a request or for a disconnect loses nothing.
#[must_use = "wait on it or await it: a connect, an accept or a look-up is cancelled when dropped"]
pub struct Wait<T> {
    subject: Subject,
    probe: Probe<T>,
    /// The error of the call that should have begun it.
    refused: Option<Error>,
    /// Its number among the hub's waiters, once it has been polled.
    number: Option<u64>,
    cancelled: Option<Arc<AtomicBool>>,
    completed: bool,
}

impl<T> Wait<T> {
    /// A wait on something that another handle owns.
    pub(super) fn on(lease: &Arc<Lease>, cid: Option<Cid>, probe: Probe<T>) -> Self {
        let subject = Subject { lease: Arc::clone(lease), cid, owner: None };
        Self { subject, probe, refused: None, number: None, cancelled: None, completed: false }
    }

    pub(super) fn owning(owner: Owner, probe: Probe<T>) -> Self {
        let mut wait = Self::on(&owner.lease, Some(owner.cid), probe);
        wait.subject.owner = Some(owner);
        wait
    }

    pub(super) fn unless(mut self, refused: Option<Error>) -> Self {
        self.refused = refused;
        self
    }

    /// The cid of the connection, look-up or listener, unless the call was refused outright.
    /// If the wait fails, [`get_pdata`](crate::Endpoint::get_pdata) serves it until this is dropped.
    pub fn cid(&self) -> Option<Cid> {
        self.subject.cid
    }

    /// Blocks until it completes.
    pub fn wait(mut self) -> Result<T, Error> {
        loop {
            if let Some(result) = self.wait_timeout(Duration::MAX) {
                return result;
            }
        }
    }

    /// Blocks for at most `timeout`. After `None` it is still under way, and can be waited on again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T, Error>> {
        let (start, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
        loop {
            if let Some(result) = self.look(&waker) {
                return Some(result);
            }
            thread::park_timeout(timeout.checked_sub(start.elapsed())?);
        }
    }

    /// Gives the result if there is one. If not, `notifier` becomes readable when there may be.
    pub fn check(&mut self, notifier: &Notifier) -> Option<Result<T, Error>> {
        self.look(&notifier.waker())
    }

    /// A way for another thread to cancel it.
    pub fn canceller(&mut self) -> Canceller {
        Canceller {
            shared: Arc::downgrade(self.subject.lease.shared()),
            cid: self.subject.cid,
            cancelled: Arc::clone(self.cancelled.get_or_insert_default()),
        }
    }

    fn look(&mut self, waker: &Waker) -> Option<Result<T, Error>> {
        if self.completed {
            return Some(Err(CallError::Invalid("this wait has given its result already").into()));
        }
        let shared = Arc::clone(self.subject.lease.shared());
        let result = self.refused.take().map(Err).or_else(|| {
            shared.with(|hub| {
                let cancelled =
                    self.cancelled.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
                let result = if cancelled {
                    Err(Error::Cancelled)
                } else {
                    (self.probe)(hub, &mut self.subject)
                };
                let (result, number) =
                    (result.transpose(), *self.number.get_or_insert_with(|| hub.next_wait()));
                hub.watch(self.subject.cid, number, result.is_none().then_some(waker));
                result
            })
        })?;
        (self.completed, self.number) = (true, None);
        if matches!(result, Err(Error::Cancelled)) {
            self.subject.owner = None;
        }
        Some(result)
    }
}

impl<T> Future for Wait<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().look(context.waker()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Wait<T> {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.subject.lease.shared().with(|hub| hub.watch(self.subject.cid, number, None));
        }
    }
}

impl<T> fmt::Debug for Wait<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wait")
            .field("cid", &self.cid())
            .field("completed", &self.completed)
            .finish()
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Cancels a [`Wait`] from elsewhere.
#[derive(Debug, Clone)]
pub struct Canceller {
    shared: Weak<Shared>,
    cid: Option<Cid>,
    cancelled: Arc<AtomicBool>,
}

impl Canceller {
    /// Completes the wait with [`Error::Cancelled`], unless it has completed.
    pub fn cancel(&self) {
        // The lock orders this store before the waiter's next look.
        self.cancelled.store(true, Ordering::Relaxed);
        if let Some(shared) = self.shared.upgrade() {
            shared.with(|hub| hub.wake(self.cid));
        }
    }
}
