//! All that is under a device's lock, and one turn of it.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::string::ToString;
use std::task::Waker;
use std::vec::Vec;
use std::{io, time};

use rdma_mad::Route;
use rustc_hash::FxHashMap;
use umad_io::{DataSender, Transport, Udp};

use super::inbox::{Inbox, Kind};
use crate::driver::engine::new_manager;
use crate::driver::with_drops;
use crate::rdma_cm::RouteCache;
use crate::stack::{Burst, Event, LinkId, Stack, WorkId};
use crate::{Cid, Config, Counters, Error, Instant, WorkError};

/// What a wait is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Topic {
    Listener(Cid),
    /// Its coming up, or its end.
    Link(LinkId),
    Messages(LinkId),
    Work(WorkId),
}

pub(super) struct State {
    pub(super) stack: Stack,
    /// Until the device has closed.
    udp: Option<Udp>,
    sender: DataSender,
    inbox: Inbox,
    routes: RouteCache<IpAddr, Route>,
    /// Why no call can be made any more, once that is so.
    ended: Option<Ended>,
    /// The requests that nobody has taken yet.
    pub(super) requests: FxHashMap<Cid, VecDeque<LinkId>>,
    /// The work that has a wait, with its result once it has one.
    pub(super) results: FxHashMap<WorkId, Option<Result<Vec<u8>, WorkError>>>,
    /// Each waker has the number of its wait.
    pub(super) wakers: FxHashMap<Topic, Vec<(u64, Waker)>>,
    /// The wakers to wake once the lock is free, since a waker may run any code.
    pub(super) woken: Vec<Waker>,
}

enum Ended {
    Closed,
    Failed(io::Error),
}

impl State {
    pub(super) fn new(mut udp: Udp, config: Config) -> io::Result<Self> {
        let (inbox, stack) = (Inbox::default(), Stack::new(new_manager(&mut udp, config)?));
        let of_data = inbox.clone();
        udp.on_data(move |route, packet| of_data.push(Kind::Data, route, packet.as_bytes()));
        Ok(Self {
            stack,
            sender: udp.data_sender(),
            udp: Some(udp),
            inbox,
            routes: RouteCache::default(),
            ended: None,
            requests: FxHashMap::default(),
            results: FxHashMap::default(),
            wakers: FxHashMap::default(),
            woken: Vec::new(),
        })
    }

    pub(super) fn check_open(&self) -> Result<(), Error> {
        match &self.ended {
            None => Ok(()),
            Some(Ended::Closed) => Err(Error::Closed),
            Some(Ended::Failed(error)) => {
                Err(io::Error::new(error.kind(), error.to_string()).into())
            }
        }
    }

    pub(super) fn udp(&mut self) -> Result<&mut Udp, Error> {
        self.udp.as_mut().ok_or(Error::Closed)
    }

    pub(super) fn route(&mut self, peer: IpAddr) -> Result<Route, Error> {
        let now = time::Instant::now();
        if let Some((route, true)) = self.routes.get(now, peer) {
            return Ok(route);
        }
        let route = self.udp()?.route(peer)?;
        self.routes.insert(now, peer, route);
        Ok(route)
    }

    pub(super) fn counters(&self) -> Counters {
        let stats = self.udp.as_ref().map(Udp::stats).unwrap_or_default();
        with_drops(self.stack.manager().counters().clone(), stats)
    }

    /// Gives the stack one batch of packets, and says whether there were any.
    pub(super) fn read(&mut self, now: Instant) -> bool {
        let Some(udp) = &mut self.udp else { return false };
        let read = udp.receive(&mut |route, mad| self.inbox.push(Kind::Mad, route, mad));
        self.inbox.give(&mut self.stack, now);
        while let Some((route, why)) = udp.poll_unreachable() {
            self.stack.manager_mut().handle_unreachable(&route, why);
        }
        read.map_err(|error| self.fail(error)).is_ok_and(|packets| packets > 0)
    }

    /// Runs the stack, sends what it has, and notes whom its events concern.
    pub(super) fn advance(&mut self, now: Instant) {
        // A packet that the system refuses is lost, and its QP sends it again.
        self.stack.run(now, |Burst { path, mut bytes, packet_len }| {
            while !bytes.is_empty() {
                let Ok(sent) = self.sender.send_run(path, bytes, packet_len) else { break };
                bytes = &mut bytes[sent..];
            }
        });
        while let Some(event) = self.stack.poll_event() {
            self.take(now, event);
        }
        let mads = self.stack.manager_mut().poll_transmit_all();
        if let Some(Err(error)) =
            self.udp.as_mut().filter(|_| !mads.is_empty()).map(|udp| udp.send(mads))
        {
            self.fail(error);
        }
    }

    fn take(&mut self, now: Instant, event: Event) {
        match event {
            Event::Request { link, listener } => match self.requests.get_mut(&listener) {
                Some(requests) => {
                    requests.push_back(link);
                    self.wake(Topic::Listener(listener));
                }
                None => _ = self.stack.release(now, link),
            },
            Event::Established(link) => self.wake(Topic::Link(link)),
            Event::Readable(link) => self.wake(Topic::Messages(link)),
            Event::Completed { work, result } => {
                if let Some(place) = self.results.get_mut(&work) {
                    *place = Some(result);
                    self.wake(Topic::Work(work));
                }
            }
            Event::Ended(link) => {
                // A request that its peer withdraws before anybody has taken it is of no use.
                if self.stack.link(link).is_ok_and(|info| info.qpn.is_none()) {
                    self.forget_request(now, link);
                }
                self.wake(Topic::Link(link));
                self.wake(Topic::Messages(link));
            }
        }
    }

    fn forget_request(&mut self, now: Instant, link: LinkId) {
        for requests in self.requests.values_mut() {
            // The IDs of links rise with time.
            if let Ok(place) = requests.binary_search(&link) {
                requests.remove(place);
                let _ = self.stack.release(now, link);
            }
        }
    }

    pub(super) fn wake(&mut self, topic: Topic) {
        if let Some(wakers) = self.wakers.remove(&topic) {
            self.woken.extend(wakers.into_iter().map(|(_, waker)| waker));
        }
    }

    fn wake_all(&mut self) {
        self.woken
            .extend(self.wakers.drain().flat_map(|(_, wakers)| wakers).map(|(_, waker)| waker));
    }

    fn fail(&mut self, error: io::Error) {
        self.ended.get_or_insert(Ended::Failed(error));
        self.free_port();
    }

    /// Ends all links and listeners. The socket stays, for the peers' answers.
    pub(super) fn begin_close(&mut self, now: Instant) {
        self.ended.get_or_insert(Ended::Closed);
        for (listener, _) in self.requests.drain() {
            let _ = self.stack.manager_mut().destroy(now, listener);
        }
        self.stack.end_all(now);
        self.wake_all();
    }

    pub(super) fn free_port(&mut self) {
        self.udp = None;
        self.wake_all();
    }

    pub(super) fn has_port(&self) -> bool {
        self.udp.is_some()
    }
}
