//! What became of a connection's DREQs.

use std::time::Duration;

use rdma_cep::Config;
use rdma_cep::mad::Kind;

use super::result::{Diagnosis, LATE};
use crate::explain::finding::Fault;
use crate::explain::story::{Gist, Step, Story};
use crate::output::text;

/// A message that follows another within this time may have been sent at once, or been drawn by it.
const AT_ONCE: Duration = Duration::from_millis(200);

impl Story {
    /// A side that has received a DREQ answers it, and sends none of its own. So if its own comes too
    /// long after the `first` to have crossed it, the first never arrived.
    fn diagnose_two_dreqs(&self, first: &Step, second: &Step, diagnosis: &mut Diagnosis) {
        let gap = second.time.saturating_sub(first.time);
        // The handshake took at least a round trip.
        let round_trip = self.first(Kind::Rtu).map_or(Duration::ZERO, |rtu| rtu.time.min(LATE));
        let has_answered = self
            .all(Kind::Drep)
            .any(|drep| drep.from == second.from && self.position(drep) < self.position(second));
        if gap > AT_ONCE + round_trip && !has_answered {
            diagnosis.add(Fault::LostDreq, format!(
                "The {} side's DREQ in frame {} was lost or dropped: the {} side stayed connected for {} more, and then sent its own.",
                first.from, first.frame, second.from, text::time(gap)
            ));
        } else if self.all(Kind::Dreq).count() > 2 && self.first(Kind::Drep).is_none() {
            diagnosis.add(
                Fault::LostDreq,
                "Both sides sent a DREQ, and neither was answered, even when it was repeated. The DREQs were lost or dropped.",
            );
        } else {
            diagnosis.add(
                Fault::CrossedDreqs,
                "The DREQs crossed: both sides disconnected at once. That is harmless.",
            );
        }
    }

    pub(super) fn diagnose_disconnect(&self, diagnosis: &mut Diagnosis) {
        if let Some(step) = self.all(Kind::Dreq).find(|step| step.gist == Gist::WrongQpn) {
            diagnosis.add(
                Fault::WrongQpn,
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
        if let [first, second] = dreqs[..] {
            self.diagnose_two_dreqs(first, second, diagnosis);
        }
        for dreq in dreqs {
            let drep = self.all(Kind::Drep).find(|step| step.from != dreq.from);
            let why = "Linux answers a DREQ only once its application disconnects or lets go";
            let copies: Vec<_> =
                self.all(Kind::Dreq).filter(|step| step.from == dreq.from).collect();
            let (sent, last) = (copies.len(), copies[copies.len() - 1]);
            let is_needless =
                |copy: &&&Step| drep.is_some_and(|it| self.position(it) < self.position(copy));
            match drep.map(|drep| drep.time.saturating_sub(dreq.time)) {
                // All the early repeats may be under way when their answer leaves.
                Some(_) if copies.iter().filter(is_needless).count() > Config::MAX_EARLY_REPEATS.into() => diagnosis.add(Fault::LostDrep, format!(
                    "The {} side's DREQ was answered, yet sent {sent} times: the DREPs are being lost, or that side drops them.",
                    dreq.from
                )),
                // An application that lets go does so at any time, and not just after a repeat.
                Some(wait) if wait >= LATE && sent > 1 && dreq.time + wait < last.time + AT_ONCE && dreq.time + wait >= last.time => diagnosis.add(Fault::LostDreq, format!(
                    "The {} side's DREQ was sent {sent} times, and only the last drew a DREP, after {}: the others, or their answers, were lost.",
                    dreq.from,
                    text::time(wait)
                )),
                Some(wait) if wait >= LATE => {
                    diagnosis.add(
                        Fault::LateDrep,
                        format!(
                            "The DREP to the {} side came late, after {}. {why}.",
                            dreq.from,
                            text::time(wait)
                        ),
                    );
                }
                Some(wait) if sent > 1 => diagnosis.notes.push(format!(
                    "The {} side's DREQ was sent {sent} times in {}: it or its DREP was lost or late.",
                    dreq.from,
                    text::time(wait.max(last.time.saturating_sub(dreq.time)))
                )),
                None if sent == 1 && (crossed || self.seen_side().is_some()) => {}
                None if sent == 1 => diagnosis.notes.push(
                    "The capture has no DREP, and no repeat of the DREQ, so it missed that or ended too soon.".into(),
                ),
                None if !crossed => diagnosis.add(
                    Fault::NoDrep,
                    format!("The capture has no DREP for the {} side's DREQ. {why}.", dreq.from),
                ),
                _ => {}
            }
        }
    }
}
