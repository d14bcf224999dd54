//! Completion channels and asynchronous events. The program reads either from a pipe, one record at
//! a time, and each record begins with the program's name for the object that raised it.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_setfl, fstat};
use rustix::io::{Result, ioctl_fionread, write};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

use super::allowance::{Allowances, Charge};

/// The sizes of `ib_uverbs_comp_event_desc` and `ib_uverbs_async_event_desc`.
pub(super) const COMPLETION_RECORD: usize = 8;
pub(super) const ASYNC_RECORD: usize = 16;
/// A pipe that fills grows to this, the most that Linux allows by default. Further events are lost.
const MAX_PIPE_LEN: usize = 1 << 20;

pub(super) struct EventPipe {
    writer: OwnedFd,
    record_len: usize,
    _descriptor: Charge,
}

impl EventPipe {
    /// Also gives the program's end.
    pub(super) fn new(record_len: usize, allowances: &Allowances) -> Result<(Rc<Self>, OwnedFd)> {
        let (_descriptor, (reader, writer)) =
            (allowances.descriptors.take(1)?, pipe_with(PipeFlags::CLOEXEC)?);
        fcntl_setfl(&writer, OFlags::NONBLOCK)?;
        Ok((Rc::new(Self { writer, record_len, _descriptor }), reader))
    }

    /// Whether `fd` is the program's end.
    pub(super) fn is_read_by(&self, fd: impl AsFd) -> bool {
        let identity = |fd| fstat(fd).map(|status| (status.st_dev, status.st_ino));
        identity(fd.as_fd()) == identity(self.writer.as_fd())
    }

    pub(super) fn is_closed(&self) -> bool {
        poll(&mut [PollFd::new(&self.writer, PollFlags::empty())], Some(&Timespec::default()))
            == Ok(1)
    }

    /// The events of the object that the program calls `name`.
    pub(super) fn source(self: &Rc<Self>, name: u64) -> EventSource {
        EventSource { pipe: Rc::clone(self), name, raised: Cell::new(0) }
    }

    fn push(&self, record: &[u8]) -> bool {
        let grow = |_| {
            fcntl_setpipe_size(&self.writer, MAX_PIPE_LEN).and_then(|_| write(&self.writer, record))
        };
        write(&self.writer, record).or_else(grow).is_ok()
    }

    /// The program's end may block, so this opens an end of its own.
    fn take_unread(&self) -> Vec<u8> {
        let mut unread = Vec::new();
        if ioctl_fionread(&self.writer) != Ok(0) {
            let path = format!("/proc/self/fd/{}", self.writer.as_raw_fd());
            // The read ends with EAGAIN.
            let _ = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)
                .and_then(|mut it| it.read_to_end(&mut unread));
        }
        unread
    }
}

pub(super) struct EventSource {
    pipe: Rc<EventPipe>,
    name: u64,
    raised: Cell<u32>,
}

impl EventSource {
    /// A completion channel's record has no place for the `kind`.
    pub(super) fn raise(&self, kind: u32) {
        let record = [&self.name.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 4]].concat();
        let is_raised = self.pipe.push(&record[..self.pipe.record_len]);
        self.raised.update(|count| count.wrapping_add(is_raised.into()));
    }

    /// Takes back the events that are unread, and gives how many were read. The program's destroy
    /// waits until it has acknowledged that many.
    pub(super) fn retire(&self) -> u32 {
        let unread = if self.raised.get() == 0 { Vec::new() } else { self.pipe.take_unread() };
        let (own, others): (Vec<_>, Vec<_>) = unread
            .chunks(self.pipe.record_len)
            .partition(|it| it.starts_with(&self.name.to_ne_bytes()));
        others.into_iter().for_each(|record| _ = self.pipe.push(record));
        self.raised.get().wrapping_sub(own.len() as u32)
    }
}
