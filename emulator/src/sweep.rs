//! Running a command once cleanly, and then under each fault that its run could have met.
//!
//! | File | Job |
//! |---|---|
//! | `plan` | Which faults are tried, and which of them the transport hides |
//! | `run`, `record` | What a run has come to, and what the server's log tells of it |
//! | `ptrace`, `stack`, `tracer` | Seeing a process crash, and where |
//! | `descendants` | Ending all that a run has started |
//! | `judge` | Deciding how a run has ended |

mod descendants;
mod judge;
mod plan;
mod ptrace;
mod record;
mod run;
mod stack;
mod tracer;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::ensure;
use rustix::process::{Resource, Rlimit, WaitOptions, getrlimit, setrlimit};

use self::descendants::{Descendants, is_running};
pub use self::judge::Ignored;
use self::judge::{Evidence, name_of};
pub use self::plan::Steps;
use self::record::Record;
pub use self::run::{Crash, Ending, Process, Run};
use self::tracer::{Change, Tracer};
use crate::faults::Rule;
use crate::launch::Signals;
use crate::launch::private::Private;
use crate::node::{Cluster, Ports};
use crate::strict::Kind;
use crate::world::Settings;

/// How much of the end of a run's output is kept.
const LAST_OUTPUT: u64 = 2000;

/// A sanitizer's report must end in a signal to count as a crash. The search for leaks must be off,
/// since it needs `ptrace` for itself. AddressSanitizer reads the first variable too, after its own.
const SANITIZER_OPTIONS: [(&str, &str); 2] =
    [("LSAN_OPTIONS", "abort_on_error=1:detect_leaks=0"), ("UBSAN_OPTIONS", "abort_on_error=1")];

/// What all runs of a sweep have in common.
#[derive(Debug, Clone)]
pub struct Options {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The hosts and their devices, if there is more than the one device.
    pub cluster: Option<Cluster>,
    /// How many seconds one second of the protocol's takes.
    pub time_scale: f64,
    /// Whether each run is strict.
    pub is_strict: bool,
    /// The mistakes that a strict run lets pass.
    pub allowed: Vec<Kind>,
    /// The processes that are neither traced nor blamed.
    pub ignored: Ignored,
}

/// A command, and what its runs share.
pub struct Sweep {
    options: Options,
    signals: Signals,
    descendants: Descendants,
    tracer: Tracer,
    /// Each run's server raises this limit, which the next run's command must not inherit.
    open_files: Rlimit,
}

impl Sweep {
    /// From now on, this process takes care of all its descendants.
    pub fn new(options: Options) -> anyhow::Result<Self> {
        Ok(Self {
            options,
            signals: Signals::catch()?,
            descendants: Descendants::adopt()?,
            tracer: Tracer::default(),
            open_files: getrlimit(Resource::Nofile),
        })
    }

    /// Runs the command under one fault or none, and gives the steps that it has reached too.
    pub fn run(&mut self, rule: Option<Rule>, timeout: Duration) -> anyhow::Result<(Run, Steps)> {
        let (output, began) = (tempfile::tempfile()?, Instant::now());
        let mut private = self.start(rule, &output)?;
        let (mut record, mut refusals) = (Record::default(), BTreeMap::new());
        let served = self.serve(&mut private, began + timeout, &mut record, &mut refusals);
        let left: BTreeSet<_> =
            record.processes.keys().copied().filter(|pid| is_running(*pid)).collect();
        // The device outlives the processes, so that none of them meets its end and crashes of that.
        self.tracer.close();
        self.descendants.end(&mut self.tracer);

        let (world, Options { command, allowed, ignored, .. }) = (private.world(), &self.options);
        let has_hidden_fault = rule.is_some_and(plan::can_be_hidden)
            && record.has_hidden_fault()
            && !world.has_struck_unreliable_packet();
        let Record { processes, mut findings, .. } = record;
        findings.retain(|it| !allowed.contains(&it.kind) && !ignored.has(&it.process));
        let name = name_of(&command[0].to_string_lossy());
        let evidence = Evidence {
            command: Process { pid: private.pid(), name, ..Process::default() },
            status: served?,
            processes,
            left,
            deaths: self.tracer.take_deaths(),
            has_hidden_fault,
        };
        let (ending, suspects) = evidence.judge(ignored);
        let mut warnings: Vec<_> = refusals.into_iter().map(untraced).collect();
        if rule.is_none() {
            warnings.extend(needless_names(ignored, &evidence));
        }
        let run = Run {
            ending,
            status: evidence.status,
            suspects,
            findings,
            warnings,
            subject: rule.map(|rule| rule.subject),
            has_fired: world.faults().unfired().is_empty(),
            output: end_of(&output)?,
            time: began.elapsed(),
        };
        Ok((run, Steps(world.faults().counts())))
    }

    fn start(&self, rule: Option<Rule>, output: &File) -> anyhow::Result<Private> {
        let settings = Settings {
            rules: rule.into_iter().collect(),
            counts_steps: true,
            time_scale: self.options.time_scale,
            is_strict: self.options.is_strict,
            ..Settings::of(Ports::Private(self.options.cluster))
        };
        let (stdout, stderr) = (output.try_clone()?, output.try_clone()?);
        setrlimit(Resource::Nofile, self.open_files)?;
        Private::start(&self.options.command, settings, &self.signals, |command| {
            command.process_group(0).stdin(Stdio::null()).stdout(stdout).stderr(stderr);
            for (variable, ours) in SANITIZER_OPTIONS {
                let theirs = env::var_os(variable).unwrap_or_default();
                command.env(variable, [theirs, ours.into()].join(":".as_ref()));
            }
        })
    }

    /// Serves the command until it ends or `end` comes, and traces each process that opens a device.
    /// `refusals` gets the names of those that cannot be traced. Any signal to us is an error.
    fn serve(
        &mut self,
        private: &mut Private,
        end: Instant,
        record: &mut Record,
        refusals: &mut BTreeMap<String, io::Error>,
    ) -> anyhow::Result<Option<ExitStatus>> {
        let mut status = None;
        while status.is_none() && Instant::now() < end {
            let (log, has_signals) = private.serve_once(end)?;
            // A process is traced before its first call is served, and so before any fault can reach it.
            for pid in record.note(log) {
                let name = &record.processes[&pid].name;
                if !self.options.ignored.has(name)
                    && let Err(error) = tracer::attach(pid)
                {
                    refusals.insert(name.clone(), error);
                }
            }
            if !has_signals {
                continue;
            }
            let is_harmless = |signal| [libc::SIGWINCH, libc::SIGURG].contains(signal);
            ensure!(self.signals.take().iter().all(is_harmless), "interrupted");
            while Instant::now() < end
                && let Some(change) = self.tracer.next(WaitOptions::NOHANG)
            {
                if let Change::Ended(pid, ended) = change
                    && pid == private.pid()
                {
                    status = Some(ended);
                }
            }
        }
        // A strict device names some mistakes only when their process has gone.
        record.note(private.serve_once(Instant::now())?.0);
        Ok(status)
    }
}

fn untraced((name, error): (String, io::Error)) -> String {
    format!(
        "cannot trace {}: {error}. Its crashes are seen only if the command dies of them: \
         allow ptrace, and run it under no debugger",
        name.escape_debug()
    )
}

/// A name that is misspelt would silently leave nothing out.
fn needless_names(ignored: &Ignored, evidence: &Evidence) -> Vec<String> {
    let names: BTreeSet<_> = evidence.processes.values().map(|it| it.name.clone()).collect();
    let needless = ignored.0.iter().filter(|name| !names.contains(&name_of(name)));
    needless
        .map(|name| {
            format!("--ignore {name} names none of the clean run's processes, which are {names:?}")
        })
        .collect()
}

fn end_of(output: &File) -> io::Result<String> {
    let len = output.metadata()?.len();
    let mut end = vec![0; len.min(LAST_OUTPUT) as usize];
    let count = output.read_at(&mut end, len.saturating_sub(LAST_OUTPUT))?;
    Ok(String::from_utf8_lossy(&end[..count]).into())
}
