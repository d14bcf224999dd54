//! What Linux's rdma_cm adds to the bare protocol of ib_cm: IP addresses and ports, in place of
//! paths and service IDs. [`Manager`](crate::Manager) applies these rules by itself. They are
//! public for those who keep a table of ports of their own, as `cepctl serve` does.

mod addresses;
mod ports;
#[cfg(feature = "std")]
mod routes;

pub use addresses::{Requested, ends_of};
pub(crate) use addresses::{covers, ends_of_own};
pub use ports::EphemeralPorts;
pub(crate) use ports::{port_space, tcp_twin};
#[cfg(feature = "std")]
pub use routes::RouteCache;
