//! The event queue, from which a destroyed endpoint's events vanish.

use alloc::collections::VecDeque;

use slab::Slab;

use crate::Event;
use crate::manager::endpoint::{self, Endpoint};

/// Dead events are skipped when they reach the front, and swept out before they can pile up.
#[derive(Default)]
pub(crate) struct Events {
    queue: VecDeque<Event>,
    /// Endpoints destroyed since the last sweep. Each left a few dead events at most.
    destroyed: usize,
}

impl Events {
    #[inline]
    pub(crate) fn push(&mut self, event: Event) {
        self.queue.push_back(event);
    }

    #[inline]
    pub(crate) fn pop(&mut self, endpoints: &Slab<Endpoint>) -> Option<Event> {
        core::iter::from_fn(|| self.queue.pop_front())
            .find(|event| endpoint::held(endpoints, event.cid).is_some())
    }

    #[inline]
    pub(crate) fn note_destroyed(&mut self, endpoints: &Slab<Endpoint>) {
        self.destroyed += 1;
        if self.destroyed * 4 > self.queue.len() {
            self.queue.retain(|event| endpoint::held(endpoints, event.cid).is_some());
            self.destroyed = 0;
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Event> {
        self.queue.iter()
    }
}
