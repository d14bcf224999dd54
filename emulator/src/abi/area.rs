//! The memory that the server shares with one program, and with the children that it forks.
//!
//! Every field is atomic, and any value is allowed in each, so neither side can harm the other
//! through it. Pages that are never used cost nothing.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use super::codes::Errno;
use super::protocol::{ChannelKey, Ticket};

/// The size of the longest response of either device.
pub const MAX_RESPONSE: usize = 512;
/// The most IDs of one user, and so of one area.
pub const MAX_IDS: usize = 1 << 16;
/// The most answers that travel with one event.
pub const MAX_ANSWERS: usize = 6;
const SLOTS: usize = 64;

/// All zeros is its first state.
#[repr(C, align(8))]
pub struct Area {
    /// Set once the last of its channels has closed.
    pub has_ended: AtomicU32,
    /// Set under `--strict`, where each request is to say where it comes from.
    pub wants_origins: AtomicU32,
    /// Set if the server can run beside its callers, who then wait for a reply briefly before they sleep.
    pub has_spare_core: AtomicU32,
    /// No row from this index on has ever been used.
    pub rows_used: AtomicU32,
    /// One for each call that is under way. Further callers wait.
    pub slots: [Slot; SLOTS],
    /// The threads that wait for a signal, by their channels. Several channels may share a count.
    sleepers: [Sleepers; 64],
    answers: [Answers; 64],
    /// The IDs, so that the shim can end them in order if the server dies.
    pub rows: [Row; MAX_IDS],
}

/// Counts the threads that may be asleep, so that nobody pays for waking none.
///
/// A thread that is killed stays counted, which costs only needless wake-ups.
#[repr(transparent)]
pub struct Sleepers(AtomicU32);

/// One thread that is counted among [`Sleepers`].
pub struct Sleeping<'a>(&'a Sleepers);

impl Sleepers {
    /// Counts the calling thread. It must look at what it waits for after this, and before it sleeps.
    pub fn enter(&self) -> Sleeping<'_> {
        self.0.fetch_add(1, SeqCst);
        Sleeping(self)
    }

    /// If this gives `false`, any thread that comes to sleep will see what has been done so far.
    pub fn are_any(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) != 0
    }
}

impl Drop for Sleeping<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

/// A 64-bit number, which not every processor can store at once.
#[repr(C)]
pub struct Wide([AtomicU32; 2]);

impl Wide {
    /// Reads both halves.
    pub fn get(&self) -> u64 {
        u64::from(self.0[0].load(Relaxed)) << 32 | u64::from(self.0[1].load(Relaxed))
    }

    /// Writes both halves.
    pub fn set(&self, value: u64) {
        self.0[0].store((value >> 32) as u32, Relaxed);
        self.0[1].store(value as u32, Relaxed);
    }
}

/// What the device would write to a command's response address.
#[derive(Clone, Copy)]
pub struct Response {
    words: [[u8; 4]; MAX_RESPONSE / 4],
    len: usize,
}

impl Response {
    /// Keeps as much of `bytes` as fits.
    pub fn new(bytes: &[u8]) -> Self {
        let mut response =
            Self { words: [[0; 4]; MAX_RESPONSE / 4], len: bytes.len().min(MAX_RESPONSE) };
        response.words.as_flattened_mut()[..response.len].copy_from_slice(&bytes[..response.len]);
        response
    }

    /// The bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.words.as_flattened()[..self.len]
    }
}

#[repr(C)]
struct SharedResponse {
    len: AtomicU32,
    words: [AtomicU32; MAX_RESPONSE / 4],
}

impl SharedResponse {
    fn set(&self, response: &Response) {
        self.len.store(response.len as u32, Relaxed);
        let used = &response.words[..response.len.div_ceil(4)];
        for (word, bytes) in self.words.iter().zip(used) {
            word.store(u32::from_ne_bytes(*bytes), Relaxed);
        }
    }

    fn get(&self) -> Response {
        let mut response = Response::new(&[]);
        response.len = (self.len.load(Relaxed) as usize).min(MAX_RESPONSE);
        let used = &self.words[..response.len.div_ceil(4)];
        for (bytes, word) in response.words.iter_mut().zip(used) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        response
    }
}

/// The server's answer to a request.
#[derive(Clone, Copy)]
pub struct Reply {
    /// The response, or why the command failed.
    pub result: Result<Response, Errno>,
    /// If no event waits any more, the number of the last signal, which the caller is to take off
    /// the channel. Otherwise 0.
    pub stale_signal: u64,
}

/// The place of one reply.
#[repr(C)]
pub struct Slot {
    /// The process that is using it, or 0.
    pub owner: AtomicU32,
    /// Counts its uses.
    pub turn: AtomicU32,
    /// The turn that the reply is for. Callers sleep on this word.
    pub answered: AtomicU32,
    /// The threads that sleep on that word.
    pub sleepers: Sleepers,
    errno: AtomicU32,
    stale_signal: Wide,
    response: SharedResponse,
}

impl Slot {
    /// The reply for `turn`, once it is there.
    pub fn reply(&self, turn: u32) -> Option<Reply> {
        (self.answered.load(Acquire) == turn).then(|| Reply {
            result: match self.errno.load(Relaxed) {
                0 => Ok(self.response.get()),
                errno => Err(errno as Errno),
            },
            stale_signal: self.stale_signal.get(),
        })
    }
}

/// One ID.
#[repr(C)]
pub struct Row {
    /// One of [`Row::FREE`], [`Row::LIVE`] and [`Row::TOLD`].
    pub state: AtomicU32,
    /// The server's name for the ID.
    pub id: AtomicU32,
    /// How many of its events the program has taken.
    pub events_taken: AtomicU32,
    /// Its channel.
    pub channel: Wide,
    /// The program's name for it, or 0 for a request that is not accepted yet.
    pub uid: Wide,
}

impl Row {
    /// The row holds no ID.
    pub const FREE: u32 = 0;
    /// The ID exists.
    pub const LIVE: u32 = 1;
    /// The server has died, and the ID has had the event that says so.
    pub const TOLD: u32 = 2;
}

/// A query about an ID: its command, and the option or QP state that it names.
pub type Question = [u32; 2];

/// What the queries that usually follow an event would give now.
#[repr(C)]
struct Answers {
    /// Odd while the server is writing.
    version: AtomicU32,
    channel: Wide,
    id: AtomicU32,
    count: AtomicU32,
    each: [([AtomicU32; 2], SharedResponse); MAX_ANSWERS],
}

impl Area {
    /// Writes a reply, and gives the word on which to wake its caller, if that may be asleep.
    pub fn put_reply(&self, Ticket { slot, turn }: Ticket, reply: &Reply) -> Option<&AtomicU32> {
        let slot = self.slots.get(slot as usize).filter(|slot| slot.turn.load(Acquire) == turn)?;
        if let Ok(response) = &reply.result {
            slot.response.set(response);
        }
        slot.errno.store(reply.result.err().unwrap_or(0) as u32, Relaxed);
        slot.stale_signal.set(reply.stale_signal);
        slot.answered.store(turn, Release);
        slot.sleepers.are_any().then_some(&slot.answered)
    }

    /// The threads that wait for a signal on `channel`.
    pub fn sleepers_on(&self, channel: ChannelKey) -> &Sleepers {
        &self.sleepers[channel as usize % self.sleepers.len()]
    }

    fn answers_of(&self, id: u32) -> &Answers {
        &self.answers[id as usize % self.answers.len()]
    }

    /// Replaces what is known of an ID. Answers for another may be lost, and are then asked for.
    pub fn set_answers(&self, channel: ChannelKey, id: u32, answers: &[(Question, Response)]) {
        let place = self.answers_of(id);
        if answers.is_empty() && (place.id.load(Relaxed) != id || place.count.load(Relaxed) == 0) {
            return;
        }
        let version = place.version.load(Relaxed) | 1;
        place.version.store(version, Relaxed);
        fence(Release);
        place.channel.set(channel);
        place.id.store(id, Relaxed);
        place.count.store(answers.len() as u32, Relaxed);
        for ((asked, shared), (question, response)) in place.each.iter().zip(answers) {
            for (word, value) in asked.iter().zip(question) {
                word.store(*value, Relaxed);
            }
            shared.set(response);
        }
        place.version.store(version.wrapping_add(1), Release);
    }

    /// The response to a query, if the server has left it here.
    pub fn answer(&self, channel: ChannelKey, id: u32, question: Question) -> Option<Response> {
        let place = self.answers_of(id);
        let version = place.version.load(Acquire);
        let is_ours = version.is_multiple_of(2)
            && (place.channel.get(), place.id.load(Relaxed)) == (channel, id);
        let mut each = place.each.iter().take(place.count.load(Relaxed) as usize);
        let found = each
            .find(|(asked, _)| is_ours && asked.each_ref().map(|it| it.load(Relaxed)) == question);
        let response = found?.1.get();
        fence(Acquire);
        (place.version.load(Relaxed) == version).then_some(response)
    }
}
