//! The server's log.

use std::fmt;

use rdma_cep::mad::RejectReason;
use serde_json::{Map, Value, json};

use crate::faults::Rule;
use crate::strict::Finding;
use crate::ucma::abi::response::EventKind;
use crate::ucma::{Entry, Milestone};

/// A JSON object.
pub type Row = Map<String, Value>;

/// One line of the server's log.
pub enum LogEntry {
    /// An ID has begun to listen, or its connection has begun or ended.
    Id(Milestone, Box<Entry>),
    /// The port of this name has come, and is served.
    PortAdded(String),
    /// The port of this name has gone.
    PortRemoved(String),
    /// A fault has fired. As a rule, this would repeat just that.
    Fault(Rule),
    /// Something that the operator should mend.
    Warning(String),
    /// Why a call was refused, or why work has failed. These come only if they were asked for.
    Explanation(String),
    /// `--strict` has found a mistake of a program.
    Finding(Finding),
    /// Something that only a sweep needs to know.
    Note(Note),
}

/// What the log has only while steps are counted for a sweep.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Note {
    /// The process of this ID has opened a device.
    Opened(i32),
    /// A program has closed a device, or has ended.
    Closed,
    /// Work of a QP has failed, and was not merely flushed.
    WorkFailed,
}

fn event_of(milestone: Milestone) -> (&'static str, Option<RejectReason>) {
    match milestone {
        Milestone::Listening => ("listening", None),
        Milestone::Event(EventKind::Established, _) => ("established", None),
        Milestone::Event(EventKind::Rejected, why) => {
            ("rejected", Some(RejectReason::masked(why as u16)))
        }
        Milestone::Event(EventKind::Unreachable, 1..) => ("rejected", None),
        Milestone::Event(EventKind::Unreachable, _) => ("timed_out", None),
        Milestone::Event(..) => ("disconnected", None),
        Milestone::Taken(kind, _) => (kind.name(), None),
    }
}

/// An object without the keys that are null.
pub(crate) fn row(objects: impl IntoIterator<Item = Value>) -> Row {
    let objects = objects
        .into_iter()
        .filter_map(|it| if let Value::Object(it) = it { Some(it) } else { None });
    objects.flatten().filter(|(_, value)| !value.is_null()).collect()
}

pub(crate) fn identity(Entry { key, owner, id }: &Entry) -> Value {
    let [local, peer] = [id.local, id.peer].map(|end| end.map(|end| end.to_string()));
    json!({ "id": key, "pid": owner.pid, "uid": owner.user, "local": local, "peer": peer })
}

impl LogEntry {
    /// Whether a server's log shows it. The events that a program takes are only for a sweep.
    pub fn is_shown(&self) -> bool {
        !matches!(self, Self::Id(Milestone::Taken(..), _) | Self::Note(_))
    }

    /// The line as `--json` prints it.
    pub fn to_json(&self) -> Row {
        match self {
            Self::Id(milestone, entry) => {
                let (event, reason) = event_of(*milestone);
                let reason = json!({ "reason": reason.map(RejectReason::get), "reason_name": reason.and_then(RejectReason::name) });
                row([json!({ "event": event }), identity(entry), reason])
            }
            Self::PortAdded(port) => row([json!({ "event": "port_added", "port": port })]),
            Self::PortRemoved(port) => row([json!({ "event": "port_removed", "port": port })]),
            Self::Fault(rule) => row([json!({ "event": "fault", "fault": rule.to_string() })]),
            Self::Warning(message) => row([json!({ "event": "warning", "message": message })]),
            Self::Explanation(message) => {
                row([json!({ "event": "explanation", "message": message })])
            }
            Self::Finding(finding) => row([finding.to_json()]),
            Self::Note(_) => Row::new(),
        }
    }
}

impl fmt::Display for LogEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(milestone, entry) => {
                let (event, reason) = event_of(*milestone);
                let ends: Vec<_> = [entry.id.local, entry.id.peer]
                    .iter()
                    .flatten()
                    .map(ToString::to_string)
                    .collect();
                write!(
                    f,
                    "pid {} id {} {}: {}",
                    entry.owner.pid,
                    entry.key,
                    ends.join(" to "),
                    event.replace('_', " ")
                )?;
                reason.map_or(Ok(()), |reason| write!(f, " with reason {reason}"))
            }
            Self::PortAdded(port) => write!(f, "{port} has come, and is served"),
            Self::PortRemoved(port) => write!(f, "{port} has gone, and its IDs have ended"),
            Self::Fault(rule) => write!(f, "fault {rule} fired"),
            Self::Warning(message) => write!(f, "warning: {message}"),
            Self::Explanation(message) => f.write_str(message),
            Self::Finding(finding) => finding.fmt(f),
            Self::Note(note) => write!(f, "{note:?}"),
        }
    }
}
