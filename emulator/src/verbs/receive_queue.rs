//! A receive queue: a QP's own, or a shared one. Posting to it makes no call, so it is read only
//! when a message needs a receive.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rdma_qp::Receive;

use super::domain::Domain;
use super::events::{Event, EventSource};
use super::loans::Loans;
use super::rings::{RingMemory, Rings, move_entries};
use super::work;
use crate::abi::ring::Holder;
use crate::abi::work::{RECEIVE_LEN, SGE_LEN};
use crate::allowance::Charge;
use crate::refusal::Result;

pub(super) struct ReceiveQueue {
    /// The domain of the receives' keys.
    pub(super) domain: Rc<Domain>,
    pub(super) memory: RefCell<Rc<RingMemory>>,
    pub(super) sges: u32,
    /// A shared queue raises an event once fewer receives than this are left.
    limit: Cell<u32>,
    /// Only a shared queue has events, and counts as an object of its own.
    pub(super) shared: Option<(EventSource, Charge)>,
}

pub(super) fn new_ring(
    rings: &Rc<Rings>,
    capacity: u32,
    sges: u32,
    is_exact: bool,
) -> Result<Rc<RingMemory>> {
    let memory = rings.add(capacity, RECEIVE_LEN + sges as usize * SGE_LEN, is_exact)?;
    memory.work().initialize();
    Ok(memory)
}

impl ReceiveQueue {
    pub(super) fn new(
        domain: Rc<Domain>,
        memory: Rc<RingMemory>,
        sges: u32,
        shared: Option<(EventSource, Charge)>,
    ) -> Rc<Self> {
        Rc::new(Self { domain, memory: memory.into(), sges, limit: Cell::new(0), shared })
    }

    pub(super) fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    pub(super) fn capacity(&self) -> u32 {
        self.memory.borrow().capacity
    }

    pub(super) fn count(&self) -> u32 {
        self.memory.borrow().work().count()
    }

    pub(super) fn limit(&self) -> u32 {
        self.limit.get()
    }

    pub(super) fn set_limit(&self, limit: u32) {
        self.limit.set(limit);
        self.memory.borrow().work().header.limit.swap(limit.into());
    }

    /// Moves the receives to `new`. The loans that use this queue have been recalled.
    pub(super) fn resize(&self, new: Rc<RingMemory>) -> Result<()> {
        move_entries(self.memory.borrow().work(), new.work(), new.capacity)?;
        self.memory.replace(new);
        Ok(())
    }

    pub(super) fn pop(&self, loans: &mut Loans) -> Option<Receive> {
        let memory = self.memory.borrow();
        let ring = memory.work();
        if ring.count() == 0 || !loans.seize(&ring.header.consumer) {
            return None;
        }
        let Some(receive) = ring.peek(0).map(work::receive) else {
            ring.header.consumer.release(Holder::Server);
            return None;
        };
        ring.consume(Holder::Server);
        if let Some((events, _)) = self.shared.as_ref().filter(|_| ring.count() < self.limit()) {
            self.set_limit(0);
            events.raise(Event::SrqLimitReached);
        }
        Some(receive)
    }
}
