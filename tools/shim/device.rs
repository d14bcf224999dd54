//! Opening the device and writing to it, as calls to the server.

use std::cell::RefCell;
use std::env;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::command::{self, Command};
use crate::ids::Ids;
use crate::sys::{self, EAGAIN, EFAULT, EINTR, EINVAL, ENODEV, Errno};
use crate::wire::code::{DESTROY_ID, GET_EVENT, INIT_QP_ATTR, OFFER, QUERY};
use crate::wire::{self, Reply, Request, Role, Token, Welcome};

/// The server's own name for its socket, once a channel has been opened.
static SERVER: OnceLock<PathBuf> = OnceLock::new();
static SHARED: Mutex<Shared> = Mutex::new(Shared { idle_lines: Vec::new(), ids: Ids::new() });

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, Shared>>> = const { RefCell::new(None) };
}

/// The lock on this is never held while the server is awaited.
struct Shared {
    idle_lines: Vec<Line>,
    ids: Ids,
}

fn shared() -> MutexGuard<'static, Shared> {
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(shared()));
}

extern "C" fn after_fork_in_parent() {
    HELD_OVER_FORK.take();
}

extern "C" fn after_fork_in_child() {
    if let Some(mut shared) = HELD_OVER_FORK.take() {
        shared.idle_lines.drain(..).for_each(Line::close);
        shared.ids.forget_answers();
    }
}

pub(crate) fn is_in_use() -> bool {
    SERVER.get().is_some()
}

pub(crate) fn is_channel(fd: RawFd) -> bool {
    let is_ours = |server| sys::undisturbed(|| sys::peer_path(fd)).as_ref() == Some(server);
    SERVER.get().is_some_and(is_ours)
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

pub(crate) fn open(flags: c_int) -> Result<RawFd, Errno> {
    sys::undisturbed(|| {
        let (channel, _) = connect(Role::Channel, flags & sys::O_CLOEXEC)?;
        channel.set_nonblocking(flags & sys::O_NONBLOCK != 0).or(Err(EINVAL))?;
        if SERVER.set(sys::peer_path(channel.as_raw_fd()).ok_or(ENODEV)?).is_ok() {
            let (parent, child) = (after_fork_in_parent, after_fork_in_child);
            sys::pthread_atfork(Some(before_fork), Some(parent), Some(child));
        }
        Ok(channel.into_raw_fd())
    })
}

struct Line {
    socket: UnixStream,
    token: Token,
    inode: u64,
}

impl Line {
    fn take() -> Result<Self, Errno> {
        while let Some(line) = shared().idle_lines.pop() {
            if line.is_intact() {
                return Ok(line);
            }
            line.close();
        }
        let (socket, token) = connect(Role::Line, sys::O_CLOEXEC)?;
        Ok(Self { inode: sys::inode(socket.as_raw_fd()), socket, token })
    }

    /// A program that becomes a daemon closes descriptors that it does not know, and reuses them.
    fn is_intact(&self) -> bool {
        sys::inode(self.socket.as_raw_fd()) == self.inode
    }

    fn close(self) {
        if !self.is_intact() {
            std::mem::forget(self.socket);
        }
    }

    fn call(&self, channel: RawFd, command: &[u8], option: &[u8]) -> Option<Reply> {
        sys::send_all(channel, &Request { line: self.token, command, option }.encode()).ok()?;
        await_message(&self.socket, Reply::decode)
    }
}

/// # Safety
/// The addresses in the command must be valid, or null.
pub(crate) unsafe fn write(fd: RawFd, bytes: &[u8]) -> Result<(), Errno> {
    let command = Command::parse(bytes).ok_or(EINVAL)?;
    let option = match command.option() {
        Some((_, len)) if len > wire::MAX_OPTION => return Err(EINVAL),
        Some((0, _)) => return Err(EFAULT),
        // SAFETY: the caller vouches for the address.
        Some((address, len)) => unsafe { sys::bytes_at(address, len) },
        None => &[],
    };
    if command.response_address() == Some(0) {
        return Err(EFAULT);
    }
    let response = loop {
        let awaits_event = command.code == GET_EVENT && command.room >= command::SHORTEST_EVENT;
        let option = if awaits_event && await_signal(fd)? { wire::SIGNAL_AGAIN } else { option };
        match sys::undisturbed(|| respond(fd, command, bytes, option)) {
            // Another thread took the event.
            Err(EAGAIN) if awaits_event => {}
            result => break result?,
        }
    };
    if let Some(address) = command.response_address() {
        // SAFETY: the caller vouches for the address, and for this much room there.
        unsafe { sys::copy_to(address, &response[..response.len().min(command.room)]) };
    }
    Ok(())
}

/// rping closes its channel and exits while another thread goes back to wait for an event, and exits
/// with a failure if that wait fails. Our slower calls make that race likelier, so here the failure
/// is held back for a moment.
pub(crate) fn linger_if_closed(fd: RawFd, bytes: &[u8]) {
    if fd >= 0 && Command::parse(bytes).is_some_and(|command| command.code == GET_EVENT) {
        sys::undisturbed(|| {
            if sys::inode(fd) == 0 {
                std::thread::sleep(std::time::Duration::from_secs(1));
            }
        });
    }
}

/// Blocks, fails or is interrupted just as the device would. Says whether it slept.
fn await_signal(fd: RawFd) -> Result<bool, Errno> {
    let peek = |flags| sys::receive(fd, &mut [0], sys::MSG_PEEK | flags).map(drop);
    if peek(sys::MSG_DONTWAIT) != Err(EAGAIN) {
        return Ok(false);
    }
    match peek(0) {
        Err(errno @ (EAGAIN | EINTR)) => Err(errno),
        _ => Ok(true),
    }
}

fn respond(fd: RawFd, command: Command<'_>, bytes: &[u8], option: &[u8]) -> Result<Vec<u8>, Errno> {
    let channel = sys::inode(fd);
    if let (QUERY | INIT_QP_ATTR, Some([id, argument])) = (command.code, command.operands())
        && let Some(response) = shared().ids.answer((channel, id), command.code, argument)
        && response.len() <= command.room
    {
        return Ok(response.to_vec());
    }
    let source = command.source_channel().filter(|&source| is_channel(source));
    let line = match Line::take() {
        Err(_) if is_dead(fd) => return without_server(channel, command),
        line => line?,
    };
    let offer = [OFFER.to_ne_bytes(), [0; 4]].concat();
    let is_offered = source.is_none_or(|source| line.call(source, &offer, &[]).is_some());
    let Some(reply) = is_offered.then(|| line.call(fd, bytes, option)).flatten() else {
        // An idle line may be to a server that has since been replaced.
        let was_line_at_fault = is_offered && !is_dead(fd) && is_dead(line.socket.as_raw_fd());
        return match was_line_at_fault {
            true => respond(fd, command, bytes, option),
            false => without_server(channel, command),
        };
    };
    let drained = [(Some(fd), reply.drained), (source, reply.source_drained)];
    for fd in drained.into_iter().filter_map(|(fd, drained)| fd.filter(|_| drained)) {
        let _ = sys::receive(fd, &mut [0], sys::MSG_DONTWAIT);
    }
    let mut shared = shared();
    shared.idle_lines.push(line);
    for note in reply.notes {
        if let Some(source) = source {
            shared.ids.remove(sys::inode(source), note.id);
        }
        shared.ids.apply(channel, note);
    }
    if reply.errno == 0 { Ok(reply.response) } else { Err(reply.errno) }
}

/// The server ignores what is not a request, so this only finds out whether it is there.
fn is_dead(fd: RawFd) -> bool {
    sys::send_all(fd, &[0]).is_err()
}

/// With the server gone, so is the device: each ID hears of that once, and can only be destroyed.
fn without_server(channel: u64, command: Command<'_>) -> Result<Vec<u8>, Errno> {
    let ids = &mut shared().ids;
    let response = match (command.code, command.operands()) {
        (GET_EVENT, _) => (ids.next_to_tell(channel))
            .map(|(id, uid)| command::device_removal(id, uid, command.room)),
        (DESTROY_ID, Some([id, _])) => {
            ids.remove(channel, id).map(|events_reported| events_reported.to_ne_bytes().to_vec())
        }
        _ => None,
    };
    response.ok_or(ENODEV)
}
