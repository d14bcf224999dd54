//! The packets of a socket, with their IP and UDP headers put back, for a recording.

use std::net::SocketAddr;

use rdma_mad::FlowLabel;
use rdma_mad::roce::{self, Flow, Frame, Hidden};

/// `None` until a recording asks for them.
#[derive(Debug, Default)]
pub(super) struct PacketLog(Option<Vec<Vec<u8>>>);

impl PacketLog {
    pub(super) fn take(&mut self) -> Vec<Vec<u8>> {
        self.0.replace(Vec::new()).unwrap_or_default()
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(super) fn note(&mut self, ends: [SocketAddr; 2], class: (u8, FlowLabel), payload: &[u8]) {
        if let Some(packets) = &mut self.0 {
            packets.extend(rebuild(ends, class, payload));
        }
    }
}

/// Readers know RoCEv2 by its port. So one that stands in for it becomes 4791, and the ICRC changes
/// with it, to be as right or as wrong as it was.
#[cold]
fn rebuild(
    [from, to]: [SocketAddr; 2],
    (class, label): (u8, FlowLabel),
    payload: &[u8],
) -> Option<Vec<u8>> {
    let standard = |end: SocketAddr| {
        SocketAddr::new(end.ip(), if end.port() == to.port() { roce::PORT } else { end.port() })
    };
    let (real, shown) = (Flow::new(from, to).ok()?, Flow::new(standard(from), standard(to)).ok()?);
    let (mut payload, mut hidden) = (payload.to_vec(), Hidden::default());
    if let Ok(&frame) = Frame::parse(&payload) {
        hidden = real.hidden_fields(&frame).unwrap_or_default();
        let change = real.frame(frame.mad(), 0).icrc() ^ shown.frame(frame.mad(), 0).icrc();
        payload[roce::FRAME_LEN - 4..].copy_from_slice(&(frame.icrc() ^ change).to_le_bytes());
    }
    let mut packet = Vec::new();
    shown.in_class(class, label).rebuild_packet(&payload, hidden, &mut packet);
    Some(packet)
}
