//! A program that blocks for a completion event waits briefly before it sleeps, as a caller does for
//! its reply. Waking a thread on another core takes far longer than a message.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::channel::Channel;
use crate::{idling, sockets, sys};

/// Which low descriptors are completion channels of a server that can run beside the program.
static IS_AWAITED: [AtomicBool; 1024] = [const { AtomicBool::new(false) }; 1024];

/// The server at the other end of `channel` has given the program `fd` as a completion channel.
pub(crate) fn note_channel(channel: Channel, fd: RawFd) {
    let has_spare_core = channel.with_caller(&[], |caller| Ok(caller.has_spare_core()));
    if let Some(is_awaited) = IS_AWAITED.get(fd as usize) {
        is_awaited.store(has_spare_core == Ok(true), Relaxed);
    }
}

/// These descriptors are about to be closed.
pub(crate) fn forget(fds: RangeInclusive<RawFd>) {
    for is_awaited in fds.map_while(|fd| IS_AWAITED.get(fd as usize)) {
        is_awaited.store(false, Relaxed);
    }
}

pub(crate) fn before_read(fd: RawFd) {
    if IS_AWAITED.get(fd as usize).is_some_and(|it| it.load(Relaxed)) && sys::is_blocking(fd) {
        idling::await_briefly(|| sockets::is_readable(fd));
    }
}
