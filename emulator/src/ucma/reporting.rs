//! Writing an event as the program reads it, with what the peer sent.

use rdma_cep::mad::{IpCmHeader, Kind, Mad, Message};
use zerocopy::{FromZeros, IntoBytes};

use super::abi::response::{self, EventKind, UdParam, fill};
use super::abi::{ConnParam, qp_type};
use super::host::Host;
use super::id::Id;
use super::{Cm, Milestone, queries};
use crate::abi::protocol::ChannelKey;
use crate::refusal::{Result, refusal};

impl<H: Host> Cm<'_, H> {
    pub(super) fn take_event(&mut self, channel: ChannelKey) -> Result<Vec<u8>> {
        let queued = self.events.pop(channel).ok_or_else(|| refusal!(AGAIN, "no event waits"))?;
        let owner = self.id(queued.owner);
        owner.events_taken = owner.events_taken.wrapping_add(1);
        let mut event = response::Event::new_zeroed();
        (event.uid, event.id) = (owner.uid, queued.subject);
        (event.kind, event.status) = (queued.kind as u32, queued.status);
        self.publish(queued.owner, &[]);
        match queued.kind {
            EventKind::MulticastJoin => {
                let param;
                (event.uid, param) = self.report_join(queued.subject);
                fill(&mut event.param, param.as_bytes());
            }
            EventKind::User | EventKind::Internal => {
                _ = fill(&mut event.param, queued.argument.as_bytes())
            }
            kind => {
                self.id(queued.subject).is_hidden = false;
                let subject = self.id(queued.subject).clone();
                if let Some(message) = self.message_of(&subject, kind) {
                    event.ece =
                        message.ece().map_or([0; 2], |ece| [ece.vendor().get(), ece.options()]);
                    fill(&mut event.param, &self.param(&subject, &message));
                }
                self.publish(queued.subject, queries::after(kind));
                if self.host.has_faults() {
                    self.note_milestone(Milestone::Taken(kind, queued.status), queued.subject);
                }
            }
        }
        Ok(event.as_bytes().to_vec())
    }

    /// The peer's message that an event passes on.
    fn message_of(&mut self, id: &Id, event: EventKind) -> Option<Mad> {
        let kind = match (event, id.is_datagram()) {
            (EventKind::Request, false) => Kind::Req,
            (EventKind::Request, true) => Kind::SidrReq,
            (EventKind::Response, _) => Kind::Rep,
            (EventKind::Rejected, _) => Kind::Rej,
            (EventKind::Established | EventKind::Unreachable, true) => Kind::SidrRep,
            _ => return None,
        };
        let (adapter, cid) = id.cep()?;
        self.host.manager(adapter).1.received(cid, kind).ok()?.copied()
    }

    fn param(&mut self, id: &Id, message: &Mad) -> Vec<u8> {
        let has_header = message.requested_service().is_some() && !id.is_ib();
        let pdata = &message.pdata()[if has_header { IpCmHeader::LEN } else { 0 }..];
        if id.is_datagram() {
            let mut param = UdParam::new_zeroed();
            param.private_data_len = fill(&mut param.private_data, pdata) as u8;
            if let (Message::SidrRep(rep), Some(path), Some(place)) =
                (message.message(), id.path, id.place)
                && rep.status().get() == 0
            {
                (param.qp_num, param.qkey) = (rep.qpn().get(), rep.qkey().get());
                param.ah_attr = self.address_vector(place, &path.path());
            }
            return param.as_bytes().to_vec();
        }
        let mut param = ConnParam::new_zeroed();
        param.private_data_len = fill(&mut param.private_data, pdata) as u8;
        // The depths are as our side needs them, so the peer's two change places.
        match message.message() {
            Message::Req(req) => {
                param.qp_num = req.local_qpn().get();
                param.responder_resources = req.initiator_depth();
                param.initiator_depth = req.responder_resources();
                param.retry_count = req.retry_count().get();
                param.rnr_retry_count = req.rnr_retry_count().get();
                param.flow_control = req.flow_control().into();
                param.srq = req.srq().into();
            }
            Message::Rep(rep) => {
                let is_xrc = id.qp_type == qp_type::XRC_INITIATOR;
                param.qp_num = if is_xrc { rep.xrc_qpn() } else { rep.local_qpn() }.get();
                param.responder_resources = rep.initiator_depth();
                param.initiator_depth = rep.responder_resources();
                param.rnr_retry_count = rep.rnr_retry_count().get();
                param.flow_control = rep.flow_control().into();
                param.srq = rep.srq().into();
            }
            _ => {}
        }
        param.as_bytes().to_vec()
    }
}
