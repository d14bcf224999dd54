//! The manager, message by message, on a virtual clock.

mod field_faults;
mod limits;
mod pair;
mod pdata;
mod protocol;
mod state_table;
mod timing;
