//! Making things fail on purpose. A fault acts on packets or on a device, and never on a program's
//! events, so a program sees only what Linux could show it.
//!
//! [`Faults::fire`] is the one place that decides whether a rule fires. The network carries out what
//! is done to a packet, and the world what is done to a device.

mod rule;

use std::collections::BTreeMap;
use std::fmt;

pub use self::rule::{Action, Call, Place, Rule, Site, Subject, When};

/// The most rules at a time.
pub const MAX_RULES: usize = 1024;

struct Armed {
    rule: Rule,
    /// How often its subject has come up in its place.
    count: u64,
    has_fired: bool,
}

/// A rule that has never fired, so that its test has proved nothing.
#[derive(Debug, Clone, Copy)]
pub struct Unfired {
    pub(crate) rule: Rule,
    /// How often its subject has come up.
    count: u64,
}

impl fmt::Display for Unfired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { rule, count }, times) = (self, if self.count == 1 { "time" } else { "times" });
        write!(f, "fault {rule} never fired: {} came up {count} {times}", rule.subject)
    }
}

/// The rules in force.
pub struct Faults {
    rules: Vec<Armed>,
    /// For a sweep: how often each subject has come up.
    counts: Option<BTreeMap<Subject, u64>>,
    random: fastrand::Rng,
    /// What has fired and is not logged yet, each as the rule that would repeat just that.
    fired: Vec<Rule>,
}

impl Faults {
    /// No rule yet. `seed` decides those that have a chance, and with `counts` every step is counted.
    pub fn new(seed: u64, counts: bool) -> Self {
        let (counts, random) = (counts.then(BTreeMap::new), fastrand::Rng::with_seed(seed));
        Self { rules: Vec::new(), counts, random, fired: Vec::new() }
    }

    /// Puts a rule in force. Its occurrences count from now.
    pub fn add(&mut self, rule: Rule) {
        self.rules.push(Armed { rule, count: 0, has_fired: false });
    }

    /// Takes away the rules that `is_it` picks, and gives them.
    pub fn remove(&mut self, is_it: impl Fn(&Rule) -> bool) -> Vec<Rule> {
        self.rules.extract_if(.., |armed| is_it(&armed.rule)).map(|armed| armed.rule).collect()
    }

    /// The rules in force.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = &Rule> {
        self.rules.iter().map(|armed| &armed.rule)
    }

    /// Whether steps are counted at all.
    pub fn are_counted(&self) -> bool {
        !self.rules.is_empty() || self.counts.is_some()
    }

    /// Whether every step is counted, as for a sweep.
    pub(crate) fn are_swept(&self) -> bool {
        self.counts.is_some()
    }

    /// Counts one more of `subject`, and gives the rules that fire. `sites` are where it happens: the
    /// two ends of a packet or a connection, as far as they are ours.
    pub fn fire(&mut self, subject: Subject, sites: [Option<Site>; 2]) -> Vec<Rule> {
        self.fire_where(subject, |place| place.has(sites))
    }

    /// The same, for what happens on all the devices of a host.
    pub fn fire_on_host(&mut self, subject: Subject, host: u8) -> Vec<Rule> {
        self.fire_where(subject, |place| match place {
            Place::Device(site) => site.host == host,
            _ => place.has([Some(Site { host, device: 0 }), None]),
        })
    }

    fn fire_where(&mut self, subject: Subject, is_there: impl Fn(Place) -> bool) -> Vec<Rule> {
        if let Some(counts) = &mut self.counts {
            *counts.entry(subject).or_default() += 1;
        }
        let mut firing = Vec::new();
        for armed in
            self.rules.iter_mut().filter(|it| it.rule.subject == subject && is_there(it.rule.place))
        {
            armed.count += 1;
            let fires = match armed.rule.when {
                When::Always => true,
                When::Nth(nth) => nth == armed.count,
                When::Percent(percent) => self.random.f64() * 100.0 < percent,
            };
            if fires {
                armed.has_fired = true;
                self.fired.push(Rule { when: When::Nth(armed.count), ..armed.rule });
                firing.push(armed.rule);
            }
        }
        firing
    }

    /// Fires the rules of the moment `now` that have not fired yet.
    pub fn fire_now(&mut self) -> Vec<Rule> {
        let new = self.rules.iter_mut().filter(|it| it.rule.subject == Subject::Now);
        let firing: Vec<_> = new
            .filter_map(|it| (!std::mem::replace(&mut it.has_fired, true)).then_some(it.rule))
            .collect();
        self.fired.extend(&firing);
        firing
    }

    pub(crate) fn take_fired(&mut self) -> Vec<Rule> {
        std::mem::take(&mut self.fired)
    }

    /// The rules that have never fired.
    pub fn unfired(&self) -> Vec<Unfired> {
        let unfired = self.rules.iter().filter(|armed| !armed.has_fired);
        unfired.map(|&Armed { rule, count, .. }| Unfired { rule, count }).collect()
    }

    /// How often each subject has come up, if that was asked for.
    pub fn counts(&self) -> BTreeMap<Subject, u64> {
        self.counts.clone().unwrap_or_default()
    }
}
