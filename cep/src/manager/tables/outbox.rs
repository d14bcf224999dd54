//! The MADs that wait to be sent.

use alloc::vec::Vec;

use rdma_mad::{Datagram, Kind, MAD_LEN, Mad, Route};

use crate::values::cid::Slot;

/// The kinds of message that one CEP owes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Owed(u16);

impl Owed {
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    fn bit(kind: Kind) -> u16 {
        1 << (kind as u16 - Kind::Req as u16)
    }
}

/// A queue whose places are written over and never cleared, so that a MAD is copied into it once,
/// and given out as a slice. With a `VecDeque` it would be copied twice.
///
/// Invariant: those from `start` to `end` are waiting, in the order in which they came, and `owed`
/// is the number of messages that all CEPs owe.
#[derive(Default)]
pub(crate) struct Outbox {
    places: Vec<Datagram>,
    start: usize,
    end: usize,
    limit: Option<usize>,
    owed: u32,
    /// Where the search for a CEP that owes a message goes on.
    cursor: u32,
}

impl Outbox {
    pub(crate) fn reserve(&mut self, datagrams: usize) {
        self.places.reserve_exact(datagrams.saturating_sub(self.places.len()));
        self.limit = Some(datagrams.max(self.places.len()).max(1));
    }

    pub(crate) fn shrink(&mut self) {
        self.places = self.places[self.start..self.end].to_vec();
        (self.start, self.end) = (0, self.places.len());
    }

    pub(crate) fn push(&mut self, route: &Route, mad: &Mad) -> Option<&mut Datagram> {
        self.push_bytes(route, mad.as_bytes())
    }

    /// Past a reserved limit the MAD is lost, which the protocol's repeats make up for.
    pub(crate) fn push_bytes(
        &mut self,
        route: &Route,
        mad: &[u8; MAD_LEN],
    ) -> Option<&mut Datagram> {
        // A caller that never takes the last one would otherwise make it grow for ever.
        if self.start > self.len() || Some(self.end) == self.limit {
            self.move_to_front();
            if Some(self.end) == self.limit {
                return None;
            }
        }
        match self.places.get_mut(self.end) {
            Some(place) => place.set(*route, mad),
            None => self.places.push(Datagram::new(*route, mad)),
        }
        self.end += 1;
        self.places.get_mut(self.end - 1)
    }

    #[cold]
    fn move_to_front(&mut self) {
        self.places.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.len());
    }

    /// Whether a new message would find no room, or would overtake one that is owed.
    #[inline]
    pub(crate) fn must_wait(&self) -> bool {
        self.limit.is_some_and(|limit| self.owed > 0 || self.len() >= limit)
    }

    pub(crate) fn owe(&mut self, owed: &mut Owed, kind: Kind) {
        self.owed += u32::from(owed.0 & Owed::bit(kind) == 0);
        owed.0 |= Owed::bit(kind);
    }

    /// Strikes `kind` off what a CEP owes, and says whether it was there.
    pub(crate) fn settle(&mut self, owed: &mut Owed, kind: Kind) -> bool {
        let was_owed = owed.0 & Owed::bit(kind) != 0;
        (owed.0, self.owed) = (owed.0 & !Owed::bit(kind), self.owed - u32::from(was_owed));
        was_owed
    }

    /// While a message is owed and there is room for it, the next of `slots` places to look in.
    #[inline]
    pub(crate) fn next_debtor(&self, slots: usize) -> Option<Slot> {
        (self.owed > 0 && Some(self.len()) < self.limit)
            .then(|| Slot::new(self.cursor as usize % slots))
    }

    pub(crate) fn pass_over(&mut self) {
        self.cursor = self.cursor.wrapping_add(1);
    }

    /// Panics unless the invariant holds, given what each CEP owes.
    #[cfg(debug_assertions)]
    pub(crate) fn audit(&self, owed: impl Iterator<Item = Owed>) {
        assert_eq!(self.owed, owed.map(|owed| owed.0.count_ones()).sum::<u32>());
    }

    /// Removes up to `count` of the oldest.
    pub(crate) fn take(&mut self, count: usize) -> &[Datagram] {
        let taken = self.start..self.start + count.min(self.len());
        self.start = taken.end;
        &self.places[taken]
    }

    pub(crate) fn len(&self) -> usize {
        self.end - self.start
    }
}

#[cfg(test)]
mod tests {
    use core::net::Ipv4Addr;

    use rdma_mad::Rtu;

    use super::*;

    #[test]
    fn a_queue_that_never_drains_keeps_its_order_and_its_size() {
        let route = Route::ip(Ipv4Addr::LOCALHOST.into(), Ipv4Addr::LOCALHOST.into());
        let mut outbox = Outbox::default();
        for tid in 0..1000 {
            outbox.push(&route, &Mad::new(tid, &Rtu::default()));
            if tid >= 5 {
                assert_eq!(Mad::parse(outbox.take(1)[0].mad()).map(Mad::tid), Ok(tid - 5));
            }
        }
        assert!(outbox.places.len() <= 12);
    }
}
