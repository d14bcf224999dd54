//! Writing to the verbs device: where a command's response goes, and what goes with the command.

use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::codes::Errno;
use crate::abi::codes::errno::{EINVAL, EIO, ENODEV};
use crate::abi::codes::verbs_code::*;
use crate::abi::protocol::{Request, take};
use crate::contexts::Context;
use crate::pointers::{self, Use};
use crate::{doorbell, events, polling, process, sockets, sys};

/// The access flags with which the device may write to a region.
const WRITE_ACCESS: u32 = 1 | 2 | 8 | 16;
/// The flag of a region whose pages are not brought in.
const ON_DEMAND: u32 = 64;

/// The bytes that the program has written.
#[derive(Clone, Copy)]
struct Command<'a>(&'a [u8]);

impl Command<'_> {
    fn at<const N: usize>(self, offset: usize) -> Result<[u8; N], Errno> {
        self.0.get(offset..).and_then(|mut rest| take(&mut rest)).ok_or(EINVAL)
    }

    fn word(self, offset: usize) -> Result<u32, Errno> {
        self.at(offset).map(u32::from_ne_bytes)
    }

    fn wide(self, offset: usize) -> Result<u64, Errno> {
        self.at(offset).map(u64::from_ne_bytes)
    }

    /// The address of the response, and how many bytes fit there.
    fn response(self, code: u32) -> Result<(u64, usize), Errno> {
        if code == MODIFY_SRQ {
            // It has no response, but the provider asks where the resized ring is.
            return Ok((self.wide(24).unwrap_or(0), 16));
        }
        let words = |offset| self.at(offset).map(|it| usize::from(u16::from_ne_bytes(it)));
        let room = if code & EXTENDED == 0 { words(6)? * 4 } else { (words(6)? + words(18)?) * 8 };
        Ok((self.wide(8).unwrap_or(0), room))
    }

    /// Where a new CQ's name is. Its size, its vector and its channel follow.
    fn cq_fields(code: u32) -> usize {
        if code == CREATE_CQ { 16 } else { 24 }
    }
}

/// Checks a region's pages, and gives the number under which the server knows this process.
fn prepare_region(context: &Context, command: Command<'_>) -> Result<u64, Errno> {
    let (start, len, access) = (command.wide(16)?, command.wide(24)?, command.word(44)?);
    let number = context.attach(true)?;
    // The server's file reaches read-only pages too, so their protection is checked here. It gives
    // the reason for the other refusals itself.
    if access & ON_DEMAND == 0 && start.checked_add(len).is_some() {
        pointers::bring_in(
            start,
            len,
            if access & WRITE_ACCESS == 0 { Use::Read } else { Use::Write },
        )?;
    }
    Ok(number)
}

/// # Safety
/// The program has given the address in the command for its response.
pub(crate) unsafe fn write(context: &Context, bytes: &[u8]) -> Result<(), Errno> {
    let command = Command(bytes);
    let code = command.word(0)?;
    let number = match code {
        POST_SEND if doorbell::post(context, command.word(16)?).is_some() => return Ok(()),
        REQ_NOTIFY_CQ if doorbell::arm(context, command.word(8)?, command.word(12)?).is_some() => {
            return Ok(());
        }
        REG_MR => prepare_region(context, command)?,
        // A descriptor's number means nothing to the server, which knows its pipes by their inodes.
        CREATE_CQ | CREATE_CQ_EX => {
            let channel = command.word(Command::cq_fields(code) + 16)? as RawFd;
            sys::keeping_errno(|| sys::status_of(channel)).map_or(0, |pipe| pipe.ino())
        }
        _ => 0,
    };
    let (address, room) = command.response(code)?;
    let response =
        context.channel.call(Request::Write { command: bytes, option: &number.to_ne_bytes() });
    // Linux gives EIO once a device has been removed.
    let response = response
        .map_err(|errno| if errno == ENODEV && context.has_lost_server() { EIO } else { errno })?;
    let response = &response.bytes()[..response.bytes().len().min(room)];
    let made = matches!(code, GET_CONTEXT | CREATE_COMP_CHANNEL)
        .then(|| sys::undisturbed(|| sockets::await_message(context.channel.fd, &mut [0]).1));
    // SAFETY: the caller vouches for the address, and for this much room there.
    unsafe { pointers::copy_to(address, response) }?;
    if let Some(made) = made.filter(|_| response.len() >= 4) {
        let fd = made?.into_raw_fd();
        if code == GET_CONTEXT {
            context.events.store(fd, Relaxed);
        } else {
            events::note_channel(context.channel, fd);
        }
        // SAFETY: both of these responses begin with the descriptor.
        unsafe { pointers::copy_to(address, &fd.to_ne_bytes()) }?;
    }
    context.follow_file();
    if let Some(own) = process::own() {
        own.keep_alive();
    }
    match code {
        CREATE_CQ | CREATE_CQ_EX => {
            polling::watch_context(context, command.wide(Command::cq_fields(code))?)
        }
        // The handle follows the header and two address vectors.
        MODIFY_QP => _ = polling::watch_qp(context, command.word(72)?),
        _ => {}
    }
    Ok(())
}
