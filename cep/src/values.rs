//! What users pass in and get out. None of it knows of machines or tables.

#[macro_use]
pub(crate) mod params;

pub(crate) mod cid;
pub(crate) mod config;
pub(crate) mod counters;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod flat_qp;
pub(crate) mod outcome;
pub(crate) mod path_error;
pub(crate) mod pdata;
pub(crate) mod qp;
pub(crate) mod target;
pub(crate) mod time;
#[cfg(feature = "stack")]
pub(crate) mod work_error;
