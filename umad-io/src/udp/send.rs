//! Sending a batch in as few system calls as the kernel allows.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use rdma_mad::roce::{FRAME_LEN, Flow, Frame};
use rdma_mad::{Datagram, Route, Unreachable};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::options::UdpOptions;
use super::packet_log::PacketLog;
use super::sys::{self, Outgoing};
use super::{icmp, socket};
use crate::source;
use crate::transport::Undelivered;

/// The most segments in one send that every kernel with `UDP_SEGMENT` takes.
pub(super) const MAX_SEGMENTS: usize = 64;

#[derive(Debug)]
pub(super) struct Sender {
    local: SocketAddr,
    options: UdpOptions,
    pub(super) offload: bool,
    /// Whether the kernel takes the flow labels of this batch.
    labels: bool,
    /// The last flow used, and the source port that it was made for.
    flow: Option<(Route, u16, Flow)>,
    /// It only grows, so that no frame is cleared before it is written.
    frames: Vec<Frame>,
    runs: Vec<Outgoing>,
    pub(super) packet_log: PacketLog,
}

impl Sender {
    pub(super) fn new(socket: &UdpSocket, local: SocketAddr, options: UdpOptions) -> Self {
        let offload = options.offload && sys::has_segmentation(socket);
        Self {
            local,
            options,
            offload,
            labels: true,
            flow: None,
            frames: Vec::new(),
            runs: Vec::new(),
            packet_log: PacketLog::default(),
        }
    }

    /// Sends `batch`, and returns how many of its MADs the kernel refused.
    pub(super) fn send(
        &mut self,
        main: &UdpSocket,
        mut batch: &[Datagram],
        undelivered: &mut Undelivered,
    ) -> u64 {
        let mut spare: Option<(UdpSocket, u16)> = None;
        let mut spare_is_new = false;
        // Set while a segmented send that failed is tried again as single datagrams.
        let mut probing = false;
        let mut lost = 0;
        self.labels = true;
        while !batch.is_empty() {
            let (socket, port) = spare.as_ref().map_or((main, self.local.port()), |(s, p)| (s, *p));
            self.frame(batch, port, self.offload && !probing);
            let result = match self.runs.as_slice() {
                [] => Err(Errno::INVAL),
                runs => icmp::despite_reports(|| sys::send(socket, self.frames.as_bytes(), runs))
                    .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)),
            };
            match result {
                Ok(sent) => {
                    self.offload &= !probing;
                    let done;
                    (done, batch) =
                        batch.split_at(self.runs[..sent].iter().map(|run| run.segments).sum());
                    self.note_sent(done, port);
                    (probing, spare_is_new) = (false, false);
                }
                Err(Errno::INTR) => {}
                // Packets for a peer that does not answer ARP hold the socket's buffer for
                // seconds. RoCE leaves the source port free, so a new socket serves the others.
                Err(Errno::AGAIN) if !spare_is_new => {
                    (spare, spare_is_new) = (self.open_spare(), true);
                }
                Err(Errno::INVAL)
                    if self.runs.first_mut().is_some_and(Outgoing::drop_flow_label) =>
                {
                    self.labels = false;
                }
                // So a kernel or a device refuses to segment.
                Err(Errno::INVAL | Errno::IO)
                    if self.runs.first().is_some_and(|run| run.segments > 1) =>
                {
                    probing = true
                }
                Err(errno) => {
                    let peer = batch[0].route();
                    if matches!(
                        errno,
                        Errno::NETUNREACH
                            | Errno::NETDOWN
                            | Errno::HOSTUNREACH
                            | Errno::ADDRNOTAVAIL
                    ) {
                        undelivered.push(*peer, Unreachable::NoRoute);
                    }
                    // The device's queue dropped this one, and may take the next.
                    let refused = match errno {
                        Errno::NOBUFS => 1,
                        _ => batch.iter().take_while(|next| same_flow(next.route(), peer)).count(),
                    };
                    (batch, probing) = (&batch[refused..], false);
                    lost += refused as u64;
                }
            }
        }
        lost
    }

    fn note_sent(&mut self, sent: &[Datagram], port: u16) {
        if !self.packet_log.is_wanted() {
            return;
        }
        for (datagram, frame) in sent.iter().zip(&self.frames) {
            let (route, ([mut from, to], _)) =
                (datagram.route(), address(self.local, datagram.route()));
            from.set_port(port);
            self.packet_log.note(
                [from, to],
                (route.traffic_class, route.flow_label),
                frame.as_bytes(),
            );
        }
    }

    fn open_spare(&self) -> Option<(UdpSocket, u16)> {
        let mut address = self.local;
        address.set_port(0);
        let socket = socket::open(address, &self.options).ok()?;
        let port = socket.local_addr().ok()?.port();
        Some((socket, port))
    }

    /// Frames as much of `batch` as one call takes. It stops before a route that cannot be framed.
    fn frame(&mut self, batch: &[Datagram], port: u16, segment: bool) {
        self.runs.clear();
        let mut framed = 0;
        let joins = |a: &Datagram, b: &Datagram| {
            segment && same_flow(a.route(), b.route()) && !a.is_repeat() && !b.is_repeat()
        };
        let runs = batch.chunk_by(joins).flat_map(|run| run.chunks(MAX_SEGMENTS));
        for run in runs.take(sys::BATCH) {
            let route = *run[0].route();
            let ([from, to], mut outgoing) = address(self.local, &route);
            let flow = match &mut self.flow {
                Some((known, known_port, flow))
                    if *known_port == port && same_flow(known, &route) =>
                {
                    flow
                }
                stale => {
                    let mut actual = route;
                    actual.local_gid = from.ip().into();
                    match Flow::along(&actual, port, to.port()) {
                        Ok(flow) if route.is_roce() => &mut stale.insert((route, port, flow)).2,
                        _ => return,
                    }
                }
            };
            self.frames.resize(self.frames.len().max(framed + run.len()), Frame::default());
            // The kernel gives segment i the IPv4 identification i.
            for ((frame, next), id) in self.frames[framed..].iter_mut().zip(run).zip(0..) {
                flow.write_frame(frame, next.mad(), id);
            }
            framed += run.len();
            if !self.labels {
                outgoing.drop_flow_label();
            }
            self.runs.push(Outgoing { segments: run.len(), ..outgoing });
        }
    }
}

/// Whether packets along the two have the same headers. IPv4 has no place for a flow label.
fn same_flow(a: &Route, b: &Route) -> bool {
    let of = |route: &Route| (route.remote_lid, route.pkey, route.scope_id, route.traffic_class);
    (a.remote_gid, a.local_gid) == (b.remote_gid, b.local_gid)
        && of(a) == of(b)
        && (a.flow_label == b.flow_label || a.remote_gid.ip().is_ipv4())
}

/// The two ends of a packet along `route`, and how the socket at `local` sends one.
pub(super) fn address(local: SocketAddr, route: &Route) -> ([SocketAddr; 2], Outgoing) {
    let (wildcard, peer) = (local.ip().is_unspecified(), route.remote_gid.ip());
    let from = if wildcard { route.local_gid.ip() } else { local.ip() };
    let outgoing = Outgoing {
        from: wildcard.then(|| in_family_of(local, from)),
        to: source::scoped(in_family_of(local, peer), local.port(), route.scope_id),
        segments: 1,
        segment_len: FRAME_LEN as u16,
        hop_limit: 0,
        traffic_class: route.traffic_class,
        flow_label: if peer.is_ipv4() { 0 } else { route.flow_label.get() },
    };
    ([from, peer].map(|ip| SocketAddr::new(ip, local.port())), outgoing)
}

/// An IPv6 socket names IPv4 addresses in their mapped form.
fn in_family_of(socket: SocketAddr, ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(ip) if socket.is_ipv6() => ip.to_ipv6_mapped().into(),
        ip => ip,
    }
}
