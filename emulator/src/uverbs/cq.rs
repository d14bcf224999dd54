//! A completion queue.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rdma_cep::Qpn;
use rdma_qp::{Completion, Extra, Status};
use rustix::io::Result;
use zerocopy::FromZeros;

use super::abi::{MAX_COMPLETIONS, WorkCompletion, event, require};
use super::event_pipe::EventSource;
use super::ring::{Ring, RingFile};
use crate::protocol::ChannelKey;
use crate::protocol::arming::{Arming, Register};
use crate::shared_memory::SharedArea;

/// `enum ibv_wc_flags`.
const WITH_GRH: u32 = 1;
const WITH_IMMEDIATE: u32 = 2;
const WITH_INVALIDATE: u32 = 8;

/// A CQ's claim to a register in its program's area. It may get none, and is then armed by calls.
pub(super) struct Claim {
    area: Rc<SharedArea>,
    channel: ChannelKey,
    handle: u32,
}

impl Claim {
    pub(super) fn new(area: &Rc<SharedArea>, channel: ChannelKey, handle: u32) -> Self {
        area.get().claim_register(channel, handle);
        Self { area: Rc::clone(area), channel, handle }
    }

    fn register(&self) -> Option<&Register> {
        self.area.get().register(self.channel, self.handle)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.register().into_iter().for_each(Register::release);
    }
}

pub(super) struct Cq {
    pub(super) ring: RefCell<Ring>,
    channel: Option<EventSource>,
    events: EventSource,
    /// What came by a call or was taken from the register, and has not raised its event yet.
    arming: Cell<Arming>,
    claim: Claim,
}

fn ring(rings: &mut RingFile, capacity: u32) -> Result<Ring> {
    require((1..=MAX_COMPLETIONS).contains(&capacity))?;
    rings.ring(capacity, size_of::<WorkCompletion>())
}

impl Cq {
    pub(super) fn new(
        rings: &mut RingFile,
        capacity: u32,
        channel: Option<EventSource>,
        events: EventSource,
        claim: Claim,
    ) -> Result<Self> {
        Ok(Self {
            ring: ring(rings, capacity)?.into(),
            channel,
            events,
            arming: Cell::new(Arming::None),
            claim,
        })
    }

    pub(super) fn resize(&self, rings: &mut RingFile, capacity: u32) -> Result<()> {
        let mut new = ring(rings, capacity)?;
        new.inherit_untaken(&self.ring.borrow())?;
        self.ring.replace(new);
        Ok(())
    }

    pub(super) fn arm(&self, arming: Arming) {
        self.arming.update(|old| old.max(arming));
    }

    /// How many events of its channel, and how many asynchronous ones, the program has read.
    pub(super) fn retire(&self) -> [u32; 2] {
        [self.channel.as_ref().map_or(0, EventSource::retire), self.events.retire()]
    }

    pub(super) fn push(&self, qpn: Qpn, completion: &Completion) {
        let (flags, extra) = match completion.extra {
            Extra::None => (0, [0; 4]),
            Extra::Immediate(bytes) => (WITH_IMMEDIATE, bytes),
            Extra::Invalidate(key) => (WITH_INVALIDATE, key.to_ne_bytes()),
        };
        let entry = WorkCompletion {
            id: completion.id,
            status: completion.status as u32,
            kind: completion.kind as u32,
            len: completion.len,
            extra,
            qpn: qpn.get(),
            source_qpn: completion.source.map_or(0, Qpn::get),
            flags: flags | completion.source.map_or(0, |_| WITH_GRH),
            port: 1,
            ..WorkCompletion::new_zeroed()
        };
        let add = || self.ring.borrow_mut().push(&entry);
        let has_room = match self.claim.register() {
            Some(register) => register.hold(|arming| {
                self.arm(arming);
                add()
            }),
            None => add(),
        };
        if !has_room {
            tracing::warn!("QP {qpn}: a completion is lost, since its CQ is full");
            return self.events.raise(event::CQ_ERROR);
        }
        let is_urgent = completion.is_solicited || completion.status != Status::Success;
        if self.arming.get() >= if is_urgent { Arming::Solicited } else { Arming::Any } {
            self.arming.set(Arming::None);
            self.channel.iter().for_each(|channel| channel.raise(0));
        }
    }
}
