//! Requests to a port whose program has just stopped listening, and may be about to listen again.
//!
//! perftest does that while its peer is already connecting. Our calls take longer than the kernel's,
//! so it would lose that race here. Such a request therefore waits a moment before it is refused.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rdma_cep::mad::{Kind, RejectReason};
use rdma_cep::{Cid, Instant, State};

use super::Device;
use super::host::Host;
use super::ports::Port;

/// For how long after its last listener a port holds requests, and how long it holds each.
const PORT_GRACE: Duration = Duration::from_secs(10);
const REQUEST_GRACE: Duration = Duration::from_millis(500);
const MAX_PORTS: usize = 64;

#[derive(Default)]
pub(super) struct Grace {
    /// The manager's listener of each such port, and until when it is kept.
    ports: BTreeMap<Port, (Cid, Instant)>,
    /// Oldest first. The listeners' backlogs bound them.
    requests: VecDeque<(Cid, Instant)>,
}

impl<H: Host> Device<H> {
    /// Takes over the manager's `listener` of a port that no ID listens on any more.
    pub(super) fn begin_grace(&mut self, port: Port, listener: Cid) {
        let (now, manager) = self.host.manager();
        if self.grace.ports.len() < MAX_PORTS {
            self.grace.ports.insert(port, (listener, now + PORT_GRACE));
        } else {
            manager.destroy(now, listener).expect("a port holds its listeners");
        }
    }

    /// Gives the listener back, if the port still has one.
    pub(super) fn end_grace(&mut self, port: Port) -> Option<Cid> {
        self.grace.ports.remove(&port).map(|(listener, _)| listener)
    }

    pub(super) fn hold_request(&mut self, cid: Cid) {
        self.grace.requests.push_back((cid, self.host.manager().0 + REQUEST_GRACE));
    }

    /// Offers the held requests again, since an ID has begun to listen.
    pub(super) fn offer_held_requests(&mut self) {
        for (cid, due) in std::mem::take(&mut self.grace.requests) {
            let is_withdrawn = self.host.manager().1.state(cid) != Ok(State::ReqReceived);
            if is_withdrawn || !self.offer(cid, Kind::Req) {
                self.grace.requests.push_back((cid, due));
            }
        }
    }

    /// When [`hear`](Self::hear) has a request to refuse.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.grace.requests.front().map(|&(_, due)| due)
    }

    pub(super) fn expire_grace(&mut self) {
        if self.grace.ports.is_empty() && self.grace.requests.is_empty() {
            return;
        }
        let (now, manager) = self.host.manager();
        self.grace.ports.retain(|_, &mut (listener, due)| {
            if due <= now {
                manager.destroy(now, listener).expect("a port holds its listeners");
            }
            now < due
        });
        while let Some(&(cid, _)) = self.grace.requests.front().filter(|(_, due)| *due <= now) {
            self.grace.requests.pop_front();
            self.refuse(cid, Kind::Req, RejectReason::INVALID_SERVICE_ID);
        }
    }
}
