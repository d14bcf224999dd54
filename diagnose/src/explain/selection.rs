//! Which connections to tell of, and which of them failed alike.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use super::finding::{Fault, Outcome};
use super::story::Story;
use crate::capture::Address;

/// Which connections a report is about. The default is all of them.
#[derive(Debug, Default)]
pub struct Filter {
    /// Only those from or to this IP address or GID.
    pub host: Option<IpAddr>,
    /// Only those from or to this rdma_cm port.
    pub port: Option<u16>,
    /// Only those of this service.
    pub service: Option<String>,
    /// Only those with this outcome.
    pub outcome: Option<Outcome>,
    /// Only those with this finding.
    pub finding: Option<Fault>,
    /// Show only the one with this number. The summary still counts the others.
    pub connection: Option<usize>,
    /// Show at most this many, troubled ones first.
    pub limit: Option<usize>,
}

impl Filter {
    pub(super) fn matches(&self, story: &Story) -> bool {
        let has = |fault| story.diagnose().findings.iter().any(|it| it.fault == fault);
        let is_host = |ip: IpAddr| story.hosts().any(|host| host == Address::Ip(ip.to_canonical()));
        self.host.is_none_or(is_host)
            && self.port.is_none_or(|port| story.ports().contains(&Some(port)))
            && self
                .service
                .as_ref()
                .is_none_or(|name| story.service.is_some_and(|it| it.service.name == name))
            && self.outcome.is_none_or(|outcome| story.diagnose().outcome == outcome)
            && self.finding.is_none_or(has)
    }
}

/// Connections to one listener that ended in the same way, with the same findings and reasons.
pub(super) struct Cause<'a> {
    pub(super) first: &'a Story,
    pub(super) connections: usize,
}

/// The commonest first.
pub(super) fn causes<'a>(stories: &[&'a Story]) -> Vec<Cause<'a>> {
    let mut causes: HashMap<_, Cause<'_>> = HashMap::new();
    for &story in stories {
        let diagnosis = story.diagnose();
        if diagnosis.is_troubled() {
            let names: BTreeSet<_> = diagnosis.names();
            let reasons = (story.rejection().map(|(_, reason)| reason), story.why_refused());
            let key = (story.ends[1], story.ports()[1], diagnosis.outcome, names, reasons);
            causes.entry(key).or_insert(Cause { first: story, connections: 0 }).connections += 1;
        }
    }
    let mut causes: Vec<_> = causes.into_values().collect();
    causes.sort_by_key(|cause| (std::cmp::Reverse(cause.connections), cause.first.number));
    causes
}
