//! What a thread does while it spins on CQs that stay empty, or waits for the server's reply.
//!
//! Its peer may be waiting for the same core, so it yields. Where yielding does not pay, it sleeps.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::abi::yielding::{BRIEF_WAIT, Yielder};
use crate::sys;

/// This many polls take under a microsecond.
const POLLS_BEFORE_REST: u32 = 32;
/// A yield that is quicker than this has found no other thread that wants the core.
const IDLE_YIELD: Duration = Duration::from_nanos(1000);
/// A thread that has its core to itself, or may not yield, spins this long before it rests. That is
/// time enough for a peer on another core.
const SPIN: Duration = Duration::from_micros(20);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Poller {
    yielder: Yielder,
    /// Whether the last rest has let another thread run for a moment.
    shares_core: bool,
    /// When the thread is to rest, if it finds nothing until then.
    next_rest: Instant,
    next_look: Instant,
}

thread_local! {
    /// How many polls in a row have found nothing.
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
    static POLLER: Cell<Option<Poller>> = const { Cell::new(None) };
    static CALLER: Cell<Yielder> = const { Cell::new(Yielder::NEW) };
}

/// Returns once `is_answered`, or when the thread had better sleep.
pub(crate) fn await_briefly(is_answered: impl Fn() -> bool) {
    let (mut yielder, mut waited) = (CALLER.get(), Duration::ZERO);
    while !is_answered()
        && waited < BRIEF_WAIT
        && let Some(took) = yielder.try_yield(Instant::now())
    {
        // A coarse clock may show no time at all, and the wait must end all the same.
        waited += took.max(Duration::from_nanos(100));
    }
    CALLER.set(yielder);
}

/// Counts a poll. Gives `true` when it is time to look whether the server is still there.
pub(crate) fn note_poll(has_found: bool) -> bool {
    let count = if has_found { 0 } else { EMPTY_POLLS.get().wrapping_add(1) };
    EMPTY_POLLS.set(count);
    !has_found && count.is_multiple_of(POLLS_BEFORE_REST) && rest(count == POLLS_BEFORE_REST)
}

#[cold]
fn rest(is_first: bool) -> bool {
    let now = Instant::now();
    let mut poller = POLLER.get().unwrap_or(Poller {
        yielder: Yielder::NEW,
        shares_core: true,
        next_rest: now,
        next_look: now,
    });
    if is_first {
        poller.next_rest = now + SPIN;
    }
    if poller.shares_core || poller.next_rest <= now {
        let took = poller.yielder.try_yield(now);
        poller.shares_core = took.is_some_and(|took| took >= IDLE_YIELD);
        if took.is_none() {
            sys::nap();
            poller.next_rest = Instant::now() + SPIN;
        }
    }
    let looks = poller.next_look <= now;
    if looks {
        poller.next_look = now + LOOK_INTERVAL;
    }
    POLLER.set(Some(poller));
    looks
}
