//! The layouts of the IP and UDP headers, and their checksums.

use zerocopy::network_endian::U16;

pub(crate) const UDP: u8 = 17;
pub(crate) const DONT_FRAGMENT: u16 = 0x4000;
pub(crate) const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;

layout! {
    #[derive(Debug)]
    pub(crate) struct Ipv4 {
        pub(crate) version_and_words: u8,
        pub(crate) type_of_service: u8,
        pub(crate) total_len: U16,
        pub(crate) id: U16,
        pub(crate) fragment: U16,
        pub(crate) time_to_live: u8,
        pub(crate) protocol: u8,
        pub(crate) checksum: U16,
        pub(crate) source: [u8; 4],
        pub(crate) destination: [u8; 4],
    }
}

layout! {
    #[derive(Debug)]
    pub(crate) struct Ipv6 {
        pub(crate) version_class_and_label: [u8; 4],
        pub(crate) payload_len: U16,
        pub(crate) next_header: u8,
        pub(crate) hop_limit: u8,
        pub(crate) source: [u8; 16],
        pub(crate) destination: [u8; 16],
    }
}

layout! {
    pub(crate) struct Udp {
        pub(crate) source_port: U16,
        pub(crate) destination_port: U16,
        pub(crate) len: U16,
        pub(crate) checksum: U16,
    }
}

/// The checksum of `parts`, with `start` added. Only the last part that has bytes may have an odd length.
pub(crate) fn internet_checksum(start: u32, parts: [&[u8]; 3]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(pair.get(1).copied().unwrap_or(0));
    let words = parts.into_iter().flat_map(|part| part.chunks(2)).map(word);
    let sum = start + words.sum::<u32>();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded & 0xffff) + (folded >> 16)) as u16
}

/// The UDP checksum of `datagram`, whatever its checksum field holds. `addresses` are the source
/// and the destination, as the IP header has them.
pub(crate) fn udp_checksum(addresses: &[u8], datagram: &[u8]) -> u16 {
    let (header, payload) = datagram.split_at(size_of::<Udp>());
    let rest = datagram.len() as u32 + u32::from(UDP);
    match internet_checksum(rest, [addresses, &header[..6], payload]) {
        // 0 would say that there is no checksum.
        0 => 0xffff,
        checksum => checksum,
    }
}

/// The checksum of an IPv4 header, whatever its checksum field holds.
pub(crate) fn ipv4_checksum(header: &[u8]) -> u16 {
    internet_checksum(0, [&header[..10], &header[12..], &[]])
}
