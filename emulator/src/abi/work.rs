//! The entries of queues, as `rdma/rdma_user_rxe.h` lays them out. The program can write anything to
//! an entry at any time, so each field is read once.

use super::word::{Word, halves, joined};

/// The most SGEs of one entry.
pub const MAX_SGES: usize = 32;
/// The size of an SGE.
pub const SGE_LEN: usize = 16;
/// The size of `rxe_send_wqe`, which its SGEs or its inline data follow.
pub const SEND_LEN: usize = 208;
/// The size of `rxe_recv_wqe`, which its SGEs follow.
pub const RECEIVE_LEN: usize = 40;
/// The size of `ib_uverbs_wc`.
pub const COMPLETION_LEN: usize = 48;

/// `enum ibv_wr_opcode`.
#[allow(missing_docs, reason = "the names are those of verbs")]
pub mod opcode {
    pub const WRITE: u32 = 0;
    pub const WRITE_WITH_IMMEDIATE: u32 = 1;
    pub const SEND: u32 = 2;
    pub const SEND_WITH_IMMEDIATE: u32 = 3;
    pub const READ: u32 = 4;
    pub const COMPARE_SWAP: u32 = 5;
    pub const FETCH_ADD: u32 = 6;
    pub const INVALIDATE: u32 = 7;
    pub const BIND: u32 = 8;
    pub const SEND_WITH_INVALIDATE: u32 = 9;
    pub const ATOMIC_WRITE: u32 = 15;
}

/// `enum ibv_send_flags`.
#[allow(missing_docs, reason = "the names are those of verbs")]
pub mod flag {
    pub const FENCE: u32 = 1;
    pub const SIGNALED: u32 = 2;
    pub const SOLICITED: u32 = 4;
    pub const INLINE: u32 = 8;
    /// The provider takes only aligned atomics, so the shim puts an address's lowest three bits here.
    pub const MISALIGNMENT_SHIFT: u32 = 29;
}

/// `struct ibv_sge`.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the names are those of verbs")]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

/// A list of SGEs in a slot.
#[derive(Clone, Copy)]
pub struct Sges<'a>(&'a [Word]);

impl<'a> Sges<'a> {
    /// `None` if `count` SGEs do not fit in `words`.
    fn new(count: u32, words: &'a [Word]) -> Option<Self> {
        words.get(..count.checked_mul(2)? as usize).filter(|_| count as usize <= MAX_SGES).map(Self)
    }

    /// Reads each SGE.
    pub fn iter(self) -> impl Iterator<Item = Sge> + 'a {
        self.0.chunks_exact(2).map(|words| {
            let [len, key] = halves(words[1].get());
            Sge { address: words[0].get(), len, key }
        })
    }
}

/// A request's local bytes.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// This many bytes at the start of these words of the slot.
    Inline(&'a [Word], u32),
    /// Registered memory.
    Registered(Sges<'a>),
}

/// An entry of a send queue.
pub struct Send<'a> {
    /// The program's name for the request.
    pub id: u64,
    /// One of [`opcode`].
    pub opcode: u32,
    /// Some of [`flag`].
    pub flags: u32,
    /// The immediate data, or the key to invalidate.
    pub extra: u32,
    operands: &'a [Word],
    /// `None` if it does not fit the slot.
    pub payload: Option<Payload<'a>>,
}

impl<'a> Send<'a> {
    /// Reads a slot of a send queue.
    pub fn read(slot: &'a [Word]) -> Option<Self> {
        let (head, rest) = slot.split_at_checked(SEND_LEN / 8)?;
        let ([_, opcode], [flags, extra]) = (halves(head[1].get()), halves(head[2].get()));
        let ([len, _], [_, count]) = (halves(head[23].get()), halves(head[24].get()));
        // `ibv_wr_set_inline_data` and an atomic write leave data with no flag to say so.
        let payload = match flags & flag::INLINE != 0 || count == 0 {
            true => rest.get(..len.div_ceil(8) as usize).map(|words| Payload::Inline(words, len)),
            false => Sges::new(count, rest).map(Payload::Registered),
        };
        Some(Self { id: head[0].get(), opcode, flags, extra, operands: &head[3..11], payload })
    }

    /// Whether the message uses up one of the peer's receives.
    pub fn takes_receive(&self) -> bool {
        use opcode::*;
        matches!(
            self.opcode,
            SEND | SEND_WITH_IMMEDIATE | SEND_WITH_INVALIDATE | WRITE_WITH_IMMEDIATE
        )
    }

    /// The address and the key of a READ or a WRITE.
    pub fn remote(&self) -> (u64, u32) {
        (self.operands[0].get(), halves(self.operands[1].get())[0])
    }

    /// An atomic's address and key, what it compares or adds, and what it swaps in.
    pub fn atomic(&self) -> (u64, u32, u64, u64) {
        let [address, first, second, key] = self.operands();
        (address | u64::from(self.flags >> flag::MISALIGNMENT_SHIFT), halves(key)[0], first, second)
    }

    /// A binding's address and length, the keys of its region and window, and its new key and access.
    pub fn binding(&self) -> (u64, u64, [u32; 2], [u32; 2]) {
        let [address, len, keys, rest] = self.operands();
        (address, len, halves(keys), halves(rest))
    }

    /// A datagram's QP number and Q_Key, and the number of its address handle.
    pub fn destination(&self) -> ([u32; 2], u32) {
        (halves(self.operands[0].get()), halves(self.operands[1].get())[1])
    }

    /// What an older provider writes in place of an address handle's number: the port's word of
    /// `rxe_av`, and then `rxe_global_route`.
    pub fn address_vector(&self) -> [u64; 4] {
        std::array::from_fn(|index| self.operands[4 + index].get())
    }

    fn operands(&self) -> [u64; 4] {
        std::array::from_fn(|index| self.operands[index].get())
    }
}

/// An entry of a receive queue.
pub struct Receive<'a> {
    /// The program's name for the receive.
    pub id: u64,
    /// A list that does not fit its slot has room for nothing.
    pub sges: Sges<'a>,
}

impl<'a> Receive<'a> {
    /// Reads a slot of a receive queue.
    pub fn read(slot: &'a [Word]) -> Option<Self> {
        let (head, rest) = slot.split_at_checked(RECEIVE_LEN / 8)?;
        let [_, count] = halves(head[3].get());
        Some(Self { id: head[0].get(), sges: Sges::new(count, rest).unwrap_or(Sges(&[])) })
    }
}

/// `ib_uverbs_wc`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of verbs")]
pub struct Completion {
    pub id: u64,
    pub status: u32,
    pub opcode: u32,
    pub len: u32,
    /// The immediate data, or the key that was invalidated.
    pub extra: u32,
    pub qpn: u32,
    pub source_qpn: u32,
    pub flags: u32,
}

#[allow(missing_docs, reason = "the names are those of verbs")]
impl Completion {
    pub const FLUSHED: u32 = 5;

    pub const OF_SEND: u32 = 0;
    pub const OF_WRITE: u32 = 1;
    pub const OF_READ: u32 = 2;
    pub const OF_RECEIVE: u32 = 128;
    pub const OF_RECEIVED_WRITE: u32 = 129;

    pub const WITH_GRH: u32 = 1;
    pub const WITH_IMMEDIATE: u32 = 2;
    pub const WITH_INVALIDATE: u32 = 8;

    /// The entry as it lies in a ring. Its port is 1.
    pub fn words(&self) -> [u64; COMPLETION_LEN / 8] {
        [
            self.id,
            joined([self.status, self.opcode]),
            joined([0, self.len]),
            joined([self.extra, self.qpn]),
            joined([self.source_qpn, self.flags]),
            u64::from_ne_bytes([0, 0, 0, 0, 0, 0, 1, 0]),
        ]
    }
}
