//! Putting refusals, and what happens in the devices, into the log's words.

use std::collections::HashMap;
use std::io;

use super::World;
use crate::allowance::Owner;
use crate::log::{LogEntry, Note};
use crate::refusal::Refusal;
use crate::verbs::Happening;

/// A program may retry a call millions of times, so the same explanation is given only this often.
const MAX_REPEATS: u32 = 10;
/// The most lines that are remembered.
const MAX_LINES: usize = 4096;

/// What the log has said.
pub(super) struct Told {
    explains: bool,
    counts: HashMap<String, u32>,
}

impl Told {
    pub(super) fn new(explains: bool) -> Self {
        Self { explains, counts: HashMap::new() }
    }

    /// Counts a line, and gives how often it has come.
    fn count(&mut self, line: &str) -> u32 {
        if self.counts.len() >= MAX_LINES {
            self.counts.clear();
        }
        let count = self.counts.entry(line.into()).or_default();
        *count = count.saturating_add(1);
        *count
    }
}

impl World {
    /// Logs a warning, unless it has just been given.
    pub(crate) fn warn(&mut self, words: String) {
        if self.told.count(&words) == 1 {
            self.shared.log.push(LogEntry::Warning(words));
        }
    }

    /// Logs something for a sweep, if this is one.
    pub(crate) fn note(&mut self, note: Note) {
        if self.shared.faults.are_swept() {
            self.shared.log.push(LogEntry::Note(note));
        }
    }

    fn add_explanation(&mut self, words: impl FnOnce() -> String) {
        if let Some(words) = self.told.explains.then(words) {
            match self.told.count(&words) {
                ..MAX_REPEATS => self.shared.log.push(LogEntry::Explanation(words)),
                MAX_REPEATS => self
                    .shared
                    .log
                    .push(LogEntry::Explanation(words + " (this line is not repeated again)")),
                _ => {}
            }
        }
    }

    /// Says why `function` has failed. A limit of the server is always named.
    pub(crate) fn explain(&mut self, owner: Owner, function: &str, refusal: &Refusal) {
        if refusal.is_limit {
            self.warn(format!("{function} fails with {refusal}"));
        } else {
            self.add_explanation(|| format!("pid {}: {function} fails with {refusal}", owner.pid));
        }
    }

    pub(super) fn take_happenings(&mut self) {
        for happening in self.verbs.take_happenings() {
            match &happening {
                Happening::Failed { qpn, status, cause } => {
                    self.note(Note::WorkFailed);
                    self.add_explanation(|| format!("QP {qpn}: {status:?}: {cause}"));
                }
                Happening::CqOverrun { qpn, capacity, .. } => {
                    self.add_explanation(|| format!("QP {qpn} fails, since a completion does not fit its CQ of {capacity} entries"));
                }
                Happening::DirectPathForbidden { errno, .. } => self.add_explanation(|| {
                    let error = io::Error::from_raw_os_error(*errno);
                    format!("the server carries a QP's messages, since its process may not call process_vm_writev on its peer: {error}")
                }),
                Happening::RegionGone { pid, key, start, len, .. } if self.strict.is_none() => self.warn(format!(
                    "work with the key {key:#x} fails, since pid {pid} has unmapped or freed the {len} bytes at {start:#x} \
                     that it had registered: an adapter would reach the old pages, and never what is there now"
                )),
                _ => {}
            }
            if let Some(strict) = &mut self.strict {
                strict.watch(self.shared.clock.now(), happening);
            }
        }
        self.shared.log.extend(
            self.strict.iter_mut().flat_map(|strict| strict.take_findings()).map(LogEntry::Finding),
        );
    }

    pub(super) fn tell_of_recording(&mut self) {
        if let Some(error) = self.shared.net.recording.take_news() {
            self.warn(format!("{error}, so the recording ends here"));
        }
    }
}
