//! A QP: its state, and its two halves.

use core::time::Duration;

use rdma_mad::roce::DataPacket;
use rdma_mad::{Mtu, PKey, Path, Psn, QKey, Qpn, RetryCount, RnrTimer, Route, TimeExponent};

use crate::packet::{Shape, Verb};
use crate::requester::Requester;
use crate::responder::Responder;
use crate::{Denied, Host, Request};

/// A transport service. Its number is the high bits of its opcodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// Reliable and connected.
    Rc = 0x00,
    /// Unreliable and connected.
    Uc = 0x20,
    /// Unreliable datagrams.
    Ud = 0x60,
}

/// `enum ibv_qp_state`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It holds no work.
    Reset = 0,
    /// Receives may be posted, but packets are dropped.
    Init = 1,
    /// It answers requests.
    ReadyToReceive = 2,
    /// It sends too.
    ReadyToSend = 3,
    /// It finishes the requests that it has begun, and begins no more.
    SendQueueDrain = 4,
    /// All its work is flushed.
    Error = 6,
}

/// The names are those of `ibv_qp_attr`. The PSNs take effect with the state that first uses them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are those of verbs")]
pub struct Attributes {
    pub path: Path,
    pub path_mtu: Mtu,
    pub pkey: PKey,
    pub qkey: QKey,
    pub dest_qp_num: Qpn,
    pub rq_psn: Psn,
    pub sq_psn: Psn,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: RnrTimer,
    /// 0 waits for ever.
    pub timeout: TimeExponent,
    pub retry_cnt: RetryCount,
    /// 7 retries for ever.
    pub rnr_retry: RetryCount,
}

impl Default for Attributes {
    fn default() -> Self {
        let (path, qkey, dest_qp_num, rq_psn, sq_psn, min_rnr_timer, timeout, retry_cnt, rnr_retry) =
            Default::default();
        let (path_mtu, pkey, max_rd_atomic, max_dest_rd_atomic) =
            (Mtu::BYTES_256, PKey::DEFAULT, 0, 0);
        Self {
            path,
            path_mtu,
            pkey,
            qkey,
            dest_qp_num,
            rq_psn,
            sq_psn,
            max_rd_atomic,
            max_dest_rd_atomic,
            min_rnr_timer,
            timeout,
            retry_cnt,
            rnr_retry,
        }
    }
}

/// What both halves know of their QP.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Setting {
    pub(crate) service: Service,
    pub(crate) qpn: Qpn,
    /// The path MTU in bytes, as it was when the QP became ready to receive.
    pub(crate) mtu: u32,
    pub(crate) attributes: Attributes,
}

/// A half has met an error that ends the QP, and has completed the work that caused it.
pub(crate) struct Broken;

/// A queue pair. Times are given as the time since any fixed moment.
#[derive(Debug)]
pub struct Qp {
    setting: Setting,
    state: State,
    requester: Requester,
    responder: Responder,
}

impl Qp {
    /// A QP in the state [`Reset`](State::Reset).
    pub fn new(service: Service, qpn: Qpn) -> Self {
        let setting = Setting { service, qpn, mtu: 256, attributes: Attributes::default() };
        Self {
            setting,
            state: State::Reset,
            requester: Requester::default(),
            responder: Responder::default(),
        }
    }

    /// Its number.
    pub fn qpn(&self) -> Qpn {
        self.setting.qpn
    }

    /// Its service.
    pub fn service(&self) -> Service {
        self.setting.service
    }

    /// Its state, which an error also changes.
    pub fn state(&self) -> State {
        self.state
    }

    /// Its attributes.
    pub fn attributes(&self) -> &Attributes {
        &self.setting.attributes
    }

    /// Its attributes, to be set before a change of state.
    pub fn attributes_mut(&mut self) -> &mut Attributes {
        &mut self.setting.attributes
    }

    /// The PSN of the next new request, and the one that is expected of the peer.
    pub fn psns(&self) -> [Psn; 2] {
        [self.requester.next_psn(), self.responder.expected_psn()]
    }

    /// Whether some request has been begun, and is not complete.
    pub fn is_sending(&self) -> bool {
        self.requester.is_sending()
    }

    /// Moves to any state. The caller decides which moves to allow.
    pub fn set_state(&mut self, state: State, host: &mut impl Host) {
        let attributes = &self.setting.attributes;
        match (self.state, state) {
            (_, State::Reset) => (self.requester, self.responder) = Default::default(),
            (_, State::Error) => {
                self.requester.flush(host);
                self.responder.flush(host);
            }
            (State::Reset | State::Init, State::ReadyToReceive) => {
                self.setting.mtu = attributes.path_mtu.bytes().map_or(256, |bytes| bytes as u32);
                self.responder.start(attributes.rq_psn);
            }
            (State::ReadyToReceive, State::ReadyToSend) => self.requester.start(attributes.sq_psn),
            _ => {}
        }
        self.state = state;
    }

    /// Adds a request to the send queue, whose length is the caller's to bound. It fails unless the
    /// QP has been ready to send.
    pub fn post(&mut self, request: Request) -> Result<(), Denied> {
        if matches!(self.state, State::Reset | State::Init | State::ReadyToReceive) {
            return Err(Denied("the QP is not ready to send".into()));
        }
        self.requester.post(&self.setting, request);
        Ok(())
    }

    /// Takes a packet that came by `route`. A connected QP takes packets only from its peer.
    pub fn handle_packet(
        &mut self,
        now: Duration,
        route: &Route,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) {
        let Setting { service, attributes: Attributes { path, pkey, .. }, .. } = &self.setting;
        let is_from_peer =
            (route.local_gid, route.remote_gid) == (path.local_gid(), path.remote_gid());
        let is_for_us =
            (is_from_peer || *service == Service::Ud) && packet.bth().pkey().same_partition(*pkey);
        let Some(shape) = Shape::of(packet, *service).filter(|_| is_for_us) else { return };
        let result = match (self.state, shape.verb) {
            (State::Reset | State::Init | State::Error, _) => Ok(()),
            (_, Verb::Ack | Verb::AtomicAck | Verb::ReadResponse) => {
                self.requester.on_response(&self.setting, now, shape, packet, host)
            }
            _ => self.responder.on_request(&self.setting, route, shape, packet, host),
        };
        if let Err(Broken) = result {
            self.set_state(State::Error, host);
        }
    }

    /// Serves the timer, and sends a bounded number of packets. Gives `true` if more may be ready.
    pub fn run(&mut self, now: Duration, host: &mut impl Host) -> bool {
        let may_begin = self.state == State::ReadyToSend;
        let result = match self.state {
            State::Reset | State::Init => Ok(false),
            State::Error => Err(Broken),
            _ => self.responder.run(&self.setting, host).and_then(|has_more| {
                Ok(self.requester.run(&self.setting, now, may_begin, host)? || has_more)
            }),
        };
        result.unwrap_or_else(|Broken| {
            self.set_state(State::Error, host);
            false
        })
    }

    /// When [`run`](Self::run) is next due, if nothing happens first.
    pub fn deadline(&self) -> Option<Duration> {
        self.requester.deadline()
    }
}
