//! `cepctl status`.

use std::fs;
use std::io::{self, BufWriter, Write};

use anyhow::Context;
use rustix::net::{self, RecvFlags, SendFlags};
use serde_json::{Map, Value};

use super::wire::Role;
use super::{rows, socket};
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
    let cell = |row: &Map<_, _>, key| match row.get(key) {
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

fn fetch(args: &StatusArgs) -> anyhow::Result<Vec<Map<String, Value>>> {
    let server = socket::connect(&args.server.socket, Role::Status)?;
    let (mut rows, mut buffer) = (Vec::<Map<_, _>>::new(), vec![0; rows::MAX_PAGE_LEN]);
    loop {
        let last = rows.last().and_then(|row| row.get("id")?.as_u64());
        let first = last.map_or(0, |id| id as u32 + 1);
        let (len, _) = net::send(&server, &first.to_ne_bytes(), SendFlags::NOSIGNAL)
            .and_then(|_| net::recv(&server, &mut buffer[..], RecvFlags::empty()))
            .ok()
            .filter(|(len, _)| *len > 0)
            .context("the server stopped answering: try again")?;
        if &buffer[..len] == b"\n" {
            return Ok(rows);
        }
        for row in serde_json::Deserializer::from_slice(&buffer[..len]).into_iter() {
            let mut row: Map<_, _> = row?;
            let name = row.get("pid").and_then(|pid| fs::read(format!("/proc/{pid}/comm")).ok());
            row.extend(
                name.map(|it| ("process".into(), String::from_utf8_lossy(it.trim_ascii()).into())),
            );
            rows.push(row);
        }
    }
}
