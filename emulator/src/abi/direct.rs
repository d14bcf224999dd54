//! The direct path: the process that posts a request carries it to the peer itself, in one copy.
//!
//! It does only what succeeds. Anything else, such as a missing receive, a bad key or a full CQ, stays
//! in the ring for the server, so that each error has one implementation.
//!
//! A message that takes a receive holds the peer's receive queue, and then the peer's CQ. It is
//! delivered at the moment that it consumes the receive. The server takes both indexes back from a
//! thread that has stopped, and can tell from them on which side of that moment the thread is.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::codes::Errno;
use super::codes::errno::{ENOSYS, EPERM};
use super::directory::Directory;
use super::loan::{Loan, MAX_PARTS, Unavailable};
use super::process::ProcessPage;
use super::ring::{Arming, Holder, Index, Place, Ring};
use super::word::{Layout, Word};
use super::work::{self, COMPLETION_LEN, Completion, MAX_SGES, Payload, Sge, flag, opcode};

/// The most bytes of one system call, which bounds how long the server waits for a loan.
const CHUNK: u64 = 1 << 18;
/// The longest message.
const MAX_MESSAGE: u64 = 1 << 30;
/// Programs poll a message's last bytes, so these are copied after all the others.
pub const TAIL: u64 = 8;
/// How often a thread pauses for another before it leaves its work to the server.
const PATIENCE: u32 = 256;

/// Of `enum ibv_access_flags`.
const LOCAL_WRITE: u64 = 1;
const REMOTE_WRITE: u64 = 2;
const REMOTE_READ: u64 = 4;

/// Which way a copy goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// `process_vm_writev`.
    ToPeer,
    /// `process_vm_readv`.
    FromPeer,
}

/// What the direct path needs of the process that it runs in.
pub trait Process {
    /// Keeps a file mapped.
    type Mapped: AsRef<[Word]>;

    /// The number of this process's page.
    fn number(&self) -> u64;
    /// The calling thread's ID.
    fn thread(&self) -> u32;
    /// Maps at least `len` bytes of the peer's rings, or of a page.
    fn map(&self, number: u64, len: u64) -> Option<Self::Mapped>;
    /// Copies between the parts, which it must pass to the kernel where they are. Gives the length copied.
    fn copy(&self, pid: u64, direction: Direction, parts: [&[[Word; 2]]; 2]) -> Result<u64, Errno>;
    /// Lets another thread run.
    fn pause(&self);
}

/// What is left to do after [`carry`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Carried {
    /// The server must look at the QP.
    pub needs_server: bool,
    /// The server must raise an event for a CQ.
    pub owes_event: bool,
}

/// Carries the requests that wait in `sends`, a ring of `file`, for as long as each succeeds.
pub fn carry(file: &[Word], sends: Ring<'_>, process: &impl Process) -> Carried {
    let loan = sends.loan;
    let take = || match loan.take(process.thread()) {
        Err(Unavailable::Busy) => None,
        result => Some(result.is_ok()),
    };
    if patiently(process, take) != Some(true) {
        return Carried { needs_server: true, owes_event: false };
    }
    let mut progress = Progress::default();
    let is_done = carry_all(file, sends, process, &mut progress).is_some();
    // The server may have passed this QP over while it was busy.
    let was_recalled = !loan.give_back(progress.owes_completion);
    Carried { needs_server: !is_done || was_recalled, owes_event: progress.owes_event }
}

#[derive(Default)]
struct Progress {
    owes_completion: bool,
    owes_event: bool,
}

fn patiently<T>(process: &impl Process, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    (0..PATIENCE).find_map(|_| {
        let result = attempt();
        if result.is_none() {
            process.pause();
        }
        result
    })
}

fn carry_all(
    file: &[Word],
    sends: Ring<'_>,
    process: &impl Process,
    progress: &mut Progress,
) -> Option<()> {
    let (loan, terms) = (sends.loan, &sends.loan.terms);
    let places = [&terms.receives, &terms.peer.cq].map(|place| Place(place.get()));
    let peer_file = process.map(terms.peer_file.get(), places[0].end().max(places[1].end()))?;
    let peer_file = peer_file.as_ref();
    let carrier = Carrier {
        process,
        loan,
        own: Directory::over(file)?,
        peer: Directory::over(peer_file)?,
        peer_file,
        receives: Ring::at(peer_file, places[0])?,
        peer_cq: Ring::at(peer_file, places[1])?,
        qpn: terms.own.qpn.get() as u32,
    };
    let own_cq = Ring::at(file, Place(terms.own.cq.get()))?;
    while let Some(slot) = sends.peek(0) {
        let send = work::Send::read(slot).filter(|_| loan.is_open())?;
        let (len, owes_event) = carrier.transfer(&send)?;
        progress.owes_event |= owes_event;
        loan.packets.count(len.div_ceil(terms.mtu.get().max(1)).max(1));
        loan.messages.count(1);
        loan.bytes.count(len);
        let opcode = match send.opcode {
            opcode::READ => Completion::OF_READ,
            opcode::SEND | opcode::SEND_WITH_IMMEDIATE => Completion::OF_SEND,
            _ => Completion::OF_WRITE,
        };
        loan.sends_and_receives[0].count((opcode == Completion::OF_SEND).into());
        loan.sends_and_receives[1].count(send.takes_receive().into());
        if send.flags & flag::SIGNALED == 0 && terms.signals_all.get() == 0 {
            sends.discard(1);
            continue;
        }
        let holder = Holder::Requester(carrier.qpn);
        progress.owes_completion = true;
        let held = carrier.hold(&own_cq.header.producer, holder).filter(|_| !own_cq.is_full())?;
        progress.owes_completion = false;
        // The slot is free by the time that the program sees the completion.
        sends.discard(1);
        let entry = Completion {
            id: send.id,
            opcode,
            len: len as u32,
            qpn: carrier.qpn,
            ..Completion::default()
        };
        progress.owes_event |= own_cq.push(holder, &entry.words(), Arming::Any) == Some(true);
        held.forget();
    }
    Some(())
}

/// The pieces of memory that hold a message, in one process.
struct Pieces {
    list: [(u64, u64); MAX_SGES],
    count: usize,
    len: u64,
    /// The number of the process's page, unless there is no piece.
    process: Option<u64>,
}

impl Pieces {
    fn new() -> Self {
        Self { list: [(0, 0); MAX_SGES], count: 0, len: 0, process: None }
    }

    fn push(&mut self, (process, address): (u64, u64), len: u64) -> Option<()> {
        *self.list.get_mut(self.count)? = (address, len);
        (self.count, self.len) = (self.count + 1, self.len + len);
        (*self.process.get_or_insert(process) == process).then_some(())
    }

    /// Adds the first `limit` bytes of `sges`, if their regions allow it.
    fn resolve(
        &mut self,
        (directory, domain): (&Directory, &Word),
        sges: impl Iterator<Item = Sge>,
        needs: u64,
        limit: u64,
    ) -> Option<()> {
        for sge in sges {
            let len = u64::from(sge.len).min(limit - self.len);
            if len > 0 {
                self.push(
                    directory.locate(domain.get(), Sge { len: len as u32, ..sge }, needs)?,
                    len,
                )?;
            }
        }
        Some(())
    }

    /// Gives `stage` the address and length of each piece of the bytes from `start` to `end`.
    fn slice(&self, start: u64, end: u64, stage: &mut Stage<'_>) {
        let mut at = 0;
        for &(address, len) in &self.list[..self.count] {
            let (from, to) = (start.max(at), end.min(at + len));
            if from < to {
                stage.push(address.wrapping_add(from - at), to - from);
            }
            at += len;
        }
    }
}

/// One side's arguments for a copy.
struct Stage<'a> {
    parts: &'a [[Word; 2]; MAX_PARTS],
    count: usize,
}

impl<'a> Stage<'a> {
    fn push(&mut self, address: u64, len: u64) {
        self.parts[self.count][0].put(address);
        self.parts[self.count][1].put(len);
        self.count += 1;
    }

    fn used(&self) -> &'a [[Word; 2]] {
        &self.parts[..self.count]
    }
}

/// An index that is let go where it is when this is dropped.
struct Held<'a>(&'a Index, Holder);

impl Held<'_> {
    /// The index has been moved, which has let go of it.
    fn forget(self) {
        std::mem::forget(self);
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.release(self.1);
    }
}

struct Carrier<'a, P> {
    process: &'a P,
    loan: &'a Loan,
    own: &'a Directory,
    peer: &'a Directory,
    peer_file: &'a [Word],
    receives: Ring<'a>,
    peer_cq: Ring<'a>,
    qpn: u32,
}

impl<'a, P: Process> Carrier<'a, P> {
    /// Takes an index. A closed loan takes none, since the server may have given its memory away.
    fn hold(&self, index: &'a Index, holder: Holder) -> Option<Held<'a>> {
        let attempt = || match self.loan.is_open() {
            true => index.hold(holder).ok().map(|()| Some(Held(index, holder))),
            false => Some(None),
        };
        patiently(self.process, attempt)?.filter(|_| self.loan.is_open())
    }

    /// Moves one message. Gives its length, and whether the peer's CQ is owed an event.
    fn transfer(&self, send: &work::Send<'_>) -> Option<(u64, bool)> {
        let terms = &self.loan.terms;
        let (needs, direction) = match send.opcode {
            opcode::SEND | opcode::SEND_WITH_IMMEDIATE => (0, Direction::ToPeer),
            opcode::WRITE | opcode::WRITE_WITH_IMMEDIATE => (REMOTE_WRITE, Direction::ToPeer),
            opcode::READ => (REMOTE_READ, Direction::FromPeer),
            _ => return None,
        };
        let (mut local, mut remote) = (Pieces::new(), Pieces::new());
        match (send.payload?, direction) {
            (Payload::Inline(_, 0), _) => {}
            (Payload::Inline(words, len), Direction::ToPeer) => {
                local.push((self.process.number(), words[0].address()), len.into())?;
            }
            (Payload::Inline(..), Direction::FromPeer) => return None,
            (Payload::Registered(sges), _) => {
                let needs = if direction == Direction::FromPeer { LOCAL_WRITE } else { 0 };
                local.resolve((self.own, &terms.own.domain), sges.iter(), needs, u64::MAX)?;
            }
        }
        let is_ours = local.process.is_none_or(|it| it == self.process.number());
        if !is_ours || local.len > MAX_MESSAGE || terms.access.get() & needs != needs {
            return None;
        }
        if needs != 0 {
            let (address, key) = send.remote();
            let target = std::iter::once(Sge { address, len: local.len as u32, key });
            remote.resolve((self.peer, &terms.peer.domain), target, needs, local.len)?;
        }
        if send.takes_receive() {
            return Some((local.len, self.deliver(send, &local, &mut remote)?));
        }
        for start in (0..local.len).step_by(CHUNK as usize) {
            self.copy(direction, [&local, &remote], start, None)?;
        }
        Some((local.len, false))
    }

    /// Moves a message that takes a receive. `remote` is where a WRITE goes.
    fn deliver(&self, send: &work::Send<'_>, local: &Pieces, remote: &mut Pieces) -> Option<bool> {
        let (terms, holder) = (&self.loan.terms, Holder::Sender(self.qpn));
        let held_receives = self.hold(&self.receives.header.consumer, holder)?;
        let receive = work::Receive::read(self.receives.peek(0)?)?;
        if u64::from(self.receives.count()) <= self.receives.header.limit.get() {
            return None;
        }
        let is_send = send.opcode != opcode::WRITE_WITH_IMMEDIATE;
        if is_send {
            let domain = (self.peer, &terms.receives_domain);
            remote.resolve(domain, receive.sges.iter(), LOCAL_WRITE, local.len)?;
        }
        let mapper = self.peer.mapped_by.get();
        if remote.len < local.len || *remote.process.get_or_insert(mapper) != mapper {
            return None;
        }
        let last_chunk = local.len.saturating_sub(1) / CHUNK * CHUNK;
        for start in (0..last_chunk).step_by(CHUNK as usize) {
            self.copy(Direction::ToPeer, [local, remote], start, None)?;
        }

        let has_immediate = send.opcode != opcode::SEND;
        let entry = Completion {
            id: receive.id,
            opcode: if is_send { Completion::OF_RECEIVE } else { Completion::OF_RECEIVED_WRITE },
            len: local.len as u32,
            extra: if has_immediate { send.extra } else { 0 },
            qpn: terms.peer.qpn.get() as u32,
            flags: if has_immediate { Completion::WITH_IMMEDIATE } else { 0 },
            ..Completion::default()
        };
        for (word, value) in self.loan.completion.iter().zip(entry.words()) {
            word.put(value);
        }
        let sets_off = Arming::needed_by(send.flags & flag::SOLICITED != 0);
        self.loan.is_solicited.put((sets_off == Arming::Solicited).into());
        let held_cq =
            self.hold(&self.peer_cq.header.producer, holder).filter(|_| !self.peer_cq.is_full())?;
        // A store of ours could come long after the server has given the slot to another, so the
        // entry goes with the copy, through the peer's own mapping.
        let offset =
            self.peer_cq.next_slot().first()?.address() - self.peer_file.first()?.address();
        let is_mapped = offset + COMPLETION_LEN as u64 <= self.peer.mapped_len.get();
        let slot = is_mapped.then(|| self.peer.mapped_at.get().wrapping_add(offset))?;
        self.copy(Direction::ToPeer, [local, remote], last_chunk, Some(slot))?;

        self.receives.consume(holder).then_some(())?;
        // If this fails, the server has published the entry for us.
        let owes_event = self.peer_cq.produce(holder, sets_off) == Some(true);
        held_cq.forget();
        held_receives.forget();
        Some(owes_event)
    }

    /// Copies the chunk from `start` on, and then the loan's completion to `slot`.
    fn copy(
        &self,
        direction: Direction,
        [local, remote]: [&Pieces; 2],
        start: u64,
        slot: Option<u64>,
    ) -> Option<()> {
        let page = self.process.map(remote.process?, size_of::<ProcessPage>() as u64)?;
        let page = ProcessPage::over(page.as_ref())?;
        let mut ours = Stage { parts: &self.loan.local, count: 0 };
        let mut theirs = Stage { parts: &self.loan.remote, count: 0 };
        let end = local.len.min(start + CHUNK);
        let tail = end.saturating_sub(TAIL).max(start);
        local.slice(start, tail, &mut ours);
        local.slice(tail, end, &mut ours);
        remote.slice(start, end, &mut theirs);
        let mut len = end - start;
        if let Some(slot) = slot {
            ours.push(self.loan.completion[0].address(), COMPLETION_LEN as u64);
            theirs.push(slot, COMPLETION_LEN as u64);
            len += COMPLETION_LEN as u64;
        }
        // Either we see that the loan is closed, or the server blanks these parts and not earlier ones.
        fence(SeqCst);
        if !self.loan.is_open() || !page.is_alive() {
            return None;
        }
        let copied = self.process.copy(page.pid.get(), direction, [ours.used(), theirs.used()]);
        if let Err(errno @ (EPERM | ENOSYS)) = copied {
            self.loan.forbidden.put(errno as u64);
        }
        (copied == Ok(len)).then_some(())
    }
}
