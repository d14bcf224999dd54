//! The shim's half of a call. It does no I/O of its own, takes no lock and allocates nothing.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::area::{Area, Reply, Response, Row, Slot};
use super::codes::Errno;
use super::codes::code::{DESTROY_ID, GET_EVENT, INIT_QP_ATTR, QUERY};
use super::codes::errno::*;
use super::protocol::{ChannelKey, Request, Ticket, join, take};

/// The size of an event, and that size up to its ECE options, for which older libraries have no room.
pub const EVENT_LEN: usize = 336;
const SHORTEST_EVENT: usize = 324;
const DEVICE_REMOVAL: u32 = 11;

/// What a caller needs of the system, for one descriptor of a channel.
pub trait Socket {
    /// Sends a request. It fails with ENODEV once the server has gone.
    fn send(&self, request: Request<'_>, ticket: Ticket) -> Result<(), Errno>;
    /// Waits for `is_answered` without sleeping, and may give up at any time.
    fn await_briefly(&self, is_answered: impl Fn() -> bool);
    /// Sleeps while `word` has `value`, but not for long. It fails if the server has gone.
    fn sleep(&self, word: &AtomicU32, value: u32) -> Result<(), Errno>;
    /// Returns once there is a signal or the server has gone, and takes nothing. It fails as a read
    /// would, with EAGAIN or EINTR, and with EBADF if the descriptor is no longer this channel.
    fn await_signal(&self) -> Result<(), Errno>;
    /// Takes the oldest signal off the channel, without waiting.
    fn take_signal(&self) -> Option<u64>;
    /// This process's ID.
    fn process(&self) -> u32;
    /// Whether the process `pid` no longer exists.
    fn has_died(&self, pid: u32) -> bool;
}

/// A command of the rdma_cm device whose header is whole. The server finds all other faults.
#[derive(Clone, Copy)]
pub struct Command<'a> {
    bytes: &'a [u8],
    /// Which command it is.
    pub code: u32,
    /// How many bytes the response may have.
    pub room: usize,
    body: &'a [u8],
}

impl<'a> Command<'a> {
    /// Reads what the program wrote.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let rest = &mut &*bytes;
        let code = u32::from_ne_bytes(take(rest)?);
        let [len, room] = [take(rest)?, take(rest)?].map(|it| usize::from(u16::from_ne_bytes(it)));
        Some(Self { bytes, code, room, body: rest.get(..len)? })
    }

    /// The `N` bytes at `offset` in the body.
    pub fn at<const N: usize>(self, offset: usize) -> Option<[u8; N]> {
        take(&mut self.body.get(offset..)?)
    }

    /// The ID and the argument of a command that begins with a response address.
    pub fn operands(self) -> Option<[u32; 2]> {
        Some([self.at(8)?, self.at(12)?].map(u32::from_ne_bytes))
    }
}

/// One channel, for the length of one call.
pub struct Caller<'a, S> {
    /// The program's descriptor.
    pub socket: S,
    /// Where the channel's replies are.
    pub area: &'a Area,
    /// The channel.
    pub channel: ChannelKey,
}

impl<S: Socket> Caller<'_, S> {
    /// Carries out a command of the rdma_cm device. It blocks, fails and is interrupted as that would.
    pub fn write(&self, command: Command<'_>, option: &[u8]) -> Result<Response, Errno> {
        if let (QUERY | INIT_QP_ATTR, Some([id, argument])) = (command.code, command.operands())
            && let Some(response) = self.area.answer(self.channel, id, [command.code, argument])
            && response.bytes().len() <= command.room
        {
            return Ok(response);
        }
        let awaits_event = command.code == GET_EVENT && command.room >= SHORTEST_EVENT;
        let sleepers = self.area.sleepers_on(self.channel);
        loop {
            if awaits_event {
                let _sleeping = sleepers.enter();
                self.socket.await_signal()?;
            }
            let result = self.exchange(Request::Write { command: command.bytes, option });
            // A signal wakes only one sleeper. If it stands for more events, a new one must wake the next.
            if awaits_event && sleepers.are_any() && self.socket.take_signal().is_some() {
                let _ = self.exchange(Request::Resignal);
            }
            match result {
                // Another thread took the event.
                Ok(Err(EAGAIN)) if awaits_event => {}
                Ok(result) => return result,
                Err(ENODEV) => return self.without_server(command),
                Err(errno) => return Err(errno),
            }
        }
    }

    /// Whether the server can run while the program does.
    pub fn has_spare_core(&self) -> bool {
        self.area.has_spare_core.load(Relaxed) != 0
    }

    /// Makes one call.
    pub fn call(&self, request: Request<'_>) -> Result<Response, Errno> {
        self.exchange(request)?
    }

    /// Makes a call, and leaves the channel readable exactly if events wait. The outer error says
    /// that no reply came.
    fn exchange(&self, request: Request<'_>) -> Result<Result<Response, Errno>, Errno> {
        let Reply { result, mut stale_signal } = self.round_trip(request)?;
        while stale_signal != 0 {
            stale_signal = match self.socket.take_signal() {
                Some(older) if older < stale_signal => stale_signal,
                // Another caller took the stale signal, and this one was for a new event.
                Some(newer) if newer > stale_signal => {
                    self.round_trip(Request::Resignal).map_or(0, |reply| reply.stale_signal)
                }
                _ => 0,
            };
        }
        Ok(result)
    }

    fn round_trip(&self, request: Request<'_>) -> Result<Reply, Errno> {
        let (index, slot) = self.claim_slot()?;
        let turn = slot.turn.fetch_add(1, AcqRel).wrapping_add(1);
        let reply = self.socket.send(request, Ticket { slot: index, turn }).and_then(|()| {
            if self.has_spare_core() {
                self.socket.await_briefly(|| slot.answered.load(Relaxed) == turn);
            }
            loop {
                let seen = slot.answered.load(Acquire);
                if let Some(reply) = slot.reply(turn) {
                    return Ok(reply);
                }
                if let Err(errno) = self.sleep(slot, seen) {
                    return slot.reply(turn).ok_or(errno);
                }
            }
        });
        slot.owner.store(0, Release);
        reply
    }

    fn claim_slot(&self) -> Result<(u32, &Slot), Errno> {
        let process = self.socket.process();
        let claim = |is_free: &dyn Fn(u32) -> bool| {
            (0..).zip(&self.area.slots).find(|(_, slot)| {
                slot.owner
                    .fetch_update(Acquire, Relaxed, |owner| is_free(owner).then_some(process))
                    .is_ok()
            })
        };
        loop {
            // A child that was killed in the middle of a call has left its slot taken.
            let is_abandoned = |owner| owner != process && self.socket.has_died(owner);
            if let Some(claimed) = claim(&|owner| owner == 0).or_else(|| claim(&is_abandoned)) {
                return Ok(claimed);
            }
            let busy = &self.area.slots[0];
            self.sleep(busy, busy.answered.load(Relaxed))?;
        }
    }

    /// Sleeps while the slot's last reply is the one for the turn `seen`.
    fn sleep(&self, slot: &Slot, seen: u32) -> Result<(), Errno> {
        let _sleeping = slot.sleepers.enter();
        self.socket.sleep(&slot.answered, seen)
    }

    /// With the server gone, so is the device: each ID is told so once, and can only be destroyed.
    fn without_server(&self, command: Command<'_>) -> Result<Response, Errno> {
        let rows = self.area.rows.iter().take(self.area.rows_used.load(Acquire) as usize);
        let mut rows = rows.filter(|row| row.channel.get() == self.channel);
        let response = match (command.code, command.operands()) {
            (GET_EVENT, _) => {
                let tell = |row: &Row| {
                    row.state.compare_exchange(Row::LIVE, Row::TOLD, AcqRel, Relaxed).is_ok()
                };
                rows.find(|row| row.uid.get() != 0 && tell(row)).map(removal_event)
            }
            (DESTROY_ID, Some([id, _])) => rows
                .find(|row| {
                    row.id.load(Relaxed) == id && row.state.swap(Row::FREE, AcqRel) != Row::FREE
                })
                .map(|row| Response::new(&row.events_taken.load(Relaxed).to_ne_bytes())),
            _ => None,
        };
        response.ok_or(ENODEV)
    }
}

fn removal_event(row: &Row) -> Response {
    row.events_taken.fetch_add(1, Relaxed);
    let mut event = [0; EVENT_LEN];
    let (uid, id) = (row.uid.get().to_ne_bytes(), row.id.load(Relaxed).to_ne_bytes());
    join(&mut event, &[&uid, &id, &DEVICE_REMOVAL.to_ne_bytes()]);
    Response::new(&event)
}
