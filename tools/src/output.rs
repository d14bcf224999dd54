//! How the commands write: JSON, words, ladder diagrams and files.

pub(crate) mod json;
pub(crate) mod ladder;
pub(crate) mod log;
pub(crate) mod text;

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;

use anyhow::Context;

pub(crate) fn create(path: &Path) -> anyhow::Result<BufWriter<File>> {
    File::create(path)
        .map(BufWriter::new)
        .with_context(|| format!("cannot create {}", path.display()))
}
