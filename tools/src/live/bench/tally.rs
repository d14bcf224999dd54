//! The count of a run's cycles, and its report.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::bail;
use hdrhistogram::Histogram;
use indicatif::HumanCount;
use rdma_cep_diagnose::output::json::Object;
use rdma_cep_diagnose::output::text;

/// Long enough for a few lost packets, and short enough to notice a wrong address.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// What becomes of each connection of a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// It stays up, as one of `--idle`.
    Hold,
    /// It is disconnected at once.
    Cycle,
}

pub(super) struct Tally {
    pub(super) goal: Goal,
    unstarted: u64,
    done: u64,
    failed: u64,
    first_failure: Option<String>,
    /// From the call of connect to the reply, in nanoseconds.
    latency: Histogram<u64>,
}

/// All that a report says.
pub(super) struct Measured {
    pub(super) tally: Tally,
    pub(super) elapsed: Duration,
    pub(super) retries: u64,
    /// How often our own listener read wrong private data.
    pub(super) mismatches: u64,
}

impl Tally {
    pub(super) fn new(goal: Goal, count: u64) -> anyhow::Result<Self> {
        let latency = Histogram::new_with_max(2 * CONNECT_TIMEOUT.as_nanos() as u64, 2)?;
        Ok(Self { goal, unstarted: count, done: 0, failed: 0, first_failure: None, latency })
    }

    /// Says whether another connection is to begin, and if so counts it as begun.
    pub(super) fn start_next(&mut self) -> bool {
        // If nothing at all has worked, the rest would only take as long to fail.
        let is_hopeless = self.done == 0 && self.failed > 0;
        let starts = self.unstarted > 0 && !is_hopeless;
        self.unstarted -= u64::from(starts);
        starts
    }

    pub(super) fn note_reply(&mut self, latency: Duration) {
        self.latency.saturating_record(latency.as_nanos() as u64);
    }

    pub(super) fn note_end(&mut self, failure: Option<String>) {
        match failure {
            None => self.done += 1,
            Some(failure) => {
                self.failed += 1;
                self.first_failure.get_or_insert(failure);
            }
        }
    }

    pub(super) fn ended(&self) -> u64 {
        self.done + self.failed
    }

    /// Fails if any connection has.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        let Some(failure) = &self.first_failure else { return Ok(()) };
        let noun = if self.goal == Goal::Hold { "idle connection" } else { "cycle" };
        bail!("{} failed, the first with: {failure}", text::count(self.failed, noun))
    }
}

impl Measured {
    /// Fails if any cycle has, on either side.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        self.tally.check()?;
        if self.mismatches > 0 {
            bail!("the listener read wrong private data {}", text::count(self.mismatches, "time"));
        }
        Ok(())
    }

    pub(super) fn print(&self, json: bool, window: usize) -> io::Result<()> {
        let &Self { ref tally, elapsed, retries, mismatches } = self;
        let rate = (tally.done as f64 / elapsed.as_secs_f64()).round() as u64;
        let failed = tally.failed + mismatches;
        let [p50, p99, max] = [0.5, 0.99, 1.0]
            .map(|quantile| Duration::from_nanos(tally.latency.value_at_quantile(quantile)));
        if json {
            let micros = |time: Duration| time.as_nanos() as f64 / 1000.0;
            return Object::new()
                .value("cycles", tally.done)
                .value("failed", failed)
                .value("cycles_per_second", rate)
                .value("seconds", elapsed.as_secs_f64())
                .value("window", window)
                .value("retries", retries)
                .value("latency_p50_us", micros(p50))
                .value("latency_p99_us", micros(p99))
                .value("latency_max_us", micros(max))
                .print();
        }
        let [elapsed, p50, p99, max] = [elapsed, p50, p99, max].map(text::time);
        let cycles = text::count(tally.done, "cycle");
        writeln!(
            io::stdout(),
            "{} cycles/s: {cycles} in {elapsed}, {window} at a time",
            HumanCount(rate)
        )?;
        writeln!(
            io::stdout(),
            "connect latency: p50 {p50}, p99 {p99}, max {max}\nretries: {retries}, failed: {failed}"
        )
    }
}
