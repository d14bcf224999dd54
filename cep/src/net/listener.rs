//! Listeners, and the look-ups that one kind of them takes.

use std::net::SocketAddr;
use std::sync::Arc;

use rdma_mad::Kind;

use super::connection::peer_queries;
use super::hub::Hub;
use super::shared::{Handle, Owner};
use super::wait::Subject;
use super::{Request, Wait};
use crate::{AnswerParams, Cid, DatagramPeer, Error, PrivateData};

/// The listener's oldest request, if it has one.
fn next(hub: &mut Hub, subject: &mut Subject, message: Kind) -> Result<Option<Handle>, Error> {
    let Some(cid) = hub.take_request(subject.cid.ok_or(Error::Closed)?)? else { return Ok(None) };
    subject.owner = Some(Owner { lease: Arc::clone(&subject.lease), cid });
    Handle::new(hub, &mut subject.owner, message).map(Some)
}

/// Takes requests to connect. Dropping it rejects those that nobody has taken.
#[derive(Debug)]
pub struct Listener {
    pub(super) owner: Owner,
    pub(super) address: SocketAddr,
}

impl Listener {
    /// The address that it listens on, with the port that it was given.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next request. Any number of threads and tasks may wait at once.
    pub fn request(&self) -> Wait<Request> {
        let probe = |hub: &mut _, subject: &mut _| Ok(next(hub, subject, Kind::Req)?.map(Request));
        Wait::on(&self.owner.lease, Some(self.owner.cid), probe)
    }
}

/// Takes look-ups of a datagram service. Dropping it rejects those that nobody has taken.
#[derive(Debug)]
pub struct LookupListener {
    pub(super) owner: Owner,
    pub(super) address: SocketAddr,
}

impl LookupListener {
    /// The address that it listens on, with the port that it was given.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next look-up.
    pub fn lookup(&self) -> Wait<Lookup> {
        let probe =
            |hub: &mut _, subject: &mut _| Ok(next(hub, subject, Kind::SidrReq)?.map(Lookup));
        Wait::on(&self.owner.lease, Some(self.owner.cid), probe)
    }
}

/// A peer asks which QP serves our datagram service. Dropping it rejects it.
#[derive(Debug)]
pub struct Lookup(Handle);

impl Lookup {
    peer_queries!("look-up");

    /// The peer's own QP. Only the socket CM carries that.
    pub fn peer(&self) -> Option<DatagramPeer> {
        self.0.shared().with(|hub| hub.engine.datagram_peer(self.cid()))
    }

    /// Answers. If `params` do not fit, it fails and rejects.
    pub fn answer(self, params: &AnswerParams<'_>) -> Result<(), Error> {
        let cid = self.cid();
        self.0.shared().command(|hub| {
            hub.check_alive(cid).and_then(|()| Ok(hub.engine.answer(cid, params)?))
        })
    }
}
