//! The library that `cepctl run` preloads. It stands in for `/dev/infiniband/rdma_cm`, and with a
//! software device for `/dev/infiniband/uverbs0`, by carrying each command to the server.
//!
//! A channel is a real descriptor, so `close`, `dup`, `fork`, `poll` and `epoll` need no help. The
//! shim starts no thread, takes no lock, and keeps no descriptor of its own. `build.rs` compiles it
//! with `rustc` alone, so it uses no crate.
#![allow(unsafe_code, reason = "it replaces functions of the C library")]

mod areas;
mod channel;
mod cm;
mod crashes;
mod discovery;
#[allow(
    dead_code,
    unreachable_pub,
    missing_debug_implementations,
    reason = "the server uses the other half"
)]
#[path = "../src/protocol.rs"]
mod protocol;
mod sys;
mod verbs;

use std::ffi::{c_char, c_int, c_long, c_uint, c_void};
use std::os::fd::AsRawFd;
use std::slice;

use crate::channel::Channel;
use crate::protocol::Role;
use crate::sys::next;

/// Looks up the functions that a signal handler or an allocator may reach, since `dlsym` takes a lock.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn find_next_functions() {
        // SAFETY: each of these fails at once, for its descriptor or its length.
        sys::undisturbed(|| unsafe {
            write(-1, std::ptr::null(), 0);
            sendmsg(-1, std::ptr::null(), 0);
            mmap(std::ptr::null_mut(), 0, 0, 0, -1, 0);
            mmap64(std::ptr::null_mut(), 0, 0, 0, -1, 0);
            sigaction(0, std::ptr::null(), std::ptr::null_mut());
            signal(0, 0);
        });
        crashes::watch_if_asked();
    }
    find_next_functions
};

/// The C library declares the mode as variadic, which Linux's ABIs pass like any other argument.
macro_rules! open_functions {
    ($($name:ident($($before:ident: $type:ty,)* ; $($mode:ident)?);)*) => {$(
        /// # Safety
        /// As for the C library's function.
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(
            $($before: $type,)* path: *const c_char, flags: c_int, $($mode: c_uint)?
        ) -> c_int {
            // SAFETY: the caller gives a C string, or null.
            if let Some(role) = unsafe { discovery::device_at(path) } {
                return sys::to_c(sys::undisturbed(|| Channel::open(role, flags)));
            }
            // SAFETY: the caller's own arguments go to the function that it meant.
            unsafe { next!($name($($before: $type,)* path: *const c_char, flags: c_int $(, $mode: c_uint)?) -> c_int) }
        }
    )*};
}

open_functions! {
    open(; mode);
    open64(; mode);
    openat(directory: c_int,; mode);
    openat64(directory: c_int,; mode);
    __open_2(;);
    __open64_2(;);
}

/// The libraries check that what they opened is a character device. `struct stat` differs between
/// machines, so a device is described by describing `/dev/null`.
macro_rules! stat_functions {
    ($($by_path:ident, $by_descriptor:ident ($($version:ident)?);)*) => {$(
        /// # Safety
        /// As for the C library's function.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $by_path($($version: c_int,)? path: *const c_char, status: *mut c_void) -> c_int {
            // SAFETY: the caller's own arguments go to the function that it meant.
            unsafe {
                let path = discovery::device_at(path).map_or(path, |_| discovery::STAND_IN.as_ptr());
                next!($by_path($($version: c_int,)? path: *const c_char, status: *mut c_void) -> c_int)
            }
        }

        /// # Safety
        /// As for the C library's function.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $by_descriptor($($version: c_int,)? fd: c_int, status: *mut c_void) -> c_int {
            let is_channel = channel::is_in_use() && Channel::of(fd).is_some();
            let stand_in = is_channel.then(discovery::open_stand_in).flatten();
            let fd = stand_in.as_ref().map_or(fd, AsRawFd::as_raw_fd);
            // SAFETY: the caller's own buffer goes to the function that it meant.
            unsafe { next!($by_descriptor($($version: c_int,)? fd: c_int, status: *mut c_void) -> c_int) }
        }
    )*};
}

stat_functions! {
    stat, fstat();
    stat64, fstat64();
    __stat64_time64, __fstat64_time64();
    __xstat, __fxstat(version);
    __xstat64, __fxstat64(version);
}

/// The rxe provider maps its rings from the device's descriptor.
macro_rules! mmap_functions {
    ($($name:ident($offset:ty);)*) => {$(
        /// # Safety
        /// As for the C library's function.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(at: *mut c_void, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: $offset) -> isize {
            let channel = channel::is_in_use().then(|| Channel::of(fd)).flatten();
            let rings = channel.map(|channel| sys::undisturbed(|| channel.fetch(protocol::Request::FetchRings)));
            let fd = match &rings {
                Some(Err(errno)) => return sys::to_c(Err(*errno)),
                Some(Ok(rings)) => rings.as_raw_fd(),
                None => fd,
            };
            // SAFETY: the caller's own arguments go to the function that it meant.
            unsafe { next!($name(at: *mut c_void, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: $offset) -> isize) }
        }
    )*};
}

mmap_functions! {
    mmap(c_long);
    mmap64(i64);
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: usize) -> isize {
    let handler = crashes::in_place_of(number, handler);
    // SAFETY: the caller's own arguments go to the function that it meant, or our handler does.
    unsafe { next!(signal(number: c_int, handler: usize) -> isize) }
}

/// # Safety
/// As for the C library's function. Its structure begins with the handler.
#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(number: c_int, new: *const usize, old: *mut usize) -> c_int {
    // SAFETY: the caller's own arguments go to the function that it meant.
    unsafe {
        let is_replaced =
            new.as_ref().is_some_and(|&handler| crashes::in_place_of(number, handler) != handler);
        let result = next!(sigaction(number: c_int, new: *const usize, old: *mut usize) -> c_int);
        if is_replaced {
            signal(number, crashes::DEFAULT);
        }
        result
    }
}

/// It ends through the function's other name, since `dlsym` is unsafe where this is called.
#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    crashes::before_exit();
    sys::_Exit(status)
}

#[unsafe(no_mangle)]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if let Err(errno) = discovery::allow_socket(domain, protocol) {
        return sys::to_c(Err(errno));
    }
    // SAFETY: the caller's own arguments go to the function that it meant.
    unsafe { next!(socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int) }
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendmsg(
    fd: c_int,
    message: *const sys::Message,
    flags: c_int,
) -> isize {
    // SAFETY: the caller gives a valid message, or null, and its arguments go to the function that it meant.
    unsafe {
        match message.as_ref().map_or(Ok(()), |message| discovery::allow_message(message)) {
            Ok(()) => {
                next!(sendmsg(fd: c_int, message: *const sys::Message, flags: c_int) -> isize)
            }
            Err(errno) => sys::to_c(Err(errno)),
        }
    }
}

/// # Safety
/// As for the C library's function. On a channel, the addresses inside the command must be valid
/// too, or null.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(fd: c_int, buffer: *const u8, len: usize) -> isize {
    // SAFETY: the caller gives `len` readable bytes.
    let bytes = (!buffer.is_null() && len <= protocol::MAX_COMMAND)
        .then(|| unsafe { slice::from_raw_parts(buffer, len) });
    if let Some(bytes) = bytes.filter(|bytes| might_be_command(bytes)) {
        // SAFETY: the caller vouches for the addresses in its command.
        let result = Channel::of(fd).map(|channel| unsafe {
            if channel.name.role == Role::Cm {
                cm::write(channel, bytes)
            } else {
                verbs::write(channel, bytes)
            }
        });
        if result != Some(Ok(())) && channel::is_in_use() {
            cm::linger_if_closed(fd, bytes, result);
        }
        if let Some(result) = result {
            return sys::to_c(result.map(|()| len as isize));
        }
    }
    // SAFETY: the caller's own arguments go to the function that it meant.
    unsafe { next!(write(fd: c_int, buffer: *const u8, len: usize) -> isize) }
}

/// A cheap test that spares nearly all of a program's other writes a system call. A program that
/// has opened no device may still have kept a channel over `exec`.
fn might_be_command(mut bytes: &[u8]) -> bool {
    match bytes.len() {
        ..=8 => channel::is_in_use(),
        _ => protocol::take(&mut bytes)
            .is_some_and(|code| u32::from_ne_bytes(code) & !protocol::verbs_code::EXTENDED < 256),
    }
}
