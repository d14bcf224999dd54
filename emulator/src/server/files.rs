//! The files that the server holds for one open verbs device.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use crate::allowance::Allowance;
use crate::memory::pipe::{EventPipe, HasLostEvents};
use crate::memory::process::ProcessMemory;
use crate::memory::shared::SharedRings;
use crate::memory::{Memory, RingFile};
use crate::refusal::Result;

pub(super) struct ContextFiles {
    pub(super) rings: Rc<SharedRings>,
    /// The processes that may register memory.
    pub(super) processes: Vec<Rc<ProcessMemory>>,
    /// The pipes that the program has been given, by their inodes.
    pipes: HashMap<u64, Rc<EventPipe>>,
    /// A program closes a pipe without a call, so they are looked at once there are this many.
    next_look: usize,
    pub(super) descriptors: Allowance,
}

impl ContextFiles {
    pub(super) fn new(descriptors: Allowance) -> Result<Self> {
        let rings = SharedRings::new(&descriptors)?.into();
        Ok(Self { rings, processes: Vec::new(), pipes: HashMap::new(), next_look: 0, descriptors })
    }

    /// Also gives the program's end.
    pub(super) fn add_pipe(
        &mut self,
        has_lost_events: HasLostEvents,
    ) -> Result<(Rc<EventPipe>, OwnedFd)> {
        if self.pipes.len() >= self.next_look || self.descriptors.take(1).is_err() {
            self.pipes.retain(|_, pipe| pipe.has_reader());
            self.next_look = 2 * self.pipes.len();
        }
        let (pipe, reader) = EventPipe::new(&self.descriptors, has_lost_events)?;
        let pipe = Rc::new(pipe);
        self.pipes.insert(pipe.inode, Rc::clone(&pipe));
        Ok((pipe, reader))
    }

    pub(super) fn pipe(&self, inode: u64) -> Option<Rc<EventPipe>> {
        self.pipes.get(&inode).cloned()
    }

    /// Forgets the processes that have ended, and gives their numbers.
    pub(super) fn take_ended(&mut self) -> Vec<u64> {
        self.processes
            .extract_if(.., |process| process.has_ended())
            .map(|process| process.number())
            .collect()
    }

    /// The rings or the page that a peer on the direct path knows by `number`.
    pub(super) fn shown_to_peers(&self, number: u64) -> Option<&File> {
        let mut joined =
            self.processes.iter().filter(|process| process.page().is_joined.get() != 0);
        let page =
            joined.find(|process| process.number() == number).map(|process| &process.page_file);
        page.or((self.rings.number() == number).then_some(&self.rings.file))
    }
}
