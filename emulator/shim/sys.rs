//! The functions of the C library that the shim needs. `std`'s own would allocate, or lack them.

use std::ffi::{c_char, c_int, c_long, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::{io, ptr, slice};

use crate::protocol::caller::errno::*;
use crate::protocol::{Errno, Name};

// These hold on every architecture that `build.rs` builds the shim for.
const ENOENT: Errno = 2;
const ESRCH: Errno = 3;
pub(crate) const EIO: Errno = 5;
pub(crate) const ENOMEM: Errno = 12;
pub(crate) const EACCES: Errno = 13;
pub(crate) const EFAULT: Errno = 14;
const EMFILE: Errno = 24;
const EPIPE: Errno = 32;
pub(crate) const EPROTONOSUPPORT: Errno = 93;
pub(crate) const ECONNRESET: Errno = 104;

pub(crate) const O_NONBLOCK: c_int = 0o4000;
pub(crate) const O_CLOEXEC: c_int = 0o2000000;
const F_GETFD: c_int = 1;
const F_SETFL: c_int = 4;
const AF_UNIX: u16 = 1;
const SOCK_SEQPACKET: c_int = 5;
const SOL_SOCKET: c_int = 1;
const SCM_RIGHTS: c_int = 1;
const SO_PEERCRED: c_int = if cfg!(target_arch = "powerpc64") { 21 } else { 17 };
pub(crate) const MSG_PEEK: c_int = 2;
const MSG_CTRUNC: c_int = 8;
pub(crate) const MSG_DONTWAIT: c_int = 0x40;
const MSG_NOSIGNAL: c_int = 0x4000;
const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
const POLLOUT: i16 = 4;
const POLLHUP: i16 = 0x10;
const PTHREAD_CANCEL_DISABLE: c_int = 1;
const SYS_FUTEX: c_long = match () {
    _ if cfg!(target_arch = "x86_64") => 202,
    _ if cfg!(any(target_arch = "x86", target_arch = "arm")) => 240,
    _ if cfg!(target_arch = "powerpc64") => 221,
    _ if cfg!(target_arch = "s390x") => 238,
    _ => 98,
};

#[repr(C)]
struct UnixAddress(u16, [u8; 108]);

#[repr(C)]
struct PollFd(c_int, i16, i16);

/// `sigset_t`.
#[repr(C)]
struct SignalSet([u64; 16]);

#[repr(C)]
struct Part(*const u8, usize);

/// A `cmsghdr` with one descriptor.
#[repr(C)]
struct Rights {
    len: usize,
    level: c_int,
    kind: c_int,
    fd: c_int,
}

/// `msghdr`.
#[repr(C)]
pub(crate) struct Message {
    address: *const u8,
    address_len: u32,
    parts: *const Part,
    part_count: usize,
    control: *mut Rights,
    control_len: usize,
    flags: c_int,
}

impl Message {
    fn new(part: &Part, rights: Option<&mut Rights>) -> Self {
        let control_len = rights.as_ref().map_or(0, |_| size_of::<Rights>());
        let control = rights.map_or(ptr::null_mut(), ptr::from_mut);
        Self {
            address: ptr::null(),
            address_len: 0,
            parts: part,
            part_count: 1,
            control,
            control_len,
            flags: 0,
        }
    }

    /// # Safety
    /// The message's pointers are valid for their lengths, or null.
    pub(crate) unsafe fn address(&self) -> &[u8] {
        // SAFETY: the caller promises it.
        unsafe { bytes_at(self.address.expose_provenance() as u64, self.address_len as usize) }
    }

    /// # Safety
    /// The same.
    pub(crate) unsafe fn first_part(&self) -> &[u8] {
        // SAFETY: the caller promises it.
        unsafe {
            let part = if self.part_count > 0 { self.parts.as_ref() } else { None };
            part.map_or(&[], |part| bytes_at(part.0.expose_provenance() as u64, part.1))
        }
    }
}

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
    pub(crate) safe fn raise(signal: c_int) -> c_int;
    pub(crate) safe fn atexit(function: extern "C" fn()) -> c_int;
    pub(crate) safe fn _Exit(status: c_int) -> !;
    safe fn pthread_sigmask(how: c_int, new: Option<&SignalSet>, old: &mut SignalSet) -> c_int;
    safe fn sigismember(set: &SignalSet, signal: c_int) -> c_int;
    safe fn geteuid() -> u32;
    safe fn kill(pid: u32, signal: c_int) -> c_int;
    safe fn socketpair(domain: c_int, kind: c_int, protocol: c_int, fds: &mut [c_int; 2]) -> c_int;
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    pub(crate) fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn bind(fd: c_int, address: &UnixAddress, len: u32) -> c_int;
    fn connect(fd: c_int, address: &UnixAddress, len: u32) -> c_int;
    fn getsockname(fd: c_int, address: &mut UnixAddress, len: &mut u32) -> c_int;
    fn getsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: &mut [u32; 3],
        len: &mut u32,
    ) -> c_int;
    fn recvmsg(fd: c_int, message: &mut Message, flags: c_int) -> isize;
    fn poll(fds: &mut PollFd, count: usize, timeout: c_int) -> c_int;
    fn munmap(at: *mut c_void, len: usize) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
}

// Cancelling a thread that waits here unwinds its stack.
unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut u8, len: usize, flags: c_int) -> isize;
}

/// Calls the function that ours hides.
macro_rules! next {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static FOUND: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        if FOUND.load(Relaxed).is_null() {
            let rtld_next = std::ptr::without_provenance_mut(usize::MAX);
            let name = concat!(stringify!($name), "\0");
            FOUND.store(sys::dlsym(rtld_next, name.as_ptr().cast()), Relaxed);
        }
        type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
        match std::mem::transmute::<*mut c_void, Option<Function>>(FOUND.load(Relaxed)) {
            Some(function) => function($($argument),*),
            None => sys::to_c(Err(protocol::caller::errno::EINVAL)),
        }
    }};
}
pub(crate) use next;

fn errno() -> Errno {
    io::Error::last_os_error().raw_os_error().unwrap_or(EINVAL)
}

fn set_errno(errno: Errno) {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *__errno_location() = errno };
}

fn checked(result: c_int) -> Result<c_int, Errno> {
    if result < 0 { Err(errno()) } else { Ok(result) }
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

fn unix_address(path: &[u8]) -> Result<(UnixAddress, u32), Errno> {
    let mut address = UnixAddress(AF_UNIX, [0; 108]);
    address.1[..107].get_mut(..path.len()).ok_or(ENOENT)?.copy_from_slice(path);
    Ok((address, 2 + path.len() as u32))
}

/// `flags` may have `O_CLOEXEC`.
pub(crate) fn connect_to(path: &[u8], flags: c_int) -> Result<OwnedFd, Errno> {
    let (address, len) = unix_address(path)?;
    let fd = checked(crate::socket(AF_UNIX.into(), SOCK_SEQPACKET | flags, 0))?;
    // SAFETY: the descriptor is new, and the address has this length.
    unsafe {
        let socket = OwnedFd::from_raw_fd(fd);
        loop {
            match checked(connect(fd, &address, len)) {
                Err(EINTR) => {}
                connected => return connected.and(Ok(socket)),
            }
        }
    }
}

pub(crate) fn socket_pair() -> Result<[OwnedFd; 2], Errno> {
    let mut fds = [0; 2];
    checked(socketpair(AF_UNIX.into(), SOCK_SEQPACKET | O_CLOEXEC, 0, &mut fds))?;
    // SAFETY: both are new.
    Ok(fds.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
}

pub(crate) fn set_name(socket: &OwnedFd, name: &[u8]) -> Result<(), Errno> {
    let (address, len) = unix_address(name)?;
    // SAFETY: the address has this length.
    checked(unsafe { bind(socket.as_raw_fd(), &address, len) }).map(drop)
}

/// The start of the address of `fd` itself, if it is a Unix socket.
pub(crate) fn own_name(fd: RawFd) -> Option<[u8; Name::LEN]> {
    let (mut address, mut len) = (UnixAddress(0, [0; 108]), size_of::<UnixAddress>() as u32);
    // SAFETY: the address has this length.
    let is_unix =
        fd >= 0 && unsafe { getsockname(fd, &mut address, &mut len) } == 0 && address.0 == AF_UNIX;
    address.1.first_chunk().copied().filter(|_| is_unix)
}

pub(crate) fn set_nonblocking(socket: &OwnedFd, is_nonblocking: bool) {
    // SAFETY: this command takes a number.
    unsafe { fcntl(socket.as_raw_fd(), F_SETFL, if is_nonblocking { O_NONBLOCK } else { 0 }) };
}

/// It allocates nothing, so a signal handler may call it.
pub(crate) fn open_to_append(path: &std::ffi::CStr) -> Option<std::fs::File> {
    const WRITE_AND_APPEND: c_int = 1 | 0o2000;
    // SAFETY: the path is a C string, and the descriptor is new.
    unsafe {
        checked(crate::open(path.as_ptr(), WRITE_AND_APPEND, 0))
            .ok()
            .map(|fd| std::fs::File::from_raw_fd(fd))
    }
}

pub(crate) fn is_open(fd: RawFd) -> bool {
    // SAFETY: this command takes nothing.
    unsafe { fcntl(fd, F_GETFD) >= 0 }
}

/// Whether the other end of a socket belongs to our own user, or to root.
pub(crate) fn is_peer_trusted(fd: RawFd) -> bool {
    let (mut credentials, mut len) = ([u32::MAX; 3], 12);
    // SAFETY: `struct ucred` is these three numbers: the process, the user and the group.
    unsafe { getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &mut credentials, &mut len) };
    [0, geteuid()].contains(&credentials[1])
}

pub(crate) fn process_exists(pid: u32) -> bool {
    checked(kill(pid, 0)) != Err(ESRCH)
}

pub(crate) fn has_hung_up(fd: RawFd) -> bool {
    let mut watched = PollFd(fd, 0, 0);
    // SAFETY: there is one entry.
    unsafe { poll(&mut watched, 1, 0) > 0 && watched.2 & POLLHUP != 0 }
}

/// Sends one message, and waits for room even if the descriptor is non-blocking.
pub(crate) fn send(fd: RawFd, bytes: &[u8], attached: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
    let len = std::mem::offset_of!(Rights, fd) + size_of::<c_int>();
    let mut rights =
        attached.map(|it| Rights { len, level: SOL_SOCKET, kind: SCM_RIGHTS, fd: it.as_raw_fd() });
    let part = Part(bytes.as_ptr(), bytes.len());
    let message = Message::new(&part, rights.as_mut());
    // SAFETY: the message points to `part` and `rights`, which outlive the call.
    while unsafe { crate::sendmsg(fd, &message, MSG_NOSIGNAL) } < 0 {
        match errno() {
            // SAFETY: there is one entry.
            EAGAIN | EINTR => _ = unsafe { poll(&mut PollFd(fd, POLLOUT, 0), 1, -1) },
            EPIPE | ECONNRESET => return Err(ENODEV),
            errno => return Err(errno),
        }
    }
    Ok(())
}

/// Gives the length of one message, which is 0 once the server has gone.
pub(crate) fn receive(fd: RawFd, buffer: &mut [u8], flags: c_int) -> Result<usize, Errno> {
    // SAFETY: the buffer has this length.
    usize::try_from(unsafe { recv(fd, buffer.as_mut_ptr(), buffer.len(), flags) })
        .map_err(|_| errno())
}

/// Waits for one message, and the descriptor that comes with it.
pub(crate) fn await_message<'a>(
    socket: &OwnedFd,
    buffer: &'a mut [u8],
) -> (&'a [u8], Result<OwnedFd, Errno>) {
    let (mut rights, part) =
        (Rights { len: 0, level: 0, kind: 0, fd: -1 }, Part(buffer.as_mut_ptr(), buffer.len()));
    let mut message = Message::new(&part, Some(&mut rights));
    let len = loop {
        // SAFETY: the message points to `buffer` and `rights`, which outlive the call.
        match unsafe { recvmsg(socket.as_raw_fd(), &mut message, MSG_CMSG_CLOEXEC) } {
            -1 if errno() == EINTR => {}
            len => break len.max(0) as usize,
        }
    };
    let attached = match rights.fd {
        // SAFETY: the kernel has just made it.
        0.. => Ok(unsafe { OwnedFd::from_raw_fd(rights.fd) }),
        _ if message.flags & MSG_CTRUNC != 0 => Err(EMFILE),
        _ => Err(ENODEV),
    };
    (&buffer[..len], attached)
}

/// Sleeps while `word` has `value`. Returns `false` after a twentieth of a second, so that the
/// caller can look whether the server is still there.
pub(crate) fn futex_wait(word: &AtomicU32, value: u32) -> bool {
    const FUTEX_WAIT: c_long = 0;
    let timeout: [c_long; 2] = [0, 50_000_000];
    // SAFETY: both pointers are valid during the call.
    unsafe {
        syscall(SYS_FUTEX, word.as_ptr(), FUTEX_WAIT, value as c_long, &timeout) == 0
            || errno() == EAGAIN
    }
}

pub(crate) fn map_shared<T>(memory: &OwnedFd) -> Result<*mut T, Errno> {
    const READ_AND_WRITE: c_int = 3;
    const MAP_SHARED: c_int = 1;
    // SAFETY: the kernel picks the address, so nothing is replaced.
    match unsafe {
        crate::mmap(
            ptr::null_mut(),
            size_of::<T>(),
            READ_AND_WRITE,
            MAP_SHARED,
            memory.as_raw_fd(),
            0,
        )
    } {
        -1 => Err(errno()),
        address => Ok(ptr::with_exposed_provenance_mut(address as usize)),
    }
}

/// # Safety
/// `mapped` is null, or came from [`map_shared`] and is no longer used.
pub(crate) unsafe fn unmap<T>(mapped: *mut T) {
    if !mapped.is_null() {
        // SAFETY: the caller promises it.
        unsafe { munmap(mapped.cast(), size_of::<T>()) };
    }
}

/// # Safety
/// `address` must have room for `bytes`.
pub(crate) unsafe fn copy_to(address: u64, bytes: &[u8]) {
    if !bytes.is_empty() {
        // SAFETY: the caller promises the room.
        unsafe {
            ptr::copy_nonoverlapping(
                bytes.as_ptr(),
                ptr::with_exposed_provenance_mut(address as usize),
                bytes.len(),
            )
        };
    }
}

/// # Safety
/// `address` is null, or has `len` readable bytes for as long as they are used.
pub(crate) unsafe fn bytes_at<'a>(address: u64, len: usize) -> &'a [u8] {
    match address {
        0 => &[],
        // SAFETY: the caller promises the bytes.
        _ => unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len) },
    }
}

/// Whether this thread has `signal` blocked.
pub(crate) fn is_blocked(signal: c_int) -> bool {
    let mut set = SignalSet([0; 16]);
    pthread_sigmask(0, None, &mut set) == 0 && sigismember(&set, signal) == 1
}
