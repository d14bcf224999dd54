//! How long a peer takes to answer.

use core::time::Duration;

/// The least wait before an early repeat. A busy host's scheduler can hold an answer back nearly this long.
const MIN_WAIT_MICROS: u64 = 20_000;
const ROUND_TRIPS_TO_WAIT: u64 = 3;
/// Each answer that is quicker than usual takes this share off the usual time.
const DECAY: u32 = 16;
/// The usual time of a peer that is never sent an early repeat.
const FOR_EVER: u32 = u32::MAX;

/// Times are in microseconds.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RoundTrip {
    /// The slowest of its recent answers, or 0 if none has been timed.
    usual: u32,
    /// The answer to a message that was repeated cannot be timed. So after an early repeat, new
    /// messages wait at least this long, until one is answered at its first try.
    floor: u32,
}

fn micros(time: Duration) -> u32 {
    time.as_micros().clamp(1, (FOR_EVER - 1).into()) as u32
}

impl RoundTrip {
    pub(crate) fn is_known(self) -> bool {
        self.usual != 0
    }

    fn overdue_micros(self) -> u64 {
        (u64::from(self.usual) * ROUND_TRIPS_TO_WAIT).max(MIN_WAIT_MICROS)
    }

    /// After how long an answer is overdue.
    pub(crate) fn overdue_after(self) -> Duration {
        Duration::from_micros(self.overdue_micros())
    }

    /// How long a new message waits for its first early repeat.
    pub(crate) fn first_wait(self) -> Duration {
        Duration::from_micros(self.overdue_micros().max(self.floor.into()))
    }

    pub(crate) fn note_answer(&mut self, time: Duration) {
        if self.usual != FOR_EVER {
            *self = Self { usual: micros(time).max(self.usual - self.usual / DECAY), floor: 0 };
        }
    }

    /// A message is repeated that has waited for `time`.
    pub(crate) fn note_repeat(&mut self, time: Duration) {
        self.floor = self.floor.max(micros(2 * time));
    }

    pub(crate) fn never_repeat_early(&mut self) {
        self.usual = FOR_EVER;
    }
}
