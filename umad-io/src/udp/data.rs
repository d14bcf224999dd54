//! Sending a data path's packets from the CM's socket.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::sync::Weak;

use rdma_mad::Path;
use rdma_mad::roce::{Bth, Flow};

use super::{icmp, send, sys};

/// The most that a packet holds after its BTH: the largest path MTU, and room for any headers.
const MAX_BODY: usize = 4096 + 64;

/// Sends packets for any QP from the socket of a [`Udp`](crate::Udp), beside whatever owns that.
/// It takes no lock, and copies only into the kernel.
#[derive(Debug, Clone)]
pub struct DataSender {
    pub(super) socket: Weak<UdpSocket>,
    pub(super) local: SocketAddr,
    pub(super) scope_id: u32,
}

impl DataSender {
    /// The interface that a link-local peer is on, as its packets' routes give it. The default is
    /// that of the transport's options.
    pub fn set_scope_id(&mut self, scope_id: u32) {
        self.scope_id = scope_id;
    }

    /// Sends one packet along the `path` of a QP's attributes, in its traffic class. It adds the
    /// padding, the pad count and the ICRC.
    ///
    /// It fails with `WouldBlock` while the socket's buffer is full, which a reliable QP may take
    /// for loss, and with `NotConnected` once the transport is closed.
    pub fn send(&self, path: &Path, bth: &Bth, extension: &[u8], data: &[u8]) -> io::Result<()> {
        let invalid = |why: String| io::Error::new(ErrorKind::InvalidInput, why);
        if !extension.len().is_multiple_of(4) || extension.len() + data.len() > MAX_BODY {
            return Err(invalid(format!(
                "{} bytes of headers and {} of data make no packet: headers are whole words, \
                 and data is cut to the path MTU",
                extension.len(),
                data.len()
            )));
        }
        let closed = || io::Error::new(ErrorKind::NotConnected, "the transport has been closed");
        let socket = self.socket.upgrade().ok_or_else(closed)?;
        let mut route = rdma_mad::Route::ip(path.local_gid().ip(), path.remote_gid().ip());
        route.scope_id = self.scope_id;
        let ([from, to], mut outgoing) = send::address(self.local, &route.in_class_of(path));
        let flow = Flow::new(from, to).map_err(|error| invalid(error.to_string()))?;

        let bth = *bth.clone().pad_for(data.len());
        let padding = &[0; 3][..bth.pad_count().into()];
        let icrc = flow.icrc(&bth, &[extension, data, padding], 0);
        let parts = [bth.as_bytes(), extension, data, padding, &icrc].map(IoSlice::new);
        let mut sent = icmp::despite_reports(|| sys::send_parts(&socket, &outgoing, &parts));
        if sent.is_err() && outgoing.drop_flow_label() {
            sent = sys::send_parts(&socket, &outgoing, &parts);
        }
        sent
    }
}
