//! Whole IP packets, for users who own their NIC.

use core::net::{IpAddr, SocketAddr};

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, IntoBytes};

use super::data::DataPacket;
use super::frame::{FRAME_LEN, Frame, FrameError};
use super::icrc::{self, Hidden};
use super::network::{
    DONT_FRAGMENT, Ipv4, Ipv6, MORE_FRAGMENTS_AND_OFFSET, UDP, Udp, internet_checksum,
    ipv4_checksum, udp_checksum,
};
use crate::{FlowLabel, PKey, Route};

const HOP_LIMIT: u8 = 64;
const UDP_LEN: usize = size_of::<Udp>() + FRAME_LEN;

/// The IP and UDP headers of a flow, with identification 0 and no checksums.
#[derive(Debug, Clone, Copy)]
pub(super) struct NetworkHeaders {
    bytes: [u8; size_of::<Ipv6>() + size_of::<Udp>()],
    len: usize,
}

impl NetworkHeaders {
    pub(super) fn new(source: SocketAddr, destination: SocketAddr) -> Result<Self, FrameError> {
        let udp = Udp {
            source_port: source.port().into(),
            destination_port: destination.port().into(),
            len: U16::new(UDP_LEN as u16),
            checksum: U16::ZERO,
        };
        match (source.ip().to_canonical(), destination.ip().to_canonical()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let ip = Ipv4 {
                    version_and_words: 0x45,
                    total_len: U16::new((size_of::<Ipv4>() + UDP_LEN) as u16),
                    fragment: DONT_FRAGMENT.into(),
                    time_to_live: HOP_LIMIT,
                    protocol: UDP,
                    source: source.octets(),
                    destination: destination.octets(),
                    ..Ipv4::default()
                };
                Ok(Self::join(ip.as_bytes(), udp))
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let ip = Ipv6 {
                    version_class_and_label: [0x60, 0, 0, 0],
                    payload_len: udp.len,
                    next_header: UDP,
                    hop_limit: HOP_LIMIT,
                    source: source.octets(),
                    destination: destination.octets(),
                };
                Ok(Self::join(ip.as_bytes(), udp))
            }
            _ => Err(FrameError::MixedFamilies),
        }
    }

    fn join(ip: &[u8], udp: Udp) -> Self {
        let mut headers = Self { bytes: [0; 48], len: ip.len() + size_of::<Udp>() };
        headers.bytes[..ip.len()].copy_from_slice(ip);
        headers.bytes[ip.len()..headers.len].copy_from_slice(udp.as_bytes());
        headers
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    #[inline]
    pub(super) fn is_ipv4(&self) -> bool {
        self.len < self.bytes.len()
    }

    pub(super) fn in_class(mut self, traffic_class: u8, flow_label: FlowLabel) -> Self {
        if self.is_ipv4() {
            self.bytes[1] = traffic_class;
        } else {
            let word = 6 << 28 | u32::from(traffic_class) << 20 | flow_label.get();
            self.bytes[..4].copy_from_slice(&word.to_be_bytes());
        }
        self
    }

    pub(super) fn with_hop_limit(mut self, hop_limit: u8) -> Self {
        self.bytes[if self.is_ipv4() { 8 } else { 7 }] = hop_limit;
        self
    }

    /// The headers for a UDP payload of `len` bytes, in place of a MAD's.
    pub(super) fn with_payload(mut self, len: usize, ip_id: u16) -> Self {
        let (is_ipv4, end, udp_len) = (self.is_ipv4(), self.len, size_of::<Udp>() + len);
        let mut put =
            |at: usize, value| self.bytes[at..at + 2].copy_from_slice(&u16::to_be_bytes(value));
        put(end - 4, udp_len as u16);
        if is_ipv4 {
            put(2, (size_of::<Ipv4>() + udp_len) as u16);
            put(4, ip_id);
        } else {
            put(4, udp_len as u16);
        }
        self
    }

    /// The headers for a UDP payload of `len` bytes, with the IPv4 fields that a socket hides.
    pub(super) fn with_hidden(self, len: usize, hidden: Hidden) -> Self {
        let mut headers = self.with_payload(len, hidden.id);
        if headers.is_ipv4() && hidden.may_fragment {
            headers.bytes[6] = 0;
        }
        headers
    }

    /// IPv4's, or on IPv6 UDP's: an ordinary IPv6 socket drops a datagram that has none.
    /// The payload has two parts. If there is a second, the first has an even length.
    pub(super) fn with_checksum(mut self, payload: &[u8], end: &[u8]) -> Self {
        let (at, checksum) = if self.is_ipv4() {
            (10, internet_checksum(0, [&self.bytes[..size_of::<Ipv4>()], &[], &[]]))
        } else {
            // The addresses and the UDP header are contiguous, and the rest of the pseudo-header is these.
            let rest = (size_of::<Udp>() + payload.len() + end.len()) as u32 + u32::from(UDP);
            let checksum = internet_checksum(rest, [&self.bytes[8..], payload, end]);
            (self.len - 2, if checksum == 0 { 0xffff } else { checksum })
        };
        self.bytes[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
        self
    }

    pub(super) fn wrap(&self, frame: &Frame, ip_id: u16) -> PacketBuf {
        let headers = self.with_payload(FRAME_LEN, ip_id).with_checksum(frame.as_bytes(), &[]);
        let mut packet = PacketBuf { bytes: [0; PacketBuf::MAX_LEN], len: self.len + FRAME_LEN };
        packet.bytes[..self.len].copy_from_slice(headers.as_bytes());
        packet.bytes[self.len..packet.len].copy_from_slice(frame.as_bytes());
        packet
    }
}

/// An IP packet that was built by a [`Flow`](crate::roce::Flow).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PacketBuf {
    bytes: [u8; Self::MAX_LEN],
    len: usize,
}

impl PacketBuf {
    const MAX_LEN: usize = size_of::<Ipv6>() + UDP_LEN;

    /// The packet, from its IP header to its ICRC.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// A UDP datagram in its IP packet.
#[derive(Debug, Clone, Copy)]
struct UdpPacket<'a> {
    source: SocketAddr,
    destination: SocketAddr,
    network_headers: &'a [u8],
    payload: &'a [u8],
}

impl<'a> UdpPacket<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self, FrameError> {
        use FrameError::{NotUdp, Truncated};
        let (source, destination, ip_len): (IpAddr, IpAddr, _) = match bytes.first().map(|b| b >> 4)
        {
            Some(4) => {
                let (ip, _) = Ipv4::ref_from_prefix(bytes).or(Err(Truncated))?;
                let len = usize::from(ip.version_and_words & 0x0f) * 4;
                let fragment = ip.fragment.get() & MORE_FRAGMENTS_AND_OFFSET != 0;
                if ip.protocol != UDP || fragment || len < size_of::<Ipv4>() {
                    return Err(NotUdp);
                }
                (ip.source.into(), ip.destination.into(), len)
            }
            Some(6) => {
                let (ip, _) = Ipv6::ref_from_prefix(bytes).or(Err(Truncated))?;
                if ip.next_header != UDP {
                    return Err(NotUdp);
                }
                (ip.source.into(), ip.destination.into(), size_of::<Ipv6>())
            }
            Some(_) => return Err(NotUdp),
            None => return Err(Truncated),
        };
        let datagram = bytes.get(ip_len..).ok_or(Truncated)?;
        let (udp, rest) = Udp::ref_from_prefix(datagram).or(Err(Truncated))?;
        let payload_len = usize::from(udp.len.get()).checked_sub(size_of::<Udp>()).ok_or(NotUdp)?;
        Ok(Self {
            source: SocketAddr::new(source, udp.source_port.get()),
            destination: SocketAddr::new(destination, udp.destination_port.get()),
            network_headers: &bytes[..ip_len + size_of::<Udp>()],
            payload: rest.get(..payload_len).ok_or(Truncated)?,
        })
    }

    fn for_roce(self) -> Result<Self, FrameError> {
        match self.destination.port() {
            super::PORT => Ok(self),
            other => Err(FrameError::Port(other)),
        }
    }

    fn route(&self, pkey: PKey) -> Route {
        let (first, second) = (self.network_headers[0], self.network_headers[1]);
        let traffic_class = if self.source.is_ipv4() { second } else { first << 4 | second >> 4 };
        Route::answering(self.source, self.destination.ip(), pkey, traffic_class)
    }

    /// Where in the IP packet the ICRC lies, and what it should be.
    fn icrc(&self) -> Result<(usize, u32), FrameError> {
        let covered =
            &self.payload[..DataPacket::parse(self.payload)?.as_bytes().len() - icrc::LEN];
        let crc = icrc::over_network_headers(self.network_headers);
        let icrc = icrc::over_transport_headers(crc, covered).finalize();
        Ok((self.network_headers.len() + covered.len(), icrc))
    }
}

/// Writes the ICRC of a whole IP packet for any QP, over the last four bytes of its UDP payload.
/// A UDP checksum covers those, so compute it afterwards.
pub fn seal_icrc(packet: &mut [u8]) -> Result<(), FrameError> {
    let (at, icrc) = UdpPacket::parse(packet)?.icrc()?;
    packet[at..at + icrc::LEN].copy_from_slice(&icrc.to_le_bytes());
    Ok(())
}

/// Completes a whole IP packet for any QP: its ICRC, and then its checksums. As adapters do, it
/// leaves IPv4 with no UDP checksum. A packet for another UDP port is left alone.
pub fn seal(packet: &mut [u8]) -> Result<(), FrameError> {
    let udp = UdpPacket::parse(packet)?.for_roce()?;
    let (is_ipv4, payload_at) = (udp.source.is_ipv4(), udp.network_headers.len());
    let (udp_at, end) = (payload_at - size_of::<Udp>(), payload_at + udp.payload.len());
    seal_icrc(packet)?;
    let mut checksum = 0;
    if is_ipv4 {
        let of_header = ipv4_checksum(&packet[..udp_at]);
        packet[10..12].copy_from_slice(&of_header.to_be_bytes());
    } else {
        checksum = udp_checksum(&packet[8..udp_at], &packet[udp_at..end]);
    }
    packet[payload_at - 2..payload_at].copy_from_slice(&checksum.to_be_bytes());
    Ok(())
}

/// Checks all 32 bits of the ICRC of a whole IP packet for any QP, and gives its UDP payload.
pub fn verify_icrc(packet: &[u8]) -> Result<DataPacket<'_>, FrameError> {
    let udp = UdpPacket::parse(packet)?;
    let (_, expected) = udp.icrc()?;
    let found = u32::from_le_bytes(*udp.payload.last_chunk().ok_or(FrameError::Truncated)?);
    if found == expected {
        DataPacket::parse(udp.payload)
    } else {
        Err(FrameError::Icrc { found, expected })
    }
}

/// Takes a whole IP packet as any QP would: it must be for UDP port 4791, and pass [`verify_icrc`].
/// It also gives the route along which an answer goes.
pub fn receive_data(packet: &[u8]) -> Result<(Route, DataPacket<'_>), FrameError> {
    let udp = UdpPacket::parse(packet)?.for_roce()?;
    verify_icrc(packet).map(|data| (udp.route(data.bth().pkey()), data))
}

/// A borrowed IP packet that carries a MAD.
#[derive(Debug, Clone, Copy)]
pub struct Packet<'a> {
    udp: UdpPacket<'a>,
    frame: &'a Frame,
}

impl<'a> Packet<'a> {
    /// Finds the frame in an IPv4 or IPv6 packet, on any UDP port. Bytes after the packet, such as
    /// an Ethernet FCS, are ignored. Call [`verify`](Self::verify) before trusting it.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FrameError> {
        let udp = UdpPacket::parse(bytes)?;
        Ok(Self { udp, frame: Frame::parse(udp.payload)? })
    }

    /// Takes a packet as a CM's QP would. It must be for UDP port 4791, and pass
    /// [`verify`](Self::verify).
    pub fn receive(bytes: &'a [u8]) -> Result<Self, FrameError> {
        let udp = UdpPacket::parse(bytes)?.for_roce()?;
        let packet = Self { udp, frame: Frame::parse(udp.payload)? };
        packet.verify().and(Ok(packet))
    }

    /// The route to give a manager with this packet's MAD, and along which its answer goes.
    pub fn route(&self) -> Route {
        self.udp.route(self.frame.pkey())
    }

    /// The sender. Its port is arbitrary: answers go to [`PORT`](super::PORT).
    pub fn source(&self) -> SocketAddr {
        self.udp.source
    }

    /// The recipient.
    pub fn destination(&self) -> SocketAddr {
        self.udp.destination
    }

    /// The frame that holds the MAD.
    pub fn frame(&self) -> &'a Frame {
        self.frame
    }

    /// Checks all 32 bits of the ICRC, and then the transport version and the Q_Key.
    pub fn verify(&self) -> Result<(), FrameError> {
        let crc = icrc::over_network_headers(self.udp.network_headers);
        let crc = icrc::over_transport_headers(crc, self.frame.headers.as_bytes());
        self.frame.admit(icrc::finish(crc, self.frame.mad()))
    }
}
