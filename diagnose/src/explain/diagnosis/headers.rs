//! The headers that Linux would not take, and which of them the capture can prove.

use rdma_cep::mad::Kind;
use rdma_cep::mad::linux::Objection;

use super::result::Diagnosis;
use crate::capture::Address;
use crate::explain::lint;
use crate::explain::side::Side;
use crate::explain::story::{Flaw, Step, Story};

impl Story {
    pub(super) fn diagnose_headers(&self, from: Side, diagnosis: &mut Diagnosis) {
        let Some(&Flaw { frame, kind, objection }) = self.flaws[from].as_deref() else { return };
        // A recording of InfiniBand has IPv6 addresses, and any partition.
        let is_ipv4 = matches!(self.ends[from], Address::Ip(ip) if ip.is_ipv4());
        let may_be_infiniband =
            matches!(objection, Objection::PKey(_)) && !self.is_roce_v2 && !is_ipv4;
        if may_be_infiniband || (lint::is_checksum(&objection) && self.got_through_flawed(from)) {
            return;
        }
        let what = format!("the {kind} in frame {frame}");
        if !objection.may_be_offloaded() {
            diagnosis.findings.push(lint::finding(&what, objection));
        } else if self.shows_loss(from, kind) {
            diagnosis.notes.push(format!(
                "In {what}, {objection}. A capture on the sender shows that if its adapter fills the checksum in. If the wire has it too, Linux drops the packet."
            ));
        }
    }

    /// Whether a message drew an answer although every copy was flawed. Its sender's checksums are then
    /// put right after the capture.
    fn got_through_flawed(&self, from: Side) -> bool {
        let is_wholly_flawed = |kind: &Kind| {
            let is_copy = |step: &&Step| step.from == from && step.kind == Some(*kind);
            let mut copies = self.steps.iter().filter(is_copy).peekable();
            copies.peek().is_some() && copies.all(|step| step.is_flawed)
        };
        self.steps
            .iter()
            .filter(|step| step.from != from)
            .flat_map(Step::answers)
            .any(is_wholly_flawed)
    }

    /// Whether a `kind` of message seems not to have arrived: it wants an answer, or the other side
    /// went on repeating itself. With one direction only, the capture shows neither.
    fn shows_loss(&self, from: Side, kind: Kind) -> bool {
        let wants_answer = matches!(kind, Kind::Req | Kind::SidrReq | Kind::Rep | Kind::Dreq);
        let is_repeat = |step: &Step| step.from != from && step.repeat;
        self.half_seen().is_none() && (wants_answer || self.steps.iter().any(is_repeat))
    }
}
