//! What a diagnosis gives.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::explain::finding::{Fault, Finding, Outcome};

/// An answer that takes this long is late.
pub(super) const LATE: Duration = Duration::from_secs(1);

pub(in crate::explain) struct Diagnosis {
    pub(in crate::explain) outcome: Outcome,
    pub(in crate::explain) findings: Vec<Finding>,
    /// What is worth knowing, but is no fault.
    pub(in crate::explain) notes: Vec<String>,
}

impl Diagnosis {
    pub(in crate::explain) fn names(&self) -> BTreeSet<&'static str> {
        self.findings.iter().map(|finding| finding.fault.name()).collect()
    }

    pub(in crate::explain) fn is_troubled(&self) -> bool {
        !self.findings.is_empty()
    }

    pub(super) fn add(&mut self, fault: Fault, words: impl Into<String>) {
        self.findings.push(Finding { fault, words: words.into() });
    }
}
