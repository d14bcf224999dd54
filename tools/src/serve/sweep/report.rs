//! A sweep's results as text, as JSON and for JUnit.

use std::io::{self, Write};

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use rdma_cep_diagnose::output::text::count;
use rdma_cep_emulator::faults::Rule;
use rdma_cep_emulator::strict;
use rdma_cep_emulator::sweep::Crash;
use serde_json::{Value, json};

use super::findings::{Finding, Symptom, Trial};

pub(super) fn print(trials: &[Trial], findings: &[Finding<'_>]) -> io::Result<()> {
    let mut output = io::stdout().lock();
    for (number, Finding { symptom, first, alike }) in (1..).zip(findings) {
        writeln!(output, "Finding {number}: {} under {}", symptom.title(), first.rule)?;
        writeln!(output, "{}  Replay: {}", symptom.details(), first.replay)?;
        if !alike.is_empty() {
            let rules: Vec<_> = alike.iter().map(Rule::to_string).collect();
            writeln!(output, "  Alike: {}", rules.join(" "))?;
        }
        writeln!(output)?;
    }
    let totals = Trial::RESULTS.into_iter().filter_map(|result| {
        let runs = trials.iter().filter(|trial| trial.result() == result).count();
        (runs > 0 || result != "mistaken").then(|| format!("{runs} {result}"))
    });
    write!(output, "{}: {}", count(trials.len(), "run"), totals.collect::<Vec<_>>().join(", "))?;
    match trials.iter().filter(|trial| !trial.run.has_fired).count() {
        0 => writeln!(output),
        unfired => {
            writeln!(output, "; in {unfired} the fault never fired, since the command's steps vary")
        }
    }
}

pub(super) fn to_json(trial @ Trial { rule, run, replay }: &Trial) -> Value {
    let processes = run.suspects.iter().map(|process| {
        json!({
            "pid": process.pid,
            "process": process.name,
            "events": process.events,
            "signal": process.crash.as_ref().map(Crash::signal_name),
            "backtrace": process.crash.as_ref().map_or(&[][..], |crash| &crash.backtrace),
        })
    });
    json!({
        "fault": rule.to_string(),
        "result": trial.result(),
        "fired": run.has_fired,
        "status": run.status.and_then(|status| status.code()),
        "signal": run.first_crash().map(Crash::signal_name),
        "processes": processes.collect::<Vec<_>>(),
        "findings": run.findings.iter().map(strict::Finding::to_json).collect::<Vec<_>>(),
        "seconds": run.time.as_secs_f64(),
        "replay": replay,
    })
}

/// XML forbids these two characters, and quick-junit takes out only the control characters.
fn for_xml(text: &str) -> String {
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

pub(super) fn to_junit(trials: &[Trial]) -> Report {
    let cases = trials.iter().map(|trial| {
        let mut status = TestCaseStatus::success();
        if trial.symptoms().next().is_some() {
            let details: String = trial.symptoms().map(Symptom::details).collect();
            let description = format!("{details}  Replay: {}\n", trial.replay);
            status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            status.set_message(trial.result()).set_description(for_xml(&description));
        }
        let mut case = TestCase::new(trial.rule.to_string(), status);
        case.set_time(trial.run.time).set_system_out(for_xml(&trial.run.output));
        case
    });
    let (mut report, mut suite) = (Report::new("cepctl faults"), TestSuite::new("cepctl faults"));
    suite.add_test_cases(cases);
    report.add_test_suite(suite);
    report
}
