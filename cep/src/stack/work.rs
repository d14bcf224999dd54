//! The calls for data and memory.

use std::ops::Range;

use rdma_qp::{Access, Span};

use super::Stack;
use super::link::request_for;
use super::memory::Memory;
use super::values::{LinkId, Message, Work, WorkId};
use crate::{CallError, Error};

const NOT_UP: CallError = CallError::Invalid("the link is not up: wait until it is established");

impl<M: Memory> Stack<M> {
    /// Posts work, which is carried out in order. `Completed` follows, unless this fails.
    pub fn post(&mut self, id: LinkId, work: Work) -> Result<WorkId, Error> {
        let link = self.links.get_mut(id)?;
        if let Some(failure) = link.failure() {
            return Err(failure.into());
        }
        if link.queues.posted >= self.limits.max_posted {
            let why = "the link has `max_posted` work that is not complete: wait for some, or raise the limit";
            return Err(CallError::Invalid(why).into());
        }
        let qp = link.qp.as_mut().filter(|_| link.info.was_established).ok_or(NOT_UP)?;
        self.last_work.0 += 1;
        qp.post(request_for(self.last_work, work)).or(Err(NOT_UP))?;
        link.queues.posted += 1;
        self.links.wake(id);
        Ok(self.last_work)
    }

    /// The peer's next message, if one has come. No receive has to be posted for it. Once the QP has
    /// stopped and all its messages are read, this fails with the cause.
    pub fn receive(&mut self, id: LinkId) -> Result<Option<Message>, Error> {
        Ok(self.links.get_mut(id)?.receive()?)
    }

    /// Lets the peer of every link use `memory` as `access` allows, and gives the key. Its addresses
    /// count from 0.
    pub fn register(&mut self, memory: M, access: Access) -> Result<u32, CallError> {
        self.memory.register(memory, access, None, &mut self.entropy)
    }

    /// The same with a key that you choose, for a design that has one built in. Anyone can guess it.
    pub fn register_as(&mut self, key: u32, memory: M, access: Access) -> Result<(), CallError> {
        self.memory.register(memory, access, Some(key), &mut self.entropy).map(drop)
    }

    /// Takes a region back, and closes its windows.
    pub fn deregister(&mut self, key: u32) -> Result<M, CallError> {
        self.memory.deregister(key)
    }

    /// The memory of a region.
    pub fn memory(&mut self, key: u32) -> Result<&mut M, CallError> {
        self.memory.memory_mut(key)
    }

    /// Opens a window on a `range` of a region for this link's peer alone, and gives its key. The window
    /// has its own `access`, and its addresses count from 0. It lasts until either side invalidates it,
    /// or the link ends.
    pub fn expose(
        &mut self,
        id: LinkId,
        region: u32,
        range: Range<usize>,
        access: Access,
    ) -> Result<u32, CallError> {
        let info = self.link(id)?;
        let qpn = info.qpn.filter(|_| info.end.is_none()).ok_or(NOT_UP)?;
        let len = range.len().try_into().or(Err(CallError::Invalid("a window has under 4 GiB")))?;
        let span = Span { address: range.start as u64, len, key: region };
        self.memory.expose(qpn, span, access, &mut self.entropy)
    }

    /// Closes one of the link's windows at once.
    pub fn invalidate(&mut self, id: LinkId, key: u32) -> Result<(), CallError> {
        let info = self.link(id)?;
        let qpn = info.qpn.filter(|_| info.end.is_none());
        let closed = qpn.and_then(|qpn| self.memory.invalidate(qpn, key).ok());
        closed.ok_or(CallError::Invalid("the link has no window with that key"))
    }
}
