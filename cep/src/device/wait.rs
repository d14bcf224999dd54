//! A result to block on or to await.

use std::boxed::Box;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use super::core::Owner;
use super::state::{State, Topic};
use crate::{CallError, Error};

/// Looks for the result, under the device's lock. So it must drop no handle.
type Look<T> = Box<dyn FnMut(&mut State) -> Result<Option<T>, Error> + Send>;

enum Stage<T> {
    Waiting(Topic, Look<T>),
    /// The call itself has failed.
    Failed(Error),
    Taken,
}

/// The result of a call on a [`Device`](crate::Device). Block with [`wait`](Self::wait), or `.await` it
/// under any executor.
///
/// Work is posted by its call, and goes on if its wait is dropped. A wait for a message or a request takes
/// one only as it completes, so dropping it loses nothing.
#[must_use = "only the wait tells whether the call has succeeded"]
pub struct Wait<T> {
    stage: Stage<T>,
    number: u64,
    owner: Arc<Owner>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl<T> Wait<T> {
    pub(super) fn new(
        owner: &Arc<Owner>,
        topic: Result<Topic, Error>,
        look: impl FnMut(&mut State) -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let stage = topic.map_or_else(Stage::Failed, |topic| Stage::Waiting(topic, Box::new(look)));
        Self { stage, number: NUMBERS.fetch_add(1, Ordering::Relaxed), owner: Arc::clone(owner) }
    }

    /// Blocks until there is a result.
    pub fn wait(mut self) -> Result<T, Error> {
        self.block(None).expect("with no deadline, only a result ends the wait")
    }

    /// Blocks for up to `timeout`. After `None`, the wait can be used again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T, Error>> {
        self.block(Instant::now().checked_add(timeout))
    }

    fn block(&mut self, deadline: Option<Instant>) -> Option<Result<T, Error>> {
        let owner = Arc::clone(&self.owner);
        let mut locked = match owner.lock() {
            Ok(locked) => locked,
            Err(error) => return Some(Err(error)),
        };
        let (mut is_reader, mut has_blocked) = (false, false);
        let result = loop {
            let result = self.look(&mut locked.state);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if result.is_some() || left == Some(Duration::ZERO) {
                break result;
            }
            if !mem::replace(&mut has_blocked, true) {
                owner.note_blocking(&mut locked);
            }
            is_reader |= !mem::replace(&mut locked.has_reader, true);
            if is_reader {
                // Another thread's call may bring the result, and must then interrupt our sleep.
                self.register(&mut locked.state, Some(Waker::noop()));
                locked = owner.turn(locked, left);
            } else {
                let waker = Waker::from(Arc::new(Unpark(thread::current())));
                self.register(&mut locked.state, Some(&waker));
                owner.unlock(locked);
                thread::park_timeout(left.unwrap_or(Duration::MAX));
                locked = owner.lock().expect("this process had the lock before");
            }
        };
        if has_blocked {
            self.register(&mut locked.state, None);
            locked.has_reader &= !is_reader;
            owner.note_blocking(&mut locked);
        }
        owner.unlock(locked);
        result.inspect(|_| self.finish())
    }

    fn look(&mut self, state: &mut State) -> Option<Result<T, Error>> {
        match &mut self.stage {
            Stage::Waiting(_, look) => {
                look(state).transpose().or_else(|| state.check_open().err().map(Err))
            }
            Stage::Failed(error) => Some(Err(mem::replace(error, Error::Cancelled))),
            Stage::Taken => {
                Some(Err(CallError::Invalid("the wait has given its result already").into()))
            }
        }
    }

    /// Replaces this wait's waker. The old one is only woken, since dropping it may run any code.
    fn register(&self, state: &mut State, waker: Option<&Waker>) {
        let Stage::Waiting(topic, _) = self.stage else { return };
        let wakers = state.wakers.entry(topic).or_default();
        match wakers.iter().position(|(number, _)| *number == self.number) {
            Some(place) if waker.is_some_and(|new| new.will_wake(&wakers[place].1)) => return,
            Some(place) => state.woken.push(wakers.swap_remove(place).1),
            None => {}
        }
        wakers.extend(waker.map(|waker| (self.number, waker.clone())));
        if wakers.is_empty() {
            state.wakers.remove(&topic);
        }
    }

    /// Lets go of what the wait holds. The device's lock must be free.
    fn finish(&mut self) {
        self.stage = Stage::Taken;
    }
}

impl<T> Unpin for Wait<T> {}

impl<T> Future for Wait<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let owner = Arc::clone(&self.owner);
        let mut locked = owner.lock()?;
        let result = self.look(&mut locked.state);
        self.register(&mut locked.state, result.is_none().then_some(context.waker()));
        owner.unlock(locked);
        result.inspect(|_| self.finish()).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Wait<T> {
    fn drop(&mut self) {
        let Stage::Waiting(topic, _) = self.stage else { return };
        let Ok(mut locked) = self.owner.lock() else { return };
        self.register(&mut locked.state, None);
        if let Topic::Work(work) = topic {
            locked.state.results.remove(&work);
        }
        self.owner.unlock(locked);
    }
}

impl<T> fmt::Debug for Wait<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wait").field("number", &self.number).finish_non_exhaustive()
    }
}
