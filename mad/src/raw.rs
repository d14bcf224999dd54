//! Fields by name and position, for programs that write messages which may be wrong on purpose.

use crate::{Gid, Kind, MAD_LEN, Value};

const HEADER_BITS: u16 = 24 * 8;

/// A value did not suit its [`Field`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FieldError {
    /// The field, named here, takes a number up to this.
    #[error("{0} takes a number from 0 to {1}")]
    Number(&'static str, u64),
    /// The field, named here, takes up to this many bytes.
    #[error("{0} takes up to {1} bytes")]
    Bytes(&'static str, usize),
    /// The field, named here, takes a GID.
    #[error("{0} takes a GID or an IP address")]
    Gid(&'static str),
}

/// A field of a MAD. It reads and writes plain bytes, which need not be a valid message.
///
/// ```
/// use rdma_mad::{Field, Kind, Mad, Req, Value};
///
/// let mut bytes = *Mad::new(1, &Req::default()).as_bytes();
/// Field::named(Kind::Req, "class_version").unwrap().write(&mut bytes, Value::Number(9))?;
/// assert!(Mad::parse(&bytes).is_err());
/// # Ok::<(), rdma_mad::FieldError>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Field {
    name: &'static str,
    /// The first bit and the width of each of its pieces, the most significant first.
    pieces: &'static [(u16, u16)],
}

/// Each piece is `byte/bit: width`, counted from `$base`, with bit 0 the most significant.
macro_rules! fields {
    ($base:expr, $prefix:literal; $($name:ident $($byte:literal $(/ $bit:literal)?: $width:literal)&+,)*) => {
        &[$(Field {
            name: concat!($prefix, stringify!($name)),
            pieces: &[$(($base + $byte * 8 $(+ $bit)?, $width)),+],
        },)*]
    };
    ($($rest:tt)*) => { fields!(HEADER_BITS, ""; $($rest)*) };
}

macro_rules! path {
    ($byte:literal, $prefix:literal) => {
        fields! { HEADER_BITS + $byte * 8, $prefix;
            local_lid 0: 16, remote_lid 2: 16, local_gid 4: 128, remote_gid 20: 128,
            flow_label 36: 20, packet_rate 39/2: 6, traffic_class 40: 8, hop_limit 41: 8,
            service_level 42: 4, subnet_local 42/4: 1, ack_timeout 43: 5,
        }
    };
}

type Fields = &'static [Field];

const HEADER: Fields = fields! { 0, "";
    base_version 0: 8, management_class 1: 8, class_version 2: 8, method 3: 8, mad_status 4: 16,
    tid 8: 64, attribute 16: 16, ece_options 20: 32,
};
const IDS: Fields = fields! { local_comm_id 0: 32, remote_comm_id 4: 32, };
const REQ: Fields = fields! {
    local_comm_id 0: 32, ece_vendor 5: 24, service_id 8: 64, local_ca_guid 16: 64, local_qkey 28: 32,
    local_qpn 32: 24, responder_resources 35: 8, initiator_depth 39: 8,
    remote_response_timeout 43: 5, transport_type 43/5: 2, flow_control 43/7: 1, starting_psn 44: 24,
    local_response_timeout 47: 5, retry_count 47/5: 3, pkey 48: 16, mtu 50: 4, rnr_retry_count 50/5: 3,
    max_cm_retries 51: 4, srq 51/4: 1, extended_type 51/5: 3, pdata 140: 736,
};
const REP: Fields = fields! {
    local_qkey 8: 32, local_qpn 12: 24, xrc_qpn 16: 24, starting_psn 20: 24,
    ece_vendor 15: 8 & 19: 8 & 23: 8, responder_resources 24: 8, initiator_depth 25: 8,
    target_ack_delay 26: 5, failover 26/5: 2, flow_control 26/7: 1, rnr_retry_count 27: 3,
    srq 27/3: 1, local_ca_guid 28: 64, pdata 36: 1568,
};
const MRA: Fields = fields! { subject 8: 2, service_timeout 9: 5, pdata 10: 1776, };
const REJ: Fields =
    fields! { subject 8: 2, ari_len 9: 7, reason 10: 16, ari 12: 576, pdata 84: 1184, };
const ONLY_PDATA: Fields = fields! { pdata 8: 1792, };
const DREQ: Fields = fields! { remote_qpn 8: 24, pdata 12: 1760, };
const SIDR_REQ: Fields =
    fields! { request_id 0: 32, pkey 4: 16, service_id 8: 64, pdata 16: 1728, };
const SIDR_REP: Fields = fields! {
    request_id 0: 32, status 4: 8, info_len 5: 8, ece_vendor 6: 16 & 11: 8, qpn 8: 24,
    service_id 12: 64, qkey 20: 32, info 24: 576, pdata 96: 1088,
};
const LAP: Fields = fields! { remote_qpn 12: 24, remote_response_timeout 15: 5, pdata 64: 1344, };
const LAP_PATH: Fields = fields! { HEADER_BITS, "alternate_path_";
    local_lid 20: 16, remote_lid 22: 16, local_gid 24: 128, remote_gid 40: 128, flow_label 56: 20,
    traffic_class 59: 8, hop_limit 60: 8, packet_rate 61/2: 6, service_level 62: 4,
    subnet_local 62/4: 1, ack_timeout 63: 5,
};
const APR: Fields = fields! { info_len 8: 8, status 9: 8, info 12: 576, pdata 84: 1184, };
const PRIMARY_PATH: Fields = path!(52, "primary_path_");
const ALTERNATE_PATH: Fields = path!(96, "alternate_path_");

impl Field {
    /// Every field of a kind of message, those of the MAD's header first. They are named as
    /// [`Message::for_each_field`](crate::Message::for_each_field) names them, and a path's fields
    /// have its name before theirs, as in `primary_path_local_gid`.
    pub fn all(kind: Kind) -> impl Iterator<Item = Self> {
        let groups: &[Fields] = match kind {
            Kind::Req => &[HEADER, REQ, PRIMARY_PATH, ALTERNATE_PATH],
            Kind::Mra => &[HEADER, IDS, MRA],
            Kind::Rej => &[HEADER, IDS, REJ],
            Kind::Rep => &[HEADER, IDS, REP],
            Kind::Rtu | Kind::Drep => &[HEADER, IDS, ONLY_PDATA],
            Kind::Dreq => &[HEADER, IDS, DREQ],
            Kind::SidrReq => &[HEADER, SIDR_REQ],
            Kind::SidrRep => &[HEADER, SIDR_REP],
            Kind::Lap => &[HEADER, IDS, LAP, LAP_PATH],
            Kind::Apr => &[HEADER, IDS, APR],
        };
        groups.iter().flat_map(|group| group.iter().copied())
    }

    /// One of [`all`](Self::all).
    pub fn named(kind: Kind, name: &str) -> Option<Self> {
        Self::all(kind).find(|field| field.name == name)
    }

    /// A message of this kind that has only its header.
    pub fn blank(kind: Kind) -> [u8; MAD_LEN] {
        let mut bytes = *crate::Mad::new(0, &crate::Rtu::default()).as_bytes();
        bytes[17] = kind as u8;
        bytes
    }

    /// Its name.
    pub fn name(self) -> &'static str {
        self.name
    }

    fn width(self) -> usize {
        self.pieces.iter().map(|&(_, width)| usize::from(width)).sum()
    }

    fn bits(self) -> impl DoubleEndedIterator<Item = (usize, u8)> {
        let bits = self.pieces.iter().flat_map(|&(first, width)| first..first + width);
        bits.map(|bit| (usize::from(bit / 8), 0x80 >> (bit % 8)))
    }

    fn bytes(self) -> core::ops::Range<usize> {
        let first = usize::from(self.pieces[0].0 / 8);
        first..first + self.width() / 8
    }

    /// Its value: a [`Number`](Value::Number), a [`LongId`](Value::LongId), a [`Gid`](Value::Gid)
    /// or all of its [`Bytes`](Value::Bytes).
    pub fn read(self, mad: &[u8; MAD_LEN]) -> Value<'_> {
        let number =
            || self.bits().fold(0, |sum, (at, bit)| sum << 1 | u64::from(mad[at] & bit != 0));
        match self.width() {
            ..=32 => Value::Number(number() as u32),
            33..=64 => Value::LongId(number()),
            _ => match mad[self.bytes()].try_into() {
                Ok(gid) => Value::Gid(Gid::new(gid)),
                Err(_) => Value::Bytes(&mad[self.bytes()]),
            },
        }
    }

    /// Writes any value that fits. Bytes are padded with zeros, and set no length field.
    pub fn write(self, mad: &mut [u8; MAD_LEN], value: Value<'_>) -> Result<(), FieldError> {
        let number = match value {
            Value::Number(number) | Value::Id(number) | Value::Code(number, _) => {
                Some(number.into())
            }
            Value::LongId(number) => Some(number),
            _ => None,
        };
        match (self.width(), value) {
            (width @ ..=64, _) => {
                let max = u64::MAX >> (64 - width);
                let number =
                    number.filter(|it| *it <= max).ok_or(FieldError::Number(self.name, max))?;
                for (place, (at, bit)) in self.bits().rev().enumerate() {
                    mad[at] = if number >> place & 1 == 1 { mad[at] | bit } else { mad[at] & !bit };
                }
            }
            (128, Value::Gid(gid)) => mad[self.bytes()].copy_from_slice(&gid.octets()),
            (128, _) => return Err(FieldError::Gid(self.name)),
            (width, Value::Bytes(bytes)) if bytes.len() <= width / 8 => {
                mad[self.bytes()].fill(0);
                mad[self.bytes()][..bytes.len()].copy_from_slice(bytes);
            }
            (width, _) => return Err(FieldError::Bytes(self.name, width / 8)),
        }
        Ok(())
    }
}
