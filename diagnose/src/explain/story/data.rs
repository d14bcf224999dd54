//! A story's data packets.

use rdma_cep::mad::QpType;

use super::{Gist, Story, offered_qpn};
use crate::capture::{Data, Item};
use crate::explain::finding::Finding;
use crate::explain::traffic::{self, Agreed, Traffic};

#[derive(Default)]
pub(super) struct DataStory {
    /// The requests of the passive side, and of the active one.
    traffic: [Traffic; 2],
    /// Whether each of those has sent its first SEND, and whether the active side's was NVMe's Connect.
    has_sent: [bool; 2],
    awaits_nvme: bool,
    refusal: Option<Finding>,
}

impl Story {
    /// What was agreed for the requests of one side. A starting PSN is what its sender will receive.
    pub(in crate::explain) fn agreed(&self, from_active: bool) -> Option<Agreed> {
        let (req, rep) = (self.req()?, self.reply.as_deref()?);
        let offers =
            [(req.local_qpn(), req.starting_psn()), (offered_qpn(rep), rep.starting_psn())];
        let ((qpn, psn), (_, own_psn)) =
            (offers[usize::from(from_active)], offers[usize::from(!from_active)]);
        let (mtu, traffic_class) = (req.mtu().bytes(), req.primary_path().traffic_class());
        Some(Agreed {
            qpn,
            psn,
            own_psn,
            mtu,
            traffic_class,
            is_reliable: req.qp_type() != Some(QpType::Uc),
        })
    }

    pub(in crate::explain) fn has_data_from(&self, active: bool) -> bool {
        self.data.as_ref().is_some_and(|data| data.traffic[usize::from(active)].has_begun())
    }

    pub(in crate::explain) fn add_data(
        &mut self,
        item: &Item<'_>,
        data: &Data<'_>,
        from_active: bool,
    ) {
        self.data_packets += 1;
        if self.data_packets == 1 {
            self.push(item, from_active, None, Gist::None, "the first packet".into());
        }
        let Some(agreed) = self.agreed(from_active) else { return };
        let (story, side) = (self.data.get_or_insert_default(), usize::from(from_active));
        if traffic::is_response(data) {
            return story.traffic[1 - side].response(item.number, data);
        }
        story.traffic[side].request(item.number, data, &agreed);
        if traffic::is_send(data) && !std::mem::replace(&mut story.has_sent[side], true) {
            if from_active {
                story.awaits_nvme = traffic::is_nvme_connect(data);
            } else if story.awaits_nvme {
                story.refusal = traffic::nvme_refusal(item.number, data);
            }
        }
    }

    pub(in crate::explain) fn data_findings(&self) -> Vec<Finding> {
        let Some(story) = &self.data else { return Vec::new() };
        let of_side = |(from_active, side)| {
            let agreed = self.agreed(from_active)?;
            Some(story.traffic[usize::from(from_active)].findings(
                side,
                &agreed,
                self.seen_side().is_none(),
            ))
        };
        let sides = [(true, "active"), (false, "passive")].into_iter().filter_map(of_side);
        sides.flatten().chain(story.refusal.clone()).collect()
    }
}
