//! The library that `cepctl run` preloads. It stands in for `/dev/infiniband/rdma_cm`, and passes
//! each command that librdmacm writes there to `cepctl serve`.
//!
//! A channel is a real descriptor, so `close`, `dup`, `fork`, `poll` and `epoll` need no help.
//! `build.rs` compiles this with `rustc` alone, so it uses no crate.
#![allow(unsafe_code, reason = "it replaces functions of the C library")]

mod command;
mod device;
mod ids;
mod sockets;
mod sys;
#[allow(dead_code, reason = "the server uses the other half")]
#[path = "../src/serve/wire.rs"]
mod wire;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::slice;

use crate::sockets::Channel;
use crate::sys::next;

const DEVICE: &CStr = c"/dev/infiniband/rdma_cm";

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
            if !path.is_null() && unsafe { CStr::from_ptr(path) } == DEVICE {
                return sys::to_c(device::open(flags));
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

/// librdmacm checks that what it opened is a character device. `struct stat` differs between
/// machines, so a channel is described by describing a real one.
macro_rules! stat_functions {
    ($($name:ident($($version:ident)?);)*) => {$(
        /// # Safety
        /// As for the C library's function.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($version: c_int,)? fd: c_int, status: *mut c_void) -> c_int {
            let is_channel = device::is_in_use() && Channel::of(fd).is_some();
            let stand_in = is_channel.then(|| sys::character_device(DEVICE)).flatten();
            let fd = stand_in.as_ref().map_or(fd, std::os::fd::AsRawFd::as_raw_fd);
            // SAFETY: the caller's own buffer goes to the function that it meant.
            unsafe { next!($name($($version: c_int,)? fd: c_int, status: *mut c_void) -> c_int) }
        }
    )*};
}

stat_functions! {
    fstat();
    fstat64();
    __fxstat(version);
    __fxstat64(version);
}

/// # Safety
/// As for the C library's function. On a channel, the addresses inside the command must be valid
/// too, or null.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(fd: c_int, buffer: *const u8, len: usize) -> isize {
    if device::is_in_use() && !buffer.is_null() && len <= wire::MAX_COMMAND {
        // SAFETY: the caller gives `len` readable bytes.
        let bytes = unsafe { slice::from_raw_parts(buffer, len) };
        // SAFETY: the caller vouches for the addresses in its command.
        let call = |channel| unsafe { device::write(channel, bytes) };
        let result = command::might_be(bytes).then_some(fd).and_then(Channel::of).map(call);
        if result != Some(Ok(())) {
            device::linger_if_closed(fd, bytes);
        }
        if let Some(result) = result {
            return sys::to_c(result.map(|()| len as isize));
        }
    }
    // SAFETY: the caller's own arguments go to the function that it meant.
    unsafe { next!(write(fd: c_int, buffer: *const u8, len: usize) -> isize) }
}
