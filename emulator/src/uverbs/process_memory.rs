//! A program's memory, through the `/proc/self/mem` that it hands over with each registration.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::rc::{Rc, Weak};

use rustix::buffer::spare_capacity;
use rustix::fs::{PROC_SUPER_MAGIC, fstat, fstatfs};
use rustix::io::{Errno, Result};

use super::allowance::{Allowances, Charge};

pub(super) struct ProcessMemory {
    file: File,
    _descriptor: Charge,
}

impl ProcessMemory {
    pub(super) fn read(&self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        // A read stops short only at a page that is not mapped, or once the program has ended.
        if rustix::io::pread(&self.file, spare_capacity(&mut bytes), address)? < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    pub(super) fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, address)
    }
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
