//! The Unix sockets that lead to the server.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use crate::abi::codes::Errno;
use crate::abi::codes::errno::*;
use crate::abi::protocol::Name;
use crate::replacing::{errno, hidden};
use crate::sys::{O_CLOEXEC, Part, checked, owned, undisturbed};

// These hold on every architecture that `build.rs` builds the shim for.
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
const POLLIN: i16 = 1;
const POLLOUT: i16 = 4;
const POLLHUP: i16 = 0x10;

#[repr(C)]
struct UnixAddress(u16, [u8; 108]);

#[repr(C)]
struct PollFd(c_int, i16, i16);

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
    safe fn geteuid() -> u32;
    safe fn socketpair(domain: c_int, kind: c_int, protocol: c_int, fds: &mut [c_int; 2]) -> c_int;
    fn connect(fd: c_int, address: &UnixAddress, len: u32) -> c_int;
    fn getsockopt(
        fd: c_int,
        level: c_int,
        name: c_int,
        value: &mut [u32; 3],
        len: &mut u32,
    ) -> c_int;
    fn poll(fds: &mut PollFd, count: usize, timeout: c_int) -> c_int;
}

// Cancelling a thread that waits here unwinds its stack.
unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut u8, len: usize, flags: c_int) -> isize;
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

/// The process at the other end of a socket, if it belongs to our own user or to root.
pub(crate) fn trusted_peer(fd: RawFd) -> Option<u32> {
    let (mut credentials, mut len) = ([u32::MAX; 3], 12);
    // SAFETY: `struct ucred` is these three numbers: the process, the user and the group.
    unsafe { getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &mut credentials, &mut len) };
    [0, geteuid()].contains(&credentials[1]).then_some(credentials[0])
}

/// Which of `events` hold for `fd` now, with any hang-up or error.
fn poll_now(fd: RawFd, events: i16) -> i16 {
    let mut watched = PollFd(fd, events, 0);
    // SAFETY: there is one entry.
    undisturbed(|| unsafe { poll(&mut watched, 1, 0) });
    watched.2
}

pub(crate) fn has_hung_up(fd: RawFd) -> bool {
    poll_now(fd, 0) & POLLHUP != 0
}

/// Whether a read would return at once.
pub(crate) fn is_readable(fd: RawFd) -> bool {
    poll_now(fd, POLLIN) != 0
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
