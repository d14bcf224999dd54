//! What follows from the way in which a connection was captured.

use std::time::Duration;

use rdma_cep::mad::Kind;

use super::result::Diagnosis;
use crate::explain::finding::Fault;
use crate::explain::side::Side;
use crate::explain::story::{Step, Story};
use crate::output::text;

/// A message that comes this long after the one before is worth a word, even if nobody repeats itself.
const SLOW: Duration = Duration::from_millis(200);

impl Story {
    pub(super) fn diagnose_capture(&self, diagnosis: &mut Diagnosis) {
        if self.has_both_ends {
            for from in Side::BOTH {
                self.diagnose_losses(from, diagnosis);
            }
        } else if self.steps.iter().any(|step| step.is_seen_twice) || self.data_seen_twice() > 0 {
            self.note_duplicates(diagnosis);
        }
        for side in Side::BOTH.into_iter().filter(|&side| self.congestion[side] > 0) {
            diagnosis.notes.push(format!(
                "The {side} side was sent {} (CNP): a switch has marked its packets, so it slows down.",
                text::count(self.congestion[side], "congestion notification")
            ));
        }
        if let Some(len) = self.cut_to {
            diagnosis.notes.push(format!(
                "A mirror has cut its messages to as little as {len} bytes, so their private data and ICRC are not known."
            ));
        }
        if let count @ 1.. = self.traffic.as_ref().map_or(0, |traffic| traffic.out_of_order()) {
            diagnosis
                .notes
                .push(format!("{} came late, out of order.", text::count(count, "data packet")));
        }
        let is_slow = |pair: &&[Step]| {
            let is_answer = matches!(
                (pair[0].kind, pair[1].kind),
                (Some(Kind::Req), Some(Kind::Rep | Kind::Rej))
                    | (Some(Kind::Rep), Some(Kind::Rtu))
                    | (Some(Kind::Dreq), Some(Kind::Drep))
            );
            is_answer && pair[1].time >= pair[0].time + SLOW
        };
        if let Some([asked, answer]) =
            self.steps.windows(2).find(is_slow).filter(|_| !diagnosis.is_troubled())
        {
            let delay = text::time(answer.time - asked.time);
            diagnosis.notes.push(format!(
                "The answer in frame {} was slow: it came with a delay of {delay}.",
                answer.frame
            ));
        }
    }

    fn data_seen_twice(&self) -> u64 {
        self.traffic.as_ref().map_or(0, |traffic| traffic.seen_twice.iter().sum())
    }

    /// A mirror or a second interface doubles everything, and is only counted.
    fn note_duplicates(&self, diagnosis: &mut Diagnosis) {
        let (twice, once): (Vec<_>, Vec<_>) =
            self.steps.iter().filter(|it| it.kind.is_some()).partition(|it| it.is_seen_twice);
        let data = self.traffic.as_ref().map_or(0, |traffic| traffic.packets.iter().sum());
        if !once.is_empty() || self.data_seen_twice() < data {
            let mut names: Vec<_> =
                twice.iter().filter_map(|step| Some(format!("the {}", step.kind?))).collect();
            names.dedup();
            names.extend(
                (self.data_seen_twice() > 0)
                    .then(|| text::count(self.data_seen_twice(), "data packet")),
            );
            diagnosis.notes.push(format!(
                "Only some packets came twice, so the network may duplicate them: {}.",
                names.join(", ")
            ));
        }
    }

    /// A packet that only one end has seen was lost on the way, if something was repeated after it.
    /// Otherwise one of the captures has missed it.
    fn diagnose_losses(&self, from: Side, diagnosis: &mut Diagnosis) {
        let before_last_repeat =
            self.steps.iter().rposition(|step| step.repeat).map_or(0, |index| index + 1);
        let is_lost = |step: &&Step| step.from == from && !step.is_seen_twice;
        let messages = self.steps[..before_last_repeat].iter().filter(is_lost);
        let mut lost: Vec<_> = messages
            .filter_map(|it| Some(format!("the {} in frame {}", it.kind?, it.frame)))
            .take(4)
            .collect();
        if let Some(traffic) = self.traffic.as_ref().filter(|traffic| traffic.has_repeats()) {
            let [sent, arrived] = [traffic.packets, traffic.seen_twice].map(|it| it[from]);
            lost.extend(
                (arrived < sent)
                    .then(|| format!("{} of {}", sent - arrived, text::count(sent, "data packet"))),
            );
        }
        if !lost.is_empty() {
            let [from, to] =
                [from, !from].map(|side| format!("the {side} side, {}", self.ends[side]));
            diagnosis.add(
                Fault::LostPackets,
                format!("Lost on the way from {from}, to {to}: {}.", lost.join(", ")),
            );
        }
    }
}
