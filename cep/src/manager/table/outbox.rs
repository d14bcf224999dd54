//! The send queue.

use alloc::vec::Vec;

use rdma_mad::{Datagram, Mad, Route};

/// Places are written over and never cleared, so queueing a MAD copies it once.
#[derive(Default)]
pub(crate) struct Outbox {
    places: Vec<Datagram>,
    /// Those from `start` to `end` are waiting.
    start: usize,
    end: usize,
}

impl Outbox {
    #[inline(always)]
    pub(crate) fn push(&mut self, route: &Route, mad: &Mad) -> &mut Datagram {
        if self.end == self.places.len() {
            self.make_room(route, mad);
        }
        let place = &mut self.places[self.end];
        place.set(*route, mad.as_bytes());
        self.end += 1;
        place
    }

    #[cold]
    fn make_room(&mut self, route: &Route, mad: &Mad) {
        if self.start > self.len() {
            self.places.copy_within(self.start.., 0);
            (self.start, self.end) = (0, self.len());
        } else {
            self.places.push(Datagram::new(*route, mad.as_bytes()));
        }
    }

    /// Removes up to `count` of the oldest.
    #[inline]
    pub(crate) fn take(&mut self, count: usize) -> &[Datagram] {
        let taken = self.start..self.start + count.min(self.len());
        (self.start, self.end) = if taken.end == self.end { (0, 0) } else { (taken.end, self.end) };
        &self.places[taken]
    }

    #[inline]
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
