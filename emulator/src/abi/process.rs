//! The page on which a process that uses the verbs device shows itself to the server and to its peers.

use super::word::{Layout, Word, halves};

/// Memory is counted in blocks of this many bytes.
const BLOCK: u64 = 1 << 16;
/// Blocks this many apart share a count.
const COUNTS: usize = 1 << 14;
/// In a robust futex: the kernel has seen its owner end.
const OWNER_DIED: u32 = 1 << 30;

/// All zeros is its first state.
#[repr(C)]
pub struct ProcessPage {
    /// A robust `pthread_mutex_t`, which one of the process's threads holds for good. The kernel marks
    /// it before the process's ID can come to mean other memory, through an exit or an `exec`.
    pub life: [Word; 8],
    /// The process's ID, if it is willing to take part in the direct path.
    pub pid: Word,
    /// The inode of its PID namespace.
    pub namespace: Word,
    /// Set by the server if the process does take part.
    pub is_joined: Word,
    /// How many regions the process has.
    pub regions: Word,
    /// How many regions it has ever registered. Each region's serial is this count before it.
    pub registrations: Word,
    unused: [Word; 3],
    /// How many regions touch each block. Only the unmapping of a block that has one is worth a call.
    counts: [Word; COUNTS],
}

// SAFETY: it has C's layout, and each field consists of words.
#[allow(unsafe_code, reason = "it lies in shared memory")]
unsafe impl Layout for ProcessPage {}

impl ProcessPage {
    /// Whether [`pid`](Self::pid) still means this process's memory.
    pub fn is_alive(&self) -> bool {
        let [futex, _] = halves(self.life[0].get());
        futex != 0 && futex & OWNER_DIED == 0
    }

    fn counts_of(&self, start: u64, len: u64) -> impl Iterator<Item = &Word> {
        let blocks = start / BLOCK..start.saturating_add(len).div_ceil(BLOCK);
        blocks.take(COUNTS).map(|block| &self.counts[block as usize % COUNTS])
    }

    /// For the server: counts one region more, or one less.
    pub fn count_region(&self, start: u64, len: u64, change: i64) {
        for count in self.counts_of(start, len).chain([&self.regions]) {
            let _ = count.update(|old| Some(old.wrapping_add_signed(change)));
        }
    }

    /// `false` if no region touches the range.
    pub fn may_have_region(&self, start: u64, len: u64) -> bool {
        self.regions.get() != 0 && self.counts_of(start, len).any(|count| count.get() != 0)
    }
}
