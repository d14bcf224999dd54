//! Opening the device and writing to it, as calls to the server.

use std::cell::RefCell;
use std::ffi::c_int;
use std::iter;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::command::{self, Command};
use crate::ids::Ids;
use crate::sockets::{Channel, Line};
use crate::sys::{self, EAGAIN, EFAULT, EINTR, EINVAL, ENODEV, Errno};
use crate::wire::code::{DESTROY_ID, GET_EVENT, INIT_QP_ATTR, OFFER, QUERY};
use crate::wire::{self, Delivery, Request, Token};

static FIRST_OPEN: Once = Once::new();
static SHARED: Mutex<Shared> = Mutex::new(Shared { idle_lines: Vec::new(), ids: Ids::new() });

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, Shared>>> = const { RefCell::new(None) };
}

/// Events are read under the lock on this. Only a recall holds it while it waits for the server.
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
    if let Some(mut shared) = HELD_OVER_FORK.take() {
        shared.ids.distrust();
    }
}

extern "C" fn after_fork_in_child() {
    if let Some(mut shared) = HELD_OVER_FORK.take() {
        shared.idle_lines.drain(..).for_each(Line::close);
        shared.ids.distrust();
    }
}

pub(crate) fn is_in_use() -> bool {
    FIRST_OPEN.is_completed()
}

pub(crate) fn open(flags: c_int) -> Result<RawFd, Errno> {
    sys::undisturbed(|| {
        FIRST_OPEN.call_once(|| {
            let (parent, child) = (after_fork_in_parent, after_fork_in_child);
            sys::pthread_atfork(Some(before_fork), Some(parent), Some(child));
        });
        Ok(Channel::open(flags)?.fd)
    })
}

fn take_line() -> Result<Line, Errno> {
    while let Some(line) = shared().idle_lines.pop() {
        if line.is_intact() {
            return Ok(line);
        }
        line.close();
    }
    Line::open()
}

/// # Safety
/// The addresses in the command must be valid, or null.
pub(crate) unsafe fn write(channel: Channel, bytes: &[u8]) -> Result<(), Errno> {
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
    let response = if command.code == GET_EVENT && command.room >= command::SHORTEST_EVENT {
        await_event(channel, command)?
    } else {
        sys::undisturbed(|| respond(channel, command, option))?
    };
    if let Some(address) = command.response_address() {
        // SAFETY: the caller vouches for the address, and for this much room there.
        unsafe { sys::copy_to(address, &response[..response.len().min(command.room)]) };
    }
    Ok(())
}

/// rping closes its channel and exits while another thread goes back to wait for an event, and exits
/// with a failure if that wait fails. Our slower calls make that race likelier, so here the failure
/// is held back for a moment. librdmacm reads `fd` from memory that it has freed, so it may be any number.
pub(crate) fn linger_if_closed(fd: RawFd, bytes: &[u8]) {
    if Command::parse(bytes).is_some_and(|command| command.code == GET_EVENT) {
        sys::undisturbed(|| {
            if fd < 0 || sys::inode(fd) == 0 {
                std::thread::sleep(std::time::Duration::from_secs(1));
            }
        });
    }
}

/// Blocks, fails or is interrupted just as the device would.
fn await_event(channel: Channel, command: Command<'_>) -> Result<Vec<u8>, Errno> {
    loop {
        match sys::undisturbed(|| take_event(channel, command)) {
            Err(EAGAIN) => {}
            result => return result,
        }
        if let Err(errno @ (EAGAIN | EINTR)) = sys::receive(channel.fd, &mut [0], sys::MSG_PEEK) {
            return Err(errno);
        }
    }
}

fn take_event(channel: Channel, command: Command<'_>) -> Result<Vec<u8>, Errno> {
    let ids = &mut shared().ids;
    while let Some(Delivery { owner, event, note, .. }) = channel.read()? {
        let key = (channel.token, owner);
        // A destroyed ID's events stay behind if nothing recalled them. An ID may also be unknown
        // because another thread or process has only just brought it here.
        let is_destroyed = || ids.was_just_destroyed(key) || channel.is_dead();
        if ids.events_taken(key).is_some() || !is_destroyed() {
            ids.count_event(key);
            ids.apply(channel.token, note);
            return Ok(event);
        }
    }
    without_server(ids, channel.token, command)
}

/// Deals with a command from the ID's note if it can, and otherwise waits for the server.
fn respond(channel: Channel, command: Command<'_>, option: &[u8]) -> Result<Vec<u8>, Errno> {
    if let (QUERY | INIT_QP_ATTR, Some([id, argument])) = (command.code, command.operands())
        && let Some(response) = shared().ids.answer((channel.token, id), command.code, argument)
        && response.len() <= command.room
    {
        return Ok(response.to_vec());
    }
    let promised = (command.promise()).and_then(|(id, promise)| {
        shared().ids.use_promise((channel.token, id), promise, command.uid())
    });
    if let Some(response) = promised {
        let sent = channel.send(&Request { line: None, command: command.bytes, option });
        // A destroy succeeds without a server too.
        return if command.code == DESTROY_ID { Ok(response) } else { sent.and(Ok(response)) };
    }
    call(channel, command, option)
}

fn call(channel: Channel, command: Command<'_>, option: &[u8]) -> Result<Vec<u8>, Errno> {
    let line = match take_line() {
        Err(_) if channel.is_dead() => {
            return without_server(&mut shared().ids, channel.token, command);
        }
        line => line?,
    };
    let source = command.source_channel().and_then(Channel::of);
    let offer = [OFFER.to_ne_bytes(), [0; 4]];
    let is_offered = source.is_none_or(|from| line.call(from, offer.as_flattened(), &[]).is_some());
    let home = source.unwrap_or(channel);
    let leaving = command.leaving_id().map(|id| (home.token, id));
    let taken = leaving.and_then(|key| shared().ids.events_taken(key)).map(u32::to_ne_bytes);
    let option = taken.as_ref().map_or(option, |taken| taken);
    let mut reply = is_offered.then(|| line.call(channel, command.bytes, option)).flatten();
    let mut shared = shared();
    if reply.as_ref().is_some_and(|reply| reply.recalls) {
        let unread = iter::from_fn(|| home.read().ok()?).take(wire::MAX_UNREAD);
        let numbers: Vec<_> = unread.flat_map(|unread| unread.number.to_ne_bytes()).collect();
        reply = line.call(channel, command.bytes, &numbers);
    }
    let Some(reply) = reply else {
        // An idle line may be to a server that has since been replaced.
        if is_offered && !channel.is_dead() && line.is_dead() {
            drop(shared);
            return call(channel, command, option);
        }
        return without_server(&mut shared.ids, channel.token, command);
    };
    shared.idle_lines.push(line);
    if let Some(note) = reply.note {
        leaving.and_then(|key| shared.ids.remove(key));
        shared.ids.apply(channel.token, note);
    }
    if reply.errno == 0 { Ok(reply.response) } else { Err(reply.errno) }
}

/// With the server gone, so is the device: each ID hears of that once, and can only be destroyed.
fn without_server(ids: &mut Ids, token: Token, command: Command<'_>) -> Result<Vec<u8>, Errno> {
    let response = match (command.code, command.operands()) {
        (GET_EVENT, _) => (ids.next_to_tell(token))
            .map(|(id, uid)| command::device_removal(id, uid, command.room)),
        (DESTROY_ID, Some([id, _])) => {
            ids.remove((token, id)).map(|events_taken| events_taken.to_ne_bytes().to_vec())
        }
        _ => None,
    };
    response.ok_or(ENODEV)
}
