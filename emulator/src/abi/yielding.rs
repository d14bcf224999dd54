//! Waiting a few microseconds for another process without sleeping, since a wake-up takes far longer.

use std::time::{Duration, Instant};

/// A call, and a program's work between two calls, mostly take less than this.
pub const BRIEF_WAIT: Duration = Duration::from_micros(50);
/// A yield that has taken this long has fed some other program for a whole time slice.
const LONG_YIELD: Duration = Duration::from_micros(800);
const PAUSE: Duration = Duration::from_millis(200);

/// Gives a thread's core to the process that it waits for, which may need the same core.
///
/// Beside a busy program a yield loses the core for milliseconds, whereas a sleeper gets it back at
/// once. So after one long yield the thread yields no more for a while.
#[derive(Debug, Clone, Copy)]
pub struct Yielder {
    paused_until: Option<Instant>,
}

impl Yielder {
    /// One that is willing to yield.
    pub const NEW: Self = Self { paused_until: None };

    /// Yields, and gives how long that took. `None` means that the thread should sleep instead.
    pub fn try_yield(&mut self, now: Instant) -> Option<Duration> {
        if self.paused_until.is_some_and(|until| now < until) {
            return None;
        }
        std::thread::yield_now();
        let took = now.elapsed();
        self.paused_until = (took >= LONG_YIELD).then(|| now + took + PAUSE);
        Some(took)
    }
}
