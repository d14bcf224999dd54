//! Where a MAD comes from or goes to.

use core::net::{IpAddr, SocketAddr};

use crate::{FlowLabel, Gid, Lid, MAD_LEN, Mtu, PKey, Path, RejectReason, ServiceLevel};

const IP_HOP_LIMIT: u8 = 64;
/// The bits of a traffic class that are ECN.
const CONGESTION_BITS: u8 = 0b11;

/// The addresses of the packet round a MAD, seen from the local end in both directions, so that
/// the route of a request is the route of its answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Route {
    /// Our GID.
    pub local_gid: Gid,
    /// The peer's GID, or [`Gid::NONE`] for an InfiniBand packet with no global route header.
    pub remote_gid: Gid,
    /// Our LID, or [`Lid::NONE`] on RoCE.
    pub local_lid: Lid,
    /// The LID of the peer or of the router to it, or [`Lid::NONE`] on RoCE.
    pub remote_lid: Lid,
    /// The packet's partition.
    pub pkey: PKey,
    /// The packet's service level.
    pub service_level: ServiceLevel,
    /// The index of the interface, where the addresses alone do not tell it, as for a link-local
    /// IPv6 peer. Otherwise 0.
    pub scope_id: u32,
    /// The packet's traffic class, which on IPv4 is its TOS byte.
    pub traffic_class: u8,
    /// The packet's flow label, if it has a place for one.
    pub flow_label: FlowLabel,
    /// The hop limit of the global route header, on InfiniBand.
    pub hop_limit: u8,
    /// The largest path MTU that our interface carries, if it is known to be below 4,096 bytes.
    /// A transport gives it where it matters: for a REQ, and for a route that it is asked for.
    pub max_mtu: Option<Mtu>,
    /// Why our InfiniBand port cannot serve the REQ that came by this route: it names a GID or a
    /// partition that the port lacks. Only a transport knows the port's tables. A stack that judges as
    /// Linux does gives Linux's reason here.
    pub refusal: Option<RejectReason>,
}

impl Route {
    /// A RoCEv2 route.
    #[inline]
    pub fn ip(local: IpAddr, remote: IpAddr) -> Self {
        Self {
            local_gid: local.into(),
            remote_gid: remote.into(),
            local_lid: Lid::NONE,
            remote_lid: Lid::NONE,
            pkey: PKey::DEFAULT,
            service_level: ServiceLevel::default(),
            scope_id: 0,
            traffic_class: 0,
            flow_label: FlowLabel::default(),
            hop_limit: IP_HOP_LIMIT,
            max_mtu: None,
            refusal: None,
        }
    }

    /// The route that answers a RoCEv2 packet from `source` to `destination`. It stays in the
    /// packet's partition and traffic class, less the congestion bits that a router may have set.
    #[inline]
    pub fn answering(
        source: SocketAddr,
        destination: IpAddr,
        pkey: PKey,
        traffic_class: u8,
    ) -> Self {
        let scope_id = if let SocketAddr::V6(source) = source { source.scope_id() } else { 0 };
        let traffic_class = traffic_class & !CONGESTION_BITS;
        Self { pkey, scope_id, traffic_class, ..Self::ip(destination, source.ip()) }
    }

    /// The same route, as the peer sees it.
    #[must_use]
    pub fn reversed(self) -> Self {
        let (local_gid, remote_gid) = (self.remote_gid, self.local_gid);
        Self {
            local_gid,
            remote_gid,
            local_lid: self.remote_lid,
            remote_lid: self.local_lid,
            ..self
        }
    }

    /// The route along a native InfiniBand path. Any hop limit but 0 takes a global route header.
    pub fn infiniband(path: &Path, pkey: PKey) -> Self {
        Self {
            local_gid: path.local_gid(),
            remote_gid: if path.hop_limit() > 0 { path.remote_gid() } else { Gid::NONE },
            local_lid: path.local_lid(),
            remote_lid: path.remote_lid(),
            pkey,
            service_level: path.service_level(),
            scope_id: 0,
            traffic_class: path.traffic_class(),
            flow_label: path.flow_label(),
            hop_limit: path.hop_limit(),
            max_mtu: None,
            refusal: None,
        }
    }

    /// A route between two InfiniBand ports, whose LIDs the subnet administrator has yet to give.
    pub fn unresolved(local: Gid, remote: Gid, pkey: PKey) -> Self {
        let unknown = Lid::PERMISSIVE;
        Self { local_lid: unknown, remote_lid: unknown, pkey, ..Self::ip(local.ip(), remote.ip()) }
    }

    /// The path that this route takes, as far as it tells.
    pub fn path(&self) -> Path {
        *Path::default()
            .set_local_gid(self.local_gid)
            .set_remote_gid(self.remote_gid)
            .set_local_lid(self.local_lid)
            .set_remote_lid(self.remote_lid)
            .set_traffic_class(self.traffic_class)
            .set_flow_label(self.flow_label)
            .set_service_level(self.service_level)
            .set_hop_limit(self.hop_limit)
    }

    /// The same addresses, with the traffic class, flow label and service level of `path`.
    #[inline]
    #[must_use]
    pub fn in_class_of(self, path: &Path) -> Self {
        Self {
            traffic_class: path.traffic_class(),
            flow_label: path.flow_label(),
            service_level: path.service_level(),
            ..self
        }
    }

    /// Whether the route is addressed by GID alone.
    #[inline]
    pub fn is_roce(&self) -> bool {
        self.remote_lid == Lid::NONE
    }
}

/// A MAD on its way out.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Datagram {
    mad: [u8; MAD_LEN],
    route: Route,
    repeat: bool,
}

impl Datagram {
    /// The bytes `mad`, which need not be valid, to be sent along `route`.
    #[inline]
    pub fn new(route: Route, mad: &[u8; MAD_LEN]) -> Self {
        Self { mad: *mad, route, repeat: false }
    }

    /// Becomes `Datagram::new(route, mad)`, where it lies.
    #[inline]
    pub fn set(&mut self, route: Route, mad: &[u8; MAD_LEN]) {
        self.mad = *mad;
        self.route = route;
        self.repeat = false;
    }

    /// Marks a message that was sent before. A transport sends it by the plainest means it has, in
    /// case an offload is what lost the first copy.
    #[inline]
    #[must_use]
    pub fn repeated(self) -> Self {
        Self { repeat: true, ..self }
    }

    /// Where it goes.
    #[inline]
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// The MAD.
    #[inline]
    pub fn mad(&self) -> &[u8; MAD_LEN] {
        &self.mad
    }

    /// Whether it was [`repeated`](Self::repeated).
    #[inline]
    pub fn is_repeat(&self) -> bool {
        self.repeat
    }
}
