//! The manager's containers. They hold no protocol rules.

mod events;
mod index;
mod listeners;
mod peers;
mod store;

pub(super) use events::Events;
pub(super) use index::Index;
pub(super) use listeners::{Listener, Listeners};
pub(super) use peers::{Peer, PeerId, PeerKey, Peers};
pub(super) use store::{Direction, History, Store};
