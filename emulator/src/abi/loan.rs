//! The terms on which the process that posts to a QP may carry its messages itself.
//!
//! The server opens a loan while the QP and its peer are idle, and can close it at any time. A thread
//! that is then in the middle of a message may have been stopped, so the server cannot simply wait
//! for it. Instead the thread touches the peer's memory only through a system call whose arguments
//! lie here, and the server can blank those. A stopped thread is never inside that call.
#![allow(missing_docs, reason = "most fields are described in groups")]

use super::word::{Layout, Word};
use super::work::{COMPLETION_LEN, MAX_SGES};

/// The parts of one side of a copy: the SGEs, a tail that is split off, and a completion.
pub const MAX_PARTS: usize = MAX_SGES + 2;

const OPEN: u64 = 1;
const BUSY: u64 = 2;
const OWES_COMPLETION: u64 = 4;

#[repr(C)]
pub struct Loan {
    /// The flags above, and in the upper half the thread that is busy.
    state: Word,
    pub terms: Terms,
    /// What has been carried since the loan was opened.
    pub packets: Word,
    pub messages: Word,
    pub bytes: Word,
    /// How many of the messages were SENDs, and how many took a receive.
    pub sends_and_receives: [Word; 2],
    /// The error with which the system has forbidden the copy, or 0.
    pub forbidden: Word,
    /// The completion of the peer's receive, which the copy takes from here.
    pub completion: [Word; COMPLETION_LEN / 8],
    /// Whether that completion's sender has asked for an event.
    pub is_solicited: Word,
    /// The arguments of the copy, each as the `struct iovec` of a 64-bit machine.
    pub local: [[Word; 2]; MAX_PARTS],
    pub remote: [[Word; 2]; MAX_PARTS],
}

// SAFETY: it has C's layout, and each field consists of words.
#[allow(unsafe_code, reason = "it lies in shared memory")]
unsafe impl Layout for Loan {}

/// What the server says of the two QPs. It writes these only while the loan is closed and not busy.
#[repr(C)]
pub struct Terms {
    pub own: End,
    pub peer: End,
    /// The number of the file that has the peer's queues.
    pub peer_file: Word,
    /// The place of the peer's receive queue, and the domain of the receives' keys.
    pub receives: Word,
    pub receives_domain: Word,
    /// What the peer allows, as `ibv_access_flags`.
    pub access: Word,
    pub signals_all: Word,
    pub mtu: Word,
}

#[repr(C)]
pub struct End {
    pub qpn: Word,
    pub domain: Word,
    /// The place of the CQ that this end's completions go to.
    pub cq: Word,
}

/// Why a thread cannot have a loan.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unavailable {
    Closed,
    /// Another thread is using it.
    Busy,
}

impl Loan {
    /// A loan is new once this many of its first words are 0.
    pub const COUNTED: usize = std::mem::offset_of!(Self, completion) / size_of::<Word>();

    /// For the server: lends the QP on the terms that it has written.
    pub fn open(&self) {
        for count in
            [&self.packets, &self.messages, &self.bytes].into_iter().chain(&self.sends_and_receives)
        {
            count.put(0);
        }
        self.state.publish(OPEN);
    }

    /// Lets no further message begin, and no further part of a long one.
    pub fn close(&self) {
        let _ = self.state.update(|state| Some(state & !OPEN));
    }

    pub fn is_open(&self) -> bool {
        self.state.get() & OPEN != 0
    }

    /// The thread that is using the loan.
    pub fn borrower(&self) -> Option<u32> {
        let state = self.state.get();
        (state & BUSY != 0).then_some((state >> 32) as u32)
    }

    /// Whether the oldest request has been carried and counted, but is still in the ring.
    pub fn owes_completion(&self) -> bool {
        self.state.get() & OWES_COMPLETION != 0
    }

    /// For the server, once the loan is closed: makes a copy that has not begun move nothing.
    pub fn revoke(&self) {
        // The kernel reads the parts in order, so it sees a prefix of the message at most.
        for [_, len] in self.local.iter().rev() {
            len.swap(0);
        }
    }

    /// For a thread that posts: takes the loan for itself.
    pub fn take(&self, thread: u32) -> Result<(), Unavailable> {
        let taken = OPEN | BUSY | u64::from(thread) << 32;
        match self.state.update(|state| (state == OPEN).then_some(taken)) {
            Ok(_) => Ok(()),
            Err(state) if state & OPEN != 0 => Err(Unavailable::Busy),
            Err(_) => Err(Unavailable::Closed),
        }
    }

    /// Gives the loan back, and says whether it was still open. With a completion owed, it stays
    /// closed until the server has made that.
    pub fn give_back(&self, owes_completion: bool) -> bool {
        let left = |state| Some(if owes_completion { OWES_COMPLETION } else { state & OPEN });
        self.state.update(left).is_ok_and(|state| state & OPEN != 0)
    }
}
