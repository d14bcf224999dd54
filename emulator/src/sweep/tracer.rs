//! Seeing processes crash, as a debugger does. A shell or a test runner above them would hide that.
//!
//! A fatal signal is not yet a crash, since runtimes such as Java's handle SIGSEGV and go on. So the
//! tracer only notes it, and judges when the thread ends. The thread has crashed if it dies of the
//! signal, or if it ends inside the signal's handler, as under a sanitizer or a crash reporter.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fs, io};

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};
use rustix::io::Errno;
use rustix::process::{WaitOptions, wait};

use super::ptrace::{self, Stopped};
use super::stack::{self, Registers};
use crate::symbols::{Frame, process_name};

/// The signals that a program's own bug raises.
pub(super) const FATAL: [i32; 5] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT];
/// How many of a thread's fatal signals are remembered. A handler may raise more of them.
const LAST_SIGNALS: usize = 8;
/// The most crashed processes that are kept of one run.
const MAX_CRASHES: usize = 256;

/// A fatal signal that a thread has been given.
#[derive(Clone, Copy)]
struct Delivery {
    /// How many fatal signals came before it, in all threads.
    order: u64,
    signal: i32,
    stack_pointer: Option<u64>,
}

/// The crash of one process.
pub(super) struct Death {
    /// Crashes with a lower number began earlier.
    pub(super) order: u64,
    pub(super) name: String,
    pub(super) signal: i32,
    /// The stack at the signal, innermost first.
    pub(super) frames: Vec<Frame>,
}

/// What one wait has found.
pub(super) enum Change {
    /// A traced thread had stopped, and has been dealt with.
    Stopped,
    /// This child or traced thread has ended.
    Ended(i32, ExitStatus),
}

/// A traced thread stands still until [`next`](Self::next) has seen its stop, which SIGCHLD announces.
/// Nothing else in this process may wait for a traced child, since it would take those stops away.
#[derive(Default)]
pub(super) struct Tracer {
    /// The last fatal signals of each thread that has had any.
    deliveries: HashMap<i32, VecDeque<Delivery>>,
    count: u64,
    deaths: BTreeMap<i32, Death>,
    /// Whether the run is over. Whoever crashes from now on may do so because we have killed its peer.
    is_closed: bool,
}

/// A number in a thread's `status` file.
fn status_field(thread: i32, name: &str) -> Option<i32> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix(name))?.trim().parse().ok()
}

/// Traces all threads of a process, and its forks until they execute another program.
pub(super) fn attach(pid: i32) -> io::Result<()> {
    let is_ours = |thread| status_field(thread, "TracerPid:") == Some(std::process::id() as i32);
    if is_ours(pid) {
        return Ok(());
    }
    // A thread that is not traced yet may start another, so go round until none is new.
    loop {
        let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let threads: Vec<i32> =
            entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        let results: Vec<_> = threads.iter().map(|&thread| ptrace::seize(thread)).collect();
        if results.iter().all(Result::is_err) {
            // A thread that has ended cannot be seized, and need not be.
            let has_ended = |thread| status_field(thread, "FDSize:").is_none_or(|size| size == 0);
            let mut refused = threads.into_iter().zip(results);
            return refused
                .find(|(thread, _)| !is_ours(*thread) && !has_ended(*thread))
                .map_or(Ok(()), |(_, result)| result);
        }
    }
}

impl Tracer {
    /// Waits for any child or traced thread. `None` if there is none, or with `NOHANG`, if none has changed.
    pub(super) fn next(&mut self, options: WaitOptions) -> Option<Change> {
        let (thread, status) = loop {
            match wait(options) {
                Err(Errno::INTR) => {}
                changed => break changed.ok()??,
            }
        };
        let thread = thread.as_raw_pid();
        let Some(signal) = status.stopping_signal() else {
            self.deliveries.remove(&thread);
            return Some(Change::Ended(thread, ExitStatus::from_raw(status.as_raw())));
        };
        let stopped = Stopped(thread);
        match status.as_raw() >> 16 {
            0 => {
                self.note_signal(stopped, signal);
                stopped.resume(signal);
            }
            libc::PTRACE_EVENT_STOP if signal != SIGTRAP => stopped.listen(),
            // The new program is traced once it opens a device.
            libc::PTRACE_EVENT_EXEC => {
                self.deliveries.remove(&thread);
                stopped.detach();
            }
            libc::PTRACE_EVENT_EXIT => {
                self.note_exit(stopped);
                stopped.resume(0);
            }
            _ => stopped.resume(0),
        }
        Some(Change::Stopped)
    }

    /// From now on, no new signal counts.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    /// The processes that have crashed, by their IDs. The next run begins afresh.
    pub(super) fn take_deaths(&mut self) -> BTreeMap<i32, Death> {
        std::mem::take(self).deaths
    }

    fn note_signal(&mut self, thread: Stopped, signal: i32) {
        if self.is_closed || !FATAL.contains(&signal) {
            return;
        }
        let registers = thread.registers().and_then(Registers::from_kernel);
        let stack_pointer = registers.as_ref().map(Registers::stack_pointer);
        let deliveries = self.deliveries.entry(thread.0).or_default();
        if deliveries.len() == LAST_SIGNALS {
            deliveries.pop_front();
        }
        deliveries.push_back(Delivery { order: self.count, signal, stack_pointer });
        self.count += 1;
    }

    fn note_exit(&mut self, thread: Stopped) {
        let Some((delivery, frames)) = self.cause_of_exit(thread) else { return };
        let pid = status_field(thread.0, "Tgid:").unwrap_or(thread.0);
        // A handler may pass its signal on to another thread, so the first one is the cause.
        let is_wanted = match self.deaths.get(&pid) {
            Some(known) => delivery.order < known.order,
            None => self.deaths.len() < MAX_CRASHES,
        };
        if is_wanted {
            let Delivery { order, signal, .. } = delivery;
            self.deaths.insert(pid, Death { order, name: process_name(pid), signal, frames });
        }
    }

    /// The signal that an ending thread has crashed of, and its stack at that time.
    fn cause_of_exit(&mut self, thread: Stopped) -> Option<(Delivery, Vec<Frame>)> {
        let deliveries = self.deliveries.remove(&thread.0)?;
        let registers = thread.registers().and_then(Registers::from_kernel);
        let calls = registers.map(|it| stack::walk(thread.0, it)).unwrap_or_default();
        // Each frame that is still interrupted lies under a handler. The outermost is the first cause.
        let handled = calls.iter().enumerate().skip(1).rev().find_map(|(depth, call)| {
            let place = call.interrupted_at?;
            Some((depth, *deliveries.iter().rfind(|it| it.stack_pointer == Some(place))?))
        });
        let (depth, delivery) = handled.or_else(|| {
            let signal = ExitStatus::from_raw(thread.exit_status()?).signal()?;
            Some((0, *deliveries.back().filter(|last| last.signal == signal)?))
        })?;
        Some((delivery, calls.into_iter().skip(depth).filter_map(|call| call.frame).collect()))
    }
}
