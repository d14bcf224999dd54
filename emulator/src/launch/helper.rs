//! A forked process that does one small job beside us, and ends when we do.
#![allow(unsafe_code, reason = "it forks")]

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::sys::signal::SigSet;
use nix::unistd::{ForkResult, Pid, fork};

pub(super) struct Helper {
    /// The helper reads the end of this once we have dropped it, or have died.
    pub(super) line: UnixStream,
    pid: Pid,
}

impl Helper {
    /// Runs `job` in a process that has every signal blocked, and no descriptor but its end of the line.
    /// Its `name` differs from ours, so that a signal by name does not reach it.
    pub(super) fn start(name: &std::ffi::CStr, job: impl FnOnce(&UnixStream)) -> io::Result<Self> {
        let (line, theirs) = UnixStream::pair()?;
        // SAFETY: the jobs take no lock but the allocator's, which the C library keeps usable over a fork.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            return Ok(Self { line, pid: child });
        }
        let _ = (SigSet::all().thread_block(), rustix::thread::set_name(name));
        let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let open: Vec<i32> =
            open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        for fd in open.into_iter().chain([line.as_raw_fd()]).filter(|fd| *fd != theirs.as_raw_fd())
        {
            // SAFETY: this process never returns to the owners of these descriptors.
            unsafe { libc::close(fd) };
        }
        job(&theirs);
        // SAFETY: this ends the process, and runs none of the parent's destructors.
        unsafe { libc::_exit(0) }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.line.shutdown(std::net::Shutdown::Both);
        let _ = nix::sys::wait::waitpid(self.pid, None);
    }
}
