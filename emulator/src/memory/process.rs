//! A program's memory, through the `/proc/self/mem` that it has handed over. That file stays with the
//! memory that it was opened on, so no exit or `exec` can make it mean another's.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::buffer::spare_capacity;
use rustix::fs::{SealFlags, fcntl_get_seals};
use rustix::process::Pid;
use rustix::thread::{CapabilitySet, capabilities};

use super::Memory;
use super::shared::{Words, failure};
use crate::abi::direct::TAIL;
use crate::abi::process::ProcessPage;
use crate::abi::word::Layout;
use crate::allowance::{Allowance, Charge};
use crate::refusal::{Result, refusal};

pub(crate) struct ProcessMemory {
    memory: File,
    pid: i32,
    /// The process's peers map its page too.
    pub(crate) page_file: File,
    page: Words,
    number: u64,
    _charge: Charge,
}

/// The process whose memory `file` is. Any other file is refused, since reading it could make the server wait.
fn pid_of(file: &File) -> Option<i32> {
    let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
    let is_in_proc = match rustix::fs::fstatfs(file) {
        Ok(system) => system.f_type == rustix::fs::PROC_SUPER_MAGIC,
        // gVisor cannot say.
        Err(_) => path.starts_with("/proc"),
    };
    let pid = path.iter().find_map(|part| part.to_str()?.parse().ok());
    pid.filter(|_| is_in_proc && path.ends_with("mem"))
}

impl ProcessMemory {
    pub(crate) fn adopt(memory: OwnedFd, page: OwnedFd, descriptors: &Allowance) -> Result<Self> {
        let (_charge, memory, page_file) =
            (descriptors.take(2)?, File::from(memory), File::from(page));
        let pid = pid_of(&memory).ok_or_else(|| refusal!(FAULT, "that is no process's memory"))?;
        let is_sealed = fcntl_get_seals(&page_file).is_ok_and(|it| it.contains(SealFlags::SHRINK));
        let status = is_sealed.then(|| page_file.metadata().ok()).flatten();
        let status = status.filter(|it| it.len() >= size_of::<ProcessPage>() as u64);
        let number = status.ok_or_else(|| refusal!(FAULT, "that is no process's page"))?.ino();
        let page = Words::map(&page_file, size_of::<ProcessPage>()).map_err(failure)?;
        Ok(Self { memory, pid, page_file, page, number, _charge })
    }

    /// Whether the ID on the process's page means the same to the server, and to all of its peers.
    pub(crate) fn shares_our_pids(&self) -> bool {
        let own = Path::new("/proc/self/ns/pid").metadata();
        self.page().pid.get() != 0 && own.is_ok_and(|own| own.ino() == self.page().namespace.get())
    }

    pub(crate) fn has_ended(&self) -> bool {
        // The memory of a live process fails to be read here, and that of one that has ended is empty.
        rustix::io::pread(&self.memory, &mut [0u8], 0) == Ok(0)
    }
}

impl Memory for ProcessMemory {
    fn read(&self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        // A read stops short only at a page that is not mapped, or once the program has ended.
        if rustix::io::pread(&self.memory, spare_capacity(&mut bytes), address)? < len {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        bytes.truncate(len);
        Ok(bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let (body, tail) = bytes.split_at(bytes.len().saturating_sub(TAIL as usize));
        let written = rustix::io::pwritev(&self.memory, &[body, tail].map(IoSlice::new), address)?;
        if written < bytes.len() { Err(ErrorKind::WriteZero.into()) } else { Ok(()) }
    }

    fn page(&self) -> &ProcessPage {
        ProcessPage::over(self.page.as_ref()).expect("the mapping has the size of a page")
    }

    fn number(&self) -> u64 {
        self.number
    }

    fn pid(&self) -> i32 {
        self.pid
    }

    fn lock_limit(&self) -> Option<u64> {
        let rights = capabilities(Pid::from_raw(self.pid)).ok()?.effective;
        let limits = fs::read_to_string(format!("/proc/{}/limits", self.pid)).ok()?;
        let line = limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?;
        line.split_whitespace()
            .next()?
            .parse()
            .ok()
            .filter(|_| !rights.contains(CapabilitySet::IPC_LOCK))
    }
}
