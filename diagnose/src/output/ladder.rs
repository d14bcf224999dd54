//! Ladder diagrams, for the terminal and as SVG.

use std::io::{self, Write};
use std::time::Duration;

use crate::output::text;

/// One message.
#[derive(Debug)]
pub(crate) struct Rung {
    pub(crate) frame: u64,
    /// Since the first rung.
    pub(crate) time: Option<Duration>,
    pub(crate) rightward: bool,
    pub(crate) label: String,
    pub(crate) detail: String,
    pub(crate) troubled: bool,
}

impl Rung {
    fn time_text(&self) -> String {
        self.time.map(text::time).unwrap_or_default()
    }
}

/// The messages of one connection.
#[derive(Debug)]
pub struct Ladder {
    pub(crate) title: String,
    pub(crate) ends: [String; 2],
    pub(crate) rungs: Vec<Rung>,
    /// Sentences to go under it.
    pub notes: Vec<String>,
}

impl Ladder {
    /// Draws the ladder for a terminal.
    pub fn write_text(&self, output: &mut impl Write) -> io::Result<()> {
        let [left, right] = &self.ends;
        let width = (left.len() + right.len() + 2).max(36);
        let gap = width + 2 - left.len();
        writeln!(output, "{}\n{:>7} {:>10}  {left}{right:>gap$}", self.title, "frame", "time")?;
        for rung in &self.rungs {
            let shaft = format!("{:-^1$}", format!(" {} ", rung.label), width - 1);
            let arrow = if rung.rightward { format!("{shaft}>") } else { format!("<{shaft}") };
            let line =
                format!("{:>7} {:>10}  |{arrow}|  {}", rung.frame, rung.time_text(), rung.detail);
            writeln!(output, "{}", line.trim_end())?;
        }
        self.notes.iter().try_for_each(|note| writeln!(output, "  {note}"))
    }
}

const WIDTH: usize = 900;
const MARGIN: usize = 20;
const LEFT: usize = 190;
const RIGHT: usize = 470;
const ROW: usize = 28;
const NOTE_ROW: usize = 18;
const NOTE_COLUMNS: usize = 108;
const INK: &str = "#1f2328";
const FAINT: &str = "#656d76";
const TROUBLE: &str = "#b42318";

/// Draws `ladders` one under another, below the lines of `heading`.
pub(crate) fn write_svg(
    heading: &[String],
    ladders: &[Ladder],
    output: &mut impl Write,
) -> io::Result<()> {
    let mut page = Page { body: Vec::new(), y: MARGIN };
    heading.iter().try_for_each(|line| page.paragraph(line))?;
    ladders.iter().try_for_each(|ladder| page.ladder(ladder))?;
    let height = page.y + MARGIN;
    writeln!(
        output,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="13">
<rect width="100%" height="100%" fill="white"/>"#
    )?;
    output.write_all(&page.body)?;
    writeln!(output, "</svg>")
}

struct Page {
    body: Vec<u8>,
    y: usize,
}

impl Page {
    fn text(
        &mut self,
        x: usize,
        y: usize,
        colour: &str,
        style: &str,
        text: &str,
    ) -> io::Result<()> {
        let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        writeln!(self.body, r#"<text x="{x}" y="{y}" fill="{colour}"{style}>{text}</text>"#)
    }

    fn paragraph(&mut self, text: &str) -> io::Result<()> {
        textwrap::wrap(text.trim(), NOTE_COLUMNS).iter().try_for_each(|line| {
            self.y += NOTE_ROW;
            self.text(MARGIN, self.y, INK, "", line)
        })
    }

    fn ladder(&mut self, ladder: &Ladder) -> io::Result<()> {
        const CENTRED: &str = r#" text-anchor="middle""#;
        self.y += ROW + NOTE_ROW;
        self.text(MARGIN, self.y, INK, r#" font-weight="bold""#, &ladder.title)?;
        self.y += ROW;
        let (top, bottom) = (self.y + 8, self.y + ROW * ladder.rungs.len() + 20);
        for (x, name) in [LEFT, RIGHT].into_iter().zip(&ladder.ends) {
            self.text(x, self.y, INK, CENTRED, name)?;
            writeln!(
                self.body,
                r#"<path d="M{x} {top}V{bottom}" stroke="{FAINT}" stroke-width="2"/>"#
            )?;
        }
        for rung in &ladder.rungs {
            self.y += ROW;
            let (y, colour) = (self.y + 6, if rung.troubled { TROUBLE } else { INK });
            let (from, to, barb) =
                if rung.rightward { (LEFT, RIGHT, -10) } else { (RIGHT, LEFT, 10) };
            writeln!(
                self.body,
                r#"<path d="M{from} {y}H{to}m0 0l{barb} -4v8z" stroke="{colour}" fill="{colour}"/>"#
            )?;
            self.text((LEFT + RIGHT) / 2, y - 5, colour, CENTRED, &rung.label)?;
            self.text(MARGIN, y + 4, FAINT, "", &format!("#{}", rung.frame))?;
            self.text(LEFT - 14, y + 4, FAINT, r#" text-anchor="end""#, &rung.time_text())?;
            self.text(RIGHT + 14, y + 4, FAINT, "", &rung.detail)?;
        }
        self.y = bottom + 4;
        ladder.notes.iter().try_for_each(|note| self.paragraph(note))
    }
}
