//! Sending the QPs' packets from a UDP socket, in as few calls as the kernel allows.

use std::io::ErrorKind;

use rdma_cep::transport::DataSender;

use super::packets::{Envelope, Packets};

/// With this many bytes waiting, more packets are lost. Only the answers to a flood can come that far,
/// since the QPs do not run while the socket is full.
const MAX_BACKLOG: usize = 16 << 20;

pub(super) struct DataSocket {
    sender: DataSender,
    backlog: Packets,
    /// How many packets of the backlog have left.
    sent: usize,
    /// Whether the last flush has found the socket full.
    pub(super) is_full: bool,
}

impl DataSocket {
    pub(super) fn new(sender: DataSender) -> Self {
        Self { sender, backlog: Packets::default(), sent: 0, is_full: false }
    }

    pub(super) fn push(&mut self, envelope: Envelope, packet: &[u8]) {
        if self.backlog.bytes.len() < MAX_BACKLOG {
            self.backlog.push(envelope, |bytes| bytes.extend_from_slice(packet));
        }
    }

    /// Sends until the backlog is empty, or the socket is full.
    pub(super) fn flush(&mut self) {
        let Packets { bytes, list } = &mut self.backlog;
        while let [(envelope, first), rest @ ..] = &list[self.sent..] {
            // A run is packets of one length for one peer, and then perhaps a shorter one.
            let is_like = |(next, range): &&(Envelope, std::ops::Range<usize>)| {
                next == envelope && range.len() == first.len()
            };
            let alike = rest.iter().take(MAX_RUN - 1).take_while(is_like).count();
            let has_tail = rest
                .get(alike)
                .is_some_and(|(next, range)| next == envelope && range.len() < first.len());
            let end = list[self.sent + alike + usize::from(has_tail)].1.end;
            let path = envelope.route.reversed().path();
            let len = match self.sender.send_run(&path, &mut bytes[first.start..end], first.len()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.is_full = true;
                    return;
                }
                // Packets that have no route are lost, as on a link that is down.
                sent => sent.unwrap_or(end - first.start),
            };
            self.sent += len.div_ceil(first.len());
        }
        self.backlog.clear();
        (self.sent, self.is_full) = (0, false);
    }
}

/// No call takes more packets than this.
const MAX_RUN: usize = 64;
