//! The size of a run, by the flags and their defaults.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rdma_cep::Config;

use crate::cli::{BenchArgs, Via};

pub(super) struct Plan {
    pub(super) window: usize,
    pub(super) cycles: u64,
    pub(super) idle: u64,
    repeats_early: bool,
}

impl Plan {
    pub(super) fn new(args: &BenchArgs) -> Self {
        let is_in_process_udp = args.address.is_none() && args.link.via == Via::Udp;
        let (window, cycles) = if is_in_process_udp { (1024, 1_000_000) } else { (128, 10_000) };
        Self {
            window: args.window.unwrap_or(window) as usize,
            cycles: args.cycles.unwrap_or(cycles),
            idle: args.idle,
            repeats_early: args.repeats.are_early,
        }
    }

    /// The settings under which no limit holds a whole window back.
    pub(super) fn config(&self) -> Config {
        let mut config = Config::default();
        config.window = self.window;
        config.repeats_early = self.repeats_early;
        config.backlog = config.backlog.max(2 * self.window);
        config.max_half_open = config.max_half_open.max(2 * self.window);
        config.max_queued_datagrams = config.max_queued_datagrams.max(4 * self.window);
        config.max_queued_events = config.max_queued_events.max(8 * self.window);
        config
    }

    /// The bar leaves the terminal when it is dropped.
    pub(super) fn progress_bar(&self) -> anyhow::Result<ProgressBar> {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} cycles")?;
        Ok(ProgressBar::new(self.cycles).with_style(style).with_finish(ProgressFinish::AndClear))
    }
}
