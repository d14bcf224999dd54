//! One read of a transport, given to a manager at once or kept for later.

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

/// A copy of one read, for a caller that must not hold the manager's lock while it reads.
#[derive(Default)]
pub(crate) struct Batch {
    pub(crate) packets: usize,
    subnet: Option<Subnet>,
    mads: Vec<Datagram>,
    undelivered: Vec<(Route, Unreachable)>,
}

impl Batch {
    /// Replaces the contents with the next read of `transport`, or with nothing if there is none.
    pub(crate) fn fill(&mut self, transport: Option<&mut impl Transport>) -> io::Result<()> {
        self.packets = 0;
        self.mads.clear();
        self.undelivered.clear();
        let Some(transport) = transport else { return Ok(()) };
        self.subnet = transport.subnet();
        self.packets =
            transport.receive(&mut |route, mad| self.mads.push(Datagram::new(*route, mad)))?;
        self.undelivered.extend(iter::from_fn(|| transport.poll_unreachable()));
        Ok(())
    }
}

impl Input for &Batch {
    fn give(self, manager: &mut Manager, now: Instant) -> io::Result<usize> {
        self.subnet.into_iter().for_each(|subnet| manager.set_subnet(subnet));
        self.mads.iter().for_each(|sent| manager.handle_mad(now, sent.route(), sent.mad()));
        self.undelivered.iter().for_each(|(route, why)| manager.handle_unreachable(route, *why));
        Ok(self.packets)
    }
}
