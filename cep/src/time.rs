//! Time as an input.

use core::ops::Add;
use core::time::Duration;

use rdma_mad::TimeExponent;

/// A moment on the caller's monotonic clock, whose origin is the caller's choice.
/// Arithmetic saturates, 584 years after the origin.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

impl Instant {
    /// The clock's origin.
    pub const ORIGIN: Self = Self(0);

    /// The time from `earlier` to this moment, or zero if it is not earlier.
    #[inline]
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A length of time in nanoseconds, which is quicker to reckon with than a `Duration`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span(pub(crate) u64);

impl From<Duration> for Span {
    #[inline]
    fn from(time: Duration) -> Self {
        Self(time.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

impl From<TimeExponent> for Span {
    #[inline]
    fn from(exponent: TimeExponent) -> Self {
        Self(const { TimeExponent::masked(0).duration().as_nanos() as u64 } << exponent.get())
    }
}

impl Add for Span {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Instant {
    #[inline]
    pub(crate) fn after(self, span: Span) -> Self {
        Self(self.0.saturating_add(span.0))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, time: Duration) -> Self {
        self.after(time.into())
    }
}
