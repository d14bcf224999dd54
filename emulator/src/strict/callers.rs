//! Who has made a call, from where in the program, and what that thread does now.

use std::collections::HashMap;
use std::fs;
use std::rc::Rc;

use crate::abi::protocol::Origin;
use crate::symbols::{CodeMap, Frame, Symbols, process_name};

/// The most calling places, and the most processes, that are remembered.
const MAX_KNOWN: usize = 1 << 14;
/// How many of the program's frames tell one place from another, and how many functions a finding names.
const FRAMES_OF_A_PLACE: usize = 2;
const FUNCTIONS_SHOWN: usize = 3;
/// The files whose names begin so lie between the program and us.
const LIBRARIES: [&str; 5] = ["shim-", "libibverbs.", "librxe-", "librdmacm.", "libc."];

/// The maker of one call.
#[derive(Debug, Clone, Default)]
pub(super) struct Caller {
    pub(super) pid: i32,
    pub(super) thread: u32,
    pub(super) process: Rc<str>,
    /// The program's own frames, innermost first.
    pub(super) frames: Rc<[Frame]>,
}

impl Caller {
    /// A finding is given once for each of these.
    pub(super) fn place(&self) -> Vec<Frame> {
        self.frames.iter().take(FRAMES_OF_A_PLACE).cloned().collect()
    }

    /// What the calling thread is asleep on.
    pub(super) fn sleep(&self) -> Option<Sleep> {
        let text = fs::read_to_string(format!("/proc/{}/syscall", self.thread)).ok()?;
        let mut words = text.split(' ');
        let call: libc::c_long = words.next()?.parse().ok()?;
        let first = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        let is_timed =
            [libc::SYS_nanosleep, libc::SYS_clock_nanosleep, libc::SYS_wait4].contains(&call);
        (!is_timed && call >= 0).then_some(if call == libc::SYS_futex {
            Sleep::Futex(first)
        } else {
            Sleep::Descriptor
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sleep {
    /// On the futex at this address, as for a condition variable.
    Futex(u64),
    /// In `read`, `poll` or the like.
    Descriptor,
}

#[derive(Default)]
pub(super) struct Callers {
    known: HashMap<Origin, Caller>,
    /// Each process's mappings, and its name.
    processes: HashMap<i32, (CodeMap, Rc<str>)>,
    symbols: Symbols,
}

fn process_of(thread: u64) -> Option<i32> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| line.strip_prefix("Tgid:"))?
        .trim()
        .parse()
        .ok()
}

impl Callers {
    /// `opener` is the process that has opened the channel, whose child may be the caller.
    pub(super) fn find(&mut self, opener: i32, origin: &Origin) -> Caller {
        if let Some(caller) = self.known.get(origin) {
            return caller.clone();
        }
        if self.known.len() >= MAX_KNOWN {
            self.known.clear();
            self.processes.clear();
        }
        let pid = process_of(origin.thread).unwrap_or(opener);
        // A return address is that of the instruction after the call.
        let addresses =
            || origin.frames.iter().take_while(|address| **address != 0).map(|address| address - 1);
        let is_current =
            |(map, _): &(CodeMap, _)| addresses().all(|address| map.locate(address).is_some());
        if !self.processes.get(&pid).is_some_and(is_current) {
            self.processes.insert(pid, (CodeMap::of(pid), process_name(pid).into()));
        }
        let (map, process) = &self.processes[&pid];
        let is_library = |frame: &Frame| {
            let name = frame.file.file_name().unwrap_or_default().as_encoded_bytes();
            LIBRARIES.iter().any(|start| name.starts_with(start.as_bytes()))
        };
        let frames = addresses()
            .filter_map(|address| map.locate(address))
            .filter(|frame| !is_library(frame))
            .collect();
        let caller =
            Caller { pid, thread: origin.thread as u32, process: Rc::clone(process), frames };
        if origin.thread != 0 {
            self.known.insert(*origin, caller.clone());
        }
        caller
    }

    /// Says where a call was made, as in "post at a.c:7, called by main at a.c:20".
    pub(super) fn describe(&mut self, caller: &Caller) -> Option<String> {
        let functions = caller.frames.iter().flat_map(|frame| self.symbols.describe(frame));
        // The inline functions of libibverbs are none of the program's.
        let own = functions.filter(|words| {
            !words.contains("/infiniband/verbs.h") && !words.contains("/rdma/rdma_verbs.h")
        });
        let words: Vec<_> =
            own.take(FUNCTIONS_SHOWN).map(|words| words.escape_debug().to_string()).collect();
        (!words.is_empty()).then(|| words.join(", called by "))
    }
}
