//! Telling a request that is sent again from a new one that has an old PSN.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use rdma_cep::mad::Psn;
use rdma_cep::mad::roce::{DataPacket, Opcode};

use super::packet::operation;
use super::progress::Request;
use crate::capture::Data;

/// A sender that miscounts is off by few PSNs, so only so many requests are remembered.
const REMEMBERED: usize = 16;

/// What every copy of a request has in common.
#[derive(Clone, Copy)]
enum Content {
    /// The first address and the one past the last, if the capture has them. A READ that is repeated
    /// may ask for only a part of that.
    Read(Option<(u64, u64)>),
    /// The hash is of the headers after the BTH and of the data, if the capture has all of those.
    Other { opcode: Opcode, len: usize, hash: Option<u32> },
}

impl Content {
    fn of(data: &Data<'_>) -> Self {
        let whole = DataPacket::parse(data.bytes).ok().filter(|_| data.bytes.len() == data.len);
        if operation(data) == Opcode::READ_REQUEST {
            let reth = whole.and_then(|packet| packet.reth());
            let ends =
                reth.map(|it| (it.address(), it.address().saturating_add(it.dma_len().into())));
            return Self::Read(ends);
        }
        let hash =
            whole.map(|it| FixedState::default().hash_one((it.extension(), it.data())) as u32);
        Self::Other { opcode: operation(data), len: data.len, hash }
    }

    fn may_be_repeated_by(self, later: Self) -> bool {
        match (self, later) {
            (Self::Read(first), Self::Read(again)) => {
                first.zip(again).is_none_or(|((start, end), (from, to))| start <= from && to <= end)
            }
            (
                Self::Other { opcode, len, hash },
                Self::Other { opcode: its_opcode, len: its_len, hash: its_hash },
            ) => {
                (opcode, len) == (its_opcode, its_len)
                    && hash.zip(its_hash).is_none_or(|(a, b)| a == b)
            }
            _ => false,
        }
    }
}

struct Sent {
    frame: u64,
    psn: Psn,
    span: u32,
    content: Content,
}

/// A new request with the PSN of an earlier one.
#[derive(Clone, Copy)]
pub(super) struct Reuse {
    pub(super) frame: u64,
    pub(super) psn: Psn,
    pub(super) earlier_frame: u64,
    /// How many PSNs the earlier request took.
    pub(super) earlier_span: u32,
}

/// One side's latest requests.
#[derive(Default)]
pub(super) struct Recent(VecDeque<Sent>);

impl Recent {
    /// Takes the next request, and tells if that is new but has the PSN of an earlier one.
    pub(super) fn take(&mut self, frame: u64, data: &Data<'_>, request: Request) -> Option<Reuse> {
        let Request { psn, span, .. } = request;
        let content = Content::of(data);
        let has_psn =
            |sent: &&Sent| Psn::masked(psn.get().wrapping_sub(sent.psn.get())).get() < sent.span;
        if let Some(earlier) = self.0.iter().rev().find(has_psn) {
            let reuse =
                Reuse { frame, psn, earlier_frame: earlier.frame, earlier_span: earlier.span };
            return (!earlier.content.may_be_repeated_by(content)).then_some(reuse);
        }
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back(Sent { frame, psn, span, content });
        None
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.0.capacity() * size_of::<Sent>()
    }
}
