//! A whole RDMA stack with no I/O: the manager, QPs, memory regions and their timers.
//!
//! Give a [`Stack`] the packets that arrive and the time, and send what it gives back. For the same
//! with a socket round it, see [`Device`](crate::Device).
//!
//! | File | Job |
//! |---|---|
//! | `values` | What the calls take and give |
//! | `memory` | The regions and windows, with their bytes |
//! | `outbox` | The packets that QPs have sent |
//! | `link` | One connection's QP, and what it runs on |
//! | `links` | Finding links by their IDs, their QPNs and their timers |
//! | `connections` | The CM's calls and events |
//! | `work` | The calls for data and memory |
//! | `packets` | Packets and time |

mod connections;
mod link;
mod links;
mod memory;
mod outbox;
mod packets;
mod values;
mod work;

use std::collections::VecDeque;
use std::fmt;

pub use rdma_qp::{Access, Attributes, Status};

use self::links::Links;
pub use self::memory::Memory;
use self::memory::Table;
pub use self::outbox::Burst;
use self::outbox::Outbox;
pub use self::values::{
    Dropped, End, Event, Limits, LinkId, LinkInfo, Message, Remote, Work, WorkId,
};
use crate::Manager;
use crate::manager::Entropy;

/// A manager joined to QPs and memory. It does no I/O, reads no clock and takes no lock.
///
/// A connection with its QP is a link. After any call, [`run`](Self::run) the stack, send what the
/// manager's `poll_transmit` gives, and take the events.
///
/// ```
/// use rdma_cep::stack::{Event, Stack, Work};
/// use rdma_cep::{AcceptParams, Config, ConnectParams, Instant, Manager, Target};
///
/// let mut stack: Stack = Stack::new(Manager::new(Config::default(), 1));
/// let (now, address) = (Instant::ORIGIN, "192.0.2.1:7471".parse()?);
/// stack.manager_mut().listen_at(address)?;
/// let client = stack.connect(now, &Target::ip(address, address), &ConnectParams::default())?;
///
/// let message = loop {
///     // The stack is its own peer here, so each packet comes straight back.
///     for packet in stack.packets(now) {
///         stack.handle_packet(now, &packet);
///     }
///     match stack.poll_event() {
///         Some(Event::Request { link, .. }) => stack.accept(now, link, &AcceptParams::default())?,
///         Some(Event::Established(link)) if link == client => _ = stack.post(link, Work::send("hello"))?,
///         Some(Event::Readable(link)) => break stack.receive(link)?,
///         _ => {}
///     }
/// };
/// assert_eq!(message.unwrap().data, b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Stack<M = std::vec::Vec<u8>> {
    manager: Manager,
    limits: Limits,
    judges_as_linux: bool,
    entropy: Entropy,
    links: Links,
    memory: Table<M>,
    last_work: WorkId,
    events: VecDeque<Event>,
    dropped: VecDeque<Dropped>,
    outbox: Outbox,
}

impl<M> Stack<M> {
    /// A stack with no links and no regions. Its QPNs and keys follow from the manager's seed.
    pub fn new(manager: Manager) -> Self {
        let mut entropy = manager.split_entropy();
        Self {
            manager,
            limits: Limits::default(),
            judges_as_linux: false,
            links: Links::new(entropy.draw_half()),
            entropy,
            memory: Table::default(),
            last_work: WorkId(0),
            events: VecDeque::new(),
            dropped: VecDeque::new(),
            outbox: Outbox::default(),
        }
    }

    /// The manager, for queries.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// The manager: to listen, to make targets, and to take its MADs. Its events are the stack's own.
    pub fn manager_mut(&mut self) -> &mut Manager {
        &mut self.manager
    }

    /// Replaces the default limits.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
    }

    /// From now on, refuses each REQ and REP that Linux would, although our own CM could serve it. A
    /// testbench wants that, so that a design which passes it also works with Linux.
    pub fn judge_as_linux(&mut self) {
        self.judges_as_linux = true;
    }

    /// Has the QPNs that the stack chooses count up from `first`, and not from a random one.
    pub fn count_qpns_from(&mut self, first: crate::Qpn) {
        self.links.last_qpn = crate::Qpn::masked(first.get().wrapping_sub(1));
    }

    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Why a packet was not taken. Only the latest 16 reasons are kept.
    pub fn poll_dropped(&mut self) -> Option<Dropped> {
        self.dropped.pop_front()
    }

    fn note_dropped(&mut self, why: Dropped) {
        if self.dropped.len() == 16 {
            self.dropped.pop_front();
        }
        self.dropped.push_back(why);
    }
}

impl<M> fmt::Debug for Stack<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stack").field("manager", &self.manager).finish_non_exhaustive()
    }
}
