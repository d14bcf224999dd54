//! Sending a batch in as few system calls as the kernel allows.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use rdma_mad::roce::{Flow, Frame};
use rdma_mad::{Datagram, Route};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::options::UdpOptions;
use super::socket;
use super::sys::{self, Outgoing};
use crate::source;

/// The most segments in one send that every kernel with `UDP_SEGMENT` takes.
const MAX_SEGMENTS: usize = 64;

#[derive(Debug)]
pub(super) struct Sender {
    local: SocketAddr,
    options: UdpOptions,
    offload: bool,
    /// The last flow used, and the source port that it was made for.
    flow: Option<(Route, u16, Flow)>,
    /// It only grows, so that no frame is cleared before it is written.
    frames: Vec<Frame>,
    runs: Vec<Outgoing>,
}

impl Sender {
    pub(super) fn new(socket: &UdpSocket, local: SocketAddr, options: UdpOptions) -> Self {
        let offload = options.offload && sys::has_segmentation(socket);
        Self { local, options, offload, flow: None, frames: Vec::new(), runs: Vec::new() }
    }

    /// Sends `batch`, and returns how many of its MADs the kernel refused.
    pub(super) fn send(&mut self, main: &UdpSocket, mut batch: &[Datagram]) -> u64 {
        let mut spare: Option<(UdpSocket, u16)> = None;
        let mut spare_is_new = false;
        // Set while a segmented send that failed is tried again as single datagrams.
        let mut probing = false;
        let mut lost = 0;
        while !batch.is_empty() {
            let (socket, port) = spare.as_ref().map_or((main, self.local.port()), |(s, p)| (s, *p));
            self.frame(batch, port, self.offload && !probing);
            let result = match self.runs.as_slice() {
                [] => Err(Errno::INVAL),
                runs => sys::send(socket, self.frames.as_bytes(), runs)
                    .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)),
            };
            match result {
                Ok(sent) => {
                    self.offload &= !probing;
                    batch = &batch[self.runs[..sent].iter().map(|run| run.segments).sum()..];
                    (probing, spare_is_new) = (false, false);
                }
                Err(Errno::INTR) => {}
                // Packets for a peer that does not answer ARP hold the socket's buffer for
                // seconds. RoCE leaves the source port free, so a new socket serves the others.
                Err(Errno::AGAIN) if !spare_is_new => {
                    (spare, spare_is_new) = (self.open_spare(), true);
                }
                // So a kernel or a device refuses to segment.
                Err(Errno::INVAL | Errno::IO)
                    if self.runs.first().is_some_and(|run| run.segments > 1) =>
                {
                    probing = true
                }
                Err(_) => {
                    let peer = batch[0].route();
                    let refused = batch.iter().take_while(|next| next.route() == peer).count();
                    (batch, probing) = (&batch[refused..], false);
                    lost += refused as u64;
                }
            }
        }
        lost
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
            segment && a.route() == b.route() && !a.is_repeat() && !b.is_repeat()
        };
        let runs = batch.chunk_by(joins).flat_map(|run| run.chunks(MAX_SEGMENTS));
        for run in runs.take(sys::BATCH) {
            let route = *run[0].route();
            let scope = route.scope_id;
            let wildcard = self.local.ip().is_unspecified();
            let from = if wildcard { route.local_gid.ip() } else { self.local.ip() };
            let to = source::scoped(route.remote_gid.ip(), self.local.port(), scope);
            let flow = match &mut self.flow {
                Some((known, known_port, flow)) if (*known, *known_port) == (route, port) => flow,
                stale => match Flow::new(SocketAddr::new(from, port), to) {
                    Ok(flow) if route.is_roce() => {
                        &mut stale.insert((route, port, flow.in_partition(route.pkey))).2
                    }
                    _ => return,
                },
            };
            self.frames.resize(self.frames.len().max(framed + run.len()), Frame::default());
            // The kernel gives segment i the IPv4 identification i.
            for ((frame, next), id) in self.frames[framed..].iter_mut().zip(run).zip(0..) {
                flow.write_frame(frame, next.mad(), id);
            }
            framed += run.len();
            let from = wildcard.then(|| in_family_of(self.local, from));
            let to = source::scoped(in_family_of(self.local, to.ip()), to.port(), scope);
            self.runs.push(Outgoing { from, to, segments: run.len() });
        }
    }
}

/// An IPv6 socket names IPv4 addresses in their mapped form.
fn in_family_of(socket: SocketAddr, ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(ip) if socket.is_ipv6() => ip.to_ipv6_mapped().into(),
        ip => ip,
    }
}
