//! What the verbs device needs of the system: a program's memory, the file of its queues, the pipes of
//! its events, and the states of its threads. Each is a trait, with a real form and a fake one.

#[cfg(any(test, feature = "fuzzing"))]
pub mod fake;
pub(crate) mod pipe;
pub(crate) mod process;
pub(crate) mod shared;
pub(crate) mod system;

use std::io;
use std::rc::Rc;

use crate::abi::process::ProcessPage;
use crate::abi::word::Word;
use crate::refusal::Result;

/// The memory of one process.
pub trait Memory {
    /// Gives all `len` bytes at `address`.
    fn read(&self, address: u64, len: usize) -> io::Result<Vec<u8>>;

    /// Stores `bytes` at `address`. The last few show only after all the others.
    fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()>;

    /// The page on which the process shows itself.
    fn page(&self) -> &ProcessPage;

    /// The number by which the shim knows that page.
    fn number(&self) -> u64;

    /// The process's ID.
    fn pid(&self) -> i32;

    /// How many bytes Linux would let the process pin, if it has a limit.
    fn lock_limit(&self) -> Option<u64>;
}

/// Memory that is mapped.
pub type Mapping = Rc<dyn AsRef<[Word]>>;

/// The file that holds the queues of one context.
pub trait RingFile {
    /// The number by which the shim knows the file.
    fn number(&self) -> u64;

    /// Makes the file at least `len` bytes long, and maps all of it. Earlier mappings stay valid.
    fn grow(&self, len: u64) -> Result<Mapping>;

    /// Gives the memory of a range back to the system.
    fn discard(&self, offset: u64, len: u64);
}

/// Records of one size that a program reads, one for each event.
pub trait EventQueue {
    /// Adds a record, unless the queue is full or closed.
    fn push(&self, record: &[u8]) -> bool;

    /// Takes back all the records that the program has not read.
    fn take_unread(&self) -> Vec<u8>;

    /// Lets the program read what is there, and then gives it an error.
    fn close(&self);
}

/// What a thread of a program is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ThreadState {
    /// It may be inside a system call that copies.
    Running,
    /// It is stopped, or asleep.
    Halted,
    /// It has ended.
    Gone,
}

/// The rest of what the device needs.
pub trait System {
    /// A number that nobody can guess.
    fn random(&mut self) -> u32;

    /// The state of the thread with this ID.
    fn state_of(&mut self, thread: u32) -> ThreadState;

    /// Lets other threads run. After many `pauses` in a row, this takes a tenth of a millisecond.
    fn pause(&mut self, pauses: u32);
}
