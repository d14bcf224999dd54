//! What a QP runs on: its program's memory and queues, and the network.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_qp::{
    Access, Bind, Completion, Denied, Host, Kind, Notice, Outgoing, Receive, Span, Status, Usage,
    Wait,
};

use super::cq::{Cq, Slots};
use super::domain::Domain;
use super::events::{Event, EventSource};
use super::happening::{Bytes, Happening};
use super::loans::Loans;
use super::receive_queue::ReceiveQueue;
use super::rings::RingMemory;
use crate::memory::Memory;

/// A device's place in the table of all devices.
pub type DeviceKey = usize;

/// A step of a responder that can be made to fail.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// A message needs a receive.
    Receive,
    /// A peer asks for memory.
    Access,
}

/// Where the QPs' packets go.
pub trait Network {
    /// Takes a packet that leaves `device`.
    fn transmit(&mut self, device: DeviceKey, packet: &Outgoing<'_>);

    /// Whether this step of a responder on `device` is to fail on purpose.
    fn injects(&mut self, device: DeviceKey, step: Step) -> bool;
}

/// A number of messages, and of their bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are described above")]
pub struct Tally {
    pub messages: u64,
    pub bytes: u64,
}

impl Tally {
    pub(super) fn add(&mut self, other: Self) {
        self.messages = self.messages.wrapping_add(other.messages);
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }
}

/// What a QP, or all the QPs of a device, have moved.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Its own requests that have succeeded.
    pub requests: Tally,
    /// The peer's requests that it has carried out.
    pub served: Tally,
    /// Its SENDs that have succeeded, and the receives that it has completed.
    pub sends_and_receives: [u64; 2],
    /// How often it has sent packets again.
    pub retries: u64,
    /// How often its peer had no receive.
    pub rnr_naks: u64,
    /// How many of its requests have run out of each kind of retry.
    pub exhausted: [u64; 2],
}

impl Traffic {
    fn count(&mut self, completion: &Completion) {
        match (completion.status, completion.kind) {
            (Status::Success, Kind::Bind | Kind::Invalidate) => {}
            (Status::Success, Kind::Receive | Kind::ReceiveOfWrite) => {
                self.sends_and_receives[1] += 1
            }
            (Status::Success, kind) => {
                self.requests.add(Tally { messages: 1, bytes: completion.len.into() });
                self.sends_and_receives[0] += u64::from(kind == Kind::Send);
            }
            (Status::RetriesExceeded, _) => self.exhausted[0] += 1,
            (Status::RnrRetriesExceeded, _) => self.exhausted[1] += 1,
            _ => {}
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.requests.add(other.requests);
        self.served.add(other.served);
        self.retries += other.retries;
        self.rnr_naks += other.rnr_naks;
        for index in 0..2 {
            self.sends_and_receives[index] += other.sends_and_receives[index];
            self.exhausted[index] += other.exhausted[index];
        }
    }
}

pub(super) struct Queues {
    pub(super) qpn: Qpn,
    pub(super) device: DeviceKey,
    /// The process that made the QP.
    pub(super) pid: i32,
    pub(super) domain: Rc<Domain>,
    /// What its peer may do.
    pub(super) access: Access,
    pub(super) sends: Rc<RingMemory>,
    /// How many of the ring's oldest entries have been given to the QP.
    pub(super) sends_taken: u32,
    /// Under `--strict`: how many of those have ended since the last that had a completion.
    pub(super) unsignaled: u32,
    pub(super) resets: u32,
    pub(super) receives: Rc<ReceiveQueue>,
    /// How many more receives may be flushed in this run.
    pub(super) flushes_left: u32,
    pub(super) send_cq: Rc<Cq>,
    pub(super) receive_cq: Rc<Cq>,
    pub(super) events: EventSource,
    /// Set when a completion or a message of the QP is lost, which ends the QP.
    pub(super) must_fail: bool,
    pub(super) traffic: Traffic,
}

impl Queues {
    fn has_room(&mut self, cq: &Cq, common: &mut Common) -> bool {
        let has_room = cq.has_room();
        if !has_room && cq.overrun() {
            let (qpn, pid, capacity) = (self.qpn, self.pid, cq.capacity());
            common.happenings.push(Happening::CqOverrun { qpn, pid, cq: cq.key, capacity });
        }
        self.must_fail |= !has_room;
        has_room
    }

    /// Frees a request's slot, or under `--strict` gives the slots that its completion will free.
    fn retire(&mut self, completion: &Completion, common: &mut Common) -> Option<Slots> {
        if !common.is_strict {
            // The slot is free by the time that the program sees the completion.
            self.sends.work().discard(1);
            self.sends_taken -= 1;
            return None;
        }
        common.happenings.push(Happening::Completed(self.qpn, completion.status));
        self.unsignaled += 1;
        let count = completion.is_wanted.then(|| std::mem::take(&mut self.unsignaled))?;
        Some(Slots { qpn: self.qpn, resets: self.resets, count })
    }

    /// Ends the oldest request, or a receive.
    pub(super) fn finish(&mut self, completion: Completion, common: &mut Common) {
        let slots = if completion.is_receive() { None } else { self.retire(&completion, common) };
        let cq = Rc::clone(if completion.is_receive() { &self.receive_cq } else { &self.send_cq });
        // A message that has arrived has had its room checked, and is acknowledged on that basis.
        let is_promised = completion.is_receive() && completion.status == Status::Success;
        if completion.is_wanted && (is_promised || self.has_room(&cq, common)) {
            let was_stalled = cq.has_waiting();
            cq.push(self.qpn, &completion, slots, &mut common.loans);
            if cq.has_waiting() && !was_stalled {
                common.stalled.push(Rc::downgrade(&cq));
            }
        }
    }
}

/// What all QPs share.
pub(super) struct Common {
    pub(super) loans: Loans,
    pub(super) happenings: Vec<Happening>,
    pub(super) is_strict: bool,
    /// CQs whose completions wait to enter their rings.
    pub(super) stalled: Vec<std::rc::Weak<Cq>>,
}

impl Common {
    /// Notes something that only `--strict` watches.
    pub(super) fn watch(&mut self, happening: impl FnOnce() -> Happening) {
        if self.is_strict {
            self.happenings.push(happening());
        }
    }
}

/// How a QP may run this time.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) may_send: bool,
    /// What the QP's times are multiplied by, when it waits for an acknowledgement and for a receive.
    pub(super) scales: [f64; 2],
    pub(super) peer: Qpn,
}

/// A QP's [`Host`], for one call.
pub(super) struct QpHost<'a, N> {
    pub(super) queues: &'a mut Queues,
    pub(super) common: &'a mut Common,
    pub(super) network: &'a mut N,
    pub(super) pace: Pace,
    /// Whether the call is for a request of the peer.
    pub(super) takes_request: bool,
    /// Set if the QP had something to send, and was not allowed to.
    pub(super) was_held: bool,
}

fn unreachable_memory(Span { address, len, .. }: Span, error: &io::Error) -> Denied {
    Denied(format!(
        "the {len} bytes at {address:#x} are registered, but cannot be reached ({error})"
    ))
}

impl<'a, N: Network> QpHost<'a, N> {
    pub(super) fn new(
        queues: &'a mut Queues,
        common: &'a mut Common,
        network: &'a mut N,
        pace: Pace,
    ) -> Self {
        Self { queues, common, network, pace, takes_request: false, was_held: false }
    }

    /// The process that has the bytes of `span`, and their address there.
    fn reach(&mut self, span: Span, usage: Usage) -> Result<(Rc<dyn Memory>, u64), Denied> {
        let &mut Queues { qpn, access, ref domain, ref receives, .. } = self.queues;
        if usage.is_remote() && !access.contains(usage.needs()) {
            return Err(Denied(format!("the QP's qp_access_flags lack {}", usage.needs())));
        }
        // A shared receive queue may be of another domain than the QP.
        let is_receive = self.takes_request && usage == Usage::LocalWrite;
        let regions = if is_receive { &receives.domain } else { domain }.regions.borrow();
        if is_receive && regions.region(span.key).is_none() {
            self.common.watch(|| Happening::ReceiveLacksRegion { qpn, key: span.key });
        }
        let (pages, address) = regions.reach(qpn, span, usage)?;
        if pages.has_lost(address, span.len) {
            let (pid, key, start, len) = (pages.memory.pid(), span.key, pages.start, pages.len);
            self.common.happenings.push(Happening::RegionGone { qpn, pid, key, start, len });
            return Err(Denied(format!("the memory of the key {key:#x} has been unmapped")));
        }
        Ok((Rc::clone(&pages.memory), address))
    }

    fn inject_refusal(&mut self, is_request: bool) -> Result<(), Denied> {
        let is_refused = is_request && self.network.injects(self.queues.device, Step::Access);
        if is_refused { Err(Denied("a fault was asked for".into())) } else { Ok(()) }
    }
}

impl<N: Network> Host for QpHost<'_, N> {
    fn check(&mut self, span: Span, usage: Usage) -> Result<(), Denied> {
        self.inject_refusal(matches!(usage, Usage::RemoteRead | Usage::RemoteWrite))?;
        self.reach(span, usage).map(drop)
    }

    fn read(&mut self, span: Span, usage: Usage) -> Result<Vec<u8>, Denied> {
        self.inject_refusal(usage == Usage::RemoteAtomic)?;
        let (memory, address) = self.reach(span, usage)?;
        memory.read(address, span.len as usize).map_err(|error| unreachable_memory(span, &error))
    }

    fn write(&mut self, span: Span, usage: Usage, bytes: &[u8]) -> Result<(), Denied> {
        let (memory, address) = self.reach(span, usage)?;
        memory.write(address, bytes).map_err(|error| unreachable_memory(span, &error))?;
        self.common.watch(|| Happening::Wrote(Bytes { memory, address, len: span.len.into() }));
        Ok(())
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Denied> {
        self.queues.domain.regions.borrow_mut().invalidate(self.queues.qpn, key)
    }

    fn bind(&mut self, bind: &Bind) -> Result<(), Denied> {
        self.queues.domain.regions.borrow_mut().bind(self.queues.qpn, bind)
    }

    fn next_receive(&mut self) -> Option<Receive> {
        let is_hidden = self.network.injects(self.queues.device, Step::Receive);
        (!is_hidden).then(|| self.queues.receives.pop(&mut self.common.loans))?
    }

    fn next_receive_to_flush(&mut self) -> Option<Receive> {
        // A program that kept posting could otherwise keep the server here.
        self.queues.flushes_left = self.queues.flushes_left.checked_sub(1)?;
        (!self.queues.receives.is_shared())
            .then(|| self.queues.receives.pop(&mut self.common.loans))?
    }

    fn has_room_for_receive(&mut self) -> bool {
        self.queues.has_room(&Rc::clone(&self.queues.receive_cq), self.common)
    }

    fn complete(&mut self, completion: Completion) {
        self.queues.traffic.count(&completion);
        self.queues.finish(completion, self.common);
    }

    fn transmit(&mut self, packet: &Outgoing<'_>) {
        self.network.transmit(self.queues.device, packet);
    }

    fn may_send(&mut self) -> bool {
        self.was_held |= !self.pace.may_send;
        self.pace.may_send
    }

    fn patience(&mut self, wait: Wait, time: Duration) -> Duration {
        let scale = self.pace.scales[usize::from(wait == Wait::Receive)];
        if scale == 1.0 { time } else { time.mul_f64(scale) }
    }

    fn notice(&mut self, notice: Notice) {
        let Queues { qpn, events, traffic, must_fail, .. } = &mut *self.queues;
        match notice {
            Notice::Established => events.raise(Event::CommunicationEstablished),
            Notice::Refused(_) if *must_fail => {}
            Notice::Refused(Status::RemoteAccess) => events.raise(Event::QpAccessError),
            Notice::Refused(_) => events.raise(Event::QpRequestError),
            Notice::Served(len) => traffic.served.add(Tally { messages: 1, bytes: len.into() }),
            Notice::Retry => traffic.retries += 1,
            Notice::PeerNotReady => {
                traffic.rnr_naks += 1;
                self.common.watch(|| Happening::PeerNotReady { qpn: *qpn, peer: self.pace.peer });
            }
        }
    }

    fn explain(&mut self, status: Status, cause: &str) {
        self.common.happenings.push(Happening::Failed {
            qpn: self.queues.qpn,
            status,
            cause: cause.into(),
        });
    }
}
