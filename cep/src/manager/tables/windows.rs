//! The send windows, which bound our unanswered requests to each peer.

use core::mem;

use super::peers::PeerId;
use crate::values::cid::{BySlot, Slot};

/// Each peer has a window for each, so that closing never queues behind opening.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A REQ, a SIDR_REQ or a LAP.
    Opening,
    /// A DREQ.
    Closing,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    #[default]
    Outside,
    Inside(Purpose),
    Queued(Purpose),
}

/// A CEP's standing, and its neighbours if it is queued. The queues are lists through these, and not
/// containers of their own, so that a request can leave from the middle, and so that queueing a
/// DREQ for every connection at once needs no new memory.
#[derive(Clone, Copy, Default)]
struct Ticket {
    standing: Standing,
    earlier: Option<Slot>,
    later: Option<Slot>,
}

#[derive(Clone, Copy, Default)]
struct Window {
    inside: usize,
    first: Option<Slot>,
    last: Option<Slot>,
}

/// Invariant: `inside` counts the CEPs that are, and is at most `size`. The list from `first` to
/// `last` has those that are queued, oldest first.
pub(crate) struct Windows {
    size: usize,
    by_peer: BySlot<[Window; 2]>,
    tickets: BySlot<Ticket>,
}

impl Windows {
    pub(crate) fn new(size: usize) -> Self {
        Self { size: size.max(1), by_peer: BySlot::default(), tickets: BySlot::default() }
    }

    pub(crate) fn reserve_all(&mut self, ceps: usize) {
        self.by_peer.reserve(ceps);
        self.tickets.reserve(ceps);
    }

    pub(crate) fn shrink_to(&mut self, peers: usize, ceps: usize) {
        self.by_peer.shrink_to(peers);
        self.tickets.shrink_to(ceps);
    }

    /// Makes room for a new CEP and its peer.
    pub(crate) fn reserve(&mut self, peer: PeerId, slot: Slot) {
        self.by_peer.cover(peer.slot());
        self.tickets.cover(slot);
    }

    /// Takes a place in the window, and says so, or else joins its queue.
    pub(crate) fn enter(&mut self, peer: PeerId, slot: Slot, purpose: Purpose) -> bool {
        debug_assert_eq!(self.tickets[slot].standing, Standing::Outside);
        let window = &mut self.by_peer[peer.slot()][purpose as usize];
        if window.inside < self.size {
            window.inside += 1;
            self.tickets[slot].standing = Standing::Inside(purpose);
            return true;
        }
        let earlier = window.last.replace(slot);
        *earlier.map_or(&mut window.first, |earlier| &mut self.tickets[earlier].later) = Some(slot);
        self.tickets[slot] = Ticket { standing: Standing::Queued(purpose), earlier, later: None };
        false
    }

    /// Gives up a place in a window or in its queue, and says which window that was.
    pub(crate) fn leave(&mut self, peer: PeerId, slot: Slot) -> Option<Purpose> {
        let Ticket { standing, earlier, later } = mem::take(&mut self.tickets[slot]);
        match standing {
            Standing::Outside => None,
            Standing::Inside(purpose) => {
                self.by_peer[peer.slot()][purpose as usize].inside -= 1;
                Some(purpose)
            }
            Standing::Queued(purpose) => {
                let window = &mut self.by_peer[peer.slot()][purpose as usize];
                *earlier.map_or(&mut window.first, |slot| &mut self.tickets[slot].later) = later;
                *later.map_or(&mut window.last, |slot| &mut self.tickets[slot].earlier) = earlier;
                Some(purpose)
            }
        }
    }

    /// The CEP at the head of the queue, if the window has a place for it.
    pub(crate) fn next_in_turn(&self, peer: PeerId, purpose: Purpose) -> Option<Slot> {
        let window = &self.by_peer[peer.slot()][purpose as usize];
        window.first.filter(|_| window.inside < self.size)
    }

    /// Whether the CEP is in a window, or in its queue.
    pub(crate) fn has(&self, slot: Slot) -> bool {
        self.tickets[slot].standing != Standing::Outside
    }

    /// The window that the CEP is queued for, if its request has yet to leave.
    pub(crate) fn queued_for(&self, slot: Slot) -> Option<Purpose> {
        match self.tickets[slot].standing {
            Standing::Queued(purpose) => Some(purpose),
            _ => None,
        }
    }

    /// Panics unless the invariant holds, given the CEPs that await an answer and their peers.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, awaiting: impl Iterator<Item = (Slot, PeerId)> + Clone) {
        use alloc::vec::Vec;
        use core::iter::successors;

        let mut accounted = 0;
        for (peer, windows) in self.by_peer.values().iter().enumerate() {
            for (window, purpose) in windows.iter().zip([Purpose::Opening, Purpose::Closing]) {
                let own = awaiting.clone().filter(|(_, own)| own.slot().index() == peer);
                let count = |standing| {
                    own.clone().filter(|&(slot, _)| self.tickets[slot].standing == standing).count()
                };
                let forward: Vec<_> =
                    successors(window.first, |&slot| self.tickets[slot].later).collect();
                let back = successors(window.last, |&slot| self.tickets[slot].earlier);
                assert!(back.eq(forward.iter().rev().copied()) && window.inside <= self.size);
                assert_eq!(window.inside, count(Standing::Inside(purpose)));
                assert_eq!(forward.len(), count(Standing::Queued(purpose)));
                accounted += window.inside + forward.len();
            }
        }
        let standings = self.tickets.values().iter().map(|ticket| ticket.standing);
        assert_eq!(standings.filter(|&standing| standing != Standing::Outside).count(), accounted);
    }
}
