//! `cepctl explain`.

mod diagnosis;
mod finding;
mod lint;
mod paths;
mod stories;
mod story;

use std::collections::BTreeMap;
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

pub(crate) fn run(args: &ExplainArgs) -> anyhow::Result<()> {
    let mut stories = Stories::default();
    let read = Input::open(&args.input)?.read(true, &mut |item| {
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
    let tally = Tally::of(stories);
    let mut output = BufWriter::new(io::stdout().lock());
    let shown = choose(stories, args, if args.input.json { usize::MAX } else { DEFAULT_LIMIT })?;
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
        let ladders: Vec<_> =
            choose(stories, args, DEFAULT_LIMIT)?.iter().map(|story| story.ladder()).collect();
        let heading =
            if args.connection.is_some() { Vec::new() } else { tally.lines(ladders.len()) };
        let mut file = output::create(path)?;
        ladder::write_svg(&heading, &ladders, &mut file)
            .and_then(|()| file.flush())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(output.flush()?)
}

/// The stories to show, in their own order. Where not all fit, the troubled ones are kept.
fn choose<'a>(
    stories: &'a Stories,
    args: &ExplainArgs,
    limit: usize,
) -> Result<Vec<&'a Story>, Misuse> {
    let mut chosen: Vec<_> = stories
        .iter()
        .filter(|story| args.connection.is_none_or(|only| story.number == only))
        .collect();
    if let (Some(number), []) = (args.connection, chosen.as_slice()) {
        return Err(Misuse(format!(
            "there is no connection {number}: the capture has {}",
            stories.iter().count()
        )));
    }
    chosen.sort_by_cached_key(|story| !story.diagnose().is_troubled());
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
}

impl<'a> Tally<'a> {
    fn of(stories: &'a Stories) -> Self {
        let mut tally =
            Self { stories, connections: 0, outcomes: BTreeMap::new(), findings: BTreeMap::new() };
        for story in stories.iter() {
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
            .value("broken", broken)
            .value("failed_paths", failed_paths.collect::<Vec<_>>());
        object
    }
}
