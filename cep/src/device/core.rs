//! A device's lock, and whose thread reads its socket.
//!
//! Passing a packet from one thread to another costs more than the packet itself. So a thread that blocks
//! on a wait reads the socket itself, if no other does. The device's own thread does so the rest of the
//! time, and stands by while the application keeps coming back.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{self, Duration};
use std::{fmt, io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use umad_io::Udp;

use super::state::State;
use crate::driver::clock::Clock;
use crate::{CLOSE_LIMIT, Config, Error, Instant, Notifier};

/// How long the socket may go unread after a blocking wait, in the hope that another follows.
const STAND_BY: Duration = Duration::from_millis(1);
/// How many batches a call reads before it runs a timer that is overdue.
const MAX_CATCH_UP: usize = 16;

pub(super) struct Locked {
    pub(super) state: State,
    /// Whether some thread reads the socket now.
    pub(super) has_reader: bool,
    /// When that thread will wake by itself, if it sleeps with no lock.
    sleeps_until: Option<Option<Instant>>,
    /// When a thread last blocked on a wait, or stopped doing so.
    pub(super) last_blocked: Option<time::Instant>,
    /// A second descriptor of the socket, to sleep on with no lock.
    socket: Option<Arc<OwnedFd>>,
    is_standing_by: bool,
    /// When a close stops waiting for the peers.
    closes_at: Option<Instant>,
}

pub(super) struct Core {
    locked: Mutex<Locked>,
    /// It wakes the device's thread while that stands by.
    stand_by: Condvar,
    /// It wakes the thread that sleeps on the socket.
    interrupt: Notifier,
    clock: Clock,
    opened_in: forkguard::Guard,
}

pub(super) type Guard<'a> = MutexGuard<'a, Locked>;

impl Core {
    /// It fails in a child of the process that opened the device, where another thread may have held the lock.
    pub(super) fn lock(&self) -> Result<Guard<'_>, Error> {
        if self.opened_in.clone().detected_fork() { Err(Error::Forked) } else { Ok(self.relock()) }
    }

    fn relock(&self) -> Guard<'_> {
        self.locked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Frees the lock, and wakes whoever has something to do now.
    pub(super) fn unlock(&self, mut locked: Guard<'_>) {
        let has_waiters = !locked.state.wakers.is_empty();
        let is_worker_needed = locked.is_standing_by && !locked.has_reader && has_waiters;
        let has_news = !locked.state.woken.is_empty() || !locked.state.has_port();
        let due = locked.state.stack.poll_timeout();
        // A reader that is the application's may be waiting for just what has happened.
        let must_look = |until: &mut Option<Instant>| {
            has_news || due.is_some_and(|due| until.is_none_or(|it| due < it))
        };
        let is_reader_needed = locked.sleeps_until.take_if(must_look).is_some();
        let woken = mem::take(&mut locked.state.woken);
        drop(locked);
        if is_worker_needed {
            self.stand_by.notify_one();
        }
        if is_reader_needed {
            self.interrupt.notify();
        }
        woken.into_iter().for_each(std::task::Waker::wake);
    }

    /// Makes a call on a device that is open, and sends what follows from it.
    pub(super) fn call<T>(
        &self,
        call: impl FnOnce(&mut State, Instant) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (mut locked, now) = (self.lock()?, self.clock.now());
        locked.state.check_open()?;
        // A pause of this process must not be taken for silence from its peers.
        for _ in 0..MAX_CATCH_UP {
            if locked.state.stack.poll_timeout().is_none_or(|due| now < due)
                || !locked.state.read(now)
            {
                break;
            }
        }
        let result = call(&mut locked.state, now);
        locked.state.advance(now);
        self.unlock(locked);
        result
    }

    /// Makes a call that sends nothing, also once the device has closed.
    pub(super) fn inspect<T>(
        &self,
        look: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        look(&mut self.lock()?.state)
    }

    /// Sleeps until a packet comes, a timer is due or `limit` passes, and serves what has come. The
    /// caller has set `has_reader`.
    pub(super) fn turn<'a>(&'a self, mut locked: Guard<'a>, limit: Option<Duration>) -> Guard<'a> {
        let (now, due) = (self.clock.now(), locked.state.stack.poll_timeout());
        let until = [due, limit.map(|limit| now + limit)].into_iter().flatten().min();
        if let Some(socket) = locked.socket.clone().filter(|_| until.is_none_or(|it| now < it)) {
            locked.sleeps_until = Some(until);
            let woken = mem::take(&mut locked.state.woken);
            drop(locked);
            woken.into_iter().for_each(std::task::Waker::wake);
            self.sleep(&socket, until.map(|until| until.duration_since(now)));
            drop(socket);
            locked = self.relock();
            locked.sleeps_until = None;
        } else {
            // A long transfer must not keep the other threads from the lock.
            self.unlock(locked);
            locked = self.relock();
        }
        let now = self.clock.now();
        locked.state.read(now);
        locked.state.advance(now);
        locked
    }

    fn sleep(&self, socket: &OwnedFd, time: Option<Duration>) {
        let mut watched =
            [PollFd::new(socket, PollFlags::IN), PollFd::new(&self.interrupt, PollFlags::IN)];
        // A signal only ends the sleep early.
        let _ = poll(&mut watched, time.and_then(|time| Timespec::try_from(time).ok()).as_ref());
        if !watched[1].revents().is_empty() {
            self.interrupt.clear();
        }
    }

    /// The device's own thread.
    fn work(&self) {
        let mut locked = self.relock();
        while locked.state.has_port() {
            let left = locked.closes_at.map(|end| end.duration_since(self.clock.now()));
            if left.is_some_and(|left| {
                left.is_zero() || locked.state.stack.manager().unanswered_dreqs() == 0
            }) {
                break;
            }
            let expects_caller = locked.state.wakers.is_empty()
                && left.is_none()
                && locked.last_blocked.is_some_and(|time| time.elapsed() < STAND_BY);
            if locked.has_reader || expects_caller {
                locked = self.stand_by(locked);
            } else {
                locked.has_reader = true;
                locked = self.turn(locked, left);
                locked.has_reader = false;
            }
        }
        locked.state.free_port();
        locked.socket = None;
        self.unlock(locked);
    }

    fn stand_by<'a>(&'a self, mut locked: Guard<'a>) -> Guard<'a> {
        if !locked.state.woken.is_empty() {
            self.unlock(locked);
            return self.relock();
        }
        locked.is_standing_by = true;
        // A reader that has slept for long is in no hurry, and an idle device must use no CPU.
        let is_idle = locked.has_reader
            && locked.last_blocked.is_none_or(|time| time.elapsed() > 4 * STAND_BY);
        let mut locked = if is_idle {
            locked.last_blocked = None;
            self.stand_by.wait(locked).unwrap_or_else(PoisonError::into_inner)
        } else {
            self.stand_by.wait_timeout(locked, STAND_BY).unwrap_or_else(PoisonError::into_inner).0
        };
        locked.is_standing_by = false;
        locked
    }

    /// Notes that a thread blocks on a wait, or has stopped doing so.
    pub(super) fn note_blocking(&self, locked: &mut Locked) {
        // With no time noted, the device's thread may be standing by with no timer.
        if locked.last_blocked.replace(time::Instant::now()).is_none() {
            self.stand_by.notify_one();
        }
    }
}

/// What the application's handles share. The device's thread has only the core, so the last handle ends it.
pub(super) struct Owner {
    core: Arc<Core>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Owner {
    pub(super) fn start(udp: Udp, config: Config) -> io::Result<Arc<Self>> {
        let locked = Locked {
            socket: Some(Arc::new(udp.as_fd().try_clone_to_owned()?)),
            state: State::new(udp, config)?,
            has_reader: false,
            sleeps_until: None,
            last_blocked: None,
            is_standing_by: false,
            closes_at: None,
        };
        let core = Arc::new(Core {
            locked: Mutex::new(locked),
            stand_by: Condvar::new(),
            interrupt: Notifier::new()?,
            clock: Clock::new(),
            opened_in: forkguard::new(),
        });
        let for_thread = Arc::clone(&core);
        let thread =
            thread::Builder::new().name("rdma-device".into()).spawn(move || for_thread.work())?;
        Ok(Arc::new(Self { core, thread: Mutex::new(Some(thread)) }))
    }

    pub(super) fn close(&self, limit: Duration) {
        let Ok(mut locked) = self.core.lock() else { return };
        let now = self.clock.now();
        locked.closes_at.get_or_insert(now + limit);
        locked.state.begin_close(now);
        locked.state.advance(now);
        self.unlock(locked);
        self.stand_by.notify_one();
        self.interrupt.notify();
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A waker that the thread runs may drop the last handle.
        if let Some(thread) = thread.filter(|it| it.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }
}

impl Deref for Owner {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.close(CLOSE_LIMIT);
        // After a fork the thread is the parent's, and must not even be detached.
        mem::forget(self.thread.get_mut().unwrap_or_else(PoisonError::into_inner).take());
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").finish_non_exhaustive()
    }
}
