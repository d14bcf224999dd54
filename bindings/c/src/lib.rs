//! The C library. It turns arguments and results, and holds no protocol.
//!
//! Every function is unsafe for one reason, which the header states: a pointer must be null, or
//! valid for the size that goes with it. [`pointers`] is where they are followed.
#![no_std]
#![allow(unsafe_code, reason = "all of it is called from C")]
#![allow(unreachable_pub, reason = "`pub` marks what goes in the header")]
#![allow(non_camel_case_types, reason = "the names are C's")]

#[cfg(feature = "linux")]
extern crate std;

mod arena;
mod calls;
#[cfg(feature = "linux")]
mod data_path;
#[cfg(feature = "linux")]
mod endpoint;
mod error;
mod events;
mod handle;
mod lookups;
mod packets;
mod pointers;
mod queries;
#[cfg(feature = "linux")]
mod shared_port;
mod text;
mod types;
mod udp;
mod wording;

#[cfg(not(feature = "linux"))]
#[panic_handler]
fn halt(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
