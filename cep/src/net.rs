//! The address-level API: listen on an address, connect to one, and get a working QP.
//!
//! Handles share one [`hub`] behind a lock, which a [`pump`] keeps moving. Everything that takes
//! time is a [`Wait`], which is how blocking and async callers share one implementation.

mod connection;
mod endpoint;
mod hub;
mod listener;
mod notifier;
mod pump;
mod shared;
mod wait;

pub use connection::{Connection, Reply, Request};
pub use endpoint::Endpoint;
pub use listener::{Listener, Lookup, LookupListener};
pub use notifier::Notifier;
pub use wait::{Canceller, Wait};
