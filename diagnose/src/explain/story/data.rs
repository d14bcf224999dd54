//! A story's data packets.

use rdma_cep::mad::CommId;

use super::{Gist, Story, offered_qpn};
use crate::capture::{Data, Item};
use crate::explain::finding::Finding;
use crate::explain::side::Side;
use crate::explain::traffic::{Agreed, Moment};
use crate::explain::unannounced::Pair;

/// A REQ has its path's traffic class before this byte.
const NEEDED_OF_REQ: usize = 120;

impl Story {
    /// The story of two QPs whose handshake is not in the capture.
    pub(in crate::explain) fn of_pair(number: usize, pair: Pair, sees_answers: bool) -> Self {
        let mut story = Self::blank(number, pair.ends, CommId::UNKNOWN);
        let own = pair.qpns.0.map_or(String::new(), |qpn| format!("from QPN {qpn} "));
        story.push(
            pair.first,
            Side::Active,
            None,
            Gist::None,
            format!("{own}to QPN {}", pair.qpns.1),
        );
        (story.data_packets, story.has_both_ways) =
            (pair.traffic.packets.iter().sum(), sees_answers);
        story.traffic = Some(pair.traffic.into());
        story
    }

    /// What was agreed for the requests of one side. A starting PSN is what its sender will receive.
    pub(in crate::explain) fn agreed(&self, from: Side) -> Option<Agreed> {
        let req = self.req().filter(|_| self.cut_to.is_none_or(|len| len >= NEEDED_OF_REQ))?;
        let rep = self.reply.as_deref()?;
        let offers = [
            (req.local_qpn(), req.starting_psn(), req.responder_resources(), req.rnr_retry_count()),
            (
                offered_qpn(rep),
                rep.starting_psn(),
                rep.responder_resources(),
                rep.rnr_retry_count(),
            ),
        ];
        let (qpn, psn, reads, rnr_retry_count) = offers[!from];
        Some(Agreed {
            qpn,
            psn,
            own_psn: offers[from].1,
            mtu: req.mtu().bytes(),
            traffic_class: req.primary_path().traffic_class(),
            pkey: req.pkey(),
            qp_type: req.qp_type(),
            reads,
            retry_count: req.retry_count(),
            rnr_retry_count,
        })
    }

    pub(in crate::explain) fn has_data_from(&self, side: Side) -> bool {
        self.traffic.as_ref().is_some_and(|traffic| traffic.has_begun(side))
    }

    /// Gives `false` if the handshake is not known well enough to follow the data here.
    pub(in crate::explain) fn add_data(
        &mut self,
        item: &Item<'_>,
        data: &Data<'_>,
        from: Side,
    ) -> bool {
        self.data_packets += 1;
        if self.data_packets == 1 {
            self.push(Moment::of(item), from, None, Gist::None, "the first packet".into());
        }
        self.network.note_frame(item, from);
        let Some(agreed) = self.agreed(from) else { return false };
        let is_closing = self.ended_at.is_some_and(|time| item.time.is_none_or(|now| time <= now));
        self.traffic.get_or_insert_default().take(
            Moment::of(item),
            data,
            from,
            Some(&agreed),
            is_closing,
        );
        true
    }

    pub(in crate::explain) fn data_findings(&self) -> Vec<Finding> {
        let findings = self
            .traffic
            .as_ref()
            .map(|it| it.findings(|side| self.agreed(side), self.has_both_ways));
        findings.unwrap_or_default()
    }
}
