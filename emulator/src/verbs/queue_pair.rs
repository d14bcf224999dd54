//! A QP with its queues: changing it, running it, and reading it back.

use std::rc::Rc;
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_qp::{Access, Operation, Qp, Request, State, Status, Usage};
use zerocopy::FromZeros;

use super::description::Description;
use super::events::Event;
use super::happening::{Bytes, Happening, Posted};
use super::layouts::{ModifyQp, QpSizes, QueriedQp};
use super::queues::{Common, Network, Pace, QpHost, Queues};
use super::{transitions, work};
use crate::abi::protocol::ChannelKey;
use crate::allowance::{Charge, Owner};
use crate::refusal::Result;
use crate::ucma::abi::response::mask::EN_SQD_ASYNC_NOTIFY;

/// The most requests that are copied out of the ring at a time. It covers the QP's window and its READs.
const MAX_SENDS_TAKEN: u32 = 256;
/// The most receives that one run flushes, and under `--strict` the most requests that are taken.
const MAX_AT_ONCE: u32 = 1 << 14;

/// The least and the most time between a failed QP's looks at its receive queue.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const SLOWEST_LOOK: Duration = Duration::from_secs(1);

pub(super) struct QueuePair {
    pub(super) qp: Qp,
    pub(super) queues: Queues,
    pub(super) context: ChannelKey,
    pub(super) owner: Owner,
    pub(super) sizes: QpSizes,
    pub(super) signals_all: bool,
    /// One for each group that it is attached to.
    pub(super) attachments: Vec<Charge>,
    /// When it is to run, as the device's table of timers has it.
    pub(super) due: Option<Duration>,
    /// Under `--strict`: it sends nothing new until then.
    pub(super) delayed_until: Option<Duration>,
    /// How many requests the last doorbell has announced that have not been taken.
    pub(super) announced: u32,
    /// Set once the system has forbidden its process the direct path.
    pub(super) is_never_lent: bool,
    /// The attributes as the program gave them.
    given: ModifyQp,
    /// Whether SQ_DRAINED is to be raised once the sends in flight have completed.
    owes_drained: bool,
    failed_at: Option<Duration>,
    _charge: Charge,
}

impl QueuePair {
    pub(super) fn new(
        qp: Qp,
        queues: Queues,
        (context, owner): (ChannelKey, Owner),
        sizes: QpSizes,
        signals_all: bool,
        _charge: Charge,
    ) -> Self {
        Self {
            qp,
            queues,
            context,
            owner,
            sizes,
            signals_all,
            attachments: Vec::new(),
            due: None,
            delayed_until: None,
            announced: 0,
            is_never_lent: false,
            given: ModifyQp { path_mtu: 1, ..ModifyQp::new_zeroed() },
            owes_drained: false,
            failed_at: None,
            _charge,
        }
    }

    /// The QP that this one is connected to.
    pub(super) fn peer(&self) -> Qpn {
        self.qp.attributes().dest_qp_num
    }

    pub(super) fn may_post(&self) -> bool {
        !matches!(self.qp.state(), State::Reset | State::Init | State::ReadyToReceive)
    }

    fn may_take(&self, common: &Common) -> bool {
        // Under `--strict`, a request is taken at its own doorbell, since its buffer is watched from
        // then on and its poster is the one to blame.
        let is_due = if common.is_strict {
            self.announced > 0
        } else {
            self.queues.sends_taken < MAX_SENDS_TAKEN
        };
        self.may_post() && is_due && self.queues.sends_taken < self.queues.sends.work().count()
    }

    /// Gives the QP the requests that the program has posted. The QP is not lent.
    pub(super) fn take_requests(&mut self, device: &Description, common: &mut Common) {
        let limits = &device.limits;
        for _ in 0..MAX_AT_ONCE {
            let slot = self.queues.sends.work().peek(self.queues.sends_taken);
            let Some(slot) = slot.filter(|_| self.may_take(common)) else { return };
            let mut request = work::request(slot, device, &self.queues.domain, self.signals_all);
            if let Some(limit) = work::passed_limit(&request, limits) {
                let cause =
                    format!("the request is over the device's {limit} of {}", limits[limit]);
                common.happenings.push(Happening::Failed {
                    qpn: self.queues.qpn,
                    status: Status::LocalOperation,
                    cause,
                });
                request.operation = Operation::Malformed;
            }
            common.watch(|| Happening::Posted(self.queues.qpn, self.describe(&request)));
            self.qp.post(request).expect("the state allows it");
            self.queues.sends_taken += 1;
            self.announced = self.announced.saturating_sub(1);
        }
    }

    fn describe(&self, request: &Request) -> Posted {
        let &Request { id, operation, is_fenced, is_signaled, .. } = request;
        let regions = self.queues.domain.regions.borrow();
        let buffers = request.data.spans().iter().filter(|span| span.len > 0).filter_map(|&span| {
            let (pages, address) = regions.reach(self.queues.qpn, span, Usage::LocalRead).ok()?;
            let bytes = Bytes { memory: Rc::clone(&pages.memory), address, len: span.len.into() };
            (!pages.has_lost(address, span.len)).then_some((span.key, bytes))
        });
        Posted {
            id,
            operation,
            len: request.data.len(),
            buffers: buffers.collect(),
            is_fenced,
            is_signaled,
        }
    }

    /// Gives whether the QP can go on at once, and whether it had more to send than `pace` allowed.
    pub(super) fn run(
        &mut self,
        now: Duration,
        pace: Pace,
        common: &mut Common,
        network: &mut impl Network,
    ) -> (bool, bool) {
        self.queues.flushes_left = MAX_AT_ONCE;
        let mut host = QpHost::new(&mut self.queues, common, network, pace);
        let mut has_more = self.qp.run(now, &mut host);
        if std::mem::take(&mut host.queues.must_fail) && self.failed_at.is_none() {
            host.queues.events.raise(Event::QpFatal);
            self.qp.set_state(State::Error, &mut host);
        }
        let was_held = host.was_held;
        let has_failed = self.qp.state() == State::Error;
        if has_failed && self.failed_at.is_none() {
            common.watch(|| Happening::QpFailed(self.queues.qpn));
            if self.queues.receives.is_shared() {
                self.queues.events.raise(Event::LastWqeReached);
            }
        }
        self.failed_at = has_failed.then(|| self.failed_at.unwrap_or(now));
        if !self.qp.is_sending() && std::mem::take(&mut self.owes_drained) {
            self.queues.events.raise(Event::SqDrained);
        }
        has_more |= self.queues.flushes_left == 0;
        (
            has_more || (self.may_take(common) && !common.loans.all.contains_key(&self.queues.qpn)),
            was_held,
        )
    }

    /// When the QP must run again. Posting a receive rings no doorbell, so a QP that has failed looks
    /// for new receives to flush, ever less often.
    pub(super) fn deadline(&self, now: Duration) -> Option<Duration> {
        match self.failed_at.filter(|_| !self.queues.receives.is_shared()) {
            Some(failed_at) => {
                Some(now + now.saturating_sub(failed_at).clamp(FIRST_LOOK, SLOWEST_LOOK))
            }
            None => self.qp.deadline().into_iter().chain(self.delayed_until).min(),
        }
    }

    /// A change that is refused changes nothing. The loans of the QP and of its peer have been recalled.
    pub(super) fn modify(
        &mut self,
        device: &Description,
        command: &ModifyQp,
        pace: Pace,
        common: &mut Common,
        network: &mut impl Network,
    ) -> Result<()> {
        let change = transitions::change(device, &self.qp, self.given, command, common.is_strict)?;
        if change.state != self.qp.state() {
            self.owes_drained =
                command.mask & EN_SQD_ASYNC_NOTIFY != 0 && command.tells_drained != 0;
        }
        *self.qp.attributes_mut() = change.attributes;
        self.given = change.given;
        self.queues.access = Access::from_bits_truncate(change.given.access);
        self.queues.flushes_left = MAX_AT_ONCE;
        self.qp.set_state(change.state, &mut QpHost::new(&mut self.queues, common, network, pace));
        if change.state == State::Reset {
            self.discard_work();
            common.watch(|| Happening::QpCleared { qpn: self.queues.qpn, is_destroyed: false });
        }
        Ok(())
    }

    fn discard_work(&mut self) {
        let queues = &mut self.queues;
        queues.sends.work().discard(queues.sends.work().count());
        (queues.sends_taken, queues.unsignaled) = (0, 0);
        queues.resets = queues.resets.wrapping_add(1);
        if !queues.receives.is_shared() {
            queues.receives.memory.borrow().work().discard(queues.receives.count());
        }
    }

    pub(super) fn query(&self) -> QueriedQp {
        let (given, state) = (&self.given, self.qp.state());
        QueriedQp {
            vector: given.vector,
            alternate: given.alternate,
            sizes: self.sizes,
            qkey: given.qkey,
            rq_psn: given.rq_psn,
            sq_psn: given.sq_psn,
            dest_qp_num: given.dest_qp_num,
            access: given.access,
            pkey_indexes: [given.pkey_index, given.alt_pkey_index],
            states: [state as u8; 2],
            path_mtu: given.path_mtu,
            migration_state: given.migration_state,
            is_draining: (state == State::SendQueueDrain && self.qp.is_sending()).into(),
            max_rd_atomic: given.max_rd_atomic,
            max_dest_rd_atomic: given.max_dest_rd_atomic,
            min_rnr_timer: given.min_rnr_timer,
            port: given.port,
            timeout: given.timeout,
            retry_cnt: given.retry_cnt,
            rnr_retry: given.rnr_retry,
            alt_port: given.alt_port,
            alt_timeout: given.alt_timeout,
            signals_all: self.signals_all.into(),
            reserved: [0; 5],
        }
    }
}
