//! What the tests and the benchmarks share.

pub mod cycles;
pub mod lab;
pub mod storm;
