//! `cepctl check`.

use std::io::{self, Write};
use std::path::{self, Path};

use anyhow::{Context, bail};
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus};

use crate::cli::{CheckArgs, Misuse};
use crate::live::link::{self, Side};
use rdma_cep::mad::{IpCmHeader, Kind};
use rdma_cep::transport::OutputFile;
use rdma_cep_diagnose::check::{CLIENT_CASES, Case, Failure, LISTENER_CASES, Probe, Settings};
use rdma_cep_diagnose::output::json::Object;
use rdma_cep_diagnose::output::text;

pub(crate) fn run(args: &CheckArgs) -> anyhow::Result<()> {
    let cases = if args.listen { CLIENT_CASES } else { LISTENER_CASES };
    if let Some(unknown) = args.case.iter().find(|name| cases.iter().all(|case| case.name != *name))
    {
        let names: Vec<_> = cases.iter().map(|case| case.name).collect();
        return Err(Misuse(format!(
            "there is no case {unknown:?}: choose from {}",
            names.join(", ")
        ))
        .into());
    }
    let junit = args.junit.as_deref().map(OutputFile::create).transpose()?;
    let mut probe = open(args)?;
    if !args.json {
        writeln!(
            io::stdout(),
            "Checking {}{}. What is expected is Linux's behaviour, not a specification's.",
            if args.listen { "a client that keeps connecting to " } else { "" },
            args.address
        )?;
    }
    let (mut passed, mut failed, mut skipped) = (0u32, 0u32, 0u32);
    let (mut unreachable, mut suite) = (false, quick_junit::TestSuite::new("cepctl check"));
    for case in cases
        .iter()
        .filter(|case| args.case.is_empty() || args.case.iter().any(|name| name == case.name))
    {
        // Every other case begins with a handshake, and would only fail in the same way.
        let result = (!unreachable).then(|| case.run(&mut probe)).transpose()?.flatten();
        unreachable |= case.name.ends_with("handshake") && matches!(result, Some(Err(_)));
        let (verdict, tally) = match &result {
            Some(Ok(())) => ("pass", &mut passed),
            Some(Err(_)) => ("fail", &mut failed),
            None => ("skip", &mut skipped),
        };
        *tally += 1;
        suite.add_test_case(for_junit(case, &result));
        show(args.json, case, verdict, result.and_then(Result::err).as_ref())?;
    }
    if let Some((file, mut writer)) = junit {
        let mut report = quick_junit::Report::new("cepctl check");
        report.add_test_suite(suite);
        report.serialize(&mut writer).context("cannot write the JUnit file")?;
        writer.flush().and_then(|()| file.keep())?;
    }
    if args.json {
        let mut object = Object::new();
        object
            .value("passed", passed)
            .value("failed", failed)
            .value("skipped", skipped)
            .value("expectation", "Linux")
            .print()?;
    } else {
        writeln!(io::stdout(), "{passed} passed, {failed} failed, {skipped} skipped")?;
    }
    if failed > 0 {
        let evidence = args.pcap.as_ref().map_or("--pcap would keep the packets".into(), |path| {
            format!("see {}", path.display())
        });
        let skips = match (unreachable && skipped > 0, args.listen) {
            (false, _) => "",
            (true, true) => ", and the rest need a handshake",
            (true, false) => {
                ", and the rest need a handshake: try `cepctl connect`, or `--pdata` for a service"
            }
        };
        bail!("{} failed{skips}; {evidence}", text::count(failed, "case"));
    }
    Ok(())
}

fn open(args: &CheckArgs) -> anyhow::Result<Probe> {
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
    let udp = link::open_udp(link::udp_options(args.udp_port), side)?;
    let (file, writer) = args.pcap.as_deref().map(OutputFile::create).transpose()?.unzip();
    let (address, is_listening, timeout) = (args.address, args.listen, args.timeout);
    let recording = writer.map(|writer| Box::new(writer) as _);
    let probe = Probe::new(udp, Settings { address, is_listening, timeout, pdata, recording })?;
    file.map(OutputFile::keep).transpose()?;
    Ok(probe)
}

fn for_junit(case: &Case, result: &Option<Result<(), Failure>>) -> TestCase {
    let mut status = match result {
        Some(Ok(())) => TestCaseStatus::success(),
        Some(Err(_)) => TestCaseStatus::non_success(NonSuccessKind::Failure),
        None => TestCaseStatus::skipped(),
    };
    if let Some(Err(Failure { sent, expected, got })) = result {
        status
            .set_message(format!("sent {sent}; expected {expected}; got {got}"))
            .set_description(case.rule);
    }
    TestCase::new(case.name, status)
}

fn show(json: bool, case: &Case, verdict: &str, failure: Option<&Failure>) -> io::Result<()> {
    if json {
        let mut object = Object::new();
        object.value("case", case.name).value("result", verdict).value("rule", case.rule);
        if let Some(Failure { sent, expected, got }) = failure {
            object.text("sent", sent).text("expected", expected).text("got", got);
        }
        return object.print();
    }
    match failure {
        Some(Failure { sent, expected, got }) => {
            writeln!(
                io::stdout(),
                "FAIL  {:<19} sent {sent}; expected {expected}; got {got}",
                case.name
            )
        }
        None => writeln!(io::stdout(), "{verdict}  {:<19} {}", case.name, case.rule),
    }
}
