//! The replaced functions that take a descriptor.

use std::ffi::{c_int, c_uint, c_ulong, c_void};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::codes::Errno;
use crate::abi::codes::errno::{EBADF, EINVAL, EIO, EOPNOTSUPP, EPROTONOSUPPORT};
use crate::abi::protocol::{EVENTS_MODE, MAX_COMMAND, Role, STAND_IN, take};
use crate::channel::{self, Channel};
use crate::replacing::{errno, replace};
use crate::{cm, contexts, events, pointers, process, settings, sys, verbs};

/// The lower half of `RDMA_VERBS_IOCTL`, which is the same on every architecture.
const VERBS_IOCTL: c_ulong = 0x1b01;
/// The object and the method of `ibv_advise_mr`, which has no command to fall back on.
const ADVISE_MR: [u16; 2] = [7, 2];
/// With this flag, `close_range` closes nothing yet.
const CLOSE_RANGE_CLOEXEC: c_uint = 4;
/// The sizes of a completion event and of an asynchronous one.
const COMPLETION_EVENT: usize = 8;
const ASYNC_EVENT: usize = 16;
const DEVICE_FATAL: u32 = 8;
/// The sizes of the commands of the CM.
const CM_COMMANDS: RangeInclusive<usize> = 8..=512;

replace! {
    write(fd: c_int, buffer: *const u8, len: usize) -> isize = |next| {
        let result = match write_command(fd, buffer.expose_provenance(), len) {
            Some(result) => sys::to_c(result.map(|()| len as isize)),
            None => next(fd, buffer, len),
        };
        if result < 0 && errno() == EBADF && channel::is_in_use() && CM_COMMANDS.contains(&len) {
            cm::linger(pointers::bytes_at(buffer.expose_provenance() as u64, len).unwrap_or_default());
        }
        result
    };
    read(fd: c_int, buffer: *mut u8, len: usize) -> isize = |next| {
        events::before_read(fd);
        match next(fd, buffer, len) {
            0 if matches!(len, COMPLETION_EVENT | ASYNC_EVENT) => sys::to_c(after_last_event(fd, buffer.expose_provenance() as u64, len)),
            result => result,
        }
    };
    ioctl(fd: c_int, request: c_ulong, argument: usize) -> c_int = |next| match request & 0xffff == VERBS_IOCTL && contexts::find(fd).is_some() {
        true => sys::to_c(Err(refusal_of_method(argument))),
        false => next(fd, request, argument),
    };

    [fstat, fstat64, __fstat64_time64](fd: c_int, status: *mut c_void) -> c_int = |next| describing(fd, |fd| next(fd, status));
    [__fxstat, __fxstat64](version: c_int, fd: c_int, status: *mut c_void) -> c_int = |next| describing(fd, |fd| next(version, fd, status));

    close(fd: c_int) -> c_int = |next| if before_close(fd) { next(fd) } else { sys::to_c(Err(EBADF)) };
    dup2(old: c_int, new: c_int) -> c_int = |next| {
        before_replacing(old, new);
        next(old, new)
    };
    dup3(old: c_int, new: c_int, flags: c_int) -> c_int = |next| {
        before_replacing(old, new);
        next(old, new, flags)
    };
    close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int = |next| {
        before_close_range(first, last, flags);
        next(first, last, flags)
    };
    closefrom(first: c_int) -> () = |next| {
        forget(first.max(0)..=RawFd::MAX);
        next(first)
    };
}

/// The device has no method of `ioctl`. After EPROTONOSUPPORT the libraries write a command instead, or
/// give EOPNOTSUPP themselves.
fn refusal_of_method(header: usize) -> Errno {
    // SAFETY: these are only numbers: the header's length, its object and its method.
    match unsafe { pointers::read(std::ptr::with_exposed_provenance::<[u16; 3]>(header)) } {
        Some([_, method @ ..]) if method == ADVISE_MR => EOPNOTSUPP,
        _ => EPROTONOSUPPORT,
    }
}

/// Carries out a write, if `fd` is one of our devices.
///
/// # Safety
/// The program has given the addresses in a command for that command's use.
unsafe fn write_command(fd: RawFd, address: usize, len: usize) -> Option<Result<(), Errno>> {
    if let Some(context) = contexts::find(fd) {
        // SAFETY: the caller promises it.
        return Some(unsafe { with_command(address, len, |bytes| verbs::write(&context, bytes)) });
    }
    // SAFETY: the caller promises it.
    let write = |channel| unsafe { with_command(address, len, |bytes| cm::write(channel, bytes)) };
    let channel = Channel::opened_as(fd)
        .or_else(|| might_be_command(address, len).then(|| Channel::of(fd))?);
    channel.filter(|channel| channel.name.role == Role::Cm).map(write)
}

/// # Safety
/// The program leaves the `len` bytes at `address` alone during its write.
unsafe fn with_command(
    address: usize,
    len: usize,
    work: impl FnOnce(&[u8]) -> Result<(), Errno>,
) -> Result<(), Errno> {
    // SAFETY: the caller promises it.
    let bytes = unsafe {
        pointers::bytes_at(
            address as u64,
            Some(len).filter(|len| *len <= MAX_COMMAND).ok_or(EINVAL)?,
        )
    }?;
    if settings::get().is_under_valgrind {
        work(pointers::copy_as_set(bytes, &mut [0; MAX_COMMAND]))
    } else {
        work(bytes)
    }
}

/// A cheap test that spares most of a program's other writes a system call. A program that has opened
/// no device may still have kept a channel over `exec`.
fn might_be_command(address: usize, len: usize) -> bool {
    if !CM_COMMANDS.contains(&len) || !len.is_multiple_of(4) {
        return channel::is_in_use() && len < *CM_COMMANDS.start();
    }
    // Bytes that are not on the stack may not exist, and under valgrind they may not be set.
    if !pointers::is_on_stack(address, len) || settings::get().is_under_valgrind {
        return true;
    }
    // SAFETY: the bytes are the caller's own.
    let mut bytes = unsafe { pointers::bytes_at(address as u64, len) }.unwrap_or_default();
    take(&mut bytes).is_some_and(|code| u32::from_ne_bytes(code) < 256)
        && (len > 8 || channel::is_in_use())
}

/// What a read gives at the end of a file. A device's events have no end: they fail with EIO once it
/// has gone, and the last asynchronous one says that it has.
///
/// # Safety
/// The program has given `address` as the place for `len` bytes.
unsafe fn after_last_event(fd: RawFd, address: u64, len: usize) -> Result<isize, Errno> {
    let is_of_events = || {
        sys::status_of(fd)
            .is_ok_and(|it| it.file_type().is_fifo() && it.mode() & 0o7777 == EVENTS_MODE)
    };
    if contexts::all().next().is_none() || !sys::keeping_errno(is_of_events) {
        return Ok(0);
    }
    for context in contexts::all() {
        // The server closes its pipes just before its sockets, so this may come too early to flush.
        context.has_lost_server();
        if len == ASYNC_EVENT
            && context.events.load(Relaxed) == fd
            && context.directory().is_told_of_end.swap(1) == 0
        {
            let event = [0, 0, DEVICE_FATAL, 0].map(u32::to_ne_bytes);
            // SAFETY: the caller promises it.
            return unsafe { pointers::copy_to(address, event.as_flattened()) }
                .and(Ok(len as isize));
        }
    }
    Err(EIO)
}

/// The libraries check that what they have opened is a character device. `struct stat` differs between
/// machines, so a device is described by describing another.
fn describing(fd: RawFd, describe: impl FnOnce(RawFd) -> c_int) -> c_int {
    let is_cm = || Channel::of(fd).is_some_and(|channel| channel.name.role == Role::Cm);
    let is_device = channel::is_in_use() && (contexts::find(fd).is_some() || is_cm());
    match is_device.then(|| sys::undisturbed(|| sys::open(STAND_IN, 0))) {
        Some(Ok(stand_in)) => describe(stand_in.as_raw_fd()),
        _ => describe(fd),
    }
}

fn forget(fds: RangeInclusive<RawFd>) {
    if channel::is_in_use() && *fds.start() >= 0 {
        contexts::forget(&fds);
        process::forget(&fds);
        events::forget(fds.clone());
        channel::forget(fds);
    }
}

/// Gives `false` for a descriptor that the shim keeps, which for the program is not open.
pub(crate) fn before_close(fd: RawFd) -> bool {
    let is_kept =
        fd >= 0 && (contexts::keeps(fd) || process::keeps(&(fd..=fd))) && !sys::is_stranger();
    if !is_kept {
        forget(fd..=fd);
    }
    !is_kept
}

fn before_replacing(old: RawFd, new: RawFd) {
    if channel::is_in_use() && old != new && sys::keeping_errno(|| sys::is_open(old)) {
        forget(new..=new);
    }
}

pub(crate) fn before_close_range(first: c_uint, last: c_uint, flags: c_uint) {
    let [first, last] = [first, last].map(|fd| RawFd::try_from(fd).unwrap_or(RawFd::MAX));
    if flags & CLOSE_RANGE_CLOEXEC == 0 {
        forget(first..=last);
    }
}
