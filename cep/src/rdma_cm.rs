//! What Linux's rdma_cm adds to the bare protocol of ib_cm: IP addresses and ports, in place of
//! paths and service IDs.

mod addresses;
mod ports;

#[cfg(feature = "std")]
pub(crate) use addresses::ends_of;
pub(crate) use addresses::{Requested, covers};
#[cfg(feature = "std")]
pub(crate) use ports::EphemeralPorts;
pub(crate) use ports::{port_space, tcp_twin};
