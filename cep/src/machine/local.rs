//! What the application's calls, and the timer, do in each state.

use rdma_mad::{Kind, MraSubject, RejSubject, RejectReason, SidrStatus};

use super::{Delay, Lap, Machine, Role, Send, Step, Timer};
use crate::State::*;
use crate::{CallError, EventKind, Outcome, State};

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
    Destroy,
}

impl Call {
    pub(crate) fn refused_in(self, state: State) -> CallError {
        let (call, remedy) = match self {
            Self::Accept => ("accept", "only a request that is still waiting can be"),
            Self::Confirm => ("confirm", "only a reply that is still waiting can be"),
            Self::Reject(_) if state == SidrReqReceived => {
                ("reject", "refuse a look-up with answer")
            }
            Self::Reject(_) => ("reject", "after the handshake, use disconnect"),
            Self::Delay => ("delay", "no message is waiting for an answer"),
            Self::NotifyEstablished => ("mark as established", "accept first"),
            Self::Disconnect => ("disconnect", "before a connection is up, use reject or destroy"),
            Self::Answer(_) => ("answer", "only a look-up that is still waiting can be"),
            Self::ProposePath => ("propose a path", "the active side may, once up, one at a time"),
            Self::AnswerPath => ("answer a path", "none is proposed"),
            Self::Migrate => {
                ("migrate", "it needs an established connection with an alternate path")
            }
            Self::Destroy => ("destroy", "it is destroyed already"),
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
    Cap,
}

impl Machine {
    /// A refused call changes nothing.
    #[inline(always)]
    pub(crate) fn call(&mut self, call: Call) -> Result<Step, CallError> {
        let state = self.state;
        let step = match call {
            Call::Accept => (state == ReqReceived).then(|| self.ask(Kind::Rep, RepSent)),
            Call::Confirm => self.confirm(),
            Call::Reject(reason) => self.reject(reason),
            Call::Delay => self.delay(),
            Call::NotifyEstablished => self.notify_established(),
            Call::Disconnect => self.disconnect(),
            Call::Answer(status) => self.answer(status),
            Call::ProposePath => self.propose_path(),
            Call::AnswerPath => self.answer_path(),
            Call::Migrate => {
                (state == Established && self.lap == Lap::Idle).then_some(Step::ACCEPTED)
            }
            Call::Destroy => Some(self.destroy()),
        };
        step.map(|step| self.publish(step)).ok_or_else(|| call.refused_in(state))
    }

    fn confirm(&mut self) -> Option<Step> {
        (self.state == RepReceived).then(|| {
            self.enter(Established).send(Send::New(Kind::Rtu)).event(EventKind::Established)
        })
    }

    fn reject(&mut self, reason: RejectReason) -> Option<Step> {
        let (step, subject, reason) = match self.state {
            // A peer whose comm ID is unknown can match only a timeout, by the GUID that it carries.
            ReqSent => (self.enter(Closed), RejSubject::OTHER, RejectReason::TIMEOUT),
            ReqReceived => (self.enter(Timewait).timer(Timer::Linger), RejSubject::REQ, reason),
            RepSent => (self.enter(Timewait), RejSubject::OTHER, reason),
            RepReceived => (self.enter(Timewait), RejSubject::REP, reason),
            _ => return None,
        };
        self.rejected = Some(subject);
        Some(step.send(Send::Rej(subject, reason)).ended(Outcome::Cancelled))
    }

    fn delay(&mut self) -> Option<Step> {
        let subject = match (self.state, self.lap) {
            (ReqReceived, _) => MraSubject::REQ,
            (RepReceived, _) => MraSubject::REP,
            (Established, Lap::Received) => MraSubject::LAP,
            _ => return None,
        };
        self.acknowledges = true;
        Some(Step::ACCEPTED.send(Send::Mra(subject)))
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
            Established => Some(self.ask(Kind::Dreq, DreqSent)),
            DreqReceived => Some(self.enter(Timewait).send(Send::New(Kind::Drep))),
            DreqSent | Timewait | Closed => Some(Step::ACCEPTED),
            _ => None,
        }
    }

    fn answer(&mut self, status: SidrStatus) -> Option<Step> {
        let outcome =
            if status == SidrStatus::SUCCESS { Outcome::Resolved } else { Outcome::Cancelled };
        (self.state == SidrReqReceived).then(|| {
            self.enter(Timewait).timer(Timer::Linger).send(Send::New(Kind::SidrRep)).ended(outcome)
        })
    }

    fn propose_path(&mut self) -> Option<Step> {
        ((self.role, self.state, self.lap) == (Role::Active, Established, Lap::Idle)).then(|| {
            let step = self.ask(Kind::Lap, Established);
            self.lap = Lap::Sent;
            step
        })
    }

    fn answer_path(&mut self) -> Option<Step> {
        (self.lap == Lap::Received).then(|| self.enter(Established).send(Send::New(Kind::Apr)))
    }

    /// Ends whatever is under way, as the fitting call would.
    fn destroy(&mut self) -> Step {
        self.destroyed = true;
        self.reject(RejectReason::CONSUMER)
            .or_else(|| self.disconnect())
            .or_else(|| self.answer(SidrStatus::REJECTED))
            .unwrap_or_else(|| self.enter(Closed))
    }

    pub(crate) fn expire(&mut self, expiry: Expiry) -> Step {
        let step = match self.awaited() {
            Some(kind) if expiry == Expiry::Interval && self.retries < self.max_retries => {
                self.retries += 1;
                if self.delay == Delay::ThisTransmission {
                    self.delay = Delay::EarlierTransmission;
                }
                Step::ACCEPTED.send(Send::Again(kind)).timer(Timer::Retry)
            }
            Some(kind) => self.give_up(kind, expiry),
            None if self.role == Role::Answerer => self.enter(Closed),
            None => self.enter(Closed).event(EventKind::TimewaitExit),
        };
        self.publish(step)
    }

    fn give_up(&mut self, awaited: Kind, expiry: Expiry) -> Step {
        let outcome =
            if expiry == Expiry::Deadline { Outcome::TimedOut } else { Outcome::Unreachable };
        match awaited {
            Kind::Dreq => self.enter(Timewait).ended(Outcome::Disconnected),
            Kind::Lap => self.enter(Established).event(EventKind::PathTimedOut),
            // The REJ frees a peer that heard us, though we never heard it.
            _ => self
                .reject(RejectReason::TIMEOUT)
                .unwrap_or_else(|| self.enter(Closed))
                .ended(outcome),
        }
    }
}
