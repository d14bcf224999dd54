//! What a connection's REQ and REP mean for our QP.

use rdma_mad::{Lid, Mad, Path, Payload, QpType, Rep, Req};

use super::Manager;
use super::cep::Cep;
use super::table::Which;
use crate::machine::Role;
use crate::pdata::Depths;
use crate::qp::Negotiated;
use crate::target::ROCE_HOP_LIMIT;

impl Manager {
    /// The connection's REQ, whichever side sent it.
    #[inline]
    pub(super) fn req(&self, cep: &Cep) -> Option<&Req> {
        self.either_way(cep)
    }

    /// The connection's REP, whichever side sent it.
    #[inline]
    pub(super) fn rep(&self, cep: &Cep) -> Option<&Rep> {
        self.either_way(cep)
    }

    #[inline]
    fn either_way<P: Payload>(&self, cep: &Cep) -> Option<&P> {
        self.store.newest(cep.history, Which::either_way(&[P::KIND])).and_then(Mad::get)
    }

    #[inline]
    pub(super) fn is_xrc(&self, cep: &Cep) -> bool {
        self.req(cep).is_some_and(|req| req.qp_type() == Some(QpType::Xrc))
    }

    /// The depths that a REP grants: what we want, lowered to what the REQ allows.
    #[inline]
    pub(super) fn granted_depths(
        &self,
        offered: Depths,
        initiator: Option<u8>,
        responder: Option<u8>,
    ) -> Depths {
        let default = self.config.read_depth;
        Depths {
            initiator_depth: initiator.unwrap_or(default).min(offered.initiator_depth),
            responder_resources: responder.unwrap_or(default).min(offered.responder_resources),
        }
    }

    /// On the active side before the REP, only what INIT needs is right.
    pub(super) fn negotiated(&self, cep: &Cep) -> Option<Negotiated> {
        let (req, rep) = (self.req(cep)?, self.rep(cep));
        let active = cep.machine.role() == Role::Active;
        let migrated = cep.failover.as_ref().and_then(|failover| failover.primary);
        let mut path = migrated.unwrap_or_else(|| primary_path(cep, req));
        let ack_timeout = cep.ack_timeout;
        let peers_rep = rep.filter(|_| active);
        Some(Negotiated {
            qp_type: req.qp_type()?,
            active,
            pkey: req.pkey(),
            path: *path.set_ack_timeout(ack_timeout),
            alternate_path: cep.alternate_path().map(|mut path| {
                *path.set_ack_timeout(if active { ack_timeout } else { path.ack_timeout() })
            }),
            mtu: req.mtu(),
            remote_qpn: cep.remote_qpn,
            // A message's starting PSN is the one that its sender expects to receive.
            receive_psn: cep.local_psn,
            send_psn: peers_rep.map_or(req.starting_psn(), Rep::starting_psn),
            depths: match (rep, active) {
                (Some(_), _) => cep.depths,
                (None, false) => self.granted_depths(cep.depths, None, None),
                (None, true) => Depths {
                    initiator_depth: req.initiator_depth(),
                    responder_resources: req.responder_resources(),
                },
            },
            min_rnr_timer: self.config.min_rnr_timer,
            retry_count: req.retry_count(),
            rnr_retry_count: peers_rep.map_or(req.rnr_retry_count(), Rep::rnr_retry_count),
        })
    }
}

fn primary_path(cep: &Cep, req: &Req) -> Path {
    let (route, mut path) = (&cep.route, req.primary_path());
    if cep.machine.role() == Role::Passive {
        path = path.reversed();
    }
    if route.is_roce() {
        // The data goes where the REQ came from, never to an address named inside it.
        path.set_local_gid(route.local_gid)
            .set_remote_gid(route.remote_gid)
            .set_hop_limit(ROCE_HOP_LIMIT);
    }
    if route.is_roce() || path.remote_lid() == Lid::PERMISSIVE {
        path.set_local_lid(route.local_lid).set_remote_lid(route.remote_lid);
    }
    path
}
