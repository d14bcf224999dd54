//! `cepctl status`.

use std::fs;
use std::io::{self, BufWriter, Write};

use rdma_cep_emulator::log::Row;
use rdma_cep_emulator::server::control::Control;
use serde_json::Value;

use crate::cli::StatusArgs;

/// Each column's title and key.
const ID_COLUMNS: [(&str, &str); 8] = [
    ("STATE", "state"),
    ("TYPE", "qp_type"),
    ("LOCAL", "local"),
    ("PEER", "peer"),
    ("PID", "pid"),
    ("PROCESS", "process"),
    ("ID", "id"),
    ("HOST", "host"),
];
const QP_COLUMNS: [(&str, &str); 12] = [
    ("QP", "qpn"),
    ("STATE", "state"),
    ("TYPE", "qp_type"),
    ("LOCAL", "local"),
    ("PEER", "peer"),
    ("PEER'S QP", "remote_qpn"),
    ("PID", "pid"),
    ("PROCESS", "process"),
    ("HOST", "host"),
    ("DEVICE", "device"),
    ("MESSAGES", "messages"),
    ("BYTES", "bytes"),
];

pub(crate) fn run(args: &StatusArgs) -> anyhow::Result<()> {
    let ([mut ids, mut qps], mut output) =
        (Control::connect(&args.server.socket)?.status()?, BufWriter::new(io::stdout().lock()));
    for row in ids.iter_mut().chain(&mut qps) {
        let name = row.get("pid").and_then(|pid| fs::read(format!("/proc/{pid}/comm")).ok());
        row.extend(
            name.map(|it| ("process".into(), String::from_utf8_lossy(it.trim_ascii()).into())),
        );
    }
    if args.json {
        ids.into_iter()
            .chain(qps)
            .try_for_each(|row| writeln!(output, "{}", Value::Object(row)))?;
        return Ok(output.flush()?);
    }
    write_table(&mut output, ID_COLUMNS, &ids)?;
    if !qps.is_empty() {
        writeln!(output)?;
        write_table(&mut output, QP_COLUMNS, &qps)?;
    }
    Ok(output.flush()?)
}

fn write_table<const N: usize>(
    output: &mut impl Write,
    columns: [(&str, &str); N],
    rows: &[Row],
) -> io::Result<()> {
    let cell = |row: &Row, key| match row.get(key) {
        Some(Value::String(text)) => text.escape_debug().to_string(),
        other => other.map_or("-".into(), Value::to_string),
    };
    let mut table = vec![columns.map(|(title, _)| title.to_owned())];
    table.extend(rows.iter().map(|row| columns.map(|(_, key)| cell(row, key))));
    let width = |column: usize| table.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..N).filter_map(width).collect();
    table.iter().try_for_each(|row| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        writeln!(output, "{}", cells.collect::<String>().trim_end())
    })
}
