//! Shared memory, a word at a time. Any value is allowed in any word, so the process at the other
//! end can mislead us, but cannot make us break Rust's rules.
#![allow(unsafe_code, reason = "it gives a type to shared memory")]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

/// Eight bytes that other processes can read and write at any time.
#[derive(Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    fn atomic(&self) -> &AtomicU64 {
        #[cfg(test)]
        schedule::step();
        &self.0
    }

    /// Reads the word, and sees all that was written before its value was published.
    pub fn get(&self) -> u64 {
        self.atomic().load(SeqCst)
    }

    /// Writes the word. Others may rely on the value only after a later write that publishes.
    pub fn put(&self, value: u64) {
        self.atomic().store(value, Relaxed);
    }

    /// Writes the word, after all earlier writes.
    pub fn publish(&self, value: u64) {
        self.atomic().store(value, Release);
    }

    /// Changes the word in one step, unless `change` gives `None`. Either way it gives the old value.
    /// No later read can pass a change.
    pub fn update(&self, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64> {
        self.atomic().fetch_update(SeqCst, SeqCst, change)
    }

    /// Writes the word, and gives its old value. No later read can pass the write.
    pub fn swap(&self, value: u64) -> u64 {
        self.atomic().swap(value, SeqCst)
    }

    /// Adds to a word that has only one writer at a time.
    pub fn count(&self, amount: u64) {
        self.put(self.get().wrapping_add(amount));
    }

    /// Where the word is in this process.
    pub fn address(&self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }
}

/// The two 32-bit fields of a word, in the order of their addresses.
pub fn halves(word: u64) -> [u32; 2] {
    let [low, high] = [word as u32, (word >> 32) as u32];
    if cfg!(target_endian = "little") { [low, high] } else { [high, low] }
}

/// The word that has these two fields.
pub fn joined([first, second]: [u32; 2]) -> u64 {
    let [low, high] =
        if cfg!(target_endian = "little") { [first, second] } else { [second, first] };
    u64::from(high) << 32 | u64::from(low)
}

/// A structure that can be laid over shared memory.
///
/// # Safety
/// It has C's layout, and consists only of [`Word`]s.
pub unsafe trait Layout: Sized {
    /// How many words it takes.
    const WORDS: usize = size_of::<Self>() / size_of::<Word>();

    /// The structure at the start of `words`, if they have room for it.
    fn over(words: &[Word]) -> Option<&Self> {
        // SAFETY: there are enough words, and the implementer promises that it is nothing else.
        words.get(..Self::WORDS).map(|words| unsafe { &*words.as_ptr().cast() })
    }
}

/// Lets a test's scheduler switch threads before each access to a word.
#[cfg(test)]
pub mod schedule {
    use std::cell::Cell;

    thread_local! {
        /// What to do before each access on this thread.
        pub static STEP: Cell<Option<fn()>> = const { Cell::new(None) };
    }

    /// While this lives, the thread is not switched.
    pub struct Unbroken(Option<fn()>);

    impl Unbroken {
        /// Begins such a stretch.
        #[allow(clippy::new_without_default, reason = "making one has an effect")]
        pub fn new() -> Self {
            Self(STEP.take())
        }
    }

    impl Drop for Unbroken {
        fn drop(&mut self) {
            STEP.set(self.0);
        }
    }

    pub(super) fn step() {
        if let Some(step) = STEP.get().filter(|_| !std::thread::panicking()) {
            step();
        }
    }
}
