//! The system's monotonic clock, in the manager's terms.

use std::time;

use crate::Instant;

/// Its origin is the moment at which it was made.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock(time::Instant);

impl Clock {
    pub(crate) fn new() -> Self {
        Self(time::Instant::now())
    }

    pub(crate) fn now(self) -> Instant {
        self.at(time::Instant::now())
    }

    pub(crate) fn at(self, time: time::Instant) -> Instant {
        Instant::ORIGIN + time.saturating_duration_since(self.0)
    }

    /// `None` if it is further off than the system can count.
    pub(crate) fn to_system(self, time: Instant) -> Option<time::Instant> {
        self.0.checked_add(time.duration_since(Instant::ORIGIN))
    }
}
