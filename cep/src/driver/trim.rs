//! When to give back the memory that a storm has left unused.

use core::time::Duration;

use crate::{Instant, Manager};

/// Storms often come in waves, and growing again costs more than waiting.
const FIRST_DELAY: Duration = Duration::from_secs(5);

/// Schedules `shrink_to_fit` once the tables are under an eighth full.
#[derive(Debug, Default)]
pub(crate) struct Trim {
    /// When the next run is due, and the delay that led up to it.
    plan: Option<(Instant, Duration)>,
}

impl Trim {
    /// The earlier of this and the manager's next timer.
    pub(crate) fn or_timer(&self, manager: &Manager) -> Option<Instant> {
        // Destroying CEPs that are over starts no timer, so then a turn is due at once to make the plan.
        let unplanned = || manager.is_mostly_empty().then_some(Instant::ORIGIN);
        let own = self.plan.map(|(due, _)| due).or_else(unplanned);
        manager.poll_timeout().into_iter().chain(own).min()
    }

    /// Says whether it ran.
    pub(crate) fn run_if_due(&mut self, manager: &mut Manager, now: Instant) -> bool {
        if !manager.is_mostly_empty() {
            self.plan = None;
            return false;
        }
        let (due, delay) = *self.plan.get_or_insert((now + FIRST_DELAY, FIRST_DELAY));
        if now < due {
            return false;
        }
        manager.shrink_to_fit();
        // A connection that outlives the storm can keep a table long. Trying ever less often then
        // costs next to nothing.
        self.plan = manager.is_mostly_empty().then(|| (now + delay * 2, delay * 2));
        true
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;
    use crate::{Config, ConnectParams, Qpn, Target};

    #[test]
    fn it_runs_some_time_after_a_storm_and_again_only_while_a_survivor_holds_the_tables() {
        let (mut manager, mut trim) = (Manager::new(Config::default(), 1), Trim::default());
        let at = |seconds| Instant::ORIGIN + Duration::from_secs(seconds);
        let target = Target::ip(([192, 0, 2, 1], 1).into(), ([192, 0, 2, 2], 1).into());
        let connect = |_| manager.connect(at(0), &target, &ConnectParams::new(Qpn::MAX)).unwrap();
        let mut cids: Vec<_> = (0..20_000).map(connect).collect();
        assert!(!trim.run_if_due(&mut manager, at(0)) && trim.plan.is_none());

        let survivor = cids.pop().unwrap();
        cids.into_iter().rev().for_each(|cid| manager.destroy(at(0), cid).unwrap());
        assert_eq!(trim.or_timer(&manager), Some(Instant::ORIGIN));
        let runs = (0..40).filter(|&second| trim.run_if_due(&mut manager, at(second)));
        assert_eq!(runs.collect::<Vec<_>>(), [5, 15, 35]);

        // New connections now take the lowest places, so they hold nothing.
        let newcomer = manager.connect(at(40), &target, &ConnectParams::new(Qpn::MAX)).unwrap();
        manager.destroy(at(40), survivor).unwrap();
        manager.handle_timeout(at(60));
        assert!(trim.run_if_due(&mut manager, at(75)) && trim.plan.is_none());
        assert!(manager.state(newcomer).is_ok());
    }
}
