//! A summary of many connections, and the choice of those to show.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use serde_json::json;

use super::selection::{self, Filter};
use super::stories::Stories;
use super::story::Story;
use crate::output::json::Object;
use crate::output::{ladder, text};

/// How many ladders are drawn, unless the filter has a limit.
const DEFAULT_LIMIT: usize = 20;
const MAX_CAUSES: usize = 10;

/// The filter names a connection that the capture lacks.
#[derive(Debug, thiserror::Error)]
#[error("there is no connection {number}: the capture has {count}")]
pub struct NoSuchConnection {
    number: usize,
    count: usize,
}

/// What there is to say of the connections that pass a filter.
pub struct Report<'a> {
    tally: Tally<'a>,
    filter: &'a Filter,
    /// In the order of their claim to be shown: one of each cause, and then the other troubled ones.
    ranked: Vec<&'a Story>,
}

impl<'a> Report<'a> {
    /// Diagnoses the connections that pass `filter`.
    pub fn new(stories: &'a Stories, filter: &'a Filter) -> Result<Self, NoSuchConnection> {
        let mut ranked: Vec<_> = stories.iter().filter(|story| filter.matches(story)).collect();
        let tally = Tally::of(stories, &ranked);
        ranked.retain(|story| filter.connection.is_none_or(|only| story.number == only));
        if let (Some(number), []) = (filter.connection, ranked.as_slice()) {
            return Err(NoSuchConnection { number, count: stories.iter().count() });
        }
        let ranks: HashMap<_, _> =
            tally.causes.iter().map(|cause| cause.first.number).zip(0..).collect();
        let rank = |story: &Story| ranks.get(&story.number).copied().unwrap_or(usize::MAX);
        ranked.sort_by_cached_key(|story| (rank(story), !story.diagnose().is_troubled()));
        Ok(Self { tally, filter, ranked })
    }

    /// The stories that fit the limit, in the capture's order.
    fn shown(&self, default_limit: usize) -> Vec<&'a Story> {
        let limit = self.filter.limit.unwrap_or(default_limit);
        let mut shown: Vec<_> = self.ranked.iter().copied().take(limit).collect();
        shown.sort_by_key(|story| story.number);
        shown
    }

    /// Writes the summary, and then each connection, as lines of JSON.
    pub fn write_json(&self, output: &mut impl Write) -> io::Result<()> {
        self.tally.json().write(output)?;
        self.shown(usize::MAX).iter().try_for_each(|story| story.json().write(output))
    }

    /// Writes the summary, and a ladder diagram for each connection.
    pub fn write_text(&self, output: &mut impl Write) -> io::Result<()> {
        let shown = self.shown(DEFAULT_LIMIT);
        self.tally.lines(shown.len()).iter().try_for_each(|line| writeln!(output, "{line}"))?;
        shown
            .iter()
            .try_for_each(|story| writeln!(output).and_then(|()| story.ladder().write_text(output)))
    }

    /// The same, as a picture.
    pub fn write_svg(&self, output: &mut impl Write) -> io::Result<()> {
        let ladders: Vec<_> =
            self.shown(DEFAULT_LIMIT).iter().map(|story| story.ladder()).collect();
        let heading =
            self.filter.connection.map_or_else(|| self.tally.lines(ladders.len()), |_| Vec::new());
        ladder::write_svg(&heading, &ladders, output)
    }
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
            *tally.outcomes.entry(diagnosis.outcome.name()).or_default() += 1;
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
                "Left out as copies from another interface, a mirror or a duplicating network: {}. On simulated time, use --keep-repeats.",
                text::count(self.stories.copy_count, "packet")
            ));
        }
        if let Some(offset) = self.stories.clock_offset {
            let (packets, offset) =
                (text::count(self.stories.twin_count, "packet"), text::time(offset));
            lines.push(format!("The capture has {packets} twice, as seen at two places whose clocks are about {offset} apart."));
        }
        if let count @ 1.. = self.stories.cut_count {
            let messages = text::count(count, "message");
            lines.push(format!("A mirror or a tap has cut {messages} short, which were whole on the wire: turn its truncation off to see all."));
        }
        if let count @ 1.. = self.stories.congestion_notifications {
            let notifications = text::count(count, "congestion notification");
            lines.push(format!(
                "The capture has {notifications} (CNP), which ask senders to slow down."
            ));
        }
        if let count @ 1.. = self.stories.sound_pairs {
            lines.push(format!(
                "{} of QPs had no handshake in the capture, and no fault.",
                text::count(count, "pair")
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
        lines.extend(self.stories.left_out());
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
                "outcome": diagnosis.outcome.name(), "findings": diagnosis.names(),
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
            .value("copies", self.stories.copy_count + self.stories.twin_count)
            .value("seen_at_both_ends", self.stories.twin_count)
            .value("clock_offset", self.stories.clock_offset.map(|it| it.as_secs_f64()))
            .value("cut", self.stories.cut_count)
            .value("sound_qp_pairs", self.stories.sound_pairs)
            .value("congestion_notifications", self.stories.congestion_notifications)
            .value("causes", self.causes.iter().map(cause).collect::<Vec<_>>())
            .value("broken", broken)
            .value("failed_paths", failed_paths.collect::<Vec<_>>());
        object
    }
}
