//! `cepctl check`.

mod attempt;
mod cases;
mod probe;

use std::io::{self, Write};

use anyhow::bail;

use self::cases::CASES;
use self::probe::{Failure, Probe};
use crate::cli::{CheckArgs, Misuse};
use crate::output::json::Object;
use crate::output::text;

pub(crate) fn run(args: &CheckArgs) -> anyhow::Result<()> {
    if let Some(unknown) = args.case.iter().find(|name| CASES.iter().all(|case| case.name != *name))
    {
        let names: Vec<_> = CASES.iter().map(|case| case.name).collect();
        return Err(Misuse(format!(
            "there is no case {unknown:?}: choose from {}",
            names.join(", ")
        ))
        .into());
    }
    let mut probe = Probe::open(args)?;
    if !args.json {
        writeln!(
            io::stdout(),
            "Checking {}. What is expected is Linux's behaviour, not a specification's.",
            args.address
        )?;
    }
    let (mut passed, mut failed, mut skipped) = (0u32, 0u32, 0u32);
    let mut unreachable = false;
    for case in CASES
        .iter()
        .filter(|case| args.case.is_empty() || args.case.iter().any(|name| name == case.name))
    {
        // Every other case begins with a handshake, and would only fail in the same way.
        let result = (!unreachable).then(|| probe.run(case.run)).transpose()?;
        unreachable |= case.name == "handshake" && matches!(result, Some(Err(_)));
        let (verdict, tally) = match &result {
            Some(Ok(())) => ("pass", &mut passed),
            Some(Err(_)) => ("fail", &mut failed),
            None => ("skip", &mut skipped),
        };
        *tally += 1;
        show(args.json, case, verdict, result.and_then(Result::err).as_ref())?;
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
        bail!("{} failed; {evidence}", text::count(failed, "case"));
    }
    Ok(())
}

fn show(
    json: bool,
    case: &cases::Case,
    verdict: &str,
    failure: Option<&Failure>,
) -> io::Result<()> {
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
                "FAIL  {:<16} sent {sent}; expected {expected}; got {got}",
                case.name
            )
        }
        None => writeln!(io::stdout(), "{verdict}  {:<16} {}", case.name, case.rule),
    }
}
