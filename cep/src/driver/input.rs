//! One read of a transport, given to a manager at once or kept for later.

use std::ops::Range;
use std::vec::Vec;
use std::{io, iter};

use rdma_mad::sa::Subnet;
use rdma_mad::{Datagram, Route, Unreachable};
use umad_io::Transport;

use crate::{Instant, Manager};

pub(crate) trait Input {
    /// Returns how many packets there were, dropped ones included.
    fn give(self, manager: &mut Manager, now: Instant) -> io::Result<usize>;
}

/// A transport gives each MAD where it lies in the receive buffer.
impl<T: Transport> Input for &mut T {
    fn give(self, manager: &mut Manager, now: Instant) -> io::Result<usize> {
        self.subnet().into_iter().for_each(|subnet| manager.set_subnet(subnet));
        let packets = self.receive(&mut |route, mad| manager.handle_mad(now, route, mad))?;
        iter::from_fn(|| self.poll_unreachable())
            .for_each(|(route, why)| manager.handle_unreachable(&route, why));
        Ok(packets)
    }
}

/// The most MADs in a [`Batch`]. The tasks that a batch wakes run before the next is served, and with so
/// few they find their connections still in the processor's cache. It is also one send with offload.
const MAX_BATCH: usize = 64;

/// A copy of one read, for a caller that must not hold the manager's lock while it reads. A long read
/// makes several batches.
#[derive(Default)]
pub(crate) struct Batch {
    /// How many packets this batch stands for, dropped ones included.
    pub(crate) packets: usize,
    subnet: Option<Subnet>,
    /// The first `filled` of these are the read. Their places are written over, which saves a copy.
    mads: Vec<Datagram>,
    filled: usize,
    /// Which of them are this batch.
    current: Range<usize>,
    undelivered: Vec<(Route, Unreachable)>,
}

impl Batch {
    /// Moves on to the next part of the last read, or else to a new read of `transport`, if there is one.
    pub(crate) fn advance(&mut self, transport: Option<&mut impl Transport>) -> io::Result<()> {
        let mut dropped = 0;
        if self.is_last_of_read() {
            dropped = self.read(transport)?.saturating_sub(self.filled);
        }
        self.current = self.current.end..self.filled.min(self.current.end + MAX_BATCH);
        self.packets = self.current.len() + dropped;
        Ok(())
    }

    fn is_last_of_read(&self) -> bool {
        self.current.end == self.filled
    }

    /// Returns how many packets there were.
    fn read(&mut self, transport: Option<&mut impl Transport>) -> io::Result<usize> {
        (self.packets, self.filled, self.current) = (0, 0, 0..0);
        self.undelivered.clear();
        let Some(transport) = transport else { return Ok(0) };
        self.subnet = transport.subnet();
        let packets = transport.receive(&mut |route, mad| {
            match self.mads.get_mut(self.filled) {
                Some(place) => place.set(*route, mad),
                None => self.mads.push(Datagram::new(*route, mad)),
            }
            self.filled += 1;
        })?;
        self.undelivered.extend(iter::from_fn(|| transport.poll_unreachable()));
        Ok(packets)
    }
}

impl Input for &Batch {
    fn give(self, manager: &mut Manager, now: Instant) -> io::Result<usize> {
        self.subnet.into_iter().for_each(|subnet| manager.set_subnet(subnet));
        for sent in &self.mads[self.current.clone()] {
            manager.handle_mad(now, sent.route(), sent.mad());
        }
        if self.is_last_of_read() {
            for (route, why) in &self.undelivered {
                manager.handle_unreachable(route, *why);
            }
        }
        Ok(self.packets)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;
    use std::time::Duration;

    use rdma_mad::{Mad, Rtu};
    use umad_io::UdpOptions;

    use super::*;

    #[test]
    fn a_long_read_comes_whole_and_in_order_in_short_batches() {
        let ip = Ipv4Addr::LOCALHOST.into();
        let mut udp = UdpOptions::new().port(0).bind(ip).unwrap();
        let numbered =
            |tid| Datagram::new(Route::ip(ip, ip), Mad::new(tid, &Rtu::default()).as_bytes());
        udp.send(&(0..150).map(numbered).collect::<Vec<_>>()).unwrap();

        let (mut batch, mut tids) = (Batch::default(), Vec::new());
        udp.wait(Some(Duration::from_secs(10))).unwrap();
        for _ in 0..150 {
            batch.advance(Some(&mut udp)).unwrap();
            let mads = &batch.mads[batch.current.clone()];
            assert!(mads.len() == batch.packets && mads.len() <= MAX_BATCH);
            tids.extend(mads.iter().map(|sent| Mad::parse(sent.mad()).unwrap().tid()));
        }
        assert_eq!(tids, (0..150).collect::<Vec<_>>());
    }
}
