//! What the tests and the benchmarks share.

pub mod cycles;
pub mod lab;
pub mod slow_server;
pub mod storm;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Lets this process open as many sockets as it may.
pub fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

/// The memory that a process holds. `process` is its ID, or `self`.
pub fn resident_bytes(process: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
}

/// The Rust blocks of the manual, which run as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/guide.md")]
#[doc = include_str!("../../docs/data-path.md")]
#[doc = include_str!("../../docs/stack.md")]
struct Manual;
