//! The event queue, from which a destroyed CEP's events vanish.

use alloc::collections::VecDeque;

use slab::Slab;

use crate::manager::cep::{self, Cep};
use crate::{Cid, Event, EventKind};

/// Dead events are skipped when they reach the front, and swept out before they can pile up.
#[derive(Default)]
pub(crate) struct Events {
    queue: VecDeque<(Cid, EventKind)>,
    /// How many of them are dead.
    dead: usize,
}

impl Events {
    #[inline(always)]
    pub(crate) fn push(&mut self, cid: Cid, cep: &mut Cep, kind: EventKind) {
        cep.queued_events += 1;
        self.queue.push_back((cid, kind));
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self, ceps: &mut Slab<Cep>) -> Option<Event> {
        loop {
            let (cid, kind) = self.queue.pop_front()?;
            match ceps.get_mut(cid.slot as usize).filter(|cep| cep.is_held_as(cid)) {
                Some(cep) => {
                    cep.queued_events -= 1;
                    return Some(Event { cid, kind, listener: cep.listener });
                }
                None => self.dead -= 1,
            }
        }
    }

    /// A CEP with `queued` events has been destroyed.
    #[inline]
    pub(crate) fn note_destroyed(&mut self, queued: u32, ceps: &Slab<Cep>) {
        self.dead += queued as usize;
        if self.dead * 4 > self.queue.len() {
            self.queue.retain(|&(cid, _)| cep::held(ceps, cid).is_some());
            self.dead = 0;
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    /// The CEPs whose requests have yet to be polled.
    pub(crate) fn requests(&self) -> impl Iterator<Item = Cid> {
        let is_request = |kind| matches!(kind, EventKind::Request | EventKind::Lookup);
        self.queue.iter().filter(move |&&(_, kind)| is_request(kind)).map(|&(cid, _)| cid)
    }
}
