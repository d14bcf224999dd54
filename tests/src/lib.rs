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

/// The Rust blocks of the manual, which run as doc tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/guide.md")]
#[doc = include_str!("../../docs/data-path.md")]
#[doc = include_str!("../../docs/stack.md")]
struct Manual;
