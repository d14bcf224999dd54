//! A receive queue: a QP's own, or a shared one. Posting to it makes no call, so it is read only
//! when a message needs a receive.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rdma_qp::Receive;
use rustix::io::Result;

use super::abi::{MAX_SGES, MAX_WORK_REQUESTS, ReceiveEntry, Sge, event, require};
use super::domain::Domain;
use super::event_pipe::EventSource;
use super::ring::{Ring, RingFile};
use super::work;

pub(super) struct ReceiveQueue {
    /// The domain of the receives' keys.
    pub(super) domain: Rc<Domain>,
    pub(super) ring: RefCell<Ring>,
    pub(super) sges: u32,
    /// A shared queue raises an event once fewer receives than this are left.
    pub(super) limit: Cell<u32>,
    /// Only a shared queue has events.
    pub(super) events: Option<EventSource>,
}

fn ring(rings: &mut RingFile, capacity: u32, sges: u32) -> Result<Ring> {
    require(capacity <= MAX_WORK_REQUESTS && sges <= MAX_SGES)?;
    rings.ring(capacity, size_of::<ReceiveEntry>() + sges as usize * size_of::<Sge>())
}

impl ReceiveQueue {
    pub(super) fn new(
        rings: &mut RingFile,
        domain: &Rc<Domain>,
        capacity: u32,
        sges: u32,
        events: Option<EventSource>,
    ) -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            domain: Rc::clone(domain),
            ring: ring(rings, capacity, sges)?.into(),
            sges,
            limit: Cell::new(0),
            events,
        }))
    }

    pub(super) fn is_shared(&self) -> bool {
        self.events.is_some()
    }

    pub(super) fn resize(&self, rings: &mut RingFile, capacity: u32) -> Result<()> {
        let mut new = ring(rings, capacity, self.sges)?;
        new.inherit_posted(&self.ring.borrow())?;
        self.ring.replace(new);
        Ok(())
    }

    pub(super) fn pop(&self) -> Option<Receive> {
        let mut ring = self.ring.borrow_mut();
        let receive = work::receive(&ring.peek(0)?);
        ring.release(1);
        if ring.posted() < self.limit.get() {
            self.limit.set(0);
            self.events.iter().for_each(|events| events.raise(event::SRQ_LIMIT_REACHED));
        }
        Some(receive)
    }
}
