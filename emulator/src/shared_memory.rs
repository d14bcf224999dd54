//! Memory that the server shares with a program.
#![allow(unsafe_code, reason = "the program can write to the memory at any time")]

use std::fs::File;
use std::io;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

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
