//! `cepctl faults`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use rdma_cep::transport::OutputFile;
use rdma_cep_diagnose::output::text::count;
use rdma_cep_emulator::faults::Rule;
use rdma_cep_emulator::sweep::{Ending, Run, Sweep};
use serde_json::json;

use crate::cli::SweepArgs;

/// Without `--timeout`: the limit on the clean run, and what a faulted run has beside three times that run's time.
const CLEAN_TIMEOUT: Duration = Duration::from_secs(600);
const SLACK: Duration = Duration::from_secs(5);
/// Two of the CM's longest timeouts in a row, before the time scale.
const PROTOCOL_SLACK: Duration = Duration::from_secs(160);

pub(crate) fn run(args: SweepArgs) -> anyhow::Result<()> {
    let junit = args.junit.as_deref().map(OutputFile::create).transpose()?;
    let mut sweep = Sweep::new(args.command.clone(), args.time_scale)?;
    let (clean, rules, all) =
        sweep.plan(args.timeout.unwrap_or(CLEAN_TIMEOUT), args.budget as usize)?;
    let timeout =
        args.timeout.unwrap_or(SLACK.max(PROTOCOL_SLACK.mul_f64(args.time_scale)) + clean * 3);
    writeln!(
        io::stderr(),
        "The clean run took {clean:.2?}. Trying {} of its {all} faults, for up to {timeout:.1?} each.",
        rules.len()
    )?;

    let progress = ProgressBar::new(rules.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let mut runs = Vec::new();
    for &rule in &rules {
        progress.set_message(rule.to_string());
        let run = sweep.run(rule, timeout)?;
        if args.json {
            progress.suspend(|| writeln!(io::stdout(), "{}", to_json(&args, rule, &run)))?;
        } else if !io::stderr().is_terminal() {
            writeln!(io::stderr(), "{}/{} {rule}: {}", runs.len() + 1, rules.len(), result(&run))?;
        }
        progress.inc(1);
        runs.push((rule, run));
    }
    progress.finish_and_clear();

    if let Some((file, mut writer)) = junit {
        to_junit(&args, &runs).serialize(&mut writer)?;
        writer.flush().and_then(|()| file.keep())?;
    }
    let findings = findings(&runs);
    if !args.json {
        print_findings(&args, &runs, &findings)?;
    }
    ensure!(
        findings.is_empty(),
        "the command crashed or hung, in {}",
        count(findings.len(), "way")
    );
    Ok(())
}

fn result(run: &Run) -> &'static str {
    match run.ending {
        Ending::Survived(_) => "survived",
        Ending::Hung => "hung",
        Ending::Crashed(_) => "crashed",
    }
}

fn signal(run: &Run) -> Option<&'static str> {
    if let Ending::Crashed(signal) = run.ending {
        signal_hook::low_level::signal_name(signal)
    } else {
        None
    }
}

fn has_failed(run: &Run) -> bool {
    !matches!(run.ending, Ending::Survived(_))
}

/// The runs that failed, with those that failed alike together.
fn findings(runs: &[(Rule, Run)]) -> Vec<Vec<&(Rule, Run)>> {
    let mut findings: Vec<Vec<&(Rule, Run)>> = Vec::new();
    for entry @ (_, run) in runs.iter().filter(|(_, run)| has_failed(run)) {
        match findings.iter_mut().find(|alike| alike[0].1.signature() == run.signature()) {
            Some(alike) => alike.push(entry),
            None => findings.push(vec![entry]),
        }
    }
    findings
}

fn replay(args: &SweepArgs, rule: Rule) -> String {
    let words: Vec<_> = args.command.iter().map(|word| word.to_string_lossy()).collect();
    let command =
        shlex::try_join(words.iter().map(|word| &**word)).expect("an argument holds no NUL");
    format!("cepctl run --soft --time-scale {} --fault {rule} -- {command}", args.time_scale)
}

/// What the suspects last took, and how to see it again.
fn evidence(args: &SweepArgs, rule: Rule, run: &Run) -> String {
    let lines = run.suspects.iter().map(|process| {
        let events = if process.events.is_empty() {
            "no event".into()
        } else {
            Vec::from(process.events.clone()).join(", ")
        };
        format!("  {process} last took {events}\n")
    });
    format!("{}  Replay: {}\n", lines.collect::<String>(), replay(args, rule))
}

fn print_findings(
    args: &SweepArgs,
    runs: &[(Rule, Run)],
    findings: &[Vec<&(Rule, Run)>],
) -> io::Result<()> {
    let mut output = io::stdout().lock();
    for (number, alike) in (1..).zip(findings) {
        let (rule, run) = alike[0];
        let signal = signal(run).map(|name| format!(" with {name}")).unwrap_or_default();
        write!(
            output,
            "Finding {number}: {}{signal} under {rule}\n{}",
            result(run),
            evidence(args, *rule, run)
        )?;
        if alike.len() > 1 {
            writeln!(
                output,
                "  Alike: {}",
                alike[1..].iter().map(|(rule, _)| rule.to_string()).collect::<Vec<_>>().join(" ")
            )?;
        }
        writeln!(output)?;
    }
    let [survived, hung, crashed] = ["survived", "hung", "crashed"]
        .map(|name| runs.iter().filter(|(_, run)| result(run) == name).count());
    write!(
        output,
        "{}: {survived} survived, {hung} hung, {crashed} crashed",
        count(runs.len(), "run")
    )?;
    match runs.iter().filter(|(_, run)| !run.has_fired).count() {
        0 => writeln!(output),
        unfired => {
            writeln!(output, "; in {unfired} the fault never fired, since the command's steps vary")
        }
    }
}

fn to_json(args: &SweepArgs, rule: Rule, run: &Run) -> serde_json::Value {
    let processes = run
        .suspects
        .iter()
        .map(|it| json!({ "pid": it.pid, "process": it.name, "events": it.events }));
    json!({
        "fault": rule.to_string(),
        "result": result(run),
        "fired": run.has_fired,
        "status": if let Ending::Survived(status) = run.ending { status.code() } else { None },
        "signal": signal(run),
        "processes": processes.collect::<Vec<_>>(),
        "seconds": run.time.as_secs_f64(),
        "replay": replay(args, rule),
    })
}

fn to_junit(args: &SweepArgs, runs: &[(Rule, Run)]) -> Report {
    let cases = runs.iter().map(|(rule, run)| {
        let mut status = TestCaseStatus::success();
        if has_failed(run) {
            status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            status.set_message(result(run)).set_description(evidence(args, *rule, run));
        }
        let mut case = TestCase::new(rule.to_string(), status);
        case.set_time(run.time).set_system_out(&run.output);
        case
    });
    let (mut report, mut suite) = (Report::new("cepctl faults"), TestSuite::new("cepctl faults"));
    suite.add_test_cases(cases);
    report.add_test_suite(suite);
    report
}
