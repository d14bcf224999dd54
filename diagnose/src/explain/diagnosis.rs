//! How a connection ended, and why, in plain words.

use std::collections::BTreeSet;
use std::time::Duration;

use rdma_cep::mad::{Kind, MraSubject, RejSubject, RejectReason, SidrStatus};

use super::finding::{FINDINGS, Finding};
use super::story::{Gist, Step, Story};
use crate::output::text;

const LATE: Duration = Duration::from_secs(1);

pub(super) struct Diagnosis {
    pub(super) outcome: &'static str,
    pub(super) findings: Vec<Finding>,
}

impl Diagnosis {
    pub(super) fn names(&self) -> BTreeSet<&'static str> {
        self.findings.iter().map(|finding| finding.name).collect()
    }

    pub(super) fn is_troubled(&self) -> bool {
        !self.findings.is_empty()
    }

    fn add(&mut self, name: &'static str, words: impl Into<String>) {
        self.findings.push(Finding { name, words: words.into() });
    }
}

fn side(step: &Step) -> &'static str {
    if step.from_active { "active" } else { "passive" }
}

impl Story {
    fn all(&self, kind: Kind) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.kind == Some(kind) && !self.was_dropped(step))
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
        let mut diagnosis = Diagnosis { outcome: self.outcome(), findings: self.lint.clone() };
        if let Some(step) = self.steps.iter().find(|step| step.bad_icrc) {
            let fate = match self.was_dropped(step) {
                true => "so a recipient that checks it drops it in silence",
                false => {
                    "but it was answered: its recipient does not check, or it is put right after the capture"
                }
            };
            diagnosis
                .add("bad_icrc", format!("The ICRC of frame {} is wrong, {fate}.", step.frame));
        }
        match self.half_seen() {
            Some(step) => diagnosis.add("one_direction", format!(
                "The capture has only the {} side's packets. Frame {} shows that the other side's reached it.",
                side(step),
                step.frame
            )),
            None => self.diagnose_request(&mut diagnosis),
        }
        self.diagnose_rejection(&mut diagnosis);
        self.diagnose_confirmation(&mut diagnosis);
        diagnosis.findings.extend(self.data_findings());
        self.diagnose_disconnect(&mut diagnosis);
        debug_assert!(diagnosis.findings.iter().all(|finding| FINDINGS.contains(&finding.name)));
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

    fn outcome(&self) -> &'static str {
        let has = |kind| self.first(kind).is_some();
        let closes =
            self.all(Kind::Dreq).any(|step| step.gist != Gist::WrongQpn) || has(Kind::Drep);
        match (self.first(Kind::SidrRep).map(|step| step.gist), self.rejection()) {
            (Some(Gist::Lookup(SidrStatus::SUCCESS)), _) => "resolved",
            (Some(_), _) => "not_resolved",
            (None, Some((_, RejectReason::TIMEOUT))) if !closes => "timed_out",
            (None, Some(_)) if !closes => "rejected",
            _ if closes => "disconnected",
            _ if has(Kind::Rtu)
                || (has(Kind::Rep) && self.steps.iter().any(|step| step.kind.is_none())) =>
            {
                "established"
            }
            _ if has(Kind::Rep) => "half_open",
            _ if self.request.is_some() => "unanswered",
            _ => "unknown",
        }
    }

    fn diagnose_request(&self, diagnosis: &mut Diagnosis) {
        let Some(kind) = self.request.as_ref().map(|request| request.kind()) else {
            return diagnosis.add(
                "no_request",
                "Its request is not in the capture, which began too late or missed it.",
            );
        };
        let sent =
            text::count(self.steps.iter().filter(|step| step.kind == Some(kind)).count(), "time");
        let answer = [Kind::Rep, Kind::Rej, Kind::SidrRep]
            .into_iter()
            .find_map(|kind| self.all(kind).find(|step| !step.from_active));
        let mra = self.all(Kind::Mra).find_map(|step| {
            if let Gist::Mra(MraSubject::REQ, time) = step.gist { Some(time) } else { None }
        });
        match (answer, mra) {
            (_, Some(asked)) => {
                let came = answer.map_or("No answer followed".into(), |step| format!("It answered after {}", text::time(step.time)));
                let words = format!("The listener was slow: its CM asked for {} more with an MRA. {came}.", text::time(asked));
                diagnosis.add("slow_listener", words);
            }
            (None, None) if !self.steps.iter().any(|step| step.repeat) => diagnosis.add("no_answer", format!(
                "The capture has no answer to the {kind}, and no repeat of it, so it may only have ended too soon."
            )),
            (None, None) => diagnosis.add("no_answer", format!(
                "The {kind} was sent {sent} and got no answer: it did not reach a CM, the CM dropped it, or the backlog was full. Or the capture has only this direction."
            )),
            (Some(_), None) if self.all(kind).any(|step| step.repeat) => {
                diagnosis.add("repeated_request", format!("The {kind} was sent {sent}: it or its answer was lost or late."));
            }
            (Some(_), None) => {}
        }
        match answer.map(|step| step.gist) {
            Some(Gist::Lookup(SidrStatus::UNSUPPORTED_SERVICE)) => {
                diagnosis.add("no_listener", "There is no listener for this datagram service.");
            }
            Some(Gist::Lookup(status)) if status != SidrStatus::SUCCESS => {
                diagnosis.add("refused", format!("The look-up was refused with status {status}."));
            }
            _ => {}
        }
    }

    fn diagnose_rejection(&self, diagnosis: &mut Diagnosis) {
        if let Some(new) = self.superseded_by {
            let words = format!(
                "Connection {new} offered its QPN again, so the other side took this one for stale and closed it."
            );
            diagnosis.add("superseded", words);
        }
        let Some((step, reason)) = self.rejection() else { return };
        let (side, what) = (
            side(step),
            if step.gist == Gist::Rej(RejSubject::REP, reason) { "reply" } else { "request" },
        );
        match reason {
            RejectReason::INVALID_SERVICE_ID => {
                diagnosis.add("no_listener", "There is no listener on that port or service.")
            }
            RejectReason::STALE_CONNECTION => {
                let holder = self
                    .reuses_qp_of
                    .map_or("an older connection".into(), |old| format!("connection {old}"));
                let advice =
                    if self.shares_guid.is_none() { " A retry should succeed." } else { "" };
                diagnosis.add(
                    "stale_qpn",
                    format!("Stale QPN: the {what} offered a QP that {holder} still held.{advice}"),
                );
                if let Some((other, own, guid)) = self.shares_guid.as_deref() {
                    diagnosis.add("shared_guid", format!(
                        "{own} and {other} offer the same CA GUID, {guid}, so one's QP is taken for the other's. \
                         Unless they are one adapter, give each its own: a retry will not help for long."
                    ));
                }
            }
            RejectReason::TIMEOUT => diagnosis.add(
                "gave_up",
                format!("The {side} side gave up after {}.", text::time(step.time)),
            ),
            RejectReason::CONSUMER if step.gist == Gist::Rej(RejSubject::OTHER, reason) => {
                diagnosis.add(
                    "gave_up",
                    format!("The {side} side's application let go during the handshake."),
                );
            }
            RejectReason::CONSUMER => {
                let why = self.service.zip(self.why_refused());
                let why =
                    why.map(|(it, why)| format!(" The reason of {} is {why}.", it.service.title));
                diagnosis.add(
                    "application_rejected",
                    format!(
                        "The {side} side's application rejected the {what}.{}",
                        why.unwrap_or_default()
                    ),
                );
            }
            _ => diagnosis.add(
                "refused",
                format!("The {side} side's CM refused the {what}, with reason {reason}."),
            ),
        }
    }

    fn diagnose_confirmation(&self, diagnosis: &mut Diagnosis) {
        let Some(rep) = self.first(Kind::Rep) else { return };
        let (rtu, last_rep) = (self.first(Kind::Rtu), self.all(Kind::Rep).last().unwrap_or(rep));
        let data = self.steps.iter().find(|step| step.kind.is_none());
        let went_on = data.is_some() || self.all(Kind::Dreq).any(|step| step.from_active);
        match rtu {
            // With one direction, only the repeats tell that something is missing.
            None if self.seen_side().is_some() && !last_rep.repeat => {}
            Some(rtu) if last_rep.frame > rtu.frame => {
                diagnosis.add("lost_rtu", "An RTU was lost: the passive side repeated its REP after it was sent.");
            }
            None if went_on => diagnosis.add("lost_rtu", "The RTU was lost: the active side went on as if it had sent one."),
            None if self.rejection().is_none() && !last_rep.repeat => diagnosis.add(
                "no_rtu",
                "The capture has no RTU, and no repeat of the REP, so it may only have ended too soon.",
            ),
            None if self.rejection().is_none_or(|(step, _)| !step.from_active) => diagnosis.add("lost_rtu", format!(
                "No RTU came for the REP, which was sent {}: the REP or the RTU is being lost, or the active side is gone.",
                text::count(self.all(Kind::Rep).count(), "time")
            )),
            _ if last_rep.repeat => diagnosis.add("repeated_reply", "The REP was repeated: it was lost, or the active side was slow."),
            _ => {}
        }
        if data.zip(rtu).is_some_and(|(data, rtu)| data.frame < rtu.frame) {
            diagnosis.add("data_before_rtu", "Data overtook the RTU. That is allowed: the passive QP must be ready before its REP.");
        }
    }

    fn diagnose_disconnect(&self, diagnosis: &mut Diagnosis) {
        if let Some(step) = self.all(Kind::Dreq).find(|step| step.gist == Gist::WrongQpn) {
            diagnosis.add(
                "wrong_qpn",
                format!(
                    "The DREQ in frame {} does not name its recipient's QP, so it is dropped.",
                    step.frame
                ),
            );
        }
        let dreqs: Vec<_> = self
            .all(Kind::Dreq)
            .filter(|step| !step.repeat && step.gist != Gist::WrongQpn)
            .collect();
        let crossed = dreqs.len() > 1;
        if crossed {
            diagnosis.add(
                "crossed_dreqs",
                "The DREQs crossed: both sides disconnected at once. That is harmless.",
            );
        }
        for dreq in dreqs {
            let drep = self.all(Kind::Drep).find(|step| step.from_active != dreq.from_active);
            let why = "Linux answers a DREQ only once its application disconnects or lets go";
            match drep.map(|drep| drep.time.saturating_sub(dreq.time)) {
                Some(wait) if wait >= LATE => {
                    diagnosis.add(
                        "late_drep",
                        format!(
                            "The DREP to the {} side came late, after {}. {why}.",
                            side(dreq),
                            text::time(wait)
                        ),
                    );
                }
                None if self.seen_side().is_some()
                    && !self.all(Kind::Dreq).any(|step| step.repeat) => {}
                None if !crossed => diagnosis.add(
                    "no_drep",
                    format!("The capture has no DREP for the {} side's DREQ. {why}.", side(dreq)),
                ),
                _ => {}
            }
        }
    }
}
