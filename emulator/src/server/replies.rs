//! The server's half of a call: replies and rows in a program's shared area, and the signals that
//! keep a channel readable. All that it says to a program goes through an [`Outlet`].

use std::collections::hash_map::Entry;
use std::fs::File;
use std::mem;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustc_hash::FxHashMap;
use rustix::io::Errno;

use crate::abi::area::{Reply, Response, Row};
use crate::abi::protocol::{ChannelKey, Request, Ticket};
use crate::memory::shared::{SharedArea, failure};
use crate::refusal::Result;
use crate::ucma::Update;
use crate::ucma::abi::IdKey;
use crate::world::{Channel, World};

/// How programs are reached.
pub(super) trait Outlet {
    /// Puts the signal `number` on a channel.
    fn signal(&self, channel: ChannelKey, number: u64);
    /// Wakes those who sleep on a word of an area.
    fn wake(&self, word: &AtomicU32);
}

/// Keeps a channel readable exactly while events wait. Each signal has the next number.
#[derive(Debug, Default)]
struct Signal {
    last: u64,
    /// Whether the last signal stands for events that wait now.
    is_raised: bool,
}

impl Signal {
    /// Events wait. Gives the signal to send, unless one is there already.
    fn raise(&mut self) -> Option<u64> {
        (!std::mem::replace(&mut self.is_raised, true)).then(|| {
            self.last += 1;
            self.last
        })
    }

    /// What goes with the reply to `request`: a signal to send first, and the newest signal that the
    /// caller is to take off the channel, or 0.
    fn after_call<T>(
        &mut self,
        has_events: bool,
        request: Request<'_>,
        result: &Result<T>,
    ) -> (Option<u64>, u64) {
        // Such a caller has taken a signal that it should have left, or was woken by a stale one.
        let is_misled = request == Request::Resignal
            || result.as_ref().is_err_and(|it| it.errno == Errno::AGAIN);
        if has_events {
            self.is_raised &= request != Request::Resignal;
            return (self.raise(), 0);
        }
        (None, if std::mem::take(&mut self.is_raised) || is_misled { self.last } else { 0 })
    }
}

/// What the channels that one process has opened share.
struct Program {
    number: u64,
    area: SharedArea,
    channels: usize,
    /// The row of each ID. The program can write to the area, so this is kept outside it.
    rows: FxHashMap<(ChannelKey, IdKey), usize>,
    free_rows: Vec<usize>,
}

impl Program {
    fn new() -> Result<Self> {
        let (number, area) = (
            getrandom::u64().map_err(|_| failure(Errno::IO))?,
            SharedArea::new().map_err(failure)?,
        );
        Ok(Self { number, area, channels: 0, rows: FxHashMap::default(), free_rows: Vec::new() })
    }

    fn apply(&mut self, Update { channel, key, state, answers }: Update) {
        let area = self.area.get();
        let answers: Vec<_> =
            answers.iter().map(|(question, bytes)| (*question, Response::new(bytes))).collect();
        area.set_answers(channel, key, &answers);
        let unused = self.rows.len();
        let index = *self
            .rows
            .entry((channel, key))
            .or_insert_with(|| self.free_rows.pop().unwrap_or(unused));
        if state.is_none() {
            self.free_rows.extend(self.rows.remove(&(channel, key)));
        }
        // Only a process that uses several hosts can have more IDs than rows.
        let Some(row) = area.rows.get(index) else { return };
        let Some((uid, events_taken)) = state else { return row.state.store(Row::FREE, Release) };
        row.id.store(key, Relaxed);
        row.channel.set(channel);
        row.uid.set(uid);
        row.events_taken.store(events_taken, Relaxed);
        row.state.store(Row::LIVE, Release);
        area.rows_used.store((self.rows.len() + self.free_rows.len()) as u32, Release);
    }
}

/// The open channels of both devices, and their programs by user and process.
#[derive(Default)]
pub(super) struct Replies {
    channels: FxHashMap<ChannelKey, (Channel, Signal)>,
    programs: FxHashMap<(u32, i32), Program>,
    /// Whether a program can run while the server does.
    pub(super) has_spare_core: bool,
}

fn program_of(channel: &Channel) -> (u32, i32) {
    (channel.owner.user, channel.owner.pid)
}

impl Replies {
    /// Gives a channel a share in its program's area, and gives that area's number.
    pub(super) fn admit(&mut self, channel: Channel, wants_origins: bool) -> Result<u64> {
        let program = match self.programs.entry(program_of(&channel)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Program::new()?),
        };
        program.channels += 1;
        program.area.get().wants_origins.store(wants_origins.into(), Relaxed);
        program.area.get().has_spare_core.store(self.has_spare_core.into(), Relaxed);
        self.channels.insert(channel.key, (channel, Signal::default()));
        Ok(program.number)
    }

    pub(super) fn remove(&mut self, key: ChannelKey) {
        let Some((channel, _)) = self.channels.remove(&key) else { return };
        if let Entry::Occupied(mut program) = self.programs.entry(program_of(&channel)) {
            program.get_mut().channels -= 1;
            if program.get().channels == 0 {
                program.remove().area.get().has_ended.store(1, Release);
            }
        }
    }

    pub(super) fn channel(&self, key: ChannelKey) -> Option<Channel> {
        self.channels.get(&key).map(|(channel, _)| *channel)
    }

    pub(super) fn area_file(&self, key: ChannelKey) -> Option<&File> {
        Some(&self.programs.get(&program_of(&self.channel(key)?))?.area.file)
    }

    /// Brings the areas up to date, and then signals the channels on which events have begun to wait.
    pub(super) fn publish(&mut self, world: &mut World, outlet: &impl Outlet) {
        for update in mem::take(&mut world.news.updates) {
            if let Some(program) =
                self.channel(update.channel).and_then(|it| self.programs.get_mut(&program_of(&it)))
            {
                program.apply(update);
            }
        }
        for key in mem::take(&mut world.news.filled) {
            if let Some((_, signal)) =
                self.channels.get_mut(&key).filter(|(channel, _)| world.has_events(*channel))
                && let Some(number) = signal.raise()
            {
                outlet.signal(key, number);
            }
        }
    }

    /// Ends a call that the world has carried out.
    pub(super) fn reply(
        &mut self,
        world: &mut World,
        key: ChannelKey,
        (request, ticket): (Request<'_>, Ticket),
        result: Result<Vec<u8>>,
        outlet: &impl Outlet,
    ) {
        // An event of this very command can be polled for as soon as the command returns.
        self.publish(world, outlet);
        let Some((channel, signal)) = self.channels.get_mut(&key) else { return };
        let (raised, stale_signal) =
            signal.after_call(world.has_events(*channel), request, &result);
        if let Some(number) = raised {
            outlet.signal(key, number);
        }
        let result = result
            .map(|bytes| Response::new(&bytes))
            .map_err(|refusal| refusal.errno.raw_os_error());
        if let Some(word) = self.programs[&program_of(channel)]
            .area
            .get()
            .put_reply(ticket, &Reply { result, stale_signal })
        {
            outlet.wake(word);
        }
    }
}
