//! The half of a QP that sends requests, and repeats them until they are acknowledged.

mod responses;
mod sending;

use alloc::collections::VecDeque;
use alloc::format;
use core::time::Duration;

use rdma_mad::Psn;

use crate::attributes::{Broken, Setting};
use crate::packet::{Sequence, Shape, Verb, first_sequence, packets_for};
use crate::transfer::Sink;
use crate::work::Failure;
use crate::{Completion, Data, Host, MAX_MESSAGE, Notice, Operation, Request, Service, Status};

#[derive(Debug)]
struct Work {
    request: Request,
    len: u32,
    /// The PSNs of its packets, or for a READ of its responses. Local work has none.
    first: Sequence,
    end: Sequence,
    is_begun: bool,
    /// Work that has failed here is completed once all before it is.
    failure: Option<Failure>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Timer {
    #[default]
    Idle,
    Ack(Duration),
    /// Nothing is sent until then, since the responder was not ready.
    Rnr(Duration),
}

/// Invariant: `unacknowledged <= next <= unsent`, and `next` is in the work at `cursor`.
#[derive(Debug, Default)]
pub(crate) struct Requester {
    queue: VecDeque<Work>,
    cursor: usize,
    unacknowledged: Sequence,
    /// The packet to send next, which a retry moves back.
    next: Sequence,
    /// The first packet that has never been sent.
    unsent: Sequence,
    timer: Timer,
    /// Retries of each kind since the last progress.
    retries: u8,
    rnr_retries: u8,
    /// Whether we have gone back since the last progress. Each later response shows the same gap.
    has_gone_back: bool,
    /// The response of the oldest work, if that is a READ.
    response: Sink,
}

impl Requester {
    pub(crate) fn start(&mut self, psn: Psn) {
        let first = first_sequence(psn);
        *self = Self { unacknowledged: first, next: first, unsent: first, ..Self::default() };
    }

    pub(crate) fn next_psn(&self) -> Psn {
        Psn::masked(self.queue.back().map_or(self.unsent, |work| work.end) as u32)
    }

    pub(crate) fn is_sending(&self) -> bool {
        self.queue.front().is_some_and(|work| work.is_begun)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(crate) fn packets_in_flight(&self) -> u64 {
        self.next - self.unacknowledged
    }

    pub(crate) fn skip(&mut self, packets: u64) {
        if self.is_empty() {
            self.start(Psn::masked(self.unsent.wrapping_add(packets) as u32));
        }
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        match self.timer {
            Timer::Idle => None,
            Timer::Ack(due) | Timer::Rnr(due) => Some(due),
        }
    }

    pub(crate) fn post(&mut self, setting: &Setting, request: Request) {
        let (failure, len) = (check(setting, &request).err(), request.data.len() as u32);
        let packets = match request.operation {
            _ if failure.is_some() => 0,
            Operation::Send(_) | Operation::Write { .. } | Operation::Read { .. } => {
                packets_for(len, setting.mtu)
            }
            operation => operation.has_response().into(),
        };
        let first = self.queue.back().map_or(self.unsent, |work| work.end);
        self.queue.push_back(Work {
            request,
            len,
            first,
            end: first + packets,
            is_begun: false,
            failure,
        });
    }

    /// Completes the oldest work for as long as that is finished, or has failed.
    fn retire(&mut self, host: &mut impl Host) -> Result<(), Broken> {
        while let Some(work) = self.queue.front_mut() {
            if let Some(failure) = work.failure.take() {
                return self.fail(failure, host);
            }
            if !work.is_begun || work.end > self.unacknowledged {
                break;
            }
            let Request { id, operation, is_signaled, .. } = work.request;
            host.complete(Completion {
                len: work.len,
                is_wanted: is_signaled,
                ..Completion::new(id, operation.kind(), Status::Success)
            });
            self.queue.pop_front();
            (self.cursor, self.response) = (self.cursor.saturating_sub(1), Sink::default());
        }
        Ok(())
    }

    /// Fails the oldest work.
    fn fail(
        &mut self,
        Failure(status, cause): Failure,
        host: &mut impl Host,
    ) -> Result<(), Broken> {
        host.explain(status, &cause);
        if let Some(Work { request, .. }) = self.queue.pop_front() {
            host.complete(Completion::new(request.id, request.operation.kind(), status));
        }
        Err(Broken)
    }

    pub(crate) fn flush(&mut self, host: &mut impl Host) {
        for Work { request, .. } in self.queue.drain(..) {
            host.complete(Completion::new(request.id, request.operation.kind(), Status::Flushed));
        }
        (self.cursor, self.timer) = (0, Timer::Idle);
        (self.unacknowledged, self.next) = (self.unsent, self.unsent);
    }

    /// Sends again from the oldest packet that is not acknowledged.
    fn go_back(&mut self) {
        (self.cursor, self.next, self.has_gone_back, self.timer) =
            (0, self.unacknowledged, true, Timer::Idle);
    }

    fn retry(&mut self, setting: &Setting, host: &mut impl Host) -> Result<(), Broken> {
        if self.retries >= setting.attributes.retry_cnt.get() {
            let (peer, qpn) =
                (setting.attributes.path.remote_gid().ip(), setting.attributes.dest_qp_num);
            let cause =
                format!("QP {qpn} at {peer} acknowledged nothing in {} tries", self.retries + 1);
            return self.fail(Status::RetriesExceeded.because(cause), host);
        }
        self.retries += 1;
        host.notice(Notice::Retry);
        self.go_back();
        Ok(())
    }
}

/// What can be known to be wrong with a request before it is begun.
fn check(setting: &Setting, request: &Request) -> Result<(), Failure> {
    let (len, refuse) = (request.data.len(), |cause| Err(Status::LocalOperation.because(cause)));
    let shape = match request.operation {
        Operation::Malformed => {
            return refuse(
                "the work request is malformed, or has an opcode that this device lacks",
            );
        }
        Operation::Invalidate { .. } | Operation::Bind(_) => Shape::only(Verb::Write),
        Operation::Send(extra) => Shape { extra, ..Shape::only(Verb::Send) },
        Operation::Write { .. } => Shape::only(Verb::Write),
        _ => Shape::only(Verb::Read),
    };
    match request.operation {
        _ if !shape.exists_in(setting.service) => {
            refuse("a QP of this type does not have this operation")
        }
        _ if setting.service == Service::Ud && request.destination.is_none() => {
            refuse("the datagram has no valid address handle")
        }
        _ if len > MAX_MESSAGE.into() => Err(Status::LocalLength
            .because(format!("the message has {len} bytes, and the limit is {MAX_MESSAGE}"))),
        _ if setting.service == Service::Ud && len > setting.mtu.into() => Err(Status::LocalLength
            .because(format!("the datagram has {len} bytes, and the MTU is {}", setting.mtu))),
        operation if operation.has_response() && setting.attributes.max_rd_atomic == 0 => refuse(
            "the QP's max_rd_atomic, or the connection's initiator_depth, is 0, which allows no READ or atomic",
        ),
        Operation::AtomicWrite { .. } if len != 8 => {
            Err(Status::LocalLength.because("an atomic write has 8 bytes"))
        }
        Operation::CompareSwap { .. } | Operation::FetchAdd { .. } if len != 8 => {
            Err(Status::LocalLength.because("the result of an atomic takes 8 bytes"))
        }
        Operation::Read { .. } | Operation::CompareSwap { .. } | Operation::FetchAdd { .. }
            if matches!(request.data, Data::Inline(_)) =>
        {
            refuse("a READ or an atomic cannot be inline")
        }
        _ => Ok(()),
    }
}
