//! The pipe from which a program reads its completion events, or its asynchronous ones.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::rc::Rc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, fchmod, fcntl_setfl, fstat};
use rustix::io::{Errno, ioctl_fionread, write};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

use super::EventQueue;
use super::shared::failure;
use crate::abi::protocol::EVENTS_MODE;
use crate::allowance::{Allowance, Charge};
use crate::refusal::Result;

/// A pipe that fills grows to this, the most that Linux allows by default. Further events are lost.
const MAX_PIPE_LEN: usize = 1 << 20;

/// It is set whenever an event does not fit its pipe. All the pipes of a server share one.
pub(crate) type HasLostEvents = Rc<Cell<bool>>;

pub(crate) struct EventPipe {
    /// `None` once the pipe is closed.
    writer: RefCell<Option<OwnedFd>>,
    /// The program names the pipe by this.
    pub(crate) inode: u64,
    has_lost_events: HasLostEvents,
    _charge: Charge,
}

impl EventPipe {
    /// Also gives the program's end.
    pub(crate) fn new(
        descriptors: &Allowance,
        has_lost_events: HasLostEvents,
    ) -> Result<(Self, OwnedFd)> {
        let _charge = descriptors.take(1)?;
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC).map_err(failure)?;
        fcntl_setfl(&writer, OFlags::NONBLOCK).map_err(failure)?;
        let _ = fchmod(&writer, Mode::from_raw_mode(EVENTS_MODE));
        let inode = fstat(&writer).map_err(failure)?.st_ino;
        Ok((Self { writer: RefCell::new(Some(writer)), inode, has_lost_events, _charge }, reader))
    }

    /// Whether the program still has its end.
    pub(crate) fn has_reader(&self) -> bool {
        self.writer.borrow().as_ref().is_some_and(|writer| {
            poll(&mut [PollFd::new(writer, PollFlags::empty())], Some(&Timespec::default()))
                == Ok(0)
        })
    }
}

impl EventQueue for EventPipe {
    fn push(&self, record: &[u8]) -> bool {
        self.writer.borrow().as_ref().is_some_and(|writer| match write(writer, record) {
            Err(Errno::AGAIN) => {
                let grown = fcntl_setpipe_size(writer, MAX_PIPE_LEN);
                let fits = grown.and_then(|_| write(writer, record)).is_ok();
                self.has_lost_events.update(|has_lost| has_lost || !fits);
                fits
            }
            written => written.is_ok(),
        })
    }

    fn take_unread(&self) -> Vec<u8> {
        let mut unread = Vec::new();
        if let Some(writer) = self.writer.borrow().as_ref().filter(|it| ioctl_fionread(it) != Ok(0))
        {
            // The program's end may block, so this opens another, whose read ends with EAGAIN.
            let path = format!("/proc/self/fd/{}", writer.as_raw_fd());
            let reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
            let _ = reader.and_then(|mut reader| reader.read_to_end(&mut unread));
        }
        unread
    }

    fn close(&self) {
        self.writer.take();
    }
}
