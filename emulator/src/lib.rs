//! What stands in for the kernel under `cepctl run`. This crate is a part of `cepctl`, and its API
//! changes freely.
//!
//! ```text
//! program → librdmacm  → shim → server → ucma   → a manager for each port ─┐
//!         → libibverbs → shim → server → uverbs → QPs ─────────────────────┴→ faults → umad, UDP or memory
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | [`launch`] | Starting a program with the shim, which is in `shim/` |
//! | [`protocol`] | What the shim and the server say to each other |
//! | [`server`] | The loop, and who is connected |
//! | [`ucma`] | The rdma_cm device, with no I/O |
//! | `uverbs` | The software verbs device |
//! | [`machine`] | What is under those: ports, routes and neighbours |
//! | [`faults`] | Making connections fail on purpose |
//! | [`report`] | The server's log, and what `cepctl status` shows |
#![allow(
    missing_debug_implementations,
    reason = "most of these types hold sockets or shared memory"
)]

pub mod faults;
pub mod launch;
pub mod machine;
pub mod protocol;
pub mod report;
pub mod server;
mod shared_memory;
#[allow(missing_docs, reason = "it is public only to be fuzzed, and the names are the kernel's")]
pub mod ucma;
mod uverbs;
