//! Deciding how a run has ended, from all that was seen of it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use super::run::{Crash, Ending, Process};
use super::tracer::{Death, FATAL};
use crate::symbols::Symbols;

/// Linux keeps this many bytes of a process's name.
const NAME_LEN: usize = 15;
/// The most functions of a backtrace.
const MAX_FUNCTIONS: usize = 24;

/// The names of the processes that a sweep leaves out.
#[derive(Debug, Clone, Default)]
pub struct Ignored(pub Vec<String>);

/// The name that Linux gives to the process of this program.
pub(super) fn name_of(program: &str) -> String {
    let name = program.rsplit('/').next().unwrap_or(program).as_bytes();
    String::from_utf8_lossy(name.get(..NAME_LEN).unwrap_or(name)).into()
}

impl Ignored {
    pub(super) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|own| name_of(own) == name)
    }
}

/// What is known of a run, once all its processes have been ended.
pub(super) struct Evidence {
    /// The command's own process, and its status unless it passed its time.
    pub(super) command: Process,
    pub(super) status: Option<ExitStatus>,
    /// The served processes, and those of them that had to be ended.
    pub(super) processes: BTreeMap<i32, Process>,
    pub(super) left: BTreeSet<i32>,
    pub(super) deaths: BTreeMap<i32, Death>,
    /// Whether the transport has kept the fault from the programs.
    pub(super) has_hidden_fault: bool,
}

impl Evidence {
    /// Gives the ending, and the processes to blame for it.
    pub(super) fn judge(&self, ignored: &Ignored) -> (Ending, Vec<Process>) {
        let mut crashed = self.traced_crashes(ignored);
        if crashed.is_empty() {
            crashed.extend(self.own_crash(ignored));
        }
        let left: Vec<_> =
            self.left.iter().filter_map(|pid| self.processes.get(pid)).cloned().collect();
        // An ignored process is listed in a hang, since it may be the one that the others wait for.
        let is_excused = !left.is_empty() && left.iter().all(|it| ignored.has(&it.name));
        match self.status {
            _ if !crashed.is_empty() => (Ending::Crashed, crashed),
            None if !is_excused => (Ending::Hung, left),
            Some(status) if !status.success() && self.has_hidden_fault => {
                (Ending::Failed, Vec::new())
            }
            _ => (Ending::Survived, Vec::new()),
        }
    }

    fn traced_crashes(&self, ignored: &Ignored) -> Vec<Process> {
        let mut deaths: Vec<_> =
            self.deaths.iter().filter(|(_, death)| !ignored.has(&death.name)).collect();
        deaths.sort_by_key(|(_, death)| death.order);
        let mut symbols = Symbols::default();
        let to_process = |(&pid, death): (&i32, &Death)| {
            let functions = death.frames.iter().flat_map(|frame| symbols.describe(frame));
            let backtrace = functions.take(MAX_FUNCTIONS).collect();
            Process {
                pid,
                name: death.name.clone(),
                crash: Some(Crash { signal: death.signal, backtrace }),
                ..self.processes.get(&pid).cloned().unwrap_or_default()
            }
        };
        deaths.into_iter().map(to_process).collect()
    }

    /// The command's own crash shows in its status, even if it was not traced.
    fn own_crash(&self, ignored: &Ignored) -> Option<Process> {
        let signal = self.status?.signal().filter(|signal| FATAL.contains(signal))?;
        let is_ignored = |process: &Process| ignored.has(&process.name);
        let process = match self.processes.get(&self.command.pid) {
            Some(served) => served,
            // A wrapper such as `timeout` dies of the same signal as its child.
            None if self.processes.values().any(is_ignored) => return None,
            None => &self.command,
        };
        let crash = Some(Crash { signal, backtrace: Vec::new() });
        (!is_ignored(process)).then(|| Process { crash, ..process.clone() })
    }
}
