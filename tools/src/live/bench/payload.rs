//! The private data of a cycle: full length, and different for each message.

use rdma_cep::mad::{IpCmHeader, Kind};
use rdma_cep::{Cid, Manager};

static COUNTING: [u8; 256] = {
    let mut bytes = [0; 256];
    let mut index = 0;
    while index < bytes.len() {
        bytes[index] = index as u8;
        index += 1;
    }
    bytes
};

pub(super) fn of(kind: Kind) -> &'static [u8] {
    let len = kind.pdata_len() - if kind == Kind::Req { IpCmHeader::LEN } else { 0 };
    &COUNTING[kind as usize..][..len]
}

/// Reads a message's private data back by cid, and says whether it is what was sent.
pub(super) fn arrived(manager: &Manager, cid: Cid, kind: Kind) -> bool {
    matches!(manager.get_pdata_of(cid, kind), Ok(Some(pdata)) if pdata.data() == of(kind))
}
