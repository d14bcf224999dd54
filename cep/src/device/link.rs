//! A connection with its QP.

use std::boxed::Box;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::vec::Vec;

use rdma_mad::Qpn;

use super::core::Owner;
use super::region::Region;
use super::state::Topic;
use super::wait::Wait;
use crate::stack::{Access, End, LinkId, LinkInfo, Message, Remote, Work};
use crate::{CallError, Ending, Error, FlatQpAttrs, PrivateData};

/// A link of the stack, which is released when this is dropped.
#[derive(Debug)]
pub(super) struct Held {
    pub(super) owner: Arc<Owner>,
    pub(super) id: LinkId,
}

impl Held {
    pub(super) fn new(owner: &Arc<Owner>, id: LinkId) -> Self {
        Self { owner: Arc::clone(owner), id }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // A device that has closed has ended the link already.
        let _ = self.owner.call(|state, now| Ok(state.stack.release(now, self.id)?));
    }
}

/// The failure of a link that has ended before it came up.
pub(super) fn check_alive(info: &LinkInfo) -> Result<(), Error> {
    let Some(End { outcome, pdata, cause, .. }) = info.end.clone() else { return Ok(()) };
    Err(Error::Ended(Box::new(Ending {
        outcome,
        local: info.local,
        peer: info.peer,
        pdata,
        cause,
    })))
}

/// A connection that has come up, with its QP. Dropping it disconnects, and fails its work.
///
/// Work is carried out in the order of its calls, and many pieces may be under way. Once one fails, the
/// QP stops, and all later work fails with the same cause.
#[derive(Debug)]
pub struct Link {
    held: Held,
    info: Box<LinkInfo>,
}

impl Link {
    pub(super) fn once_up(owner: &Arc<Owner>, held: Result<Held, Error>) -> Wait<Self> {
        let (topic, mut held) = match held {
            Ok(held) => (Ok(Topic::Link(held.id)), Some(held)),
            Err(error) => (Err(error), None),
        };
        Wait::new(owner, topic, move |state| {
            let info = state.stack.link(held.as_ref().ok_or(Error::Closed)?.id)?;
            if !info.was_established {
                return state.check_open().and_then(|()| check_alive(info)).map(|()| None);
            }
            Ok(held.take().map(|held| Self { held, info: Box::new(info.clone()) }))
        })
    }

    /// Our address.
    pub fn local_addr(&self) -> SocketAddr {
        self.info.local
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.info.peer
    }

    /// The private data of the peer's request or reply.
    pub fn pdata(&self) -> &PrivateData {
        self.info.pdata.as_ref().expect("a handshake has a message of the peer")
    }

    /// Our QP's number.
    pub fn qpn(&self) -> Qpn {
        self.info.qpn.expect("a link that is up has a QP")
    }

    /// What the handshake has settled about our QP.
    pub fn qp_attrs(&self) -> FlatQpAttrs {
        self.info.attrs.expect("a link that is up has a QP")
    }

    /// Posts any kind of work. A READ or an atomic gives its bytes, and other work none.
    pub fn post(&self, work: Work) -> Wait<Vec<u8>> {
        self.post_for(work, |bytes| bytes)
    }

    fn post_for<T: 'static>(&self, work: Work, convert: fn(Vec<u8>) -> T) -> Wait<T> {
        let posted = self.held.owner.call(|state, _| {
            let id = state.stack.post(self.held.id, work)?;
            state.results.insert(id, None);
            Ok(id)
        });
        let id = posted.as_ref().ok().copied();
        Wait::new(&self.held.owner, posted.map(Topic::Work), move |state| {
            let done = id.filter(|id| state.results.get(id).is_some_and(Option::is_some));
            Ok(done.and_then(|id| state.results.remove(&id)?).transpose()?.map(convert))
        })
    }

    /// Sends a message. The wait completes when the peer's QP has it.
    pub fn send(&self, data: impl Into<Vec<u8>>) -> Wait<()> {
        self.post_for(Work::send(data), drop)
    }

    /// Writes to the peer's memory.
    pub fn write(&self, to: Remote, data: impl Into<Vec<u8>>) -> Wait<()> {
        self.post_for(Work::Write { to, data: data.into(), immediate: None }, drop)
    }

    /// Reads `len` bytes of the peer's memory.
    pub fn read(&self, from: Remote, len: u32) -> Wait<Vec<u8>> {
        self.post(Work::Read { from, len })
    }

    /// Adds to 8 aligned bytes of the peer's memory, and gives their old value.
    pub fn fetch_add(&self, at: Remote, add: u64) -> Wait<u64> {
        self.post_for(Work::FetchAdd { at, add }, old_value)
    }

    /// Replaces 8 aligned bytes of the peer's memory if they are `compare`, and gives their old value.
    pub fn compare_swap(&self, at: Remote, compare: u64, swap: u64) -> Wait<u64> {
        self.post_for(Work::CompareSwap { at, compare, swap }, old_value)
    }

    /// Waits for the peer's next message, which may have come already. It fails once the QP has stopped
    /// and all messages are read.
    pub fn receive(&self) -> Wait<Message> {
        let id = self.held.id;
        Wait::new(&self.held.owner, Ok(Topic::Messages(id)), move |state| state.stack.receive(id))
    }

    /// Opens a window on a `range` of a region for this peer alone, with its own `access`. It lasts until
    /// either side invalidates it, or the link ends.
    pub fn expose(
        &self,
        region: &Region,
        range: Range<usize>,
        access: Access,
    ) -> Result<Remote, Error> {
        if !Arc::ptr_eq(&region.owner, &self.held.owner) {
            return Err(CallError::Invalid("the region belongs to another device").into());
        }
        let key = self.held.owner.call(|state, _| {
            Ok(state.stack.expose(self.held.id, region.key(), range, access)?)
        })?;
        Ok(Remote { address: 0, key })
    }

    /// Closes the window with this key at once.
    pub fn invalidate(&self, key: u32) -> Result<(), Error> {
        self.held.owner.call(|state, _| Ok(state.stack.invalidate(self.held.id, key)?))
    }

    /// Stops the QP, disconnects, and waits as [`closed`](Self::closed) does.
    pub fn disconnect(&self) -> Wait<End> {
        // This fails only if the link has ended, which the wait then tells.
        let _ = self.held.owner.call(|state, now| Ok(state.stack.disconnect(now, self.held.id)?));
        self.closed()
    }

    /// Waits until either side has ended the connection.
    pub fn closed(&self) -> Wait<End> {
        let id = self.held.id;
        Wait::new(&self.held.owner, Ok(Topic::Link(id)), move |state| {
            Ok(state.stack.link(id)?.end.clone())
        })
    }
}

fn old_value(bytes: Vec<u8>) -> u64 {
    u64::from_ne_bytes(bytes.try_into().expect("an atomic gives 8 bytes"))
}
