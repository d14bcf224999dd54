//! A program that is only some memory, for tests and fuzzing.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::rc::Rc;

use super::{EventQueue, Mapping, Memory, RingFile, System, ThreadState};
use crate::abi::process::ProcessPage;
use crate::abi::word::{Layout, Word};
use crate::refusal::{Result, refusal};

fn zeros(words: usize) -> Vec<Word> {
    std::iter::repeat_with(Word::default).take(words).collect()
}

/// A process whose addresses begin at 0.
pub struct FakeMemory {
    /// All of its memory.
    pub bytes: RefCell<Vec<u8>>,
    /// The words of its page.
    pub page: Rc<Vec<Word>>,
    /// What it may pin.
    pub lock_limit: Cell<Option<u64>>,
    number: u64,
}

impl FakeMemory {
    /// A process of `len` zeros, whose ID and whose page's number are both `number`.
    pub fn new(number: u64, len: usize) -> Self {
        let page = zeros(ProcessPage::WORDS).into();
        Self { bytes: vec![0; len].into(), page, lock_limit: Cell::new(None), number }
    }

    fn range(&self, address: u64, len: usize) -> io::Result<Range<usize>> {
        let end =
            address.checked_add(len as u64).filter(|end| *end <= self.bytes.borrow().len() as u64);
        end.map(|end| address as usize..end as usize).ok_or(ErrorKind::UnexpectedEof.into())
    }
}

impl Memory for FakeMemory {
    fn read(&self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        self.range(address, len).map(|range| self.bytes.borrow()[range].to_vec())
    }

    fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.range(address, bytes.len())
            .map(|range| self.bytes.borrow_mut()[range].copy_from_slice(bytes))
    }

    fn page(&self) -> &ProcessPage {
        ProcessPage::over(&self.page).expect("it has the size of a page")
    }

    fn number(&self) -> u64 {
        self.number
    }

    fn pid(&self) -> i32 {
        self.number as i32
    }

    fn lock_limit(&self) -> Option<u64> {
        self.lock_limit.get()
    }
}

/// A file of rings that has all of its memory from the start.
pub struct FakeRings {
    /// The file.
    pub words: Rc<Vec<Word>>,
    number: u64,
}

impl FakeRings {
    /// A file that can grow to one MiB.
    pub fn new(number: u64) -> Self {
        Self { words: zeros(1 << 17).into(), number }
    }
}

struct Whole(Rc<Vec<Word>>);

impl AsRef<[Word]> for Whole {
    fn as_ref(&self) -> &[Word] {
        &self.0
    }
}

impl RingFile for FakeRings {
    fn number(&self) -> u64 {
        self.number
    }

    fn grow(&self, len: u64) -> Result<Mapping> {
        match len / 8 <= self.words.len() as u64 {
            true => Ok(Rc::new(Whole(Rc::clone(&self.words)))),
            false => Err(refusal!(NOMEM, "the fake file is full")),
        }
    }

    fn discard(&self, _: u64, _: u64) {}
}

/// The records that a program has not read.
#[derive(Default)]
pub struct FakeEvents(pub RefCell<Vec<u8>>);

impl EventQueue for FakeEvents {
    fn push(&self, record: &[u8]) -> bool {
        self.0.borrow_mut().extend(record);
        true
    }

    fn take_unread(&self) -> Vec<u8> {
        self.0.take()
    }

    fn close(&self) {}
}

/// A system with seeded numbers, all of whose threads are in one state.
pub struct FakeSystem {
    /// The source of keys.
    pub random: fastrand::Rng,
    /// The state of every thread.
    pub threads: Rc<Cell<ThreadState>>,
}

impl System for FakeSystem {
    fn random(&mut self) -> u32 {
        self.random.u32(..)
    }

    fn state_of(&mut self, _: u32) -> ThreadState {
        self.threads.get()
    }

    fn pause(&mut self, _: u32) {}
}
