//! `cepctl check`.

mod drops;
mod link;

use std::io::{self, Write};
use std::path::{self, Path};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus};
use rdma_cep::mad::{IpCmHeader, Kind};
use rdma_cep::transport::{OutputFile, Recorder, Transport};
use rdma_cep_diagnose::check::{Case, Check, Failure, Settings, Verdict};
use rdma_cep_diagnose::output::json::Object;
use rdma_cep_diagnose::output::text;

use self::drops::Drops;
use self::link::Link;
use crate::cli::{CheckArgs, Misuse};
use crate::live::link::{Side, open_udp, udp_options};

const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn run(args: &CheckArgs) -> anyhow::Result<()> {
    let junit = args.junit.as_deref().map(OutputFile::create).transpose()?;
    let (mut check, mut link) = open(args)?;
    if !args.json {
        writeln!(
            io::stdout(),
            "Checking {}{}. What is expected is Linux's behaviour, not a specification's.",
            if args.listen { "a client that keeps connecting to " } else { "" },
            args.address
        )?;
    }
    let mut verdicts = Vec::new();
    while let Some(case) = check.next_case() {
        if let Some(command) = &args.reset {
            // What came before the reset is taken first, so that it can be forgotten.
            link.receive(&mut check, Duration::ZERO)?;
            reset(command, case)?;
        }
        link.run_case(&mut check, args.reset.is_some())?;
        while let Some((case, verdict)) = check.poll_verdict() {
            show(args.json, case, &verdict)?;
            verdicts.push((case, verdict));
        }
    }
    if let Some((file, mut writer)) = junit {
        let mut suite = quick_junit::TestSuite::new("cepctl check");
        suite.add_test_cases(verdicts.iter().map(|(case, verdict)| for_junit(case, verdict)));
        let mut report = quick_junit::Report::new("cepctl check");
        report
            .add_test_suite(suite)
            .serialize(&mut writer)
            .context("cannot write the JUnit file")?;
        writer.flush().and_then(|()| file.keep())?;
    }
    sum_up(args, &verdicts)
}

fn open(args: &CheckArgs) -> anyhow::Result<(Check, Link)> {
    let resolved = |path: &Path| path.canonicalize().or_else(|_| path::absolute(path)).ok();
    if args
        .junit
        .as_deref()
        .zip(args.pcap.as_deref())
        .is_some_and(|(a, b)| resolved(a) == resolved(b))
    {
        bail!(Misuse("--junit and --pcap name one file: give each its own".into()));
    }
    let (side, pdata) = match args.listen {
        true => {
            (Side::Listening(args.address), args.pdata.bytes(Kind::Rep, Kind::Rep.pdata_len())?)
        }
        false => (
            Side::Connecting { peer: args.address, from: args.from },
            args.pdata.bytes(Kind::Req, Kind::Req.pdata_len() - IpCmHeader::LEN)?,
        ),
    };
    // A faster clock does not make a real network or process answer sooner.
    let timeout = Duration::try_from_secs_f64(TIMEOUT.as_secs_f64() * args.time_scale.max(1.0));
    let mut udp = open_udp(udp_options(args.udp_port), side)?;
    let settings = Settings {
        address: args.address,
        route: (!args.listen).then(|| udp.route(args.address.ip())).transpose()?,
        cases: args.case.clone(),
        timeout: args.timeout.or(timeout.ok()).unwrap_or(TIMEOUT),
        time_scale: args.time_scale,
        pdata,
        seed: fastrand::u64(..),
    };
    let check = Check::new(settings).map_err(|error| Misuse(error.to_string()))?;
    let (file, writer) = args.pcap.as_deref().map(OutputFile::create).transpose()?.unzip();
    let recorder = writer.map(Recorder::new).transpose()?;
    file.map(OutputFile::keep).transpose()?;
    // The first call starts the packets.
    udp.take_packets();
    Ok((
        check,
        Link { udp, drops: Drops::new(), listener: args.address, recorder, began: Instant::now() },
    ))
}

/// Its output goes with our errors, so that the results stay readable.
fn reset(command: &str, case: &Case) -> anyhow::Result<()> {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", command])
        .env("CEPCTL_CASE", case.name)
        .stdin(Stdio::null())
        .stdout(io::stderr());
    let status = shell.status().context("cannot run sh for --reset")?;
    ensure!(
        status.success(),
        "the command of --reset failed before the case {}, with {status}",
        case.name
    );
    Ok(())
}

fn sum_up(args: &CheckArgs, verdicts: &[(&Case, Verdict)]) -> anyhow::Result<()> {
    let [passed, failed, skipped] = ["pass", "fail", "skip"]
        .map(|name| verdicts.iter().filter(|it| it.1.name() == name).count() as u32);
    if args.json {
        let mut object = Object::new();
        object.value("passed", passed).value("failed", failed).value("skipped", skipped);
        object.value("expectation", "Linux").print()?;
    } else {
        writeln!(io::stdout(), "{passed} passed, {failed} failed, {skipped} skipped")?;
    }
    let evidence = (args.pcap.as_ref())
        .map_or("--pcap would keep the packets".into(), |path| format!("see {}", path.display()));
    let lacks_handshake =
        matches!(verdicts, [(first, Verdict::Fail(_)), _, ..] if first.name.ends_with("handshake"));
    let has_died = verdicts.iter().any(|it| matches!(it.1, Verdict::Skip(Check::DESIGN_DIED)));
    let advice = match (lacks_handshake, args.listen) {
        (true, true) => ", and the rest need a handshake",
        (true, false) => {
            ", and the rest need a handshake: try `cepctl connect`, or `--pdata` for a service"
        }
        _ if has_died && args.reset.is_none() => {
            ", and then the design stopped answering: --reset can restart it"
        }
        _ if has_died => ", and then the design stopped answering, also after --reset",
        _ if failed > passed && args.reset.is_none() => "; a design that has few QPs needs --reset",
        _ => "",
    };
    ensure!(failed == 0, "{} failed{advice}; {evidence}", text::count(failed, "case"));
    Ok(())
}

fn for_junit(case: &Case, verdict: &Verdict) -> TestCase {
    let (mut status, message) = match verdict {
        Verdict::Pass => return TestCase::new(case.name, TestCaseStatus::success()),
        Verdict::Fail(failure) => {
            (TestCaseStatus::non_success(NonSuccessKind::Failure), failure.to_string())
        }
        Verdict::Skip(why) => (TestCaseStatus::skipped(), why.to_string()),
    };
    status.set_message(message).set_description(case.rule);
    TestCase::new(case.name, status)
}

fn show(json: bool, case: &Case, verdict: &Verdict) -> io::Result<()> {
    if json {
        let mut object = Object::new();
        object.value("case", case.name).value("result", verdict.name()).value("rule", case.rule);
        return match verdict {
            Verdict::Pass => &mut object,
            Verdict::Fail(Failure { sent, expected, got }) => {
                object.text("sent", sent).text("expected", expected).text("got", got)
            }
            Verdict::Skip(why) => object.text("why", why),
        }
        .print();
    }
    match verdict {
        Verdict::Pass => writeln!(io::stdout(), "pass  {:<19} {}", case.name, case.rule),
        Verdict::Fail(failure) => writeln!(io::stdout(), "FAIL  {:<19} {failure}", case.name),
        Verdict::Skip(why) => writeln!(io::stdout(), "skip  {:<19} {why}", case.name),
    }
}
