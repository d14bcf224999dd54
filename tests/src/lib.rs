//! What the tests and the benchmarks share.

pub mod cycles;
pub mod lab;
pub mod storm;

/// The Rust blocks of the manual, which run as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/guide.md")]
struct Manual;
