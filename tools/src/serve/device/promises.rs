//! Calls that the program does not wait for, since an event has told it that they would succeed.

use rdma_cep::State;
use rdma_cep::mad::Gid;

use super::host::Host;
use super::id::{Id, Stage};
use super::{ChannelKey, Device};
use crate::serve::abi::response::EventKind;
use crate::serve::abi::{self, Call, Command, IdKey, qp_type};
use crate::serve::wire::{Promise, QUIET};

impl<H: Host> Device<H> {
    /// What to promise with `event`. A call that can be made only once is promised with the one event
    /// that leads to it, so that no other can bring the promise back after it was used.
    pub(super) fn promises(&mut self, id: &Id, event: EventKind) -> Vec<Promise> {
        let state = id.cid.and_then(|cid| self.host.manager().1.state(cid).ok());
        let peer = id.peer.map(|peer| Gid::from(peer.host().to_canonical()));
        let is_routable = id.route.map(|route| route.remote_gid) == peer;
        // The end of timewait, which takes two packet lives, is the only event that follows our answer to
        // a DREQ. And nobody can be waiting to bind to the port of an ID that has none.
        let can_go_unseen =
            id.port.is_none() && id.path.is_some_and(|path| path.packet_life().duration() >= QUIET);
        let next = match (event, id.stage, state) {
            (EventKind::AddressResolved, Stage::AddressResolved, _) if is_routable => {
                Some(Promise::ResolveRoute)
            }
            (EventKind::RouteResolved, Stage::RouteResolved, _) if id.qp_type == qp_type::RC => {
                Some(Promise::Connect)
            }
            (EventKind::Request, _, Some(State::ReqReceived)) => Some(Promise::Accept),
            (EventKind::Response, _, Some(State::RepReceived)) => Some(Promise::Confirm),
            (EventKind::Disconnected, _, Some(State::DreqReceived)) if can_go_unseen => {
                Some(Promise::Destroy)
            }
            _ => None,
        };
        next.into_iter().chain(state.and(Some(Promise::Disconnect))).collect()
    }

    /// Carries out a command whose caller has been told that it succeeded.
    pub(crate) fn keep_promise(&mut self, channel: ChannelKey, command: &[u8]) {
        match abi::parse(command) {
            Ok((Command::Destroy(key), _)) if self.own(channel, key).is_ok() => self.destroy(key),
            Ok((Command::On(key, call), _)) if self.own(channel, key).is_ok() => {
                let failure = self.call_as_promised(key, call);
                if let Some((kind, status)) = failure.filter(|_| self.check_queue(key).is_ok()) {
                    self.queue(key, kind, status);
                }
            }
            _ => {}
        }
        self.hear();
    }

    /// Gives the event, and its status, that must tell of a failure.
    fn call_as_promised(&mut self, key: IdKey, call: Call) -> Option<(EventKind, i32)> {
        match call {
            Call::ResolveRoute { timeout_ms } => {
                let errno = self.resolve_route(key, timeout_ms).err()?;
                Some((EventKind::RouteError, -errno.raw_os_error()))
            }
            Call::Connect(offer, ece) => {
                let errno = self.connect(key, &offer, ece).err()?;
                Some((EventKind::ConnectError, -errno.raw_os_error()))
            }
            // It fails if the connection has ended meanwhile. To the program, that comes just after.
            Call::Accept { uid, offer, ece } => {
                self.accept(key, uid, offer.as_deref(), ece).err()?;
                let id = self.id(key);
                id.uid = offer.map_or(id.uid, |_| uid);
                id.missed.take()
            }
            Call::Disconnect => {
                let _ = self.disconnect(key);
                None
            }
            _ => None,
        }
    }
}
