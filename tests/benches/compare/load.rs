//! The three ways in which the table of interfaces has cycles made and timed.

use std::time::Instant;

use rdma_cep_tests::cycles::Cycles;
use rdma_cep_tests::lab::{Host, Process};

/// The window of every column but the first.
pub(crate) const WIDE: usize = 1000;
/// Idle connections are ordered in parts, since the lab takes a long silence for a failure.
const HOLD_PARTS: usize = 10;

pub(crate) trait Load {
    /// Has `window` clients at once make `each` cycles each, and gives the cycles a second.
    fn rate(&mut self, window: usize, each: usize) -> f64;
    /// Begins to open `count` connections, beside which all later cycles run.
    fn begin_holding(&mut self, count: usize);
    /// Waits until those are open.
    fn await_holding(&mut self) {}
}

/// Two managers in this process.
impl Load for Cycles {
    fn rate(&mut self, window: usize, each: usize) -> f64 {
        let start = Instant::now();
        match window {
            1 => self.run_batches::<1>(each),
            Self::BATCH => self.run(window * each),
            WIDE => self.run_batches::<WIDE>(window * each),
            _ => panic!("no batch has the size {window}"),
        }
        (window * each) as f64 / start.elapsed().as_secs_f64()
    }

    fn begin_holding(&mut self, count: usize) {
        self.hold(count);
    }
}

/// A program that stays, and takes the orders of `examples/loads/orders.rs`.
impl Load for Process {
    fn rate(&mut self, window: usize, each: usize) -> f64 {
        let answer = self.say(&format!("cycles {window} {each}")).line().0;
        answer.parse().expect(&answer)
    }

    fn begin_holding(&mut self, count: usize) {
        for _ in 0..HOLD_PARTS {
            self.say(&format!("hold {}", count / HOLD_PARTS));
        }
    }

    fn await_holding(&mut self) {
        for _ in 0..HOLD_PARTS {
            self.expect("held");
        }
    }
}

/// A command that is run anew for each figure, with the variables `WINDOW`, `CYCLES` and `IDLE`.
pub(crate) struct Rerun<'a> {
    machine: &'a Host,
    command: String,
    /// Finds the rate in the command's output.
    rate_in: fn(&str) -> f64,
    idle: usize,
}

impl<'a> Rerun<'a> {
    pub(crate) fn new(machine: &'a Host, command: String, rate_in: fn(&str) -> f64) -> Self {
        Self { machine, command, rate_in, idle: 0 }
    }
}

impl Load for Rerun<'_> {
    fn rate(&mut self, window: usize, each: usize) -> f64 {
        let size = format!("WINDOW={window} CYCLES={} IDLE={}", window * each, self.idle);
        (self.rate_in)(&self.machine.run(&format!("export {size}; {}", self.command)))
    }

    fn begin_holding(&mut self, count: usize) {
        self.idle = count;
    }
}
