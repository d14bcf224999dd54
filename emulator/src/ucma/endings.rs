//! The messages with which the two ends of a connection would end it, for a fault to deliver.

use rdma_cep::mad::{Dreq, Kind, Mad, Rej, RejSubject, RejectReason, Req};
use rdma_cep::{QpStage, Qpn, State};

use super::abi::IdKey;
use super::host::Host;
use super::{Cm, Entry};

impl<H: Host> Cm<'_, H> {
    /// The ID whose connection has the QP `qpn` at either end.
    pub(crate) fn connection_of(&mut self, qpn: Qpn) -> Option<Entry> {
        let keys: Vec<_> = self.by_cid.values().copied().collect();
        let mut keys = keys.into_iter().rev();
        let key =
            keys.find(|&key| self.ids[&key].qpn == Some(qpn) || self.remote_qpn(key) == Some(qpn))?;
        Some(self.entry(key))
    }

    fn remote_qpn(&mut self, key: IdKey) -> Option<Qpn> {
        let (_, manager, cid) = self.cep(key).ok()?;
        manager.qp_attrs(cid, QpStage::ReadyToReceive).ok()?.dest_qp_num
    }

    /// What the peer would send to end an ID's connection, and what the ID would send to the peer.
    pub(crate) fn endings(&mut self, key: IdKey) -> Option<(Mad, Option<Mad>)> {
        let (own_qpn, remote_qpn) = (self.ids.get(&key)?.qpn, self.remote_qpn(key));
        let (_, manager, cid) = self.cep(key).ok()?;
        let received = |kind| manager.received(cid, kind).ok().flatten();
        if manager.state(cid) != Ok(State::Established) {
            if !matches!(manager.state(cid), Ok(State::ReqReceived | State::RepSent)) {
                return None;
            }
            // A client that gives up says so with a timeout, and names itself by its GUID.
            let (request, mut rej) = (received(Kind::Req)?, Rej::default());
            rej.set_local_comm_id(request.local_comm_id())
                .set_subject(RejSubject::OTHER)
                .set_reason(RejectReason::TIMEOUT);
            rej.set_ari(&request.get::<Req>()?.local_ca_guid().get().to_be_bytes()).ok()?;
            return Some((Mad::new(request.tid(), &rej), None));
        }
        let last = received(Kind::Rep).or(received(Kind::Rtu))?;
        let dreq = |from, to, qpn| {
            Mad::new(
                !last.tid(),
                Dreq::default().set_local_comm_id(from).set_remote_comm_id(to).set_remote_qpn(qpn),
            )
        };
        let (theirs, ours) = (last.local_comm_id(), last.remote_comm_id());
        Some((dreq(theirs, ours, own_qpn?), Some(dreq(ours, theirs, remote_qpn?))))
    }
}
