//! x
#![no_std]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

#[macro_use]
mod params;

mod cid;
mod config;
mod counters;
mod entropy;
mod error;
mod event;
mod machine;
mod manager;
mod outcome;
mod pdata;
mod qp;
mod share;
mod target;
mod time;
mod timers;

pub use cid::Cid;
pub use config::Config;
pub use counters::{Counter, Counters};
pub use error::CallError;
pub use event::{Event, EventKind, State};
pub use manager::Manager;
pub use outcome::Outcome;
pub use params::{
    AcceptParams, AnswerParams, ConnectParams, ListenParams, LookupParams, RejectParams,
};
pub use pdata::PrivateData;
pub use qp::{QpAttrs, QpStage};
pub use rdma_mad as mad;
pub use rdma_mad::{Psn, Qpn, RejectReason};
pub use target::Target;
pub use time::Instant;
