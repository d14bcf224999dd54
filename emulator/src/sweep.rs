//! Running a command once cleanly, and then under each fault that its run could have met.

mod descendants;
mod plan;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::low_level::signal_name;

use self::descendants::Descendants;
use crate::abi::protocol::CRASH_VARIABLE;
use crate::faults::{Rule, Subject};
use crate::launch::Signals;
use crate::launch::private::Private;
use crate::log::LogEntry;
use crate::node::Ports;
use crate::ucma::Milestone;
use crate::ucma::abi::response::EventKind;
use crate::world::Settings;

/// How many of a process's events are kept.
const LAST_EVENTS: usize = 6;
/// How much of the end of a run's output is kept.
const LAST_OUTPUT: usize = 2000;

/// How a run ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The command ended, with any status.
    Survived(ExitStatus),
    /// The command passed its time.
    Hung,
    /// A served process died of this signal.
    Crashed(i32),
}

/// A served process of a run.
#[derive(Debug, Clone, Default)]
pub struct Process {
    /// Its ID.
    pub pid: i32,
    /// Its name.
    pub name: String,
    /// Whether the first event that it took was a request.
    is_server: bool,
    /// The events that it last took, oldest first, as librdmacm names them.
    pub events: VecDeque<String>,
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
    /// The processes that crashed, or those that were left when it hung.
    pub suspects: Vec<Process>,
    /// Whether its fault fired.
    pub has_fired: bool,
    /// The end of what it printed.
    pub output: String,
    /// How long it took.
    pub time: Duration,
}

impl Run {
    /// Runs that have the same signature have failed alike. An event's status is no part of it.
    pub fn signature(&self) -> impl PartialEq {
        let mut last: Vec<_> = self
            .suspects
            .iter()
            .map(|process| {
                let event = process.events.back().and_then(|event| event.split(' ').next());
                (&*process.name, process.is_server, event)
            })
            .collect();
        last.sort();
        (self.ending, last)
    }
}

/// A command, and what its runs share.
pub struct Sweep {
    command: Vec<OsString>,
    time_scale: f64,
    signals: Signals,
    descendants: Descendants,
    /// Each run's server raises this limit, which the next run's command must not inherit.
    open_files: Rlimit,
}

impl Sweep {
    /// From now on, this process takes care of all its descendants.
    pub fn new(command: Vec<OsString>, time_scale: f64) -> anyhow::Result<Self> {
        Ok(Self {
            command,
            time_scale,
            signals: Signals::catch()?,
            descendants: Descendants::adopt()?,
            open_files: getrlimit(Resource::Nofile),
        })
    }

    /// Makes the clean run. Gives its time, at most `budget` faults to try, and how many there could be.
    pub fn plan(
        &mut self,
        timeout: Duration,
        budget: usize,
    ) -> anyhow::Result<(Duration, Vec<Rule>, u64)> {
        let (Run { ending, suspects, output, time, .. }, counts) = self.run_with(None, timeout)?;
        match ending {
            Ending::Survived(status) if status.success() => {}
            Ending::Survived(status) => {
                bail!("the command fails with no fault, with {status}: mend that first\n{output}")
            }
            Ending::Hung => bail!(
                "the command does not end in {timeout:?} with no fault: make it end, or raise --timeout\n{output}"
            ),
            // A shell or a parent process may have hidden this from the output.
            Ending::Crashed(signal) => {
                let who = suspects.iter().map(Process::to_string);
                bail!(
                    "the command crashes with no fault, with {} in {}: mend that first\n{output}",
                    signal_name(signal).unwrap_or("a signal"),
                    who.reduce(|all, one| format!("{all}, {one}"))
                        .unwrap_or("its own process".into())
                )
            }
        }
        let is_used =
            counts.keys().any(|subject| !matches!(subject, Subject::Listening | Subject::Call(_)));
        ensure!(
            is_used,
            "the command made no connection and sent nothing, so nothing can fail: let it start both ends, with no `cepctl run` of its own"
        );
        let (rules, all) = plan::plan(&counts, budget);
        Ok((time, rules, all))
    }

    /// Runs the command under one fault.
    pub fn run(&mut self, rule: Rule, timeout: Duration) -> anyhow::Result<Run> {
        Ok(self.run_with(Some(rule), timeout)?.0)
    }

    fn run_with(
        &mut self,
        rule: Option<Rule>,
        timeout: Duration,
    ) -> anyhow::Result<(Run, BTreeMap<Subject, u64>)> {
        let (folder, began) = (tempfile::tempdir()?, Instant::now());
        let [crash_log, output] = ["crashes", "output"].map(|name| folder.path().join(name));
        let (_, file) = (File::create(&crash_log)?, File::create(&output)?);
        let streams = (file.try_clone()?, file);
        let settings = Settings {
            rules: rule.into_iter().collect(),
            counts_steps: true,
            time_scale: self.time_scale,
            ..Settings::of(Ports::Private(None))
        };
        setrlimit(Resource::Nofile, self.open_files)?;
        let mut private = Private::start(&self.command, settings, &self.signals, |command| {
            command
                .env(CRASH_VARIABLE, &crash_log)
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(streams.0)
                .stderr(streams.1);
        })?;
        let mut processes = BTreeMap::new();
        let served = private
            .serve_until(began + timeout, &self.signals, |entry| note(&mut processes, &entry));
        let is_alive = |pid: &i32| fs::read_link(format!("/proc/{pid}/exe")).is_ok();
        let left = processes.values().filter(|process| is_alive(&process.pid)).cloned().collect();
        // The device outlives the processes, so that none of them meets its end and crashes of that.
        self.descendants.end();
        let (status, faults) = (served?, private.world().faults());

        let crashes: Vec<[i32; 2]> = (fs::read(&crash_log)?.as_chunks().0.iter())
            .map(|record: &[u8; 8]| zerocopy::transmute!(*record))
            .collect();
        let own = status
            .and_then(|it| it.signal())
            .filter(|it| [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT].contains(it));
        let (ending, suspects) = match (crashes.first(), own, status) {
            (Some(&[_, signal]), ..) => {
                // Several threads of one process may have crashed.
                let pids: BTreeSet<_> = crashes.iter().map(|&[pid, _]| pid).collect();
                let unknown = |pid| Process { pid, ..Process::default() };
                let crashed =
                    pids.into_iter().map(|pid| processes.remove(&pid).unwrap_or(unknown(pid)));
                (Ending::Crashed(signal), crashed.collect())
            }
            (_, Some(signal), _) => (Ending::Crashed(signal), processes.into_values().collect()),
            (.., Some(status)) => (Ending::Survived(status), Vec::new()),
            _ => (Ending::Hung, left),
        };
        let mut output = File::open(output)?;
        let (mut end, len) = (Vec::new(), output.metadata()?.len());
        output
            .seek(SeekFrom::Start(len.saturating_sub(LAST_OUTPUT as u64)))
            .and_then(|_| output.read_to_end(&mut end))?;
        let output = String::from_utf8_lossy(&end).into();
        let run = Run {
            ending,
            suspects,
            has_fired: faults.unfired().is_empty(),
            output,
            time: began.elapsed(),
        };
        Ok((run, faults.counts()))
    }
}

fn note(processes: &mut BTreeMap<i32, Process>, entry: &LogEntry) {
    let LogEntry::Id(milestone, entry) = entry else { return };
    let pid = entry.owner.pid;
    let name = || {
        String::from_utf8_lossy(
            fs::read(format!("/proc/{pid}/comm")).unwrap_or_default().trim_ascii(),
        )
        .into()
    };
    let process =
        processes.entry(pid).or_insert_with(|| Process { pid, name: name(), ..Process::default() });
    let events = &mut process.events;
    match *milestone {
        Milestone::Taken(kind, status) => {
            process.is_server |= events.is_empty() && kind == EventKind::Request;
            events.drain(..(events.len() + 1).saturating_sub(LAST_EVENTS));
            events.push_back(match status {
                0 => kind.name().into(),
                _ => format!("{} ({status})", kind.name()),
            });
        }
        // librdmacm confirms a response itself, and gives the program this event in its place.
        Milestone::Event(kind @ EventKind::Established, _) => {
            let response = events.iter_mut().rfind(|it| *it == EventKind::Response.name());
            response.into_iter().for_each(|it| *it = kind.name().into());
        }
        _ => {}
    }
}
