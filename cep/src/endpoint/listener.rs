//! Listeners, and the look-ups that one kind of them takes.

use std::net::SocketAddr;

use super::backend::DatagramPeer;
use super::connection::{Request, peer_queries};
use super::error::Error;
use super::ownership::OwnedCid;
use super::state::EndpointState;
use super::wait::{Subject, Wait};
use crate::{AnswerParams, Cid, PrivateData};

/// The listener's oldest request, if it has one.
fn oldest(state: &mut EndpointState, subject: Subject<'_>) -> Result<Option<OwnedCid>, Error> {
    let request = state.take_request(subject.cid.ok_or(Error::Closed)?)?;
    Ok(request.map(|(cid, addresses)| OwnedCid::new(subject.endpoint, cid, addresses)))
}

/// Takes requests to connect. Dropping it rejects those that nobody has taken.
#[derive(Debug)]
pub struct Listener {
    pub(super) owned: OwnedCid,
}

impl Listener {
    /// The address that it listens on, with the port that it was given.
    pub fn local_addr(&self) -> SocketAddr {
        self.owned.addresses[0]
    }

    /// Waits for the next request. Any number of threads and tasks may wait at once.
    pub fn request(&self) -> Wait<Request> {
        Wait::on(&self.owned.endpoint, Some(self.owned.cid), |state, subject| {
            Ok(oldest(state, subject)?.map(Request))
        })
    }
}

/// Takes look-ups of a datagram service. Dropping it rejects those that nobody has taken.
#[derive(Debug)]
pub struct LookupListener {
    pub(super) owned: OwnedCid,
}

impl LookupListener {
    /// The address that it listens on, with the port that it was given.
    pub fn local_addr(&self) -> SocketAddr {
        self.owned.addresses[0]
    }

    /// Waits for the next look-up.
    pub fn lookup(&self) -> Wait<Lookup> {
        Wait::on(&self.owned.endpoint, Some(self.owned.cid), |state, subject| {
            Ok(oldest(state, subject)?.map(Lookup))
        })
    }
}

/// A peer asks which QP serves our datagram service. Dropping it rejects it.
#[derive(Debug)]
pub struct Lookup(OwnedCid);

impl Lookup {
    peer_queries!("look-up");

    /// The peer's own QP. Only the socket CM carries that.
    pub fn peer(&self) -> Option<DatagramPeer> {
        self.0.core().own().ok()?.with(|state| state.backend.datagram_peer(self.cid()))
    }

    /// Answers. If `params` do not fit, it fails and changes nothing.
    pub fn answer(&self, params: &AnswerParams<'_>) -> Result<(), Error> {
        self.0.call(|backend, cid| backend.answer(cid, params))
    }
}
