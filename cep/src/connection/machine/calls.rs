//! What the application's calls, and the timer, do in each state.

use rdma_mad::{MraSubject, RejSubject, RejectReason, SidrStatus};

use super::{Delayed, Lap, Machine, Outgoing, Role, Step, Timer};
use crate::State::*;
use crate::{CallError, EventKind, Outcome, PathError, State};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Call {
    Accept,
    Confirm,
    Reject(RejectReason),
    Delay,
    NotifyEstablished,
    Disconnect,
    Answer(SidrStatus),
    ProposePath,
    AnswerPath,
    Migrate,
    /// Ends whatever is under way, by the call that fits the state.
    #[cfg_attr(not(feature = "std"), allow(dead_code, reason = "only an endpoint shuts down"))]
    Close,
    /// The same, and the application lets go.
    Destroy,
}

impl Call {
    /// The error for this call in a state that does not allow it.
    pub(crate) fn refused_in(self, state: State) -> CallError {
        let call = match self {
            Self::Accept => "accept",
            Self::Confirm => "confirm",
            Self::Reject(_) => "reject",
            Self::Delay => "delay",
            Self::NotifyEstablished => "mark as established",
            Self::Disconnect | Self::Close => "disconnect",
            Self::Answer(_) => "answer",
            Self::ProposePath => "propose a path",
            Self::AnswerPath => "answer a path",
            Self::Migrate => "migrate",
            Self::Destroy => "destroy",
        };
        let remedy = match (state, self) {
            (Listening, _) => "this is a listener's cid, so use the cid of its `Request` event",
            (ReqSent, _) => "wait for the `Reply` event, or withdraw the request with `reject`",
            (ReqReceived, _) => "the peer's request is waiting for `accept` or `reject`",
            (RepSent, _) => "it is accepted, so wait for the `Established` event, or `reject` it",
            (RepReceived, _) => "the peer's reply is waiting for `confirm` or `reject`",
            (Established, Self::ProposePath) => {
                "only the side that connected proposes, and only once its last proposal has ended"
            }
            (Established, Self::AnswerPath | Self::Delay) => {
                "nothing is waiting for an answer, so wait for a `PathProposed` event"
            }
            (Established, Self::Migrate) => {
                "load an alternate path first, and let any proposal of one end"
            }
            (Established, _) => "the handshake is over, and `disconnect` ends the connection",
            (DreqSent, _) => "it is disconnecting, so wait for the `Ended` event",
            (DreqReceived, _) => "the peer has disconnected, so call `disconnect` or `destroy`",
            (SidrReqSent, _) => "this is a look-up, so wait for its `Ended` event, or `destroy` it",
            (SidrReqReceived, _) => "this is a look-up, which `answer` grants or refuses",
            (Timewait | Closed, _) => "it has ended, so read what you need and `destroy` it",
        };
        CallError::WrongState { call, state, remedy }
    }
}

/// Why the timer fired.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Expiry {
    /// An interval passed.
    Interval,
    /// The caller's deadline passed.
    Deadline,
    /// The longest wait that is allowed passed.
    MaxWait,
}

impl Machine {
    /// A refused call changes nothing.
    pub(crate) fn call(&mut self, call: Call) -> Result<Step, CallError> {
        let step = match call {
            Call::Accept => self.accept(),
            Call::Confirm => self.confirm(),
            Call::Reject(reason) => self.reject(reason),
            Call::Delay => self.delay(),
            Call::NotifyEstablished => self.notify_established(),
            Call::Disconnect => self.disconnect(),
            Call::Answer(status) => self.answer(status),
            Call::ProposePath => self.propose_path(),
            Call::AnswerPath => self.answer_path(),
            Call::Migrate => self.migrate(),
            Call::Close | Call::Destroy => {
                self.destroyed |= call == Call::Destroy;
                Some(self.close())
            }
        };
        step.map(|step| self.unless_destroyed(step)).ok_or_else(|| call.refused_in(self.state))
    }

    fn accept(&mut self) -> Option<Step> {
        (self.state == ReqReceived).then(|| self.ask(Outgoing::Rep, RepSent))
    }

    fn confirm(&mut self) -> Option<Step> {
        (self.state == RepReceived)
            .then(|| self.enter(Established).send(Outgoing::Rtu).event(EventKind::Established))
    }

    fn reject(&mut self, reason: RejectReason) -> Option<Step> {
        let step = match self.state {
            ReqSent => self.withdraw(Closed),
            // No QP has been connected, so there are no packets to wait out.
            ReqReceived => self.refuse(RejSubject::REQ, reason).timer(Timer::Outlast),
            RepSent => self.refuse(RejSubject::OTHER, reason),
            RepReceived => self.refuse(RejSubject::REP, reason),
            _ => return None,
        };
        Some(step.ended(Outcome::Cancelled))
    }

    /// Takes back our REQ or REP. A peer whose comm ID we do not know can match only a REJ for a
    /// timeout, by the GUID that it carries.
    fn withdraw(&mut self, state: State) -> Step {
        self.enter(state).send(Outgoing::Rej(RejSubject::OTHER, RejectReason::TIMEOUT))
    }

    fn delay(&mut self) -> Option<Step> {
        let subject = match (self.state, self.lap) {
            (ReqReceived, _) => MraSubject::REQ,
            (RepReceived, _) => MraSubject::REP,
            (Established, Lap::Received) => MraSubject::LAP,
            _ => return None,
        };
        (self.sends_mras, self.sent_mra) = (true, true);
        Some(Step::ACCEPTED.send(Outgoing::Mra(subject)))
    }

    fn notify_established(&mut self) -> Option<Step> {
        match self.state {
            RepSent => Some(self.enter(Established).event(EventKind::Established)),
            // The RTU, or the end, won the race.
            Established | DreqSent | DreqReceived | Timewait | Closed => Some(Step::ACCEPTED),
            _ => None,
        }
    }

    fn disconnect(&mut self) -> Option<Step> {
        match self.state {
            Established => Some(self.ask(Outgoing::Dreq, DreqSent)),
            DreqReceived => Some(self.send_drep()),
            DreqSent | Timewait | Closed => Some(Step::ACCEPTED),
            _ => None,
        }
    }

    fn answer(&mut self, status: SidrStatus) -> Option<Step> {
        let outcome =
            if status == SidrStatus::SUCCESS { Outcome::Resolved } else { Outcome::Cancelled };
        (self.state == SidrReqReceived).then(|| {
            self.enter(Timewait).timer(Timer::Outlast).send(Outgoing::SidrRep).ended(outcome)
        })
    }

    fn propose_path(&mut self) -> Option<Step> {
        ((self.role, self.state, self.lap) == (Role::Active, Established, Lap::Idle)).then(|| {
            let step = self.ask(Outgoing::Lap, Established);
            self.lap = Lap::Sent;
            step
        })
    }

    fn answer_path(&mut self) -> Option<Step> {
        (self.lap == Lap::Received).then(|| self.enter(Established).send(Outgoing::Apr))
    }

    fn migrate(&self) -> Option<Step> {
        ((self.state, self.lap) == (Established, Lap::Idle)).then_some(Step::ACCEPTED)
    }

    fn close(&mut self) -> Step {
        self.reject(RejectReason::CONSUMER)
            .or_else(|| self.disconnect())
            .or_else(|| self.answer(SidrStatus::REJECTED))
            // That leaves a look-up of ours, which no message withdraws.
            .unwrap_or_else(|| self.enter(Closed).ended(Outcome::Cancelled))
    }

    /// The keepalive has had no answer. One DREQ goes out, in case the peer can still hear us.
    pub(crate) fn lose_peer(&mut self) -> Step {
        debug_assert_eq!(self.state, Established);
        self.enter(Timewait).send(Outgoing::Dreq).ended(Outcome::Disconnected)
    }

    /// The subnet administrator has no path for our request, so there is nobody to tell.
    pub(crate) fn lose_path(&mut self, error: PathError) -> Step {
        debug_assert!(matches!(self.state, ReqSent | SidrReqSent));
        self.enter(Closed).ended(Outcome::NoPath(error))
    }

    pub(crate) fn expire(&mut self, expiry: Expiry) -> Step {
        let step = match self.awaited() {
            Some(message) if expiry == Expiry::Interval && self.retries < self.max_retries => {
                self.retries += 1;
                if self.delayed == Delayed::ThisTransmission {
                    self.delayed = Delayed::EarlierTransmission;
                }
                Step::ACCEPTED.repeat(message).timer(Timer::Retry)
            }
            Some(message) => self.give_up(message, expiry),
            None => self.stop_lingering(),
        };
        self.unless_destroyed(step)
    }

    fn give_up(&mut self, awaited: Outgoing, expiry: Expiry) -> Step {
        let outcome =
            if expiry == Expiry::Deadline { Outcome::TimedOut } else { Outcome::Unreachable };
        match awaited {
            // The REJ frees a peer that heard us, though we never heard it.
            Outgoing::Req => self.withdraw(Closed).ended(outcome),
            Outgoing::Rep => self.withdraw(Timewait).ended(outcome),
            Outgoing::Dreq => self.enter(Timewait).ended(Outcome::Disconnected),
            Outgoing::Lap => self.enter(Established).event(EventKind::PathTimedOut),
            _ => self.enter(Closed).ended(outcome),
        }
    }

    fn stop_lingering(&mut self) -> Step {
        let announces = self.state == Timewait && self.role != Role::Answerer;
        // A QP is free again long before its peer runs out of retries. So a REJ that ended a
        // handshake halfway is remembered for a second wait, after timewait.
        let was_halfway = self.refusal.is_some_and(|(subject, _)| subject != RejSubject::REQ);
        let step = if self.state == Timewait && was_halfway {
            self.enter(Closed).timer(Timer::Outlast)
        } else {
            self.refusal = None;
            self.enter(Closed)
        };
        if announces { step.event(EventKind::TimewaitExit) } else { step }
    }
}
