//! A QP: its state, and its two halves.

use core::time::Duration;

use rdma_mad::roce::DataPacket;
use rdma_mad::{Psn, Qpn, Route};

use crate::attributes::{Broken, Setting};
use crate::packet::{Shape, Verb};
use crate::requester::Requester;
use crate::responder::Responder;
use crate::{Attributes, Denied, Host, Notice, Request, Service, State};

/// A queue pair. Times are given as the time since any fixed moment.
#[derive(Debug)]
pub struct Qp {
    setting: Setting,
    state: State,
    requester: Requester,
    responder: Responder,
    /// Whether a packet has come since the last reset.
    has_heard: bool,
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
            has_heard: false,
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

    /// How many packets have been sent, or are owed to our READs, and are not acknowledged.
    pub fn packets_in_flight(&self) -> u64 {
        self.requester.packets_in_flight()
    }

    /// Whether the QP takes its peer's requests, and has no first packet to tell of.
    pub fn is_answering(&self) -> bool {
        match self.state {
            State::ReadyToReceive => self.has_heard,
            state => matches!(state, State::ReadyToSend | State::SendQueueDrain),
        }
    }

    /// Whether the QP holds no request of its own.
    pub fn has_no_work(&self) -> bool {
        self.requester.is_empty()
    }

    /// Whether the QP holds nothing of its peer's requests: no part of a message, and no answer to send.
    pub fn owes_nothing(&self) -> bool {
        self.responder.is_idle()
    }

    /// Moves the PSNs past requests that the owner has carried itself, while the QP
    /// [had no work](Self::has_no_work).
    pub fn skip_sent(&mut self, packets: u64) {
        self.requester.skip(packets);
    }

    /// The same for the peer's requests, while the QP [owed nothing](Self::owes_nothing).
    pub fn skip_received(&mut self, packets: u64, messages: u64) {
        self.responder.skip(packets, messages);
    }

    /// Moves to any state. The caller decides which moves to allow.
    pub fn set_state(&mut self, state: State, host: &mut impl Host) {
        let attributes = &self.setting.attributes;
        match (self.state, state) {
            (_, State::Reset) => {
                *self = Self { setting: self.setting, ..Self::new(self.service(), self.qpn()) }
            }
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
        if !is_for_us || matches!(self.state, State::Reset | State::Init | State::Error) {
            return;
        }
        let is_first = !core::mem::replace(&mut self.has_heard, true);
        if is_first && self.state == State::ReadyToReceive && *service != Service::Ud {
            host.notice(Notice::Established);
        }
        let result = match Shape::of(packet, *service) {
            None => self.responder.on_unknown(&self.setting, packet, host),
            Some(shape @ Shape { verb: Verb::Ack | Verb::AtomicAck | Verb::ReadResponse, .. }) => {
                self.requester.on_response(&self.setting, now, shape, packet, host)
            }
            Some(shape) => self.responder.on_request(&self.setting, route, shape, packet, host),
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
