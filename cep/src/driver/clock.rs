//! The system's monotonic clock, in the manager's terms.

use std::time::{self, Duration};

use crate::Instant;

/// Its origin is the moment at which it was made.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock {
    origin: time::Instant,
    /// How many of the system's seconds one of the manager's takes, unless that is 1.
    pub(crate) scale: Option<f64>,
}

impl Clock {
    pub(crate) fn new() -> Self {
        Self { origin: time::Instant::now(), scale: None }
    }

    pub(crate) fn now(self) -> Instant {
        self.at(time::Instant::now())
    }

    pub(crate) fn at(self, time: time::Instant) -> Instant {
        let elapsed = time.saturating_duration_since(self.origin);
        Instant::ORIGIN + self.scale.map_or(elapsed, |scale| elapsed.div_f64(scale))
    }

    /// `None` if it is further off than the system can count.
    pub(crate) fn to_system(self, time: Instant) -> Option<time::Instant> {
        self.origin.checked_add(self.system_duration(time.duration_since(Instant::ORIGIN)))
    }

    pub(crate) fn system_duration(self, duration: Duration) -> Duration {
        let scaled = |scale| {
            Duration::try_from_secs_f64(duration.as_secs_f64() * scale).unwrap_or(Duration::MAX)
        };
        self.scale.map_or(duration, scaled)
    }
}
