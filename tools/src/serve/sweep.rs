//! `cepctl faults`.

mod findings;
mod report;

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rdma_cep::transport::OutputFile;
use rdma_cep_diagnose::output::text::count;
use rdma_cep_emulator::sweep::{Ignored, Options, Run, Steps, Sweep};

use self::findings::Trial;
use crate::cli::SweepArgs;
use crate::complain;

/// Without `--timeout`: the limit on the clean run, and what a faulted run has beside three times that run's time.
const CLEAN_TIMEOUT: Duration = Duration::from_secs(600);
const SLACK: Duration = Duration::from_secs(5);
/// Two of the CM's longest timeouts in a row, before the time scale.
const PROTOCOL_SLACK: Duration = Duration::from_secs(160);

pub(crate) fn run(args: SweepArgs) -> anyhow::Result<()> {
    let junit = args.junit.as_deref().map(OutputFile::create).transpose()?;
    let options = Options {
        command: args.command,
        cluster: args.cluster.cluster(),
        time_scale: args.time_scale,
        is_strict: args.strict,
        allowed: args.allow,
        ignored: Ignored(args.ignore),
    };
    let (mut sweep, mut warned) = (Sweep::new(options.clone())?, BTreeSet::new());
    let clean_timeout = args.timeout.unwrap_or(CLEAN_TIMEOUT);
    let (clean, steps) = sweep.run(None, clean_timeout)?;
    warn_once(&clean, &mut warned);
    check_clean_run(&clean, &steps, clean_timeout, args.strict)?;
    let (rules, all) = steps.plan(args.budget as usize);
    let timeout =
        args.timeout.unwrap_or(SLACK.max(PROTOCOL_SLACK.mul_f64(args.time_scale)) + clean.time * 3);
    writeln!(
        io::stderr(),
        "The clean run took {:.2?}. Trying {} of its {all} faults, for up to {timeout:.1?} each.",
        clean.time,
        rules.len()
    )?;

    let progress = ProgressBar::new(rules.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let mut trials = Vec::new();
    for (number, &rule) in (1..).zip(&rules) {
        progress.set_message(rule.to_string());
        let trial = Trial::new(&options, rule, sweep.run(Some(rule), timeout)?.0);
        progress.suspend(|| warn_once(&trial.run, &mut warned));
        if args.json {
            progress.suspend(|| writeln!(io::stdout(), "{}", report::to_json(&trial)))?;
        } else if !io::stderr().is_terminal() {
            writeln!(io::stderr(), "{number}/{} {rule}: {}", rules.len(), trial.result())?;
        }
        progress.inc(1);
        trials.push(trial);
    }
    progress.finish_and_clear();

    if let Some((file, mut writer)) = junit {
        report::to_junit(&trials).serialize(&mut writer)?;
        writer.flush().and_then(|()| file.keep())?;
    }
    let findings = findings::gather(&trials);
    if !args.json {
        report::print(&trials, &findings)?;
    }
    ensure!(findings.is_empty(), "the command went wrong in {}", count(findings.len(), "way"));
    Ok(())
}

fn warn_once(run: &Run, warned: &mut BTreeSet<String>) {
    for warning in &run.warnings {
        if warned.insert(warning.clone()) {
            complain(format_args!("warning: {warning}"));
        }
    }
}

/// A fault proves nothing about a command that goes wrong without it.
fn check_clean_run(
    run: &Run,
    steps: &Steps,
    timeout: Duration,
    is_strict: bool,
) -> anyhow::Result<()> {
    let Run { status, suspects, findings, output, .. } = run;
    // A shell or a parent process may have hidden a crash from the output.
    if let Some((crash, process)) = run.first_crash().zip(suspects.first()) {
        bail!(
            "the command crashes with no fault, with {} in {process}: mend that first, or leave the process out with --ignore\n{}{output}",
            crash.signal_name(),
            findings::describe_suspects(run)
        );
    }
    if !findings.is_empty() {
        let lines: String = findings.iter().map(|finding| format!("\n  {finding}")).collect();
        bail!(
            "the command makes a mistake with no fault: mend that first, or let it pass with --allow{lines}"
        );
    }
    match status {
        None => bail!(
            "the command does not end in {timeout:?} with no fault: make it end, or raise --timeout\n{output}"
        ),
        Some(status) if !status.success() => bail!(
            "the command fails with no fault, with {status}: mend that first. If it passes under `cepctl run --soft{}`, \
             one of its processes may need ptrace for itself: leave that out with --ignore\n{output}",
            if is_strict { " --strict" } else { "" }
        ),
        Some(_) => {}
    }
    const ADVICE: &str = "let it start both ends, with no `cepctl run` of its own";
    if !steps.has_packets() {
        ensure!(steps.has_calls(), "the command used no device, so nothing can fail: {ADVICE}");
        complain(format_args!(
            "warning: the command made no connection and sent nothing, so only its calls can fail: {ADVICE}"
        ));
    }
    Ok(())
}
