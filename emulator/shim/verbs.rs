//! Writing to the verbs device: where a command's response goes, and the descriptors that go with it.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use crate::channel::Channel;
use crate::protocol::arming::Arming;
use crate::protocol::caller::errno::{EINVAL, ENODEV};
use crate::protocol::verbs_code::*;
use crate::protocol::{Errno, Request, take};
use crate::sys::{self, EACCES, EFAULT, EIO};

/// The access flags with which the device may write to a region.
const WRITE_ACCESS: u32 = 1 | 2 | 8 | 16;

fn number<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    take(&mut bytes.get(offset..)?)
}

/// The command, the address of its response, and how many bytes fit there.
fn header(bytes: &[u8]) -> Option<(u32, u64, usize)> {
    let code = u32::from_ne_bytes(number(bytes, 0)?);
    if code == MODIFY_SRQ {
        // It has no response, but the provider asks where the resized ring is.
        return Some((code, number(bytes, 24).map_or(0, u64::from_ne_bytes), 16));
    }
    let words = |offset| number(bytes, offset).map(|it| usize::from(u16::from_ne_bytes(it)));
    let room = if code & EXTENDED == 0 { words(6)? * 4 } else { (words(6)? + words(18)?) * 8 };
    Some((code, number(bytes, 8).map_or(0, u64::from_ne_bytes), room))
}

/// A number means nothing to the server, so the descriptor itself goes with the command.
fn completion_channel(code: u32, command: &[u8]) -> Option<RawFd> {
    let offset = match code {
        CREATE_CQ => 32,
        CREATE_CQ_EX => 40,
        _ => return None,
    };
    number(command, offset).map(RawFd::from_ne_bytes).filter(|fd| *fd >= 0)
}

/// Carries out `REQ_NOTIFY_CQ` in the CQ's register. `None` leaves it to the server.
fn arm_in_place(channel: Channel, command: &[u8]) -> Option<()> {
    let [cq, solicited_only] = [number(command, 8)?, number(command, 12)?].map(u32::from_ne_bytes);
    let area = channel.area().ok()?;
    area.register(channel.name.channel, cq)?.arm(Arming::requested(solicited_only)).then_some(())
}

/// # Safety
/// The response address in the command must be valid, or null.
pub(crate) unsafe fn write(channel: Channel, command: &[u8]) -> Result<(), Errno> {
    let (code, address, room) = header(command).ok_or(EINVAL)?;
    if code == REQ_NOTIFY_CQ && arm_in_place(channel, command).is_some() {
        return Ok(());
    }
    let (attached, returns) = match code {
        REG_MR => (Some(sys::undisturbed(|| memory_for(channel, command))?), None),
        GET_CONTEXT | CREATE_COMP_CHANNEL => {
            sys::socket_pair().map(|[ours, theirs]| (Some(theirs), Some(ours)))?
        }
        _ => (None, None),
    };
    let request = Request::Write { command, option: &[] };
    // SAFETY: the descriptor is only passed to the kernel, which checks it.
    let named = completion_channel(code, command).map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
    let response = channel
        .with_caller(attached.as_ref().map(AsFd::as_fd).or(named), |caller| caller.call(request));
    // As the kernel does once a device has been removed.
    let response = response.map_err(|errno| if errno == ENODEV { EIO } else { errno })?;
    let response = &response.bytes()[..response.bytes().len().min(room)];
    if address == 0 && !response.is_empty() {
        return Err(EFAULT);
    }
    // SAFETY: the caller vouches for the address, and for this much room there.
    unsafe { sys::copy_to(address, response) };
    if let Some(returns) = returns.filter(|_| response.len() >= 4) {
        drop(attached);
        let made = sys::undisturbed(|| sys::await_message(&returns, &mut [0]).1)?;
        // SAFETY: both of these responses begin with the descriptor.
        unsafe { sys::copy_to(address, &made.into_raw_fd().to_ne_bytes()) };
    }
    Ok(())
}

/// The descriptor through which the server reaches a region. It gives all of this process's memory,
/// read-only pages too, so the server's user and the region's protection are checked here.
fn memory_for(channel: Channel, command: &[u8]) -> Result<OwnedFd, Errno> {
    let wide = |offset| number(command, offset).map(u64::from_ne_bytes).ok_or(EINVAL);
    let (start, len) = (wide(16)?, wide(24)?);
    let is_written = number(command, 44).map(u32::from_ne_bytes).ok_or(EINVAL)? & WRITE_ACCESS != 0;
    if !sys::is_peer_trusted(channel.fd) {
        return Err(EACCES);
    }
    let unreachable = |error: std::io::Error| error.raw_os_error().unwrap_or(EACCES);
    let maps = fs::read("/proc/thread-self/maps").map_err(unreachable)?;
    if !covers(
        &maps,
        start,
        start.checked_add(len).ok_or(EINVAL)?,
        if is_written { b"rw" } else { b"r" },
    ) {
        return Err(EFAULT);
    }
    // The server keeps one descriptor for each file, so the process's is better than a thread's.
    // It is gone once the first thread has ended.
    let has_first_thread = fs::read_link("/proc/self/exe").is_ok();
    let path = if has_first_thread { "/proc/self/mem" } else { "/proc/thread-self/mem" };
    Ok(File::options().read(true).write(true).open(path).map_err(unreachable)?.into())
}

/// Whether mappings with the `rights` cover all from `start` to `end`. The lines of `maps` are in order.
fn covers(maps: &[u8], mut start: u64, end: u64, rights: &[u8]) -> bool {
    let hex = |text: &[u8]| u64::from_str_radix(str::from_utf8(text).ok()?, 16).ok();
    for line in maps.split(|&byte| byte == b'\n') {
        let mut fields = line.splitn(3, |&byte| byte == b'-' || byte == b' ');
        if let (Some(from), Some(to), Some(rest)) =
            (fields.next().and_then(hex), fields.next().and_then(hex), fields.next())
            && (from..to).contains(&start)
            && rest.starts_with(rights)
        {
            start = to;
        }
    }
    start >= end
}
