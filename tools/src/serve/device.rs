//! The `rdma_cm` device itself: channels, IDs, ports and event queues, over a manager. It does no
//! I/O. Where the ABI leaves a choice, it answers as Linux does.
//!
//! | File | Job |
//! |---|---|
//! | [`binding`] | Addresses, routes, listening and options |
//! | [`calls`] | Connecting, accepting and ending |
//! | [`hearing`] | The manager's events, as those of the IDs |
//! | [`grace`] | Requests that come a moment before their listener |
//! | [`reporting`] | Writing an event as the program reads it |
//! | [`delivery`] | Sending events to their channels, and taking unread ones back |
//! | [`promises`] | Calls that the program does not wait for |
//! | [`queries`] | Addresses, paths and QP attributes, read back |
//! | [`id`], [`events`], [`ports`] | The tables |

mod binding;
mod calls;
mod delivery;
mod events;
mod grace;
mod hearing;
pub(crate) mod host;
pub(crate) mod id;
mod ports;
mod promises;
mod queries;
mod reporting;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use rdma_cep::{Cid, Config};
use rustix::io::{Errno, Result};

use self::delivery::Outlet;
use self::events::Events;
use self::grace::Grace;
use self::host::Host;
use self::id::{Id, Stage};
use self::ports::Ports;
use super::abi::response::EventKind;
use super::abi::{self, Call, Command, IdKey, Space, qp_type};
use super::wire::{Change, Note, Reply};

/// The server's name for one `open` of the device.
pub(crate) type ChannelKey = u64;

/// The most IDs of all users, and of one. More give ENOMEM, or REJ 3 for a request.
pub(crate) const MAX_IDS: usize = 1 << 18;
pub(crate) const MAX_IDS_OF_USER: usize = 1 << 16;

/// The manager's settings, for an application that is many programs.
pub(crate) fn config() -> Config {
    let mut config = Config::default();
    // As in Linux, no program's messages wait for another's to be answered.
    config.window = usize::MAX;
    // The programs know their devices' depths, and lower them.
    config.read_depth = u8::MAX;
    config.max_half_open = MAX_IDS;
    config.max_queued_datagrams = 2 * MAX_IDS;
    config
}

/// Who opened a channel.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) pid: i32,
    pub(crate) user: u32,
    /// Whether it may bind to ports below 1,024.
    pub(crate) is_privileged: bool,
}

struct Channel {
    owner: Owner,
    ids: BTreeSet<IdKey>,
    outlet: Outlet,
}

/// What a caller's last command has left for its next.
#[derive(Debug, Default)]
pub(crate) struct Caller {
    /// The channel that it offered an ID from.
    offered: Option<ChannelKey>,
    /// The channel whose events were recalled.
    recalled: Option<ChannelKey>,
}

/// Something that the server's log tells of.
#[derive(Debug, Clone, Copy)]
pub(crate) enum News {
    Listening,
    Event(EventKind, i32),
}

/// An ID, as it was at some moment.
pub(crate) struct Entry {
    pub(crate) key: IdKey,
    pub(crate) owner: Owner,
    pub(crate) id: Id,
}

/// Invariant: each ID is in its channel's set and its user's count, and under its port and its cid
/// if it has them.
pub(crate) struct Device<H> {
    pub(crate) host: H,
    channels: HashMap<ChannelKey, Channel>,
    ids: BTreeMap<IdKey, Box<Id>>,
    ids_of_user: HashMap<u32, usize>,
    by_cid: BTreeMap<Cid, IdKey>,
    ports: Ports,
    grace: Grace,
    events: Events,
    last_id: IdKey,
    last_note: u64,
    news: Vec<(News, Entry)>,
}

impl<H: Host> Device<H> {
    /// `random` picks the first ephemeral port.
    pub(crate) fn new(host: H, random: u16) -> Self {
        Self {
            host,
            channels: HashMap::new(),
            ids: BTreeMap::new(),
            ids_of_user: HashMap::new(),
            by_cid: BTreeMap::new(),
            ports: Ports::new(random),
            grace: Grace::default(),
            events: Events::default(),
            last_id: 0,
            last_note: 0,
            news: Vec::new(),
        }
    }

    pub(crate) fn open(&mut self, channel: ChannelKey, owner: Owner) {
        self.channels
            .insert(channel, Channel { owner, ids: BTreeSet::new(), outlet: Outlet::default() });
    }

    /// Destroys the channel's IDs, which rejects or disconnects whatever they have under way.
    pub(crate) fn close(&mut self, channel: ChannelKey) {
        let ids = self.channels.get(&channel).into_iter().flat_map(|channel| &channel.ids);
        // A hidden request goes with its listener.
        let keys: Vec<_> = ids.copied().filter(|key| !self.ids[key].is_hidden).collect();
        keys.into_iter().for_each(|key| self.destroy(key));
        self.channels.remove(&channel);
    }

    /// Carries out a command whose caller waits.
    pub(crate) fn write(
        &mut self,
        channel: ChannelKey,
        caller: &mut Caller,
        command: &[u8],
        option: &[u8],
    ) -> Reply {
        let (mut reply, Caller { offered, recalled }) = (Reply::default(), mem::take(caller));
        recalled.inspect(|&recalled| self.end_recall(recalled, option));
        let result = abi::parse(command).and_then(|(command, room)| {
            self.channels.contains_key(&channel).then_some(()).ok_or(Errno::BADF)?;
            let leaving = match command {
                Command::Destroy(key) => Some((channel, key)),
                Command::Migrate(key) => Some((offered.ok_or(Errno::INVAL)?, key)),
                _ => None,
            };
            if let Some((from, key)) = leaving
                && option != self.own(from, key)?.events_reported.to_ne_bytes()
                && recalled != Some(from)
            {
                self.begin_recall(from);
                (*caller, reply.recalls) = (Caller { offered, recalled: Some(from) }, true);
                return Ok(());
            }
            reply.response = match command {
                Command::Create { uid, space, qp_type } => {
                    let key = self.create(channel, uid, space, qp_type)?;
                    reply.note = Some(self.note(key, Change::Arrived));
                    key.to_ne_bytes().to_vec()
                }
                Command::Destroy(key) => {
                    let note = reply.note.insert(self.note(key, Change::Gone));
                    self.destroy(key);
                    note.events_reported.to_ne_bytes().to_vec()
                }
                Command::Offer => {
                    caller.offered = Some(channel);
                    Vec::new()
                }
                Command::Migrate(key) => {
                    self.migrate(key, channel)?;
                    let note = reply.note.insert(self.note(key, Change::Arrived));
                    note.events_reported.to_ne_bytes().to_vec()
                }
                // The shim takes events from the channel, and passes on only a faulty command.
                Command::GetEvent => return Err(Errno::AGAIN),
                Command::LeaveMulticast => return Err(Errno::NOENT),
                Command::On(key, call) => {
                    self.own(channel, key)?;
                    self.call_and_note(key, call, room, option, &mut reply.note)?
                }
            };
            reply.response.truncate(room);
            Ok(())
        });
        self.hear();
        reply.errno = result.err().map_or(0, Errno::raw_os_error);
        reply
    }

    /// Lets go of what a caller that has gone still held.
    pub(crate) fn forget(&mut self, caller: Caller) {
        caller.recalled.inspect(|&recalled| self.end_recall(recalled, &[]));
    }

    fn call_and_note(
        &mut self,
        key: IdKey,
        call: Call,
        room: usize,
        option: &[u8],
        note: &mut Option<Note>,
    ) -> Result<Vec<u8>> {
        let is_queried_next = matches!(call, Call::Bind(_) | Call::Listen);
        let done = match call {
            Call::Query(what) => return self.query(key, what, room),
            Call::QueryRoute => return Ok(self.query_route(key)),
            Call::QpAttributes { state } => return self.qp_attributes(key, state),
            Call::Bind(address) => self.bind(key, address),
            Call::ResolveAddress { source, peer } => self.resolve_address(key, source, peer),
            Call::ResolveRoute { timeout_ms } => self.resolve_route(key, timeout_ms),
            Call::Listen => self.listen(key),
            Call::SetOption { level, name } => self.set_option(key, level, name, option),
            Call::Connect(offer, ece) => self.connect(key, &offer, ece),
            Call::Accept { uid, offer, ece } => self.accept(key, uid, offer.as_deref(), ece),
            Call::Reject { reason, pdata } => self.reject(key, reason, &pdata),
            Call::Disconnect => self.disconnect(key),
            Call::Notify { event } => self.notify(key, event),
            // What Linux answers on a port that has no multicast.
            Call::JoinMulticast => self.id(key).attachment().and(Err(Errno::NOSYS)),
        };
        let note = note.insert(self.note(key, Change::Updated));
        if is_queried_next {
            self.answer_ahead(note, queries::ADDRESSES);
        }
        done.map(|()| Vec::new())
    }

    /// The ID `key`, if the channel may use it. A request is hidden until its event is delivered.
    fn own(&self, channel: ChannelKey, key: IdKey) -> Result<&Id> {
        let id = self.ids.get(&key).filter(|id| !id.is_hidden).ok_or(Errno::NOENT)?;
        (id.channel == channel).then_some(&**id).ok_or(Errno::INVAL)
    }

    fn id(&mut self, key: IdKey) -> &mut Id {
        self.ids.get_mut(&key).expect("a key is checked before it is passed on")
    }

    fn channel(&mut self, key: ChannelKey) -> &mut Channel {
        self.channels.get_mut(&key).expect("a channel outlives its IDs")
    }

    fn note(&mut self, key: IdKey, change: Change) -> Note {
        self.last_note += 1;
        let (sequence, id) = (self.last_note, self.id(key));
        let (uid, events_reported) = (id.uid, id.events_reported);
        Note { id: key, change, sequence, uid, events_reported, ..Note::default() }
    }

    fn create(&mut self, channel: ChannelKey, uid: u64, space: u16, asked: u8) -> Result<IdKey> {
        let space = Space::from_number(space.into()).ok_or(Errno::INVAL)?;
        let qp_type = match space {
            Space::Tcp => qp_type::RC,
            Space::Udp | Space::IpOverIb => qp_type::UD,
            Space::Ib => asked,
        };
        self.insert(Id { uid, ..Id::new(channel, space, qp_type) })
    }

    fn insert(&mut self, id: Id) -> Result<IdKey> {
        if self.ids.len() >= MAX_IDS {
            return Err(Errno::NOMEM);
        }
        // Keys go round, so that a stale one is slow to name another ID.
        let key = loop {
            self.last_id = self.last_id.wrapping_add(1) % (1 << 31);
            if !self.ids.contains_key(&self.last_id) {
                break self.last_id;
            }
        };
        self.enrol(key, id.channel)?;
        self.ids.insert(key, id.into());
        Ok(key)
    }

    fn enrol(&mut self, key: IdKey, channel: ChannelKey) -> Result<()> {
        let user = self.channel(channel).owner.user;
        let count = self.ids_of_user.entry(user).or_default();
        if *count >= MAX_IDS_OF_USER {
            return Err(Errno::NOMEM);
        }
        *count += 1;
        self.channel(channel).ids.insert(key);
        Ok(())
    }

    fn withdraw(&mut self, key: IdKey, channel: ChannelKey) {
        self.channel(channel).ids.remove(&key);
        let user = self.channel(channel).owner.user;
        if let Some(count @ 2..) = self.ids_of_user.remove(&user) {
            self.ids_of_user.insert(user, count - 1);
        }
    }

    fn destroy(&mut self, key: IdKey) {
        let channel = self.id(key).channel;
        for request in self.events.remove_all(channel, key) {
            self.destroy(request);
        }
        self.unbind(key);
        self.withdraw(key, channel);
        let id = self.ids.remove(&key).expect("it was just in use");
        if id.stage == Stage::FindingPath {
            self.host.manager().1.cancel_path(key.into());
        }
        if let Some(cid) = id.cid {
            self.by_cid.remove(&cid);
            let (now, manager) = self.host.manager();
            manager.destroy(now, cid).expect("an ID holds its cid");
        }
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
        self.id(key).channel = to;
        for request in requests {
            if self.migrate(request, to).is_err() {
                self.events.forget_request(to, key, request);
                self.destroy(request);
            }
        }
        Ok(())
    }

    fn entry(&self, key: IdKey) -> Entry {
        let id = Id::clone(&self.ids[&key]);
        Entry { key, owner: self.channels[&id.channel].owner, id }
    }

    pub(crate) fn take_news(&mut self) -> Vec<(News, Entry)> {
        mem::take(&mut self.news)
    }

    /// The IDs from `first` on.
    pub(crate) fn entries(&self, first: IdKey) -> impl Iterator<Item = Entry> {
        self.ids.range(first..).map(|(&key, _)| self.entry(key))
    }
}
