//! Socket addresses, as the ABI carries them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use rdma_cep::mad::{FlowLabel, Gid, PKey, ServiceId};
use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Space;
use crate::refusal::{Result, refusal, require};

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const AF_IB: u16 = 27;

/// The bits of a service ID that are not its port.
const SPACE_MASK: u64 = !0xffff;

/// `sockaddr_in`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Inet(u16, U16, [u8; 4], [u8; 8]);

/// `sockaddr_in6`: the family, the port, the flow, the address and the scope.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Inet6(u16, U16, u32, [u8; 16], u32);

/// `sockaddr_ib`.
#[derive(Debug, Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IbAddress {
    family: u16,
    pub pkey: PKey,
    flow: U32,
    pub gid: Gid,
    pub service: ServiceId,
    /// The bits of `service` that are given. A bind chooses the rest.
    mask: U64,
    scope: [u8; 8],
}

impl IbAddress {
    pub fn new(gid: Gid, pkey: PKey, service: ServiceId) -> Self {
        Self { family: AF_IB, pkey, gid, service, ..Self::new_zeroed() }
    }

    pub fn traffic_class(&self) -> u8 {
        (self.flow.get() >> 20) as u8
    }

    /// The port space that it names, among those that an ID of `own` may use.
    pub fn space(&self, own: Space) -> Option<Space> {
        let mask = self.mask.get() & SPACE_MASK;
        let may_use = |space: &Space| own == Space::Ib || own == *space;
        let is_named =
            |space: &Space| (service_id(*space, 0).get() ^ self.service.get()) & mask == 0;
        [Space::Ib, Space::Tcp, Space::Udp].into_iter().filter(may_use).find(is_named)
    }
}

/// The IP CM's prefix is part of each space's number.
pub fn service_id(space: Space, port: u16) -> ServiceId {
    ServiceId::new((space as u64) << 16 | u64::from(port))
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Address {
    Ip(SocketAddr),
    Ib(IbAddress),
}

impl Address {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        fn read<T: FromBytes>(bytes: &[u8]) -> Result<T> {
            T::read_from_prefix(bytes)
                .map(|(value, _)| value)
                .map_err(|_| refusal!(INVAL, "the address is too short for its family"))
        }
        match read(bytes)? {
            AF_INET => read(bytes).map(|Inet(_, port, ip, _)| Self::Ip((ip, port.get()).into())),
            AF_INET6 => read(bytes).map(|Inet6(_, port, flow, ip, scope)| {
                Self::Ip(SocketAddrV6::new(ip.into(), port.get(), flow, scope).into())
            }),
            AF_IB => read(bytes).map(Self::Ib),
            family => Err(refusal!(
                INVAL,
                "sa_family is {family}, and must be AF_INET, AF_INET6 or AF_IB"
            )),
        }
    }

    /// `size` must be that of the address's family.
    pub fn parse_sized(bytes: &[u8], size: u16) -> Result<Self> {
        let address = Self::parse(bytes)?;
        let right = address.to_bytes().len();
        require!(
            right == usize::from(size),
            "the address has {size} bytes, and its family has {right}"
        );
        Ok(address)
    }

    pub fn to_bytes(self) -> Vec<u8> {
        match self {
            Self::Ip(SocketAddr::V4(at)) => {
                Inet(AF_INET, at.port().into(), at.ip().octets(), [0; 8]).as_bytes().to_vec()
            }
            Self::Ip(SocketAddr::V6(at)) => {
                let (port, ip) = (at.port().into(), at.ip().octets());
                Inet6(AF_INET6, port, at.flowinfo(), ip, at.scope_id()).as_bytes().to_vec()
            }
            Self::Ib(address) => address.as_bytes().to_vec(),
        }
    }

    pub fn family(self) -> u16 {
        match self {
            Self::Ip(SocketAddr::V4(_)) => AF_INET,
            Self::Ip(SocketAddr::V6(_)) => AF_INET6,
            Self::Ib(_) => AF_IB,
        }
    }

    /// Its host part. A GID has the form of an IPv6 address.
    pub fn host(self) -> IpAddr {
        match self {
            Self::Ip(address) => address.ip(),
            Self::Ib(address) => address.gid.octets().into(),
        }
    }

    /// To rdma_cm a loopback address, like a wildcard, names no device.
    pub fn is_any(self) -> bool {
        self.host().is_unspecified() || self.host().is_loopback()
    }

    /// The interface that a link-local address names, or 0.
    pub fn scope(self) -> u32 {
        match self {
            Self::Ip(SocketAddr::V6(at)) if at.ip().is_unicast_link_local() => at.scope_id(),
            _ => 0,
        }
    }

    /// The flow label that an IPv6 address asks for.
    pub fn flow_label(self) -> Option<FlowLabel> {
        let Self::Ip(SocketAddr::V6(at)) = self else { return None };
        Some(FlowLabel::masked(u32::from_be(at.flowinfo()))).filter(|label| label.get() != 0)
    }

    pub fn lacks_scope(self) -> bool {
        matches!(self, Self::Ip(SocketAddr::V6(at)) if at.ip().is_unicast_link_local() && at.scope_id() == 0)
    }

    pub fn port(self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Ib(address) => (address.service.get() & address.mask.get()) as u16,
        }
    }

    /// The same host, at `port`.
    pub fn at(mut self, space: Space, port: u16) -> Self {
        match &mut self {
            Self::Ip(address) => address.set_port(port),
            Self::Ib(address) => {
                (address.service, address.mask) = (service_id(space, port), U64::MAX_VALUE)
            }
        }
        self
    }

    /// The same family and port, at the host `gid`.
    pub fn on(mut self, gid: Gid) -> Self {
        match &mut self {
            Self::Ip(address @ SocketAddr::V4(_)) => address.set_ip(gid.ip()),
            Self::Ip(address) => address.set_ip(gid.octets().into()),
            Self::Ib(address) => address.gid = gid,
        }
        self
    }

    /// The wildcard from which an unbound ID reaches this address.
    pub fn any_source(self) -> Self {
        match self {
            Self::Ip(SocketAddr::V4(_)) => Self::Ip((Ipv4Addr::UNSPECIFIED, 0).into()),
            Self::Ip(SocketAddr::V6(at)) => {
                Self::Ip(SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, 0, 0, at.scope_id()).into())
            }
            Self::Ib(at) => Self::Ib(IbAddress::new(Gid::NONE, at.pkey, ServiceId::default())),
        }
    }

    /// The service that a request to this address asks for.
    pub fn service(self, space: Space) -> ServiceId {
        match self {
            Self::Ip(address) => service_id(space, address.port()),
            Self::Ib(address) => address.service,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Ib(address) => write!(f, "[{}]:{}", address.gid, address.service.get() as u16),
        }
    }
}
