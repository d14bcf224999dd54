//! Which connections to tell of, and which of them failed alike.

use std::collections::{BTreeSet, HashMap};

use super::story::Story;
use crate::capture::read::Address;
use crate::cli::FilterArgs;

pub(super) fn matches(story: &Story, filter: &FilterArgs) -> bool {
    let is =
        |wanted: &Option<String>, has: &dyn Fn(&str) -> bool| wanted.as_deref().is_none_or(has);
    let is_host =
        |ip: std::net::IpAddr| story.hosts().any(|host| host == Address::Ip(ip.to_canonical()));
    filter.host.is_none_or(is_host)
        && filter.port.is_none_or(|port| story.ports().contains(&Some(port)))
        && is(&filter.service, &|name| story.service.is_some_and(|it| it.service.name == name))
        && is(&filter.outcome, &|outcome| story.diagnose().outcome == outcome)
        && is(&filter.finding, &|name| story.diagnose().names().contains(name))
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
