//! The packets that QPs have sent, until the stack's owner takes them.

use std::vec::Vec;

use rdma_mad::Path;
use rdma_mad::roce::DataPacket;
use rdma_qp::Outgoing;

/// Packets along one path that lie end to end, as segmentation offload takes them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Burst<'a> {
    /// Their addresses and their traffic class.
    pub path: &'a Path,
    /// Their UDP payloads. Each ends with four zeros, for whoever sends it to write the ICRC in.
    pub bytes: &'a mut [u8],
    /// The length of each packet. The last may be shorter.
    pub packet_len: usize,
}

impl Burst<'_> {
    /// Its packets, one at a time.
    pub fn packets(&self) -> impl Iterator<Item = DataPacket<'_>> {
        self.bytes.chunks(self.packet_len).filter_map(|bytes| DataPacket::parse(bytes).ok())
    }
}

struct Held {
    path: Path,
    len: usize,
    packet_len: usize,
    is_closed: bool,
}

/// All packets share one buffer, so a steady stream allocates nothing.
#[derive(Default)]
pub(super) struct Outbox {
    bursts: Vec<Held>,
    bytes: Vec<u8>,
}

impl Outbox {
    /// Once so many bytes wait, QPs are no longer run, which bounds what a peer's READs can queue.
    const ENOUGH: usize = 1 << 16;
    /// An owner that never takes the packets loses those beyond this many bytes.
    const MAX_LEN: usize = 1 << 22;
    /// A burst of so many packets ends at one that asks for an ACK. If a QP's whole window went as one
    /// burst, each side would sit idle while the other worked.
    const PART_OF_WINDOW: usize = 16;

    pub(super) fn has_enough(&self) -> bool {
        self.bytes.len() >= Self::ENOUGH
    }

    pub(super) fn push(&mut self, packet: &Outgoing<'_>) {
        let start = self.bytes.len();
        if start >= Self::MAX_LEN {
            return;
        }
        packet.write_to(&mut self.bytes);
        let len = self.bytes.len() - start;
        match self.bursts.last_mut() {
            Some(last)
                if !last.is_closed
                    && len <= last.packet_len
                    && last.len.is_multiple_of(last.packet_len)
                    && last.path == *packet.path =>
            {
                last.len += len;
                last.is_closed = packet.bth.ack_requested()
                    && last.len >= Self::PART_OF_WINDOW * last.packet_len;
            }
            _ => self.bursts.push(Held {
                path: *packet.path,
                len,
                packet_len: len,
                is_closed: false,
            }),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bursts.is_empty()
    }

    /// Gives `send` all packets in order, and forgets them.
    pub(super) fn drain(&mut self, mut send: impl FnMut(Burst<'_>)) {
        let mut rest = &mut self.bytes[..];
        for Held { path, len, packet_len, .. } in self.bursts.drain(..) {
            let bytes = rest.split_off_mut(..len).expect("the bursts' lengths add up");
            send(Burst { path: &path, bytes, packet_len });
        }
        self.bytes.clear();
    }
}
