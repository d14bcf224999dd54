//! Following one connection's data, and holding it against what its handshake agreed.

mod findings;
mod nvme;
mod progress;

use std::collections::VecDeque;

use rdma_cep::mad::roce::{Aeth, Opcode};
use rdma_cep::mad::{PKey, Psn, QpType, Qpn, RetryCount};

pub(super) use self::progress::Moment;
use self::progress::{Progress, Request};
use super::finding::Finding;
use crate::capture::Data;

/// An ICRC is costly, and a wrong one shows at once.
const CHECKED_ICRCS: u32 = 8;
/// No QP has more READs and atomics outstanding.
const MAX_READS: usize = 256;

/// What the REQ and the REP say of one side's requests.
#[derive(Clone, Copy)]
pub(super) struct Agreed {
    pub(super) qpn: Qpn,
    pub(super) psn: Psn,
    /// The PSN that the sender itself expects.
    pub(super) own_psn: Psn,
    pub(super) mtu: Option<usize>,
    pub(super) traffic_class: u8,
    pub(super) pkey: PKey,
    pub(super) qp_type: Option<QpType>,
    /// The responder resources that the other side has offered.
    pub(super) reads: u8,
    pub(super) retry_count: RetryCount,
    pub(super) rnr_retry_count: RetryCount,
}

/// The data of one connection.
#[derive(Default)]
pub(super) struct Traffic {
    /// The requests of the passive side, and of the active one.
    sides: [Side; 2],
    nvme: nvme::Connect,
    /// The packets that the passive side and the active one have sent, and how many of each were captured twice.
    pub(super) packets: [u64; 2],
    pub(super) seen_twice: [u64; 2],
}

/// One side's requests, and the other's answers to them. Each fault has the first frame that shows it.
#[derive(Default)]
struct Side {
    first: Option<(u64, Psn)>,
    requests: u32,
    progress: Progress,
    is_answered: bool,
    /// The last PSNs of the READs and atomics that have not had their responses.
    reads: VecDeque<Psn>,
    /// The first of those that the other side's offer had no room for, and how many there were then.
    excess_read: Option<(u64, usize)>,
    /// A NAK that ends the connection.
    fatal_nak: Option<(u64, u8)>,
    wrong_qpn: Option<(u64, Qpn)>,
    has_right_qpn: bool,
    bad_icrc: Option<u64>,
    wrong_size: Option<(u64, usize)>,
    wrong_class: Option<(u64, u8)>,
    wrong_pkey: Option<(u64, PKey)>,
    wrong_type: Option<(u64, QpType)>,
}

/// UC and XRC number their operations as RC does, below the top three bits.
fn operation(data: &Data<'_>) -> Opcode {
    Opcode::masked(data.bytes[0] & 0x1f)
}

fn qp_type(data: &Data<'_>) -> QpType {
    match data.bytes[0] >> 5 {
        0 => QpType::Rc,
        1 => QpType::Uc,
        _ => QpType::Xrc,
    }
}

pub(super) fn is_response(data: &Data<'_>) -> bool {
    (Opcode::READ_RESPONSE_FIRST..=Opcode::ATOMIC_ACKNOWLEDGE).contains(&operation(data))
}

/// The syndrome of a NAK.
pub(super) fn nak_of(data: &Data<'_>) -> Option<u8> {
    data.bytes
        .get(12)
        .copied()
        .filter(|it| operation(data) == Opcode::ACKNOWLEDGE && *it > Aeth::ACK)
}

/// The bytes of data in a request, also if the capture has only its start.
fn data_len(data: &Data<'_>) -> usize {
    let xrc_header = if qp_type(data) == QpType::Xrc { 4 } else { 0 };
    let padding = usize::from(data.bytes[1] >> 4 & 3);
    data.len.saturating_sub(12 + xrc_header + operation(data).extension_len() + padding + 4)
}

fn request_of(data: &Data<'_>, mtu: Option<usize>) -> Request {
    let length_at = if qp_type(data) == QpType::Xrc { 28 } else { 24 };
    let read = data.bytes.get(length_at..).and_then(|rest| rest.first_chunk());
    let read =
        read.filter(|_| operation(data) == Opcode::READ_REQUEST).map(|it| u32::from_be_bytes(*it));
    let mtu = mtu.map(|mtu| mtu as u32);
    Request {
        psn: data.psn,
        // With no MTU known, the largest gives the fewest responses. The others then only seem unasked for.
        span: read.map_or(1, |len| len.div_ceil(mtu.unwrap_or(4096)).max(1)),
        size: read.zip(mtu).map_or(data_len(data) as u32, |(len, mtu)| len.min(mtu)),
        has_response: matches!(
            operation(data),
            Opcode::READ_REQUEST | Opcode::COMPARE_SWAP | Opcode::FETCH_ADD
        ),
    }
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
        let (side, request) =
            (&mut self.sides[sender], request_of(data, agreed.and_then(|it| it.mtu)));
        side.first.get_or_insert((at.frame, data.psn));
        side.requests = side.requests.saturating_add(1);
        if side.requests <= CHECKED_ICRCS && data.has_bad_icrc() {
            side.bad_icrc.get_or_insert(at.frame);
        }
        agreed.inspect(|agreed| side.compare(at.frame, data, request, agreed));
        if qp_type(data) != QpType::Uc && !is_closing {
            side.progress.on_request(at, request);
        }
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

impl Side {
    fn compare(&mut self, frame: u64, data: &Data<'_>, request: Request, agreed: &Agreed) {
        fn note<T>(first: &mut Option<(u64, T)>, frame: u64, value: T, is_wrong: bool) {
            if is_wrong && first.is_none() {
                *first = Some((frame, value));
            }
        }
        self.has_right_qpn |= data.qpn == agreed.qpn;
        note(&mut self.wrong_qpn, frame, data.qpn, data.qpn != agreed.qpn);
        let class = data.traffic_class.unwrap_or(agreed.traffic_class);
        note(&mut self.wrong_class, frame, class, (class ^ agreed.traffic_class) >> 2 != 0);
        let pkey = PKey::new(u16::from_be_bytes([data.bytes[2], data.bytes[3]]));
        note(&mut self.wrong_pkey, frame, pkey, !pkey.same_partition(agreed.pkey));
        note(
            &mut self.wrong_type,
            frame,
            qp_type(data),
            agreed.qp_type.is_some_and(|it| it != qp_type(data)),
        );

        use Opcode as O;
        let has_more = matches!(
            operation(data),
            O::SEND_FIRST | O::SEND_MIDDLE | O::WRITE_FIRST | O::WRITE_MIDDLE
        );
        // Where a capture leaves the ICRC off, the lengths of RoCEv2 alone can be trusted.
        if let Some(mtu) = agreed.mtu.filter(|_| data.traffic_class.is_some()) {
            let len = data_len(data);
            note(&mut self.wrong_size, frame, len, len > mtu || (has_more && len != mtu));
        }

        let last = Psn::masked(request.psn.get().wrapping_add(request.span - 1));
        if request.has_response && self.reads.len() < MAX_READS && !self.reads.contains(&last) {
            self.reads.retain(|&read| !self.progress.has_passed(read));
            self.reads.push_back(last);
            note(
                &mut self.excess_read,
                frame,
                self.reads.len(),
                self.reads.len() > agreed.reads.into(),
            );
        }
    }

    fn response(&mut self, at: Moment, data: &Data<'_>) {
        self.is_answered = true;
        match nak_of(data) {
            Some(syndrome) if syndrome > Aeth::NAK_SEQUENCE => {
                _ = self.fatal_nak.get_or_insert((at.frame, syndrome))
            }
            nak => self.progress.on_response(at, data.psn, nak),
        }
    }
}
