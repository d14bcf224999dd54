//! Walking the stack of a stopped thread, by the tables that compilers leave for exceptions.
//!
//! The walk goes on through a signal's handler into the code that the signal has interrupted. The
//! unwinders that are made for profilers stop there, so this one evaluates the tables with gimli.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Cursor, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, Encoding, EndianSlice, EvaluationResult,
    Expression, Location, NativeEndian, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, Value,
};
use elf::ElfStream;
use elf::endian::AnyEndian;
use elf::segment::ProgramHeader;

use crate::symbols::{CodeMap, Frame, linked_address_in};

/// The most frames of one walk, and the most operations of one expression in a table.
const MAX_FRAMES: usize = 128;
const MAX_OPERATIONS: u32 = 1000;
const MAX_VDSO_LEN: usize = 1 << 16;

const IS_X86: bool = cfg!(target_arch = "x86_64");
const IS_ARM: bool = cfg!(target_arch = "aarch64");
/// DWARF's numbers of the stack pointer, and of the register that holds a return address.
const STACK_POINTER: usize = if IS_X86 { 7 } else { 31 };
const RETURN_ADDRESS: usize = if IS_X86 { 16 } else { 30 };

/// The state of a thread in one of its frames.
#[derive(Clone, Copy)]
pub(super) struct Registers {
    /// The registers, by DWARF's numbers.
    general: [u64; 32],
    instruction: u64,
    /// Whether a signal has stopped the frame at `instruction`. Otherwise, a call returns there.
    is_interrupted: bool,
}

impl Registers {
    /// Reads the registers as the kernel gives them. `None` on a machine whose order is unknown here.
    pub(super) fn from_kernel(words: [u64; 34]) -> Option<Self> {
        const X86_ORDER: [usize; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
        let (general, instruction) = if IS_X86 {
            (std::array::from_fn(|at| X86_ORDER.get(at).map_or(0, |at| words[*at])), words[16])
        } else {
            (std::array::from_fn(|at| words[at]), words[32])
        };
        (IS_X86 || IS_ARM).then_some(Self { general, instruction, is_interrupted: true })
    }

    pub(super) fn stack_pointer(&self) -> u64 {
        self.general[STACK_POINTER]
    }

    fn get(&self, register: Register) -> Option<u64> {
        self.general.get(usize::from(register.0)).copied()
    }
}

/// One frame of a stack.
pub(super) struct Call {
    /// `None` where no file has the code, as after a call through a null pointer.
    pub(super) frame: Option<Frame>,
    /// The frame's stack pointer, if a signal has interrupted it or it is the innermost.
    pub(super) interrupted_at: Option<u64>,
}

/// The frames of a stopped thread, innermost first, as far as they can be followed.
pub(super) fn walk(thread: i32, innermost: Registers) -> Vec<Call> {
    let memory = Memory(File::open(format!("/proc/{thread}/mem")).ok());
    let (code, mut tables, mut calls) = (CodeMap::of(thread), HashMap::new(), Vec::new());
    let mut next = Some(innermost);
    while let Some(registers) = next.filter(|_| calls.len() < MAX_FRAMES) {
        // A return address is that of the instruction after the call.
        let address = registers.instruction.wrapping_sub((!registers.is_interrupted).into());
        let frame = code.locate(address);
        next = match &frame {
            Some(frame) => {
                let start = address.wrapping_sub(frame.offset);
                (tables.entry(frame.file.clone()))
                    .or_insert_with(|| Tables::of(&frame.file, start, &memory))
                    .as_ref()
                    .and_then(|tables| tables.caller(frame.offset, &registers, &memory))
            }
            None => caller_of_nothing(&registers, &memory),
        };
        let interrupted_at = registers.is_interrupted.then(|| registers.stack_pointer());
        calls.push(Call { frame, interrupted_at });
    }
    calls
}

/// A call through a bad pointer fails before the callee has touched the stack.
fn caller_of_nothing(callee: &Registers, memory: &Memory) -> Option<Registers> {
    let mut general = Some(callee.general).filter(|_| callee.is_interrupted)?;
    if IS_X86 {
        general[RETURN_ADDRESS] = memory.word(callee.stack_pointer())?;
        general[STACK_POINTER] = callee.stack_pointer().wrapping_add(8);
    }
    Some(Registers { general, instruction: general[RETURN_ADDRESS], is_interrupted: false })
}

struct Memory(Option<File>);

impl Memory {
    fn word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        self.0.as_ref()?.read_exact_at(&mut bytes, address).ok()?;
        Some(u64::from_ne_bytes(bytes))
    }
}

/// The sections `.eh_frame` and `.eh_frame_hdr` of one file.
struct Tables {
    entries: Vec<u8>,
    index: Vec<u8>,
    bases: BaseAddresses,
    segments: Vec<ProgramHeader>,
}

impl Tables {
    /// `start` is where the file would begin in `memory`.
    fn of(path: &Path, start: u64, memory: &Memory) -> Option<Self> {
        if path != Path::new("[vdso]") {
            return Self::read(File::open(path).ok()?);
        }
        // The kernel's own library, which has `clock_gettime`, is in no file.
        let mut image = vec![0; MAX_VDSO_LEN];
        memory.0.as_ref()?.read_at(&mut image, start).ok()?;
        Self::read(Cursor::new(image))
    }

    fn read(image: impl Read + Seek) -> Option<Self> {
        let mut file = ElfStream::<AnyEndian, _>::open_stream(image).ok()?;
        let mut section = |name| {
            let header = *file.section_header_by_name(name).ok()??;
            Some((header.sh_addr, file.section_data(&header).ok()?.0.to_vec()))
        };
        let (entries_at, entries) = section(".eh_frame")?;
        let (index_at, index) = section(".eh_frame_hdr")?;
        let bases = BaseAddresses::default().set_eh_frame(entries_at).set_eh_frame_hdr(index_at);
        Some(Self { entries, index, bases, segments: file.segments().clone() })
    }

    /// The registers of the frame around `callee`, whose instruction is at `offset` in the file.
    fn caller(&self, offset: u64, callee: &Registers, memory: &Memory) -> Option<Registers> {
        let address = linked_address_in(&self.segments, offset)?;
        let entries = EhFrame::new(&self.entries, NativeEndian);
        let index = EhFrameHdr::new(&self.index, NativeEndian).parse(&self.bases, 8).ok()?;
        let entry = (index.table()?)
            .fde_for_address(&entries, &self.bases, address, EhFrame::cie_from_offset)
            .ok()?;
        let mut context = UnwindContext::new();
        let row =
            entry.unwind_info_for_address(&entries, &self.bases, &mut context, address).ok()?;
        let value_of = |expression: &UnwindExpression<usize>, base| {
            evaluate(expression.get(&entries).ok()?, entry.cie().encoding(), base, callee, memory)
        };
        // The base is the caller's stack pointer, which DWARF calls the CFA.
        let base = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                callee.get(*register)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => value_of(expression, None)?,
        };
        let mut general = callee.general;
        general[STACK_POINTER] = base;
        for (register, rule) in row.registers() {
            let Some(saved) = general.get_mut(usize::from(register.0)) else { continue };
            *saved = match rule {
                RegisterRule::Offset(offset) => memory.word(base.wrapping_add_signed(*offset))?,
                RegisterRule::ValOffset(offset) => base.wrapping_add_signed(*offset),
                RegisterRule::Register(other) => callee.get(*other)?,
                RegisterRule::Expression(place) => memory.word(value_of(place, Some(base))?)?,
                RegisterRule::ValExpression(value) => value_of(value, Some(base))?,
                _ => continue,
            };
        }
        // The outermost frame has no rule for its return address, and so would be its own caller.
        let instruction = general[RETURN_ADDRESS];
        let has_rule = row.register(Register(RETURN_ADDRESS as u16)) != RegisterRule::Undefined;
        let is_interrupted = entry.is_signal_trampoline();
        (has_rule || instruction != callee.instruction).then_some(Registers {
            general,
            instruction,
            is_interrupted,
        })
    }
}

fn evaluate(
    expression: Expression<EndianSlice<'_, NativeEndian>>,
    encoding: Encoding,
    base: Option<u64>,
    registers: &Registers,
    memory: &Memory,
) -> Option<u64> {
    let mut evaluation = expression.evaluation(encoding);
    evaluation.set_max_iterations(MAX_OPERATIONS);
    if let Some(base) = base {
        evaluation.set_initial_value(base);
    }
    let mut need = evaluation.evaluate();
    loop {
        need = match need.ok()? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(Value::Generic(memory.word(address)?))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic(registers.get(register)?))
            }
            _ => return None,
        };
    }
    match evaluation.as_result().first()?.location {
        Location::Address { address } => Some(address),
        _ => None,
    }
}
