//! Whether the dynamic loader will preload the shim into a program. If not, it says nothing, and the
//! program quietly uses the kernel's CM.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use elf::abi::PT_INTERP;
use elf::endian::AnyEndian;
use elf::{ElfBytes, ElfStream};
use rustix::fs::Mode;
use rustix::process::{getgid, getuid};

/// Gives the reason, if the program at `path` cannot have `shim`.
pub(super) fn check(path: &Path, shim: &[u8]) -> Result<(), &'static str> {
    if let Ok(status) = path.metadata() {
        let mode = Mode::from_raw_mode(status.mode());
        if (mode.contains(Mode::SUID) && status.uid() != getuid().as_raw())
            || (mode.contains(Mode::SGID | Mode::XGRP) && status.gid() != getgid().as_raw())
        {
            return Err("it is setuid or setgid, so nothing is preloaded into it: \
                        run it as its owner, or run a copy without that bit");
        }
    }
    if !getuid().is_root()
        && rustix::fs::getxattr(path, "security.capability", &mut [0u8; 64]).is_ok()
    {
        return Err("it has file capabilities, so nothing is preloaded into it: \
                    run it as root, or run a copy without them");
    }
    // What is not an ELF file is a script, whose interpreter is preloaded.
    let program =
        File::open(path).ok().and_then(|file| ElfStream::<AnyEndian, _>::open_stream(file).ok());
    let (Some(program), Ok(shim)) = (program, ElfBytes::<AnyEndian>::minimal_parse(shim)) else {
        return Ok(());
    };
    if (program.ehdr.class, program.ehdr.e_machine) != (shim.ehdr.class, shim.ehdr.e_machine) {
        return Err("it is built for another machine than cepctl: use a cepctl built for that one");
    }
    if !program.segments().iter().any(|segment| segment.p_type == PT_INTERP) {
        return Err("it is statically linked, so nothing is preloaded into it: \
                    link it with the shared librdmacm and C library");
    }
    Ok(())
}
