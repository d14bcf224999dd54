//! Completion events and asynchronous events. Each is a record that begins with the program's name for
//! the object that raised it.

use std::cell::Cell;
use std::rc::Rc;

use crate::memory::EventQueue;

/// The sizes of `ib_uverbs_comp_event_desc` and `ib_uverbs_async_event_desc`.
const COMPLETION_RECORD: usize = 8;
const ASYNC_RECORD: usize = 16;

/// `enum ibv_event_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of verbs")]
pub enum Event {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    CommunicationEstablished = 4,
    SqDrained = 5,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    SrqLimitReached = 15,
    LastWqeReached = 16,
    GidChange = 18,
}

/// The events of one object on one queue.
pub(super) struct EventSource {
    queue: Rc<dyn EventQueue>,
    record_len: usize,
    pub(super) name: u64,
    raised: Cell<u32>,
}

impl EventSource {
    pub(super) fn of_completions(queue: Rc<dyn EventQueue>, name: u64) -> Self {
        Self { queue, record_len: COMPLETION_RECORD, name, raised: Cell::new(0) }
    }

    pub(super) fn asynchronous(queue: Rc<dyn EventQueue>, name: u64) -> Self {
        Self { record_len: ASYNC_RECORD, ..Self::of_completions(queue, name) }
    }

    pub(super) fn raise(&self, event: Event) {
        self.push(event as u32);
    }

    /// Raises a completion event, whose record has no place for a kind.
    pub(super) fn notify(&self) {
        self.push(0);
    }

    fn push(&self, kind: u32) {
        let mut record = [0; ASYNC_RECORD];
        record[..8].copy_from_slice(&self.name.to_ne_bytes());
        record[8..12].copy_from_slice(&kind.to_ne_bytes());
        let is_raised = self.queue.push(&record[..self.record_len]);
        self.raised.update(|count| count.wrapping_add(is_raised.into()));
    }

    pub(super) fn close(&self) {
        self.queue.close();
    }

    /// Takes back the events that are unread, and gives how many were read. The program's destroy
    /// waits until it has acknowledged that many.
    pub(super) fn retire(&self) -> u32 {
        let mut read = self.raised.get();
        let unread = if read == 0 { Vec::new() } else { self.queue.take_unread() };
        for record in unread.chunks(self.record_len) {
            if record.starts_with(&self.name.to_ne_bytes()) {
                read = read.wrapping_sub(1);
            } else {
                self.queue.push(record);
            }
        }
        read
    }
}
