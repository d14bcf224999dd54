//! A transport that loses, repeats, delays and rejects CM messages.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rdma_cep::mad::sa::Subnet;
use rdma_cep::mad::{Datagram, Guid, Kind, Mad, Rej, RejSubject, RejectReason, Route, Unreachable};
use rdma_cep::transport::{Deliver, Location, Stats, Transport};

use super::{Action, Faults, Subject};

/// The most packets that wait for their time. More are lost.
const MAX_DELAYED: usize = 1 << 14;

/// Packets that wait for their time, in order.
pub(crate) struct Delayed<T> {
    packets: BTreeMap<(Instant, u64), T>,
    last_number: u64,
}

impl<T> Default for Delayed<T> {
    fn default() -> Self {
        Self { packets: BTreeMap::new(), last_number: 0 }
    }
}

impl<T> Delayed<T> {
    pub(crate) fn push(&mut self, delay: Duration, packet: T) {
        self.last_number += 1;
        if self.packets.len() < MAX_DELAYED {
            self.packets.insert((Instant::now() + delay, self.last_number), packet);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.packets.first_key_value().map(|((due, _), _)| *due)
    }

    pub(crate) fn pop_due(&mut self) -> Option<T> {
        self.packets
            .first_entry()
            .filter(|entry| entry.key().0 <= Instant::now())
            .map(|entry| entry.remove())
    }
}

/// How many copies of a packet `actions` leave, and how late those are.
pub(crate) fn fate(actions: &[Action]) -> (usize, Option<Duration>) {
    actions.iter().fold((1, None), |(copies, delay), action| match action {
        Action::Drop | Action::Reject(_) => (0, delay),
        Action::Duplicate => (copies * 2, delay),
        Action::Delay(time) => (copies, Some(*time).max(delay)),
        _ => (copies, delay),
    })
}

/// The REJ with which the recipient of a REQ or a REP would refuse it.
pub(crate) fn rejection(message: &Mad, reason: RejectReason) -> Mad {
    let subject = if message.kind() == Kind::Req { RejSubject::REQ } else { RejSubject::REP };
    let mut rej = Rej::default();
    rej.set_local_comm_id(message.remote_comm_id()).set_remote_comm_id(message.local_comm_id());
    Mad::new(message.tid(), rej.set_subject(subject).set_reason(reason))
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    In,
    Out,
}

pub(crate) struct Faulty {
    inner: Box<dyn Transport>,
    faults: Faults,
    /// Whether all that is sent comes back. A message that does is judged only as it arrives.
    loops: bool,
    delayed: Delayed<(Direction, Datagram)>,
    /// The duplicates that are going round once more, to be recorded. They are not judged again.
    returning: Vec<Datagram>,
}

impl Faulty {
    pub(crate) fn new(inner: Box<dyn Transport>, faults: Faults, loops: bool) -> Self {
        Self { inner, faults, loops, delayed: Delayed::default(), returning: Vec::new() }
    }

    /// When a receive has a packet to give or to send.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.delayed.deadline()
    }

    /// Adds a message that nobody sent. `route` is as our end sees it.
    pub(crate) fn forge(&mut self, direction: Direction, route: Route, mad: &Mad) {
        // Where it can, it goes the whole way, and so is recorded.
        let (direction, route) = if self.loops && direction == Direction::In {
            (Direction::Out, route.reversed())
        } else {
            (direction, route)
        };
        self.delayed.push(Duration::ZERO, (direction, Datagram::new(route, mad.as_bytes())));
    }

    /// Gives the copies that are to pass now.
    fn judge(
        &mut self,
        direction: Direction,
        datagram: Datagram,
    ) -> impl Iterator<Item = Datagram> + use<> {
        let route = *datagram.route();
        let comes_back =
            direction == Direction::Out && (self.loops || route.local_gid == route.remote_gid);
        let mut actions = Vec::new();
        let returned =
            self.returning.iter().position(|it| *it == datagram && direction == Direction::In);
        let is_judged = returned.map(|index| self.returning.swap_remove(index)).is_some();
        if let (Ok(mad), false) = (Mad::parse(datagram.mad()), comes_back || is_judged) {
            actions = [Subject::Message(mad.kind()), Subject::AnyMessage]
                .map(|it| self.faults.strike(it))
                .concat();
            if let Some(Action::Reject(reason)) =
                actions.iter().find(|it| matches!(it, Action::Reject(_)))
            {
                let back = if direction == Direction::In { Direction::Out } else { Direction::In };
                self.forge(back, route, &rejection(mad, *reason));
            }
        }
        let (mut copies, delay) = fate(&actions);
        while self.loops && copies > 1 && delay.is_none() {
            copies -= 1;
            self.returning.push(datagram);
            self.delayed.push(
                Duration::ZERO,
                (Direction::Out, Datagram::new(route.reversed(), datagram.mad())),
            );
        }
        delay.iter().for_each(|&delay| {
            (0..copies).for_each(|_| self.delayed.push(delay, (direction, datagram)))
        });
        std::iter::repeat_n(datagram, if delay.is_some() { 0 } else { copies })
    }
}

impl AsFd for Faulty {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Transport for Faulty {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        if !self.faults.are_counted() {
            return self.inner.send(batch);
        }
        let passing: Vec<_> =
            batch.iter().flat_map(|datagram| self.judge(Direction::Out, *datagram)).collect();
        self.inner.send(&passing)
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        if !self.faults.are_counted() {
            return self.inner.receive(deliver);
        }
        let mut arrived = Vec::new();
        let mut packets =
            self.inner.receive(&mut |route, mad| arrived.push(Datagram::new(*route, mad)))?;
        arrived
            .into_iter()
            .flat_map(|datagram| self.judge(Direction::In, datagram))
            .for_each(|it| deliver(it.route(), it.mad()));
        while let Some((direction, datagram)) = self.delayed.pop_due() {
            packets += 1;
            match direction {
                Direction::In => deliver(datagram.route(), datagram.mad()),
                Direction::Out => self.inner.send(&[datagram])?,
            }
        }
        Ok(packets)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        self.inner.route(peer)
    }

    fn local_ip(&self) -> IpAddr {
        self.inner.local_ip()
    }

    fn serves(&self, ip: IpAddr) -> bool {
        self.inner.serves(ip)
    }

    fn ca_guid(&self) -> Option<Guid> {
        self.inner.ca_guid()
    }

    fn locate(&mut self, route: &Route) -> Option<Location> {
        self.inner.locate(route)
    }

    fn subnet(&mut self) -> Option<Subnet> {
        self.inner.subnet()
    }

    fn stats(&self) -> Stats {
        self.inner.stats()
    }

    fn poll_unreachable(&mut self) -> Option<(Route, Unreachable)> {
        self.inner.poll_unreachable()
    }
}
