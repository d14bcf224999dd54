//! A copy of a message's private data.

use core::fmt;

use rdma_mad::{IpCmHeader, Kind, Mad};

const MAX_LEN: usize = Kind::Rtu.pdata_len();

/// What `get_pdata` reports: the messages whose data the layers above act on.
pub(crate) const REPORTED: &[Kind] =
    &[Kind::Req, Kind::Rep, Kind::Rej, Kind::Dreq, Kind::SidrReq, Kind::SidrRep];

/// The read depths of a connection, from the local point of view.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Depths {
    pub(crate) initiator_depth: u8,
    pub(crate) responder_resources: u8,
}

impl Depths {
    /// Ours, given those that the peer's message states for its own side.
    #[inline]
    pub(crate) fn facing(initiator_depth: u8, responder_resources: u8) -> Self {
        Self { initiator_depth: responder_resources, responder_resources: initiator_depth }
    }

    /// Each depth, lowered to that of `limit`.
    pub(crate) fn within(self, limit: Self) -> Self {
        Self {
            initiator_depth: self.initiator_depth.min(limit.initiator_depth),
            responder_resources: self.responder_resources.min(limit.responder_resources),
        }
    }
}

/// The private data that a peer sent in one message.
#[derive(Clone, Copy)]
pub struct PrivateData {
    /// The field sits at the end of this array, as it does in a MAD, so that any kind of message is
    /// copied in with one fixed-size move.
    bytes: [u8; MAX_LEN],
    len: u8,
    header_len: u8,
    message: Kind,
    depths: Depths,
}

impl PrivateData {
    /// `field` is at most as long as the longest private data.
    #[cfg(feature = "std")]
    pub(crate) fn new(message: Kind, field: &[u8], depths: Depths) -> Self {
        let mut bytes = [0; MAX_LEN];
        bytes[MAX_LEN - field.len()..].copy_from_slice(field);
        Self { bytes, len: field.len() as u8, header_len: 0, message, depths }
    }

    #[inline]
    pub(crate) fn of(mad: &Mad, depths: Depths) -> Self {
        let header_len = mad.ip_pdata().map_or(0, |_| IpCmHeader::LEN as u8);
        let (message, bytes) =
            (mad.kind(), mad.as_bytes().last_chunk().expect("a MAD ends with its private data"));
        Self { bytes: *bytes, len: message.pdata_len() as u8, header_len, message, depths }
    }

    /// The kind of message that carried it.
    pub fn kind(&self) -> Kind {
        self.message
    }

    /// The whole field. A MAD does not say how much of it was filled, so it ends in zero padding.
    #[inline]
    pub fn field(&self) -> &[u8] {
        &self.bytes[MAX_LEN - usize::from(self.len)..]
    }

    /// What the peer's application sent: the [`field`](Self::field), less a request's IP CM header.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.field()[self.header_len.into()..]
    }

    /// The [`data`](Self::data) without the zeros at its end. That suits text, but not binary data,
    /// whose own last bytes may be zeros.
    pub fn unpadded(&self) -> &[u8] {
        let data = self.data();
        &data[..data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }

    /// Copies as much of the [`field`](Self::field) as fits, and returns the field's full size.
    pub fn copy_to(&self, buffer: &mut [u8]) -> usize {
        let fits = buffer.len().min(self.field().len());
        buffer[..fits].copy_from_slice(&self.field()[..fits]);
        self.field().len()
    }

    /// How many reads and atomics this side may have outstanding. Until a request is accepted, it
    /// is what the peer offers; until a reply comes, it is 0.
    pub fn initiator_depth(&self) -> u8 {
        self.depths.initiator_depth
    }

    /// How many reads and atomics this side must serve at once, on the same terms.
    pub fn responder_resources(&self) -> u8 {
        self.depths.responder_resources
    }
}

impl PartialEq for PrivateData {
    fn eq(&self, other: &Self) -> bool {
        (self.message, self.field(), self.data(), self.depths)
            == (other.message, other.field(), other.data(), other.depths)
    }
}

impl Eq for PrivateData {}

impl fmt::Debug for PrivateData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PrivateData({} \"{}\")", self.message, self.unpadded().escape_ascii())
    }
}
