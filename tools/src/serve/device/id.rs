//! One `rdma_cm_id`.

use rdma_cep::Cid;
use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{Gid, PKey, QKey, Route};
use rustix::io::{Errno, Result};

use super::ChannelKey;
use crate::serve::abi::address::Address;
use crate::serve::abi::response::EventKind;
use crate::serve::abi::{Space, qp_type};

/// How far an ID has come. From `Connecting` on, its CEP has the details.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    FindingPath,
    RouteResolved,
    /// We began it.
    Connecting,
    /// The peer began it.
    Requested,
}

#[derive(Debug, Clone)]
pub(crate) struct Id {
    pub(crate) channel: ChannelKey,
    /// The program's name for it. A request has none until it is accepted, and so gets no events.
    pub(crate) uid: u64,
    pub(crate) space: Space,
    pub(crate) qp_type: u8,
    pub(crate) stage: Stage,
    /// A request whose event has not been delivered.
    pub(crate) is_hidden: bool,
    pub(crate) events_reported: u32,
    /// The event that it missed for want of a `uid`, and its status.
    pub(crate) missed: Option<(EventKind, i32)>,

    pub(crate) local: Option<Address>,
    pub(crate) peer: Option<Address>,
    /// Where it is in the table of ports. An AF_IB address can choose another space than `space`.
    pub(crate) port: Option<(Space, u16)>,
    /// Once it is on the device. Until its peer is resolved, only the local end means anything.
    pub(crate) route: Option<Route>,
    pub(crate) path: Option<PathRecord>,
    pub(crate) cid: Option<Cid>,

    pub(crate) type_of_service: u8,
    pub(crate) reuses_address: bool,
    /// Whether a wildcard stands for its own IP version alone. By default, only IPv4's does.
    pub(crate) is_one_family: Option<bool>,
    pub(crate) ack_timeout: Option<u8>,
    pub(crate) qkey: Option<QKey>,
}

impl Id {
    pub(crate) fn new(channel: ChannelKey, space: Space, qp_type: u8) -> Self {
        Self {
            channel,
            uid: 0,
            space,
            qp_type,
            stage: Stage::Idle,
            is_hidden: false,
            events_reported: 0,
            missed: None,
            local: None,
            peer: None,
            port: None,
            route: None,
            path: None,
            cid: None,
            type_of_service: 0,
            reuses_address: false,
            is_one_family: None,
            ack_timeout: None,
            qkey: None,
        }
    }

    pub(crate) fn is_datagram(&self) -> bool {
        self.qp_type == qp_type::UD
    }

    pub(crate) fn is_ib(&self) -> bool {
        matches!(self.local, Some(Address::Ib(_)))
    }

    pub(crate) fn keeps_to_its_family(&self) -> bool {
        let is_ipv4 = self.local.is_some_and(|local| local.host().is_ipv4());
        self.is_one_family.unwrap_or(is_ipv4)
    }

    /// What to ask the subnet administrator for.
    pub(crate) fn wanted_path(&self) -> Option<PathRecord> {
        let (route, peer) = (self.route?, self.peer?);
        let mut path = PathRecord::between(route.local_gid, peer.host().into(), route.pkey);
        Some(*path.set_service_id(peer.service(self.space)).set_traffic_class(self.type_of_service))
    }

    /// Most calls need an ID that is on a device.
    pub(crate) fn attachment(&self) -> Result<Route> {
        self.route.ok_or(Errno::INVAL)
    }

    pub(crate) fn require(&self, stage: Stage) -> Result<()> {
        (self.stage == stage).then_some(()).ok_or(Errno::INVAL)
    }
}

/// A route that stands for a place on our port.
pub(crate) fn place(gid: Gid, pkey: PKey) -> Route {
    let mut route = Route::ip(gid.ip(), gid.ip());
    route.pkey = pkey;
    route
}
