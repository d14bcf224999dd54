//! Our own capture, written again in the forms that users save.

use std::io::Write;

use crate::run::own_capture;

#[derive(Clone)]
pub(crate) struct Frame {
    pub(crate) micros: u64,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) fn own_frames() -> Vec<Frame> {
    frames_of(&own_capture())
}

pub(crate) fn frames_of(path: &std::path::Path) -> Vec<Frame> {
    let mut reader = pcap_file::pcap::PcapReader::new(std::fs::File::open(path).unwrap()).unwrap();
    std::iter::from_fn(|| {
        let packet = reader.next_packet()?.unwrap();
        Some(Frame { micros: packet.timestamp().as_micros() as u64, bytes: packet.data().to_vec() })
    })
    .collect()
}

fn word(value: u32, big: bool) -> [u8; 4] {
    if big { value.to_be_bytes() } else { value.to_le_bytes() }
}

fn halves(first: u16, second: u16, big: bool) -> u32 {
    if big {
        u32::from(first) << 16 | u32::from(second)
    } else {
        u32::from(second) << 16 | u32::from(first)
    }
}

pub(crate) fn pcap_as(
    frames: &[Frame],
    link_type: u32,
    big: bool,
    nanos: bool,
    snap_len: usize,
) -> Vec<u8> {
    let magic = if nanos { 0xa1b2_3c4d } else { 0xa1b2_c3d4 };
    let mut file = [magic, halves(2, 4, big), 0, 0, snap_len as u32, link_type]
        .map(|value| word(value, big))
        .concat();
    for Frame { micros, bytes } in frames {
        let (fraction, kept) =
            (micros % 1_000_000 * if nanos { 1000 } else { 1 }, bytes.len().min(snap_len));
        file.extend(
            [(micros / 1_000_000) as u32, fraction as u32, kept as u32, bytes.len() as u32]
                .map(|value| word(value, big))
                .concat(),
        );
        file.extend(&bytes[..kept]);
    }
    file
}

pub(crate) fn pcap(frames: &[Frame], link_type: u32) -> Vec<u8> {
    pcap_as(frames, link_type, false, false, 65535)
}

/// Frames alternate between an Ethernet and a raw IP interface, and each has a comment.
fn pcapng(frames: &[Frame], big: bool) -> Vec<u8> {
    let block = |kind: u32, head: &[u32], data: &[u8]| {
        let mut body: Vec<_> =
            head.iter().flat_map(|&value| word(value, big)).chain(data.iter().copied()).collect();
        body.resize(body.len().next_multiple_of(4), 0);
        body.extend([word(halves(1, 4, big), big), *b"note", [0; 4]].concat());
        let len = word(body.len() as u32 + 12, big);
        [&word(kind, big)[..], &len, &body, &len].concat()
    };
    let mut file = block(0x0a0d_0d0a, &[0x1a2b_3c4d, halves(1, 0, big), u32::MAX, u32::MAX], &[]);
    file.extend(
        [1, 101].into_iter().flat_map(|link_type| block(1, &[halves(link_type, 0, big), 0], &[])),
    );
    for (Frame { micros, bytes }, interface) in frames.iter().zip([0, 1].into_iter().cycle()) {
        let data = &bytes[interface as usize * 14..];
        file.extend(block(
            6,
            &[
                interface,
                (micros >> 32) as u32,
                *micros as u32,
                data.len() as u32,
                data.len() as u32,
            ],
            data,
        ));
    }
    file.extend(block(5, &[0, 0, 0], &[]));
    file
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

/// A RoCEv2 frame's addresses as a global route header, and what follows its UDP header.
/// The ICRC is made anew, over ones in place of the local route header.
fn global(ethernet: &[u8]) -> Vec<u8> {
    let ip = &ethernet[14..];
    let mapped = |octets: &[u8]| [&[0; 10][..], &[0xff; 2], octets].concat();
    let (gids, payload) = if ip[0] >> 4 == 4 {
        ([mapped(&ip[12..16]), mapped(&ip[16..20])].concat(), &ip[28..])
    } else {
        (ip[8..40].to_vec(), &ip[48..])
    };
    let mut packet = [
        &[0x60, 0, 0, 0][..],
        &(payload.len() as u16).to_be_bytes(),
        &[0x1b, 1],
        &gids,
        &payload[..payload.len() - 4],
    ]
    .concat();
    let mut masked = [&[0xff; 8][..], &packet].concat();
    (masked[8], masked[9], masked[10], masked[11], masked[15], masked[52]) =
        (0x6f, 0xff, 0xff, 0xff, 0xff, 0xff);
    packet.extend(crc32fast::hash(&masked).to_le_bytes());
    packet
}

fn erf(frame: &Frame) -> Vec<u8> {
    let packet = global(&frame.bytes);
    let words = (8 + packet.len() as u16) / 4;
    let (source, destination) = (packet[23], packet[39]);
    let wire = [&[0, 3, 0, destination][..], &words.to_be_bytes(), &[0, source], &packet, &[0; 2]]
        .concat();
    let time =
        ((frame.micros / 1_000_000) << 32) | (((frame.micros % 1_000_000) << 32) / 1_000_000);
    let lengths = [16 + wire.len() as u16, 0, wire.len() as u16].map(u16::to_be_bytes).concat();
    [&time.to_le_bytes()[..], &[21, 4], &lengths, &wire].concat()
}

fn erf_ethernet(frame: &Frame, kind: u8) -> Vec<u8> {
    let lengths =
        [18 + frame.bytes.len() as u16, 0, frame.bytes.len() as u16].map(u16::to_be_bytes);
    [&[0; 8][..], &[kind, 4], &lengths.concat(), &[0, 0], &frame.bytes].concat()
}

/// `frame` behind `header`, in an IP packet of `protocol` between two switches.
fn tunnelled(frame: &Frame, protocol: u8, header: &[u8]) -> Vec<u8> {
    let len = ((20 + header.len() + frame.bytes.len()) as u16).to_be_bytes();
    let ip =
        [0x45, 0, len[0], len[1], 0, 0, 0, 0, 64, protocol, 0, 0, 198, 51, 100, 1, 198, 51, 100, 2];
    [&[2; 12][..], &[8, 0], &ip, header, &frame.bytes].concat()
}

fn vxlan(frame: &Frame) -> Vec<u8> {
    let udp = [40000, 4789, 16 + frame.bytes.len() as u16, 0].map(u16::to_be_bytes).concat();
    tunnelled(frame, 17, &[&udp[..], &[8, 0, 0, 0, 0, 0, 100, 0]].concat())
}

/// With times in picoseconds, and a comment that is not UTF-8, as hardware writes it.
pub(crate) fn pcapng_in_picoseconds(frames: &[Frame]) -> Vec<u8> {
    let block = |kind: u32, words: &[u32], data: &[u8]| {
        let mut body: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        body.extend(data);
        body.resize(body.len().next_multiple_of(4), 0);
        let len = (body.len() as u32 + 12).to_le_bytes();
        [&kind.to_le_bytes()[..], &len, &body, &len].concat()
    };
    let mut file = block(0x0a0d_0d0a, &[0x1a2b_3c4d, 1, !0, !0, 4 << 16 | 1], b"caf\xe9\0\0\0\0");
    file.extend(block(1, &[1, 0, 1 << 16 | 9, 12, 0], &[]));
    for Frame { micros, bytes } in frames {
        let (time, len) = ((micros - frames[0].micros) * 1_000_000, bytes.len() as u32);
        file.extend(block(6, &[0, (time >> 32) as u32, time as u32, len, len], bytes));
    }
    file
}

pub(crate) fn all() -> Vec<(&'static str, Vec<u8>)> {
    let frames = own_frames();
    let changed = |link_type, change: &dyn Fn(&Frame) -> Vec<u8>| {
        pcap(
            &frames
                .iter()
                .map(|frame| Frame { bytes: change(frame), ..frame.clone() })
                .collect::<Vec<_>>(),
            link_type,
        )
    };
    let gre = |header: &str| {
        let header = const_hex::decode(header.replace(' ', "")).unwrap();
        changed(1, &|frame| tunnelled(frame, 47, &header))
    };
    vec![
        ("big-endian", pcap_as(&frames, 1, true, false, 65535)),
        ("nanoseconds", pcap_as(&frames, 1, false, true, 65535)),
        ("big-endian nanoseconds", pcap_as(&frames, 1, true, true, 65535)),
        ("pcapng", pcapng(&frames, false)),
        ("big-endian pcapng", pcapng(&frames, true)),
        (
            "pcapng of two sections",
            [pcapng(&frames[..20], false), pcapng(&frames[20..], false)].concat(),
        ),
        ("gzip", gzip(&pcap(&frames, 1))),
        ("gzipped pcapng", gzip(&pcapng(&frames, false))),
        (
            "two VLAN tags",
            changed(1, &|Frame { bytes, .. }| {
                [&bytes[..12], &[0x88, 0xa8, 0, 5, 0x81, 0, 0, 7], &bytes[12..]].concat()
            }),
        ),
        (
            "FCS",
            changed(0x2400_0001, &|Frame { bytes, .. }| {
                [&bytes[..], &crc32fast::hash(bytes).to_le_bytes()].concat()
            }),
        ),
        (
            "cooked",
            changed(113, &|Frame { bytes, .. }| {
                [&[0, 0, 0, 1, 0, 6], &bytes[6..12], &[0, 0], &bytes[12..]].concat()
            }),
        ),
        (
            "cooked v2",
            changed(276, &|Frame { bytes, .. }| {
                [
                    &bytes[12..14],
                    &[0, 0, 0, 0, 0, 2, 0, 1, 0, 6],
                    &bytes[6..12],
                    &[0, 0],
                    &bytes[14..],
                ]
                .concat()
            }),
        ),
        ("raw IP", changed(101, &|frame| frame.bytes[14..].to_vec())),
        (
            "RoCE v1",
            changed(1, &|Frame { bytes, .. }| {
                [&bytes[..12], &[0x89, 0x15], &global(bytes)].concat()
            }),
        ),
        ("ERF", changed(197, &erf)),
        ("ERF Ethernet", changed(197, &|frame| erf_ethernet(frame, 2))),
        ("ERF coloured Ethernet", changed(197, &|frame| erf_ethernet(frame, 16))),
        ("VXLAN", changed(1, &vxlan)),
        ("GRE with a key", gre("2000 6558 00000007")),
        ("ERSPAN I", gre("0000 88be")),
        ("ERSPAN II", gre("1000 88be 00000001 10000001 00000000")),
        ("ERSPAN III", gre("1000 22eb 00000001 20000001 00000000 00000006")),
        (
            "ERSPAN III of a platform",
            gre("1000 22eb 00000001 20000001 00000000 00000007 0c000000 00000000"),
        ),
    ]
}
