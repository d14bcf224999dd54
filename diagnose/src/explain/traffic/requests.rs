//! Holding one side's requests against what the handshake agreed.

use std::collections::VecDeque;

use rdma_cep::mad::linux::Objection;
use rdma_cep::mad::roce::{Aeth, Opcode};
use rdma_cep::mad::{PKey, Psn, QpType, Qpn, RetryCount};

use super::packet::{data_len, nak_of, operation, qp_type, request_of};
use super::progress::{Moment, Progress, Request};
use super::reuse::{Recent, Reuse};
use crate::capture::{Data, Link};
use crate::explain::lint;

/// An ICRC is costly, and a wrong one shows at once.
const CHECKED_ICRCS: u32 = 8;
/// No QP has more READs and atomics outstanding.
const MAX_READS: usize = 256;

/// What the REQ and the REP say of one side's requests.
#[derive(Clone, Copy)]
pub(in crate::explain) struct Agreed {
    pub(in crate::explain) qpn: Qpn,
    pub(in crate::explain) psn: Psn,
    /// The PSN that the sender itself expects.
    pub(in crate::explain) own_psn: Psn,
    pub(in crate::explain) mtu: Option<usize>,
    pub(in crate::explain) traffic_class: u8,
    pub(in crate::explain) pkey: PKey,
    pub(in crate::explain) qp_type: Option<QpType>,
    /// The responder resources that the other side has offered.
    pub(in crate::explain) reads: u8,
    pub(in crate::explain) retry_count: RetryCount,
    pub(in crate::explain) rnr_retry_count: RetryCount,
}

/// One side's requests, and the other's answers to them. Each fault has the first frame that shows it.
#[derive(Default)]
pub(super) struct Requests {
    pub(super) first: Option<(u64, Psn)>,
    pub(super) requests: u32,
    pub(super) progress: Progress,
    pub(super) is_answered: bool,
    /// The last PSNs of the READs and atomics that have not had their responses.
    pub(super) reads: VecDeque<Psn>,
    /// The first of those that the other side's offer had no room for, and how many there were then.
    pub(super) excess_read: Option<(u64, usize)>,
    /// A NAK that ends the connection.
    pub(super) fatal_nak: Option<(u64, u8)>,
    pub(super) wrong_qpn: Option<(u64, Qpn)>,
    pub(super) has_right_qpn: bool,
    pub(super) bad_icrc: Option<u64>,
    /// A header that Linux would not take.
    pub(super) flaw: Option<Box<(u64, Objection)>>,
    recent: Recent,
    pub(super) reuse: Option<Reuse>,
    pub(super) wrong_size: Option<(u64, usize)>,
    pub(super) wrong_class: Option<(u64, u8)>,
    pub(super) wrong_pkey: Option<(u64, PKey)>,
    pub(super) wrong_type: Option<(u64, QpType)>,
}

impl Requests {
    pub(super) fn request(
        &mut self,
        at: Moment,
        data: &Data<'_>,
        agreed: Option<&Agreed>,
        is_closing: bool,
    ) {
        let request = request_of(data, agreed.and_then(|it| it.mtu));
        self.first.get_or_insert((at.frame, data.psn));
        self.requests = self.requests.saturating_add(1);
        if self.requests <= CHECKED_ICRCS && data.has_bad_icrc() {
            self.bad_icrc.get_or_insert(at.frame);
        }
        // Of a packet that the capture has cut short, the lengths and checksums say nothing.
        if self.requests <= CHECKED_ICRCS && self.flaw.is_none() && data.bytes.len() == data.len {
            let objection = lint::headers(Link::default(), data.ip_packet);
            self.flaw =
                objection.filter(|it| !it.may_be_offloaded()).map(|it| Box::new((at.frame, it)));
        }
        if let Some(agreed) = agreed {
            self.compare(at.frame, data, request, agreed);
        }
        if qp_type(data) != QpType::Uc && !is_closing {
            match self.recent.take(at.frame, data, request) {
                Some(reuse) => _ = self.reuse.get_or_insert(reuse),
                None => self.progress.on_request(at, request),
            }
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let flaw = self.flaw.as_deref().map_or(0, size_of_val);
        self.reads.capacity() * size_of::<Psn>() + self.recent.heap_bytes() + flaw
    }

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

    pub(super) fn response(&mut self, at: Moment, data: &Data<'_>) {
        self.is_answered = true;
        match nak_of(data) {
            Some(syndrome) if syndrome > Aeth::NAK_SEQUENCE => {
                _ = self.fatal_nak.get_or_insert((at.frame, syndrome))
            }
            nak => self.progress.on_response(at, data.psn, nak),
        }
    }
}
