//! How a connection ended, and why, in plain words.

mod capture;
mod request;

use std::collections::BTreeSet;
use std::time::Duration;

use rdma_cep::Config;
use rdma_cep::mad::{Kind, RejSubject, RejectReason, SidrStatus};

use super::finding::{FINDINGS, Finding};
use super::story::{Gist, Step, Story};
use crate::output::text;

const LATE: Duration = Duration::from_secs(1);

pub(super) struct Diagnosis {
    pub(super) outcome: &'static str,
    pub(super) findings: Vec<Finding>,
    /// What is worth knowing, but is no fault.
    pub(super) notes: Vec<String>,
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

    fn position(&self, step: &Step) -> Option<usize> {
        self.steps.iter().position(|it| std::ptr::eq(it, step))
    }

    /// If each repeat of the active side's `kind` came well before the REQ's own interval, to a peer that it
    /// knew, how soon the first did. A CM that times its peers does that, also when nothing was lost.
    fn early_repeat(&self, kind: Kind) -> Option<Duration> {
        let interval =
            self.req().filter(|_| self.has_met_peer)?.remote_response_timeout().duration();
        let mut times = self.all(kind).filter(|step| step.from_active).map(|step| step.time);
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
                .add("bad_icrc", format!("The ICRC of frame {} is wrong, {fate}.", step.frame));
        }
        diagnosis.findings.extend(self.network.faults());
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
        self.diagnose_capture(&mut diagnosis);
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
            // Each copy of a REQ may draw the REP again.
            Some(_) if self.all(Kind::Rep).count() <= self.all(Kind::Req).count() && self.early_repeat(Kind::Req).is_some() => {}
            Some(rtu) if self.position(last_rep) > self.position(rtu) => {
                diagnosis.add("lost_rtu", "An RTU was lost: the passive side repeated its REP after it was sent.");
            }
            None if went_on && !last_rep.repeat => diagnosis.add(
                "no_rtu",
                "The capture has no RTU, but the active side went on: the capture missed it, or it was lost and did no harm.",
            ),
            None if went_on => diagnosis.add("lost_rtu", "The RTU was lost: the active side went on as if it had sent one."),
            None if self.rejection().is_none() && !last_rep.repeat => diagnosis.add(
                "no_rtu",
                "The capture has no RTU, and no repeat of the REP, so it may only have ended too soon.",
            ),
            None if self.rejection().is_none_or(|(step, _)| !step.from_active) => {
                let causes = self.network.causes_of_lost_answer();
                let guess = if causes.is_empty() { ": the REP or the RTU is being lost, or the active side is gone" } else { "" };
                let sent = text::count(self.all(Kind::Rep).count(), "time");
                diagnosis.add("lost_rtu", format!("No RTU came for the REP, which was sent {sent}{guess}."));
                if !self.all(Kind::Req).any(|step| step.repeat) {
                    diagnosis.findings.extend(causes);
                }
            }
            _ if last_rep.repeat => diagnosis.add("repeated_reply", "The REP was repeated: it was lost, or the active side was slow."),
            _ => {}
        }
        if data.zip(rtu).is_some_and(|(data, rtu)| self.position(data) < self.position(rtu)) {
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
            let copies: Vec<_> =
                self.all(Kind::Dreq).filter(|step| step.from_active == dreq.from_active).collect();
            let (sent, last) = (copies.len(), copies[copies.len() - 1]);
            let is_needless =
                |copy: &&&Step| drep.is_some_and(|it| self.position(it) < self.position(copy));
            match drep.map(|drep| drep.time.saturating_sub(dreq.time)) {
                // All the early repeats may be under way when their answer leaves.
                Some(_) if copies.iter().filter(is_needless).count() > Config::MAX_EARLY_REPEATS.into() => diagnosis.add("lost_drep", format!(
                    "The {} side's DREQ was answered, yet sent {sent} times: the DREPs are being lost, or that side drops them.",
                    side(dreq)
                )),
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
                Some(wait) if sent > 1 => diagnosis.notes.push(format!(
                    "The {} side's DREQ was sent {sent} times in {}: it or its DREP was lost or late.",
                    side(dreq),
                    text::time(wait.max(last.time.saturating_sub(dreq.time)))
                )),
                None if sent == 1 && (crossed || self.seen_side().is_some()) => {}
                None if sent == 1 => diagnosis.notes.push(
                    "The capture has no DREP, and no repeat of the DREQ, so it missed that or ended too soon.".into(),
                ),
                None if !crossed => diagnosis.add(
                    "no_drep",
                    format!("The capture has no DREP for the {} side's DREQ. {why}.", side(dreq)),
                ),
                _ => {}
            }
        }
    }
}
