//! Watching each request, from its post to the poll of its completion.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_qp::{Operation, Status};

use super::buffers::{Buffers, Use};
use super::callers::Caller;
use super::finding::Kind;
use super::report::Report;
use crate::verbs::{Bytes, Posted};

/// A sender that has been retrying for this long has a peer that is not merely slow. That is three
/// times the longest pause that a peer can ask for.
const LONGEST_STALL: Duration = Duration::from_secs(2);

struct Work {
    id: u64,
    operation: Operation,
    len: u64,
    is_signaled: bool,
    uses: Vec<Use>,
    caller: Caller,
}

impl Work {
    fn name(&self, qpn: Qpn) -> String {
        let verb = match self.operation {
            Operation::Send(_) => "SEND",
            Operation::Write { .. } | Operation::AtomicWrite { .. } => "WRITE",
            Operation::Read { .. } => "READ",
            Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => "atomic",
            _ => "request",
        };
        format!("{verb} with wr_id {:#x} on QP {qpn}", self.id)
    }

    /// Whether its response lands in its local buffers.
    fn fetches(&self) -> bool {
        self.operation.has_response() && !matches!(self.operation, Operation::AtomicWrite { .. })
    }

    /// The key and the addresses that it reads at the peer, or with `changes`, those that it changes there.
    fn remote(&self, changes: bool) -> Option<(u32, std::ops::Range<u64>)> {
        let (address, key, len) = match self.operation {
            Operation::Read { address, key } if !changes => (address, key, self.len),
            Operation::Write { address, key, .. } if changes => (address, key, self.len),
            Operation::CompareSwap { address, key, .. }
            | Operation::FetchAdd { address, key, .. }
            | Operation::AtomicWrite { address, key }
                if changes =>
            {
                (address, key, 8)
            }
            _ => return None,
        };
        Some((key, address..address.saturating_add(len)))
    }

    /// How this request depends on the `earlier` READ or atomic.
    fn dependence_on(&self, earlier: &Self) -> Option<&'static str> {
        let shares_a_buffer = || {
            self.uses
                .iter()
                .any(|own| earlier.uses.iter().any(|other| own.bytes().overlaps(other.bytes())))
        };
        let shares_a_target = || {
            let ((key, ours), (other_key, theirs)) =
                self.remote(true).zip(earlier.remote(false))?;
            (key == other_key && ours.start.max(theirs.start) < ours.end.min(theirs.end))
                .then_some(())
        };
        if !self.fetches() && shares_a_buffer() {
            Some("sends bytes that are still to be filled by")
        } else {
            shares_a_target().map(|()| "changes the peer's bytes that are still to be read by")
        }
    }
}

#[derive(Default)]
struct Queue {
    work: VecDeque<Work>,
    /// How many of the oldest have ended in the device.
    done: usize,
    /// How many requests have left the queue, which gives each a lasting number.
    reaped: usize,
    /// The numbers of the READs and atomics that no later fence covers.
    unfenced: VecDeque<usize>,
    /// Since when the peer has had no receive, and which QP that is.
    stall: Option<(Duration, Qpn)>,
    /// The post that found the queue full, until the program polls or posts again.
    refused: Option<(Caller, u32)>,
}

impl Queue {
    /// Whether the program cannot know that the request at `index` has ended. One that is not signaled
    /// may be known to have arrived by the peer's answer.
    fn is_outstanding(&self, index: usize) -> bool {
        index >= self.done || self.work[index].is_signaled
    }
}

#[derive(Default)]
pub(super) struct Sends {
    queues: HashMap<Qpn, Queue>,
    buffers: Buffers,
    stalls: usize,
}

fn size_and_place(bytes: &Bytes) -> String {
    format!("The {} bytes at {:#x}", bytes.len, bytes.address)
}

fn check_buffers(qpn: Qpn, work: &Work, report: &mut Report) {
    if let Some(changed) = work.uses.iter().find(|it| it.has_changed()) {
        let what = format!(
            "{} were changed while the {} was outstanding.",
            size_and_place(changed.bytes()),
            work.name(qpn)
        );
        report.add(Kind::BufferInUse, &what, "It was posted", &work.caller);
    }
}

fn report_overrun(qpn: Qpn, (caller, capacity): &(Caller, u32), why: &str, report: &mut Report) {
    let what = format!(
        "QP {qpn} has all of its {capacity} requests outstanding, so the next was refused, and {why}."
    );
    report.add(Kind::SendQueueOverrun, &what, "It was posted", caller);
}

impl Sends {
    pub(super) fn post(&mut self, qpn: Qpn, posted: Posted, caller: &Caller, report: &mut Report) {
        let Posted { id, operation, len, buffers, is_fenced, is_signaled } = posted;
        let mut work =
            Work { id, operation, len, is_signaled, uses: Vec::new(), caller: caller.clone() };
        let is_sent = !work.fetches();
        work.uses = buffers
            .into_iter()
            .map(|(key, bytes)| self.buffers.begin(key, bytes, is_sent))
            .collect();
        let queue = self.queues.entry(qpn).or_default();
        queue.refused = None;
        if is_fenced {
            queue.unfenced.clear();
        }
        let earlier = queue
            .unfenced
            .iter()
            .map(|number| number - queue.reaped)
            .filter(|index| queue.is_outstanding(*index));
        let mut earlier = earlier
            .map(|index| &queue.work[index])
            .filter(|_| !matches!(operation, Operation::Read { .. }));
        if let Some((earlier, how)) =
            earlier.find_map(|earlier| Some((earlier, work.dependence_on(earlier)?)))
        {
            let what = format!(
                "The {} {how} the {}, and may overtake that.",
                work.name(qpn),
                earlier.name(qpn)
            );
            report.add(Kind::MissingFence, &what, "It was posted", caller);
        }
        if work.fetches() {
            queue.unfenced.push_back(queue.reaped + queue.work.len());
        }
        queue.work.push_back(work);
    }

    pub(super) fn complete(&mut self, qpn: Qpn, status: Status, report: &mut Report) {
        let Some(queue) = self.queues.get_mut(&qpn).filter(|queue| queue.done < queue.work.len())
        else {
            return;
        };
        self.stalls -= usize::from(queue.stall.take().is_some());
        let work = &mut queue.work[queue.done];
        queue.done += 1;
        if status == Status::Success && !work.is_signaled {
            check_buffers(qpn, work, report);
        }
        if status != Status::Success || !work.is_signaled {
            for used in work.uses.drain(..) {
                self.buffers.end(used);
            }
        }
    }

    pub(super) fn reap(&mut self, qpn: Qpn, count: u32, report: &mut Report) {
        let Some(queue) = self.queues.get_mut(&qpn) else { return };
        let count = queue.done.min(count as usize);
        for work in queue.work.drain(..count) {
            check_buffers(qpn, &work, report);
            for used in work.uses {
                self.buffers.end(used);
            }
        }
        (queue.done, queue.reaped, queue.refused) =
            (queue.done - count, queue.reaped + count, None);
        while queue.unfenced.front().is_some_and(|number| *number < queue.reaped) {
            queue.unfenced.pop_front();
        }
    }

    /// A program may post until it is refused, and then poll. That helps only if some request is signaled.
    pub(super) fn refuse(&mut self, qpn: Qpn, capacity: u32, caller: &Caller, report: &mut Report) {
        let queue = self.queues.entry(qpn).or_default();
        let refused = queue.refused.insert((caller.clone(), capacity));
        if !queue.work.iter().any(|work| work.is_signaled) {
            report_overrun(
                qpn,
                refused,
                "none is signaled, so no slot will ever come free",
                report,
            );
        }
    }

    pub(super) fn clear(&mut self, qpn: Qpn, report: &mut Report) {
        let Some(queue) = self.queues.remove(&qpn) else { return };
        self.stalls -= usize::from(queue.stall.is_some());
        if let Some(refused) = &queue.refused {
            report_overrun(qpn, refused, "the program gave up", report);
        }
        for used in queue.work.into_iter().flat_map(|work| work.uses) {
            self.buffers.end(used);
        }
    }

    pub(super) fn note_write(&self, bytes: &Bytes) {
        self.buffers.note_write(bytes);
    }

    /// Reports the first request that is using a buffer which `is_hit`.
    fn report_loss(
        &self,
        is_hit: impl Fn(&Use) -> bool,
        how: &str,
        caller: &Caller,
        report: &mut Report,
    ) {
        let mut all = self
            .queues
            .iter()
            .flat_map(|(qpn, queue)| queue.work.iter().map(move |work| (*qpn, work)));
        if let Some((qpn, work, used)) =
            all.find_map(|(qpn, work)| Some((qpn, work, work.uses.iter().find(|it| is_hit(it))?)))
        {
            let what = format!(
                "{} were {how} while the {} was outstanding.",
                size_and_place(used.bytes()),
                work.name(qpn)
            );
            report.add(Kind::BufferInUse, &what, "That was done", caller);
        }
    }

    pub(super) fn note_free(&self, bytes: &Bytes, caller: &Caller, report: &mut Report) {
        if self.buffers.has_any_in(bytes) {
            self.report_loss(|used| used.bytes().overlaps(bytes), "freed", caller, report);
        }
    }

    pub(super) fn note_deregistration(&self, key: u32, caller: &Caller, report: &mut Report) {
        if self.buffers.has_any_of(key) {
            self.report_loss(|used| used.key == key, "deregistered", caller, report);
        }
    }

    /// Who has posted the request that the QP is working on.
    pub(super) fn poster(&self, qpn: Qpn) -> Option<&Caller> {
        let queue = self.queues.get(&qpn)?;
        Some(&queue.work.get(queue.done)?.caller)
    }

    pub(super) fn note_stall(&mut self, now: Duration, qpn: Qpn, peer: Qpn) {
        if let Some(queue) = self.queues.get_mut(&qpn).filter(|queue| queue.stall.is_none()) {
            queue.stall = Some((now, peer));
            self.stalls += 1;
        }
    }

    pub(super) fn has_stalls(&self) -> bool {
        self.stalls > 0
    }

    pub(super) fn check_stalls(&self, now: Duration, report: &mut Report) {
        for (&qpn, queue) in self.queues.iter().filter(|_| self.has_stalls()) {
            if let Some(((_, peer), work)) = queue
                .stall
                .filter(|(since, _)| *since + LONGEST_STALL <= now)
                .zip(queue.work.get(queue.done))
            {
                let what = format!(
                    "The {} has been retrying for {LONGEST_STALL:?}, since QP {peer} has no receive.",
                    work.name(qpn)
                );
                report.add(Kind::NoReceive, &what, "It was posted", &work.caller);
            }
        }
    }
}
