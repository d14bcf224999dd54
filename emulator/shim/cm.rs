//! Writing to the rdma_cm device: following a command's pointers and descriptors.

use std::os::fd::RawFd;
use std::time::Duration;

use crate::abi::caller::Command;
use crate::abi::codes::Errno;
use crate::abi::codes::code::*;
use crate::abi::codes::errno::{EFAULT, EINVAL};
use crate::abi::protocol::{MAX_OPTION, Request, Role};
use crate::channel::Channel;
use crate::pointers::{self, Use};
use crate::sys;

/// Where a command's response goes, if it has one.
fn response_address(command: Command<'_>) -> Option<u64> {
    let offset = match command.code {
        CREATE_ID => 8,
        DESTROY_ID | QUERY_ROUTE | INIT_QP_ATTR | GET_EVENT | MIGRATE_ID | QUERY => 0,
        JOIN_IP_MCAST | JOIN_MCAST | LEAVE_MCAST => 0,
        _ => return None,
    };
    Some(command.at(offset).map_or(0, u64::from_ne_bytes))
}

/// The address and the length of an option's value.
fn option(command: Command<'_>) -> Option<(u64, usize)> {
    let (address, len) = (u64::from_ne_bytes(command.at(0)?), u32::from_ne_bytes(command.at(20)?));
    (command.code == SET_OPTION && len != 0).then_some((address, len as usize))
}

/// # Safety
/// The program has given the addresses in the command for this use.
pub(crate) unsafe fn write(channel: Channel, bytes: &[u8]) -> Result<(), Errno> {
    let command = Command::parse(bytes).ok_or(EINVAL)?;
    let option = match option(command) {
        Some((_, len)) if len > MAX_OPTION => return Err(EINVAL),
        // SAFETY: the caller vouches for the address.
        Some((address, len)) => unsafe { pointers::bytes_at(address, len) }?,
        None => &[],
    };
    // No ID is made, and no event is taken, that the program could not be told of.
    match response_address(command) {
        Some(0) => return Err(EFAULT),
        Some(address) => pointers::check(address, command.room.min(1), Use::Write)?,
        None => {}
    }
    let migration = command.operands().filter(|_| command.code == MIGRATE_ID);
    let source = migration.and_then(|[id, fd]| {
        Some((id, Channel::of(fd as RawFd).filter(|it| it.name.role == Role::Cm)?))
    });
    if let Some((id, source)) = source {
        source.call(Request::Release { id, to: channel.name.channel })?;
    }
    let response = channel.with_caller(&[], |caller| caller.write(command, option))?;
    if let Some((_, source)) = source {
        // The ID may have taken the last of that channel's events with it.
        let _ = source.call(Request::Resignal);
    }
    if let Some(address) = response_address(command) {
        let bytes = response.bytes();
        // SAFETY: the caller vouches for the address, and for this much room there.
        unsafe { pointers::copy_to(address, &bytes[..bytes.len().min(command.room)]) }?;
    }
    Ok(())
}

/// Holds back, for a second, the failure of a wait for an event on a channel that is closed.
///
/// rping closes its channel and exits while another thread goes back to wait, and it exits with a
/// failure if that wait fails first. Our slower calls make that race likelier. librdmacm reads the descriptor
/// from memory that it has freed, so it may be any number.
pub(crate) fn linger(bytes: &[u8]) {
    if Command::parse(bytes).is_some_and(|command| command.code == GET_EVENT) {
        sys::undisturbed(|| std::thread::sleep(Duration::from_secs(1)));
    }
}
