//! A batch of the QPs' packets, end to end in one buffer.

use std::ops::Range;

use rdma_cep::mad::Route;

/// What a packet has beside its bytes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Envelope {
    /// The route as the recipient sees it.
    pub(crate) route: Route,
    /// The UDP port that it has come from, if it has come from a socket.
    pub(crate) source_port: Option<u16>,
}

#[derive(Default)]
pub(super) struct Packets {
    pub(super) bytes: Vec<u8>,
    pub(super) list: Vec<(Envelope, Range<usize>)>,
}

impl Packets {
    pub(super) fn push(&mut self, envelope: Envelope, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        write(&mut self.bytes);
        self.list.push((envelope, start..self.bytes.len()));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Envelope, &[u8])> {
        self.list.iter().map(|(envelope, range)| (envelope, &self.bytes[range.clone()]))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Empties the batch, which keeps its memory.
    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.list.clear();
    }
}
