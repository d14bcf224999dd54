//! The `rdma_cm` device: channels, IDs, ports and event queues, over one manager for each adapter.
//! It does no I/O. Where the ABI leaves a choice, it answers as Linux does.
//!
//! | File | Job |
//! |---|---|
//! | [`abi`] | The layouts of commands and responses |
//! | `binding` | Local addresses and options |
//! | `listening` | The managers' listeners, and requests that come just before their program listens |
//! | `resolving` | Peers' addresses, and routes |
//! | `calls` | Connecting, accepting and ending |
//! | `multicast` | Joining and leaving groups |
//! | `reactions`, `requests` | Turning the managers' events into those of the IDs |
//! | `changes` | What happens to the host: adapters come and go, and links fail over |
//! | `endings` | The messages with which a peer would end a connection, for faults |
//! | `reporting`, `queries` | Events, addresses, paths and QP attributes, as the program reads them |
//! | `id`, `events`, `ports` | The tables |

pub mod abi;
mod binding;
mod calls;
mod changes;
mod endings;
mod events;
pub mod host;
pub mod id;
mod listening;
mod multicast;
mod ports;
mod queries;
mod reactions;
mod reporting;
mod requests;
mod resolving;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::{Deref, DerefMut};

use rdma_cep::{Cid, Config, Instant, Manager};
use rustc_hash::FxHashMap;

use self::abi::response::EventKind;
use self::abi::{Call, Command, IdKey, Space, qp_type};
use self::events::{Events, Queued};
use self::host::{Adapter, AdapterKey, Host};
use self::id::{Id, Stage};
use self::listening::Listeners;
use self::multicast::Memberships;
use self::ports::Ports;
use crate::abi::area::{MAX_IDS as MAX_IDS_OF_USER, Question};
use crate::abi::protocol::ChannelKey;
use crate::allowance::Owner;
use crate::refusal::{Refusal, Result, refusal, require};

/// The most IDs of all users. More give ENOMEM, or REJ 3 for a request.
const MAX_IDS: usize = 1 << 18;

/// The settings of a manager whose application is many programs.
pub fn config() -> Config {
    let mut config = Config::default();
    // The programs know their devices' read depths, and Linux passes those on unchanged.
    (config.read_depth, config.lowers_read_depths) = (u8::MAX, false);
    config.max_half_open = MAX_IDS;
    config.max_queued_datagrams = 2 * MAX_IDS;
    config
}

#[derive(Debug)]
struct Channel {
    owner: Owner,
    ids: BTreeSet<IdKey>,
}

/// A step in the life of an ID that the server's log shows.
#[derive(Debug, Clone, Copy)]
pub enum Milestone {
    Listening,
    /// Its connection has begun or ended.
    Event(EventKind, i32),
    /// Its program has taken an event. These are noted only if the host asks for them.
    Taken(EventKind, i32),
}

/// A step in the life of an ID, which only `--strict` watches.
#[derive(Debug, Clone, Copy)]
pub enum Life {
    /// It has been made, for a request by its listener.
    Begun(IdKey, Option<IdKey>),
    /// Its connection has ended, so that it can only be destroyed.
    Ended(IdKey),
    Destroyed(IdKey),
    /// The program's destroy waits until it has acknowledged `count` events of the ID at `uid`.
    AwaitsEvents {
        uid: u64,
        count: u32,
    },
}

/// An ID, as it was at some moment.
#[derive(Debug)]
pub struct Entry {
    pub key: IdKey,
    pub owner: Owner,
    pub id: Id,
}

/// A change to what the shim may know of an ID without asking.
#[derive(Debug)]
pub struct Update {
    pub channel: ChannelKey,
    pub key: IdKey,
    /// The program's name for the ID, and how many of its events were taken. `None` once the ID has
    /// left the channel.
    pub state: Option<(u64, u32)>,
    /// What the queries that usually come next would give. These replace any earlier answers.
    pub answers: Vec<(Question, Vec<u8>)>,
}

/// Invariant: each ID is in its channel's set and its user's count, and under its port and its cid
/// if it has them.
#[derive(Debug)]
pub struct Device {
    adapters: Vec<Adapter>,
    channels: FxHashMap<ChannelKey, Channel>,
    ids: BTreeMap<IdKey, Box<Id>>,
    ids_of_user: FxHashMap<u32, usize>,
    by_cid: BTreeMap<(AdapterKey, Cid), IdKey>,
    /// The IDs that wait for a neighbour to answer, by when they give up.
    resolving: BTreeSet<(Instant, IdKey)>,
    ports: Ports,
    listeners: Listeners,
    memberships: Memberships,
    events: Events,
    last_id: IdKey,
    milestones: Vec<(Milestone, Entry)>,
    updates: Vec<Update>,
    lives: Vec<Life>,
}

/// The device with the host that it runs on, for the length of one call.
pub struct Cm<'a, H> {
    device: &'a mut Device,
    host: &'a mut H,
}

impl<H> Deref for Cm<'_, H> {
    type Target = Device;

    fn deref(&self) -> &Device {
        self.device
    }
}

impl<H> DerefMut for Cm<'_, H> {
    fn deref_mut(&mut self) -> &mut Device {
        self.device
    }
}

impl Device {
    /// A device with no adapter yet. `random` picks the first ephemeral port.
    pub fn new(random: u16) -> Self {
        Self {
            adapters: Vec::new(),
            channels: FxHashMap::default(),
            ids: BTreeMap::new(),
            ids_of_user: FxHashMap::default(),
            by_cid: BTreeMap::new(),
            resolving: BTreeSet::new(),
            ports: Ports::new(random),
            listeners: Listeners::default(),
            memberships: Memberships::default(),
            events: Events::default(),
            last_id: 0,
            milestones: Vec::new(),
            updates: Vec::new(),
            lives: Vec::new(),
        }
    }

    /// Lends the device its host.
    pub fn on<'a, H: Host>(&'a mut self, host: &'a mut H) -> Cm<'a, H> {
        Cm { device: self, host }
    }

    pub fn open(&mut self, channel: ChannelKey, owner: Owner) {
        self.channels.insert(channel, Channel { owner, ids: BTreeSet::new() });
    }

    fn note_milestone(&mut self, milestone: Milestone, key: IdKey) {
        self.milestones.push((milestone, self.entry(key)));
    }

    fn entry(&self, key: IdKey) -> Entry {
        Entry { key, owner: self.owner_of(key), id: Id::clone(&self.ids[&key]) }
    }

    /// Whether an event waits on the channel.
    pub fn has_events(&self, channel: ChannelKey) -> bool {
        self.events.has_any(channel)
    }

    /// The next channel that has gained an event. It may have lost it since.
    pub fn poll_filled(&mut self) -> Option<ChannelKey> {
        self.events.poll_filled()
    }

    pub fn take_milestones(&mut self) -> Vec<(Milestone, Entry)> {
        mem::take(&mut self.milestones)
    }

    pub fn take_updates(&mut self) -> Vec<Update> {
        mem::take(&mut self.updates)
    }

    pub fn take_lives(&mut self) -> Vec<Life> {
        mem::take(&mut self.lives)
    }

    /// The IDs from `first` on.
    pub fn entries(&self, first: IdKey) -> impl Iterator<Item = Entry> {
        self.ids.range(first..).map(|(&key, _)| self.entry(key))
    }

    fn id(&mut self, key: IdKey) -> &mut Id {
        self.ids.get_mut(&key).expect("a key is checked before it is passed on")
    }

    fn owner_of(&self, key: IdKey) -> Owner {
        self.channels[&self.ids[&key].channel].owner
    }
}

impl<H: Host> Cm<'_, H> {
    /// The host that the device has been lent.
    pub fn host(&mut self) -> &mut H {
        self.host
    }

    /// Destroys the channel's IDs, which rejects or disconnects whatever they have under way.
    pub fn close(&mut self, channel: ChannelKey) {
        let ids = self.channels.get(&channel).into_iter().flat_map(|channel| &channel.ids);
        // A hidden request goes with its listener.
        let keys: Vec<_> = ids.copied().filter(|key| !self.ids[key].is_hidden).collect();
        for key in keys {
            self.destroy(key);
        }
        self.channels.remove(&channel);
    }

    /// Carries out a command, and gives its response. `option` is the value of a `SET_OPTION`.
    pub fn write(&mut self, channel: ChannelKey, command: &[u8], option: &[u8]) -> Result<Vec<u8>> {
        let (command, room) = abi::parse(command)?;
        if !self.channels.contains_key(&channel) {
            return Err(refusal!(BADF, "the channel is closed"));
        }
        let number = |number: u32| number.to_ne_bytes().to_vec();
        let result = match command {
            Command::Create { uid, space, qp_type } => {
                self.create(channel, uid, space, qp_type).map(number)
            }
            Command::Destroy(key) => {
                let &Id { uid, events_taken, .. } = self.own(channel, key)?;
                if events_taken > 0 {
                    self.note_life(Life::AwaitsEvents { uid, count: events_taken });
                }
                self.destroy(key);
                Ok(number(events_taken))
            }
            Command::Migrate(key) => {
                let id = self.visible(key)?;
                let is_released = id.channel == channel || id.may_move_to == Some(channel);
                require!(is_released, "the ID is on a channel that the caller does not hold");
                self.migrate(key, channel).map(|()| number(self.id(key).events_taken))
            }
            Command::GetEvent => self.take_event(channel),
            Command::LeaveMulticast(membership) => {
                self.leave_group(channel, membership).map(number)
            }
            Command::On(key, call) => self.call(channel, key, call, room, option),
        };
        self.react();
        result.map(|mut response| {
            response.truncate(room);
            response
        })
    }

    /// Allows an ID of `channel` to be migrated to the channel `to`.
    pub fn release(&mut self, channel: ChannelKey, key: IdKey, to: ChannelKey) -> Result<()> {
        self.own(channel, key)?;
        self.id(key).may_move_to = Some(to);
        Ok(())
    }

    fn call(
        &mut self,
        channel: ChannelKey,
        key: IdKey,
        call: Call,
        room: usize,
        option: &[u8],
    ) -> Result<Vec<u8>> {
        if self.own(channel, key)?.stage == Stage::Removed {
            return Err(refusal!(
                NXIO,
                "the ID's device has been removed, so it can only be destroyed"
            ));
        }
        let is_queried_next = matches!(call, Call::Bind(_) | Call::Listen);
        let mut response = Vec::new();
        let done = match call {
            Call::Query(what) => return self.query(key, what, room),
            Call::QueryRoute => return Ok(self.query_route(key)),
            Call::QpAttributes { state } => return self.qp_attributes(key, state),
            Call::Bind(address) => self.bind(key, address),
            Call::ResolveAddress { source, peer, timeout } => {
                self.resolve_address(key, source, peer, timeout)
            }
            Call::ResolveRoute { timeout } => self.resolve_route(key, timeout),
            Call::ResolveService => self.resolve_service(key),
            Call::Listen => self.listen(key),
            Call::SetOption { level, name } => self.set_option(key, level, name, option),
            Call::Connect(params, ece) => self.connect(key, &params, ece),
            Call::Accept { uid, params, ece } => self.accept(key, uid, params.as_deref(), ece),
            Call::Reject { reason, pdata } => self.reject(key, reason, &pdata),
            Call::Disconnect => self.disconnect(key),
            Call::Notify { event } => self.notify(key, event),
            Call::JoinMulticast(join) => {
                self.join_group(key, join).map(|it| response.extend(it.to_ne_bytes()))
            }
            Call::WriteEvent { kind, status, argument } => self.check_queue(key).map(|()| {
                self.events.push(channel, Queued { argument, ..Queued::of(key, kind, status) });
            }),
        };
        self.publish(key, if is_queried_next { queries::ADDRESSES } else { &[] });
        done.map(|()| response)
    }

    /// The ID `key`, if the channel may use it. A request is hidden until its event is taken.
    fn own(&self, channel: ChannelKey, key: IdKey) -> Result<&Id> {
        let id = self.visible(key)?;
        require!(id.channel == channel, "the ID is on another channel");
        Ok(id)
    }

    fn visible(&self, key: IdKey) -> Result<&Id> {
        let id = self.ids.get(&key).filter(|id| !id.is_hidden);
        id.map(Box::as_ref)
            .ok_or_else(|| refusal!(NOENT, "the ID does not exist, or has been destroyed"))
    }

    fn note_life(&mut self, life: Life) {
        if self.host.is_strict() {
            self.lives.push(life);
        }
    }

    /// The time, the manager and the cid of an ID that has begun a connection or a look-up.
    fn cep(&mut self, key: IdKey) -> Result<(Instant, &mut Manager, Cid)> {
        let (adapter, cid) = self
            .id(key)
            .cep()
            .ok_or_else(|| refusal!(INVAL, "the ID has no connection, and no request"))?;
        let (now, manager) = self.host.manager(adapter);
        Ok((now, manager, cid))
    }

    fn create(&mut self, channel: ChannelKey, uid: u64, space: u16, asked: u8) -> Result<IdKey> {
        let space = Space::from_number(space.into()).ok_or_else(|| {
            refusal!(INVAL, "ps is {space:#x}, and must be one of enum rdma_port_space")
        })?;
        let qp_type = match space {
            Space::Tcp => qp_type::RC,
            Space::Udp | Space::IpOverIb => qp_type::UD,
            Space::Ib => asked,
        };
        let key = self.insert(Id { uid, ..Id::new(channel, space, qp_type) })?;
        self.publish(key, &[]);
        Ok(key)
    }

    fn insert(&mut self, id: Id) -> Result<IdKey> {
        if self.ids.len() >= MAX_IDS {
            return Err(too_many(format!("a host may have {MAX_IDS} IDs")));
        }
        let key = next_key(&mut self.device.last_id, &self.device.ids);
        self.enrol(key, id.channel)?;
        self.ids.insert(key, id.into());
        self.note_life(Life::Begun(key, self.ids[&key].listener));
        Ok(key)
    }

    fn enrol(&mut self, key: IdKey, channel: ChannelKey) -> Result<()> {
        let channel = self.device.channels.get_mut(&channel).expect("a channel outlives its IDs");
        let count = self.device.ids_of_user.entry(channel.owner.user).or_default();
        if *count >= MAX_IDS_OF_USER {
            return Err(too_many(format!("one user may have {MAX_IDS_OF_USER} IDs")));
        }
        *count += 1;
        channel.ids.insert(key);
        Ok(())
    }

    fn withdraw(&mut self, key: IdKey, channel: ChannelKey) {
        self.updates.push(Update { channel, key, state: None, answers: Vec::new() });
        let channel = self.device.channels.get_mut(&channel).expect("a channel outlives its IDs");
        channel.ids.remove(&key);
        if let Some(count @ 2..) = self.device.ids_of_user.remove(&channel.owner.user) {
            self.device.ids_of_user.insert(channel.owner.user, count - 1);
        }
    }

    fn destroy(&mut self, key: IdKey) {
        let channel = self.id(key).channel;
        for request in self.events.remove_all(channel, key) {
            self.destroy(request);
        }
        self.detach(key);
        self.drop_memberships(key);
        self.withdraw(key, channel);
        self.ids.remove(&key);
        self.note_life(Life::Destroyed(key));
    }

    /// Ends whatever an ID has under way, and frees its port.
    fn detach(&mut self, key: IdKey) {
        self.unbind(key);
        let id = &self.ids[&key];
        match (id.stage, id.place, id.cep()) {
            (Stage::ResolvingAddress { due }, ..) => _ = self.resolving.remove(&(due, key)),
            (Stage::FindingPath, Some(place), _) => {
                self.host.manager(place.adapter.key).1.cancel_path(key.into())
            }
            (.., Some((adapter, cid))) => {
                self.by_cid.remove(&(adapter, cid));
                let (now, manager) = self.host.manager(adapter);
                manager.destroy(now, cid).expect("an ID holds its cid");
            }
            _ => {}
        }
        self.id(key).cid = None;
    }

    /// A listener takes with it the requests that it has not reported.
    fn migrate(&mut self, key: IdKey, to: ChannelKey) -> Result<()> {
        let from = self.id(key).channel;
        if from == to {
            return Ok(());
        }
        self.enrol(key, to)?;
        let requests = self.events.migrate(from, to, key);
        self.withdraw(key, from);
        let id = self.id(key);
        (id.channel, id.may_move_to) = (to, None);
        self.publish(key, &[]);
        for request in requests {
            if self.migrate(request, to).is_err() {
                self.events.remove_if(to, key, |event| event.subject == request);
                self.destroy(request);
            }
        }
        Ok(())
    }
}

fn too_many(limit: String) -> Refusal {
    Refusal::at_limit(rustix::io::Errno::NOMEM, format!("{limit}: destroy some"))
}

/// The next key that `table` lacks. Keys go round, so that a stale one is slow to name something else.
fn next_key<T>(last: &mut u32, table: &BTreeMap<u32, T>) -> u32 {
    loop {
        *last = last.wrapping_add(1) % (1 << 31);
        if !table.contains_key(last) {
            return *last;
        }
    }
}
