//! Gathering the runs that went wrong alike into one finding, and the words for it.

use std::fmt::Write;

use rdma_cep_emulator::faults::Rule;
use rdma_cep_emulator::strict;
use rdma_cep_emulator::sweep::{Ending, Options, Run};

/// How many of the last lines of its output a failed command is quoted with.
const LAST_LINES: usize = 5;

/// A run under one fault.
pub(super) struct Trial {
    pub(super) rule: Rule,
    pub(super) run: Run,
    /// The line of shell that makes the same run.
    pub(super) replay: String,
}

impl Trial {
    /// What [`result`](Self::result) can give.
    pub(super) const RESULTS: [&str; 5] = ["survived", "mistaken", "failed", "hung", "crashed"];

    pub(super) fn new(options: &Options, rule: Rule, run: Run) -> Self {
        let mut flags = String::new();
        if let Some(cluster) = options.cluster {
            flags += &format!(" --hosts {} --devices {}", cluster.hosts, cluster.devices);
        }
        if options.is_strict {
            flags += " --strict";
        }
        flags.extend(options.allowed.iter().map(|kind| format!(" --allow {}", kind.name())));
        let words: Vec<_> = options.command.iter().map(|word| word.to_string_lossy()).collect();
        let command =
            shlex::try_join(words.iter().map(|word| &**word)).expect("an argument holds no NUL");
        let scale = options.time_scale;
        let replay =
            format!("cepctl run --soft{flags} --time-scale {scale} --fault {rule} -- {command}");
        Self { rule, run, replay }
    }

    pub(super) fn result(&self) -> &'static str {
        match self.run.ending {
            Ending::Survived if self.run.findings.is_empty() => "survived",
            Ending::Survived => "mistaken",
            Ending::Failed => "failed",
            Ending::Hung => "hung",
            Ending::Crashed => "crashed",
        }
    }

    /// All that went wrong in it.
    pub(super) fn symptoms(&self) -> impl Iterator<Item = Symptom<'_>> {
        let ending = (self.run.ending != Ending::Survived).then_some(Symptom::Ending(&self.run));
        ending.into_iter().chain(self.run.findings.iter().map(Symptom::Mistake))
    }
}

/// One thing that went wrong in a run.
#[derive(Clone, Copy)]
pub(super) enum Symptom<'a> {
    /// The run crashed, hung or failed.
    Ending(&'a Run),
    /// `--strict` found this.
    Mistake(&'a strict::Finding),
}

impl Symptom<'_> {
    fn is_like(self, other: Self) -> bool {
        match (self, other) {
            (Self::Ending(one), Self::Ending(other)) => one.signature() == other.signature(),
            (Self::Mistake(one), Self::Mistake(other)) => {
                (one.kind, &one.process, &one.place) == (other.kind, &other.process, &other.place)
            }
            _ => false,
        }
    }

    /// A few words, such as "crashed with SIGSEGV".
    pub(super) fn title(self) -> String {
        match self {
            Self::Mistake(finding) => finding.kind.name().into(),
            Self::Ending(run) => match (run.first_crash(), run.status) {
                (Some(crash), _) => format!("crashed with {}", crash.signal_name()),
                (None, Some(status)) => format!("failed with {status}"),
                (None, None) => "hung".into(),
            },
        }
    }

    /// The indented lines under the title.
    pub(super) fn details(self) -> String {
        match self {
            Self::Mistake(finding) => format!("  {finding}\n"),
            Self::Ending(run) if run.ending == Ending::Failed => {
                let lines: Vec<_> = run.output.lines().collect();
                let quoted = lines[lines.len().saturating_sub(LAST_LINES)..]
                    .iter()
                    .map(|line| format!("  > {}\n", line.replace(char::is_control, " ")));
                let first = "  The transport hides this fault, so only the timing has changed.\n";
                std::iter::once(first.into()).chain(quoted).collect()
            }
            Self::Ending(run) => describe_suspects(run),
        }
    }
}

/// What each suspect last took, and where it crashed.
pub(super) fn describe_suspects(run: &Run) -> String {
    let mut text = String::new();
    for process in &run.suspects {
        let events = match Vec::from(process.events.clone()) {
            events if events.is_empty() => "no event".into(),
            events => events.join(", "),
        };
        let _ = writeln!(text, "  {process} last took {events}");
        if let Some(crash) = &process.crash {
            let _ = writeln!(text, "    {}", crash.signal_name());
            for (depth, function) in crash.backtrace.iter().enumerate() {
                let _ = writeln!(text, "    #{depth} {}", function.replace(char::is_control, " "));
            }
        }
    }
    text
}

/// A symptom, the first run that had it, and the faults of the other runs that did.
pub(super) struct Finding<'a> {
    pub(super) symptom: Symptom<'a>,
    pub(super) first: &'a Trial,
    pub(super) alike: Vec<Rule>,
}

pub(super) fn gather(trials: &[Trial]) -> Vec<Finding<'_>> {
    let mut findings: Vec<Finding<'_>> = Vec::new();
    for trial in trials {
        for symptom in trial.symptoms() {
            match findings.iter_mut().find(|known| known.symptom.is_like(symptom)) {
                Some(known) if *known.alike.last().unwrap_or(&known.first.rule) == trial.rule => {}
                Some(known) => known.alike.push(trial.rule),
                None => findings.push(Finding { symptom, first: trial, alike: Vec::new() }),
            }
        }
    }
    findings
}
