//! What the server's log tells of one run: its processes, and whether they were shown the fault.

use std::collections::BTreeMap;

use super::run::Process;
use crate::log::{LogEntry, Note};
use crate::strict::Finding;
use crate::symbols::process_name;
use crate::ucma::Milestone;
use crate::ucma::abi::response::EventKind;

/// How many of a process's events are kept.
const LAST_EVENTS: usize = 6;

/// What has followed the fault so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Aftermath {
    /// The fault has yet to fire.
    #[default]
    Before,
    /// It has fired, and nothing has failed since.
    Quiet,
    /// Work or a connection has failed after it, as when a QP allows no retry.
    Shown,
    /// A program has left before anything failed. Whatever fails now may be due to that.
    Left,
}

#[derive(Default)]
pub(super) struct Record {
    /// Each process that has opened a device.
    pub(super) processes: BTreeMap<i32, Process>,
    pub(super) findings: Vec<Finding>,
    aftermath: Aftermath,
}

impl Record {
    /// Takes the log of one turn of the server, and gives the processes that have opened a device in it.
    pub(super) fn note(&mut self, log: Vec<LogEntry>) -> Vec<i32> {
        // The log has a turn's faults at its end, after their effects.
        if log.iter().any(|entry| matches!(entry, LogEntry::Fault(_))) {
            self.advance(Aftermath::Before, Aftermath::Quiet);
        }
        let mut openers = Vec::new();
        for entry in log {
            match entry {
                LogEntry::Note(Note::Opened(pid)) => openers.push(pid),
                LogEntry::Note(Note::Closed) => self.advance(Aftermath::Quiet, Aftermath::Left),
                LogEntry::Note(Note::WorkFailed) => {
                    self.advance(Aftermath::Quiet, Aftermath::Shown)
                }
                LogEntry::Id(milestone, id) => self.note_milestone(id.owner.pid, milestone),
                LogEntry::Finding(finding) => self.findings.push(finding),
                _ => {}
            }
        }
        for &pid in &openers {
            // A process that executes another program changes its name.
            let (name, process) = (process_name(pid), self.process(pid));
            if !name.is_empty() {
                process.name = name;
            }
        }
        openers
    }

    /// Whether the fault has fired, and no program was told of an error that it could have caused.
    pub(super) fn has_hidden_fault(&self) -> bool {
        matches!(self.aftermath, Aftermath::Quiet | Aftermath::Left)
    }

    fn advance(&mut self, from: Aftermath, to: Aftermath) {
        if self.aftermath == from {
            self.aftermath = to;
        }
    }

    fn process(&mut self, pid: i32) -> &mut Process {
        self.processes.entry(pid).or_insert_with(|| Process { pid, ..Process::default() })
    }

    fn note_milestone(&mut self, pid: i32, milestone: Milestone) {
        if let Milestone::Event(EventKind::Rejected | EventKind::Unreachable, _) = milestone {
            self.advance(Aftermath::Quiet, Aftermath::Shown);
        }
        let Process { events, is_server, .. } = self.process(pid);
        match milestone {
            Milestone::Taken(kind, status) => {
                *is_server |= events.is_empty() && kind == EventKind::Request;
                events.drain(..(events.len() + 1).saturating_sub(LAST_EVENTS));
                events.push_back(match status {
                    0 => kind.name().into(),
                    _ => format!("{} ({status})", kind.name()),
                });
            }
            // librdmacm confirms a response itself, and gives the program this event in its place.
            Milestone::Event(kind @ EventKind::Established, _) => {
                if let Some(event) = events.iter_mut().rfind(|it| *it == EventKind::Response.name())
                {
                    *event = kind.name().into();
                }
            }
            _ => {}
        }
    }
}
