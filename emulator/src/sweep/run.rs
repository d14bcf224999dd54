//! What one run of the command has come to.

use std::collections::VecDeque;
use std::fmt;
use std::process::ExitStatus;
use std::time::Duration;

use signal_hook::low_level::signal_name;

use crate::faults::Subject;
use crate::strict::Finding;

/// How a run ended. Where several apply, it is the last of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The command ended, with any status, or only ignored processes kept it from that.
    Survived,
    /// The command did not succeed, although the transport hid the fault.
    Failed,
    /// The command passed its time.
    Hung,
    /// A served process crashed.
    Crashed,
}

/// How a process has crashed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Crash {
    /// The signal's number.
    pub signal: i32,
    /// The functions that were running at the signal, innermost first.
    pub backtrace: Vec<String>,
}

impl Crash {
    /// The signal's name, such as `SIGSEGV`.
    pub fn signal_name(&self) -> &'static str {
        signal_name(self.signal).unwrap_or("a signal")
    }
}

/// A served process of a run.
#[derive(Debug, Clone, Default)]
pub struct Process {
    /// Its ID.
    pub pid: i32,
    /// Its name.
    pub name: String,
    /// Whether the first event that it took was a request.
    pub(super) is_server: bool,
    /// The events that it last took, oldest first, as librdmacm names them.
    pub events: VecDeque<String>,
    /// Its crash, if it has had one.
    pub crash: Option<Crash>,
}

impl Process {
    /// A backtrace says best where a process was. Without one, its last event does, whatever its status.
    fn signature(&self) -> impl Ord {
        let has_backtrace = self.crash.as_ref().is_some_and(|crash| !crash.backtrace.is_empty());
        let event = self.events.back().and_then(|event| event.split(' ').next());
        (&self.name, &self.crash, (!has_backtrace).then_some((self.is_server, event)))
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {})", self.name.escape_debug(), self.pid)
    }
}

/// One run of the command.
#[derive(Debug, Clone)]
pub struct Run {
    /// How it ended.
    pub ending: Ending,
    /// The command's status, unless it passed its time.
    pub status: Option<ExitStatus>,
    /// The processes that crashed, in that order, or those that were left when it hung.
    pub suspects: Vec<Process>,
    /// What `--strict` has found.
    pub findings: Vec<Finding>,
    /// What has limited the judgement, such as a process that could not be traced.
    pub warnings: Vec<String>,
    /// What its fault was to strike.
    pub subject: Option<Subject>,
    /// Whether its fault fired.
    pub has_fired: bool,
    /// The end of what it printed.
    pub output: String,
    /// How long it took.
    pub time: Duration,
}

impl Run {
    /// Runs that have the same signature have gone wrong alike.
    pub fn signature(&self) -> impl PartialEq {
        let mut suspects: Vec<_> = self.suspects.iter().map(Process::signature).collect();
        suspects.sort();
        suspects.dedup();
        // Most programs fail with the status 1, whether their race is in connecting or in moving data.
        let failure = (self.status, matches!(self.subject, Some(Subject::Message(_))));
        (self.ending, (self.ending == Ending::Failed).then_some(failure), suspects)
    }

    /// The crash that came first.
    pub fn first_crash(&self) -> Option<&Crash> {
        self.suspects.first()?.crash.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use rdma_cep::mad::Kind;

    use super::*;

    #[test]
    fn failures_in_the_handshake_and_in_the_data_are_two_findings() {
        let subjects =
            [Subject::Message(Kind::Rep), Subject::Message(Kind::Rtu), Subject::Data, Subject::Rnr];
        let runs = subjects.map(|subject| Run {
            ending: Ending::Failed,
            status: Some(ExitStatus::from_raw(1 << 8)),
            suspects: Vec::new(),
            findings: Vec::new(),
            warnings: Vec::new(),
            subject: Some(subject),
            has_fired: true,
            output: String::new(),
            time: Duration::ZERO,
        });
        let [rep, rtu, data, rnr] = runs.each_ref().map(Run::signature);
        assert!(rep == rtu && data == rnr && rtu != data);
    }
}
