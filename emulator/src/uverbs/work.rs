//! Reading work requests out of the entries of rings. An entry may hold anything.

use rdma_cep::Qpn;
use rdma_cep::mad::QKey;
use rdma_qp::{Bind, Data, Destination, Extra, Operation, Receive, Request, Span};
use zerocopy::FromBytes;

use super::abi::{
    AtomicOperands, BindOperands, Buffers, DatagramOperands, RdmaOperands, ReceiveEntry, SendEntry,
    Sge,
};
use super::domain::Domain;

/// `enum ibv_send_flags`.
const FENCE: u32 = 1;
const SIGNALED: u32 = 2;
const SOLICITED: u32 = 4;
const INLINE: u32 = 8;

fn split<T: FromBytes>(bytes: &[u8]) -> (T, &[u8]) {
    T::read_from_prefix(bytes)
        .map_err(drop)
        .expect("a slot has room for an entry, and an entry for its operands")
}

fn spans(buffers: Buffers, rest: &[u8]) -> Option<Vec<Span>> {
    let sges = rest.as_chunks::<{ size_of::<Sge>() }>().0.get(..buffers.count as usize)?;
    Some(
        sges.iter()
            .map(|sge| split(sge).0)
            .map(|Sge { address, len, key }| Span { address, len, key })
            .collect(),
    )
}

/// A receive whose list does not fit its slot has room for nothing.
pub(super) fn receive(slot: &[u8]) -> Receive {
    let (ReceiveEntry { id, buffers, .. }, rest) = split(slot);
    Receive { id, spans: spans(buffers, rest).unwrap_or_default() }
}

pub(super) fn request(slot: &[u8], domain: &Domain, signals_all: bool) -> Request {
    let (entry, rest): (SendEntry, _) = split(slot);
    // `ibv_wr_set_inline_data` and an atomic write leave data with no flag to say so.
    let data = match entry.flags & INLINE != 0 || entry.buffers.count == 0 {
        true => rest.get(..entry.buffers.len as usize).map(|bytes| Data::Inline(bytes.into())),
        false => spans(entry.buffers, rest).map(Data::Spans),
    };
    let data = data
        .map(|data| if data == Data::Inline(Vec::new()) { Data::Spans(Vec::new()) } else { data });
    let DatagramOperands { qpn, qkey, address_handle, .. } = split(&entry.operands).0;
    Request {
        id: entry.id,
        operation: data.as_ref().map_or(Operation::Malformed, |_| operation(&entry)),
        data: data.unwrap_or(Data::Spans(Vec::new())),
        destination: domain.address(address_handle).map(|path| Destination {
            path,
            qpn: Qpn::masked(qpn),
            qkey: QKey::new(qkey),
        }),
        is_signaled: signals_all || entry.flags & SIGNALED != 0,
        is_solicited: entry.flags & SOLICITED != 0,
        is_fenced: entry.flags & FENCE != 0,
    }
}

/// The opcodes are those of `enum ibv_wr_opcode`.
fn operation(entry: &SendEntry) -> Operation {
    let RdmaOperands { address, key, .. } = split(&entry.operands).0;
    let atomic: AtomicOperands = split(&entry.operands).0;
    let named_key = u32::from_ne_bytes(entry.extra);
    match entry.opcode {
        0 => Operation::Write { address, key, immediate: None },
        1 => Operation::Write { address, key, immediate: Some(entry.extra) },
        2 => Operation::Send(Extra::None),
        3 => Operation::Send(Extra::Immediate(entry.extra)),
        4 => Operation::Read { address, key },
        5 => Operation::CompareSwap {
            address,
            key: atomic.key,
            compare: atomic.compare_or_add,
            swap: atomic.swap,
        },
        6 => Operation::FetchAdd { address, key: atomic.key, add: atomic.compare_or_add },
        7 => Operation::Invalidate { key: named_key },
        8 => {
            let BindOperands { address, len, region, window, new_key, access } =
                split(&entry.operands).0;
            let access = rdma_qp::Access::from_bits_truncate(access);
            Operation::Bind(Bind { window, new_key, region, address, len, access })
        }
        9 => Operation::Send(Extra::Invalidate(named_key)),
        15 => Operation::AtomicWrite { address, key },
        _ => Operation::Malformed,
    }
}
