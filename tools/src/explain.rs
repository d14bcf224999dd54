//! `cepctl explain`.

mod copies;
mod diagnosis;
mod finding;
pub(crate) mod lint;
mod paths;
mod selection;
mod stories;
mod story;
mod traffic;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Context;
use rdma_cep::mad::roce;
use serde_json::json;

pub(crate) use self::stories::Stories;
use self::story::Story;
use crate::capture::input::Input;
use crate::capture::read::{self, CaptureError};
use crate::cli::{ExplainArgs, Misuse};
use crate::output::json::Object;
use crate::output::{self, ladder, text};

const DEFAULT_LIMIT: usize = 20;
const MAX_CAUSES: usize = 10;

pub(crate) fn run(args: &ExplainArgs) -> anyhow::Result<()> {
    let mut stories = Stories::default();
    let read = Input::open(&args.input)?.stopping_at_ctrl_c()?.read(true, &mut |item| {
        stories.take(&item);
        Ok(())
    });
    // A damaged file still has the stories before the damage.
    if stories.is_empty() {
        read?;
        return tell(&stories, args);
    }
    tell(&stories, args).and(read)
}

/// The connections of the capture at `path`, each as a line of `cepctl explain --json`. `stop` is
/// asked now and then, and ends the reading early.
pub fn connections(path: &Path, mut stop: impl FnMut() -> bool) -> io::Result<Vec<String>> {
    let named =
        |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    let (file, mut stories, mut taken) =
        (File::open(path).map_err(named)?, Stories::default(), 0u16);
    let result = read::read(file, roce::PORT, &mut |item| {
        stories.take(&item);
        taken = taken.wrapping_add(1);
        if taken == 0 && stop() { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    });
    match result {
        Ok(_) | Err(CaptureError::Sink(_)) => {}
        Err(CaptureError::Read(error)) => return Err(named(error)),
        Err(error) => return Err(named(io::Error::new(io::ErrorKind::InvalidData, error))),
    }
    let line = |story: &Story| String::from_utf8_lossy(&story.json().into_line()).into_owned();
    Ok(stories.iter().map(line).collect())
}

fn tell(stories: &Stories, args: &ExplainArgs) -> anyhow::Result<()> {
    let matching: Vec<_> =
        stories.iter().filter(|story| selection::matches(story, &args.filter)).collect();
    let tally = Tally::of(stories, &matching);
    let mut output = BufWriter::new(io::stdout().lock());
    let shown =
        choose(&tally, &matching, args, if args.input.json { usize::MAX } else { DEFAULT_LIMIT })?;
    if args.input.json {
        tally.json().write(&mut output)?;
        shown.iter().try_for_each(|story| story.json().write(&mut output))?;
    } else {
        tally.lines(shown.len()).iter().try_for_each(|line| writeln!(output, "{line}"))?;
        shown.iter().try_for_each(|story| {
            writeln!(output).and_then(|()| story.ladder().write_text(&mut output))
        })?;
    }
    if let Some(path) = &args.svg {
        let ladders: Vec<_> = choose(&tally, &matching, args, DEFAULT_LIMIT)?
            .iter()
            .map(|story| story.ladder())
            .collect();
        let heading =
            if args.connection.is_some() { Vec::new() } else { tally.lines(ladders.len()) };
        let mut file = output::create(path)?;
        ladder::write_svg(&heading, &ladders, &mut file)
            .and_then(|()| file.flush())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(output.flush()?)
}

/// The stories to show, in their own order. Where not all fit, one of each cause is kept, and then
/// the other troubled ones.
fn choose<'a>(
    tally: &Tally<'_>,
    matching: &[&'a Story],
    args: &ExplainArgs,
    limit: usize,
) -> Result<Vec<&'a Story>, Misuse> {
    let mut chosen: Vec<_> = matching
        .iter()
        .copied()
        .filter(|story| args.connection.is_none_or(|only| story.number == only))
        .collect();
    if let (Some(number), []) = (args.connection, chosen.as_slice()) {
        return Err(Misuse(format!(
            "there is no connection {number}: the capture has {}",
            tally.stories.iter().count()
        )));
    }
    let ranks: HashMap<_, _> =
        tally.causes.iter().map(|cause| cause.first.number).zip(0..).collect();
    let rank = |story: &Story| ranks.get(&story.number).copied().unwrap_or(usize::MAX);
    chosen.sort_by_cached_key(|story| (rank(story), !story.diagnose().is_troubled()));
    chosen.truncate(args.limit.unwrap_or(limit));
    chosen.sort_by_key(|story| story.number);
    Ok(chosen)
}

/// The summary.
struct Tally<'a> {
    stories: &'a Stories,
    connections: usize,
    outcomes: BTreeMap<&'static str, usize>,
    /// How many connections had each finding, and the first of them.
    findings: BTreeMap<&'static str, (usize, usize)>,
    causes: Vec<selection::Cause<'a>>,
}

impl<'a> Tally<'a> {
    fn of(stories: &'a Stories, matching: &[&'a Story]) -> Self {
        let (outcomes, findings, causes) =
            (BTreeMap::new(), BTreeMap::new(), selection::causes(matching));
        let mut tally = Self { stories, connections: 0, outcomes, findings, causes };
        for story in matching {
            let diagnosis = story.diagnose();
            tally.connections += 1;
            *tally.outcomes.entry(diagnosis.outcome).or_default() += 1;
            for name in diagnosis.names() {
                tally.findings.entry(name).or_insert((0, story.number)).0 += 1;
            }
        }
        tally
    }

    fn lines(&self, shown: usize) -> Vec<String> {
        let (connections, messages) = (
            text::count(self.connections, "connection"),
            text::count(self.stories.messages, "CM message"),
        );
        let outcomes: Vec<_> = self
            .outcomes
            .iter()
            .map(|(outcome, count)| format!("{count} {}", outcome.replace('_', " ")))
            .collect();
        let mut lines = vec![format!(
            "{connections} in {messages}{}{}.",
            if outcomes.is_empty() { "" } else { ": " },
            outcomes.join(", ")
        )];
        for (name, (count, first)) in &self.findings {
            lines.push(format!(
                "  {name}: {}, first number {first}",
                text::count(*count, "connection")
            ));
        }
        for cause in self.causes.iter().filter(|cause| cause.connections > 1).take(MAX_CAUSES) {
            let (count, [_, listener]) =
                (text::count(cause.connections, "connection"), cause.first.names());
            let words: Vec<_> =
                cause.first.diagnose().findings.into_iter().map(|finding| finding.words).collect();
            lines.push(format!(
                "{count} to {listener} went as number {} did: {}",
                cause.first.number,
                words.join(" ")
            ));
        }
        if self.stories.copy_count > 0 {
            lines.push(format!(
                "Left out as copies from another interface: {}.",
                text::count(self.stories.copy_count, "packet")
            ));
        }
        if let left_out @ 1.. = self.stories.iter().count() - self.connections {
            lines.push(format!("The filter leaves out {}.", text::count(left_out, "connection")));
        }
        lines.extend(
            self.stories
                .broken
                .iter()
                .map(|(frame, why)| format!("  Any CM would drop frame {frame}: {why}.")),
        );
        lines.extend(self.stories.paths.failures().map(|(_, words)| format!("  {words}")));
        if self.stories.skipped > 0 {
            lines.push(format!(
                "{} were left out to bound memory: split the capture with `editcap -c`.",
                text::count(self.stories.skipped, "message")
            ));
        }
        if shown < self.connections {
            lines.push(format!("Showing {shown}; use --limit or --connection for the others."));
        }
        lines
    }

    fn json(&self) -> Object {
        let findings: BTreeMap<_, _> =
            self.findings.iter().map(|(name, (count, _))| (name, count)).collect();
        let broken: Vec<_> = self
            .stories
            .broken
            .iter()
            .map(|(frame, why)| json!({ "frame": frame, "why": why }))
            .collect();
        let cause = |cause: &selection::Cause<'_>| {
            let ([_, passive], diagnosis) = (cause.first.names(), cause.first.diagnose());
            json!({
                "connections": cause.connections, "first": cause.first.number, "passive": passive,
                "outcome": diagnosis.outcome, "findings": diagnosis.names(),
            })
        };
        let failed_paths = self.stories.paths.failures();
        let failed_paths =
            failed_paths.map(|(frame, words)| json!({ "frame": frame, "text": words }));
        let mut object = Object::new();
        object
            .value("type", "summary")
            .value("connections", self.connections)
            .value("messages", self.stories.messages)
            .value("skipped", self.stories.skipped)
            .value("outcomes", json!(self.outcomes))
            .value("findings", json!(findings))
            .value("copies", self.stories.copy_count)
            .value("causes", self.causes.iter().map(cause).collect::<Vec<_>>())
            .value("broken", broken)
            .value("failed_paths", failed_paths.collect::<Vec<_>>());
        object
    }
}
