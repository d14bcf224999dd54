//! Under `cepctl faults` alone: noting that a served process is about to die of a bug. A shell or a
//! test runner above it would hide that.
//!
//! Our handler stands in for the default action, also when a program's own handler restores that.
//! Some libraries install a handler that prints a backtrace and exits, which is noted at the exit.

use std::ffi::{CString, c_int};
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use crate::abi::protocol::CRASH_VARIABLE;
use crate::replacing::{hidden, replace};
use crate::{channel, sys};

/// `SIG_DFL`.
pub(crate) const DEFAULT: usize = 0;
/// SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
const SIGNALS: [c_int; 5] = [4, 6, 7, 8, 11];

static LOG: OnceLock<CString> = OnceLock::new();

pub(crate) fn watch_if_asked() {
    let Some(path) =
        std::env::var_os(CRASH_VARIABLE).and_then(|it| CString::new(it.into_vec()).ok())
    else {
        return;
    };
    LOG.get_or_init(|| path);
    sys::atexit(before_exit);
    for number in SIGNALS {
        let mut current = [DEFAULT; 64];
        // SAFETY: the buffer is larger than the structure, and the handler is ours.
        unsafe {
            if sigaction(number, std::ptr::null(), current.as_mut_ptr()) == 0
                && current[0] == DEFAULT
            {
                signal(number, DEFAULT);
            }
        }
    }
}

/// The handler to install where the program asks for `handler`.
pub(crate) fn in_place_of(number: c_int, handler: usize) -> usize {
    let is_watched = handler == DEFAULT && SIGNALS.contains(&number) && LOG.get().is_some();
    if is_watched { on_crash as extern "C" fn(c_int) as usize } else { handler }
}

/// A signal is blocked while its handler runs. A thread that blocks signals for other reasons
/// blocks all of these, or none.
pub(crate) extern "C" fn before_exit() {
    let mut blocked = SIGNALS.into_iter().filter(|&it| LOG.get().is_some() && sys::is_blocked(it));
    if let (Some(number), None) = (blocked.next(), blocked.next()) {
        note(number);
    }
}

fn note(number: c_int) {
    if let Some(mut log) = LOG
        .get()
        .filter(|_| channel::is_in_use())
        .and_then(|path| sys::open(path, 1 | 0o2000).ok().map(std::fs::File::from))
    {
        let _ = log.write([std::process::id().to_ne_bytes(), number.to_ne_bytes()].as_flattened());
    }
}

extern "C" fn on_crash(number: c_int) {
    note(number);
    let handler = DEFAULT;
    // SAFETY: this restores the default action.
    let _: isize = unsafe { hidden!(signal(c_int, usize) -> isize)(number, handler) };
    sys::raise(number);
}

replace! {
    signal(number: c_int, handler: usize) -> isize = |next| next(number, in_place_of(number, handler));
    sigaction(number: c_int, new: *const usize, old: *mut usize) -> c_int = |next| {
        let is_replaced = new.as_ref().is_some_and(|&handler| in_place_of(number, handler) != handler);
        let result = next(number, new, old);
        if is_replaced {
            signal(number, DEFAULT);
        }
        result
    };
}

/// It ends through the function's other name, since `dlsym` is unsafe where this is called.
#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    before_exit();
    sys::_Exit(status)
}
