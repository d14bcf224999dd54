//! One connection to the server, by one of its descriptors.

use std::ffi::c_int;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::abi::area::Response;
use crate::abi::caller::{Caller, Socket};
use crate::abi::codes::Errno;
use crate::abi::codes::errno::*;
use crate::abi::protocol::{
    File, Hello, MAX_BARE_MESSAGE, MAX_MESSAGE, Name, Request, Role, Ticket, Welcome,
};
use crate::mapped::MappedArea;
use crate::{idling, origin, settings, sockets, sys};

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// The area and the key of each low descriptor that was opened as a channel of the CM, or zeros. This
/// saves asking the kernel for its name at each call.
static OPENED: [[AtomicU64; 2]; 1024] = [const { [const { AtomicU64::new(0) }; 2] }; 1024];

/// Whether this process has used a channel. Until then, most calls pass us by unexamined.
pub(crate) fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// These descriptors are about to be closed.
pub(crate) fn forget(fds: RangeInclusive<RawFd>) {
    for [_, key] in fds.map_while(|fd| OPENED.get(fd as usize)) {
        key.store(0, Release);
    }
}

/// Connects to the server. This is the only time that it is sought by its path.
pub(crate) fn connect(role: Role, device: u8) -> Result<(OwnedFd, Name), Errno> {
    let socket = sockets::connect_to(&settings::get().socket)?;
    // A server that has no room says so and hangs up, perhaps before this is sent.
    let _ = sockets::send(
        socket.as_raw_fd(),
        &Hello { role, host: settings::get().host, device }.encode(),
        &[],
    );
    let mut buffer = [0; Welcome::LEN];
    let (welcome, area) = sockets::await_message(socket.as_raw_fd(), &mut buffer);
    let name = Welcome::decode(welcome).ok_or(ENODEV)?.0?;
    if matches!(role, Role::Cm | Role::Verbs) {
        // Mapping the area now lets later calls work with no descriptor free.
        MappedArea::of(name.area, || area)?;
        IS_IN_USE.store(true, Relaxed);
    }
    sockets::set_name(&socket, &name.encode())?;
    Ok((socket, name))
}

/// Opens the rdma_cm device. The descriptor is a real one, so `dup`, `fork`, `poll` and `epoll` need no help.
pub(crate) fn open_cm(flags: c_int) -> Result<RawFd, Errno> {
    let (socket, name) = connect(Role::Cm, 0)?;
    if let Some([area, key]) = OPENED.get(socket.as_raw_fd() as usize) {
        area.store(name.area, Relaxed);
        key.store(name.channel, Release);
    }
    Ok(sys::hand_over(socket, flags))
}

#[derive(Clone, Copy)]
pub(crate) struct Channel {
    pub(crate) fd: RawFd,
    pub(crate) name: Name,
}

impl Channel {
    /// The channel of the CM that this process has opened as `fd`.
    pub(crate) fn opened_as(fd: RawFd) -> Option<Self> {
        let [area, key] = OPENED.get(fd as usize).filter(|_| is_in_use())?;
        let channel = Some(key.load(Acquire)).filter(|key| *key != 0)?;
        Some(Self { fd, name: Name { role: Role::Cm, area: area.load(Relaxed), channel } })
    }

    /// The channel that `fd` is, also after `dup` or `exec`.
    pub(crate) fn of(fd: RawFd) -> Option<Self> {
        Self::opened_as(fd).or_else(|| Self::named(fd))
    }

    fn named(fd: RawFd) -> Option<Self> {
        let name = Name::decode(&sys::keeping_errno(|| sockets::own_name(fd))?)?;
        IS_IN_USE.fetch_or(name.role == Role::Cm, Relaxed);
        Some(Self { fd, name })
    }

    /// Another thread can close the descriptor at any time, and its number can then be reused.
    fn check_open(self) -> Result<(), Errno> {
        Self::of(self.fd).filter(|now| now.name == self.name).map(drop).ok_or(EBADF)
    }

    /// Sends a request that has no reply.
    pub(crate) fn post(
        self,
        request: Request<'_>,
        attached: &[BorrowedFd<'_>],
    ) -> Result<(), Errno> {
        Descriptor { channel: self, attached, wants_origins: false }
            .send(request, Ticket::default())
    }

    /// Gets a descriptor from the server.
    pub(crate) fn fetch(self, file: File) -> Result<OwnedFd, Errno> {
        sys::undisturbed(|| {
            let [ours, theirs] = sockets::socket_pair()?;
            self.post(Request::Fetch(file), &[theirs.as_fd()])?;
            drop(theirs);
            sockets::await_message(ours.as_raw_fd(), &mut [0]).1
        })
    }

    /// Runs `work` with the means to call the server. `attached` goes with each request.
    pub(crate) fn with_caller<T>(
        self,
        attached: &[BorrowedFd<'_>],
        work: impl FnOnce(Caller<'_, Descriptor<'_>>) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        sys::keeping_errno(|| {
            let area = MappedArea::of(self.name.area, || self.fetch(File::Area))?;
            let socket = Descriptor {
                channel: self,
                attached,
                wants_origins: area.get().wants_origins.load(Relaxed) != 0,
            };
            work(Caller { socket, area: area.get(), channel: self.name.channel })
        })
    }

    pub(crate) fn call(self, request: Request<'_>) -> Result<Response, Errno> {
        self.with_caller(&[], |caller| caller.call(request))
    }
}

/// A channel's descriptor, as a caller uses it. Only the wait for an event can be cancelled.
pub(crate) struct Descriptor<'a> {
    channel: Channel,
    attached: &'a [BorrowedFd<'a>],
    wants_origins: bool,
}

impl Socket for Descriptor<'_> {
    fn send(&self, request: Request<'_>, ticket: Ticket) -> Result<(), Errno> {
        let buffer: &mut [u8] = match request {
            Request::Write { .. } => &mut [0; MAX_MESSAGE],
            _ => &mut [0; MAX_BARE_MESSAGE],
        };
        let origin = self.wants_origins.then(origin::here);
        let message = request.encode(ticket, origin.as_ref(), buffer);
        sys::undisturbed(|| sockets::send(self.channel.fd, message, self.attached))
    }

    fn await_briefly(&self, is_answered: impl Fn() -> bool) {
        idling::await_briefly(is_answered);
    }

    fn sleep(&self, word: &AtomicU32, value: u32) -> Result<(), Errno> {
        if sys::futex_wait(word, value) {
            return Ok(());
        }
        Channel::named(self.channel.fd).filter(|now| now.name == self.channel.name).ok_or(EBADF)?;
        if sockets::has_hung_up(self.channel.fd) { Err(ENODEV) } else { Ok(()) }
    }

    fn await_signal(&self) -> Result<(), Errno> {
        let peeked = sockets::receive(self.channel.fd, &mut [0], sockets::MSG_PEEK);
        self.channel.check_open()?;
        match peeked {
            // A server that dies with commands unread causes this once.
            Ok(_) | Err(ECONNRESET) => Ok(()),
            Err(errno) => Err(errno),
        }
    }

    fn take_signal(&self) -> Option<u64> {
        let mut signal = [0; 8];
        self.channel.check_open().ok()?;
        let len = sys::undisturbed(|| {
            sockets::receive(self.channel.fd, &mut signal, sockets::MSG_DONTWAIT)
        });
        (len == Ok(signal.len())).then_some(u64::from_ne_bytes(signal))
    }

    fn process(&self) -> u32 {
        sys::process_id()
    }

    fn has_died(&self, pid: u32) -> bool {
        !sys::process_exists(pid)
    }
}
