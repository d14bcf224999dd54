//! Tables in Markdown, as the manual has them.

use crate::figures::Figures;

/// A column's title, and the side on which its cells line up.
#[derive(Clone, Copy)]
pub(crate) enum Column {
    Words(&'static str),
    Numbers(&'static str),
}

pub(crate) fn print_head(columns: impl IntoIterator<Item = Column>) {
    let parts = columns.into_iter().map(|column| match column {
        Column::Words(title) => (title.to_string(), "---"),
        Column::Numbers(title) => (title.to_string(), "--:"),
    });
    let (titles, rules): (Vec<_>, Vec<_>) = parts.unzip();
    println!();
    print_row(titles);
    println!("|{}|", rules.join("|"));
}

pub(crate) fn print_row(cells: impl IntoIterator<Item = String>) {
    println!("| {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}

/// A whole number, with commas between its thousands.
pub(crate) fn grouped(number: f64) -> String {
    let mut text = format!("{number:.0}");
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// A ratio with two decimals, or with more if it needs them to show two digits.
pub(crate) fn two_digits(ratio: f64) -> String {
    let decimals = (1.0 - ratio.log10().floor()).clamp(2.0, 6.0) as usize;
    format!("{ratio:.decimals$}")
}

/// Prints pairs of rates. A row has the words for ours and the name of its figures, and then the same
/// for theirs. Where figures differ only in the window that ends their names, the best is taken.
pub(crate) fn print_pairs(
    figures: &Figures,
    [title, unit]: [&'static str; 2],
    rows: &[(&str, &str, &str, &str)],
) {
    use Column::{Numbers, Words};
    print_head([
        Words(title),
        Numbers(unit),
        Words("Compared with"),
        Numbers(unit),
        Numbers("Ratio"),
    ]);
    let side = |words: &str, prefix: &str| {
        let (rate, window) = figures.best(prefix);
        let words =
            if window.is_empty() { words.into() } else { format!("{words}, window {window}") };
        ([words, grouped(rate)], format!("{prefix}{window}"))
    };
    for &(what, ours, baseline, theirs) in rows {
        let ((our_cells, ours), (their_cells, theirs)) = (side(what, ours), side(baseline, theirs));
        let ratio = two_digits(figures.ratio(&ours, &theirs));
        print_row(our_cells.into_iter().chain(their_cells).chain([ratio]));
    }
}
