//! The send windows, which bound our unanswered requests to each peer, and the queue of lingering
//! CEPs. A CEP is in at most one queue, so they all share one pair of links for each.

use super::peers::PeerId;
use super::queue::{Queue, Ticket};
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
    /// Inside, and in its peer's list of those that wait for the peer to be timed.
    Untimed(Purpose),
    Queued(Purpose),
    Lingering,
}

#[derive(Clone, Copy, Default)]
struct Window {
    inside: u32,
    queue: Queue,
}

#[derive(Clone, Copy, Default)]
struct OfPeer {
    windows: [Window; 2],
    untimed: Queue,
}

/// Invariant: `inside` counts the CEPs that are, and is at most `size`. Each queue has exactly the
/// CEPs whose standing says so.
pub(crate) struct Windows {
    size: u32,
    by_peer: BySlot<OfPeer>,
    tickets: BySlot<Ticket<Standing>>,
    lingering: Queue,
}

impl Windows {
    pub(crate) fn new(size: usize) -> Self {
        let (by_peer, tickets, lingering) = Default::default();
        Self { size: size.max(1).try_into().unwrap_or(u32::MAX), by_peer, tickets, lingering }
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
        let window = &mut self.by_peer[peer.slot()].windows[purpose as usize];
        if window.inside < self.size {
            window.inside += 1;
            self.tickets[slot].standing = Standing::Inside(purpose);
            return true;
        }
        window.queue.push(&mut self.tickets, slot, Standing::Queued(purpose));
        false
    }

    /// Gives up a place in a window or in its queue, and says which window that was.
    pub(crate) fn leave(&mut self, peer: PeerId, slot: Slot) -> Option<Purpose> {
        if let Standing::Untimed(_) = self.tickets[slot].standing {
            self.unlist(peer, slot);
        }
        let standing = self.tickets[slot].standing;
        let (Standing::Inside(purpose) | Standing::Queued(purpose)) = standing else { return None };
        let window = &mut self.by_peer[peer.slot()].windows[purpose as usize];
        if standing == Standing::Inside(purpose) {
            window.inside -= 1;
            self.tickets[slot].standing = Standing::Outside;
        } else {
            window.queue.remove(&mut self.tickets, slot);
        }
        Some(purpose)
    }

    /// Lists a CEP that is in a window, for [`next_untimed`](Self::next_untimed).
    pub(crate) fn list_as_untimed(&mut self, peer: PeerId, slot: Slot) {
        if let Standing::Inside(purpose) = self.tickets[slot].standing {
            self.by_peer[peer.slot()].untimed.push(
                &mut self.tickets,
                slot,
                Standing::Untimed(purpose),
            );
        }
    }

    /// Takes a CEP off the peer's list.
    pub(crate) fn next_untimed(&mut self, peer: PeerId) -> Option<Slot> {
        self.by_peer[peer.slot()].untimed.first.inspect(|&slot| self.unlist(peer, slot))
    }

    fn unlist(&mut self, peer: PeerId, slot: Slot) {
        let Standing::Untimed(purpose) = self.tickets[slot].standing else { return };
        self.by_peer[peer.slot()].untimed.remove(&mut self.tickets, slot);
        self.tickets[slot].standing = Standing::Inside(purpose);
    }

    /// The CEP at the head of the queue, if the window has a place for it.
    pub(crate) fn next_in_turn(&self, peer: PeerId, purpose: Purpose) -> Option<Slot> {
        let window = &self.by_peer[peer.slot()].windows[purpose as usize];
        window.queue.first.filter(|_| window.inside < self.size)
    }

    /// Whether the CEP is in a window, or in its queue.
    pub(crate) fn has(&self, slot: Slot) -> bool {
        !matches!(self.tickets[slot].standing, Standing::Outside | Standing::Lingering)
    }

    /// The window that the CEP is queued for, if its request has yet to leave.
    pub(crate) fn queued_for(&self, slot: Slot) -> Option<Purpose> {
        match self.tickets[slot].standing {
            Standing::Queued(purpose) => Some(purpose),
            _ => None,
        }
    }

    pub(crate) fn begin_lingering(&mut self, slot: Slot) {
        debug_assert_eq!(self.tickets[slot].standing, Standing::Outside);
        self.lingering.push(&mut self.tickets, slot, Standing::Lingering);
    }

    pub(crate) fn end_lingering(&mut self, slot: Slot) {
        if self.tickets[slot].standing == Standing::Lingering {
            self.lingering.remove(&mut self.tickets, slot);
        }
    }

    pub(crate) fn oldest_lingering(&self) -> Option<Slot> {
        self.lingering.first
    }

    /// Panics unless the queue has exactly the CEPs that linger, which are given in order of slot.
    #[cfg(debug_assertions)]
    pub(crate) fn audit_lingering(&self, lingering: impl Iterator<Item = Slot>) {
        let mut queued = self.lingering.audit(&self.tickets);
        queued.sort_unstable();
        assert!(queued.into_iter().eq(lingering));
    }

    /// Panics unless the invariant holds, given the CEPs that await an answer and their peers.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, awaiting: impl Iterator<Item = (Slot, PeerId)> + Clone) {
        let mut accounted = 0;
        for (peer, OfPeer { windows, untimed }) in self.by_peer.values().iter().enumerate() {
            let is_untimed =
                |slot: &Slot| matches!(self.tickets[*slot].standing, Standing::Untimed(_));
            assert!(untimed.audit(&self.tickets).iter().all(is_untimed));
            for (window, purpose) in windows.iter().zip([Purpose::Opening, Purpose::Closing]) {
                let own = awaiting.clone().filter(|(_, own)| own.slot().index() == peer);
                let count = |standing| {
                    own.clone().filter(|&(slot, _)| self.tickets[slot].standing == standing).count()
                };
                let forward = window.queue.audit(&self.tickets);
                assert!(window.inside <= self.size);
                let inside = count(Standing::Inside(purpose)) + count(Standing::Untimed(purpose));
                assert_eq!(window.inside as usize, inside);
                assert_eq!(forward.len(), count(Standing::Queued(purpose)));
                accounted += inside + forward.len();
            }
        }
        let standings = self.tickets.values().iter().map(|ticket| ticket.standing);
        assert_eq!(
            standings
                .filter(|&standing| !matches!(standing, Standing::Outside | Standing::Lingering))
                .count(),
            accounted
        );
    }
}
