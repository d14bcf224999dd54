//! A completion queue.

use std::cell::{Cell, RefCell};

use rdma_cep::Qpn;
use rdma_qp::{Completion, Extra, Status};
use rustix::io::Result;
use zerocopy::FromZeros;

use super::abi::{MAX_COMPLETIONS, WorkCompletion, event, require};
use super::event_pipe::EventSource;
use super::ring::{Ring, RingFile};

/// `enum ibv_wc_flags`.
const WITH_GRH: u32 = 1;
const WITH_IMMEDIATE: u32 = 2;
const WITH_INVALIDATE: u32 = 8;

/// Which completion raises the next event on the channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Arming {
    None,
    Solicited,
    Any,
}

pub(super) struct Cq {
    pub(super) ring: RefCell<Ring>,
    channel: Option<EventSource>,
    events: EventSource,
    arming: Cell<Arming>,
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
    ) -> Result<Self> {
        Ok(Self {
            ring: ring(rings, capacity)?.into(),
            channel,
            events,
            arming: Cell::new(Arming::None),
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
        if !self.ring.borrow_mut().push(&entry) {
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
