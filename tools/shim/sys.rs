//! The few functions of the C library that `std` does not offer.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::{io, ptr};

/// An error number. These constants hold on every architecture that `build.rs` builds the shim for.
pub(crate) type Errno = c_int;
pub(crate) const ENOENT: Errno = 2;
pub(crate) const EINTR: Errno = 4;
pub(crate) const EAGAIN: Errno = 11;
pub(crate) const EFAULT: Errno = 14;
pub(crate) const ENODEV: Errno = 19;
pub(crate) const EINVAL: Errno = 22;
pub(crate) const ECONNRESET: Errno = 104;

pub(crate) const O_NONBLOCK: c_int = 0o4000;
pub(crate) const O_CLOEXEC: c_int = 0o2000000;
const O_PATH: c_int = 0o10000000;
const AF_UNIX: u16 = 1;
const SOCK_SEQPACKET: c_int = 5;
pub(crate) const MSG_PEEK: c_int = 2;
pub(crate) const MSG_DONTWAIT: c_int = 0x40;
const MSG_NOSIGNAL: c_int = 0x4000;
const POLLOUT: i16 = 4;
const PTHREAD_CANCEL_DISABLE: c_int = 1;

#[repr(C)]
struct UnixAddress(u16, [u8; 108]);

#[repr(C)]
struct PollFd(c_int, i16, i16);

type Hook = Option<extern "C" fn()>;

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    pub(crate) safe fn pthread_atfork(before: Hook, in_parent: Hook, in_child: Hook) -> c_int;
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
    pub(crate) fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn bind(fd: c_int, address: &UnixAddress, len: u32) -> c_int;
    fn connect(fd: c_int, address: &UnixAddress, len: u32) -> c_int;
    fn send(fd: c_int, buffer: *const u8, len: usize, flags: c_int) -> isize;
    fn poll(fds: &mut PollFd, count: usize, timeout: c_int) -> c_int;
}

// Cancelling a thread that waits here unwinds its stack.
unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut u8, len: usize, flags: c_int) -> isize;
}

/// Calls the function that ours hides.
macro_rules! next {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        // No lock, since `write` may be called from a signal handler.
        static FOUND: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        if FOUND.load(Relaxed).is_null() {
            let rtld_next = std::ptr::without_provenance_mut(usize::MAX);
            let name = concat!(stringify!($name), "\0");
            FOUND.store(sys::dlsym(rtld_next, name.as_ptr().cast()), Relaxed);
        }
        type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
        match std::mem::transmute::<*mut c_void, Option<Function>>(FOUND.load(Relaxed)) {
            Some(function) => function($($argument),*),
            None => sys::to_c(Err(sys::EINVAL)),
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

/// A result as C has it: -1 and `errno` for a failure.
pub(crate) fn to_c<T: From<i8>>(result: Result<T, Errno>) -> T {
    result.unwrap_or_else(|errno| {
        set_errno(errno);
        T::from(-1)
    })
}

/// Runs `work` where no `pthread_cancel` can interrupt it, and leaves `errno` as it was.
pub(crate) fn undisturbed<T>(work: impl FnOnce() -> T) -> T {
    let (before, mut state) = (errno(), 0);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let result = work();
    pthread_setcancelstate(state, &mut 0);
    set_errno(before);
    result
}

/// `flags` may have `O_CLOEXEC`.
pub(crate) fn connect_to(path: &Path, flags: c_int) -> Result<UnixStream, Errno> {
    let (mut address, path) = (UnixAddress(AF_UNIX, [0; 108]), path.as_os_str().as_bytes());
    address.1[..107].get_mut(..path.len()).ok_or(ENOENT)?.copy_from_slice(path);
    let fd = socket(AF_UNIX.into(), SOCK_SEQPACKET | flags, 0);
    if fd < 0 {
        return Err(errno());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let socket = unsafe { UnixStream::from_raw_fd(fd) };
    // SAFETY: the address has this size.
    while unsafe { connect(fd, &address, size_of::<UnixAddress>() as u32) } != 0 {
        if errno() != EINTR {
            return Err(errno());
        }
    }
    Ok(socket)
}

/// Sends one message, and waits for room even if the descriptor is non-blocking.
pub(crate) fn send_all(fd: RawFd, message: &[u8]) -> Result<(), Errno> {
    // SAFETY: the buffer has this length.
    while unsafe { send(fd, message.as_ptr(), message.len(), MSG_NOSIGNAL) } < 0 {
        match errno() {
            // SAFETY: there is one entry.
            EAGAIN | EINTR => _ = unsafe { poll(&mut PollFd(fd, POLLOUT, 0), 1, -1) },
            errno => return Err(errno),
        }
    }
    Ok(())
}

/// One message, which is empty once the server has gone.
pub(crate) fn receive(fd: RawFd, buffer: &mut [u8], flags: c_int) -> Result<&[u8], Errno> {
    // SAFETY: the buffer has this length.
    let len = unsafe { recv(fd, buffer.as_mut_ptr(), buffer.len(), flags) };
    Ok(&buffer[..usize::try_from(len).map_err(|_| errno())?])
}

/// Gives a socket a name outside the file system.
pub(crate) fn set_name(socket: &UnixStream, name: &[u8]) -> Result<(), Errno> {
    let mut address = UnixAddress(AF_UNIX, [0; 108]);
    address.1[1..][..name.len()].copy_from_slice(name);
    // SAFETY: the address has the family, a zero byte and the name.
    let bound = unsafe { bind(socket.as_raw_fd(), &address, 3 + name.len() as u32) };
    if bound == 0 { Ok(()) } else { Err(errno()) }
}

/// The address of `fd` itself, if it is a Unix socket.
pub(crate) fn own_address(fd: RawFd) -> Option<SocketAddr> {
    // SAFETY: it is never dropped, and a descriptor that is no such socket only gives an error.
    let socket = (fd >= 0).then(|| ManuallyDrop::new(unsafe { UnixStream::from_raw_fd(fd) }))?;
    socket.local_addr().ok()
}

/// What `fd` shares with its duplicates, and with no other socket.
pub(crate) fn inode(fd: RawFd) -> u64 {
    // SAFETY: it is never dropped, and a descriptor that is not open only gives an error.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd) });
    file.metadata().map_or(0, |metadata| metadata.ino())
}

/// The kernel's `device` if there is one, since librdmacm then compares their numbers.
pub(crate) fn character_device(device: &CStr) -> Option<OwnedFd> {
    let open = |path: &str| File::options().read(true).custom_flags(O_PATH).open(path);
    // The dot keeps this from our own `open`.
    let device = format!("/.{}", device.to_string_lossy());
    undisturbed(|| open(&device).or_else(|_| open("/dev/null")).ok().map(OwnedFd::from))
}

/// # Safety
/// `address` must have room for `bytes`.
pub(crate) unsafe fn copy_to(address: u64, bytes: &[u8]) {
    let to = ptr::with_exposed_provenance_mut(address as usize);
    // SAFETY: the caller promises the room.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
}

/// # Safety
/// `address` must have `len` readable bytes for as long as they are used.
pub(crate) unsafe fn bytes_at<'a>(address: u64, len: usize) -> &'a [u8] {
    // SAFETY: the caller promises the bytes.
    unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len) }
}
