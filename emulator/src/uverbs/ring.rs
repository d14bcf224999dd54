//! The rings that the provider maps: a header, and a power of two of slots, of which one stays empty.
//!
//! The program can write all of a ring, so its sizes and our own index are kept here, and the
//! program's index is masked.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::abi::MapInfo;
use super::allowance::{Allowances, Charge};
use crate::shared_memory::{SharedWords, sealed_file};

/// The file is sparse, and no part of it is used twice, since the program may still have it mapped.
const FILE_LEN: u64 = 1 << 56;
/// The words of `rxe_queue_buf`.
const LOG2_SLOT_LEN: usize = 0;
const INDEX_MASK: usize = 1;
const PRODUCER: usize = 32;
const CONSUMER: usize = 64;
const SLOTS: usize = 96;

/// The rings of one context.
pub(super) struct RingFile {
    file: Rc<File>,
    used: u64,
    allowances: Allowances,
    _descriptor: Charge,
}

impl RingFile {
    pub(super) fn new(allowances: &Allowances) -> io::Result<Self> {
        let _descriptor = allowances.descriptors.take(1)?;
        Ok(Self {
            file: sealed_file("rdma-cep rings", FILE_LEN)?.into(),
            used: 0,
            allowances: allowances.clone(),
            _descriptor,
        })
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    /// A ring with room for at least `capacity` entries of `entry_len` bytes.
    pub(super) fn ring(&mut self, capacity: u32, entry_len: usize) -> Result<Ring> {
        let (slots, slot_len) = ((capacity + 1).next_power_of_two(), entry_len.next_power_of_two());
        let len = (slot_len.checked_mul(slots as usize).ok_or(Errno::NOMEM)? + SLOTS * 4)
            .next_multiple_of(rustix::param::page_size());
        let _charges =
            [self.allowances.rings.take(1)?, self.allowances.ring_sizes.take(len >> 10)?];
        let end =
            Some(self.used + len as u64).filter(|end| *end <= FILE_LEN).ok_or(Errno::NOMEM)?;
        let memory = SharedWords::new(&self.file, std::mem::replace(&mut self.used, end), len)
            .or(Err(Errno::NOMEM))?;
        memory.get()[LOG2_SLOT_LEN].store(slot_len.ilog2(), Relaxed);
        memory.get()[INDEX_MASK].store(slots - 1, Relaxed);
        Ok(Ring { memory, mask: slots - 1, slot_words: slot_len / 4, index: 0, _charges })
    }
}

/// We either produce its entries or consume them.
pub(super) struct Ring {
    memory: SharedWords,
    mask: u32,
    slot_words: usize,
    index: u32,
    _charges: [Charge; 2],
}

impl Ring {
    pub(super) fn capacity(&self) -> u32 {
        self.mask
    }

    pub(super) fn map_info(&self) -> MapInfo {
        MapInfo {
            offset: self.memory.offset,
            len: size_of_val(self.memory.get()) as u32,
            reserved: 0,
        }
    }

    fn slot(&self, index: u32) -> &[AtomicU32] {
        &self.memory.get()[SLOTS + (index & self.mask) as usize * self.slot_words..]
            [..self.slot_words]
    }

    fn load(&self, index: u32) -> Vec<u8> {
        self.slot(index).iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect()
    }

    fn store(&self, index: u32, entry: &[u8]) {
        for (word, bytes) in self.slot(index).iter().zip(entry.as_chunks().0) {
            word.store(u32::from_ne_bytes(*bytes), Relaxed);
        }
    }

    /// As the consumer: how many entries the program has posted.
    pub(super) fn posted(&self) -> u32 {
        self.memory.get()[PRODUCER].load(Acquire).wrapping_sub(self.index) & self.mask
    }

    /// As the consumer: a copy of the entry that has `skipped` others before it.
    pub(super) fn peek(&self, skipped: u32) -> Option<Vec<u8>> {
        (skipped < self.posted()).then(|| self.load(self.index + skipped))
    }

    /// As the consumer: gives the oldest `count` slots back.
    pub(super) fn release(&mut self, count: u32) {
        self.index = (self.index + count) & self.mask;
        self.memory.get()[CONSUMER].store(self.index, Release);
    }

    /// As the consumer: a new ring takes over the entries of `old`.
    pub(super) fn inherit_posted(&mut self, old: &Self) -> Result<()> {
        let count = Some(old.posted()).filter(|count| *count <= self.mask).ok_or(Errno::INVAL)?;
        (0..count).for_each(|at| self.store(at, &old.load(old.index + at)));
        self.memory.get()[PRODUCER].store(count, Release);
        Ok(())
    }

    /// As the producer: how many entries the program has not taken.
    fn untaken(&self) -> u32 {
        self.index.wrapping_sub(self.memory.get()[CONSUMER].load(Acquire)) & self.mask
    }

    /// As the producer: adds an entry, unless the ring is full.
    pub(super) fn push(&mut self, entry: &(impl IntoBytes + zerocopy::Immutable + ?Sized)) -> bool {
        let has_room = self.untaken() < self.mask;
        if has_room {
            self.store(self.index, entry.as_bytes());
            self.index = (self.index + 1) & self.mask;
            self.memory.get()[PRODUCER].store(self.index, Release);
        }
        has_room
    }

    /// As the producer: a new ring takes over the entries of `old`.
    pub(super) fn inherit_untaken(&mut self, old: &Self) -> Result<()> {
        let fits = (1..=old.untaken())
            .rev()
            .all(|back| self.push(&old.load(old.index.wrapping_sub(back))[..]));
        fits.then_some(()).ok_or(Errno::INVAL)
    }
}
