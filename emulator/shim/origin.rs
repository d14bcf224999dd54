//! Under `--strict`: from where in the program a call comes.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;

use crate::abi::protocol::Origin;
use crate::sys;

struct Walk {
    origin: Origin,
    count: usize,
    /// Where the shim's own code is.
    own: std::ops::Range<usize>,
}

#[allow(improper_ctypes, reason = "the unwinder only passes the walk on")]
unsafe extern "C" {
    fn _Unwind_Backtrace(
        step: unsafe extern "C" fn(*mut c_void, &mut Walk) -> c_int,
        walk: &mut Walk,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    /// The linker puts this at the start of the shim.
    static __ehdr_start: u8;
}

/// Variables come after all of the code.
static AFTER_CODE: AtomicBool = AtomicBool::new(false);

/// # Safety
/// `frame` comes from the unwinder.
unsafe extern "C" fn step(frame: *mut c_void, walk: &mut Walk) -> c_int {
    const GO_ON: c_int = 0;
    const STOP: c_int = 4;
    // SAFETY: the caller promises it.
    let address = unsafe { _Unwind_GetIP(frame) };
    if !walk.own.contains(&address) {
        walk.origin.frames[walk.count] = address as u64;
        walk.count += 1;
    }
    if walk.count < walk.origin.frames.len() { GO_ON } else { STOP }
}

pub(crate) fn here() -> Origin {
    let origin = Origin { thread: sys::thread_id().into(), ..Origin::default() };
    let mut walk = Walk {
        origin,
        count: 0,
        own: (&raw const __ehdr_start).addr()..(&raw const AFTER_CODE).addr(),
    };
    // SAFETY: `step` has the signature that the unwinder expects.
    unsafe { _Unwind_Backtrace(step, &mut walk) };
    walk.origin
}
