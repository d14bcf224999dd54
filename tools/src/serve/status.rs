//! `cepctl status`.

use std::fs;
use std::io::{self, BufWriter, Write};

use rdma_cep_emulator::report::{self, Row};
use serde_json::Value;

use crate::cli::StatusArgs;

const COLUMNS: [(&str, &str); 7] = [
    ("STATE", "state"),
    ("TYPE", "qp_type"),
    ("LOCAL", "local"),
    ("PEER", "peer"),
    ("PID", "pid"),
    ("PROCESS", "process"),
    ("ID", "id"),
];

pub(crate) fn run(args: &StatusArgs) -> anyhow::Result<()> {
    let (rows, mut output) = (fetch(args)?, BufWriter::new(io::stdout().lock()));
    if args.json {
        rows.into_iter().try_for_each(|row| writeln!(output, "{}", Value::Object(row)))?;
        return Ok(output.flush()?);
    }
    let cell = |row: &Row, key| match row.get(key) {
        Some(Value::String(text)) => text.escape_debug().to_string(),
        other => other.map_or("-".into(), Value::to_string),
    };
    let mut table = vec![COLUMNS.map(|(title, _)| title.to_owned())];
    table.extend(rows.iter().map(|row| COLUMNS.map(|(_, key)| cell(row, key))));
    let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..COLUMNS.len()).filter_map(width).collect();
    for row in &table {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(output, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(output.flush()?)
}

fn fetch(args: &StatusArgs) -> anyhow::Result<Vec<Row>> {
    let mut rows = report::fetch(&args.server.socket)?;
    for row in &mut rows {
        let name = row.get("pid").and_then(|pid| fs::read(format!("/proc/{pid}/comm")).ok());
        row.extend(
            name.map(|it| ("process".into(), String::from_utf8_lossy(it.trim_ascii()).into())),
        );
    }
    Ok(rows)
}
