//! Putting a story's steps in the order in which they happened, once all have been read.

use std::time::Duration;

use super::Story;
use crate::explain::clocks::duration;
use crate::explain::twins::Twins;

impl Story {
    /// `seen_twice` has the frames of the messages that were captured again later, in order.
    pub(in crate::explain) fn finish(&mut self, seen_twice: &[u64], twins: Option<&Twins>) {
        for step in &mut self.steps {
            step.is_seen_twice = seen_twice.binary_search(&step.frame).is_ok();
            if let Some(twins) = twins.filter(|_| !step.is_seen_twice && step.kind.is_some()) {
                let way = step.from.first(self.ends);
                step.time = step.time.saturating_sub(duration(twins.lateness(way)));
            }
        }
        let has_data_twice = self.traffic.as_ref().is_some_and(|it| it.seen_twice != [0; 2]);
        self.has_both_ends =
            twins.is_some() && (has_data_twice || self.steps.iter().any(|step| step.is_seen_twice));

        // A capture's own order is better than its times, which two processors may stamp a little apart.
        let is_jumbled =
            |pair: &[super::Step]| pair[1].time + Duration::from_millis(1) < pair[0].time;
        if self.steps.windows(2).any(is_jumbled) {
            self.steps.sort_by_key(|step| step.time);
        }
        let start = self.steps.first().map(|step| step.time).unwrap_or_default();
        for index in 0..self.steps.len() {
            let (earlier, [step, ..]) = self.steps.split_at_mut(index) else { break };
            step.time = step.time.saturating_sub(start);
            step.repeat = earlier.iter().any(|it| (it.kind, it.from) == (step.kind, step.from));
        }
    }
}
