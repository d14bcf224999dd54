//! The tests of Linux's IP, UDP, Soft-RoCE and MAD layers.

use core::net::IpAddr;

use zerocopy::FromBytes;

use super::objection::Objection;
use crate::roce::network::{
    Ipv4, Ipv6, MORE_FRAGMENTS_AND_OFFSET, UDP, Udp, internet_checksum, ipv4_checksum, udp_checksum,
};
use crate::roce::{self, Bth, DataPacket, FrameError, Packet};
use crate::{Mad, PKey, Route};

/// Whether to test the IP and UDP checksums.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checksums {
    /// Test them, as a recipient does.
    Test,
    /// Pass over them, as for a packet that was captured before its adapter had filled them in.
    Skip,
}

/// A packet that Linux would pass on.
#[derive(Debug, Clone, Copy)]
pub enum Arrival<'a> {
    /// It is for the CM.
    Message(&'a Mad),
    /// It is for another QP, which has still to test its P_Key.
    Data(DataPacket<'a>),
}

/// Takes a whole IP packet as Linux would, and gives it with the route along which an answer goes.
pub fn receive(packet: &[u8]) -> Result<(Route, Arrival<'_>), Objection> {
    if check_headers(packet, Checksums::Test)?.dest_qpn().get() > 1 {
        let (route, data) = roce::receive_data(packet)?;
        return Ok((route, Arrival::Data(data)));
    }
    let packet = Packet::receive(packet)?;
    Ok((packet.route(), Arrival::Message(Mad::parse(packet.frame().mad())?)))
}

/// Fails if a frame's EtherType is not that of its IP packet.
pub fn check_ether_type(found: u16, packet: &[u8]) -> Result<(), Objection> {
    let expected = match packet.first().ok_or(FrameError::Truncated)? >> 4 {
        4 => 0x0800,
        6 => 0x86dd,
        other => return Err(Objection::IpVersion(other)),
    };
    require(found == expected, Objection::EtherType { found, expected })
}

/// Makes the tests of [`receive`] as far as the BTH, which it gives. The ICRC comes after those.
pub fn check_headers(packet: &[u8], checksums: Checksums) -> Result<&Bth, Objection> {
    let (addresses, datagram) = match packet.first().ok_or(FrameError::Truncated)? >> 4 {
        4 => check_ipv4(packet, checksums)?,
        6 => check_ipv6(packet)?,
        other => return Err(Objection::IpVersion(other)),
    };
    let payload = check_udp(addresses, datagram, checksums)?;
    let (bth, _) = Bth::ref_from_prefix(payload).or(Err(FrameError::Truncated))?;
    bth.check_version()?;
    // A RoCE port of Linux has only the default partition, of which a limited member may reach it.
    let is_ours = bth.pkey().same_partition(PKey::DEFAULT);
    require(is_ours || bth.dest_qpn().get() > 1, Objection::PKey(bth.pkey()))?;
    Ok(bth)
}

fn require(holds: bool, otherwise: Objection) -> Result<(), Objection> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// Whether a packet can have come from `source`. One that is itself on loopback can come from there.
pub(super) fn can_be_peer(source: IpAddr, is_on_loopback: bool) -> bool {
    let is_many = source.is_multicast() || source == IpAddr::from([255; 4]);
    !is_many && !source.is_unspecified() && (is_on_loopback || !source.is_loopback())
}

fn check_source(source: IpAddr, destination: IpAddr) -> Result<(), Objection> {
    require(can_be_peer(source, destination.is_loopback()), Objection::IpSource(source))
}

/// What follows a header of `header_len` bytes, in a packet whose header says that it has `stated`.
fn body(packet: &[u8], header_len: usize, stated: usize) -> Result<&[u8], Objection> {
    packet.get(header_len..stated).ok_or(Objection::IpLength { stated, present: packet.len() })
}

/// Gives the bytes of the two addresses, and the UDP datagram.
fn check_ipv4(packet: &[u8], checksums: Checksums) -> Result<(&[u8], &[u8]), Objection> {
    let (ip, _) = Ipv4::ref_from_prefix(packet).or(Err(FrameError::Truncated))?;
    let (header, words) = (&packet[..size_of::<Ipv4>()], ip.version_and_words & 0x0f);
    require(words == 5, Objection::IpHeaderLength(words))?;
    if checksums == Checksums::Test && internet_checksum(0, [header, &[], &[]]) != 0 {
        let (found, expected) = (ip.checksum.get(), ipv4_checksum(header));
        return Err(Objection::IpChecksum { found, expected });
    }
    let datagram = body(packet, header.len(), ip.total_len.get().into())?;
    check_source(ip.source.into(), ip.destination.into())?;
    let fragment = ip.fragment.get();
    require(fragment & MORE_FRAGMENTS_AND_OFFSET == 0, Objection::Fragment(fragment))?;
    require(ip.protocol == UDP, Objection::IpProtocol(ip.protocol))?;
    Ok((&header[12..], datagram))
}

fn check_ipv6(packet: &[u8]) -> Result<(&[u8], &[u8]), Objection> {
    let (ip, _) = Ipv6::ref_from_prefix(packet).or(Err(FrameError::Truncated))?;
    let header = &packet[..size_of::<Ipv6>()];
    check_source(ip.source.into(), ip.destination.into())?;
    let datagram = body(packet, header.len(), header.len() + usize::from(ip.payload_len.get()))?;
    require(ip.next_header == UDP, Objection::IpProtocol(ip.next_header))?;
    Ok((&header[8..], datagram))
}

/// Gives the payload.
fn check_udp<'a>(
    addresses: &[u8],
    datagram: &'a [u8],
    checksums: Checksums,
) -> Result<&'a [u8], Objection> {
    let (udp, _) = Udp::ref_from_prefix(datagram).or(Err(FrameError::Truncated))?;
    let (stated, found) = (usize::from(udp.len.get()), udp.checksum.get());
    let payload = datagram.get(size_of::<Udp>()..stated);
    let payload = payload.ok_or(Objection::UdpLength { stated, room: datagram.len() })?;
    let port = udp.destination_port.get();
    require(port == roce::PORT, FrameError::Port(port).into())?;
    // RoCEv2 may go without the checksum, also over IPv6.
    if checksums == Checksums::Test && found != 0 {
        let expected = udp_checksum(addresses, &datagram[..stated]);
        let partial = !internet_checksum(stated as u32 + u32::from(UDP), [addresses, &[], &[]]);
        let is_partial = found == partial;
        require(found == expected, Objection::UdpChecksum { found, expected, is_partial })?;
    }
    Ok(payload)
}
