//! Two stacks, and a wire between them that may lose packets.

use std::net::SocketAddr;

use rdma_cep::stack::{Event, LinkId, Stack, Work, WorkId};
use rdma_cep::{AcceptParams, Config, ConnectParams, Instant, Manager, Target, WorkError};

pub(crate) const CLIENT: usize = 0;
pub(crate) const SERVER: usize = 1;

/// Picks the packets to lose.
type Loss = dyn FnMut(&[u8]) -> bool;

pub(crate) struct Pair {
    pub(crate) stacks: [Stack; 2],
    pub(crate) events: [Vec<Event>; 2],
    pub(crate) now: Instant,
    pub(crate) loses: Box<Loss>,
}

pub(crate) fn target() -> Target {
    let [client, server]: [SocketAddr; 2] =
        ["192.0.2.1:50000", "192.0.2.2:7471"].map(|it| it.parse().unwrap());
    Target::ip(client, server)
}

impl Pair {
    pub(crate) fn new() -> Self {
        let mut stacks = [1, 2].map(|seed| Stack::new(Manager::new(Config::default(), seed)));
        stacks[SERVER].manager_mut().listen_at("192.0.2.2:7471".parse().unwrap()).unwrap();
        Self {
            stacks,
            events: Default::default(),
            now: Instant::ORIGIN,
            loses: Box::new(|_| false),
        }
    }

    /// Carries packets until neither side has any to send.
    pub(crate) fn settle(&mut self) {
        loop {
            let mut is_quiet = true;
            for side in [CLIENT, SERVER] {
                for packet in self.stacks[side].packets(self.now) {
                    is_quiet = false;
                    if !(self.loses)(&packet) {
                        self.stacks[1 - side].handle_packet(self.now, &packet);
                    }
                }
                self.events[side].extend(std::iter::from_fn(|| self.stacks[side].poll_event()));
            }
            if is_quiet {
                return;
            }
        }
    }

    /// Lets time pass until `side` has an event that `pick` wants, and takes that.
    pub(crate) fn until<T>(&mut self, side: usize, pick: impl Fn(&Event) -> Option<T>) -> T {
        for _ in 0..10_000 {
            self.settle();
            let found =
                self.events[side].iter().enumerate().find_map(|(at, it)| Some((at, pick(it)?)));
            if let Some((at, value)) = found {
                self.events[side].remove(at);
                return value;
            }
            let due = self.stacks.iter().filter_map(Stack::poll_timeout).min();
            self.now = self.now.max(due.expect("the event can still come"));
        }
        panic!("the event did not come");
    }

    pub(crate) fn request(&mut self, params: &ConnectParams<'_>) -> [LinkId; 2] {
        let client = self.stacks[CLIENT].connect(self.now, &target(), params).unwrap();
        [
            client,
            self.until(SERVER, |it| {
                if let Event::Request { link, .. } = it { Some(*link) } else { None }
            }),
        ]
    }

    pub(crate) fn connect(&mut self, params: &ConnectParams<'_>) -> [LinkId; 2] {
        let links = self.request(params);
        self.stacks[SERVER].accept(self.now, links[SERVER], &AcceptParams::default()).unwrap();
        for side in [CLIENT, SERVER] {
            self.until(side, |it| {
                matches!(it, Event::Established(link) if *link == links[side]).then_some(())
            });
        }
        links
    }

    pub(crate) fn result(&mut self, side: usize, id: WorkId) -> Result<Vec<u8>, WorkError> {
        self.until(side, |it| match it {
            Event::Completed { work, result } if *work == id => Some(result.clone()),
            _ => None,
        })
    }

    /// Carries out some work of the client.
    pub(crate) fn carry_out(&mut self, link: LinkId, work: Work) -> Result<Vec<u8>, WorkError> {
        let id = self.stacks[CLIENT].post(link, work).unwrap();
        self.result(CLIENT, id)
    }
}
