//! How a connection ended, and why, in plain words.

mod capture;
mod disconnect;
mod headers;
mod request;
mod result;

use std::time::Duration;

use rdma_cep::mad::{Kind, RejSubject, RejectReason, SidrStatus};

use self::result::Diagnosis;
use super::finding::{Fault, Outcome};
use super::side::Side;
use super::story::{Gist, Step, Story};
use crate::output::text;

impl Story {
    fn all(&self, kind: Kind) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.kind == Some(kind) && !self.was_dropped(step))
    }

    fn position(&self, step: &Step) -> Option<usize> {
        self.steps.iter().position(|it| std::ptr::eq(it, step))
    }

    /// If each repeat of the active side's `kind` came well before the REQ's own interval, to a peer that it
    /// knew, how soon the first did. A CM that times its peers does that, also when nothing was lost.
    fn early_repeat(&self, kind: Kind) -> Option<Duration> {
        let interval =
            self.req().filter(|_| self.has_met_peer)?.remote_response_timeout().duration();
        let mut times =
            self.all(kind).filter(|step| step.from == Side::Active).map(|step| step.time);
        let (first, second) = (times.next()?, times.next()?);
        (times.last().unwrap_or(second) < first + interval * 3 / 4)
            .then(|| second.saturating_sub(first))
    }

    fn first(&self, kind: Kind) -> Option<&Step> {
        self.all(kind).next()
    }

    pub(super) fn rejection(&self) -> Option<(&Step, RejectReason)> {
        self.all(Kind::Rej).find_map(|step| {
            if let Gist::Rej(_, reason) = step.gist { Some((step, reason)) } else { None }
        })
    }

    pub(super) fn diagnose(&self) -> Diagnosis {
        let mut diagnosis =
            Diagnosis { outcome: self.outcome(), findings: self.lint.clone(), notes: Vec::new() };
        if let Some(step) = self.steps.iter().find(|step| step.bad_icrc) {
            let fate = match self.was_dropped(step) {
                true => "so a recipient that checks it drops it in silence",
                false => {
                    "but it was answered: its recipient does not check, or it is put right after the capture"
                }
            };
            diagnosis
                .add(Fault::BadIcrc, format!("The ICRC of frame {} is wrong, {fate}.", step.frame));
        }
        for from in Side::BOTH {
            self.diagnose_headers(from, &mut diagnosis);
        }
        diagnosis.findings.extend(self.network.faults());
        match self.half_seen() {
            Some(step) => diagnosis.add(Fault::OneDirection, format!(
                "The capture has only the {} side's packets. Frame {} shows that the other side's reached it.",
                step.from,
                step.frame
            )),
            None => self.diagnose_request(&mut diagnosis),
        }
        self.diagnose_rejection(&mut diagnosis);
        self.diagnose_confirmation(&mut diagnosis);
        diagnosis.findings.extend(self.data_findings());
        self.diagnose_disconnect(&mut diagnosis);
        self.diagnose_capture(&mut diagnosis);
        diagnosis
    }

    /// If all the packets are from one side, the first that must have followed one of the other's.
    fn half_seen(&self) -> Option<&Step> {
        let answers = |step: &&Step| match (step.kind, step.gist) {
            (Some(Kind::Rej), Gist::Rej(subject, _)) => subject != RejSubject::OTHER,
            (Some(Kind::Dreq), _) => self.request.is_some(),
            (kind, _) => !matches!(kind, None | Some(Kind::Req | Kind::SidrReq | Kind::Lap)),
        };
        self.seen_side().and_then(|_| self.steps.iter().find(answers))
    }

    fn outcome(&self) -> Outcome {
        let has = |kind| self.first(kind).is_some();
        let closes =
            self.all(Kind::Dreq).any(|step| step.gist != Gist::WrongQpn) || has(Kind::Drep);
        match (self.first(Kind::SidrRep).map(|step| step.gist), self.rejection()) {
            (Some(Gist::Lookup(SidrStatus::SUCCESS)), _) => Outcome::Resolved,
            (Some(_), _) => Outcome::NotResolved,
            (None, Some((_, RejectReason::TIMEOUT))) if !closes => Outcome::TimedOut,
            (None, Some(_)) if !closes => Outcome::Rejected,
            _ if closes => Outcome::Disconnected,
            _ if has(Kind::Rtu)
                || (has(Kind::Rep) && self.steps.iter().any(|step| step.kind.is_none())) =>
            {
                Outcome::Established
            }
            _ if has(Kind::Rep) => Outcome::HalfOpen,
            _ if self.request.is_some() => Outcome::Unanswered,
            _ => Outcome::Unknown,
        }
    }

    fn diagnose_rejection(&self, diagnosis: &mut Diagnosis) {
        if let Some(new) = self.superseded_by {
            let words = format!(
                "Connection {new} offered its QPN again, so the other side took this one for stale and closed it."
            );
            diagnosis.add(Fault::Superseded, words);
        }
        let Some((step, reason)) = self.rejection() else { return };
        let (side, what) = (
            step.from,
            if step.gist == Gist::Rej(RejSubject::REP, reason) { "reply" } else { "request" },
        );
        match reason {
            RejectReason::INVALID_SERVICE_ID => {
                diagnosis.add(Fault::NoListener, "There is no listener on that port or service.")
            }
            RejectReason::STALE_CONNECTION => {
                let holder = self
                    .reuses_qp_of
                    .map_or("an older connection".into(), |old| format!("connection {old}"));
                let advice =
                    if self.shares_guid.is_none() { " A retry should succeed." } else { "" };
                diagnosis.add(
                    Fault::StaleQpn,
                    format!("Stale QPN: the {what} offered a QP that {holder} still held.{advice}"),
                );
                if let Some((other, own, guid)) = self.shares_guid.as_deref() {
                    diagnosis.add(Fault::SharedGuid, format!(
                        "{own} and {other} offer the same CA GUID, {guid}, so one's QP is taken for the other's. \
                         Unless they are one adapter, give each its own: a retry will not help for long."
                    ));
                }
            }
            RejectReason::TIMEOUT => diagnosis.add(
                Fault::GaveUp,
                format!("The {side} side gave up after {}.", text::time(step.time)),
            ),
            RejectReason::CONSUMER if step.gist == Gist::Rej(RejSubject::OTHER, reason) => {
                diagnosis.add(
                    Fault::GaveUp,
                    format!("The {side} side's application let go during the handshake."),
                );
            }
            RejectReason::CONSUMER => {
                let why = self.service.zip(self.why_refused());
                let why =
                    why.map(|(it, why)| format!(" The reason of {} is {why}.", it.service.title));
                diagnosis.add(
                    Fault::ApplicationRejected,
                    format!(
                        "The {side} side's application rejected the {what}.{}",
                        why.unwrap_or_default()
                    ),
                );
            }
            _ => diagnosis.add(
                Fault::Refused,
                format!("The {side} side's CM refused the {what}, with reason {reason}."),
            ),
        }
    }

    fn diagnose_confirmation(&self, diagnosis: &mut Diagnosis) {
        let Some(rep) = self.first(Kind::Rep) else { return };
        let (rtu, last_rep) = (self.first(Kind::Rtu), self.all(Kind::Rep).last().unwrap_or(rep));
        let data = self.steps.iter().find(|step| step.kind.is_none());
        let went_on = data.is_some() || self.all(Kind::Dreq).any(|step| step.from == Side::Active);
        match rtu {
            // With one direction, only the repeats tell that something is missing.
            None if self.seen_side().is_some() && !last_rep.repeat => {}
            // Each copy of a REQ may draw the REP again.
            Some(_) if self.all(Kind::Rep).count() <= self.all(Kind::Req).count() && self.early_repeat(Kind::Req).is_some() => {}
            Some(rtu) if self.position(last_rep) > self.position(rtu) => {
                diagnosis.add(Fault::LostRtu, "An RTU was lost: the passive side repeated its REP after it was sent.");
            }
            None if went_on && !last_rep.repeat => diagnosis.add(
                Fault::NoRtu,
                "The capture has no RTU, but the active side went on: the capture missed it, or it was lost and did no harm.",
            ),
            None if went_on => diagnosis.add(Fault::LostRtu, "The RTU was lost: the active side went on as if it had sent one."),
            None if self.rejection().is_none() && !last_rep.repeat => diagnosis.add(
                Fault::NoRtu,
                "The capture has no RTU, and no repeat of the REP, so it may only have ended too soon.",
            ),
            None if self.rejection().is_none_or(|(step, _)| step.from == Side::Passive) => {
                let causes = self.network.causes_of_lost_answer();
                let guess = if causes.is_empty() { ": the REP or the RTU is being lost, or the active side is gone" } else { "" };
                let sent = text::count(self.all(Kind::Rep).count(), "time");
                diagnosis.add(Fault::LostRtu, format!("No RTU came for the REP, which was sent {sent}{guess}."));
                if !self.all(Kind::Req).any(|step| step.repeat) {
                    diagnosis.findings.extend(causes);
                }
            }
            _ if last_rep.repeat => diagnosis.add(Fault::RepeatedReply, "The REP was repeated: it was lost, or the active side was slow."),
            _ => {}
        }
        if data.zip(rtu).is_some_and(|(data, rtu)| self.position(data) < self.position(rtu)) {
            diagnosis.add(Fault::DataBeforeRtu, "Data overtook the RTU. That is allowed: the passive QP must be ready before its REP.");
        }
    }
}
