//! Following one connection's data, and holding it against what its handshake agreed.

mod findings;
mod nvme;
mod packet;
mod progress;
mod requests;
mod reuse;

use rdma_cep::mad::Psn;

pub(super) use self::packet::{is_response, nak_of};
pub(super) use self::progress::Moment;
pub(super) use self::requests::Agreed;
use self::requests::Requests;
use super::finding::Finding;
use super::side::Side;
use crate::capture::Data;

/// The data of one connection.
#[derive(Default)]
pub(super) struct Traffic {
    /// The requests of each side.
    sides: [Requests; 2],
    nvme: nvme::Connect,
    /// The packets that each side has sent, and how many of each were captured twice.
    pub(super) packets: [u64; 2],
    pub(super) seen_twice: [u64; 2],
}

impl Traffic {
    /// `agreed` is for the requests of the packet's sender. Once the connection `is_closing`, a QP may
    /// have stopped, so a request that is repeated then says nothing.
    pub(super) fn take(
        &mut self,
        at: Moment,
        data: &Data<'_>,
        from: Side,
        agreed: Option<&Agreed>,
        is_closing: bool,
    ) {
        self.packets[from] += 1;
        if is_response(data) {
            return self.sides[!from].response(at, data);
        }
        self.nvme.take(at.frame, data, from);
        self.sides[from].request(at, data, agreed, is_closing);
    }

    pub(super) fn has_begun(&self, from: Side) -> bool {
        self.sides[from].has_right_qpn
    }

    /// Whether a response with `psn` could be for the requests of this side.
    pub(super) fn awaits(&self, from: Side, psn: Psn) -> bool {
        self.sides[from].progress.awaits(psn)
    }

    /// Takes the active side of `other` for our passive one.
    pub(super) fn join(&mut self, other: Self) {
        let [theirs, _] = other.sides;
        self.sides[Side::Passive] = theirs;
        self.packets[Side::Passive] = other.packets[Side::Active];
        self.seen_twice[Side::Passive] = other.seen_twice[Side::Active];
    }

    /// Whether anything was sent again for lack of an answer, or for a gap.
    pub(super) fn has_repeats(&self) -> bool {
        self.sides.iter().any(|side| side.progress.resent.count > 0 || side.progress.gaps.count > 0)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.nvme.heap_bytes() + self.sides.iter().map(Requests::heap_bytes).sum::<usize>()
    }

    /// `sees_answers` is whether the capture has the other direction at all.
    pub(super) fn findings(
        &self,
        agreed: impl Fn(Side) -> Option<Agreed>,
        sees_answers: bool,
    ) -> Vec<Finding> {
        let of_side =
            |from: Side| self.sides[from].findings(from, agreed(from).as_ref(), sees_answers);
        let refusal = if let nvme::Connect::Refused(finding) = &self.nvme {
            Some(*finding.clone())
        } else {
            None
        };
        Side::BOTH.into_iter().flat_map(of_side).chain(refusal).collect()
    }

    /// How many packets came after one that was sent later.
    pub(super) fn out_of_order(&self) -> u32 {
        self.sides.iter().map(|side| side.progress.out_of_order).sum()
    }
}
