//! The address-level API: listen on an address, connect to one, and get a working QP.
//!
//! | File | Job |
//! |---|---|
//! | [`opening`], [`listener`], [`connection`] | The handles that the application holds |
//! | [`wait`], [`notifier`] | Waiting, for blocking and async callers alike |
//! | [`ownership`] | What dropping a handle does |
//! | [`core`] | What the handles share: the two locks, and the rules for them |
//! | [`state`], [`waiters`], [`end_actions`] | What is behind the first lock |
//! | [`shared_transport`] | The transport, behind the second |
//! | [`worker`] | The thread or task that keeps it all moving, and closes it |
//! | [`backend`], [`provider`] | The protocol: the MAD manager, or the socket CM |

mod backend;
mod connection;
mod core;
mod end_actions;
mod error;
#[cfg(test)]
mod interleavings;
mod listener;
mod notifier;
mod opening;
mod ownership;
mod provider;
mod shared_transport;
mod state;
mod sync;
mod wait;
mod waiters;
mod worker;

pub use backend::DatagramPeer;
pub use backend::socket::SocketCm;
#[cfg(feature = "fuzzing")]
pub use backend::socket::codec::fuzz as fuzz_socket_codec;
pub use connection::{Connection, Reply, Request};
pub use error::{Ending, Error, Refused};
pub use listener::{Listener, Lookup, LookupListener};
pub use notifier::Notifier;
pub use opening::Endpoint;
pub use provider::Provider;
pub use wait::{Canceller, Wait};
