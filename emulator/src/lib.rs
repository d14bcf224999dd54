//! What stands in for the kernel under `cepctl run`. This crate is a part of `cepctl`, and its API
//! changes freely.
//!
//! ```text
//! program → librdmacm  → shim → server → ucma  ─┐
//!         → libibverbs → shim → server → verbs ─┴→ node → net, with its faults → another node, UDP or umad
//!                          └→ direct path ─────────────────────────────────────→ the peer's memory and rings
//! ```
//!
//! Each module uses only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | [`abi`] | What the server shares with the shim, which is in `shim/` |
//! | [`refusal`], [`allowance`] | Why a call fails, and what one user may hold |
//! | [`memory`] | A program's memory and queues, real and fake |
//! | [`ucma`] | The rdma_cm device, with no I/O |
//! | [`verbs`] | The software verbs devices, with no I/O |
//! | [`symbols`], [`strict`] | Naming places in a program, and its mistakes |
//! | [`faults`] | The rules that make things fail on purpose |
//! | [`log`] | What the server has to say |
//! | `net` | One network for MADs and data, with the recording |
//! | [`node`] | One host: its CM, its ports and its devices |
//! | [`world`] | The owner of the hosts, the network, the faults and the clock |
//! | [`server`] | Descriptors, clients, sysfs and netlink |
//! | [`launch`] | Starting a program with the shim |
//! | [`sweep`] | Running a command under each fault in turn |
#![allow(
    missing_debug_implementations,
    reason = "most of these types hold sockets or shared memory"
)]

pub mod abi;
pub mod allowance;
pub mod faults;
pub mod launch;
pub mod log;
pub mod memory;
mod net;
pub mod node;
pub mod refusal;
pub mod server;
pub mod strict;
pub mod sweep;
pub mod symbols;
#[allow(missing_docs, reason = "it is public only to be fuzzed, and the names are the kernel's")]
pub mod ucma;
pub mod verbs;
pub mod world;
