//! Sending a data path's packets from the CM's socket.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Weak};

use rdma_mad::Path;
use rdma_mad::roce::{Bth, Flow};
use zerocopy::FromBytes;

use super::sys::{self, Outgoing};
use super::{icmp, send};

/// The most that a packet holds after its BTH: the largest path MTU, and room for any headers.
const MAX_BODY: usize = 4096 + 64;
/// The most bytes that the kernel cuts into packets in one call.
const MAX_RUN_LEN: usize = 65_000;

/// Sends packets for any QP from the socket of a [`Udp`](crate::Udp), beside whatever owns that.
/// It takes no lock, and copies only into the kernel.
#[derive(Debug, Clone)]
pub struct DataSender {
    pub(super) socket: Weak<UdpSocket>,
    pub(super) local: SocketAddr,
    pub(super) scope_id: u32,
    pub(super) offload: bool,
}

impl DataSender {
    /// The interface that a link-local peer is on, as its packets' routes give it. The default is
    /// that of the transport's options.
    pub fn set_scope_id(&mut self, scope_id: u32) {
        self.scope_id = scope_id;
    }

    /// Sends one packet along the `path` of a QP's attributes, in its traffic class and with its hop limit. It adds the
    /// padding, the pad count and the ICRC.
    ///
    /// It fails with `WouldBlock` while the socket's buffer is full, which a reliable QP may take
    /// for loss, and with `NotConnected` once the transport is closed.
    pub fn send(&self, path: &Path, bth: &Bth, extension: &[u8], data: &[u8]) -> io::Result<()> {
        if !extension.len().is_multiple_of(4) || extension.len() + data.len() > MAX_BODY {
            return Err(invalid(format!(
                "{} bytes of headers and {} of data make no packet: headers are whole words, \
                 and data is cut to the path MTU",
                extension.len(),
                data.len()
            )));
        }
        let (socket, outgoing, flow) = self.along(path)?;
        let bth = *bth.clone().pad_for(data.len());
        let padding = &[0; 3][..bth.pad_count().into()];
        let icrc = flow.icrc(&bth, &[extension, data, padding], 0);
        send_parts(
            &socket,
            outgoing,
            &[bth.as_bytes(), extension, data, padding, &icrc].map(IoSlice::new),
        )
    }

    /// Sends as many of `packets` as one call takes, and gives how many bytes those had. Each packet is
    /// `len` bytes long, but the last may be shorter. Each is whole but for its ICRC, which this writes.
    ///
    /// It fails as [`send`](Self::send) does, and has then sent none.
    pub fn send_run(&mut self, path: &Path, packets: &mut [u8], len: usize) -> io::Result<usize> {
        let (socket, outgoing, flow) = self.along(path)?;
        let most =
            if self.offload { (MAX_RUN_LEN / len.max(1)).clamp(1, send::MAX_SEGMENTS) } else { 1 };
        let (total, mut segments) = (packets.len().min(most * len), 0);
        // The kernel gives segment i the IPv4 identification i.
        for packet in packets[..total].chunks_mut(len.max(1)) {
            let whole = Bth::mut_from_prefix(packet)
                .ok()
                .and_then(|(bth, rest)| Some((bth, rest.split_last_chunk_mut()?)));
            let (bth, (body, icrc)) = whole
                .ok_or_else(|| invalid("a packet has no room for a BTH and an ICRC".into()))?;
            *icrc = flow.icrc(bth, &[body], segments as u16);
            segments += 1;
        }
        let run = Outgoing { segments, segment_len: len as u16, ..outgoing };
        match send_parts(&socket, run, &[IoSlice::new(&packets[..total])]) {
            // So a kernel or a device refuses to segment.
            Err(error)
                if segments > 1
                    && matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EIO)) =>
            {
                self.offload = false;
                self.send_run(path, packets, len)
            }
            sent => sent.map(|()| total),
        }
    }

    fn along(&self, path: &Path) -> io::Result<(Arc<UdpSocket>, Outgoing, Flow)> {
        let closed = || io::Error::new(ErrorKind::NotConnected, "the transport has been closed");
        let socket = self.socket.upgrade().ok_or_else(closed)?;
        let mut route = rdma_mad::Route::ip(path.local_gid().ip(), path.remote_gid().ip());
        route.scope_id = self.scope_id;
        let ([from, to], outgoing) = send::address(self.local, &route.in_class_of(path));
        let flow = Flow::new(from, to).map_err(|error| invalid(error.to_string()))?;
        Ok((socket, Outgoing { hop_limit: path.hop_limit(), ..outgoing }, flow))
    }
}

fn invalid(why: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, why)
}

fn send_parts(socket: &UdpSocket, mut outgoing: Outgoing, parts: &[IoSlice<'_>]) -> io::Result<()> {
    match icmp::despite_reports(|| sys::send_parts(socket, &outgoing, parts)) {
        Err(error) if error.kind() != ErrorKind::WouldBlock && outgoing.drop_flow_label() => {
            sys::send_parts(socket, &outgoing, parts)
        }
        sent => sent,
    }
}
