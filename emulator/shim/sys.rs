//! The functions of the C library that the shim needs. `std`'s own would allocate, or lack them.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::fs::{File, Metadata};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use crate::abi::codes::Errno;
use crate::abi::codes::errno::*;
use crate::abi::protocol::Name;
use crate::abi::word::Word;
use crate::replacing::{errno, hidden, set_errno};

// These hold on every architecture that `build.rs` builds the shim for.
pub(crate) const O_RDWR: c_int = 2;
pub(crate) const O_NONBLOCK: c_int = 0o4000;
pub(crate) const O_CLOEXEC: c_int = 0o2000000;
const F_GETFD: c_int = 1;
const F_SETFD: c_int = 2;
const F_SETFL: c_int = 4;
const F_DUPFD_CLOEXEC: c_int = 1030;
const F_ADD_SEALS: c_int = 1033;
pub(crate) const AF_UNIX: u16 = 1;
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

/// The shim's own descriptors begin here, above those that programs assign by number.
const FIRST_OWN_DESCRIPTOR: c_int = 40;

/// The numbers of system calls.
pub(crate) mod call {
    /// Which column of the table below is ours. The last is that of the newer architectures.
    const COLUMN: usize = match () {
        _ if cfg!(target_arch = "x86_64") => 0,
        _ if cfg!(target_arch = "x86") => 1,
        _ if cfg!(target_arch = "arm") => 2,
        _ if cfg!(target_arch = "powerpc64") => 3,
        _ if cfg!(target_arch = "s390x") => 4,
        _ => 5,
    };

    macro_rules! calls {
        ($($name:ident = $numbers:expr;)*) => { $(pub(crate) const $name: isize = $numbers[COLUMN];)* };
    }

    // On s390x, `mmap` takes its arguments in memory, so it is left out.
    calls! {
        FUTEX = [202, 240, 240, 221, 238, 98];
        GETTID = [186, 224, 224, 207, 236, 178];
        PROCESS_VM_READV = [310, 347, 376, 351, 340, 270];
        PROCESS_VM_WRITEV = [311, 348, 377, 352, 341, 271];
        MMAP = [9, 192, 192, 90, -1, 222];
        MUNMAP = [11, 91, 91, 91, 91, 215];
        MREMAP = [25, 163, 163, 163, 163, 216];
        MADVISE = [28, 219, 220, 205, 219, 233];
        BRK = [12, 45, 45, 45, 45, 214];
        SHMAT = [30, 397, 305, 397, 397, 196];
        SHMDT = [67, 398, 306, 398, 398, 197];
        CLOSE = [3, 6, 6, 6, 6, 57];
        CLOSE_RANGE = [436; 6];
    }
}

#[repr(C)]
struct UnixAddress(u16, [u8; 108]);

#[repr(C)]
struct PollFd(c_int, i16, i16);

/// `iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Part(pub(crate) *const u8, pub(crate) usize);

/// A `cmsghdr` with up to two descriptors.
#[repr(C)]
struct Rights {
    len: usize,
    level: c_int,
    kind: c_int,
    fds: [c_int; 2],
}

/// `msghdr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Message {
    pub(crate) address: *mut u8,
    pub(crate) address_len: u32,
    pub(crate) parts: *const Part,
    part_count: usize,
    control: *mut Rights,
    control_len: usize,
    flags: c_int,
}

impl Message {
    fn new(part: &Part, rights: Option<&mut Rights>) -> Self {
        let control_len = rights.as_ref().map_or(0, |rights| rights.len);
        let control = rights.map_or(ptr::null_mut(), ptr::from_mut);
        Self {
            address: ptr::null_mut(),
            address_len: 0,
            parts: part,
            part_count: 1,
            control,
            control_len,
            flags: 0,
        }
    }
}

unsafe extern "C" {
    pub(crate) safe fn sched_yield() -> c_int;
    #[link_name = "getpagesize"]
    safe fn page_size_of_c() -> c_int;
    safe fn pthread_atfork(before: usize, in_parent: usize, in_child: extern "C" fn()) -> c_int;
    safe fn geteuid() -> u32;
    safe fn kill(pid: u32, signal: c_int) -> c_int;
    safe fn socketpair(domain: c_int, kind: c_int, protocol: c_int, fds: &mut [c_int; 2]) -> c_int;
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    fn memfd_create(name: *const c_char, flags: u32) -> c_int;
    fn connect(fd: c_int, address: &UnixAddress, len: u32) -> c_int;
    fn getsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: &mut [u32; 3],
        len: &mut u32,
    ) -> c_int;
    fn poll(fds: &mut PollFd, count: usize, timeout: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    pub(crate) fn prctl(option: c_int, ...) -> c_int;
}

// Cancelling a thread that waits here unwinds its stack.
unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut u8, len: usize, flags: c_int) -> isize;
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

fn checked(result: c_int) -> Result<c_int, Errno> {
    if result < 0 { Err(errno()) } else { Ok(result) }
}

/// # Safety
/// `result` is a new descriptor, or a failure.
unsafe fn owned(result: c_int) -> Result<OwnedFd, Errno> {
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

fn unix_address(path: &[u8]) -> Result<(UnixAddress, u32), Errno> {
    let mut address = UnixAddress(AF_UNIX, [0; 108]);
    address.1[..107].get_mut(..path.len()).ok_or(ENOENT)?.copy_from_slice(path);
    Ok((address, 2 + path.len() as u32))
}

pub(crate) fn connect_to(path: &[u8]) -> Result<OwnedFd, Errno> {
    let (address, len) = unix_address(path)?;
    // SAFETY: the descriptor is new, and the address has this length.
    unsafe {
        let socket = owned(hidden!(socket(c_int, c_int, c_int) -> c_int)(
            AF_UNIX.into(),
            SOCK_SEQPACKET | O_CLOEXEC,
            0,
        ))?;
        loop {
            match checked(connect(socket.as_raw_fd(), &address, len)) {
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
    checked(unsafe {
        hidden!(bind(c_int, *const UnixAddress, u32) -> c_int)(socket.as_raw_fd(), &address, len)
    })
    .map(drop)
}

/// The start of the address of `fd` itself, if it is a Unix socket.
pub(crate) fn own_name(fd: RawFd) -> Option<[u8; Name::LEN]> {
    let (mut address, mut len) = (UnixAddress(0, [0; 108]), size_of::<UnixAddress>() as u32);
    // SAFETY: the address has this length.
    let result = unsafe {
        hidden!(getsockname(c_int, *mut UnixAddress, *mut u32) -> c_int)(fd, &mut address, &mut len)
    };
    address.1.first_chunk().copied().filter(|_| result == 0 && address.0 == AF_UNIX)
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

/// The process at the other end of a socket, if it belongs to our own user or to root.
pub(crate) fn trusted_peer(fd: RawFd) -> Option<u32> {
    let (mut credentials, mut len) = ([u32::MAX; 3], 12);
    // SAFETY: `struct ucred` is these three numbers: the process, the user and the group.
    unsafe { getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &mut credentials, &mut len) };
    [0, geteuid()].contains(&credentials[1]).then_some(credentials[0])
}

pub(crate) fn process_exists(pid: u32) -> bool {
    checked(kill(pid, 0)) != Err(ESRCH)
}

pub(crate) fn has_hung_up(fd: RawFd) -> bool {
    let mut watched = PollFd(fd, 0, 0);
    // SAFETY: there is one entry.
    undisturbed(|| unsafe { poll(&mut watched, 1, 0) > 0 && watched.2 & POLLHUP != 0 })
}

/// Sends one message with up to two descriptors, and waits for room even if `fd` is non-blocking.
pub(crate) fn send(fd: RawFd, bytes: &[u8], attached: &[BorrowedFd<'_>]) -> Result<(), Errno> {
    let mut rights = (!attached.is_empty()).then(|| {
        let fds = [0, 1].map(|index| attached.get(index).map_or(-1, AsRawFd::as_raw_fd));
        Rights {
            len: std::mem::offset_of!(Rights, fds) + size_of_val(attached),
            level: SOL_SOCKET,
            kind: SCM_RIGHTS,
            fds,
        }
    });
    let part = Part(bytes.as_ptr(), bytes.len());
    let message = Message::new(&part, rights.as_mut());
    // SAFETY: the message points to `part` and `rights`, which outlive the call.
    let attempt = || unsafe {
        match attached {
            // The kernel has less to read for this call.
            [] => hidden!(send(c_int, *const u8, usize, c_int) -> isize)(
                fd,
                part.0,
                part.1,
                MSG_NOSIGNAL,
            ),
            _ => {
                hidden!(sendmsg(c_int, *const Message, c_int) -> isize)(fd, &message, MSG_NOSIGNAL)
            }
        }
    };
    while attempt() < 0 {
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
pub(crate) fn await_message(socket: RawFd, buffer: &mut [u8]) -> (&[u8], Result<OwnedFd, Errno>) {
    let (mut rights, part) = (
        Rights { len: size_of::<Rights>(), level: 0, kind: 0, fds: [-1; 2] },
        Part(buffer.as_mut_ptr(), buffer.len()),
    );
    let mut message = Message::new(&part, Some(&mut rights));
    let len = loop {
        // SAFETY: the message points to `buffer` and `rights`, which outlive the call.
        match unsafe {
            hidden!(recvmsg(c_int, *mut Message, c_int) -> isize)(
                socket,
                &mut message,
                MSG_CMSG_CLOEXEC,
            )
        } {
            -1 if errno() == EINTR => {}
            len => break len.max(0) as usize,
        }
    };
    let attached = match rights.fds[0] {
        // SAFETY: the kernel has just made it.
        fd @ 0.. => unsafe { owned(fd) },
        _ if message.flags & MSG_CTRUNC != 0 => Err(EMFILE),
        _ => Err(ENODEV),
    };
    (&buffer[..len], attached)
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
