//! The manager's containers. They hold no protocol rules.

mod events;
mod index;
mod listeners;
mod local_ids;
mod outbox;
mod peers;
mod remote;
mod store;

pub(super) use events::Events;
use index::Index;
pub(super) use listeners::{Listener, Listeners};
pub(super) use local_ids::LocalIds;
pub(super) use outbox::Outbox;
pub(super) use peers::{Peer, PeerId, PeerKey, Peers};
pub(super) use remote::{RemoteIndex, RemoteKey, Spot};
pub(super) use store::{Direction, History, Store, Which};
