//! Turning the entries of rings into a QP's work. An entry may hold anything.

use rdma_cep::Qpn;
use rdma_cep::mad::{Path, QKey};
use rdma_qp::{Access, Bind, Data, Destination, Extra, Operation, Receive, Request, Span};
use zerocopy::FromZeros;

use super::description::{Description, Limit, Limits};
use super::domain::Domain;
use super::layouts::{AddressVector, CopiedAddress};
use super::transitions::path_of;
use crate::abi::word::Word;
use crate::abi::work::{self, Payload, Sge, Sges, flag, opcode};

fn spans(sges: Sges<'_>) -> Vec<Span> {
    sges.iter().map(|Sge { address, len, key }| Span { address, len, key }).collect()
}

pub(super) fn receive(slot: &[Word]) -> Receive {
    let entry = work::Receive::read(slot).expect("a slot has room for an entry");
    Receive { id: entry.id, spans: spans(entry.sges) }
}

/// A datagram's path. A provider from before address handles had numbers copies the address itself.
fn path_to(entry: &work::Send<'_>, device: &Description, domain: &Domain) -> Option<Path> {
    if let (_, address @ 1..) = entry.destination() {
        return domain.addresses.borrow().get(&address).copied();
    }
    let CopiedAddress { port, dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } =
        zerocopy::transmute!(entry.address_vector());
    let vector = AddressVector {
        port,
        dgid,
        flow_label,
        sgid_index,
        hop_limit,
        traffic_class,
        is_global: 1,
        ..FromZeros::new_zeroed()
    };
    (port != 0).then(|| path_of(device, &vector).ok())?
}

pub(super) fn request(
    slot: &[Word],
    device: &Description,
    domain: &Domain,
    signals_all: bool,
) -> Request {
    let entry = work::Send::read(slot).expect("a slot has room for an entry");
    let data = match entry.payload {
        None | Some(Payload::Inline(_, 0)) => Data::Spans(Vec::new()),
        Some(Payload::Inline(words, len)) => Data::Inline(
            words.iter().flat_map(|word| word.get().to_ne_bytes()).take(len as usize).collect(),
        ),
        Some(Payload::Registered(sges)) => Data::Spans(spans(sges)),
    };
    let ([qpn, qkey], _) = entry.destination();
    Request {
        id: entry.id,
        operation: entry.payload.map_or(Operation::Malformed, |_| operation(&entry)),
        data,
        destination: path_to(&entry, device, domain).map(|path| Destination {
            path,
            qpn: Qpn::masked(qpn),
            qkey: QKey::new(qkey),
        }),
        is_signaled: signals_all || entry.flags & flag::SIGNALED != 0,
        is_solicited: entry.flags & flag::SOLICITED != 0,
        is_fenced: entry.flags & flag::FENCE != 0,
    }
}

/// The limit that a request passes, if the device has been given another adapter's limits.
pub(super) fn passed_limit(request: &Request, limits: &Limits) -> Option<Limit> {
    let spans = request.data.spans();
    let (limit, value) = match request.operation {
        Operation::CompareSwap { .. } | Operation::FetchAdd { .. } => (Limit::Atomics, 1),
        Operation::Read { .. } if spans.len() as u64 > limits[Limit::ReadSges] => {
            (Limit::ReadSges, spans.len() as u64)
        }
        _ => (Limit::Message, spans.iter().map(|span| u64::from(span.len)).sum()),
    };
    (limits[limit] < limit.most() && value > limits[limit]).then_some(limit)
}

fn operation(entry: &work::Send<'_>) -> Operation {
    let ((address, key), immediate) = (entry.remote(), entry.extra.to_ne_bytes());
    match entry.opcode {
        opcode::WRITE => Operation::Write { address, key, immediate: None },
        opcode::WRITE_WITH_IMMEDIATE => {
            Operation::Write { address, key, immediate: Some(immediate) }
        }
        opcode::SEND => Operation::Send(Extra::None),
        opcode::SEND_WITH_IMMEDIATE => Operation::Send(Extra::Immediate(immediate)),
        opcode::SEND_WITH_INVALIDATE => Operation::Send(Extra::Invalidate(entry.extra)),
        opcode::READ => Operation::Read { address, key },
        opcode::COMPARE_SWAP => {
            let (address, key, compare, swap) = entry.atomic();
            Operation::CompareSwap { address, key, compare, swap }
        }
        opcode::FETCH_ADD => {
            let (address, key, add, _) = entry.atomic();
            Operation::FetchAdd { address, key, add }
        }
        opcode::ATOMIC_WRITE => Operation::AtomicWrite { address, key },
        opcode::INVALIDATE => Operation::Invalidate { key: entry.extra },
        opcode::BIND => {
            let (address, len, [region, window], [new_key, access]) = entry.binding();
            let access = Access::from_bits_truncate(access);
            Operation::Bind(Bind { window, new_key, region, address, len, access })
        }
        _ => Operation::Malformed,
    }
}
