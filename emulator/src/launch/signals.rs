//! Passing each signal on to a command once.
//!
//! A signal to the process group reaches the command by itself, and one to us alone must be passed on.
//! The two look the same, so a *witness* stands in the group: what it has got too was for the group.
#![allow(unsafe_code, reason = "it sets up the signals of a child between `fork` and `exec`")]

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::sys::signal::Signal::*;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp};

use super::helper::Helper;

/// These stop us, or are our own bugs, and keep their usual effect.
const LEFT_ALONE: [Signal; 11] =
    [SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT, SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGPIPE];
/// These are about us, and mean nothing to the command.
const OUR_OWN: [i32; 2] = [libc::SIGCHLD, libc::SIGXFSZ];

/// The signals that have come to this process. It has only one thread.
pub struct Signals {
    pending: SignalFd,
    /// What we have inherited, and the command is to inherit.
    mask: SigSet,
    on_child: SigHandler,
    witness: Helper,
}

fn take_all(pending: &SignalFd) -> impl Iterator<Item = i32> {
    std::iter::from_fn(|| pending.read_signal().ok()?).map(|it| it.ssi_signo as i32)
}

/// Answers each question with the signals that it has got, one bit for each. The question is those to forget.
fn bear_witness(mut line: &UnixStream) -> io::Result<()> {
    let (pending, mut seen, mut question) =
        (SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?, 0, [0; 8]);
    loop {
        line.read_exact(&mut question)?;
        seen = take_all(&pending).fold(seen, |seen, number| seen | bit(number));
        line.write_all(&u64::to_ne_bytes(seen))?;
        seen &= !u64::from_ne_bytes(question);
    }
}

fn bit(number: i32) -> u64 {
    1 << (number - 1)
}

/// The signals that the witness has got. It then forgets those of `forgotten`.
fn ask(mut witness: &UnixStream, forgotten: u64) -> u64 {
    let mut answer = [0; 8];
    let asked =
        witness.write_all(&forgotten.to_ne_bytes()).and_then(|()| witness.read_exact(&mut answer));
    asked.map_or(0, |()| u64::from_ne_bytes(answer))
}

impl Signals {
    /// From now on, signals wait until they are taken.
    pub fn catch() -> io::Result<Self> {
        let mut caught = SigSet::all();
        for signal in LEFT_ALONE {
            caught.remove(signal);
        }
        let mask = caught.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: this installs no handler. While SIGCHLD is ignored, a child leaves no status.
        let on_child = unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        let witness = Helper::start(c"witness", |line| _ = bear_witness(line))?;
        let pending =
            SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { pending, mask, on_child, witness })
    }

    /// Makes `command` start with the signals as we have inherited them.
    pub(super) fn prepare(&self, command: &mut Command) -> io::Result<()> {
        let (mask, on_child, witness) = (self.mask, self.on_child, self.witness.line.try_clone()?);
        let in_child = move || {
            // The group may have had a signal before this process was in it. One that it has got itself
            // is still blocked, so sending it again changes nothing.
            let missed = ask(&witness, 0);
            for number in
                (1..=64).filter(|number| missed & bit(*number) != 0 && !OUR_OWN.contains(number))
            {
                // SAFETY: this takes only numbers.
                unsafe { libc::kill(libc::getpid(), number) };
            }
            // SAFETY: a process starts with its default or with the signal ignored, so this is no handler.
            unsafe { signal(SIGCHLD, on_child) }?;
            Ok(mask.thread_set_mask()?)
        };
        // SAFETY: the closure makes only system calls.
        unsafe { command.pre_exec(in_child) };
        Ok(())
    }

    /// Takes the signals that have come, and that could be meant for a command.
    pub(crate) fn take(&self) -> Vec<i32> {
        take_all(&self.pending).filter(|number| !OUR_OWN.contains(number)).collect()
    }

    /// Gives `child` the signals that have come to us, unless it has got them too.
    pub(super) fn pass_on(&self, child: &Child) {
        let (pid, numbers) = (Pid::from_raw(child.id() as i32), self.take());
        let of_group =
            ask(&self.witness.line, numbers.iter().fold(0, |all, number| all | bit(*number)));
        let is_in_group = getpgid(Some(pid)) == Ok(getpgrp());
        for number in
            numbers.into_iter().filter(|number| !is_in_group || of_group & bit(*number) == 0)
        {
            // SAFETY: this takes only numbers. The child has not been waited for, so the ID is its own.
            unsafe { libc::kill(pid.as_raw(), number) };
        }
    }

    /// Lets `number` have its default effect on us.
    pub fn die_of(self, number: i32) {
        drop(self);
        // SAFETY: this installs no handler, and any number is safe to raise.
        unsafe {
            libc::signal(number, libc::SIG_DFL);
            libc::raise(number);
        }
        let mut set = SigSet::empty();
        set.extend(Signal::try_from(number));
        let _ = set.thread_unblock();
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pending.as_fd()
    }
}
