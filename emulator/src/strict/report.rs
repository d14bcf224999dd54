//! Turning a mistake into a finding, once for each place in the program.

use std::collections::HashSet;

use super::callers::{Caller, Callers};
use super::finding::{Finding, Kind};
use crate::symbols::Frame;

/// After this many findings, nobody needs more.
const MAX_FINDINGS: usize = 1000;

#[derive(Default)]
pub(super) struct Report {
    pub(super) callers: Callers,
    given: HashSet<(Kind, Vec<Frame>)>,
    pub(super) findings: Vec<Finding>,
}

impl Report {
    /// `what` is a sentence, and `deed` says what `caller` did, as in "It was posted".
    pub(super) fn add(&mut self, kind: Kind, what: &str, deed: &str, caller: &Caller) {
        if self.given.len() >= MAX_FINDINGS || !self.given.insert((kind, caller.place())) {
            return;
        }
        let place = self.callers.describe(caller);
        let made = place.as_ref().map(|place| format!(" {deed} in {place}.")).unwrap_or_default();
        let text = format!("{what}{made} {}", kind.remedy());
        self.findings.push(Finding {
            kind,
            text,
            place,
            pid: caller.pid,
            process: caller.process.to_string(),
        });
    }
}
