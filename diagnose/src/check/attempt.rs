//! One connection of a case, and the messages that it can send.

use rdma_cep::mad::{CommId, Dreq, Mad, Qpn, Rej, RejSubject, RejectReason, Req, Rtu};

/// A QPN for a connection that has no QP. A fixed one would be taken for stale after a crash.
pub fn random_qpn() -> Qpn {
    qpn_from(&mut fastrand::Rng::new())
}

pub(super) fn qpn_from(random: &mut fastrand::Rng) -> Qpn {
    Qpn::masked(random.u32(0x100..0x80_0000))
}

#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub(super) req: Mad,
    pub(super) peer_id: CommId,
    pub(super) peer_qpn: Qpn,
}

impl Attempt {
    pub(super) fn id(&self) -> CommId {
        self.req.local_comm_id()
    }

    pub(super) fn fields(&mut self) -> &mut Req {
        self.req.get_mut().expect("an attempt begins with a REQ")
    }

    pub(super) fn rtu(&self) -> Mad {
        Mad::new(
            self.req.tid(),
            Rtu::default().set_local_comm_id(self.id()).set_remote_comm_id(self.peer_id),
        )
    }

    pub(super) fn dreq(&self) -> Mad {
        let mut dreq = Dreq::default();
        dreq.set_local_comm_id(self.id())
            .set_remote_comm_id(self.peer_id)
            .set_remote_qpn(self.peer_qpn);
        Mad::new(!self.req.tid(), &dreq)
    }

    /// The REJ of a peer that gives up without knowing the listener's comm ID.
    pub(super) fn withdrawal(mut self) -> Mad {
        let mut rej = Rej::default();
        rej.set_local_comm_id(self.id())
            .set_subject(RejSubject::OTHER)
            .set_reason(RejectReason::TIMEOUT);
        let guid = self.fields().local_ca_guid().get().to_be_bytes();
        Mad::new(self.req.tid(), rej.set_ari(&guid).expect("a GUID fits the ARI"))
    }
}
