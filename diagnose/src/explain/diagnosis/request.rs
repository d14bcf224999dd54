//! What became of a connection's request: its repeats, and an answer that came late or never.

use std::time::Duration;

use rdma_cep::mad::{Kind, MraSubject, SidrStatus};

use super::result::{Diagnosis, LATE};
use crate::explain::finding::{Fault, Finding};
use crate::explain::side::Side;
use crate::explain::story::{Gist, Step, Story};
use crate::output::text;

/// A request, and what the capture shows after it.
struct Exchange<'a> {
    kind: Kind,
    /// How often it was sent, in words.
    sent: String,
    is_repeated: bool,
    answer: Option<&'a Step>,
    /// The time that an MRA asked for, before any answer.
    mra: Option<Duration>,
    /// Whether the active side did something that only a REP allows.
    went_on: bool,
}

impl Story {
    pub(super) fn diagnose_request(&self, diagnosis: &mut Diagnosis) {
        let Some(request) = &self.request else {
            let words = match self.steps.iter().all(|step| step.kind.is_none()) {
                true => {
                    "The capture has only its data: it began too late, or the QPs were connected with no CM."
                }
                false => "Its request is not in the capture, which began too late or missed it.",
            };
            return diagnosis.add(Fault::NoRequest, words);
        };
        let exchange = self.exchange(request.kind());
        diagnosis.findings.extend(self.causes_of_trouble(&exchange));
        self.diagnose_wait(&exchange, diagnosis);
        match exchange.answer.map(|step| step.gist) {
            Some(Gist::Lookup(SidrStatus::UNSUPPORTED_SERVICE)) => {
                diagnosis.add(Fault::NoListener, "There is no listener for this datagram service.");
            }
            Some(Gist::Lookup(status)) if status != SidrStatus::SUCCESS => {
                diagnosis
                    .add(Fault::Refused, format!("The look-up was refused with status {status}."));
            }
            _ => {}
        }
    }

    fn exchange(&self, kind: Kind) -> Exchange<'_> {
        let copies = || self.steps.iter().filter(|step| step.kind == Some(kind));
        let answer = [Kind::Rep, Kind::Rej, Kind::SidrRep]
            .into_iter()
            .find_map(|kind| self.all(kind).find(|step| step.from == Side::Passive));
        let is_before_answer =
            |step: &&Step| answer.is_none_or(|it| self.position(step) < self.position(it));
        Exchange {
            kind,
            sent: text::count(copies().count(), "time"),
            is_repeated: copies().any(|step| step.repeat),
            answer,
            mra: self.all(Kind::Mra).filter(is_before_answer).find_map(|step| {
                if let Gist::Mra(MraSubject::REQ, time) = step.gist { Some(time) } else { None }
            }),
            went_on: self.steps.iter().any(|step| {
                step.from == Side::Active
                    && matches!(step.kind, None | Some(Kind::Rtu | Kind::Dreq))
            }),
        }
    }

    /// What the rest of the capture shows about why the request, or its answer, did not get through.
    fn causes_of_trouble(&self, exchange: &Exchange<'_>) -> Vec<Finding> {
        let mut causes = Vec::new();
        match exchange {
            Exchange { answer: None, mra: None, went_on: false, is_repeated, .. } => {
                let of_network = self.network.causes_of_silence(self.ends).into_iter();
                causes.extend(of_network.filter(|it| *is_repeated || it.fault == Fault::WrongMac));
                causes.extend(self.reuses_id_of.map(|old| Finding { fault: Fault::ReusedCommId, words: format!(
                    "Its comm ID is that of connection {old}, which the passive side still holds, and so takes this request for a repeat. A board must choose new comm IDs after a reboot."
                ) }));
            }
            Exchange { is_repeated: true, went_on: false, .. } => {
                causes.extend(self.network.causes_of_lost_answer());
            }
            _ => {}
        }
        causes
    }

    /// Says how the wait for the answer went. It guesses at causes only if `diagnosis` has none yet.
    fn diagnose_wait(&self, exchange: &Exchange<'_>, diagnosis: &mut Diagnosis) {
        let &Exchange { kind, ref sent, answer, mra, went_on, .. } = exchange;
        let early = self.early_repeat(kind);
        let has_cause = diagnosis.findings.iter().any(|it| it.fault != Fault::VlanPriority);
        match (answer, mra) {
            (Some(step), Some(_)) if early.is_some() && step.time < LATE => {
                diagnosis.notes.push(format!("The {kind} was repeated early, and drew an MRA, which is no fault."));
            }
            (None, None) if went_on => diagnosis.notes.push("The capture has missed the REP.".into()),
            (None, None) if has_cause => diagnosis.add(Fault::NoAnswer, format!("The {kind} was sent {sent} and got no answer.")),
            (_, Some(asked)) => {
                let came = answer.map_or("No answer followed".into(), |step| format!("It answered after {}", text::time(step.time)));
                let words = format!("The listener was slow: its CM asked for {} more with an MRA. {came}.", text::time(asked));
                diagnosis.add(Fault::SlowListener, words);
            }
            (None, None) if !self.steps.iter().any(|step| step.repeat) && self.rejection().is_none() => diagnosis.add(Fault::NoAnswer, format!(
                "The capture has no answer to the {kind}, and no repeat of it, so it may only have ended too soon."
            )),
            (None, None) => diagnosis.add(Fault::NoAnswer, format!(
                "The {kind} was sent {sent} and got no answer: it did not reach a CM, the CM dropped it, or the backlog was full. Or the capture has only this direction."
            )),
            (Some(_), None) if early.is_some() => diagnosis.notes.push(format!(
                "The {kind} was repeated early, after {}. That is no fault: it or its answer was lost, or only slower than usual.",
                text::time(early.unwrap_or_default())
            )),
            (Some(_), None) if self.all(kind).any(|step| step.repeat) => {
                diagnosis.add(Fault::RepeatedRequest, format!("The {kind} was sent {sent}: it or its answer was lost or late."));
            }
            (Some(_), None) => {}
        }
    }
}
