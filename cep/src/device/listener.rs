//! Taking peers' requests.

use std::boxed::Box;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use rdma_mad::TimeExponent;

use super::core::Owner;
use super::link::{Held, Link, check_alive};
use super::state::{State, Topic};
use super::wait::Wait;
use crate::driver::check_local;
use crate::stack::LinkInfo;
use crate::{AcceptParams, CallError, Cid, Error, Instant, PrivateData, RejectParams};

/// Takes the requests for one address. Dropping it rejects those that nobody has taken.
#[derive(Debug)]
pub struct Listener {
    owner: Arc<Owner>,
    cid: Cid,
    address: SocketAddr,
}

impl Listener {
    pub(super) fn open(owner: &Arc<Owner>, address: SocketAddr) -> Result<Self, Error> {
        let (cid, [address, _]) = owner.call(|state, _| {
            check_local(state.udp()?, address.ip())?;
            let cid = state.stack.manager_mut().listen_at(address)?;
            state.requests.insert(cid, VecDeque::new());
            Ok((cid, state.stack.manager().addresses(cid)?))
        })?;
        Ok(Self { owner: Arc::clone(owner), cid, address })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next request.
    pub fn request(&self) -> Wait<Request> {
        let (owner, cid) = (Arc::clone(&self.owner), self.cid);
        Wait::new(&self.owner, Ok(Topic::Listener(cid)), move |state| {
            let Some(id) = state.requests.get_mut(&cid).ok_or(Error::Closed)?.pop_front() else {
                return Ok(None);
            };
            let info = Box::new(state.stack.link(id)?.clone());
            Ok(Some(Request { held: Held::new(&owner, id), info }))
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A device that has closed has ended the listener already.
        let _ = self.owner.call(|state, now| {
            for link in state.requests.remove(&self.cid).unwrap_or_default() {
                state.stack.release(now, link)?;
            }
            state.wake(Topic::Listener(self.cid));
            Ok(state.stack.manager_mut().destroy(now, self.cid)?)
        });
    }
}

/// A peer's request for a link. Dropping it rejects.
#[derive(Debug)]
pub struct Request {
    held: Held,
    info: Box<LinkInfo>,
}

impl Request {
    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.info.peer
    }

    /// The request's private data.
    pub fn pdata(&self) -> &PrivateData {
        self.info.pdata.as_ref().expect("a request has its REQ")
    }

    /// Accepts, and waits for the peer to confirm. With `AcceptParams::default()`, the device chooses the
    /// QP's number. If `params` do not fit, the wait fails and the request is rejected.
    pub fn accept(self, params: &AcceptParams<'_>) -> Wait<Link> {
        let accepted = self.answer(|state, now| state.stack.accept(now, self.held.id, params));
        let owner = Arc::clone(&self.held.owner);
        Link::once_up(&owner, accepted.map(|()| self.held))
    }

    /// Refuses, with a reason and private data.
    pub fn reject(&self, params: &RejectParams<'_>) -> Result<(), Error> {
        self.answer(|state, now| state.stack.reject(now, self.held.id, params))
    }

    /// Sends an MRA, which tells the peer that the answer may take `service_timeout`.
    pub fn delay(&self, service_timeout: TimeExponent) -> Result<(), Error> {
        self.answer(|state, now| state.stack.delay(now, self.held.id, service_timeout))
    }

    /// Makes a call, unless the peer has given up.
    fn answer(
        &self,
        call: impl FnOnce(&mut State, Instant) -> Result<(), CallError>,
    ) -> Result<(), Error> {
        self.held.owner.call(|state, now| {
            check_alive(state.stack.link(self.held.id)?)?;
            Ok(call(state, now)?)
        })
    }
}
