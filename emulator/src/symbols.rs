//! Names for the addresses of a program's code.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use addr2line::Loader;
use elf::ElfStream;
use elf::abi::{PT_LOAD, STT_FUNC};
use elf::endian::AnyEndian;
use elf::segment::ProgramHeader;

/// A place in an executable or a library, which stays meaningful after its process has ended.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The file.
    pub file: Rc<Path>,
    /// Where the instruction is in the file.
    pub offset: u64,
}

/// The code that a process has mapped.
#[derive(Debug, Default)]
pub struct CodeMap(Vec<(std::ops::Range<u64>, Frame)>);

impl CodeMap {
    /// Reads the mappings of a live process.
    pub fn of(pid: i32) -> Self {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let read = |line: &str| {
            let [range, rights, offset, _, _, file] =
                line.splitn(6, ' ').collect::<Vec<_>>().try_into().ok()?;
            let (start, end) = range.split_once('-').filter(|_| rights.contains('x'))?;
            let hex = |text| u64::from_str_radix(text, 16).ok();
            Some((
                hex(start)?..hex(end)?,
                Frame { file: Path::new(file.trim_start()).into(), offset: hex(offset)? },
            ))
        };
        Self(String::from_utf8_lossy(&maps).lines().filter_map(read).collect())
    }

    /// The place of the instruction at `address`.
    pub fn locate(&self, address: u64) -> Option<Frame> {
        let (range, first) = self.0.iter().find(|(range, _)| range.contains(&address))?;
        Some(Frame { file: Rc::clone(&first.file), offset: first.offset + (address - range.start) })
    }
}

/// Reads each file's symbols once.
#[derive(Default)]
pub struct Symbols(HashMap<PathBuf, Option<Loader>>);

/// The address that the linker has given to a place in its file.
fn linked_address(frame: &Frame) -> Option<u64> {
    let file = ElfStream::<AnyEndian, _>::open_stream(fs::File::open(&frame.file).ok()?).ok()?;
    linked_address_in(file.segments(), frame.offset)
}

/// The same, for an offset in a file that has these segments.
pub(crate) fn linked_address_in(segments: &[ProgramHeader], offset: u64) -> Option<u64> {
    let mut loaded = segments.iter().filter(|segment| segment.p_type == PT_LOAD);
    let segment = loaded.find(|it| offset.wrapping_sub(it.p_offset) < it.p_filesz)?;
    Some(segment.p_vaddr.wrapping_add(offset.wrapping_sub(segment.p_offset)))
}

/// The symbol that covers a linked address. In a stripped file, the nearest one is often another function's.
fn symbol_at(path: &Path, address: u64) -> Option<String> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(fs::File::open(path).ok()?).ok()?;
    let is_stripped = file.symbol_table().ok()?.is_none();
    let (symbols, names) =
        if is_stripped { file.dynamic_symbol_table() } else { file.symbol_table() }.ok()??;
    let symbol = symbols
        .iter()
        .find(|it| it.st_symtype() == STT_FUNC && address.wrapping_sub(it.st_value) < it.st_size)?;
    names.get(symbol.st_name as usize).ok().map(String::from)
}

impl Symbols {
    /// Words for a frame, with one more entry for each function that was inlined there, innermost first.
    pub fn describe(&mut self, frame: &Frame) -> Vec<String> {
        let file = frame.file.file_name().unwrap_or_default().display().to_string();
        let loader =
            self.0.entry(frame.file.to_path_buf()).or_insert_with(|| Loader::new(&frame.file).ok());
        let Some((loader, address)) = loader.as_ref().zip(linked_address(frame)) else {
            return vec![format!("{file}+{:#x}", frame.offset)];
        };
        let mut words = Vec::new();
        if let Ok(mut inlined) = loader.find_frames(address) {
            while let Ok(Some(addr2line::Frame {
                function: Some(function),
                location: Some(location),
                ..
            })) = inlined.next()
            {
                if let (Ok(name), Some(source), Some(line)) =
                    (function.demangle(), location.file, location.line)
                {
                    words.push(format!("{name} at {source}:{line}"));
                }
            }
        }
        if words.is_empty() {
            let name = symbol_at(&frame.file, address)
                .map(|name| addr2line::demangle_auto(name.into(), None));
            words.push(
                name.map_or(format!("{file}+{address:#x}"), |name| format!("{name} in {file}")),
            );
        }
        words
    }
}

/// A process's name, or nothing if it has ended.
pub fn process_name(pid: i32) -> String {
    String::from_utf8_lossy(fs::read(format!("/proc/{pid}/comm")).unwrap_or_default().trim_ascii())
        .into()
}
