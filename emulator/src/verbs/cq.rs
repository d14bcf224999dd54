//! A completion queue.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use rdma_cep::Qpn;
use rdma_qp::{Extra, Status};

use super::events::{Event, EventSource};
use super::happening::CqKey;
use super::loans::Loans;
use super::rings::{RingMemory, Rings, move_entries};
use crate::abi::ring::{Arming, Holder, Mark};
use crate::abi::work::{COMPLETION_LEN, Completion};
use crate::allowance::Charge;
use crate::refusal::{Result, refusal};

/// The slots of a send queue that come free when a completion is polled.
#[derive(Clone, Copy)]
pub(super) struct Slots {
    pub(super) qpn: Qpn,
    /// How often the QP had been reset. A later reset has freed the slots already.
    pub(super) resets: u32,
    pub(super) count: u32,
}

pub(super) struct Cq {
    pub(super) key: CqKey,
    pub(super) memory: RefCell<Rc<RingMemory>>,
    pub(super) channel: Option<EventSource>,
    pub(super) events: EventSource,
    /// Completions that wait for the producer, which a stopped thread of the program holds.
    waiting: RefCell<VecDeque<(Completion, Arming)>>,
    /// Under `--strict`, one entry for each completion that has not been polled.
    unpolled: Option<RefCell<VecDeque<Option<Slots>>>>,
    /// How many polls have been noticed in the ring before the program told of them.
    untold: Cell<u32>,
    has_overrun: Cell<bool>,
    _charge: Charge,
}

pub(super) fn new_ring(rings: &Rc<Rings>, capacity: u32, is_exact: bool) -> Result<Rc<RingMemory>> {
    let memory = rings.add(capacity, COMPLETION_LEN, is_exact)?;
    memory.completions().initialize();
    Ok(memory)
}

fn entry_of(qpn: Qpn, completion: &rdma_qp::Completion) -> Completion {
    let (flags, extra) = match completion.extra {
        Extra::None => (0, 0),
        Extra::Immediate(bytes) => (Completion::WITH_IMMEDIATE, u32::from_ne_bytes(bytes)),
        Extra::Invalidate(key) => (Completion::WITH_INVALIDATE, key),
    };
    Completion {
        id: completion.id,
        status: completion.status as u32,
        opcode: completion.kind as u32,
        len: completion.len,
        extra,
        qpn: qpn.get(),
        source_qpn: completion.source.map_or(0, Qpn::get),
        flags: flags | completion.source.map_or(0, |_| Completion::WITH_GRH),
    }
}

impl Cq {
    pub(super) fn new(
        key: CqKey,
        memory: Rc<RingMemory>,
        channel: Option<EventSource>,
        events: EventSource,
        is_strict: bool,
        _charge: Charge,
    ) -> Self {
        Self {
            key,
            memory: memory.into(),
            channel,
            events,
            waiting: RefCell::default(),
            unpolled: is_strict.then(RefCell::default),
            untold: Cell::new(0),
            has_overrun: Cell::new(false),
            _charge,
        }
    }

    pub(super) fn capacity(&self) -> u32 {
        self.memory.borrow().capacity
    }

    /// How many completions the program has yet to poll.
    pub(super) fn count(&self) -> u32 {
        self.memory.borrow().completions().count() + self.waiting.borrow().len() as u32
    }

    pub(super) fn has_room(&self) -> bool {
        self.count() < self.capacity()
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.borrow().is_empty()
    }

    /// How often the program has polled it, under `--strict`.
    pub(super) fn polls(&self) -> u64 {
        self.memory.borrow().completions().header.polls.get()
    }

    /// Moves the entries and the arming to `new`. The loans that use this CQ have been recalled.
    pub(super) fn resize(&self, new: Rc<RingMemory>, loans: &mut Loans) -> Result<()> {
        let old = Rc::clone(&self.memory.borrow());
        let producer = &old.completions().header.producer;
        if !loans.seize(producer) {
            return Err(refusal!(BUSY, "a thread of the program is stopped while it posts"));
        }
        let arming = producer.mark().arming;
        let moved = move_entries(old.completions(), new.completions(), new.capacity);
        producer.release(Holder::Server);
        moved?;
        self.raise_owed_event();
        new.completions().header.producer.arm(arming);
        new.completions().header.name.put(self.events.name);
        self.memory.replace(new);
        Ok(())
    }

    /// Arms the CQ for a program that could not do so in place.
    pub(super) fn arm(&self, arming: Arming, loans: &mut Loans) {
        let memory = self.memory.borrow();
        let producer = &memory.completions().header.producer;
        let is_held = loans.seize(producer);
        self.raise_owed_event();
        let _ = producer.update(|mark| Some(Mark { arming: mark.arming.max(arming), ..mark }));
        if is_held {
            producer.release(Holder::Server);
        }
    }

    /// Raises the event for an arming that a completion has set off, if there is one.
    pub(super) fn raise_owed_event(&self) {
        if self.memory.borrow().completions().header.producer.take_event()
            && let Some(channel) = &self.channel
        {
            channel.notify();
        }
    }

    /// Notes that a completion does not fit. Gives `true` the first time since one did.
    pub(super) fn overrun(&self) -> bool {
        let is_new = !self.has_overrun.replace(true);
        if is_new {
            self.events.raise(Event::CqError);
        }
        is_new
    }

    /// Adds a completion, for which [`has_room`](Self::has_room) has found room.
    pub(super) fn push(
        &self,
        qpn: Qpn,
        completion: &rdma_qp::Completion,
        slots: Option<Slots>,
        loans: &mut Loans,
    ) {
        let is_urgent = completion.is_solicited || completion.status != Status::Success;
        self.waiting
            .borrow_mut()
            .push_back((entry_of(qpn, completion), Arming::needed_by(is_urgent)));
        if let Some(unpolled) = &self.unpolled {
            unpolled.borrow_mut().push_back(slots);
        }
        self.has_overrun.set(false);
        self.flush(loans);
    }

    /// Moves the completions that wait into the ring, as far as it can.
    pub(super) fn flush(&self, loans: &mut Loans) {
        let (memory, mut waiting) = (self.memory.borrow(), self.waiting.borrow_mut());
        let ring = memory.completions();
        while let Some((entry, sets_off)) = waiting.front()
            && loans.seize(&ring.header.producer)
        {
            // The direct path can have taken the room that was found.
            if ring.is_full() {
                ring.header.producer.release(Holder::Server);
                break;
            }
            if ring.push(Holder::Server, &entry.words(), *sets_off) == Some(true) {
                self.raise_owed_event();
            }
            waiting.pop_front();
        }
    }

    /// Under `--strict`: the slots that have come free, now that the program has told of `told` more polls.
    ///
    /// The ring shows a poll only once its batch has ended, and a program whose polls the shim cannot
    /// see tells of none. So whichever comes first counts.
    pub(super) fn take_polled(&self, told: u32) -> Vec<Slots> {
        let Some(mut unpolled) = self.unpolled.as_ref().map(RefCell::borrow_mut) else {
            return Vec::new();
        };
        let newly_told = told.saturating_sub(self.untold.get());
        let seen = (unpolled.len() as u32).saturating_sub(self.count());
        let count = newly_told.max(seen).min(unpolled.len() as u32);
        self.untold.update(|untold| {
            (untold.saturating_sub(told)).saturating_add(count.saturating_sub(newly_told))
        });
        unpolled.drain(..count as usize).flatten().collect()
    }
}
