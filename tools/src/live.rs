//! The commands that make connections.

pub(crate) mod bench;
pub(crate) mod connect;
pub(crate) mod demo;
mod exec;
pub(crate) mod link;
pub(crate) mod listen;
pub(crate) mod log;
mod memory;
pub(crate) mod metrics;
pub(crate) mod ports;
mod qpns;
pub(crate) mod report;
pub(crate) mod runtime;
