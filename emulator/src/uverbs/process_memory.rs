//! A program's memory, through the `/proc/self/mem` that it hands over with each registration.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::{Rc, Weak};

use rustix::fs::{PROC_SUPER_MAGIC, fstat, fstatfs};
use rustix::io::{Errno, Result};

use super::allowance::{Allowances, Charge};

pub(super) struct ProcessMemory {
    pub(super) file: File,
    _descriptor: Charge,
}

/// The processes that have regions in one context, which after a `fork` can be several.
#[derive(Default)]
pub(super) struct Memories(HashMap<(u64, u64), Weak<ProcessMemory>>);

impl Memories {
    /// Any other kind of file is refused, since reading it could make the server wait.
    pub(super) fn adopt(
        &mut self,
        fd: &OwnedFd,
        allowances: &Allowances,
    ) -> Result<Rc<ProcessMemory>> {
        let is_named_so = fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))
            .is_ok_and(|path| path.ends_with("mem"));
        if !is_named_so || fstatfs(fd)?.f_type != PROC_SUPER_MAGIC {
            return Err(Errno::FAULT);
        }
        let identity = fstat(fd).map(|status| (status.st_dev, status.st_ino))?;
        if let Some(known) = self.0.get(&identity).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let memory = Rc::new(ProcessMemory {
            file: rustix::io::fcntl_dupfd_cloexec(fd, 0)?.into(),
            _descriptor: allowances.descriptors.take(1)?,
        });
        self.0.retain(|_, memory| memory.strong_count() > 0);
        self.0.insert(identity, Rc::downgrade(&memory));
        Ok(memory)
    }
}
