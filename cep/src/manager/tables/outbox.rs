//! The MADs that wait to be sent.

use alloc::collections::VecDeque;
use core::mem;

use rdma_mad::Datagram;

/// Invariant: each MAD is given out once, in the order in which they came.
#[derive(Default)]
pub(crate) struct Outbox {
    waiting: VecDeque<Datagram>,
    /// What [`take_all`](Self::take_all) last gave, which its caller borrows.
    taken: VecDeque<Datagram>,
}

impl Outbox {
    pub(crate) fn push(&mut self, datagram: Datagram) {
        self.waiting.push_back(datagram);
    }

    pub(crate) fn pop(&mut self) -> Option<Datagram> {
        self.waiting.pop_front()
    }

    pub(crate) fn take_all(&mut self) -> &[Datagram] {
        if self.waiting.is_empty() {
            return &[];
        }
        mem::swap(&mut self.waiting, &mut self.taken);
        self.waiting.clear();
        self.taken.make_contiguous()
    }

    pub(crate) fn len(&self) -> usize {
        self.waiting.len()
    }
}
