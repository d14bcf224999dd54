//! Rebuilding the InfiniBand packet round a MAD, as a record of the kind that `ibdump` writes.

use std::time::Duration;

use rdma_mad::roce::FRAME_LEN;
use rdma_mad::{Gid, MAD_LEN, PKey, Path, QKey};

const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 4;
const ERF_HEADER_LEN: usize = 16;
const UD_SEND_ONLY: u8 = 0x64;
/// What follows a local route header, and a global one.
const NEXT_IS_BTH: u8 = 2;
const NEXT_IS_GRH: u8 = 3;
const GLOBAL_NEXT_IS_BTH: u8 = 0x1b;

/// `path` leads from the sender to the recipient. Without both GIDs there is no global route header.
pub(super) fn record(time: Duration, path: &Path, pkey: PKey, mad: &[u8; MAD_LEN]) -> Vec<u8> {
    let is_global = ![path.local_gid(), path.remote_gid()].contains(&Gid::NONE);
    let global = if is_global { global_header(path) } else { Vec::new() };
    let words = (8 + global.len() + FRAME_LEN) as u16 / 4;
    let next = if is_global { NEXT_IS_GRH } else { NEXT_IS_BTH };
    let mut packet = vec![0, path.service_level().get() << 4 | next];
    packet.extend(
        [path.remote_lid().get(), words, path.local_lid().get()]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );
    packet.extend(global);
    let transport = packet.len();
    packet.extend([UD_SEND_ONLY, 0]);
    packet.extend(pkey.get().to_be_bytes());
    // The destination QP, the PSN, the Q_Key and the source QP.
    packet.extend([1, 0, QKey::MANAGEMENT.get(), 1].map(u32::to_be_bytes).as_flattened());
    packet.extend(mad);
    packet.extend(icrc(packet.clone(), transport).to_le_bytes());
    // The variant CRC is of one link, and no reader checks it.
    packet.extend([0; 2]);

    let fraction = (u64::from(time.subsec_nanos()) << 32) / 1_000_000_000;
    let mut record = (time.as_secs() << 32 | fraction).to_le_bytes().to_vec();
    record.extend([ERF_INFINIBAND, ERF_VARYING_LENGTH]);
    let lengths = [ERF_HEADER_LEN + packet.len(), 0, packet.len()];
    record.extend(lengths.map(|len| (len as u16).to_be_bytes()).as_flattened());
    record.extend(packet);
    record
}

fn global_header(path: &Path) -> Vec<u8> {
    let first = 6 << 28 | u32::from(path.traffic_class()) << 20 | path.flow_label().get();
    let mut header = first.to_be_bytes().to_vec();
    header.extend((FRAME_LEN as u16).to_be_bytes());
    header.extend([GLOBAL_NEXT_IS_BTH, path.hop_limit()]);
    header.extend([path.local_gid().octets(), path.remote_gid().octets()].as_flattened());
    header
}

/// Ones stand for what may change on the way. The transport headers begin at `transport`.
fn icrc(mut packet: Vec<u8>, transport: usize) -> u32 {
    packet[0] |= 0xf0;
    if transport > 8 {
        packet[..8].fill(0xff);
        packet[8] |= 0x0f;
        packet[9..12].fill(0xff);
        packet[15] = 0xff;
    }
    packet[transport + 4] = 0xff;
    crc32fast::hash(&packet)
}
