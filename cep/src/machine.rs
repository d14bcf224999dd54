//! One connection's transitions, as a small value that touches no table and reads no clock.
//!
//! Each input gives a [`Step`], which the manager carries out. [`receive`] has a function for each
//! column of the protocol's state table, and [`local`] the calls and the timers.

mod local;
#[cfg(test)]
mod model;
mod receive;

use rdma_mad::{CmRetries, Kind, MraSubject, RejSubject, RejectReason};

pub(crate) use self::local::{Call, Expiry};
pub(crate) use self::receive::Received;
use crate::{EventKind, Outcome, State};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// Sent the REQ.
    Active,
    /// Received the REQ.
    Passive,
    /// Sent the SIDR_REQ.
    Resolver,
    /// Received the SIDR_REQ.
    Answerer,
}

/// The exchange of an alternate path, within [`State::Established`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Lap {
    Idle,
    Sent,
    Received,
}

/// How far MRAs have prolonged the wait for an answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Delay {
    None,
    ThisTransmission,
    EarlierTransmission,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Machine {
    role: Role,
    state: State,
    lap: Lap,
    max_retries: u8,
    retries: u8,
    delay: Delay,
    /// Whether a repeat of a message that the application has yet to answer draws an MRA.
    acknowledges: bool,
    /// What we rejected, so that its repeats get the same answer.
    rejected: Option<RejSubject>,
    /// The application let go. The CEP lingers, and raises no events.
    destroyed: bool,
}

/// What became of a received message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted,
    Duplicate,
    Ignored,
}

/// A message to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Send {
    New(Kind),
    /// The last message of this kind, once more.
    Again(Kind),
    Mra(MraSubject),
    Rej(RejSubject, RejectReason),
    /// REJ 10 for a REQ whose connection is over. It is not part of the connection.
    Stale,
}

impl Send {
    #[inline]
    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::New(kind) | Self::Again(kind) => kind,
            Self::Mra(_) => Kind::Mra,
            Self::Rej(..) | Self::Stale => Kind::Rej,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timer {
    Keep,
    Stop,
    /// Begin to wait for the answer to the message being sent.
    Await,
    /// Wait another interval for it.
    Retry,
    /// Wait as long as the peer's MRA asks.
    Extend,
    /// Wait until the QP's packets have left the network.
    Timewait,
    /// Wait until a peer that lost our answer has had time to ask again.
    Linger,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) struct Step {
    pub(crate) verdict: Verdict,
    pub(crate) send: Option<Send>,
    pub(crate) timer: Timer,
    pub(crate) event: Option<EventKind>,
}

impl Step {
    const ACCEPTED: Self =
        Self { verdict: Verdict::Accepted, send: None, timer: Timer::Keep, event: None };
    const DUPLICATE: Self = Self { verdict: Verdict::Duplicate, ..Self::ACCEPTED };
    const IGNORED: Self = Self { verdict: Verdict::Ignored, ..Self::ACCEPTED };

    fn send(self, message: Send) -> Self {
        Self { send: Some(message), ..self }
    }

    fn timer(self, timer: Timer) -> Self {
        Self { timer, ..self }
    }

    fn event(self, event: EventKind) -> Self {
        Self { event: Some(event), ..self }
    }

    fn ended(self, outcome: Outcome) -> Self {
        self.event(EventKind::Ended(outcome))
    }
}

impl Machine {
    /// The machine just after its first message, and the step that sends it if it is ours.
    pub(crate) fn start(role: Role, max_retries: CmRetries, acknowledges: bool) -> (Self, Step) {
        let mut machine = Self {
            role,
            state: State::Closed,
            lap: Lap::Idle,
            max_retries: max_retries.get(),
            retries: 0,
            delay: Delay::None,
            acknowledges,
            rejected: None,
            destroyed: false,
        };
        let step = match role {
            Role::Active => machine.ask(Kind::Req, State::ReqSent),
            Role::Resolver => machine.ask(Kind::SidrReq, State::SidrReqSent),
            Role::Passive => machine.enter(State::ReqReceived),
            Role::Answerer => machine.enter(State::SidrReqReceived),
        };
        (machine, step)
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    pub(crate) fn state(&self) -> State {
        self.state
    }

    pub(crate) fn is_destroyed(&self) -> bool {
        self.destroyed
    }

    /// How often the awaited message has been repeated.
    pub(crate) fn retries(&self) -> u8 {
        self.retries
    }

    /// The message whose answer we are waiting for.
    pub(crate) fn awaited(&self) -> Option<Kind> {
        match (self.state, self.lap) {
            (State::ReqSent, _) => Some(Kind::Req),
            (State::RepSent, _) => Some(Kind::Rep),
            (State::DreqSent, _) => Some(Kind::Dreq),
            (State::SidrReqSent, _) => Some(Kind::SidrReq),
            (State::Established, Lap::Sent) => Some(Kind::Lap),
            _ => None,
        }
    }

    /// Changes state, and stops waiting for whatever the old state awaited.
    fn enter(&mut self, state: State) -> Step {
        (self.state, self.lap, self.retries, self.delay) = (state, Lap::Idle, 0, Delay::None);
        Step::ACCEPTED.timer(if state == State::Timewait { Timer::Timewait } else { Timer::Stop })
    }

    /// Sends a message that is repeated until it is answered.
    fn ask(&mut self, kind: Kind, state: State) -> Step {
        self.enter(state).send(Send::New(kind)).timer(Timer::Await)
    }

    fn publish(&self, step: Step) -> Step {
        Step { event: step.event.filter(|_| !self.destroyed), ..step }
    }
}
