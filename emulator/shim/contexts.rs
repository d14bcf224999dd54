//! The verbs devices that this process has open.
//!
//! The program's descriptor is the file of the context's rings, so the provider can map them by any
//! means, even a bare system call. The channel to the server is a second descriptor, which the shim
//! keeps to itself and closes with the first.

use std::ffi::c_int;
use std::ops::{Deref, RangeInclusive};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};
use std::{iter, ptr};

use crate::abi::codes::Errno;
use crate::abi::codes::errno::EMFILE;
use crate::abi::directory::Directory;
use crate::abi::protocol::{Deed, File, Request, Role};
use crate::abi::word::{Layout, Word};
use crate::channel::{self, Channel};
use crate::{process, sockets, sys};

/// In `Slot::state`, whose lower bits count the calls that are using the context.
const TAKEN: u32 = 1 << 31;
const OPEN: u32 = 1 << 30;

static SLOTS: [Slot; 4096] = [const { Slot::new() }; 4096];
/// No slot from this index on has ever been used.
static SLOTS_USED: AtomicUsize = AtomicUsize::new(0);

/// The modes of all the contexts that have been opened.
static MODES: AtomicU64 = AtomicU64::new(0);

pub(crate) fn modes() -> u64 {
    MODES.load(Relaxed)
}

struct Slot {
    state: AtomicU32,
    /// The program's descriptor and our own, or -1.
    fds: [AtomicI32; 2],
    context: AtomicPtr<Context>,
}

/// A mapping of the rings. Peers write through it, so it stays when the file grows and gets another.
struct View {
    words: &'static [Word],
    older: *mut View,
}

pub(crate) struct Context {
    pub(crate) fd: RawFd,
    pub(crate) channel: Channel,
    /// The descriptor of its asynchronous events.
    pub(crate) events: AtomicI32,
    /// Whether its polls are watched.
    pub(crate) is_watched: AtomicBool,
    /// The number of the page of the process that has attached itself last.
    attached: AtomicU64,
    newest: AtomicPtr<View>,
    growing: Mutex<()>,
}

/// Keeps a context from being torn down.
pub(crate) struct Entered(&'static Slot);

impl Slot {
    const fn new() -> Self {
        Self {
            state: AtomicU32::new(0),
            fds: [const { AtomicI32::new(0) }; 2],
            context: AtomicPtr::new(ptr::null_mut()),
        }
    }

    fn enter(&'static self) -> Option<Entered> {
        self.state
            .fetch_update(Acquire, Relaxed, |state| (state & OPEN != 0).then_some(state + 1))
            .ok()?;
        Some(Entered(self))
    }
}

fn slots() -> impl Iterator<Item = &'static Slot> {
    SLOTS[..SLOTS_USED.load(Acquire)].iter()
}

pub(crate) fn all() -> impl Iterator<Item = Entered> {
    slots().filter_map(Slot::enter)
}

/// The context whose descriptor the program has as `fd`.
pub(crate) fn find(fd: RawFd) -> Option<Entered> {
    slots()
        .filter(|slot| slot.fds[0].load(Relaxed) == fd)
        .filter_map(Slot::enter)
        .find(|context| context.fd == fd)
}

pub(crate) fn open(device: u8, flags: c_int) -> Result<RawFd, Errno> {
    let (socket, name) = channel::connect(Role::Verbs, device)?;
    let rings = Channel { fd: socket.as_raw_fd(), name }.fetch(File::Rings)?;
    let words = sys::map_shared(rings.as_raw_fd(), size_of::<Directory>() as u64)?;
    let is_free = |slot: &Slot| slot.state.compare_exchange(0, TAKEN, Acquire, Relaxed).is_ok();
    let Some(index) = SLOTS.iter().position(is_free) else {
        // SAFETY: nothing has used it.
        unsafe { sys::unmap(words) };
        return Err(EMFILE);
    };
    let context = Context {
        channel: Channel { fd: sys::put_aside(socket), name },
        fd: sys::hand_over(rings, flags),
        events: AtomicI32::new(-1),
        is_watched: AtomicBool::new(false),
        attached: AtomicU64::new(0),
        newest: Box::into_raw(Box::new(View { words, older: ptr::null_mut() })).into(),
        growing: Mutex::new(()),
    };
    // A process that cannot show its memory yet can still query the device.
    if let Ok(number) = context.attach(false) {
        context.directory().mapped_by.put(number);
    }
    context.follow_file();
    MODES.fetch_or(context.directory().modes.get(), Relaxed);
    let (slot, fd) = (&SLOTS[index], context.fd);
    slot.fds[0].store(fd, Relaxed);
    slot.fds[1].store(context.channel.fd, Relaxed);
    slot.context.store(Box::into_raw(context.into()), Relaxed);
    slot.state.store(TAKEN | OPEN, Release);
    SLOTS_USED.fetch_max(index + 1, Release);
    Ok(fd)
}

/// Whether `fd` is a channel that the shim keeps to itself.
pub(crate) fn keeps(fd: RawFd) -> bool {
    slots().any(|slot| slot.state.load(Acquire) & OPEN != 0 && slot.fds[1].load(Relaxed) == fd)
}

/// These descriptors are about to be closed, which ends each context that has one of them.
pub(crate) fn forget(fds: &RangeInclusive<RawFd>) {
    let is_hit = |slot: &&Slot| slot.fds.iter().any(|fd| fds.contains(&fd.load(Relaxed)));
    for context in slots()
        .filter(is_hit)
        .filter(|_| !sys::is_stranger())
        .filter_map(Slot::enter)
        .filter(|it| is_hit(&it.0))
    {
        let (slot, own) = (context.0, context.channel.fd);
        slot.state.fetch_and(!OPEN, AcqRel);
        drop(context);
        // Another thread may still be in a call. It must not close a number that is the program's again.
        if fds.contains(&own) {
            let _ = slot.fds[1].compare_exchange(own, -1, Relaxed, Relaxed);
        }
    }
}

/// In the child of a `fork`: the other threads' calls will never end.
pub(crate) fn forget_users() {
    for slot in slots().filter(|slot| slot.state.load(Relaxed) & OPEN != 0) {
        slot.state.store(TAKEN | OPEN, Relaxed);
    }
}

/// Tells each context in which this process may have regions, and waits until it has acted.
pub(crate) fn tell_all(number: u64, deed: Deed) {
    for context in all().filter(|context| context.attached.load(Relaxed) == number) {
        context.tell(deed);
    }
}

impl Context {
    /// As much of the file as is mapped.
    pub(crate) fn file(&self) -> &[Word] {
        // SAFETY: a view lasts as long as its context.
        unsafe { (*self.newest.load(Acquire)).words }
    }

    pub(crate) fn directory(&self) -> &Directory {
        Directory::over(self.file()).expect("the first view has this size")
    }

    fn is_mapped_for_peers(&self) -> bool {
        process::own().is_some_and(|own| own.number == self.directory().mapped_by.get())
    }

    /// Maps all of the file, if it has grown.
    pub(crate) fn follow_file(&self) {
        let directory = self.directory();
        let is_behind = || (size_of_val(self.file()) as u64) < directory.file_len.get();
        let Some(_growing) =
            is_behind().then(|| self.growing.lock().unwrap_or_else(PoisonError::into_inner))
        else {
            return;
        };
        if is_behind()
            && let Ok(words) =
                sys::keeping_errno(|| sys::map_shared(self.fd, directory.file_len.get()))
        {
            self.newest.store(
                Box::into_raw(Box::new(View { words, older: self.newest.load(Relaxed) })),
                Release,
            );
            if self.is_mapped_for_peers() {
                // A peer reads the length first, so it never has the new length with the old address.
                directory.mapped_at.put(words[0].address());
                directory.mapped_len.publish(size_of_val(words) as u64);
            }
        }
    }

    /// Lets this process register memory, and gives the number of its page.
    pub(crate) fn attach(&self, is_needed: bool) -> Result<u64, Errno> {
        let known = process::own().filter(|own| own.number == self.attached.load(Relaxed));
        let number = known.map_or_else(|| process::attach(self.channel, is_needed), Ok)?.number;
        self.attached.store(number, Relaxed);
        Ok(number)
    }

    /// Returns once the server has acted on `deed`, or has gone.
    pub(crate) fn tell(&self, deed: Deed) {
        let _ = self.channel.call(Request::Tell(deed));
    }

    /// Whether the server has died. All work is then flushed, as an adapter's driver does on a fatal error.
    pub(crate) fn has_lost_server(&self) -> bool {
        let is_lost = sockets::has_hung_up(self.channel.fd);
        if is_lost {
            self.directory().flush(self.file());
        }
        is_lost
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_mapped_for_peers() {
            self.directory().mapped_len.swap(0);
            self.tell(Deed::Leaves);
        }
        // SAFETY: each view was boxed, and the context has no user left.
        let take = |view: *mut View| (!view.is_null()).then(|| unsafe { Box::from_raw(view) });
        for view in iter::successors(take(*self.newest.get_mut()), |view| take(view.older)) {
            // SAFETY: the same, and no peer writes through it any more.
            unsafe { sys::unmap(view.words) };
        }
    }
}

impl Deref for Entered {
    type Target = Context;

    fn deref(&self) -> &Context {
        // SAFETY: the context stays while it has a user.
        unsafe { &*self.0.context.load(Relaxed) }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.0.state.fetch_sub(1, AcqRel) == TAKEN | 1 {
            // SAFETY: it was boxed, it has been closed, and this was its last user.
            sys::keeping_errno(|| drop(unsafe { Box::from_raw(self.0.context.load(Relaxed)) }));
            self.0.fds[0].store(-1, Relaxed);
            sys::close_own(self.0.fds[1].swap(-1, Relaxed));
            self.0.state.store(0, Release);
        }
    }
}
