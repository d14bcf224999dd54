//! The software verbs devices, as the stock rxe provider expects them. They answer as an adapter does.
//! They do no I/O and read no clock: memory comes through the traits of [`memory`](crate::memory),
//! packets through [`Network`], and all that they have to say is a value.
//!
//! One table has the QPs of every device of every host, so that QP numbers are unique, and a QP's peer
//! is at hand for the direct path.
//!
//! | File | Job |
//! |---|---|
//! | `layouts`, `command` | Reading a command |
//! | `description`, `like` | What a device says of itself, and its limits |
//! | `happening`, `events` | What the owner is told, and what the program is told |
//! | `rings`, `loans` | The memory of queues, and taking it back from a borrower |
//! | `domain`, `cq`, `receive_queue` | Regions and the queues |
//! | `transitions`, `work`, `queues`, `queue_pair` | A QP's changes, its requests, and what it runs on |
//! | `context` | Making and destroying objects |
//! | `calls` | What each command does |
//! | `running` | The QPs' packets and turns |
//! | `direct` | Lending a QP to its process |
//! | `inventory` | Listing what there is |
//! | `rig` | Programs that are only memory, for tests and fuzzing |

mod calls;
mod command;
mod context;
mod cq;
mod description;
mod direct;
mod domain;
mod events;
mod happening;
mod inventory;
pub mod layouts;
mod like;
mod loans;
mod queue_pair;
mod queues;
mod receive_queue;
#[cfg(any(test, feature = "fuzzing"))]
pub mod rig;
mod rings;
mod running;
#[cfg(test)]
mod tests;
mod transitions;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use rdma_cep::Qpn;
use rustc_hash::FxHashMap;

pub use self::calls::Attached;
pub use self::command::{Command, function_of};
use self::context::{Context, Device};
pub use self::description::{
    CAPABILITIES, Description, Limit, Limits, MAX_GIDS, PORT_CAPABILITIES,
};
use self::domain::Process;
pub use self::events::Event;
pub use self::happening::{Bytes, CqKey, Happening, Posted};
pub use self::inventory::{QpEntry, Resource};
pub use self::like::Likeness;
use self::loans::Loans;
use self::queue_pair::QueuePair;
use self::queues::Common;
pub use self::queues::{DeviceKey, Network, Step, Tally, Traffic};
use self::rings::Rings;
use self::running::Window;
pub use self::transitions::state_name;
use crate::abi::directory::{EXPLAINS, STRICT};
use crate::abi::protocol::ChannelKey;
use crate::allowance::{Allowances, Owner};
use crate::memory::{Memory, RingFile, System};
use crate::refusal::{Result, refusal};

/// How the devices behave.
#[derive(Debug, Clone, Copy)]
pub struct Options {
    /// With a seed for its delays, each is the least forgiving adapter that the rules allow.
    pub strict: Option<u64>,
    /// Whether the shim is to tell of the posts that the provider refuses.
    pub explains: bool,
    /// The most packets in flight, where they cross a real network.
    pub window: Option<u64>,
    /// How many seconds one second of the protocol's takes.
    pub time_scale: f64,
}

impl Default for Options {
    fn default() -> Self {
        Self { strict: None, explains: false, window: None, time_scale: 1.0 }
    }
}

/// All the devices. Invariant: each QP is in its context's table, and under its deadline if it has one.
pub struct Verbs {
    devices: Vec<Device>,
    contexts: FxHashMap<ChannelKey, Context>,
    qps: BTreeMap<Qpn, Box<QueuePair>>,
    last_qpn: Qpn,
    groups: BTreeSet<([u8; 16], Qpn)>,
    common: Common,
    /// Each QP that has work, by when.
    due: BTreeSet<(Duration, Qpn)>,
    window: Window,
    last_time: Duration,
    last_flush: Duration,
    time_scale: f64,
    /// What each context's directory tells the shim.
    modes: u64,
    /// Whether the direct path is allowed, and the QPs that may have become fit for it.
    lends: bool,
    candidates: Vec<Qpn>,
    /// Under `--strict`: the source of delays, and the QPs that may be waiting for one to end.
    delays: Option<fastrand::Rng>,
    delayed: BTreeSet<Qpn>,
}

impl Verbs {
    /// There is no device at first, and no direct path.
    pub fn new(options: Options, mut system: Box<dyn System>) -> Self {
        let is_strict = options.strict.is_some();
        Self {
            devices: Vec::new(),
            contexts: FxHashMap::default(),
            qps: BTreeMap::new(),
            // Peers must not take a new QP for one of an earlier server.
            last_qpn: Qpn::masked(system.random()),
            groups: BTreeSet::new(),
            common: Common {
                loans: Loans::new(system),
                happenings: Vec::new(),
                is_strict,
                stalled: Vec::new(),
            },
            due: BTreeSet::new(),
            window: Window::new(options.window),
            last_time: Duration::ZERO,
            last_flush: Duration::ZERO,
            time_scale: options.time_scale,
            modes: if is_strict {
                STRICT | EXPLAINS
            } else if options.explains {
                EXPLAINS
            } else {
                0
            },
            lends: false,
            candidates: Vec::new(),
            delays: options.strict.map(fastrand::Rng::with_seed),
            delayed: BTreeSet::new(),
        }
    }

    /// Plugs a device in.
    pub fn add_device(&mut self, description: Description) -> DeviceKey {
        self.devices.push(Device::new(description));
        self.devices.len() - 1
    }

    /// What a device says of itself, unless it has been removed.
    pub fn description(&self, device: DeviceKey) -> Option<&Description> {
        self.devices.get(device).filter(|it| !it.is_removed).map(|it| &it.description)
    }

    /// Changes a port's addresses or its state. Gives the events that [`announce`](Self::announce) that.
    pub fn change(
        &mut self,
        device: DeviceKey,
        change: impl FnOnce(&mut Description),
    ) -> Vec<Event> {
        let description = &mut self.devices[device].description;
        let old = description.clone();
        change(description);
        let of_state = if description.is_up { Event::PortActive } else { Event::PortError };
        let events = [
            (description.is_up != old.is_up, of_state),
            (description.gids != old.gids, Event::GidChange),
        ];
        let events: Vec<_> = events
            .into_iter()
            .filter_map(|(has_changed, event)| has_changed.then_some(event))
            .collect();
        if !events.is_empty() {
            self.recall_on(device);
        }
        events
    }

    fn recall_on(&mut self, device: DeviceKey) {
        let contexts: BTreeSet<_> =
            self.contexts.values().filter(|it| it.device == device).map(|it| it.key).collect();
        self.recall_where(|lent| lent.contexts.iter().any(|key| contexts.contains(key)));
    }

    /// Raises an event of a device's port in each of its contexts.
    pub fn announce(&self, device: DeviceKey, event: Event) {
        const PORT: u64 = 1;
        for events in self
            .contexts
            .values()
            .filter(|it| it.device == device)
            .flat_map(|it| it.events_of(PORT))
        {
            events.raise(event);
        }
    }

    /// As when an adapter is unplugged: its QPs stop, each program is told, and every later command
    /// fails. The completions that were delivered stay where they are.
    pub fn remove_device(&mut self, device: DeviceKey) {
        if std::mem::replace(&mut self.devices[device].is_removed, true) {
            return;
        }
        let keys: Vec<_> =
            self.contexts.values().filter(|it| it.device == device).map(|it| it.key).collect();
        for key in keys {
            self.stop_qps(key);
            let context = &self.contexts[&key];
            context.rings.directory().is_told_of_end.put(1);
            if let Ok(events) = context.events_of(0) {
                events.raise(Event::DeviceFatal);
                events.close();
            }
            for channel in context.cqs.iter().filter_map(|(_, cq)| cq.channel.as_ref()) {
                channel.close();
            }
        }
    }

    /// Opens a device, whose queues are to be in `file`.
    pub fn open(
        &mut self,
        channel: ChannelKey,
        (owner, allowances): (Owner, Allowances),
        device: DeviceKey,
        file: Rc<dyn RingFile>,
    ) -> Result<()> {
        self.description(device).ok_or_else(|| refusal!(NODEV, "the device has been removed"))?;
        let rings = Rings::new(file, allowances.queue_bytes.clone())?;
        rings.directory().modes.put(self.modes);
        self.contexts.insert(channel, Context::new(channel, owner, device, allowances, rings));
        Ok(())
    }

    /// Lets a process register its memory in a context.
    pub fn attach_process(&mut self, channel: ChannelKey, memory: Rc<dyn Memory>) {
        if let Some(context) = self.contexts.get_mut(&channel) {
            context.processes.entry(memory.number()).or_insert_with(|| Process::new(memory));
        }
    }

    /// Forgets a process that has ended. Its regions stay until they are deregistered.
    pub fn detach_process(&mut self, channel: ChannelKey, number: u64) {
        if let Some(context) = self.contexts.get_mut(&channel) {
            context.processes.remove(&number);
        }
    }

    /// Destroys all that a context has.
    pub fn close(&mut self, channel: ChannelKey) {
        self.stop_qps(channel);
        for (_, cq) in self.contexts.remove(&channel).iter().flat_map(|context| &context.cqs) {
            self.common.watch(|| Happening::CqDestroyed(cq.key));
        }
        // A loan that has outlived its QP was kept only for a borrower that was away.
        self.common.loans.all.retain(|_, lent| lent.contexts[0] != channel);
    }

    fn stop_qps(&mut self, channel: ChannelKey) {
        let Some(context) = self.contexts.get_mut(&channel) else { return };
        let qpns: BTreeSet<_> = context.qps.drain().collect();
        for &qpn in &qpns {
            self.remove_qp(qpn);
        }
        self.groups.retain(|(_, qpn)| !qpns.contains(qpn));
    }

    fn remove_qp(&mut self, qpn: Qpn) -> Box<QueuePair> {
        self.recall_both_ways(qpn);
        self.schedule(qpn, None);
        self.window.note(self.last_time, qpn, 0);
        self.delayed.remove(&qpn);
        let pair = self.qps.remove(&qpn).expect("a context lists only QPs that exist");
        self.devices[pair.queues.device].past_traffic.add(&pair.queues.traffic);
        self.common.watch(|| Happening::QpCleared { qpn, is_destroyed: true });
        pair
    }

    /// What has happened since the last call.
    pub fn take_happenings(&mut self) -> Vec<Happening> {
        std::mem::take(&mut self.common.happenings)
    }
}
