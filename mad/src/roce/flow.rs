//! Framing between one pair of UDP addresses.

use core::net::SocketAddr;

use super::Hasher;
use zerocopy::IntoBytes;

use super::data::{Bth, DataPacket};
use super::frame::{Frame, FrameError, Headers};
use super::icrc::{self, Hidden, SenderHabit};
use super::ip::{NetworkHeaders, PacketBuf};
use crate::{Datagram, FlowLabel, MAD_LEN, PKey, Route};

impl Datagram {
    /// The whole RoCEv2 packet, from its IP header to its ICRC, with the IPv4 identification 0.
    pub fn packet(&self) -> Result<PacketBuf, FrameError> {
        Ok(Flow::of_adapter(self.route())?.packet(self.mad(), 0))
    }
}

/// Makes and checks the frames from one UDP address to another. It holds the CRC of their
/// headers, so keep it for as long as the addresses stay the same.
///
/// IPv4 packets are taken to have no options. Those that it makes have "don't fragment" set.
#[derive(Clone)]
pub struct Flow {
    network: NetworkHeaders,
    headers: Headers,
    after_network: Hasher,
    after_transport: Hasher,
}

impl Flow {
    /// The flow from `source` to `destination`, which must be of one IP version.
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Result<Self, FrameError> {
        let network = NetworkHeaders::new(source, destination)?;
        let after_network = icrc::over_network_headers(network.as_bytes());
        let headers = Headers::management(PKey::DEFAULT);
        let after_transport =
            icrc::over_transport_headers(after_network.clone(), headers.as_bytes());
        Ok(Self { network, headers, after_network, after_transport })
    }

    /// The flow of the packets that we send along `route`: between its addresses, in its partition
    /// and in its traffic class.
    pub fn along(
        route: &Route,
        source_port: u16,
        destination_port: u16,
    ) -> Result<Self, FrameError> {
        let source = SocketAddr::new(route.local_gid.ip(), source_port);
        let flow = Self::new(source, SocketAddr::new(route.remote_gid.ip(), destination_port))?;
        Ok(flow.in_partition(route.pkey).in_class(route.traffic_class, route.flow_label))
    }

    /// The same, with the ports that an adapter uses: the source port follows from the flow label.
    pub fn of_adapter(route: &Route) -> Result<Self, FrameError> {
        Self::along(route, route.flow_label.udp_port(), super::PORT)
    }

    /// Sends in the partition `pkey`, in place of the default one.
    #[must_use]
    pub fn in_partition(self, pkey: PKey) -> Self {
        let headers = Headers::management(pkey);
        let after_transport =
            icrc::over_transport_headers(self.after_network.clone(), headers.as_bytes());
        Self { headers, after_transport, ..self }
    }

    /// Gives whole [`packet`](Self::packet)s this traffic class and, on IPv6, this flow label.
    #[must_use]
    pub fn in_class(self, traffic_class: u8, flow_label: FlowLabel) -> Self {
        Self { network: self.network.in_class(traffic_class, flow_label), ..self }
    }

    /// Gives whole [`packet`](Self::packet)s this hop limit, which on IPv4 is their time to live.
    #[must_use]
    pub fn with_hop_limit(self, hop_limit: u8) -> Self {
        Self { network: self.network.with_hop_limit(hop_limit), ..self }
    }

    /// The UDP payload for `mad`. `ip_id` is the identification that its IPv4 packet will have.
    #[inline]
    pub fn frame(&self, mad: &[u8; MAD_LEN], ip_id: u16) -> Frame {
        let mut frame = Frame::default();
        self.write_frame(&mut frame, mad, ip_id);
        frame
    }

    /// The same, written straight into a send buffer.
    #[inline]
    pub fn write_frame(&self, frame: &mut Frame, mad: &[u8; MAD_LEN], ip_id: u16) {
        let id =
            if self.network.is_ipv4() && ip_id != 0 { icrc::difference_of_id(ip_id) } else { 0 };
        frame.headers = self.headers;
        frame.mad = *mad;
        frame.icrc.set(icrc::finish(self.after_transport.clone(), mad) ^ id);
    }

    /// The whole IP packet for `mad`, with the IPv4 identification `ip_id`.
    pub fn packet(&self, mad: &[u8; MAD_LEN], ip_id: u16) -> PacketBuf {
        self.wrap(&self.frame(mad, ip_id), ip_id)
    }

    /// Puts IP and UDP headers before `frame`, whose ICRC stays as it is.
    pub fn wrap(&self, frame: &Frame, ip_id: u16) -> PacketBuf {
        self.network.wrap(frame, ip_id)
    }

    /// Appends the whole IP packet for any UDP `payload` to `packet`.
    pub fn write_packet(&self, payload: &[u8], ip_id: u16, packet: &mut impl Extend<u8>) {
        self.rebuild_packet(payload, Hidden { id: ip_id, may_fragment: false }, packet);
    }

    /// The same, for a payload that came from a socket in a packet with these `hidden` fields.
    pub fn rebuild_packet(&self, payload: &[u8], hidden: Hidden, packet: &mut impl Extend<u8>) {
        let headers = self.network.with_hidden(payload.len(), hidden).with_checksum(payload, &[]);
        packet.extend(headers.as_bytes().iter().chain(payload).copied());
    }

    /// Appends the whole IP packet for `data`, with the ICRC that it has in this flow.
    pub fn write_data(&self, data: &DataPacket<'_>, packet: &mut impl Extend<u8>) {
        let covered = &data.as_bytes()[..data.as_bytes().len() - icrc::LEN];
        let icrc = self.icrc(data.bth(), &[&covered[size_of::<Bth>()..]], 0);
        let headers = self.network.with_payload(data.as_bytes().len(), 0);
        let headers = headers.with_checksum(covered, &icrc);
        packet.extend([headers.as_bytes(), covered, &icrc].into_iter().flatten().copied());
    }

    /// The IPv4 fields that a frame from a socket must have had, if any make its ICRC right.
    pub fn hidden_fields(&self, frame: &Frame) -> Option<Hidden> {
        let headers =
            icrc::over_transport_headers(self.after_network.clone(), frame.headers.as_bytes());
        let difference = icrc::finish(headers, frame.mad()) ^ frame.icrc();
        icrc::explanation(difference).filter(|_| self.network.is_ipv4())
    }

    /// Checks the ICRC, the transport version and the Q_Key of a frame that came from a socket.
    ///
    /// A socket hides the IPv4 identification and "don't fragment", so the ICRC passes if any values
    /// of those explain it. That keeps 15 of its 32 bits, and catches every single-bit error but one: with
    /// bit 3 of byte 173 flipped, a frame is the same as a right one of a packet that may be fragmented.
    /// [`verify_from`](Self::verify_from) helps to catch that one too. IPv6 is checked in full.
    #[inline(always)]
    pub fn verify(&self, frame: &Frame) -> Result<(), FrameError> {
        self.verify_from(frame, &mut SenderHabit::default())
    }

    /// As [`verify`](Self::verify), for a frame that must also agree with its sender's earlier ones.
    #[inline(always)]
    pub fn verify_from(&self, frame: &Frame, habit: &mut SenderHabit) -> Result<(), FrameError> {
        let crc = if frame.headers == self.headers {
            self.after_transport.clone()
        } else {
            icrc::over_transport_headers(self.after_network.clone(), frame.headers.as_bytes())
        };
        let expected = icrc::finish(crc, frame.mad());
        match icrc::explanation(expected ^ frame.icrc()).filter(|_| self.network.is_ipv4()) {
            Some(hidden) if habit.allows(hidden) => frame.admit(frame.icrc()),
            Some(_) => Err(FrameError::Icrc { found: frame.icrc(), expected }),
            None => frame.admit(expected),
        }
    }

    /// The four bytes that end a packet of any kind. `parts` are all that lies between `bth` and
    /// them: extension headers, data and padding.
    pub fn icrc(&self, bth: &Bth, parts: &[&[u8]], ip_id: u16) -> [u8; 4] {
        let len = size_of::<Bth>() + parts.iter().map(|part| part.len()).sum::<usize>() + icrc::LEN;
        let crc = icrc::over_network_headers(self.network.with_payload(len, ip_id).as_bytes());
        let mut crc = icrc::over_transport_headers(crc, bth.as_bytes());
        parts.iter().for_each(|part| crc.update(part));
        crc.finalize().to_le_bytes()
    }

    /// Checks the ICRC of any packet that came from a socket. On IPv4 that keeps 15 of its bits,
    /// as in [`verify`](Self::verify).
    pub fn verify_data(&self, packet: &DataPacket<'_>) -> Result<(), FrameError> {
        self.verify_data_from(packet, &mut SenderHabit::default())
    }

    /// The same, for a packet that must also agree with its sender's earlier ones.
    pub fn verify_data_from(
        &self,
        packet: &DataPacket<'_>,
        habit: &mut SenderHabit,
    ) -> Result<(), FrameError> {
        let bytes = packet.as_bytes();
        let (body, found) =
            bytes[size_of::<Bth>()..].split_last_chunk().ok_or(FrameError::Truncated)?;
        let [found, expected] =
            [*found, self.icrc(packet.bth(), &[body], 0)].map(u32::from_le_bytes);
        let is_right = match found ^ expected {
            0 => habit.allows(Hidden::default()),
            _ if !self.network.is_ipv4() => false,
            difference => {
                icrc::explanation_in(bytes.len(), difference).is_some_and(|it| habit.allows(it))
            }
        };
        if is_right {
            packet.bth().check_version()
        } else {
            Err(FrameError::Icrc { found, expected })
        }
    }
}

impl core::fmt::Debug for Flow {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Flow").field("network", &self.network).finish_non_exhaustive()
    }
}
