//! What is known of one connection or look-up.

use alloc::boxed::Box;

use rdma_mad::sa::PathRecord;
use rdma_mad::{CommId, Guid, Kind, Mad, Mtu, Path, Psn, Qpn, RetryCount, Route, TimeExponent};

use super::history::History;
use super::machine::Machine;
use super::peer_address::PeerAddress;
use crate::values::pdata::Depths;
use crate::{Config, DisconnectReason, Instant, Target};

/// What all the CEPs of one manager have in common.
pub(crate) struct Settings {
    pub(crate) config: Config,
    /// That of the config, or else a random one.
    pub(crate) ca_guid: Guid,
}

/// A connection endpoint: one side of a connection or of a look-up.
pub(crate) struct Cep {
    pub(crate) machine: Machine,
    pub(crate) route: Route,
    pub(crate) history: History,
    pub(crate) local_id: CommId,
    pub(crate) local_qpn: Qpn,
    /// The first PSN that our QP expects.
    pub(crate) local_psn: Psn,
    pub(crate) remote_id: CommId,
    pub(crate) remote_qpn: Qpn,
    pub(crate) remote_guid: Guid,
    /// Those agreed, once there is a REP. Before that, the passive side has the peer's offer.
    pub(crate) depths: Depths,
    /// That of our QP. An XRC initiator has one that its REQ does not carry.
    pub(crate) retry_count: RetryCount,
    /// Whether a REP has been sent or received.
    pub(crate) has_rep: bool,
    /// A stale connection has it before it ends, and any other from its end on.
    pub(crate) disconnect_reason: Option<DisconnectReason>,
    pub(crate) times: Times,
    /// Most connections never have an alternate path, and so do not pay for the room.
    pub(crate) alternate: Option<Box<AlternatePaths>>,
    /// While a request that names its peer by GID is unanswered.
    pub(crate) search: Option<Box<PathSearch>>,
}

pub(crate) struct PathSearch {
    pub(crate) wanted: PathRecord,
    /// The largest path MTU that the application wants.
    pub(crate) mtu: Option<Mtu>,
    /// The path that the request takes, once it has one.
    pub(crate) found: Option<PathRecord>,
}

/// The times that the connection's timer is set from.
pub(crate) struct Times {
    /// How long the peer may take to answer us.
    pub(crate) our_timeout: TimeExponent,
    /// How long the peer waits for us before it repeats itself.
    pub(crate) peers_timeout: TimeExponent,
    /// Known only to the active side.
    pub(crate) packet_life: TimeExponent,
    /// That of our QP, which is also the length of timewait.
    pub(crate) ack_timeout: TimeExponent,
    pub(crate) ack_timeout_is_callers: bool,
    /// When the wait for the current answer ends, whatever the retries and MRAs.
    pub(crate) deadline: Instant,
    pub(crate) deadline_is_callers: bool,
    /// When the awaited message was first sent.
    pub(crate) sent_at: Instant,
    pub(crate) copies: Copies,
}

/// How often the awaited message has left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copies {
    /// Once, so that its answer can be timed.
    One,
    /// So many early repeats have followed, which may be none, and the timer is set for another.
    Early(u8),
    /// Nothing is awaited, or only the protocol's own repeats are left.
    Untimed,
}

#[derive(Default)]
pub(crate) struct AlternatePaths {
    /// The path to fail over to.
    pub(crate) loaded: Option<Path>,
    /// The path since a migration, in place of the REQ's.
    pub(crate) migrated_to: Option<Path>,
    /// The peer's address before that migration. The peer may not have migrated yet.
    pub(crate) former_peer: Option<PeerAddress>,
    /// How many LAPs we have sent.
    pub(crate) proposals: u32,
    /// The TIDs of the peer's LAPs before its newest, to know a late copy of one.
    pub(crate) earlier_tids: [Option<u64>; 4],
}

impl Cep {
    pub(crate) fn new(
        machine: Machine,
        route: &Route,
        local_id: CommId,
        local_psn: Psn,
        config: &Config,
    ) -> Self {
        Self {
            machine,
            route: *route,
            history: History::default(),
            local_id,
            local_qpn: Qpn::default(),
            local_psn,
            remote_id: CommId::UNKNOWN,
            remote_qpn: Qpn::default(),
            remote_guid: Guid::default(),
            depths: Depths::default(),
            retry_count: RetryCount::default(),
            has_rep: false,
            disconnect_reason: None,
            times: Times {
                our_timeout: config.response_timeout,
                peers_timeout: config.response_timeout,
                packet_life: TimeExponent::default(),
                ack_timeout: TimeExponent::default(),
                ack_timeout_is_callers: false,
                deadline: Instant::ORIGIN,
                deadline_is_callers: false,
                sent_at: Instant::ORIGIN,
                copies: Copies::Untimed,
            },
            alternate: None,
            search: None,
        }
    }

    /// If `target` is a GID, `request` will wait for its path.
    #[inline]
    pub(crate) fn note_target(&mut self, target: &Target, request: &Mad, mtu: Option<Mtu>) {
        if target.needs_path() {
            let Route { local_gid, remote_gid, pkey, traffic_class, .. } = self.route;
            let mut wanted = PathRecord::between(local_gid, remote_gid, pkey);
            wanted.set_service_id(request.requested_service().unwrap_or_default());
            wanted.set_traffic_class(traffic_class);
            self.search = Some(Box::new(PathSearch { wanted, mtu, found: None }));
        }
    }

    #[inline]
    pub(crate) fn awaits_path(&self) -> bool {
        self.search.as_ref().is_some_and(|search| search.found.is_none())
    }

    /// The route that answers a packet: back the way it came, in the connection's class and partition.
    #[inline]
    pub(crate) fn route_back(&self, came_by: &Route) -> Route {
        let mut route = *came_by;
        route.traffic_class = self.route.traffic_class;
        route.flow_label = self.route.flow_label;
        route.service_level = self.route.service_level;
        route.pkey = self.route.pkey;
        route
    }

    /// Whether a message that names our comm ID names the peer's rightly too. While that is
    /// unknown, only the answers to a request can be meant for us. The TID plays no part.
    pub(crate) fn is_named_by(&self, mad: &Mad) -> bool {
        match self.remote_id {
            CommId::UNKNOWN => {
                matches!(mad.kind(), Kind::Rep | Kind::Rej | Kind::Mra | Kind::SidrRep)
            }
            known => known == mad.local_comm_id(),
        }
    }
}
