//! Making connections fail on purpose. A fault acts on packets or on the device, and never on a
//! program's events, so a program sees only what Linux could show it.
//!
//! | File | Job |
//! |---|---|
//! | `rule` | The words of `--fault` |
//! | `transport` | Faults of CM messages |
//! | [`sweep`], `plan`, `descendants` | `cepctl faults`: running a command under each fault in turn |
//!
//! Faults of data packets are in `machine/fabric.rs`, and those of a moment in `server/moments.rs`.

mod descendants;
mod plan;
mod rule;
pub mod sweep;
pub(crate) mod transport;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use self::rule::{Action, Rule, Subject, When};

struct Injector {
    /// Each rule, and whether it has fired.
    rules: Vec<(Rule, bool)>,
    /// How often each subject has come up.
    counts: BTreeMap<Subject, u64>,
    random: fastrand::Rng,
    /// What has fired and is not logged yet, each as the rule that would repeat just that.
    fired: Vec<Rule>,
}

/// Decides when faults fire. Its clones share their counts. The default has no rules, and counts nothing.
#[derive(Clone, Default)]
pub struct Faults(Option<Arc<Mutex<Injector>>>);

impl Faults {
    /// `seed` decides the rules that have a chance.
    pub fn new(rules: &[Rule], seed: u64) -> Self {
        let rules = rules.iter().map(|rule| (*rule, false)).collect();
        let injector = Injector {
            rules,
            counts: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
            fired: Vec::new(),
        };
        Self(Some(Arc::new(Mutex::new(injector))))
    }

    fn lock(&self) -> Option<MutexGuard<'_, Injector>> {
        Some(self.0.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn are_counted(&self) -> bool {
        self.0.is_some()
    }

    /// Counts one more of `subject`, and gives what is to be done to it.
    pub(crate) fn strike(&self, subject: Subject) -> Vec<Action> {
        let Some(mut injector) = self.lock() else { return Vec::new() };
        let Injector { rules, counts, random, fired } = &mut *injector;
        let count = *counts.entry(subject).and_modify(|count| *count += 1).or_insert(1);
        let mut actions = Vec::new();
        for (rule, has_fired) in rules.iter_mut().filter(|(rule, _)| rule.subject == subject) {
            let fires = match rule.when {
                When::Always => true,
                When::Nth(nth) => nth == count,
                When::Percent(percent) => random.f64() * 100.0 < percent,
            };
            if fires {
                *has_fired = true;
                fired.push(Rule { when: When::Nth(count), ..*rule });
                actions.push(rule.action);
            }
        }
        actions
    }

    pub(crate) fn take_fired(&self) -> Vec<Rule> {
        self.lock().map(|mut it| std::mem::take(&mut it.fired)).unwrap_or_default()
    }

    /// The rules that have never fired, each with how often its subject came up.
    pub fn unfired(&self) -> Vec<(Rule, u64)> {
        let Some(injector) = self.lock() else { return Vec::new() };
        let unfired = injector.rules.iter().filter(|(_, has_fired)| !has_fired);
        unfired
            .map(|(rule, _)| (*rule, injector.counts.get(&rule.subject).copied().unwrap_or(0)))
            .collect()
    }

    fn counts(&self) -> BTreeMap<Subject, u64> {
        self.lock().map(|it| it.counts.clone()).unwrap_or_default()
    }
}
