//! One `open` of a device, by one of its descriptors.

use std::env;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::areas::Mapped;
use crate::protocol::caller::errno::*;
use crate::protocol::caller::{Caller, Socket};
use crate::protocol::{self, Errno, Name, Request, Role, Ticket, Welcome};
use crate::sys::{self, ECONNRESET};

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Whether this process has used a channel. Until then, most calls pass us by unexamined.
pub(crate) fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

#[derive(Clone, Copy)]
pub(crate) struct Channel {
    pub(crate) fd: RawFd,
    pub(crate) name: Name,
}

impl Channel {
    /// This is the only time that the server is sought by its path.
    pub(crate) fn open(role: Role, flags: c_int) -> Result<RawFd, Errno> {
        let path =
            env::var_os(protocol::SOCKET_VARIABLE).unwrap_or(protocol::DEFAULT_SOCKET.into());
        let socket = sys::connect_to(path.as_encoded_bytes(), flags & sys::O_CLOEXEC)?;
        // A server that has no room says so and hangs up, perhaps before this is sent.
        let _ = sys::send(socket.as_raw_fd(), &role.hello(), None);
        let mut buffer = [0; Welcome::LEN];
        let (welcome, memory) = sys::await_message(&socket, &mut buffer);
        let name = Welcome::decode(welcome).ok_or(ENODEV)?.0?;
        // Mapping the area now lets later calls work with no descriptor free.
        Mapped::get(name.area, || memory)?;
        sys::set_name(&socket, &name.encode())?;
        sys::set_nonblocking(&socket, flags & sys::O_NONBLOCK != 0);
        IS_IN_USE.store(true, Relaxed);
        Ok(socket.into_raw_fd())
    }

    pub(crate) fn of(fd: RawFd) -> Option<Self> {
        let name = Name::decode(&sys::keeping_errno(|| sys::own_name(fd))?)?;
        IS_IN_USE.store(true, Relaxed);
        Some(Self { fd, name })
    }

    /// Another thread can close the descriptor at any time, and its number can then be reused.
    fn check_open(self) -> Result<(), Errno> {
        Self::of(self.fd).filter(|now| now.name == self.name).map(drop).ok_or(EBADF)
    }

    /// Gets a descriptor from the server.
    pub(crate) fn fetch(self, request: Request<'_>) -> Result<OwnedFd, Errno> {
        let [ours, theirs] = sys::socket_pair()?;
        Descriptor { channel: self, attached: Some(theirs.as_fd()) }
            .send(request, Ticket::default())?;
        drop(theirs);
        sys::await_message(&ours, &mut [0]).1
    }

    pub(crate) fn area(self) -> Result<Mapped, Errno> {
        Mapped::get(self.name.area, || sys::undisturbed(|| self.fetch(Request::FetchArea)))
    }

    /// Runs `work` with the means to call the server. `attached` goes with each request.
    pub(crate) fn with_caller<T>(
        self,
        attached: Option<BorrowedFd<'_>>,
        work: impl FnOnce(Caller<'_, Descriptor<'_>>) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        let area = self.area()?;
        let socket = Descriptor { channel: self, attached };
        sys::keeping_errno(|| work(Caller { socket, area: &area, channel: self.name.channel }))
    }
}

/// A channel's descriptor, as a caller uses it. Only the wait for an event can be cancelled.
pub(crate) struct Descriptor<'a> {
    channel: Channel,
    attached: Option<BorrowedFd<'a>>,
}

impl Socket for Descriptor<'_> {
    fn send(&self, request: Request<'_>, ticket: Ticket) -> Result<(), Errno> {
        let mut buffer = [0; protocol::MAX_MESSAGE];
        let message = request.encode(ticket, &mut buffer);
        sys::undisturbed(|| sys::send(self.channel.fd, message, self.attached))
    }

    fn sleep(&self, word: &AtomicU32, value: u32) -> Result<(), Errno> {
        if sys::futex_wait(word, value) {
            return Ok(());
        }
        self.channel.check_open()?;
        if sys::undisturbed(|| sys::has_hung_up(self.channel.fd)) { Err(ENODEV) } else { Ok(()) }
    }

    fn await_signal(&self) -> Result<(), Errno> {
        let peeked = sys::receive(self.channel.fd, &mut [0], sys::MSG_PEEK);
        self.channel.check_open()?;
        match peeked {
            // A server that dies with commands unread causes this once.
            Ok(_) | Err(ECONNRESET) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    fn has_signal(&self) -> bool {
        let flags = sys::MSG_PEEK | sys::MSG_DONTWAIT;
        sys::receive(self.channel.fd, &mut [0], flags).is_ok() && self.channel.check_open().is_ok()
    }

    fn take_signal(&self) -> Option<u64> {
        let mut signal = [0; 8];
        self.channel.check_open().ok()?;
        let len =
            sys::undisturbed(|| sys::receive(self.channel.fd, &mut signal, sys::MSG_DONTWAIT));
        (len == Ok(signal.len())).then_some(u64::from_ne_bytes(signal))
    }

    fn process(&self) -> u32 {
        std::process::id()
    }

    fn has_died(&self, pid: u32) -> bool {
        !sys::process_exists(pid)
    }
}
