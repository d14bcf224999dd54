//! What a thread does while it spins on CQs that stay empty.
//!
//! Its peer may be waiting for the same core, so it yields. If that gives the core to some other
//! program for a whole time slice, it sleeps briefly instead, after which it gets the core back at once.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::sys;

/// This many polls take under a microsecond.
const POLLS_BEFORE_REST: u32 = 32;
/// A yield that has taken this long has fed another program, and the thread yields no more for a while.
const LONG_YIELD: Duration = Duration::from_micros(800);
const WHILE: Duration = Duration::from_millis(200);
/// Meanwhile it spins this long between sleeps, which is time enough for a peer on another core.
const SPIN: Duration = Duration::from_micros(20);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Times {
    next_yield: Instant,
    /// When the thread is to sleep, if it finds nothing until then.
    next_sleep: Instant,
    next_look: Instant,
}

thread_local! {
    /// How many polls in a row have found nothing.
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
    static TIMES: Cell<Option<Times>> = const { Cell::new(None) };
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
    let mut times =
        TIMES.get().unwrap_or(Times { next_yield: now, next_sleep: now, next_look: now });
    if times.next_yield <= now {
        sys::sched_yield();
        if now.elapsed() >= LONG_YIELD {
            times.next_yield = Instant::now() + WHILE;
        }
    } else if is_first {
        times.next_sleep = now + SPIN;
    } else if times.next_sleep <= now {
        sys::undisturbed(|| std::thread::sleep(Duration::from_nanos(1)));
        times.next_sleep = Instant::now() + SPIN;
    }
    let looks = times.next_look <= now;
    TIMES.set(Some(Times {
        next_look: if looks { now + LOOK_INTERVAL } else { times.next_look },
        ..times
    }));
    looks
}
