//! One link's transitions, as a small value that touches no socket and reads no clock.
//!
//! Its events and outcomes are those that the same acts have with MADs.

use rdma_mad::{RejectReason, SidrStatus};

use crate::connection::machine::calls::Call;
use crate::{CallError, EventKind, Outcome, State};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Phase {
    /// TCP is connecting.
    Connecting,
    ReqSent,
    RepReceived,
    /// TCP was accepted, and the REQ has not come.
    Silent,
    ReqReceived,
    RepSent,
    Established,
    /// The socket is closed.
    Closed,
}

/// Who refuses a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Refuser {
    Application,
    Library,
}

/// How a TCP connection came to its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Hangup {
    /// The peer closed it, or said goodbye.
    Orderly,
    Refused,
    Reset,
    /// Any other error.
    Failed,
}

/// What the socket, the peer or the timer did.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Input {
    Connected,
    /// A REQ that a listener takes.
    Req {
        is_lookup: bool,
    },
    /// A REQ for which there is no listener, or no room. TCP will not repeat it.
    UnwantedReq,
    Rep,
    Rej(Refuser),
    Rtu,
    /// Bytes that break the protocol.
    Garbage,
    Hangup(Hangup),
    /// The wait for the peer is over. It ends as this.
    Timeout(Outcome),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Outgoing {
    Req,
    Rep,
    Rej(Refuser),
    Rtu,
    /// These two are the same bytes, and differ only in how they are counted.
    Dreq,
    Drep,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub(super) struct Step {
    pub(super) send: Option<Outgoing>,
    pub(super) event: Option<EventKind>,
}

impl Step {
    fn send(self, message: Outgoing) -> Self {
        Self { send: Some(message), ..self }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Machine {
    phase: Phase,
    is_lookup: bool,
    /// Whether the application has a cid for it.
    is_held: bool,
    /// Whether it has had its final event. A look-up that we answered has, before its RTU comes.
    has_ended: bool,
}

impl Machine {
    pub(super) const INCOMING: Self =
        Self { phase: Phase::Silent, is_lookup: false, is_held: false, has_ended: false };

    pub(super) fn outgoing(is_lookup: bool) -> Self {
        Self { phase: Phase::Connecting, is_lookup, is_held: true, has_ended: false }
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn is_held(&self) -> bool {
        self.is_held
    }

    /// Whether only the peer can move it on, so that it needs a timer.
    pub(super) fn awaits_peer(&self) -> bool {
        matches!(self.phase, Phase::Connecting | Phase::ReqSent | Phase::Silent | Phase::RepSent)
    }

    pub(super) fn state(&self) -> State {
        match (self.phase, self.is_lookup) {
            (Phase::Connecting | Phase::ReqSent, false) => State::ReqSent,
            (Phase::Connecting | Phase::ReqSent, true) => State::SidrReqSent,
            (Phase::ReqReceived, false) => State::ReqReceived,
            (Phase::ReqReceived, true) => State::SidrReqReceived,
            (Phase::RepReceived, _) => State::RepReceived,
            (Phase::RepSent, false) => State::RepSent,
            (Phase::Established, _) => State::Established,
            (Phase::Silent | Phase::RepSent | Phase::Closed, _) => State::Closed,
        }
    }

    /// A refused call changes nothing.
    pub(super) fn call(&mut self, call: Call) -> Result<Step, CallError> {
        let refuser =
            |by_application| if by_application { Refuser::Application } else { Refuser::Library };
        Ok(match (call, self.state()) {
            (Call::Accept, State::ReqReceived) => {
                self.enter(Phase::RepSent, None).send(Outgoing::Rep)
            }
            (Call::Confirm, State::RepReceived) => {
                self.enter(Phase::Established, Some(EventKind::Established)).send(Outgoing::Rtu)
            }
            (Call::Reject(reason), State::ReqReceived) => {
                self.refuse(refuser(reason == RejectReason::CONSUMER))
            }
            // The protocol has no other way to refuse these than to close.
            (Call::Reject(_), State::ReqSent | State::RepSent | State::RepReceived) => {
                self.end(Outcome::Cancelled)
            }
            (Call::Answer(SidrStatus::SUCCESS), State::SidrReqReceived) => {
                // The look-up ends here, and the socket stays open only to take the RTU.
                let step = self.end(Outcome::Resolved).send(Outgoing::Rep);
                self.phase = Phase::RepSent;
                step
            }
            (Call::Answer(status), State::SidrReqReceived) => {
                self.refuse(refuser(status == SidrStatus::REJECTED))
            }
            // TCP loses no RTU, so it is on its way.
            (Call::NotifyEstablished, State::RepSent | State::Established | State::Closed)
            | (Call::Disconnect, State::Closed) => Step::default(),
            (Call::Disconnect, State::Established) => self.close(),
            (Call::Close, _) => self.close(),
            (Call::Destroy, state) => {
                self.is_held = false;
                if state == State::Closed { Step::default() } else { self.close() }
            }
            (_, state) => return Err(call.refused_in(state)),
        })
    }

    fn close(&mut self) -> Step {
        match self.phase {
            Phase::ReqReceived => self.refuse(Refuser::Application),
            Phase::Established => self.end(Outcome::Disconnected).send(Outgoing::Dreq),
            _ => self.end(Outcome::Cancelled),
        }
    }

    pub(super) fn receive(&mut self, input: Input) -> Step {
        match (self.phase, input) {
            (Phase::Connecting, Input::Connected) => {
                self.enter(Phase::ReqSent, None).send(Outgoing::Req)
            }
            (Phase::Silent, Input::Req { is_lookup }) => {
                (self.is_lookup, self.is_held) = (is_lookup, true);
                let event = if is_lookup { EventKind::Lookup } else { EventKind::Request };
                self.enter(Phase::ReqReceived, Some(event))
            }
            (Phase::Silent, Input::UnwantedReq) => self.refuse(Refuser::Library),
            (Phase::ReqSent, Input::Rep) if self.is_lookup => {
                self.end(Outcome::Resolved).send(Outgoing::Rtu)
            }
            (Phase::ReqSent, Input::Rep) => self.enter(Phase::RepReceived, Some(EventKind::Reply)),
            (Phase::ReqSent, Input::Rej(refuser)) => self.end(match (refuser, self.is_lookup) {
                (Refuser::Application, false) => Outcome::Rejected,
                (Refuser::Application, true) => Outcome::Unresolved(SidrStatus::REJECTED),
                (Refuser::Library, false) => Outcome::Refused(RejectReason::UNSUPPORTED),
                (Refuser::Library, true) => Outcome::Unresolved(SidrStatus::UNSUPPORTED_SERVICE),
            }),
            (Phase::RepSent, Input::Rtu) if self.is_lookup => self.end(Outcome::Resolved),
            (Phase::RepSent, Input::Rtu) => {
                self.enter(Phase::Established, Some(EventKind::Established))
            }
            (_, Input::Hangup(how)) => self.on_hangup(how),
            (_, Input::Timeout(outcome)) => self.end(outcome),
            _ => self.end(Outcome::Broken),
        }
    }

    fn on_hangup(&mut self, how: Hangup) -> Step {
        let outcome = match (self.phase, how) {
            (Phase::Connecting, Hangup::Refused) if self.is_lookup => {
                Outcome::Unresolved(SidrStatus::UNSUPPORTED_SERVICE)
            }
            (Phase::Connecting, Hangup::Refused) => {
                Outcome::Refused(RejectReason::INVALID_SERVICE_ID)
            }
            (Phase::Connecting, Hangup::Orderly | Hangup::Failed) => Outcome::Unreachable,
            (Phase::ReqReceived | Phase::RepReceived, _) => Outcome::Refused(RejectReason::TIMEOUT),
            (Phase::RepSent, _) => Outcome::Refused(RejectReason::CONSUMER),
            (Phase::Established, Hangup::Orderly | Hangup::Reset) => {
                return self.end(Outcome::Disconnected).send(Outgoing::Drep);
            }
            _ => Outcome::Broken,
        };
        self.end(outcome)
    }

    fn refuse(&mut self, refuser: Refuser) -> Step {
        self.end(Outcome::Cancelled).send(Outgoing::Rej(refuser))
    }

    /// Closes the socket. `outcome` is the final event, unless the link has had one.
    fn end(&mut self, outcome: Outcome) -> Step {
        let had_ended = core::mem::replace(&mut self.has_ended, true);
        self.enter(Phase::Closed, (!had_ended).then_some(EventKind::Ended(outcome)))
    }

    fn enter(&mut self, phase: Phase, event: Option<EventKind>) -> Step {
        self.phase = phase;
        Step { send: None, event: event.filter(|_| self.is_held) }
    }
}
