//! What a connection's REQ and REP mean for our QP.

use rdma_mad::{
    Failover, Gid, Guid, Lid, Mad, PKey, Path, QpType, RejectReason, Rep, Req, Route, TimeExponent,
};

use super::history::MessageStore;
use super::machine::Role;
use super::record::Cep;
use crate::values::pdata::Depths;
use crate::values::qp::Negotiated;
use crate::values::target::ROCE_HOP_LIMIT;
use crate::{AcceptParams, Config, ConnectParams, Target};

/// Whether a REQ that came by `route` can be served at all.
pub(crate) fn check_req(route: &Route, req: &Req) -> Result<(), RejectReason> {
    // Older InfiniBand hosts send every MAD in the default partition, whatever the connection's.
    let vouched_for = !route.is_roce() && route.pkey.same_partition(PKey::DEFAULT);
    if let Some(reason) = route.refusal {
        Err(reason)
    } else if req.qp_type().is_none() {
        Err(RejectReason::INVALID_TRANSPORT_TYPE)
    } else if !req.pkey().same_partition(route.pkey) && !vouched_for {
        Err(RejectReason::INVALID_GID)
    } else if route.is_roce() && req.alternate_path().is_some() {
        Err(RejectReason::INVALID_ALT_GID)
    } else if req.mtu().bytes().is_none() || route.max_mtu.is_some_and(|max| req.mtu() > max) {
        Err(RejectReason::INVALID_MTU)
    } else {
        Ok(())
    }
}

/// The route of every message of a connection whose request took `route`: as in Linux, a REQ's path
/// gives the class. On a lossless fabric, any other would take the lossy queue.
#[inline]
pub(crate) fn route_of(route: &Route, request: &Mad) -> Route {
    let Some(req) = request.get::<Req>() else { return *route };
    let mut own = route.in_class_of(&req.primary_path());
    if !route.is_roce() {
        own.pkey = req.pkey();
        if is_routed(&req.primary_path()) {
            own.service_level = route.service_level;
        }
    }
    own
}

/// Whether a REQ's path begins in another subnet, whose LIDs and service levels mean nothing here.
fn is_routed(path: &Path) -> bool {
    !path.subnet_local() && path.local_lid() == Lid::PERMISSIVE
}

/// The GUID of a request's sender. A SIDR_REQ has none, and its stand-in keeps the request IDs of
/// look-ups apart from the comm IDs of connections.
pub(crate) fn requester_guid(request: &Mad) -> Guid {
    request.get().map_or(Guid::new(u64::MAX), Req::local_ca_guid)
}

impl Cep {
    /// Notes what we offer in our REQ.
    pub(crate) fn note_connect(&mut self, target: &Target, params: &ConnectParams<'_>) {
        (self.local_qpn, self.retry_count) = (params.qpn, params.retry_count);
        self.local_psn = params.psn.unwrap_or(self.local_psn);
        self.note_packet_life(params.packet_life.unwrap_or(target.packet_life));
        if let Some(timeout) = params.ack_timeout {
            (self.times.ack_timeout, self.times.ack_timeout_is_callers) = (timeout, true);
        }
        self.load_path(params.alternate_path);
    }

    pub(crate) fn note_packet_life(&mut self, life: TimeExponent) {
        self.times.packet_life = life;
        if !self.times.ack_timeout_is_callers {
            self.times.ack_timeout = life.doubled();
        }
    }

    /// Notes what the peer offers in its REQ or SIDR_REQ.
    pub(crate) fn note_request(&mut self, request: &Mad) {
        (self.remote_id, self.remote_guid) = (request.local_comm_id(), requester_guid(request));
        let Some(req) = request.get::<Req>() else { return };
        (self.remote_qpn, self.retry_count) = (req.local_qpn(), req.retry_count());
        self.depths = Depths::facing(req.initiator_depth(), req.responder_resources());
        self.times.our_timeout = req.local_response_timeout();
        self.times.peers_timeout = req.remote_response_timeout();
        // To a QP, 0 would mean that it waits for ever.
        self.times.ack_timeout = req.primary_path().ack_timeout().max(TimeExponent::masked(1));
        self.load_path(req.alternate_path().map(Path::reversed));
    }

    /// The depths that our REP grants: those that we want, lowered to what the REQ allows.
    pub(crate) fn granted_depths(&self, params: &AcceptParams<'_>, config: &Config) -> Depths {
        let wanted = Depths {
            initiator_depth: params.initiator_depth.unwrap_or(config.read_depth),
            responder_resources: params.responder_resources.unwrap_or(config.read_depth),
        };
        let is_given = params.initiator_depth.and(params.responder_resources).is_some();
        if is_given && !config.lowers_read_depths { wanted } else { wanted.within(self.depths) }
    }

    /// Notes what we grant in our REP.
    pub(crate) fn note_accept(&mut self, params: &AcceptParams<'_>, depths: Depths) {
        (self.local_qpn, self.depths, self.has_rep) = (params.qpn, depths, true);
        self.local_psn = params.psn.unwrap_or(self.local_psn);
        if params.failover != Failover::ACCEPTED {
            self.load_path(None);
        }
    }

    /// Notes what the peer grants in its REP to our `req`.
    pub(crate) fn note_reply(&mut self, req: &Req, rep: &Rep, config: &Config) {
        (self.remote_id, self.remote_guid) = (rep.local_comm_id(), rep.local_ca_guid());
        self.remote_qpn = if is_xrc(req) { rep.xrc_qpn() } else { rep.local_qpn() };
        self.depths = Depths::facing(rep.initiator_depth(), rep.responder_resources());
        if config.lowers_read_depths {
            // Our users' hardware has only what it offered.
            self.depths = self.depths.within(offered_depths(req));
        }
        self.has_rep = true;
        if !self.times.ack_timeout_is_callers {
            self.times.ack_timeout = self.times.ack_timeout.plus(rep.target_ack_delay());
        }
        if rep.failover() != Failover::ACCEPTED {
            self.load_path(None);
        }
    }

    /// `None` for a look-up. On the active side before the REP, only what INIT needs is right.
    pub(crate) fn negotiated(
        &self,
        messages: &MessageStore,
        config: &Config,
    ) -> Option<Negotiated> {
        let req = messages.either_way::<Req>(&self.history)?;
        let active = self.machine.role() == Role::Active;
        let peers_rep = messages.either_way::<Rep>(&self.history).filter(|_| active);
        let migrated = self.alternate.as_ref().and_then(|paths| paths.migrated_to);
        let ack_timeout = self.times.ack_timeout;
        Some(Negotiated {
            qp_type: req.qp_type()?,
            active,
            pkey: req.pkey(),
            path: *migrated.unwrap_or_else(|| self.primary_path(req)).set_ack_timeout(ack_timeout),
            // The timeout in a path that we sent is for the peer's QP, not for ours.
            alternate_path: self.alternate_path().map(|mut path| {
                *path.set_ack_timeout(if active { ack_timeout } else { path.ack_timeout() })
            }),
            mtu: req.mtu(),
            remote_qpn: self.remote_qpn,
            // A message's starting PSN is the one that its sender expects to receive.
            receive_psn: self.local_psn,
            send_psn: peers_rep.map_or(req.starting_psn(), Rep::starting_psn),
            depths: match (self.has_rep, active) {
                (true, _) => self.depths,
                (false, true) => offered_depths(req),
                (false, false) => self.granted_depths(&AcceptParams::new(self.local_qpn), config),
            },
            min_rnr_timer: config.min_rnr_timer,
            retry_count: self.retry_count,
            rnr_retry_count: peers_rep.map_or(req.rnr_retry_count(), Rep::rnr_retry_count),
        })
    }

    fn primary_path(&self, req: &Req) -> Path {
        let (route, mut path) = (&self.route, req.primary_path());
        if self.machine.role() == Role::Passive {
            path = path.reversed();
            // As in Linux, the packet decides whether the data has a global route header.
            path.set_hop_limit(if route.remote_gid == Gid::NONE {
                0
            } else {
                route.hop_limit.max(1)
            });
        }
        if route.is_roce() {
            // The data goes where the REQ came from, never to an address named inside it.
            path.set_local_gid(route.local_gid)
                .set_remote_gid(route.remote_gid)
                .set_hop_limit(ROCE_HOP_LIMIT);
        }
        if !route.is_roce() && is_routed(&req.primary_path()) {
            path.set_service_level(route.service_level);
        }
        // The data goes to the REQ's LID, if it names one, even where the packet came from another.
        if route.is_roce() || [Lid::NONE, Lid::PERMISSIVE].contains(&path.remote_lid()) {
            path.set_local_lid(route.local_lid).set_remote_lid(route.remote_lid);
        }
        path
    }
}

pub(crate) fn is_xrc(req: &Req) -> bool {
    req.qp_type() == Some(QpType::Xrc)
}

/// The depths of a REQ, from its sender's point of view.
fn offered_depths(req: &Req) -> Depths {
    Depths {
        initiator_depth: req.initiator_depth(),
        responder_resources: req.responder_resources(),
    }
}
