//! The shared areas that this process has mapped.
//!
//! This is only a cache. An area that is missing, as after `exec`, is fetched through its channel.

use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use crate::protocol::Errno;
use crate::protocol::area::Area;
use crate::sys::{self, ENOMEM};

/// In `Entry::users`: one thread is replacing the entry's area.
const CHANGING: u32 = 1 << 31;

static ENTRIES: [Entry; 64] = [const { Entry::new() }; 64];

struct Entry {
    /// How many calls are using the area. It is replaced only while there are none.
    users: AtomicU32,
    number: [AtomicU32; 2],
    area: AtomicPtr<Area>,
}

/// Keeps an area mapped.
pub(crate) struct Mapped(&'static Entry);

fn halves(number: u64) -> [u32; 2] {
    [(number >> 32) as u32, number as u32]
}

impl Entry {
    const fn new() -> Self {
        let number = [AtomicU32::new(0), AtomicU32::new(0)];
        Self { users: AtomicU32::new(0), number, area: AtomicPtr::new(std::ptr::null_mut()) }
    }

    fn holds(&self, number: u64) -> bool {
        self.number.each_ref().map(|half| half.load(Relaxed)) == halves(number)
    }

    /// `None` if the entry is empty, or is being replaced.
    fn enter(&'static self) -> Option<Mapped> {
        self.users
            .fetch_update(Acquire, Relaxed, |users| (users < CHANGING).then_some(users + 1))
            .ok()?;
        Some(Mapped(self)).filter(|_| !self.area.load(Relaxed).is_null())
    }
}

impl Mapped {
    /// The area `number`. `fetch` is asked for its descriptor if it is not mapped yet.
    pub(crate) fn get(
        number: u64,
        fetch: impl FnOnce() -> Result<OwnedFd, Errno>,
    ) -> Result<Self, Errno> {
        let mut known = ENTRIES.iter().filter(|entry| entry.holds(number));
        if let Some(mapped) = known.find_map(|entry| entry.enter().filter(|_| entry.holds(number)))
        {
            return Ok(mapped);
        }
        let memory = fetch()?;
        // Taking an ended area's place first means that opening and closing channels leaks nothing.
        let has_ended = |entry: &&'static Entry| {
            entry.enter().is_some_and(|it| it.has_ended.load(Relaxed) != 0)
        };
        let is_empty = |entry: &&Entry| entry.area.load(Relaxed).is_null();
        let mut choices =
            ENTRIES.iter().filter(has_ended).chain(ENTRIES.iter().filter(is_empty)).chain(&ENTRIES);
        let entry = choices
            .find(|entry| entry.users.compare_exchange(0, CHANGING, AcqRel, Relaxed).is_ok());
        let entry = entry.ok_or(ENOMEM)?;
        let mapped = sys::map_shared::<Area>(&memory).map(|area| {
            entry
                .number
                .iter()
                .zip(halves(number))
                .for_each(|(half, value)| half.store(value, Relaxed));
            // SAFETY: the old area has no user, and can gain none while the entry is changing.
            unsafe { sys::unmap(entry.area.swap(area, Relaxed)) };
        });
        entry.users.store(mapped.is_ok().into(), Release);
        mapped.map(|()| Self(entry))
    }
}

impl Deref for Mapped {
    type Target = Area;

    fn deref(&self) -> &Area {
        // SAFETY: the area stays mapped while it has a user, and any bytes are a valid one.
        unsafe { &*self.0.area.load(Relaxed) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Release);
    }
}
