//! The files of the server and of peers that this process has mapped.
//!
//! These are only caches. A file that is missing, as after `exec`, is fetched through a channel.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use crate::abi::area::Area;
use crate::abi::codes::Errno;
use crate::abi::codes::errno::{EINVAL, ENOMEM};
use crate::abi::word::Word;
use crate::sys;

/// In `Entry::users`: one thread is replacing the entry's file.
const CHANGING: u32 = 1 << 31;
/// A file is in one of this many entries, from the one that its number gives.
const CHOICES: usize = 64;

static AREAS: [Entry; CHOICES] = [const { Entry::new() }; CHOICES];
static OF_PEERS: [Entry; 2048] = [const { Entry::new() }; 2048];

struct Entry {
    /// How many calls are using the file. It is replaced only while there are none.
    users: AtomicU32,
    number: AtomicU64,
    start: AtomicPtr<Word>,
    /// The number of words, or 0 if the entry is empty.
    len: AtomicUsize,
}

/// Keeps a file mapped.
pub(crate) struct Mapped(&'static Entry);

/// The same, for a file that is an area.
pub(crate) struct MappedArea(Mapped);

impl Entry {
    const fn new() -> Self {
        Self {
            users: AtomicU32::new(0),
            number: AtomicU64::new(0),
            start: AtomicPtr::new(std::ptr::null_mut()),
            len: AtomicUsize::new(0),
        }
    }

    fn holds(&self, number: u64, len: u64) -> bool {
        self.number.load(Relaxed) == number && self.len.load(Relaxed) as u64 * 8 >= len
    }

    /// `None` if the entry is empty, or is being replaced.
    fn enter(&'static self) -> Option<Mapped> {
        self.users
            .fetch_update(Acquire, Relaxed, |users| (users < CHANGING).then_some(users + 1))
            .ok()?;
        Some(Mapped(self)).filter(|_| self.len.load(Relaxed) > 0)
    }

    /// The entry's words.
    ///
    /// # Safety
    /// It is not empty, and is not replaced while they are used.
    unsafe fn words(&self) -> &[Word] {
        // SAFETY: the caller promises it.
        unsafe { std::slice::from_raw_parts(self.start.load(Relaxed), self.len.load(Relaxed)) }
    }
}

/// At least `len` bytes of the file `number`. `fetch` is asked for its descriptor if it is not mapped yet.
fn get(
    table: &'static [Entry],
    (number, len): (u64, u64),
    has_ended: impl Fn(Mapped) -> bool,
    fetch: impl FnOnce() -> Result<OwnedFd, Errno>,
) -> Result<Mapped, Errno> {
    let entries = || {
        (0..CHOICES).map(|step| &table[(number as usize).wrapping_add(step) & (table.len() - 1)])
    };
    let mut known = entries().filter(|entry| entry.holds(number, len));
    if let Some(mapped) = known.find_map(|entry| entry.enter().filter(|_| entry.holds(number, len)))
    {
        return Ok(mapped);
    }
    let file = fetch()?;
    let file_len = Some(sys::status_of(file.as_raw_fd())?.len())
        .filter(|whole| *whole >= len)
        .ok_or(EINVAL)?;
    // Taking an ended file's place first means that opening and closing channels leaks nothing.
    let ended = entries().filter(|entry| entry.enter().is_some_and(&has_ended));
    let mut choices =
        ended.chain(entries().filter(|entry| entry.len.load(Relaxed) == 0)).chain(entries());
    let entry = choices
        .find(|entry| entry.users.compare_exchange(0, CHANGING, AcqRel, Relaxed).is_ok())
        .ok_or(ENOMEM)?;
    let mapped = sys::map_shared(file.as_raw_fd(), file_len).map(|words| {
        if entry.len.load(Relaxed) > 0 {
            // SAFETY: the old file has no user, and can gain none while the entry is changing.
            unsafe { sys::unmap(entry.words()) };
        }
        entry.number.store(number, Relaxed);
        entry.start.store(words.as_ptr().cast_mut(), Relaxed);
        entry.len.store(words.len(), Relaxed);
    });
    entry.users.store(mapped.is_ok().into(), Release);
    mapped.map(|()| Mapped(entry))
}

impl Mapped {
    /// A peer's rings, or its page.
    pub(crate) fn of_peer(
        number: u64,
        len: u64,
        fetch: impl FnOnce() -> Result<OwnedFd, Errno>,
    ) -> Result<Self, Errno> {
        get(&OF_PEERS, (number, len), |_| false, fetch)
    }
}

impl AsRef<[Word]> for Mapped {
    fn as_ref(&self) -> &[Word] {
        // SAFETY: the file stays mapped while it has a user.
        unsafe { self.0.words() }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Release);
    }
}

impl MappedArea {
    pub(crate) fn of(
        number: u64,
        fetch: impl FnOnce() -> Result<OwnedFd, Errno>,
    ) -> Result<Self, Errno> {
        let has_ended = |mapped| Self(mapped).get().has_ended.load(Relaxed) != 0;
        get(&AREAS, (number, size_of::<Area>() as u64), has_ended, fetch).map(Self)
    }

    pub(crate) fn get(&self) -> &Area {
        // SAFETY: the mapping has the size of an area, and any bytes are a valid one.
        unsafe { &*self.0.as_ref().as_ptr().cast() }
    }
}
