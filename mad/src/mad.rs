//! The management datagram that carries a CM message.

use core::fmt;

use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::message::{PAYLOAD_LEN, fill};
use crate::{CommId, Ece, IpCmError, IpCmHeader, Kind, Message, Payload, ServiceId, TooLong};

/// The size of every CM MAD, in bytes.
pub const MAD_LEN: usize = 256;

/// The name and value of the first four bytes. Replies, too, use the method Send.
const PREAMBLE: [(&str, u8); 4] =
    [("base version", 1), ("management class", 7), ("class version", 2), ("method", 3)];

/// Why some bytes are not a CM MAD.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParseError {
    /// The length, given here, is not [`MAD_LEN`].
    #[error("the MAD is {0} bytes long, and a CM MAD is 256")]
    Length(usize),
    /// A header field does not have the one value that the CM uses.
    #[error("the {field} is {found:#04x}, and a CM MAD has {expected:#04x}")]
    #[non_exhaustive]
    Header {
        /// The field's name.
        field: &'static str,
        /// What it held.
        found: u8,
        /// What it must hold.
        expected: u8,
    },
    /// The attribute ID, given here, names no CM message.
    #[error("the attribute ID is {0:#06x}, and CM messages have 0x0010 to 0x001a")]
    Attribute(u16),
}

/// A MAD that holds one of the 11 CM messages.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, TryFromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct Mad {
    preamble: [u8; 4],
    status: [u8; 4],
    tid: U64,
    attribute_high: u8,
    kind: Kind,
    reserved: [u8; 2],
    modifier: U32,
    payload: [u8; PAYLOAD_LEN],
}

impl Mad {
    /// Puts a message behind a header with the transaction ID `tid`.
    #[inline]
    pub fn new<P: Payload>(tid: u64, message: &P) -> Self {
        Self {
            preamble: PREAMBLE.map(|(_, value)| value),
            status: [0; 4],
            tid: tid.into(),
            attribute_high: 0,
            kind: P::KIND,
            reserved: [0; 2],
            modifier: U32::ZERO,
            payload: *message.payload(),
        }
    }

    /// Checks the header and borrows `bytes` as a MAD.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<&Self, ParseError> {
        let bytes: &[u8; MAD_LEN] = bytes.try_into().or(Err(ParseError::Length(bytes.len())))?;
        for (&found, (field, expected)) in bytes.iter().zip(PREAMBLE) {
            if found != expected {
                return Err(ParseError::Header { field, found, expected });
            }
        }
        match Self::try_ref_from_bytes(bytes) {
            Ok(mad) if mad.attribute_high == 0 => Ok(mad),
            _ => Err(ParseError::Attribute(u16::from_be_bytes([bytes[16], bytes[17]]))),
        }
    }

    /// The MAD as it goes on the wire.
    #[inline]
    pub fn as_bytes(&self) -> &[u8; MAD_LEN] {
        zerocopy::transmute_ref!(self)
    }

    /// Which message it holds.
    #[inline]
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The message, to match on.
    #[inline]
    pub fn message(&self) -> Message<'_> {
        Message::view(self.kind, &self.payload)
    }

    /// The message, if it is a `P`.
    #[inline]
    pub fn get<P: Payload>(&self) -> Option<&P> {
        (self.kind == P::KIND).then(|| P::view(&self.payload))
    }

    /// The message to change, if it is a `P`.
    #[inline]
    pub fn get_mut<P: Payload>(&mut self) -> Option<&mut P> {
        (self.kind == P::KIND).then(|| P::view_mut(&mut self.payload))
    }

    /// The transaction ID. An answer echoes it, but no CM matches on it.
    #[inline]
    pub fn tid(&self) -> u64 {
        self.tid.get()
    }

    /// Sets [`tid`](Self::tid).
    #[inline]
    pub fn set_tid(&mut self, tid: u64) -> &mut Self {
        self.tid.set(tid);
        self
    }

    /// The sender's name for the connection, or a SIDR_REQ's request ID. A SIDR_REP has none.
    #[inline]
    pub fn local_comm_id(&self) -> CommId {
        if self.kind == Kind::SidrRep { CommId::UNKNOWN } else { self.comm_id_at(0) }
    }

    /// The recipient's name for the connection, or a SIDR_REP's request ID. Requests have none.
    #[inline]
    pub fn remote_comm_id(&self) -> CommId {
        match self.kind {
            Kind::Req | Kind::SidrReq => CommId::UNKNOWN,
            Kind::SidrRep => self.comm_id_at(0),
            _ => self.comm_id_at(4),
        }
    }

    #[inline]
    fn comm_id_at(&self, offset: usize) -> CommId {
        CommId::read_from_prefix(&self.payload[offset..]).map_or(CommId::UNKNOWN, |(id, _)| id)
    }

    /// The service that a REQ or a SIDR_REQ asks for.
    #[inline]
    pub fn requested_service(&self) -> Option<ServiceId> {
        match self.message() {
            Message::Req(req) => Some(req.service_id()),
            Message::SidrReq(req) => Some(req.service_id()),
            _ => None,
        }
    }

    /// The whole private data field: the wire does not say how much of it the sender filled.
    #[inline]
    pub fn pdata(&self) -> &[u8] {
        &self.payload[PAYLOAD_LEN - self.kind.pdata_len()..]
    }

    /// Fills the private data field with `data`, then zeros.
    #[inline]
    pub fn set_pdata(&mut self, data: &[u8]) -> Result<&mut Self, TooLong> {
        let field = &mut self.payload[PAYLOAD_LEN - self.kind.pdata_len()..];
        fill(field, data, self.kind, "private data")?;
        Ok(self)
    }

    /// Fills the private data field with `header`, then `data`, then zeros, as a request to an IP
    /// service must.
    #[inline]
    pub fn set_ip_pdata(&mut self, header: &IpCmHeader, data: &[u8]) -> Result<&mut Self, TooLong> {
        let field = &mut self.payload[PAYLOAD_LEN - self.kind.pdata_len()..];
        let (start, rest) = field.split_at_mut(IpCmHeader::LEN);
        fill(rest, data, self.kind, "private data")?;
        start.copy_from_slice(header.as_bytes());
        Ok(self)
    }

    /// The header and the rest of the private data, if this is a request for an IP service.
    #[inline]
    pub fn ip_pdata(&self) -> Result<(&IpCmHeader, &[u8]), IpCmError> {
        self.requested_service().and_then(ServiceId::port).ok_or(IpCmError::NotIpRequest)?;
        IpCmHeader::parse(self.pdata())
    }

    /// The vendor options, if this is a REQ, a REP or a SIDR_REP.
    pub fn ece(&self) -> Option<Ece> {
        let vendor = match self.message() {
            Message::Req(req) => req.ece_vendor(),
            Message::Rep(rep) => rep.ece_vendor(),
            Message::SidrRep(rep) => rep.ece_vendor(),
            _ => return None,
        };
        Some(Ece::new(vendor, self.modifier.get()))
    }

    /// Sets the option bits of [`ece`](Self::ece). The vendor is a field of the message.
    #[inline]
    pub fn set_ece_options(&mut self, options: u32) -> &mut Self {
        self.modifier.set(options);
        self
    }
}

impl fmt::Debug for Mad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mad")
            .field("tid", &format_args!("{:#x}", self.tid()))
            .field("message", &self.message())
            .finish()
    }
}
