//! The queues that the rxe provider maps: a header, and a power of two of slots, of which one stays empty.
//!
//! The provider leaves most of the header unused, and we keep some words of our own there. In
//! particular each 32-bit index has 32 bits beside it, which tell who holds the index and how the CQ
//! is armed. So one step can both move an index and let go of it.

use super::loan::Loan;
use super::word::{Layout, Word, halves, joined};

/// Where a ring is in its context's file, and its shape. It fits a word, and is never 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Place(pub u64);

impl Place {
    /// `offset` is a multiple of 4,096, and the two others are powers of two.
    pub fn new(offset: u64, slots: u32, slot_len: usize) -> Self {
        Self(offset << 4 | u64::from(slots.ilog2()) << 8 | u64::from(slot_len.ilog2()))
    }

    /// The ring's first byte.
    pub fn offset(self) -> u64 {
        self.0 >> 16 << 12
    }

    fn slots(self) -> u32 {
        1 << ((self.0 >> 8) % 32)
    }

    fn slot_len(self) -> u64 {
        1 << (self.0 % 16)
    }

    /// How many bytes the ring takes, with the [`Loan`] that follows its slots.
    pub fn size(self) -> u64 {
        (size_of::<Header>() + size_of::<Loan>()) as u64 + u64::from(self.slots()) * self.slot_len()
    }

    /// The first byte after the ring.
    pub fn end(self) -> u64 {
        self.offset() + self.size()
    }
}

/// `rxe_queue_buf`.
#[repr(C)]
pub struct Header {
    shape: Word,
    /// Of a CQ under `--strict`: how often the program has polled it.
    pub polls: Word,
    /// Of a shared receive queue: fewer receives than this raise an event.
    pub limit: Word,
    /// Of a CQ or a send queue: the address of its object in the program.
    pub name: Word,
    /// Of a send queue: its QP.
    pub qp: QpRecord,
    unused: [Word; 8],
    /// The slot that is written next.
    pub producer: Index,
    unused_beside_producer: [Word; 15],
    /// The slot that is read next.
    pub consumer: Index,
    unused_beside_consumer: [Word; 15],
}

// SAFETY: it has C's layout, and each field consists of words.
#[allow(unsafe_code, reason = "it lies in shared memory")]
unsafe impl Layout for Header {}

const _: () = assert!(size_of::<Header>() == 384);

/// What the shim needs to know of a QP, to flush it if the server dies.
#[repr(C)]
pub struct QpRecord {
    /// Its number.
    pub qpn: Word,
    /// The [`Place`] of its receive queue, or 0 if that is shared.
    pub receives: Word,
    /// The handle of its send CQ.
    pub send_cq: Word,
    /// The handle of its receive CQ.
    pub receive_cq: Word,
}

/// Which completion raises the next event on a CQ's channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arming {
    /// No completion does.
    None,
    /// One that has failed does, or one whose sender asked for an event.
    Solicited,
    /// Any completion does.
    Any,
}

impl Arming {
    /// What `ibv_req_notify_cq` asks for.
    pub fn requested(solicited_only: u32) -> Self {
        if solicited_only == 0 { Self::Any } else { Self::Solicited }
    }

    /// The least arming that a completion sets off.
    pub fn needed_by(is_urgent: bool) -> Self {
        if is_urgent { Self::Solicited } else { Self::Any }
    }
}

/// Who holds an index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// The server, or the shim once the server has died.
    Server,
    /// The process that carries this QP's work, for the QP's own send CQ.
    Requester(u32),
    /// The same, for the receive queue and the CQ of the QP's peer.
    Sender(u32),
}

/// The value of an [`Index`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mark {
    /// The provider's index, which a reader must mask.
    pub position: u32,
    /// Who may move it.
    pub holder: Option<Holder>,
    /// How the CQ is armed.
    pub arming: Arming,
    /// Whether the arming has been set off, and the server has yet to raise the event.
    pub owes_event: bool,
}

impl Mark {
    fn decode(word: u64) -> Self {
        let [position, tag] = halves(word);
        let holder = match tag >> 3 & 3 {
            0 => None,
            1 => Some(Holder::Server),
            2 => Some(Holder::Requester(tag >> 8)),
            _ => Some(Holder::Sender(tag >> 8)),
        };
        let arming = [Arming::None, Arming::Solicited, Arming::Any, Arming::Any][tag as usize & 3];
        Self { position, holder, arming, owes_event: tag & 4 != 0 }
    }

    fn encode(self) -> u64 {
        let holder = match self.holder {
            None => 0,
            Some(Holder::Server) => 1 << 3,
            Some(Holder::Requester(qpn)) => qpn << 8 | 2 << 3,
            Some(Holder::Sender(qpn)) => qpn << 8 | 3 << 3,
        };
        joined([self.position, holder | u32::from(self.owes_event) << 2 | self.arming as u32])
    }
}

/// One end of a ring.
#[repr(transparent)]
pub struct Index(Word);

impl Index {
    /// The value now.
    pub fn mark(&self) -> Mark {
        Mark::decode(self.0.get())
    }

    /// Sets an index that nobody else writes.
    pub fn set(&self, position: u32) {
        self.0.publish(joined([position, 0]));
    }

    /// Changes the value in one step, unless `change` gives `None`. Either way it gives the old value.
    pub fn update(&self, change: impl Fn(Mark) -> Option<Mark>) -> Result<Mark, Mark> {
        let result = self.0.update(|word| change(Mark::decode(word)).map(Mark::encode));
        result.map(Mark::decode).map_err(Mark::decode)
    }

    /// Takes the index for `holder`, or says who has it.
    pub fn hold(&self, holder: Holder) -> Result<(), Holder> {
        let take =
            |mark: Mark| mark.holder.is_none().then_some(Mark { holder: Some(holder), ..mark });
        self.update(take).map(drop).map_err(|mark| mark.holder.unwrap_or(holder))
    }

    /// Lets go of the index where it is. Gives `false` if `holder` did not have it.
    pub fn release(&self, holder: Holder) -> bool {
        self.update(|mark| (mark.holder == Some(holder)).then_some(Mark { holder: None, ..mark }))
            .is_ok()
    }

    /// Arms a CQ, as a program does by writing to a register of an adapter.
    ///
    /// The program must either find a completion when it polls after arming, or get an event for it.
    /// So this fails while a completion is being added, and also while an earlier event is owed.
    pub fn arm(&self, arming: Arming) -> bool {
        let is_free = |mark: Mark| mark.holder.is_none() && !mark.owes_event;
        self.update(|mark| {
            is_free(mark).then_some(Mark { arming: mark.arming.max(arming), ..mark })
        })
        .is_ok()
    }

    /// Gives `true` once for each event that is owed.
    pub fn take_event(&self) -> bool {
        self.update(|mark| mark.owes_event.then_some(Mark { owes_event: false, ..mark })).is_ok()
    }
}

/// A view of one ring. Its shape does not come from its own header, which the program can change.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    /// The indexes, and our own words.
    pub header: &'a Header,
    /// For a send queue, the terms of the direct path.
    pub loan: &'a Loan,
    slots: &'a [Word],
    slot_words: usize,
    mask: u32,
    /// How many slots are kept from the program, by showing it a consumer that lags.
    withheld: u32,
}

impl<'a> Ring<'a> {
    /// The ring at `place`, if that is within `file`.
    pub fn at(file: &'a [Word], place: Place) -> Option<Self> {
        let words =
            file.get(usize::try_from(place.offset() / 8).ok()?..).filter(|_| place.0 != 0)?;
        let (header, slot_words) = (Header::over(words)?, place.slot_len() as usize / 8);
        let len = slot_words.checked_mul(place.slots() as usize)?;
        let (slots, rest) = words[Header::WORDS..].split_at_checked(len)?;
        Some(Self {
            header,
            loan: Loan::over(rest)?,
            slots,
            slot_words,
            mask: place.slots() - 1,
            withheld: 0,
        })
    }

    /// The same work queue, which is full for the program once it holds `capacity` entries.
    pub fn limited_to(self, capacity: u32) -> Self {
        Self { withheld: self.mask.saturating_sub(capacity), ..self }
    }

    /// Writes the header of a ring whose memory is all zeros.
    pub fn initialize(self) {
        self.header.shape.put(joined([(self.slot_words * 8).ilog2(), self.mask]));
        self.header.consumer.set(self.withheld.wrapping_neg() & self.mask);
    }

    fn oldest(self) -> u32 {
        self.header.consumer.mark().position.wrapping_add(self.withheld)
    }

    /// How many entries the ring holds.
    pub fn count(self) -> u32 {
        self.header.producer.mark().position.wrapping_sub(self.oldest()) & self.mask
    }

    /// Whether no entry can be added.
    pub fn is_full(self) -> bool {
        self.count() >= self.mask - self.withheld
    }

    /// The slot at `position`.
    pub fn slot(self, position: u32) -> &'a [Word] {
        &self.slots[(position & self.mask) as usize * self.slot_words..][..self.slot_words]
    }

    /// The entry that has `skipped` older ones before it.
    pub fn peek(self, skipped: u32) -> Option<&'a [Word]> {
        (skipped < self.count()).then(|| self.slot(self.oldest().wrapping_add(skipped)))
    }

    /// The slot that the next entry goes to.
    pub fn next_slot(self) -> &'a [Word] {
        self.slot(self.header.producer.mark().position)
    }

    /// Gives the oldest `count` slots back, in a ring that has no other consumer.
    pub fn discard(self, count: u32) {
        let consumer = &self.header.consumer;
        consumer.set(consumer.mark().position.wrapping_add(count) & self.mask);
    }

    /// Gives the oldest slot back, and lets go of the consumer. It fails unless `holder` has that.
    pub fn consume(self, holder: Holder) -> bool {
        self.header.consumer.update(|mark| self.advanced(mark, holder)).is_ok()
    }

    /// Publishes the [next slot](Self::next_slot) of a CQ, and lets go of the producer. It fails unless
    /// `holder` has that. The result says whether an event is owed.
    pub fn produce(self, holder: Holder, sets_off: Arming) -> Option<bool> {
        let change = |mark: Mark| {
            let fires = mark.arming >= sets_off;
            let arming = if fires { Arming::None } else { mark.arming };
            Some(Mark {
                arming,
                owes_event: mark.owes_event || fires,
                ..self.advanced(mark, holder)?
            })
        };
        let old = self.header.producer.update(change).ok()?;
        Some(old.owes_event || old.arming >= sets_off)
    }

    /// Writes `entry` to the next slot of a CQ, and does as [`produce`](Self::produce) does.
    pub fn push(self, holder: Holder, entry: &[u64], sets_off: Arming) -> Option<bool> {
        for (word, value) in self.next_slot().iter().zip(entry) {
            word.put(*value);
        }
        self.produce(holder, sets_off)
    }

    fn advanced(self, mark: Mark, holder: Holder) -> Option<Mark> {
        let position = mark.position.wrapping_add(1) & self.mask;
        (mark.holder == Some(holder)).then_some(Mark { position, holder: None, ..mark })
    }
}
