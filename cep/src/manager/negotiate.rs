//! What a connection's REQ and REP mean for our QP.

use rdma_mad::{Kind, Lid, Mad, Path, Payload, Rep, Req};

use super::Manager;
use super::endpoint::Endpoint;
use crate::machine::Role;
use crate::pdata::Depths;
use crate::qp::Negotiated;
use crate::target::ROCE_HOP_LIMIT;

impl Manager {
    /// The connection's REQ, whichever side sent it.
    #[inline]
    pub(super) fn req(&self, endpoint: &Endpoint) -> Option<&Req> {
        self.either_way(endpoint)
    }

    /// The connection's REP, whichever side sent it.
    #[inline]
    pub(super) fn rep(&self, endpoint: &Endpoint) -> Option<&Rep> {
        self.either_way(endpoint)
    }

    #[inline]
    fn either_way<P: Payload>(&self, endpoint: &Endpoint) -> Option<&P> {
        self.store.newest(endpoint.history, |_, kind: Kind| kind == P::KIND).and_then(Mad::get)
    }

    /// The depths that a REP grants: what we want, lowered to what the REQ allows.
    #[inline]
    pub(super) fn granted_depths(
        &self,
        req: &Req,
        initiator: Option<u8>,
        responder: Option<u8>,
    ) -> Depths {
        let default = self.config.read_depth;
        Depths {
            initiator_depth: initiator.unwrap_or(default).min(req.responder_resources()),
            responder_resources: responder.unwrap_or(default).min(req.initiator_depth()),
        }
    }

    /// The depths as they stand: the REP's once there is one, and before that the peer's offer.
    #[inline]
    pub(super) fn depths(&self, endpoint: &Endpoint) -> Depths {
        let ours = match (endpoint.machine.role(), self.rep(endpoint)) {
            (Role::Active, rep) => {
                rep.map(|rep| (rep.responder_resources(), rep.initiator_depth()))
            }
            (_, Some(rep)) => Some((rep.initiator_depth(), rep.responder_resources())),
            (_, None) => {
                self.req(endpoint).map(|req| (req.responder_resources(), req.initiator_depth()))
            }
        };
        let (initiator_depth, responder_resources) = ours.unwrap_or_default();
        Depths { initiator_depth, responder_resources }
    }

    /// On the active side before the REP, only what INIT needs is right.
    pub(super) fn negotiated(&self, endpoint: &Endpoint) -> Option<Negotiated> {
        let (req, rep) = (self.req(endpoint)?, self.rep(endpoint));
        let active = endpoint.machine.role() == Role::Active;
        let migrated = endpoint.failover.as_ref().and_then(|failover| failover.primary);
        let mut path = migrated.unwrap_or_else(|| primary_path(endpoint, req));
        let ack_timeout = self.ack_timeout(endpoint);
        let peers_rep = rep.filter(|_| active);
        Some(Negotiated {
            qp_type: req.qp_type()?,
            active,
            pkey: req.pkey(),
            path: *path.set_ack_timeout(ack_timeout),
            alternate_path: endpoint.alternate_path().map(|mut path| {
                *path.set_ack_timeout(if active { ack_timeout } else { path.ack_timeout() })
            }),
            mtu: req.mtu(),
            remote_qpn: endpoint.remote_qpn,
            // A message's starting PSN is the one that its sender expects to receive.
            receive_psn: endpoint.local_psn,
            send_psn: peers_rep.map_or(req.starting_psn(), Rep::starting_psn),
            depths: match (rep, active) {
                (Some(_), _) => self.depths(endpoint),
                (None, false) => self.granted_depths(req, None, None),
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

fn primary_path(endpoint: &Endpoint, req: &Req) -> Path {
    let (route, mut path) = (&endpoint.route, req.primary_path());
    if endpoint.machine.role() == Role::Passive {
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
