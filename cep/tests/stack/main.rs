//! The stack on simulated time, and the device over loopback.

mod device;
mod pair;
mod simulated;
