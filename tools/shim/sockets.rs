//! Our two kinds of connection to the server.

use std::env;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixStream;

use crate::sys::{self, ECONNRESET, EINTR, EINVAL, ENODEV, Errno};
use crate::wire::{self, Delivery, Reply, Request, Role, Token, Welcome};

/// A channel's socket is named with this and its token, so one system call tells what a descriptor is.
const CHANNEL_PREFIX: &[u8] = b"rdma-cep channel ";

/// One `open` of the device, by one of its descriptors.
#[derive(Clone, Copy)]
pub(crate) struct Channel {
    pub(crate) fd: RawFd,
    pub(crate) token: Token,
}

impl Channel {
    pub(crate) fn open(flags: c_int) -> Result<Self, Errno> {
        let (socket, token) = connect(Role::Channel, flags & sys::O_CLOEXEC)?;
        socket.set_nonblocking(flags & sys::O_NONBLOCK != 0).or(Err(EINVAL))?;
        sys::set_name(&socket, &[CHANNEL_PREFIX, &token].concat())?;
        Ok(Self { fd: socket.into_raw_fd(), token })
    }

    pub(crate) fn of(fd: RawFd) -> Option<Self> {
        let address = sys::undisturbed(|| sys::own_address(fd))?;
        let token = address.as_abstract_name()?.strip_prefix(CHANNEL_PREFIX)?.try_into().ok()?;
        Some(Self { fd, token })
    }

    pub(crate) fn send(self, request: &Request<'_>) -> Result<(), Errno> {
        sys::send_all(self.fd, &request.encode()).or(Err(ENODEV))
    }

    /// It never waits. `None` says that the server has gone.
    pub(crate) fn read(self) -> Result<Option<Delivery>, Errno> {
        let mut buffer = [0; wire::MAX_MESSAGE];
        match sys::receive(self.fd, &mut buffer, sys::MSG_DONTWAIT) {
            // A server that left commands unread says so once, ahead of its last events.
            Err(ECONNRESET) => self.read(),
            message => message.map(Delivery::decode),
        }
    }

    pub(crate) fn is_dead(self) -> bool {
        is_dead(self.fd)
    }
}

/// The way for one caller's replies.
pub(crate) struct Line {
    socket: UnixStream,
    token: Token,
    inode: u64,
}

impl Line {
    pub(crate) fn open() -> Result<Self, Errno> {
        let (socket, token) = connect(Role::Line, sys::O_CLOEXEC)?;
        Ok(Self { inode: sys::inode(socket.as_raw_fd()), socket, token })
    }

    /// A program that becomes a daemon closes descriptors that it does not know, and reuses them.
    pub(crate) fn is_intact(&self) -> bool {
        sys::inode(self.socket.as_raw_fd()) == self.inode
    }

    pub(crate) fn close(self) {
        if !self.is_intact() {
            std::mem::forget(self.socket);
        }
    }

    pub(crate) fn call(&self, channel: Channel, command: &[u8], option: &[u8]) -> Option<Reply> {
        channel.send(&Request { line: Some(self.token), command, option }).ok()?;
        await_message(&self.socket, Reply::decode)
    }

    pub(crate) fn is_dead(&self) -> bool {
        is_dead(self.socket.as_raw_fd())
    }
}

fn connect(role: Role, flags: c_int) -> Result<(UnixStream, Token), Errno> {
    let path = env::var_os(wire::SOCKET_VARIABLE).unwrap_or(wire::DEFAULT_SOCKET.into());
    let socket = sys::connect_to(path.as_ref(), flags)?;
    // A server that has no room says so and hangs up, perhaps before this is sent.
    let _ = sys::send_all(socket.as_raw_fd(), &role.hello());
    match await_message(&socket, Welcome::decode).ok_or(ENODEV)? {
        Welcome { errno: 0, token } => Ok((socket, token)),
        Welcome { errno, .. } => Err(errno),
    }
}

fn await_message<T>(socket: &UnixStream, decode: fn(&[u8]) -> Option<T>) -> Option<T> {
    let mut buffer = [0; wire::MAX_MESSAGE];
    loop {
        match sys::receive(socket.as_raw_fd(), &mut buffer, 0) {
            Err(EINTR) => {}
            message => return decode(message.ok()?),
        }
    }
}

/// The server ignores what is not a request, so this only finds out whether it is there.
fn is_dead(fd: RawFd) -> bool {
    sys::send_all(fd, &[0]).is_err()
}
