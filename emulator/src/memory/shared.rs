//! Files in memory that the server shares with a program.
#![allow(unsafe_code, reason = "the program can write to the memory at any time")]

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::{Mapping, RingFile};
use crate::abi::area::Area;
use crate::abi::word::Word;
use crate::allowance::{Allowance, Charge};
use crate::refusal::{Refusal, Result};

/// A file of rings grows by this factor, so that the server needs few mappings of it.
const GROWTH: u64 = 8;

/// A file that cannot be made shorter, which would crash whoever has mapped it.
fn sealed_file(name: &str) -> io::Result<File> {
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// A failure of the server's own system call.
pub(crate) fn failure(error: impl Into<io::Error>) -> Refusal {
    let error = error.into();
    let why = match Errno::from_io_error(&error) {
        Some(Errno::FBIG) => {
            "the server's queues are files, and have reached `ulimit -f`: raise it".into()
        }
        _ => format!("the server cannot get memory or a descriptor: {error}"),
    };
    Refusal::at_limit(Errno::NOMEM, why)
}

/// All of a file that cannot shrink, as words.
pub(crate) struct Words(MmapRaw);

impl Words {
    pub(crate) fn map(file: &File, len: usize) -> io::Result<Self> {
        MmapOptions::new().len(len).map_raw(file).map(Self)
    }
}

impl AsRef<[Word]> for Words {
    fn as_ref(&self) -> &[Word] {
        // SAFETY: the mapping has this length and begins a page, and any bytes are valid words.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}

pub(crate) struct SharedArea {
    pub(crate) file: File,
    words: Words,
}

impl SharedArea {
    pub(crate) fn new() -> io::Result<Self> {
        let file = sealed_file("rdma-cep")?;
        file.set_len(size_of::<Area>() as u64)?;
        Self::of(file)
    }

    /// Maps the file of an area.
    pub(crate) fn of(file: File) -> io::Result<Self> {
        Ok(Self { words: Words::map(&file, size_of::<Area>())?, file })
    }

    pub(crate) fn get(&self) -> &Area {
        // SAFETY: the mapping has the size of an area and begins a page. An area is only atomics.
        unsafe { &*self.words.0.as_ptr().cast() }
    }
}

/// The program has this file as its device's descriptor, so it can map its rings by any means.
pub(crate) struct SharedRings {
    pub(crate) file: File,
    number: u64,
    descriptors: Allowance,
    _charge: Charge,
}

struct ChargedWords {
    words: Words,
    _charge: Charge,
}

impl AsRef<[Word]> for ChargedWords {
    fn as_ref(&self) -> &[Word] {
        self.words.as_ref()
    }
}

impl SharedRings {
    pub(crate) fn new(descriptors: &Allowance) -> Result<Self> {
        let (_charge, file) =
            (descriptors.take(1)?, sealed_file("rdma-cep rings").map_err(failure)?);
        // A command that misses the shim then fails, where it would overwrite the directory.
        let _ = rustix::fs::seek(&file, rustix::fs::SeekFrom::Start(i64::MAX as u64));
        let number = file.metadata().map_err(failure)?.ino();
        Ok(Self { file, number, descriptors: descriptors.clone(), _charge })
    }
}

impl RingFile for SharedRings {
    fn number(&self) -> u64 {
        self.number
    }

    fn grow(&self, len: u64) -> Result<Mapping> {
        let (_charge, most) = (self.descriptors.take(1)?, getrlimit(Resource::Fsize).current);
        let roomy = len.saturating_mul(GROWTH).min(most.unwrap_or(u64::MAX)).min(len + (4 << 30));
        let len = len.max(roomy & !0xffff);
        if self.file.metadata().map_err(failure)?.len() < len {
            self.file.set_len(len).map_err(failure)?;
        }
        let len = usize::try_from(len).map_err(|_| failure(Errno::NOMEM))?;
        Ok(Rc::new(ChargedWords { words: Words::map(&self.file, len).map_err(failure)?, _charge }))
    }

    fn discard(&self, offset: u64, len: u64) {
        let _ = fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            len,
        );
    }
}
