//! RDMA netlink. With a software device, a channel to the server stands in for the socket, and these
//! functions make its addresses look like netlink's.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::codes::errno::EPROTONOSUPPORT;
use crate::abi::protocol::Role;
use crate::channel::{self, Channel};
use crate::replacing::replace;
use crate::sockets::{AF_UNIX, Message};
use crate::sys;
use crate::{pointers, settings};

const AF_NETLINK: u16 = 16;
const NETLINK_RDMA: c_int = 20;
/// `RDMA_NLDEV_CMD_GET_CHARDEV`, of the client `RDMA_NL_NLDEV`.
const GET_CHARDEV: u16 = 5 << 10 | 15;

/// `sockaddr_nl`.
#[repr(C)]
struct Address {
    family: u16,
    unused: u16,
    port: u32,
    groups: u32,
}

/// One bit for each descriptor, modulo 64, that has been a socket of RDMA netlink. The others pass unexamined.
static SEEN: AtomicU64 = AtomicU64::new(0);

fn is_seen(fd: c_int) -> bool {
    SEEN.load(Relaxed) >> (fd & 63) & 1 != 0
}

fn is_ours(fd: c_int) -> bool {
    is_seen(fd) && Channel::of(fd).is_some_and(|channel| channel.name.role == Role::Netlink)
}

replace! {
    socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        if (domain, protocol) != (AF_NETLINK.into(), NETLINK_RDMA) {
            return next(domain, kind, protocol);
        }
        let fd = match settings::get().root {
            Some(_) => sys::to_c(sys::undisturbed(|| Ok(sys::hand_over(channel::connect(Role::Netlink, 0)?.0, kind)))),
            None => next(domain, kind, protocol),
        };
        SEEN.fetch_or(1 << (fd & 63), Relaxed);
        fd
    };
    bind(fd: c_int, address: usize, len: u32) -> c_int = |next| if is_ours(fd) { 0 } else { next(fd, address, len) };
    getsockname(fd: c_int, address: *mut u8, len: *mut u32) -> c_int = |next| {
        let result = next(fd, address, len);
        if result == 0 {
            correct(fd, address, len, sys::process_id());
        }
        result
    };
    recvfrom(fd: c_int, buffer: usize, room: usize, flags: c_int, address: *mut u8, len: *mut u32) -> isize = |next| {
        let result = next(fd, buffer, room, flags, address, len);
        if result >= 0 {
            correct(fd, address, len, 0);
        }
        result
    };
    recvmsg(fd: c_int, message: *mut Message, flags: c_int) -> isize = |next| {
        let result = next(fd, message, flags);
        if result >= 0 {
            correct(fd, (*message).address, &raw mut (*message).address_len, 0);
        }
        result
    };
    sendmsg(fd: c_int, message: *const Message, flags: c_int) -> isize = |next| {
        let is_refused = is_seen(fd) && settings::get().root.is_none() && asks_for_cm(message) == Some(true);
        if is_refused { sys::to_c(Err(EPROTONOSUPPORT)) } else { next(fd, message, flags) }
    };
}

/// Replaces the Unix address that the kernel has just given for a channel with netlink's `port`.
///
/// # Safety
/// `address` is null, or the kernel has written it and `len`.
unsafe fn correct(fd: c_int, address: *mut u8, len: *mut u32, port: u32) {
    // SAFETY: the caller promises it, and a program gives a netlink socket room for its address.
    unsafe {
        if is_seen(fd)
            && !address.is_null()
            && *len > 2
            && address.cast::<u16>().read_unaligned() == AF_UNIX
            && is_ours(fd)
        {
            address.cast::<Address>().write_unaligned(Address {
                family: AF_NETLINK,
                unused: 0,
                port,
                groups: 0,
            });
            *len = size_of::<Address>() as u32;
        }
    }
}

/// librdmacm asks the kernel where the rdma_cm device is. That would make it load `ib_cm`, which takes
/// every free port. When the question fails, librdmacm uses the usual path.
///
/// # Safety
/// The program leaves the message alone during its call.
unsafe fn asks_for_cm(message: *const Message) -> Option<bool> {
    // SAFETY: all of these are only numbers, and the caller promises the rest.
    let bytes = unsafe {
        let message = pointers::read(message).filter(|it| {
            !it.address.is_null() && it.address_len as usize == size_of::<Address>()
        })?;
        pointers::read(message.address.cast::<u16>()).filter(|family| *family == AF_NETLINK)?;
        let part = pointers::read(message.parts)?;
        pointers::bytes_at(part.0.expose_provenance() as u64, part.1).ok()?
    };
    Some(
        bytes.get(4..6)? == GET_CHARDEV.to_ne_bytes()
            && bytes.windows(8).any(|text| text == b"rdma_cm\0"),
    )
}
