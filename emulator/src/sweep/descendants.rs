//! Ending all that a command has started, and nothing else.

use std::collections::BTreeSet;
use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid,
};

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

impl Descendants {
    pub(super) fn adopt() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { inherited: children() })
    }

    /// A child's ID stays its own until we have waited for it, so no stranger can be hit.
    pub(super) fn end(&self) {
        loop {
            let ours = children()
                .into_iter()
                .filter(|pid| !self.inherited.contains(pid))
                .filter_map(Pid::from_raw);
            let killed: Vec<_> =
                ours.filter(|&pid| kill_process(pid, Signal::KILL).is_ok()).collect();
            if killed.is_empty() {
                return;
            }
            killed.into_iter().for_each(|pid| _ = waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}
