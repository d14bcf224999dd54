//! The socket calls that neither rustix nor nix offers: `sendmmsg` and `recvmmsg` with control
//! messages of its own for each datagram, and no allocation.
#![allow(unsafe_code)]

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr};

use libc::{c_int, cmsghdr, iovec, mmsghdr};
use rdma_mad::roce::FRAME_LEN;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// The most messages in one call.
pub(super) const BATCH: usize = 32;

pub(super) enum Flag {
    Gro,
    /// Soft-RoCE sends no UDP checksum, which an IPv6 socket otherwise demands.
    ZeroChecksumV6,
    PacketInfoV4,
    PacketInfoV6,
    TosV4,
    TrafficClassV6,
    /// ICMP errors, for [`receive_report`].
    ReportsV4,
    ReportsV6,
}

pub(super) fn enable(socket: &impl AsFd, flag: Flag) -> io::Result<()> {
    let (level, name) = match flag {
        Flag::Gro => (libc::SOL_UDP, libc::UDP_GRO),
        Flag::ZeroChecksumV6 => (libc::SOL_UDP, libc::UDP_NO_CHECK6_RX),
        Flag::PacketInfoV4 => (libc::IPPROTO_IP, libc::IP_PKTINFO),
        Flag::PacketInfoV6 => (libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO),
        Flag::TosV4 => (libc::IPPROTO_IP, libc::IP_RECVTOS),
        Flag::TrafficClassV6 => (libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS),
        Flag::ReportsV4 => (libc::IPPROTO_IP, libc::IP_RECVERR),
        Flag::ReportsV6 => (libc::IPPROTO_IPV6, libc::IPV6_RECVERR),
    };
    set_option(socket, level, name, 1)
}

/// Whether the kernel knows `UDP_SEGMENT`. One that does not would ignore the control message,
/// and send a run of frames as one datagram.
pub(super) fn has_segmentation(socket: &impl AsFd) -> bool {
    set_option(socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
}

fn set_option(socket: &impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of `value`, during the call only.
    count(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) }).map(drop)
}

fn count(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// A `sockaddr_in6`. A `sockaddr_in` shares its start, with the address in place of the flow label.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Address {
    family: u16,
    port: [u8; 2],
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope_id: u32,
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let base = Self { port: address.port().to_be_bytes(), ..Self::new_zeroed() };
        match address {
            SocketAddr::V4(v4) => {
                Self { family: libc::AF_INET as u16, ipv4: v4.ip().octets(), ..base }
            }
            SocketAddr::V6(v6) => {
                let (ipv6, scope_id) = (v6.ip().octets(), v6.scope_id());
                Self { family: libc::AF_INET6 as u16, ipv6, scope_id, ..base }
            }
        }
    }
}

impl From<Address> for SocketAddr {
    fn from(address: Address) -> Self {
        let port = u16::from_be_bytes(address.port);
        match c_int::from(address.family) {
            libc::AF_INET => (address.ipv4, port).into(),
            _ => SocketAddrV6::new(address.ipv6.into(), port, 0, address.scope_id).into(),
        }
    }
}

/// The kernel's `cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ControlHeader {
    len: usize,
    level: c_int,
    kind: c_int,
}

const _: () = assert!(size_of::<ControlHeader>() == size_of::<cmsghdr>());

/// What one message needs beside its bytes. The control space holds a pktinfo, and four numbers
/// or a report.
#[derive(FromZeros)]
#[repr(C, align(8))]
struct Envelope {
    control: [u8; 160],
    control_len: usize,
    address: Address,
}

impl Envelope {
    fn for_sending(run: &Outgoing) -> Self {
        let mut envelope = Self { address: run.to.into(), ..Self::new_zeroed() };
        if run.segments > 1 {
            envelope.push(libc::SOL_UDP, libc::UDP_SEGMENT, run.segment_len.as_bytes());
        }
        match run.from {
            Some(IpAddr::V4(ip)) => {
                let info = [[0; 4], ip.octets(), [0; 4]];
                envelope.push(libc::IPPROTO_IP, libc::IP_PKTINFO, info.as_flattened());
            }
            Some(IpAddr::V6(ip)) => {
                let mut info = [0; 20];
                info[..16].copy_from_slice(&ip.octets());
                envelope.push(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, &info);
            }
            None => {}
        }
        let class = c_int::from(run.traffic_class);
        match run.to.ip().to_canonical() {
            _ if class == 0 => {}
            IpAddr::V4(_) => envelope.push(libc::IPPROTO_IP, libc::IP_TOS, class.as_bytes()),
            IpAddr::V6(_) => envelope.push(libc::IPPROTO_IPV6, libc::IPV6_TCLASS, class.as_bytes()),
        }
        let hops = c_int::from(run.hop_limit);
        match run.to.ip().to_canonical() {
            _ if hops == 0 => {}
            IpAddr::V4(_) => envelope.push(libc::IPPROTO_IP, libc::IP_TTL, hops.as_bytes()),
            IpAddr::V6(_) => {
                envelope.push(libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT, hops.as_bytes())
            }
        }
        if run.flow_label != 0 {
            envelope.push(libc::IPPROTO_IPV6, libc::IPV6_FLOWINFO, &run.flow_label.to_be_bytes());
        }
        envelope
    }

    fn for_receiving() -> Self {
        let mut envelope = Self::new_zeroed();
        envelope.control_len = envelope.control.len();
        envelope
    }

    fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let header = ControlHeader { len: size_of::<ControlHeader>() + data.len(), level, kind };
        let (head, tail) =
            self.control[self.control_len..].split_at_mut(size_of::<ControlHeader>());
        head.copy_from_slice(header.as_bytes());
        tail[..data.len()].copy_from_slice(data);
        self.control_len += header.len.next_multiple_of(size_of::<usize>());
    }

    fn controls(&self, len: usize) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = self.control.get(..len).unwrap_or_default();
        std::iter::from_fn(move || {
            let (header, _) = ControlHeader::read_from_prefix(rest).ok()?;
            let data = rest.get(size_of::<ControlHeader>()..header.len)?;
            rest = rest.get(header.len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
            Some((header.level, header.kind, data))
        })
    }

    /// A message header that points into `self` and to `part`.
    fn header(&mut self, part: *mut iovec) -> mmsghdr {
        // SAFETY: the call's argument is integers and pointers, for which zero is valid. It has
        // private padding in some C libraries, so it cannot be written as a literal.
        let mut message: mmsghdr = unsafe { std::mem::zeroed() };
        message.msg_hdr.msg_name = (&raw mut self.address).cast();
        message.msg_hdr.msg_namelen = size_of::<Address>() as _;
        message.msg_hdr.msg_control = (&raw mut self.control).cast();
        message.msg_hdr.msg_controllen = self.control_len as _;
        message.msg_hdr.msg_iov = part;
        message.msg_hdr.msg_iovlen = 1;
        message
    }
}

/// Room for a batch, which costs nothing until it is used.
fn slots<T>() -> [MaybeUninit<T>; BATCH] {
    [const { MaybeUninit::uninit() }; BATCH]
}

/// A run of frames for one peer.
#[derive(Debug)]
pub(super) struct Outgoing {
    /// The source, if the socket is bound to a wildcard.
    pub(super) from: Option<IpAddr>,
    pub(super) to: SocketAddr,
    pub(super) segments: usize,
    pub(super) segment_len: u16,
    pub(super) traffic_class: u8,
    /// 0 leaves it to the host.
    pub(super) hop_limit: u8,
    /// 0 on IPv4.
    pub(super) flow_label: u32,
}

impl Outgoing {
    /// Linux refuses a label that was not leased, once any program has leased one for itself alone.
    /// Says whether there was one to drop.
    pub(super) fn drop_flow_label(&mut self) -> bool {
        std::mem::take(&mut self.flow_label) != 0
    }
}

/// Sends one datagram, which is all of `parts`.
pub(super) fn send_parts(
    socket: &UdpSocket,
    to: &Outgoing,
    parts: &[IoSlice<'_>],
) -> io::Result<()> {
    let mut envelope = Envelope::for_sending(to);
    let mut message = envelope.header(parts.as_ptr().cast_mut().cast());
    message.msg_hdr.msg_iovlen = parts.len() as _;
    // SAFETY: an `IoSlice` is an `iovec`. The header points to those and to the envelope, which
    // outlive the call, and the kernel only reads them.
    count(unsafe { libc::sendmsg(socket.as_raw_fd(), &message.msg_hdr, 0) } as c_int).map(drop)
}

/// Sends `runs`, whose frames follow each other in `frames`, and returns how many were taken.
pub(super) fn send(socket: &UdpSocket, mut frames: &[u8], runs: &[Outgoing]) -> io::Result<usize> {
    let (mut envelopes, mut parts, mut headers) = (slots::<Envelope>(), slots(), slots());
    let slots = envelopes.iter_mut().zip(&mut parts).zip(&mut headers);
    for (run, ((envelope, part), header)) in runs.iter().zip(slots) {
        let envelope = envelope.write(Envelope::for_sending(run));
        let bytes;
        (bytes, frames) = frames.split_at(run.segments * FRAME_LEN);
        let part =
            part.write(iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() });
        header.write(envelope.header(part));
    }
    let len = runs.len().min(BATCH);
    // SAFETY: the first `len` headers are written, and point to envelopes, parts and frames that
    // outlive the call. The kernel writes only to the headers.
    count(unsafe { libc::sendmmsg(socket.as_raw_fd(), headers.as_mut_ptr().cast(), len as _, 0) })
}

/// A datagram, or several of one size that GRO joined.
pub(super) struct Incoming<'a> {
    pub(super) from: SocketAddr,
    /// The destination, if the socket is bound to a wildcard.
    pub(super) to: Option<IpAddr>,
    pub(super) bytes: &'a [u8],
    pub(super) segment_len: usize,
    pub(super) traffic_class: u8,
}

/// Receives into `memory`, cut into buffers of `buffer_len`, and returns how many were filled.
pub(super) fn receive(
    socket: &UdpSocket,
    memory: &mut [u8],
    buffer_len: usize,
    mut each: impl FnMut(Incoming<'_>),
) -> io::Result<usize> {
    let (mut envelopes, mut parts, mut headers) =
        (slots::<Envelope>(), slots(), slots::<mmsghdr>());
    let len = (memory.len() / buffer_len).min(BATCH);
    let slots = envelopes.iter_mut().zip(&mut parts).zip(&mut headers);
    for (buffer, ((envelope, part), header)) in memory.chunks_exact_mut(buffer_len).zip(slots) {
        let envelope = envelope.write(Envelope::for_receiving());
        let part = part.write(iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer_len });
        header.write(envelope.header(part));
    }
    // SAFETY: the first `len` headers are written, and point to envelopes, parts and disjoint
    // buffers that outlive the call, with their true lengths.
    let filled = count(unsafe {
        libc::recvmmsg(
            socket.as_raw_fd(),
            headers.as_mut_ptr().cast(),
            len as _,
            0,
            ptr::null_mut(),
        )
    })?;
    for (index, buffer) in memory.chunks_exact(buffer_len).enumerate().take(filled.min(len)) {
        // SAFETY: `index` is below `len`, so both were written before the call.
        let (envelope, header) =
            unsafe { (envelopes[index].assume_init_ref(), headers[index].assume_init_ref()) };
        let bytes = buffer.get(..header.msg_len as usize).unwrap_or(buffer);
        let mut incoming = Incoming {
            from: envelope.address.into(),
            to: None,
            bytes,
            segment_len: bytes.len(),
            traffic_class: 0,
        };
        for control in envelope.controls(header.msg_hdr.msg_controllen as _) {
            match control {
                (libc::SOL_UDP, libc::UDP_GRO, data) => {
                    incoming.segment_len =
                        u32::read_from_bytes(data).map_or(bytes.len(), |n| n as _);
                }
                (libc::IPPROTO_IP, libc::IP_PKTINFO, data) => {
                    incoming.to = data.last_chunk().map(|&ip| Ipv4Addr::from(ip).into());
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, data) => {
                    incoming.to = data.first_chunk::<16>().map(|&ip| ip.into());
                }
                (libc::IPPROTO_IP, libc::IP_TOS, &[tos]) => incoming.traffic_class = tos,
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS, data) => {
                    incoming.traffic_class = c_int::read_from_bytes(data).unwrap_or(0) as u8;
                }
                _ => {}
            }
        }
        each(incoming);
    }
    Ok(filled)
}

/// What became of a packet for `peer`: the start of a `sock_extended_err`.
#[derive(Clone, Copy)]
pub(super) struct Report {
    pub(super) peer: SocketAddr,
    pub(super) origin: u8,
    pub(super) kind: u8,
    pub(super) code: u8,
}

/// Takes one entry of the socket's error queue. It fails if there is none.
pub(super) fn receive_report(socket: &UdpSocket) -> io::Result<Option<Report>> {
    let mut envelope = Envelope::for_receiving();
    let mut nothing = iovec { iov_base: ptr::null_mut(), iov_len: 0 };
    let mut message = envelope.header(&raw mut nothing).msg_hdr;
    // SAFETY: the header points to the envelope and to an empty part, which outlive the call.
    count(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) } as c_int)?;
    Ok(envelope.controls(message.msg_controllen as _).find_map(|control| match control {
        (libc::IPPROTO_IP, libc::IP_RECVERR, &[_, _, _, _, origin, kind, code, ..])
        | (libc::IPPROTO_IPV6, libc::IPV6_RECVERR, &[_, _, _, _, origin, kind, code, ..]) => {
            Some(Report { peer: envelope.address.into(), origin, kind, code })
        }
        _ => None,
    }))
}
