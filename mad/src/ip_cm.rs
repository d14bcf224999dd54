//! The header that rdma_cm puts at the start of a request's private data.

use core::net::{IpAddr, Ipv4Addr, SocketAddr};

use zerocopy::FromBytes;
use zerocopy::network_endian::U16;

/// Why private data does not begin with an IP CM header.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IpCmError {
    /// The message is of a kind, or for a service, that has none.
    #[error("only a request for an IP service has an IP CM header")]
    NotIpRequest,
    /// There are only this many bytes.
    #[error("the IP CM header is {0} bytes long, and must be 36")]
    Length(usize),
    /// The version, given here, is not 0.
    #[error("the IP CM header's version is {0:#04x}, and must be 0")]
    Version(u8),
    /// The IP version, given here, is neither 4 nor 6.
    #[error("the IP CM header's IP version is {0}, and must be 4 or 6 in the high nibble")]
    IpVersion(u8),
}

layout! {
    /// The IP addresses and the source port of a request. The destination port is in the service ID.
    #[derive(Debug)]
    pub struct IpCmHeader {
        version: u8,
        ip_version: u8,
        source_port: U16,
        source: [u8; 16],
        destination: [u8; 16],
    }
}

impl IpCmHeader {
    /// Its size in bytes.
    pub const LEN: usize = size_of::<Self>();

    /// A header between two addresses. If only one is IPv4, it is written as a mapped IPv6 address.
    #[inline]
    pub fn new(source: SocketAddr, destination: IpAddr) -> Self {
        let ips = [source.ip().to_canonical(), destination.to_canonical()];
        let ipv4 = ips.iter().all(IpAddr::is_ipv4);
        let [from, to] = ips.map(|ip| match ip {
            // Twelve zeros lead, not the ::ffff: of a GID.
            IpAddr::V4(ip) if ipv4 => ip.to_ipv6_compatible().octets(),
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        Self {
            version: 0,
            ip_version: if ipv4 { 0x40 } else { 0x60 },
            source_port: source.port().into(),
            source: from,
            destination: to,
        }
    }

    /// Splits private data into the header and the user's bytes.
    #[inline]
    pub fn parse(pdata: &[u8]) -> Result<(&Self, &[u8]), IpCmError> {
        let (header, rest) =
            Self::ref_from_prefix(pdata).or(Err(IpCmError::Length(pdata.len())))?;
        match (header.version, header.ip_version >> 4) {
            (0, 4 | 6) => Ok((header, rest)),
            (0, ip_version) => Err(IpCmError::IpVersion(ip_version)),
            (version, _) => Err(IpCmError::Version(version)),
        }
    }

    /// The header as it goes on the wire.
    #[inline]
    pub fn as_bytes(&self) -> &[u8; Self::LEN] {
        zerocopy::transmute_ref!(self)
    }

    /// Where the request says that it comes from.
    pub fn source(&self) -> SocketAddr {
        SocketAddr::new(self.ip(self.source), self.source_port.get())
    }

    /// The address that the request asks for.
    pub fn destination(&self) -> IpAddr {
        self.ip(self.destination)
    }

    fn ip(&self, octets: [u8; 16]) -> IpAddr {
        let [.., a, b, c, d] = octets;
        if self.ip_version >> 4 == 4 { Ipv4Addr::new(a, b, c, d).into() } else { octets.into() }
    }
}
