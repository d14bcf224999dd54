//! The invariant CRC, and the part that the IPv4 identification and flags play in it.
//!
//! A socket shows neither the identification nor "don't fragment", yet the ICRC covers both. A CRC is
//! linear, so a packet's ICRC is that for the identification 0 with "don't fragment" set, XOR a value
//! that depends only on how the packet differs from those.

use super::Hasher;
use super::frame::FRAME_LEN;
use crate::MAD_LEN;

/// The size of the ICRC.
pub(super) const LEN: usize = 4;
const BTH_LEN: usize = 12;

/// The longest IPv4 header, and UDP's.
const MAX_NETWORK_HEADERS: usize = 60 + 8;

/// The CRC of the IP and UDP headers, with ones for the fields that may change on the way.
pub(super) fn over_network_headers(headers: &[u8]) -> Hasher {
    let mut buffer = [0xff; 8 + MAX_NETWORK_HEADERS];
    // Eight bytes of ones lead, in place of InfiniBand's local route header.
    let covered = &mut buffer[..8 + headers.len()];
    let ip = &mut covered[8..];
    ip.copy_from_slice(headers);
    let variant: &[usize] = if ip[0] >> 4 == 4 {
        &[1, 8, 10, 11] // Type of service, time to live, checksum.
    } else {
        ip[0] |= 0x0f;
        &[1, 2, 3, 7] // Traffic class, flow label, hop limit.
    };
    for &offset in variant.iter().chain(&[headers.len() - 2, headers.len() - 1]) {
        ip[offset] = 0xff;
    }
    let mut crc = Hasher::new();
    crc.update(covered);
    crc
}

/// Continues `crc` over `bytes`, which begin with a BTH, with ones for its congestion bits.
pub(super) fn over_transport_headers(mut crc: Hasher, bytes: &[u8]) -> Hasher {
    let (bth, rest) = bytes.split_first_chunk::<BTH_LEN>().expect("callers have parsed a BTH");
    let mut bth = *bth;
    bth[4] = 0xff;
    crc.update(&bth);
    crc.update(rest);
    crc
}

/// Continues `crc` over the MAD, which is the last that it covers.
#[inline]
pub(super) fn finish(mut crc: Hasher, mad: &[u8; MAD_LEN]) -> u32 {
    crc.update(mad);
    crc.finalize()
}

/// The fields of an IPv4 header that the ICRC covers, and that a socket does not show. The default
/// is what our own sockets send.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Hidden {
    /// The identification.
    pub id: u16,
    /// Whether "don't fragment" is clear.
    pub may_fragment: bool,
}

impl Hidden {
    /// `change` is a difference in the header's second word, with the first byte lowest.
    #[inline]
    fn from_change(change: u32) -> Option<Self> {
        match change.to_le_bytes() {
            [high, low, flags @ (0 | 0x40), 0] => {
                Some(Self { id: u16::from_be_bytes([high, low]), may_fragment: flags != 0 })
            }
            _ => None,
        }
    }
}

/// Whether one sender's IPv4 packets of one kind may be fragmented, as far as that is known.
///
/// One flipped bit of a payload looks to a socket just like a change of "don't fragment". A sender
/// does not change that flag from packet to packet, so a packet that seems to is taken for damaged.
#[derive(Debug, Clone, Copy, Default)]
pub struct SenderHabit(Option<bool>);

impl SenderHabit {
    /// After a refusal the next packet decides anew, so a real change costs one repeat.
    #[inline]
    pub(super) fn allows(&mut self, Hidden { may_fragment, .. }: Hidden) -> bool {
        if self.0 == Some(may_fragment) {
            return true;
        }
        let is_first = self.0.is_none();
        self.0 = is_first.then_some(may_fragment);
        is_first
    }
}

const POLYNOMIAL: u32 = 0xedb8_8320;
/// The bits from the start of the identification to the end of the MAD.
const DISTANCE: usize = bytes_after_id(FRAME_LEN) * 8;

/// The bytes from the start of the identification to the ICRC, for a UDP payload of `len`.
const fn bytes_after_id(len: usize) -> usize {
    16 + 8 + len - LEN
}

/// The CRC register one zero bit later, which is its polynomial times x.
const fn step_forward(register: u32) -> u32 {
    if register & 1 == 0 { register >> 1 } else { register >> 1 ^ POLYNOMIAL }
}

/// The register one zero bit earlier.
const fn step_back(register: u32) -> u32 {
    if register >> 31 == 0 { register << 1 } else { (register ^ POLYNOMIAL) << 1 | 1 }
}

/// A linear map of 32 bits, as one table for each byte.
type Map = [[u32; 256]; 4];

/// Moves a difference in the CRC register over [`DISTANCE`] bits, forward or back.
const fn shift_map(forward: bool) -> Map {
    let mut map = [[0; 256]; 4];
    let mut bit = 0;
    while bit < 32 {
        let mut image = 1u32 << bit;
        let mut step = 0;
        while step < DISTANCE {
            image = if forward { step_forward(image) } else { step_back(image) };
            step += 1;
        }
        let (table, span) = (bit / 8, 1 << (bit % 8));
        let mut low = 0;
        while low < span {
            map[table][span + low] = map[table][low] ^ image;
            low += 1;
        }
        bit += 1;
    }
    map
}

static FORWARD: Map = shift_map(true);
static BACK: Map = shift_map(false);

#[inline]
fn apply(map: &Map, bytes: [u8; 4]) -> u32 {
    map.iter().zip(bytes).fold(0, |sum, (table, byte)| sum ^ table[usize::from(byte)])
}

/// What identification `id` changes in the ICRC of a packet that has no IP options.
#[inline]
pub(super) fn difference_of_id(id: u16) -> u32 {
    let [high, low] = id.to_be_bytes();
    apply(&FORWARD, [high, low, 0, 0])
}

/// The hidden fields that change the ICRC of a MAD's frame by `difference`, if any do.
#[inline]
pub(super) fn explanation(difference: u32) -> Option<Hidden> {
    Hidden::from_change(apply(&BACK, difference.to_le_bytes()))
}

/// The polynomial 1. A register holds its lowest power in its highest bit.
const ONE: u32 = 1 << 31;

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= if a & ONE != 0 { b } else { 0 };
        (a, b) = (a << 1, step_forward(b));
    }
    product
}

/// Multiplying by entry `k` moves a difference back over `2^k` bits.
static BACK_BY_POWER: [u32; 20] = {
    let mut powers = [step_back(ONE); 20];
    let mut k = 1;
    while k < powers.len() {
        powers[k] = multiply(powers[k - 1], powers[k - 1]);
        k += 1;
    }
    powers
};

/// As [`explanation`], for a UDP payload of any `len`, and without its tables.
pub(super) fn explanation_in(len: usize, difference: u32) -> Option<Hidden> {
    let bits = bytes_after_id(len) * 8;
    let powers = BACK_BY_POWER.iter().enumerate().filter(|(k, _)| bits >> k & 1 == 1);
    Hidden::from_change(powers.fold(difference, |moved, (_, &power)| multiply(moved, power)))
}
