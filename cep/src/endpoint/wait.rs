//! One wait, for blocking callers, async callers and event loops alike.

use std::boxed::Box;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::core::Core;
use super::error::Error;
use super::notifier::Notifier;
use super::ownership::{KeepOpen, OwnedCid};
use super::state::EndpointState;
use super::sync::thread::{self, Thread};
use crate::{CallError, Cid};

/// What a wait is about, as its probe sees it.
pub(super) struct Subject<'a> {
    pub(super) endpoint: &'a Arc<KeepOpen>,
    pub(super) cid: Option<Cid>,
    pub(super) owned: &'a mut Option<OwnedCid>,
}

/// Looks at the state, under its lock, and gives the wait's result if it has one.
pub(super) type Probe<T> = fn(&mut EndpointState, Subject<'_>) -> Result<Option<T>, Error>;

/// Which came first, of a wait's result and its [`Canceller`]. It is set under the state's lock.
#[derive(Debug)]
enum Fate {
    Completed,
    Cancelled,
}

/// Something that has begun, and completes exactly once.
///
/// Block on it with [`wait`](Self::wait), `.await` it on any runtime, or
/// [`check`](Self::check) it from an event loop. Dropping it cancels it: a connect is withdrawn and
/// an accept rejected, but a wait for a request or for a disconnect loses nothing.
#[must_use = "wait on it or await it: a connect, an accept or a look-up is cancelled when dropped"]
pub struct Wait<T> {
    endpoint: Arc<KeepOpen>,
    /// `None` for the endpoint as a whole.
    cid: Option<Cid>,
    /// The cid, while the wait owns it. Success moves it into the result.
    owned: Option<OwnedCid>,
    probe: Probe<T>,
    /// The error of the call that should have begun it.
    refused: Option<Box<Error>>,
    /// Its number among the waiters, while it is one.
    number: Option<u64>,
    /// Shared with its cancellers, if it has any.
    fate: Option<Arc<OnceLock<Fate>>>,
    completed: bool,
}

impl<T> Wait<T> {
    /// A wait on something that another handle owns.
    pub(super) fn on(endpoint: &Arc<KeepOpen>, cid: Option<Cid>, probe: Probe<T>) -> Self {
        let (endpoint, owned) = (Arc::clone(endpoint), None);
        Self {
            endpoint,
            cid,
            owned,
            probe,
            refused: None,
            number: None,
            fate: None,
            completed: false,
        }
    }

    pub(super) fn owning(owned: OwnedCid, probe: Probe<T>) -> Self {
        let mut wait = Self::on(&owned.endpoint, Some(owned.cid), probe);
        wait.owned = Some(owned);
        wait
    }

    pub(super) fn unless(mut self, refused: Option<Error>) -> Self {
        self.refused = refused.map(Box::new);
        self
    }

    /// The cid of the connection, look-up or listener, unless the call was refused outright.
    /// If the wait fails, [`get_pdata`](crate::Endpoint::get_pdata) serves it until this is dropped.
    pub fn cid(&self) -> Option<Cid> {
        self.cid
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
        let fate = Arc::clone(self.fate.get_or_insert_default());
        if self.completed {
            fate.get_or_init(|| Fate::Completed);
        }
        Canceller {
            core: Arc::downgrade(&self.endpoint.core),
            cid: self.cid,
            withdraws: self.owned.is_some(),
            fate,
        }
    }

    fn look(&mut self, waker: &Waker) -> Option<Result<T, Error>> {
        if self.completed {
            return Some(Err(CallError::Invalid("this wait has given its result already").into()));
        }
        if let Err(error) = self.endpoint.core.own() {
            return Some(Err(error));
        }
        let subject = Subject { endpoint: &self.endpoint, cid: self.cid, owned: &mut self.owned };
        let result = self.endpoint.core.with(|state| {
            let fate = self.fate.as_deref();
            let result = match self.refused.take() {
                Some(error) => Some(Err(*error)),
                None if fate.and_then(OnceLock::get).is_some() => Some(Err(Error::Cancelled)),
                None => (self.probe)(state, subject).transpose(),
            };
            if let (Some(fate), Some(_)) = (fate, &result) {
                fate.get_or_init(|| Fate::Completed);
            }
            match result {
                None => state.watch(self.cid, &mut self.number, waker),
                Some(_) => state.unwatch(self.cid, self.number.take()),
            }
            if matches!(result, Some(Err(_))) {
                state.wake_acceptor(self.cid);
            }
            result
        })?;
        self.completed = true;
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
        if self.number.is_some() && !self.endpoint.core.is_forked() {
            self.endpoint.core.with(|state| {
                state.unwatch(self.cid, self.number);
                // It may have been the one that a request woke.
                state.wake_acceptor(self.cid);
            });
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
    core: Weak<Core>,
    cid: Option<Cid>,
    /// Whether the wait owns the cid.
    withdraws: bool,
    fate: Arc<OnceLock<Fate>>,
}

impl Canceller {
    /// Completes the wait with [`Error::Cancelled`], unless it has completed. A connect or a look-up
    /// is withdrawn at once, and an accept rejected, whether or not anybody is waiting.
    pub fn cancel(&self) {
        let Some(core) = self.core.upgrade().filter(|core| !core.is_forked()) else { return };
        core.command(|state| {
            if self.fate.set(Fate::Cancelled).is_ok() {
                match self.cid.filter(|_| self.withdraws) {
                    Some(cid) => state.destroy(cid),
                    None => state.wake(self.cid),
                }
            }
        });
    }
}
