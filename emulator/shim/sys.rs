//! The functions of the C library that the shim needs. `std`'s own would allocate, or lack them.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::fs::{File, Metadata};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use crate::abi::codes::Errno;
use crate::abi::codes::errno::*;
use crate::abi::word::Word;
use crate::call;
use crate::replacing::{errno, hidden, set_errno};

// These hold on every architecture that `build.rs` builds the shim for.
pub(crate) const O_RDWR: c_int = 2;
pub(crate) const O_NONBLOCK: c_int = 0o4000;
pub(crate) const O_CLOEXEC: c_int = 0o2000000;
const F_GETFD: c_int = 1;
const F_SETFD: c_int = 2;
const F_GETFL: c_int = 3;
const F_SETFL: c_int = 4;
const F_DUPFD_CLOEXEC: c_int = 1030;
const F_ADD_SEALS: c_int = 1033;
const PTHREAD_CANCEL_DISABLE: c_int = 1;

/// The shim's own descriptors begin here, above those that programs assign by number.
const FIRST_OWN_DESCRIPTOR: c_int = 40;

/// `iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Part(pub(crate) *const u8, pub(crate) usize);

unsafe extern "C" {
    pub(crate) safe fn pthread_self() -> usize;
    #[link_name = "getpagesize"]
    safe fn page_size_of_c() -> c_int;
    safe fn pthread_atfork(before: usize, in_parent: usize, in_child: extern "C" fn()) -> c_int;
    safe fn kill(pid: u32, signal: c_int) -> c_int;
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    fn memfd_create(name: *const c_char, flags: u32) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    pub(crate) fn prctl(option: c_int, ...) -> c_int;
}

/// Makes a system call that no other library sees.
///
/// # Safety
/// As for that call.
pub(crate) unsafe fn raw_call(
    number: isize,
    [a, b, c, d, e, f]: [usize; 6],
) -> Result<usize, Errno> {
    // SAFETY: the caller promises it.
    match unsafe {
        hidden!(syscall(isize, usize, usize, usize, usize, usize, usize) -> isize)(
            number, a, b, c, d, e, f,
        )
    } {
        -1 => Err(errno()),
        result => Ok(result as usize),
    }
}

pub(crate) fn checked(result: c_int) -> Result<c_int, Errno> {
    if result < 0 { Err(errno()) } else { Ok(result) }
}

/// # Safety
/// `result` is a new descriptor, or a failure.
pub(crate) unsafe fn owned(result: c_int) -> Result<OwnedFd, Errno> {
    // SAFETY: the caller promises it.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(crate) fn errno_of(error: std::io::Error) -> Errno {
    error.raw_os_error().unwrap_or(EIO)
}

/// A result as C has it: -1 and `errno` for a failure.
pub(crate) fn to_c<T: From<i8>>(result: Result<T, Errno>) -> T {
    result.unwrap_or_else(|errno| {
        set_errno(errno);
        T::from(-1)
    })
}

/// Runs `work`, and leaves `errno` as it was.
pub(crate) fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let (before, result) = (errno(), work());
    set_errno(before);
    result
}

/// The same, where no `pthread_cancel` can interrupt it.
pub(crate) fn undisturbed<T>(work: impl FnOnce() -> T) -> T {
    let mut state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let result = keeping_errno(work);
    pthread_setcancelstate(state, &mut 0);
    result
}

/// Sleeps as briefly as the kernel will, which lets a thread of any priority run.
pub(crate) fn nap() {
    undisturbed(|| std::thread::sleep(std::time::Duration::from_nanos(1)));
}

pub(crate) fn page_size() -> usize {
    page_size_of_c() as usize
}

static PROCESS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static THREAD: Cell<u32> = const { Cell::new(0) };
}

/// The ID of the process that this memory belongs to.
pub(crate) fn process_id() -> u32 {
    if PROCESS.load(Relaxed) == 0 {
        PROCESS.store(std::process::id(), Relaxed);
    }
    PROCESS.load(Relaxed)
}

/// Whether the caller is a child of `vfork` or of a bare `clone`, which has our tables but not our
/// descriptors, or not our memory.
pub(crate) fn is_stranger() -> bool {
    process_id() != std::process::id()
}

pub(crate) fn thread_id() -> u32 {
    if THREAD.get() == 0 {
        // SAFETY: this call takes nothing.
        THREAD.set(unsafe { raw_call(call::GETTID, [0; 6]) }.unwrap_or(0) as u32);
    }
    THREAD.get()
}

pub(crate) fn forget_ids() {
    PROCESS.store(std::process::id(), Relaxed);
    THREAD.set(0);
}

pub(crate) fn after_fork(in_child: extern "C" fn()) {
    process_id();
    pthread_atfork(0, 0, in_child);
}

pub(crate) fn open(path: &CStr, flags: c_int) -> Result<OwnedFd, Errno> {
    // SAFETY: the path is a C string, and the descriptor is new.
    unsafe {
        owned(hidden!(open64(*const c_char, c_int) -> c_int)(path.as_ptr(), flags | O_CLOEXEC))
    }
}

pub(crate) fn exists(path: &CStr) -> bool {
    // SAFETY: the path is a C string.
    unsafe { hidden!(access(*const c_char, c_int) -> c_int)(path.as_ptr(), 0) == 0 }
}

/// Closes one of the shim's own descriptors, which `close` would refuse.
pub(crate) fn close_own(fd: RawFd) {
    // SAFETY: the kernel checks the number.
    let _ = keeping_errno(|| unsafe { raw_call(call::CLOSE, [fd as usize, 0, 0, 0, 0, 0]) });
}

/// Moves a descriptor that the shim keeps out of the program's way, if there is room.
pub(crate) fn put_aside(fd: OwnedFd) -> RawFd {
    // SAFETY: this command takes a number, and gives a new descriptor.
    unsafe { owned(fcntl(fd.as_raw_fd(), F_DUPFD_CLOEXEC, FIRST_OWN_DESCRIPTOR)) }
        .unwrap_or(fd)
        .into_raw_fd()
}

pub(crate) fn status_of(fd: RawFd) -> Result<Metadata, Errno> {
    // SAFETY: the number is only passed to the kernel, which checks it.
    let file = (fd >= 0).then(|| ManuallyDrop::new(unsafe { File::from_raw_fd(fd) }));
    file.ok_or(EBADF)?.metadata().map_err(errno_of)
}

/// A file in memory of `len` zeros, which cannot shrink.
pub(crate) fn sealed_file(name: &CStr, len: usize) -> Result<File, Errno> {
    const CLOEXEC_AND_SEALABLE: u32 = 3;
    const SEAL_SHRINK: c_int = 2;
    // SAFETY: the name is a C string, and the descriptor is new.
    let file = File::from(unsafe { owned(memfd_create(name.as_ptr(), CLOEXEC_AND_SEALABLE)) }?);
    file.set_len(len as u64).map_err(errno_of)?;
    // SAFETY: this command takes a number.
    checked(unsafe { fcntl(file.as_raw_fd(), F_ADD_SEALS, SEAL_SHRINK) }).and(Ok(file))
}

/// Gives a descriptor, which is blocking and closes on `exec`, the `flags` of an `open`.
pub(crate) fn hand_over(fd: OwnedFd, flags: c_int) -> RawFd {
    // SAFETY: these commands take a number.
    unsafe {
        if flags & O_NONBLOCK != 0 {
            fcntl(fd.as_raw_fd(), F_SETFL, O_NONBLOCK);
        }
        if flags & O_CLOEXEC == 0 {
            fcntl(fd.as_raw_fd(), F_SETFD, 0);
        }
    }
    fd.into_raw_fd()
}

pub(crate) fn is_open(fd: RawFd) -> bool {
    // SAFETY: this command takes nothing.
    unsafe { fcntl(fd, F_GETFD) >= 0 }
}

pub(crate) fn is_blocking(fd: RawFd) -> bool {
    // SAFETY: this command takes nothing.
    keeping_errno(|| unsafe { fcntl(fd, F_GETFL) } & O_NONBLOCK == 0)
}

pub(crate) fn process_exists(pid: u32) -> bool {
    checked(kill(pid, 0)) != Err(ESRCH)
}

/// Sleeps while `word` has `value`. Returns `false` after a twentieth of a second, so that the
/// caller can look whether the server is still there.
pub(crate) fn futex_wait(word: &AtomicU32, value: u32) -> bool {
    const FUTEX_WAIT: usize = 0;
    let timeout: [c_long; 2] = [0, 50_000_000];
    let arguments = [
        word.as_ptr().expose_provenance(),
        FUTEX_WAIT,
        value as usize,
        timeout.as_ptr().expose_provenance(),
        0,
        0,
    ];
    // SAFETY: both pointers are valid during the call.
    matches!(unsafe { raw_call(call::FUTEX, arguments) }, Ok(_) | Err(EAGAIN))
}

/// Maps the first `len` bytes of a file that cannot shrink. They stay until [`unmap`].
pub(crate) fn map_shared(fd: RawFd, len: u64) -> Result<&'static [Word], Errno> {
    const READ_AND_WRITE: c_int = 3;
    const MAP_SHARED: c_int = 1;
    let len = usize::try_from(len).map_err(|_| ENOMEM)?;
    // SAFETY: the kernel picks the address, so nothing is replaced, and any bytes are valid words.
    unsafe {
        match hidden!(mmap64(usize, usize, c_int, c_int, c_int, i64) -> isize)(
            0,
            len,
            READ_AND_WRITE,
            MAP_SHARED,
            fd,
            0,
        ) {
            -1 => Err(errno()),
            address => {
                Ok(slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len / 8))
            }
        }
    }
}

/// # Safety
/// `words` came from [`map_shared`], and are no longer used.
pub(crate) unsafe fn unmap(words: &[Word]) {
    // SAFETY: the caller promises it.
    unsafe {
        hidden!(munmap(*const c_void, usize) -> c_int)(words.as_ptr().cast(), size_of_val(words))
    };
}
