//! One connection's QP, and what it runs on.

use std::collections::VecDeque;
use std::string::String;
use std::vec::Vec;
use std::{mem, vec};

use rdma_mad::Qpn;
use rdma_qp::{
    Completion, Data, Denied, Extra, Host, Operation, Outgoing, Qp, Receive, Request, Span, State,
    Status, Usage,
};

use super::memory::{Memory, Table};
use super::outbox::Outbox;
use super::values::{Event, Limits, LinkId, LinkInfo, Message, Remote, Work, WorkId};
use crate::{Cid, Instant, WorkError};

/// The local key of the buffer that the peer's next SEND fills.
const INCOMING: u32 = 0;
/// The local key of the buffer that a response fills. Responses come in order, so one serves for all.
const RESPONSE: u32 = 1;

pub(super) struct Link {
    pub(super) id: LinkId,
    pub(super) info: LinkInfo,
    /// Until the connection ends. A link that was attached has none.
    pub(super) cid: Option<Cid>,
    /// From the time at which the peer's QP is known.
    pub(super) qp: Option<Qp>,
    /// The initiator depth of our REQ.
    pub(super) asked_depth: u8,
    /// What we held against the peer's reply.
    pub(super) objection: Option<String>,
    /// When it is to be run next.
    pub(super) due: Option<Instant>,
    pub(super) queues: Queues,
}

#[derive(Default)]
pub(super) struct Queues {
    incoming: Vec<u8>,
    response: Vec<u8>,
    unread: VecDeque<Message>,
    unread_bytes: usize,
    /// Whether `Readable` has been raised since `receive` last gave nothing.
    is_announced: bool,
    pub(super) posted: usize,
    /// What the QP has last complained of, or once it has stopped, why.
    cause: String,
}

/// What all links share.
pub(super) struct Shared<'a, M> {
    pub(super) limits: Limits,
    pub(super) memory: &'a mut Table<M>,
    pub(super) events: &'a mut VecDeque<Event>,
    pub(super) outbox: &'a mut Outbox,
}

/// All that one QP runs on.
pub(super) struct QpHost<'a, M> {
    qpn: Qpn,
    queues: &'a mut Queues,
    shared: Shared<'a, M>,
}

impl Link {
    pub(super) fn new(id: LinkId, cid: Option<Cid>, info: LinkInfo) -> Self {
        let (objection, queues) = (None, Queues::default());
        Self { id, info, cid, qp: None, asked_depth: 0, objection, due: None, queues }
    }

    /// Lends the QP its host, if there is a QP, and then announces what `receive` has to give.
    pub(super) fn with_qp<'a, M, T>(
        &'a mut self,
        shared: Shared<'a, M>,
        work: impl FnOnce(&mut Qp, &mut QpHost<'a, M>) -> T,
    ) -> Option<T> {
        let qp = self.qp.as_mut()?;
        let mut host = QpHost { qpn: qp.qpn(), queues: &mut self.queues, shared };
        let result = work(qp, &mut host);
        let is_readable = !host.queues.unread.is_empty() || qp.state() == State::Error;
        if is_readable && !mem::replace(&mut host.queues.is_announced, true) {
            host.shared.events.push_back(Event::Readable(self.id));
        }
        Some(result)
    }

    /// Flushes the QP's work, unless it has stopped already.
    pub(super) fn stop<M: Memory>(&mut self, shared: Shared<'_, M>, cause: &str) {
        if self.failure().is_none() {
            self.queues.cause = cause.into();
            self.with_qp(shared, |qp, host| qp.set_state(State::Error, host));
        }
    }

    /// Why the QP has stopped, if it has.
    pub(super) fn failure(&self) -> Option<WorkError> {
        let has_stopped =
            self.qp.as_ref().map_or(self.info.end.is_some(), |qp| qp.state() == State::Error);
        has_stopped.then(|| WorkError { status: Status::Flushed, cause: self.queues.cause.clone() })
    }

    pub(super) fn receive(&mut self) -> Result<Option<Message>, WorkError> {
        let Some(message) = self.queues.unread.pop_front() else {
            let failure = self.failure();
            self.queues.is_announced = failure.is_some();
            return failure.map_or(Ok(None), Err);
        };
        self.queues.unread_bytes -= message.data.len();
        Ok(Some(message))
    }
}

pub(super) fn request_for(WorkId(id): WorkId, work: Work) -> Request {
    let response = |len| Data::Spans(vec![Span { address: 0, len, key: RESPONSE }]);
    let (operation, data) = match work {
        Work::Send { data, immediate } => {
            let extra = immediate.map_or(Extra::None, |it| Extra::Immediate(it.to_be_bytes()));
            (Operation::Send(extra), Data::Inline(data))
        }
        Work::SendAndInvalidate { data, key } => {
            (Operation::Send(Extra::Invalidate(key)), Data::Inline(data))
        }
        Work::Write { to: Remote { address, key }, data, immediate } => {
            let immediate = immediate.map(u32::to_be_bytes);
            (Operation::Write { address, key, immediate }, Data::Inline(data))
        }
        Work::Read { from: Remote { address, key }, len } => {
            (Operation::Read { address, key }, response(len))
        }
        Work::FetchAdd { at: Remote { address, key }, add } => {
            (Operation::FetchAdd { address, key, add }, response(8))
        }
        Work::CompareSwap { at: Remote { address, key }, compare, swap } => {
            (Operation::CompareSwap { address, key, compare, swap }, response(8))
        }
    };
    Request::new(id, operation, data)
}

/// Only the peer reaches the regions. Our own work has its bytes inline, or in the link's two buffers.
impl<M: Memory> Host for QpHost<'_, M> {
    fn check(&mut self, span: Span, usage: Usage) -> Result<(), Denied> {
        if usage.is_remote() {
            self.shared.memory.reach(self.qpn, span, usage, |_, _| Some(()))
        } else {
            Ok(())
        }
    }

    fn read(&mut self, span: Span, usage: Usage) -> Result<Vec<u8>, Denied> {
        self.shared
            .memory
            .reach(self.qpn, span, usage, |memory, at| memory.load(at, span.len as usize))
    }

    fn write(&mut self, span: Span, usage: Usage, bytes: &[u8]) -> Result<(), Denied> {
        if usage.is_remote() {
            return self
                .shared
                .memory
                .reach(self.qpn, span, usage, |memory, at| memory.store(at, bytes));
        }
        let buffer = if span.key == INCOMING {
            &mut self.queues.incoming
        } else {
            &mut self.queues.response
        };
        // An unreliable message that was cut off leaves bytes behind.
        buffer.truncate(span.address as usize);
        buffer.extend_from_slice(bytes);
        Ok(())
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Denied> {
        self.shared.memory.invalidate(self.qpn, key)
    }

    fn next_receive(&mut self) -> Option<Receive> {
        let Limits { max_message, max_unread, .. } = self.shared.limits;
        let has_room = self.queues.unread.len() < max_unread
            && self.queues.unread_bytes < max_message as usize;
        has_room.then(|| Receive {
            id: 0,
            spans: vec![Span { address: 0, len: max_message, key: INCOMING }],
        })
    }

    fn next_receive_to_flush(&mut self) -> Option<Receive> {
        None
    }

    fn complete(&mut self, completion: Completion) {
        let Completion { id, status, len, extra, .. } = completion;
        let queues = &mut *self.queues;
        if !completion.is_receive() {
            queues.posted -= 1;
            let result = match status {
                Status::Success => Ok(mem::take(&mut queues.response)),
                _ => Err(WorkError { status, cause: queues.cause.clone() }),
            };
            return self.shared.events.push_back(Event::Completed { work: WorkId(id), result });
        }
        let mut data = mem::take(&mut queues.incoming);
        if status == Status::Success {
            data.truncate(if completion.kind == rdma_qp::Kind::Receive { len as usize } else { 0 });
            let (immediate, invalidated) = match extra {
                Extra::None => (None, None),
                Extra::Immediate(bytes) => (Some(u32::from_be_bytes(bytes)), None),
                Extra::Invalidate(key) => (None, Some(key)),
            };
            queues.unread_bytes += data.len();
            queues.unread.push_back(Message { data, immediate, invalidated });
        }
    }

    fn transmit(&mut self, packet: &Outgoing<'_>) {
        self.shared.outbox.push(packet);
    }

    fn explain(&mut self, _: Status, cause: &str) {
        self.queues.cause = cause.into();
    }
}
