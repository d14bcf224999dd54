//! The server's clock.

use std::time::{self, Duration};

use rdma_cep::Instant;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Clock {
    began: time::Instant,
    /// How many seconds one second of the protocol's takes.
    pub(crate) scale: f64,
}

impl Clock {
    pub(crate) fn start(scale: f64) -> Self {
        Self { began: time::Instant::now(), scale }
    }

    /// The time since the start, by which programs' timeouts, delays and the QPs' timers are counted.
    pub(crate) fn now(self) -> Duration {
        self.began.elapsed()
    }

    pub(crate) fn at(self, time: Duration) -> time::Instant {
        self.began + time
    }

    /// The time of a simulated port's manager.
    pub(super) fn protocol_time(self) -> Instant {
        Instant::ORIGIN
            + if self.scale == 1.0 { self.now() } else { self.now().div_f64(self.scale) }
    }

    pub(super) fn of_protocol_time(self, time: Instant) -> time::Instant {
        self.at(time.duration_since(Instant::ORIGIN).mul_f64(self.scale))
    }
}
