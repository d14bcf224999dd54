//! The manager, message by message, on a virtual clock.

mod addresses;
mod alternate_paths;
mod bookkeeping;
mod early;
mod field_faults;
mod keepalive;
mod limits;
mod pair;
mod paths;
mod pdata;
mod protocol;
mod refusals;
mod routes;
mod small_boards;
mod state_table;
mod timing;
