//! Ending all that a command has started, and nothing else.

use std::collections::BTreeSet;
use std::{fs, io};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper};

use super::tracer::{Change, Tracer};

/// While this lives, every orphan among our descendants becomes our child.
pub(super) struct Descendants {
    /// A shell that became this program may have left it children.
    inherited: BTreeSet<i32>,
}

fn children() -> BTreeSet<i32> {
    let parent_of = |pid: i32| {
        let status = fs::read(format!("/proc/{pid}/stat")).ok()?;
        String::from_utf8_lossy(&status).rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    };
    let all = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    all.filter(|&pid| parent_of(pid) == Some(getpid().as_raw_pid())).collect()
}

/// Whether any thread of this process has yet to end.
pub(super) fn is_running(pid: i32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.any(|thread| fs::read(thread.path().join("cmdline")).is_ok_and(|it| !it.is_empty()))
}

impl Descendants {
    pub(super) fn adopt() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { inherited: children() })
    }

    /// A child's ID stays its own until we have waited for it, so no stranger can be hit.
    pub(super) fn end(&self, tracer: &mut Tracer) {
        let kill = |pid: &i32| {
            Pid::from_raw(*pid).is_some_and(|pid| kill_process(pid, Signal::KILL).is_ok())
        };
        loop {
            let mut killed: BTreeSet<_> =
                children().difference(&self.inherited).copied().filter(kill).collect();
            if killed.is_empty() {
                return;
            }
            // A traced thread stops once more before it ends, so the tracer does the waiting.
            while !killed.is_empty() {
                match tracer.next(WaitOptions::empty()) {
                    Some(Change::Ended(pid, _)) => _ = killed.remove(&pid),
                    Some(Change::Stopped) => {}
                    None => return,
                }
            }
        }
    }
}
