//! What a data packet's headers say, also where the capture has only its start.

use rdma_cep::mad::QpType;
use rdma_cep::mad::roce::{Aeth, Opcode};

use super::progress::Request;
use crate::capture::Data;

/// UC and XRC number their operations as RC does, below the top three bits.
pub(super) fn operation(data: &Data<'_>) -> Opcode {
    Opcode::masked(data.bytes[0] & 0x1f)
}

pub(super) fn qp_type(data: &Data<'_>) -> QpType {
    match data.bytes[0] >> 5 {
        0 => QpType::Rc,
        1 => QpType::Uc,
        _ => QpType::Xrc,
    }
}

pub(in crate::explain) fn is_response(data: &Data<'_>) -> bool {
    (Opcode::READ_RESPONSE_FIRST..=Opcode::ATOMIC_ACKNOWLEDGE).contains(&operation(data))
}

/// The syndrome of a NAK.
pub(in crate::explain) fn nak_of(data: &Data<'_>) -> Option<u8> {
    data.bytes
        .get(12)
        .copied()
        .filter(|it| operation(data) == Opcode::ACKNOWLEDGE && *it > Aeth::ACK)
}

/// The bytes of data in a request, also if the capture has only its start.
pub(super) fn data_len(data: &Data<'_>) -> usize {
    let xrc_header = if qp_type(data) == QpType::Xrc { 4 } else { 0 };
    let padding = usize::from(data.bytes[1] >> 4 & 3);
    data.len.saturating_sub(12 + xrc_header + operation(data).extension_len() + padding + 4)
}

pub(super) fn request_of(data: &Data<'_>, mtu: Option<usize>) -> Request {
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
