//! What each received message does in each state.

use core::mem;

use rdma_mad::{AprStatus, Mad, Message, MraSubject, RejSubject, RejectReason, SidrStatus};

use super::{Delayed, Lap, Machine, Outgoing, Role, Step, Timer};
use crate::State::*;
use crate::{EventKind, Outcome};

/// A message that matched the CEP, cut down to what decides a transition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Received {
    Req,
    Mra(MraSubject),
    Rej(RejectReason),
    Rep,
    /// A REP that offers a QP which another connection still holds.
    StaleRep,
    Rtu,
    Dreq,
    Drep,
    SidrReq,
    SidrRep(SidrStatus),
    Lap,
    /// A copy of the peer's newest LAP.
    RepeatedLap,
    Apr(AprStatus),
    /// A LAP, an APR or an MRA of a proposal that a later one has replaced.
    Outdated,
}

impl Received {
    /// What the message is by itself. Only the CEP's past can make it stale, repeated or outdated.
    pub(crate) fn of(mad: &Mad) -> Option<Self> {
        Some(match mad.message() {
            Message::Req(_) => Self::Req,
            Message::Mra(mra) => Self::Mra(mra.subject()),
            Message::Rej(rej) => Self::Rej(rej.reason()),
            Message::Rep(_) => Self::Rep,
            Message::Rtu(_) => Self::Rtu,
            Message::Dreq(_) => Self::Dreq,
            Message::Drep(_) => Self::Drep,
            Message::SidrReq(_) => Self::SidrReq,
            Message::SidrRep(rep) => Self::SidrRep(rep.status()),
            Message::Lap(_) => Self::Lap,
            Message::Apr(apr) => Self::Apr(apr.status()),
            _ => return None,
        })
    }
}

impl Machine {
    pub(crate) fn receive(&mut self, message: Received) -> Step {
        let step = match (self.role, message) {
            (Role::Answerer, Received::SidrReq) => self.on_repeated_sidr_req(),
            (Role::Resolver, Received::SidrRep(status)) => self.on_sidr_rep(status),
            (Role::Answerer | Role::Resolver, _) => Step::IGNORED,
            (_, Received::SidrReq | Received::SidrRep(_)) => Step::IGNORED,
            (_, Received::Req) => self.on_repeated_req(),
            (_, Received::Mra(subject)) => self.on_mra(subject),
            (_, Received::Rej(reason)) => self.on_rej(reason),
            (_, Received::Rep) => self.on_rep(),
            (_, Received::StaleRep) => self.on_stale_rep(),
            (_, Received::Rtu) => self.on_rtu(),
            (_, Received::Dreq) => self.on_dreq(),
            (_, Received::Drep) => self.on_drep(),
            (_, Received::Lap) => self.on_lap(),
            (_, Received::RepeatedLap) => self.on_repeated_lap(),
            (_, Received::Apr(status)) => self.on_apr(status),
            (_, Received::Outdated) => Step::DUPLICATE,
        };
        self.unless_destroyed(step)
    }

    fn on_repeated_req(&mut self) -> Step {
        match (self.state, self.refusal) {
            (ReqReceived, _) => self.acknowledge(MraSubject::REQ),
            (_, Some((subject, reason))) => Step::DUPLICATE.repeat(Outgoing::Rej(subject, reason)),
            (Timewait, None) => Step::DUPLICATE.send(Outgoing::StaleRej),
            // Our REP may be lost. Its own timer runs on as before.
            (RepSent, _) => Step::DUPLICATE.repeat(Outgoing::Rep),
            _ => Step::DUPLICATE,
        }
    }

    fn on_mra(&mut self, subject: MraSubject) -> Step {
        match (self.awaited(), subject) {
            (Some(Outgoing::Req), MraSubject::REQ)
            | (Some(Outgoing::Rep), MraSubject::REP)
            | (Some(Outgoing::Lap), MraSubject::LAP) => {}
            _ => return Step::IGNORED,
        }
        match mem::replace(&mut self.delayed, Delayed::ThisTransmission) {
            Delayed::Never => Step::ACCEPTED.timer(Timer::Extend).event(EventKind::Delayed),
            Delayed::EarlierTransmission => Step::DUPLICATE.timer(Timer::Extend),
            Delayed::ThisTransmission => Step::DUPLICATE,
        }
    }

    fn on_rej(&mut self, reason: RejectReason) -> Step {
        match (self.state, reason) {
            (ReqSent, RejectReason::CONSUMER) => self.enter(Closed).ended(Outcome::Rejected),
            // The QP was part of an older connection, whose packets may be about.
            (ReqSent, RejectReason::STALE_CONNECTION) => {
                self.enter(Timewait).ended(Outcome::Refused(reason))
            }
            (ReqSent, _) => self.enter(Closed).ended(Outcome::Refused(reason)),
            (ReqReceived | RepSent | RepReceived | Established, _) => {
                self.enter(Timewait).ended(Outcome::Refused(reason))
            }
            (DreqSent, _) => self.enter(Timewait).ended(Outcome::Disconnected),
            _ => Step::IGNORED,
        }
    }

    fn on_rep(&mut self) -> Step {
        match (self.role, self.state, self.refusal) {
            (Role::Active, ReqSent, _) => self.enter(RepReceived).event(EventKind::Reply),
            (Role::Active, RepReceived, _) => self.acknowledge(MraSubject::REP),
            (Role::Active, Established | DreqSent, _) => Step::DUPLICATE.repeat(Outgoing::Rtu),
            (Role::Active, _, Some((subject, reason))) => {
                Step::DUPLICATE.repeat(Outgoing::Rej(subject, reason))
            }
            _ => Step::DUPLICATE,
        }
    }

    fn on_stale_rep(&mut self) -> Step {
        let reason = RejectReason::STALE_CONNECTION;
        self.refuse(RejSubject::REP, reason).ended(Outcome::Refused(reason))
    }

    fn on_rtu(&mut self) -> Step {
        match self.state {
            RepSent => self.enter(Established).event(EventKind::Established),
            _ => Step::DUPLICATE,
        }
    }

    fn on_dreq(&mut self) -> Step {
        match self.state {
            // The DREP waits for the application, which may have a QP to stop first.
            RepSent | Established => self.enter(DreqReceived).ended(Outcome::Disconnected),
            // The DREQs crossed. This side has asked already, so nothing holds the DREP back.
            DreqSent => self.send_drep().ended(Outcome::Disconnected),
            DreqReceived => Step::DUPLICATE,
            Timewait | Closed if self.sent_drep => Step::DUPLICATE.repeat(Outgoing::Drep),
            Timewait | Closed => Step::DUPLICATE.send(Outgoing::Drep),
            _ => Step::IGNORED,
        }
    }

    fn on_drep(&mut self) -> Step {
        match self.state {
            DreqSent => self.enter(Timewait).ended(Outcome::Disconnected),
            Timewait => Step::DUPLICATE,
            _ => Step::IGNORED,
        }
    }

    fn on_lap(&mut self) -> Step {
        match (self.state, self.lap) {
            (Established, Lap::Idle) => {
                (self.lap, self.sent_mra) = (Lap::Received, false);
                Step::ACCEPTED.event(EventKind::PathProposed)
            }
            // The application must answer the last proposal first.
            (Established, Lap::Received) => self.acknowledge(MraSubject::LAP),
            _ => Step::IGNORED,
        }
    }

    fn on_repeated_lap(&mut self) -> Step {
        match (self.state, self.lap) {
            (Established, Lap::Received) => self.acknowledge(MraSubject::LAP),
            (Established, _) => Step::DUPLICATE.repeat(Outgoing::Apr),
            _ => Step::IGNORED,
        }
    }

    fn on_apr(&mut self, status: AprStatus) -> Step {
        match self.awaited() {
            Some(Outgoing::Lap) => self.enter(Established).event(EventKind::PathAnswered(status)),
            _ => Step::IGNORED,
        }
    }

    fn on_repeated_sidr_req(&mut self) -> Step {
        match self.state {
            Timewait => Step::DUPLICATE.repeat(Outgoing::SidrRep),
            _ => Step::DUPLICATE,
        }
    }

    fn on_sidr_rep(&mut self, status: SidrStatus) -> Step {
        match self.state {
            SidrReqSent => self.enter(Closed).ended(Outcome::of_lookup(status)),
            _ => Step::IGNORED,
        }
    }

    /// The peer repeated a message that the application has yet to answer.
    fn acknowledge(&mut self, subject: MraSubject) -> Step {
        if !self.sends_mras {
            return Step::DUPLICATE;
        }
        let is_repeat = mem::replace(&mut self.sent_mra, true);
        Step { is_repeat, ..Step::DUPLICATE.send(Outgoing::Mra(subject)) }
    }
}
