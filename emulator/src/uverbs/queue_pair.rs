//! A QP with its queues: making one, running it, and reading it back.

use std::rc::Rc;
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_qp::{Qp, Service, State};
use rustix::io::{Errno, Result};
use zerocopy::FromZeros;

use super::abi::{self, CreateQp, ModifyQp, QpSizes, QueriedQp, SendEntry, Sge, event, require};
use super::allowance::Charge;
use super::cq::Cq;
use super::domain::Domain;
use super::event_pipe::EventSource;
use super::lending::Lending;
use super::receive_queue::ReceiveQueue;
use super::ring::Ring;
use super::{Context, Network, work};
use crate::ucma::Owner;
use crate::ucma::abi::qp_type;

/// The most requests that are copied out of the ring at a time. It covers the QP's window and its READs.
const MAX_SENDS_TAKEN: u32 = 256;

/// The least and the most time between a failed QP's looks at its receive queue.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const SLOWEST_LOOK: Duration = Duration::from_secs(1);

/// What a QP is lent while it runs.
pub(super) struct Queues {
    pub(super) qpn: Qpn,
    pub(super) domain: Rc<Domain>,
    /// What its peer may do, as `ibv_access_flags`.
    pub(super) access: u32,
    pub(super) sends: Ring,
    /// How many of the ring's oldest entries the QP has.
    pub(super) sends_taken: u32,
    pub(super) receives: Rc<ReceiveQueue>,
    /// How many more receives may be flushed before the next run.
    pub(super) flushes_left: u32,
    pub(super) send_cq: Rc<Cq>,
    pub(super) receive_cq: Rc<Cq>,
}

pub(super) struct QueuePair {
    pub(super) qp: Qp,
    pub(super) queues: Queues,
    pub(super) owner: Owner,
    pub(super) events: EventSource,
    pub(super) sizes: QpSizes,
    /// The attributes as the program gave them.
    pub(super) given: ModifyQp,
    /// The event that its state calls for, once its work allows.
    pub(super) owed_event: Option<u32>,
    /// One for each group that it is attached to.
    pub(super) attachments: Vec<Charge>,
    pub(super) due: Option<Duration>,
    signals_all: bool,
    failed_at: Option<Duration>,
}

impl QueuePair {
    pub(super) fn new(context: &mut Context, qpn: Qpn, command: CreateQp) -> Result<Self> {
        let service = match command.qp_type {
            qp_type::RC => Service::Rc,
            qp_type::UC => Service::Uc,
            qp_type::UD => Service::Ud,
            qp_type::RAW_PACKET | qp_type::XRC_INITIATOR | qp_type::XRC_TARGET => {
                return Err(Errno::OPNOTSUPP);
            }
            _ => return Err(Errno::INVAL),
        };
        let (asked, domain) = (command.sizes, context.domain(command.domain)?);
        let [send_cq, receive_cq] =
            [command.send_cq, command.receive_cq].map(|handle| context.cq(handle));
        require(
            asked.send_wr <= abi::MAX_WORK_REQUESTS
                && asked.send_sge <= abi::MAX_SGES
                && asked.inline <= abi::MAX_INLINE,
        )?;
        let inline = asked.inline.max(asked.send_sge * size_of::<Sge>() as u32);
        let sends = context.rings.ring(asked.send_wr, size_of::<SendEntry>() + inline as usize)?;
        let mut sizes = QpSizes {
            send_wr: sends.capacity(),
            send_sge: inline / size_of::<Sge>() as u32,
            inline,
            ..asked
        };
        let receives = match command.has_srq {
            0 => ReceiveQueue::new(
                &mut context.rings,
                &domain,
                asked.receive_wr,
                asked.receive_sge,
                None,
            )?,
            _ => context.srq(command.srq)?,
        };
        if !receives.is_shared() {
            sizes.receive_wr = receives.ring.borrow().capacity();
        }
        Ok(Self {
            qp: Qp::new(service, qpn),
            queues: Queues {
                qpn,
                domain,
                access: 0,
                sends,
                sends_taken: 0,
                receives,
                flushes_left: 0,
                send_cq: send_cq?,
                receive_cq: receive_cq?,
            },
            owner: context.owner,
            events: context.events_of(command.name)?,
            sizes,
            given: ModifyQp { path_mtu: 1, ..ModifyQp::new_zeroed() },
            owed_event: None,
            attachments: Vec::new(),
            due: None,
            signals_all: command.signals_all != 0,
            failed_at: None,
        })
    }

    pub(super) fn may_post(&self) -> bool {
        !matches!(self.qp.state(), State::Reset | State::Init | State::ReadyToReceive)
    }

    /// Gives `true` if it can go on at once.
    pub(super) fn run(&mut self, now: Duration, network: &mut impl Network) -> bool {
        while self.may_post()
            && self.queues.sends_taken < MAX_SENDS_TAKEN
            && let Some(slot) = self.queues.sends.peek(self.queues.sends_taken)
        {
            self.qp
                .post(work::request(&slot, &self.queues.domain, self.signals_all))
                .expect("the state allows it");
            self.queues.sends_taken += 1;
        }
        self.queues.flushes_left = self.sizes.receive_wr;
        let has_more = self.qp.run(now, &mut Lending { queues: &mut self.queues, network });
        let has_failed = self.qp.state() == State::Error;
        if has_failed && self.failed_at.is_none() && self.queues.receives.is_shared() {
            self.events.raise(event::LAST_WQE_REACHED);
        }
        self.failed_at = has_failed.then(|| self.failed_at.unwrap_or(now));
        self.owed_event
            .take_if(|_| !self.qp.is_sending())
            .into_iter()
            .for_each(|kind| self.events.raise(kind));
        let Queues { sends, sends_taken, .. } = &self.queues;
        has_more
            || (self.may_post() && *sends_taken < MAX_SENDS_TAKEN && *sends_taken < sends.posted())
    }

    /// When it must run again. Posting a receive rings no doorbell, so a QP that has failed looks for
    /// new ones to flush, ever less often.
    pub(super) fn deadline(&self, now: Duration) -> Option<Duration> {
        match self.failed_at.filter(|_| !self.queues.receives.is_shared()) {
            Some(failed_at) => Some(now + (now - failed_at).clamp(FIRST_LOOK, SLOWEST_LOOK)),
            None => self.qp.deadline(),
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
