//! One connection's transitions, as a small value that touches no table and reads no clock.
//!
//! Each input gives a [`Step`], which the manager carries out. [`receive`] has a function for each
//! column of the protocol's state table, and [`calls`] has the application's calls and the timer.

pub(crate) mod calls;
#[cfg(test)]
mod model;
pub(crate) mod receive;

use rdma_mad::{CmRetries, Kind, MraSubject, RejSubject, RejectReason};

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

/// Which transmission of the awaited message last drew an MRA. Each may prolong the wait once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Delayed {
    Never,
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
    delayed: Delayed,
    /// Whether a repeat of a message that the application has yet to answer draws an MRA.
    sends_mras: bool,
    /// Whether the peer's newest REQ, REP or LAP has had an MRA.
    sent_mra: bool,
    sent_drep: bool,
    /// The REJ that we sent, for as long as the peer may repeat what it refused.
    refusal: Option<(RejSubject, RejectReason)>,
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

/// A message to send, cut down to what the machine decides.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outgoing {
    Req,
    Mra(MraSubject),
    Rej(RejSubject, RejectReason),
    /// REJ 10 for a REQ whose connection is over. It is not part of that connection.
    StaleRej,
    Rep,
    Rtu,
    Dreq,
    Drep,
    SidrReq,
    SidrRep,
    Lap,
    Apr,
}

impl Outgoing {
    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::Req => Kind::Req,
            Self::Mra(_) => Kind::Mra,
            Self::Rej(..) | Self::StaleRej => Kind::Rej,
            Self::Rep => Kind::Rep,
            Self::Rtu => Kind::Rtu,
            Self::Dreq => Kind::Dreq,
            Self::Drep => Kind::Drep,
            Self::SidrReq => Kind::SidrReq,
            Self::SidrRep => Kind::SidrRep,
            Self::Lap => Kind::Lap,
            Self::Apr => Kind::Apr,
        }
    }
}

/// What a step does to the CEP's one timer.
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
    /// Wait until a peer that lost our last answer must have run out of retries.
    Outlast,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) struct Step {
    pub(crate) verdict: Verdict,
    pub(crate) send: Option<Outgoing>,
    /// Whether the message has been sent before.
    pub(crate) is_repeat: bool,
    pub(crate) timer: Timer,
    pub(crate) event: Option<EventKind>,
}

impl Step {
    const ACCEPTED: Self = Self {
        verdict: Verdict::Accepted,
        send: None,
        is_repeat: false,
        timer: Timer::Keep,
        event: None,
    };
    const DUPLICATE: Self = Self { verdict: Verdict::Duplicate, ..Self::ACCEPTED };
    const IGNORED: Self = Self { verdict: Verdict::Ignored, ..Self::ACCEPTED };

    fn send(self, message: Outgoing) -> Self {
        Self { send: Some(message), ..self }
    }

    fn repeat(self, message: Outgoing) -> Self {
        Self { is_repeat: true, ..self.send(message) }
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
    /// The machine just after its first message, and the step that sends or announces that.
    pub(crate) fn start(role: Role, max_retries: CmRetries, sends_mras: bool) -> (Self, Step) {
        let mut machine = Self {
            role,
            state: State::Closed,
            lap: Lap::Idle,
            max_retries: max_retries.get(),
            retries: 0,
            delayed: Delayed::Never,
            sends_mras,
            sent_mra: false,
            sent_drep: false,
            refusal: None,
            destroyed: false,
        };
        let step = match role {
            Role::Active => machine.ask(Outgoing::Req, State::ReqSent),
            Role::Resolver => machine.ask(Outgoing::SidrReq, State::SidrReqSent),
            Role::Passive => machine.enter(State::ReqReceived).event(EventKind::Request),
            Role::Answerer => machine.enter(State::SidrReqReceived).event(EventKind::Lookup),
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

    /// How often either side may repeat a message.
    pub(crate) fn max_retries(&self) -> u8 {
        self.max_retries
    }

    /// Whether we have told the peer to slow its repeats down.
    pub(crate) fn has_sent_mra(&self) -> bool {
        self.sent_mra
    }

    /// The message whose answer we are waiting for.
    pub(crate) fn awaited(&self) -> Option<Outgoing> {
        match (self.state, self.lap) {
            (State::ReqSent, _) => Some(Outgoing::Req),
            (State::RepSent, _) => Some(Outgoing::Rep),
            (State::DreqSent, _) => Some(Outgoing::Dreq),
            (State::SidrReqSent, _) => Some(Outgoing::SidrReq),
            (State::Established, Lap::Sent) => Some(Outgoing::Lap),
            _ => None,
        }
    }

    /// The REJ that ended the connection from our side: a refusal, or else a withdrawal.
    pub(crate) fn rej(&self) -> Outgoing {
        let (subject, reason) = self.refusal.unwrap_or((RejSubject::OTHER, RejectReason::TIMEOUT));
        Outgoing::Rej(subject, reason)
    }

    /// Whether all that is left to do is to answer repeats.
    #[cfg(any(debug_assertions, test))]
    pub(crate) fn is_over(&self) -> bool {
        matches!(self.state, State::Timewait | State::Closed)
    }

    /// Whether any message can still concern it.
    pub(crate) fn takes_messages(&self) -> bool {
        self.state != State::Closed || self.refusal.is_some()
    }

    /// Whether, once it is over, it would answer a repeat better than a stranger does. An active
    /// side that sent no REJ or DREP has no answer to give. A passive side always has: it must not
    /// take a late REQ for a new one.
    pub(crate) fn has_reason_to_linger(&self) -> bool {
        self.takes_messages()
            && (self.role != Role::Active || self.sent_drep || self.refusal.is_some())
    }

    /// Changes state, and stops waiting for whatever the old state awaited.
    fn enter(&mut self, state: State) -> Step {
        (self.state, self.lap, self.retries, self.delayed) = (state, Lap::Idle, 0, Delayed::Never);
        Step::ACCEPTED.timer(if state == State::Timewait { Timer::Timewait } else { Timer::Stop })
    }

    /// Sends a message that is repeated until it is answered.
    fn ask(&mut self, message: Outgoing, state: State) -> Step {
        self.enter(state).send(message).timer(Timer::Await)
    }

    /// Sends a REJ, and remembers it for the repeats of what it refuses.
    fn refuse(&mut self, subject: RejSubject, reason: RejectReason) -> Step {
        self.refusal = Some((subject, reason));
        self.enter(State::Timewait).send(Outgoing::Rej(subject, reason))
    }

    fn send_drep(&mut self) -> Step {
        self.sent_drep = true;
        self.enter(State::Timewait).send(Outgoing::Drep)
    }

    /// Drops the step's event if the application has let go.
    fn unless_destroyed(&self, step: Step) -> Step {
        Step { event: step.event.filter(|_| !self.destroyed), ..step }
    }
}
