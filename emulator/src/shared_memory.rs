//! Memory that the server shares with a program.
#![allow(unsafe_code, reason = "the program can write to the memory at any time")]

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU32;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};

use crate::protocol::area::Area;

/// A file in memory that cannot be made shorter, which would crash whoever has mapped it.
pub(crate) fn sealed_file(name: &str, len: u64) -> io::Result<File> {
    let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(len)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub(crate) struct SharedArea {
    pub(crate) file: File,
    map: MmapRaw,
}

impl SharedArea {
    pub(crate) fn new() -> io::Result<Self> {
        let file = sealed_file("rdma-cep", size_of::<Area>() as u64)?;
        Ok(Self { map: MmapOptions::new().map_raw(&file)?, file })
    }

    pub(crate) fn get(&self) -> &Area {
        // SAFETY: the mapping has the size of an area and begins a page. An area is only atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

/// A part of a [`sealed_file`], as words. Its memory is given back when this is dropped.
pub(crate) struct SharedWords {
    file: Rc<File>,
    pub(crate) offset: u64,
    map: MmapRaw,
}

impl SharedWords {
    /// `offset` begins a page, and the part lies within the file.
    pub(crate) fn new(file: &Rc<File>, offset: u64, len: usize) -> io::Result<Self> {
        Ok(Self {
            map: MmapOptions::new().offset(offset).len(len).map_raw(&**file)?,
            file: Rc::clone(file),
            offset,
        })
    }

    pub(crate) fn get(&self) -> &[AtomicU32] {
        // SAFETY: the mapping has this length and begins a page, and any bytes are valid atomics.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 4) }
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        let _ = fallocate(
            &*self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            self.offset,
            self.map.len() as u64,
        );
    }
}
