//! How results are written: as JSON, in words, and as ladder diagrams.

pub mod json;
pub mod ladder;
pub mod text;
