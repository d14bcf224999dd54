//! Following one connection's data, and holding it against what its handshake agreed.

mod findings;
mod nvme;
mod packet;
mod progress;
mod requests;

use rdma_cep::mad::Psn;

pub(super) use self::packet::{is_response, nak_of};
pub(super) use self::progress::Moment;
pub(super) use self::requests::Agreed;
use self::requests::Requests;
use super::finding::Finding;
use crate::capture::Data;

/// The data of one connection.
#[derive(Default)]
pub(super) struct Traffic {
    /// The requests of the passive side, and of the active one.
    sides: [Requests; 2],
    nvme: nvme::Connect,
    /// The packets that the passive side and the active one have sent, and how many of each were captured twice.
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
        from_active: bool,
        agreed: Option<&Agreed>,
        is_closing: bool,
    ) {
        let sender = usize::from(from_active);
        self.packets[sender] += 1;
        if is_response(data) {
            return self.sides[1 - sender].response(at, data);
        }
        self.nvme.take(at.frame, data, from_active);
        self.sides[sender].request(at, data, agreed, is_closing);
    }

    pub(super) fn has_begun(&self, from_active: bool) -> bool {
        self.sides[usize::from(from_active)].has_right_qpn
    }

    /// Whether a response with `psn` could be for the requests of this side.
    pub(super) fn awaits(&self, from_active: bool, psn: Psn) -> bool {
        self.sides[usize::from(from_active)].progress.awaits(psn)
    }

    /// Takes the active side of `other` for our passive one.
    pub(super) fn join(&mut self, other: Self) {
        let [_, theirs] = other.sides;
        (self.sides[0], self.packets[0], self.seen_twice[0]) =
            (theirs, other.packets[1], other.seen_twice[1]);
    }

    /// Whether anything was sent again for lack of an answer, or for a gap.
    pub(super) fn has_repeats(&self) -> bool {
        self.sides.iter().any(|side| side.progress.resent.count > 0 || side.progress.gaps.count > 0)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.nvme.heap_bytes()
            + self.sides.iter().map(|side| side.reads.capacity() * size_of::<Psn>()).sum::<usize>()
    }

    /// `sees_answers` is whether the capture has the other direction at all.
    pub(super) fn findings(
        &self,
        agreed: impl Fn(bool) -> Option<Agreed>,
        sees_answers: bool,
    ) -> Vec<Finding> {
        let of_side = |(from_active, name)| {
            self.sides[usize::from(from_active)].findings(
                name,
                agreed(from_active).as_ref(),
                sees_answers,
            )
        };
        let refusal = if let nvme::Connect::Refused(finding) = &self.nvme {
            Some(*finding.clone())
        } else {
            None
        };
        [(true, "active"), (false, "passive")]
            .into_iter()
            .flat_map(of_side)
            .chain(refusal)
            .collect()
    }

    /// How many packets came after one that was sent later.
    pub(super) fn out_of_order(&self) -> u32 {
        self.sides.iter().map(|side| side.progress.out_of_order).sum()
    }
}
