//! This process's page, and showing the server its memory.

use std::ffi::{c_int, c_ulong};
use std::fs;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use crate::abi::codes::Errno;
use crate::abi::codes::errno::EACCES;
use crate::abi::process::ProcessPage;
use crate::abi::protocol::Request;
use crate::abi::word::{Layout, Word};
use crate::channel::Channel;
use crate::{settings, sockets, sys};

const PR_GET_DUMPABLE: c_int = 3;
const PR_SET_DUMPABLE: c_int = 4;
const PR_SET_PTRACER: c_int = 0x5961_6d61;

unsafe extern "C" {
    fn pthread_mutexattr_init(attributes: &mut u64) -> c_int;
    fn pthread_mutexattr_setrobust(attributes: &mut u64, is_robust: c_int) -> c_int;
    fn pthread_mutex_init(mutex: *const Word, attributes: &u64) -> c_int;
    fn pthread_mutex_trylock(mutex: *const Word) -> c_int;
    fn pthread_mutex_consistent(mutex: *const Word) -> c_int;
}

/// A page is never unmapped, since the kernel has its mutex on a list.
pub(crate) struct Own {
    pub(crate) page: &'static ProcessPage,
    pub(crate) number: u64,
    /// The page's file, or -1 once the program has closed that.
    fd: AtomicI32,
}

static OWN: AtomicPtr<Own> = AtomicPtr::new(ptr::null_mut());

/// `None` until this process has opened a verbs device, or registered memory in its parent's.
pub(crate) fn own() -> Option<&'static Own> {
    // SAFETY: it is null, or has been leaked.
    unsafe { OWN.load(Acquire).as_ref() }
}

/// In the child of a `fork`: the page is the parent's.
pub(crate) fn forget_page() {
    if let Some(fd @ 0..) = own().map(|own| own.fd.swap(-1, Relaxed)) {
        sys::close_own(fd);
    }
    OWN.store(ptr::null_mut(), Relaxed);
}

/// Whether the page's file is among these descriptors.
pub(crate) fn keeps(fds: &RangeInclusive<RawFd>) -> bool {
    own().is_some_and(|own| fds.contains(&own.fd.load(Relaxed)))
}

/// These descriptors are about to be closed.
pub(crate) fn forget(fds: &RangeInclusive<RawFd>) {
    if let Some(own) = own().filter(|_| keeps(fds) && !sys::is_stranger()) {
        own.fd.store(-1, Relaxed);
    }
}

fn control(option: c_int, value: c_ulong) -> c_int {
    // SAFETY: the options that are used here take one number.
    unsafe { sys::prctl(option, value, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong) }
}

impl Own {
    fn get_or_make() -> Result<&'static Self, Errno> {
        let old = OWN.load(Acquire);
        if let Some(own) = own().filter(|own| own.fd.load(Relaxed) >= 0) {
            return Ok(own);
        }
        let file = sys::sealed_file(c"rdma-cep process", size_of::<ProcessPage>())?;
        let number = file.metadata().map_err(sys::errno_of)?.ino();
        let page =
            ProcessPage::over(sys::map_shared(file.as_raw_fd(), size_of::<ProcessPage>() as u64)?)
                .expect("it has that size");
        // valgrind would not see the bytes that a peer reads or writes.
        if control(PR_GET_DUMPABLE, 0) == 1 && !settings::get().is_under_valgrind {
            let mut attributes = 0;
            // SAFETY: the attributes and the page have room for the C library's structures.
            unsafe {
                pthread_mutexattr_init(&mut attributes);
                pthread_mutexattr_setrobust(&mut attributes, 1);
                pthread_mutex_init(page.life.as_ptr(), &attributes);
            }
            page.namespace
                .put(fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()));
            page.pid.publish(sys::process_id().into());
        }
        let made =
            Box::leak(Box::new(Self { page, number, fd: sys::put_aside(file.into()).into() }));
        if OWN.compare_exchange(old, made, AcqRel, Acquire).is_err() {
            sys::close_own(made.fd.load(Relaxed));
        }
        Ok(own().expect("one thread or another has made it"))
    }

    pub(crate) fn is_joined(&self) -> bool {
        self.page.is_joined.get() != 0
    }

    /// Makes this thread vouch that the process lives, unless another does.
    pub(crate) fn keep_alive(&self) {
        if self.is_joined() && !self.page.is_alive() {
            // SAFETY: a page that has joined has its mutex set up.
            unsafe {
                if pthread_mutex_trylock(self.page.life.as_ptr()) != 0 {
                    pthread_mutex_consistent(self.page.life.as_ptr());
                }
            }
        }
    }
}

/// The file through which the server reaches this process's regions.
fn open_memory(is_needed: bool) -> Result<OwnedFd, Errno> {
    // The process's own file is empty once the first thread has ended.
    let path = if fs::read_link("/proc/self/exe").is_ok() {
        c"/proc/self/mem"
    } else {
        c"/proc/thread-self/mem"
    };
    let open = || sys::open(path, sys::O_RDWR);
    match open() {
        // After `setuid` the file belongs to root, unless the process can be dumped.
        Err(EACCES) if is_needed && control(PR_GET_DUMPABLE, 0) != 1 => {
            control(PR_SET_DUMPABLE, 1);
            let opened = open();
            control(PR_SET_DUMPABLE, 0);
            opened
        }
        opened => opened,
    }
}

/// Gives the server of `channel` this process's memory. That is all of it, so the server must be of our
/// own user or of root.
pub(crate) fn attach(channel: Channel, is_needed: bool) -> Result<&'static Own, Errno> {
    sys::undisturbed(|| {
        let server = sockets::trusted_peer(channel.fd).ok_or(EACCES)?;
        let (memory, own) = (open_memory(is_needed)?, Own::get_or_make()?);
        // SAFETY: the number is only passed to the kernel, which checks it.
        let page = unsafe { BorrowedFd::borrow_raw(own.fd.load(Relaxed).max(0)) };
        channel.with_caller(&[memory.as_fd(), page], |caller| caller.call(Request::Attach))?;
        if own.is_joined() {
            // Under Yama, this lets the server's other descendants copy to us.
            control(PR_SET_PTRACER, server.into());
            own.keep_alive();
        }
        Ok(own)
    })
}
