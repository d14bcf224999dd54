//! One `rdma_cm_id`.

use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{Gid, PKey, QKey, Route};
use rdma_cep::{Cid, Instant, Qpn};

use super::abi::address::Address;
use super::abi::{IdKey, Space, qp_type};
use super::host::{Adapter, AdapterKey, Mac};
use crate::abi::protocol::ChannelKey;
use crate::refusal::{Result, refusal, require};

/// How far an ID has come. From `Connecting` on, its CEP has the details.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Idle,
    Bound,
    Listening,
    /// It waits for a neighbour to answer ARP or neighbour discovery.
    ResolvingAddress {
        due: Instant,
    },
    AddressResolved,
    FindingPath,
    RouteResolved,
    /// We began it.
    Connecting,
    /// The peer began it.
    Requested,
    /// Its adapter has gone, and it can only be destroyed.
    Removed,
}

impl Stage {
    /// Its name in `cepctl status`.
    pub fn is_listening(self) -> bool {
        self == Self::Listening
    }

    /// The nearest of Linux's own states, by the numbers that `rdma resource` knows.
    pub fn linux_state(self) -> u8 {
        match self {
            Self::Idle => 0,
            Self::ResolvingAddress { .. } => 1,
            Self::AddressResolved => 2,
            Self::FindingPath => 3,
            Self::RouteResolved => 4,
            Self::Connecting | Self::Requested => 5,
            Self::Bound => 7,
            Self::Listening => 8,
            Self::Removed => 9,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Bound => "bound",
            Self::Listening => "listening",
            Self::ResolvingAddress { .. } => "resolving_address",
            Self::Removed => "removed",
            Self::AddressResolved => "address_resolved",
            Self::FindingPath => "finding_path",
            Self::RouteResolved => "route_resolved",
            Self::Connecting | Self::Requested => "connecting",
        }
    }
}

/// Where an ID is on an adapter.
#[derive(Debug, Clone, Copy)]
pub struct Place {
    pub adapter: Adapter,
    /// Until the peer is resolved, only the local end means anything.
    pub route: Route,
    /// On RoCE, the index of the network interface.
    pub interface: u32,
    /// The Ethernet address that the interface had when the ID came to it.
    pub mac: Option<Mac>,
}

#[derive(Debug, Clone)]
pub struct Id {
    pub channel: ChannelKey,
    /// The program's name for it. A request has none until it is accepted, and so gets no events.
    pub uid: u64,
    pub space: Space,
    pub qp_type: u8,
    pub stage: Stage,
    /// A request whose event has not been taken.
    pub is_hidden: bool,
    /// The listener that took a request.
    pub listener: Option<IdKey>,
    pub events_taken: u32,
    /// The channel that a caller who holds both has asked to migrate it to.
    pub may_move_to: Option<ChannelKey>,

    pub local: Option<Address>,
    pub peer: Option<Address>,
    /// Where it is in the table of ports. An AF_IB address can choose another space than `space`.
    pub port: Option<(Space, u16)>,
    pub place: Option<Place>,
    /// The Ethernet address that its peer had when it was resolved.
    pub peer_mac: Option<Mac>,
    pub path: Option<PathRecord>,
    pub cid: Option<Cid>,
    /// The QP that it connected or accepted with.
    pub qpn: Option<Qpn>,

    pub type_of_service: Option<u8>,
    pub reuses_address: bool,
    /// Whether a wildcard stands for its own IP version alone. By default, only IPv4's does.
    pub is_one_family: Option<bool>,
    pub ack_timeout: Option<u8>,
    pub qkey: Option<QKey>,
}

impl Id {
    pub fn new(channel: ChannelKey, space: Space, qp_type: u8) -> Self {
        Self {
            channel,
            uid: 0,
            space,
            qp_type,
            stage: Stage::Idle,
            is_hidden: false,
            listener: None,
            events_taken: 0,
            may_move_to: None,
            local: None,
            peer: None,
            port: None,
            place: None,
            peer_mac: None,
            path: None,
            cid: None,
            qpn: None,
            type_of_service: None,
            reuses_address: false,
            is_one_family: None,
            ack_timeout: None,
            qkey: None,
        }
    }

    pub fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }

    pub fn is_ib(&self) -> bool {
        matches!(self.local, Some(Address::Ib(_)))
    }

    pub fn keeps_to_its_family(&self) -> bool {
        let is_ipv4 = self.local.is_some_and(|local| local.host().is_ipv4());
        self.is_one_family.unwrap_or(is_ipv4)
    }

    /// What to ask the subnet administrator for.
    pub fn wanted_path(&self) -> Option<PathRecord> {
        let (route, peer) = (self.place?.route, self.peer?);
        let class = match self.local? {
            Address::Ib(local) => local.traffic_class(),
            Address::Ip(_) => self.type_of_service.unwrap_or(0),
        };
        let mut path = PathRecord::between(route.local_gid, peer.host().into(), route.pkey);
        Some(*path.set_service_id(peer.service(self.space)).set_traffic_class(class))
    }

    /// Most calls need an ID that is on an adapter.
    pub fn placed(&self) -> Result<Place> {
        self.place.ok_or_else(|| {
            refusal!(
                INVAL,
                "the ID is on no device: resolve an address first, or bind it to a device's"
            )
        })
    }

    pub fn cep(&self) -> Option<(AdapterKey, Cid)> {
        Some((self.place?.adapter.key, self.cid?))
    }

    pub fn require(&self, stage: Stage) -> Result<()> {
        require!(
            self.stage == stage,
            "the ID is in the state {}, and the call needs {}",
            self.stage.name(),
            stage.name()
        );
        Ok(())
    }
}

/// A route of which only the local end is known.
pub fn local_route(gid: Gid, pkey: PKey) -> Route {
    let mut route = Route::ip(gid.ip(), gid.ip());
    route.pkey = pkey;
    route
}
