//! The requests of `ptrace` that the tracer makes. nix has them too, but it can pass on no real-time signal.
#![allow(unsafe_code, reason = "it makes a system call")]

use std::io;

use libc::{c_int, c_long};

/// A thread that is stopped, and waits for its tracer.
///
/// A request fails only if the thread has been killed meanwhile. Its end is then reported as usual.
#[derive(Clone, Copy)]
pub(super) struct Stopped(pub(super) i32);

/// # Safety
/// `data` is what `request` expects. If that is an address, the kernel may write there.
unsafe fn ptrace(request: c_long, thread: i32, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: the caller promises it.
    match unsafe { libc::syscall(libc::SYS_ptrace, request, c_long::from(thread), address, data) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Begins to trace a thread, and the threads and forks that it makes. This does not stop it.
pub(super) fn seize(thread: i32) -> io::Result<()> {
    let options = libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACEEXIT;
    // SAFETY: the request takes only a number.
    unsafe { ptrace(libc::PTRACE_SEIZE as _, thread, 0, options as usize) }
}

impl Stopped {
    /// Lets the thread go on, and take `signal` unless that is 0.
    pub(super) fn resume(self, signal: c_int) {
        // SAFETY: the request takes only a number.
        let _ = unsafe { ptrace(libc::PTRACE_CONT as _, self.0, 0, signal as usize) };
    }

    /// Leaves the thread stopped until it gets SIGCONT, as it would be with no tracer.
    pub(super) fn listen(self) {
        // SAFETY: the request takes nothing.
        let _ = unsafe { ptrace(libc::PTRACE_LISTEN as _, self.0, 0, 0) };
    }

    /// Lets the thread go on with no tracer.
    pub(super) fn detach(self) {
        // SAFETY: the request takes only a number.
        let _ = unsafe { ptrace(libc::PTRACE_DETACH as _, self.0, 0, 0) };
    }

    /// The status with which the thread is about to end, in the form that `wait` gives.
    pub(super) fn exit_status(self) -> Option<c_int> {
        let mut status: libc::c_ulong = 0;
        let address = (&raw mut status).expose_provenance();
        // SAFETY: the request writes one `unsigned long`.
        unsafe { ptrace(libc::PTRACE_GETEVENTMSG as _, self.0, 0, address) }.ok()?;
        Some(status as c_int)
    }

    /// The general registers, in the kernel's order.
    pub(super) fn registers(self) -> Option<[u64; 34]> {
        let mut words = [0; 34];
        let mut buffer =
            libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(&words) };
        let (set, address) = (libc::NT_PRSTATUS as usize, (&raw mut buffer).expose_provenance());
        // SAFETY: the request writes no more than `buffer` describes.
        unsafe { ptrace(libc::PTRACE_GETREGSET as _, self.0, set, address) }.ok()?;
        Some(words)
    }
}
