//! The packets of a data path: their transport headers, and where their data lies.

use zerocopy::network_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::frame::FrameError;
use super::icrc;
use crate::code::Opcode;
use crate::{PKey, Psn, Qpn};

words! {
    OperationWord {
        #[bits(8)] opcode: Opcode,
        solicited: bool,
        migrated: bool,
        #[bits(2)] pad_count: u8,
        #[bits(4)] version: u8,
        pkey_bits: u16,
    }
    DestinationWord {
        __: u8,
        #[bits(24)] dest_qpn: Qpn,
    }
    SequenceWord {
        ack_requested: bool,
        #[bits(7)] __: u8,
        #[bits(24)] psn: Psn,
    }
}

layout! {
    /// The base transport header, which begins every packet. It names no source QP.
    pub struct Bth {
        operation: OperationWord,
        destination: DestinationWord,
        sequence: SequenceWord,
    }
}

accessors! {
    Bth {
        /// What the packet is, and so which headers follow.
        opcode, set_opcode: Opcode => operation;
        /// Whether the message should raise an event at its recipient.
        solicited, set_solicited: bool => operation;
        /// Whether the sender's QP is in the migrated state.
        migrated, set_migrated: bool => operation;
        /// The recipient's QP.
        dest_qpn, set_dest_qpn: Qpn => destination;
        /// Whether the sender wants an acknowledgement.
        ack_requested, set_ack_requested: bool => sequence;
        /// The packet's number. A response has that of its request.
        psn, set_psn: Psn => sequence;
    }
    shown pkey, pad_count
}

impl Bth {
    /// A header in the default partition.
    pub fn new(opcode: Opcode, dest_qpn: Qpn, psn: Psn) -> Self {
        *Self::default()
            .set_opcode(opcode)
            .set_pkey(PKey::DEFAULT)
            .set_dest_qpn(dest_qpn)
            .set_psn(psn)
    }

    /// The header that `bytes` begin with, and the rest of them.
    pub fn split(bytes: &[u8]) -> Option<(&Self, &[u8])> {
        Self::ref_from_prefix(bytes).ok()
    }

    /// The packet's partition.
    pub fn pkey(&self) -> PKey {
        PKey::new(self.operation.pkey_bits())
    }

    /// Sets [`pkey`](Self::pkey).
    pub fn set_pkey(&mut self, pkey: PKey) -> &mut Self {
        self.operation.set_pkey_bits(pkey.get());
        self
    }

    /// Fails unless the transport version is 0, which is the only one there is.
    pub(crate) fn check_version(&self) -> Result<(), FrameError> {
        match self.operation.version() {
            0 => Ok(()),
            other => Err(FrameError::TransportVersion(other)),
        }
    }

    /// How many bytes pad the data to a multiple of four.
    pub fn pad_count(&self) -> u8 {
        self.operation.pad_count()
    }

    /// Sets [`pad_count`](Self::pad_count) for data of `len` bytes.
    pub fn pad_for(&mut self, len: usize) -> &mut Self {
        self.operation.set_pad_count((len.wrapping_neg() % 4) as u8);
        self
    }
}

layout! {
    /// The RDMA extended transport header: the memory that a READ or a WRITE is for.
    #[derive(Debug)]
    pub struct Reth {
        address: U64,
        rkey: U32,
        dma_len: U32,
    }
}

impl Reth {
    /// The header for `dma_len` bytes at `address`, in the region of `rkey`.
    pub fn new(address: u64, rkey: u32, dma_len: u32) -> Self {
        Self { address: address.into(), rkey: rkey.into(), dma_len: dma_len.into() }
    }

    /// Where the transfer begins.
    pub fn address(&self) -> u64 {
        self.address.get()
    }

    /// The key of the memory region.
    pub fn rkey(&self) -> u32 {
        self.rkey.get()
    }

    /// The length of the whole transfer, over all its packets.
    pub fn dma_len(&self) -> u32 {
        self.dma_len.get()
    }
}

layout! {
    /// The acknowledge extended transport header.
    #[derive(Debug)]
    pub struct Aeth {
        syndrome: u8,
        msn: [u8; 3],
    }
}

impl Aeth {
    /// The syndrome of an ACK that does not count credits.
    pub const ACK: u8 = 0x1f;
    /// The syndrome of a NAK for a gap. Its PSN is the one that is expected.
    pub const NAK_SEQUENCE: u8 = 0x60;
    /// The syndrome of a NAK for a request that is not valid.
    pub const NAK_INVALID: u8 = 0x61;
    /// The syndrome of a NAK for memory that the request may not touch.
    pub const NAK_ACCESS: u8 = 0x62;

    /// Only the low 24 bits of `msn` are kept.
    pub fn new(syndrome: u8, msn: u32) -> Self {
        let [_, msn @ ..] = msn.to_be_bytes();
        Self { syndrome, msn }
    }

    /// Below 0x20 an ACK, with its credits; below 0x40 an RNR NAK; from 0x60 on a NAK.
    pub fn syndrome(&self) -> u8 {
        self.syndrome
    }

    /// Whether it acknowledges everything up to its PSN.
    pub fn is_ack(&self) -> bool {
        self.syndrome() <= Self::ACK
    }

    /// How many messages the responder has completed.
    pub fn msn(&self) -> u32 {
        let [high, middle, low] = self.msn;
        u32::from_be_bytes([0, high, middle, low])
    }
}

macro_rules! as_bytes {
    ($($header:ident)*) => {$(
        impl $header {
            /// The header as it goes on the wire.
            pub fn as_bytes(&self) -> &[u8] {
                IntoBytes::as_bytes(self)
            }
        }
    )*};
}
as_bytes!(Bth Reth Aeth);

/// The headers that follow a BTH.
#[derive(Clone, Copy)]
enum Extension {
    Reth,
    Aeth,
    Other,
}

impl Extension {
    /// Which comes first, and the length of all.
    fn after(opcode: Opcode) -> (Self, usize) {
        const UC: u8 = 0x20;
        // UC numbers its SENDs and WRITEs as RC does.
        let number = opcode.get();
        match if (UC..=UC + 0x0b).contains(&number) { number - UC } else { number } {
            0x03 | 0x05 | 0x09 | 0x16 | 0x17 => (Self::Other, 4),
            0x06 | 0x0a | 0x0c | 0x1d => (Self::Reth, 16),
            0x0b => (Self::Reth, 20),
            0x0d | 0x0f..=0x11 => (Self::Aeth, 4),
            0x12 => (Self::Aeth, 12),
            0x13 | 0x14 => (Self::Other, 28),
            0x64 => (Self::Other, 8),
            0x65 => (Self::Other, 12),
            _ => (Self::Other, 0),
        }
    }
}

impl Opcode {
    /// The length of the headers between a BTH that has this opcode and the data.
    pub fn extension_len(self) -> usize {
        Extension::after(self).1
    }
}

/// A borrowed RoCEv2 packet for any QP, from its BTH to its ICRC.
///
/// The extension headers of RC, UC and UD are known. Any other service's count as data.
#[derive(Debug, Clone, Copy)]
pub struct DataPacket<'a> {
    bytes: &'a [u8],
    bth: &'a Bth,
    extension: &'a [u8],
    data: &'a [u8],
}

impl<'a> DataPacket<'a> {
    /// Borrows a UDP payload. [`Flow::verify_data`](super::Flow::verify_data) checks its ICRC.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FrameError> {
        let parts = || {
            let (bth, rest) = Bth::ref_from_prefix(bytes).ok()?;
            let (extension, rest) = rest.split_at_checked(bth.opcode().extension_len())?;
            let len = rest.len().checked_sub(usize::from(bth.pad_count()) + icrc::LEN)?;
            Some(Self { bytes, bth, extension, data: &rest[..len] })
        };
        parts().filter(|_| bytes.len().is_multiple_of(4)).ok_or(FrameError::Truncated)
    }

    /// Its base transport header.
    pub fn bth(&self) -> &'a Bth {
        self.bth
    }

    /// Its RETH, if its opcode has one.
    pub fn reth(&self) -> Option<&'a Reth> {
        let Extension::Reth = Extension::after(self.bth.opcode()).0 else { return None };
        Some(Reth::ref_from_prefix(self.extension).ok()?.0)
    }

    /// Its AETH, if its opcode has one.
    pub fn aeth(&self) -> Option<&'a Aeth> {
        let Extension::Aeth = Extension::after(self.bth.opcode()).0 else { return None };
        Some(Aeth::ref_from_prefix(self.extension).ok()?.0)
    }

    /// All the headers after the BTH, with any immediate data last.
    pub fn extension(&self) -> &'a [u8] {
        self.extension
    }

    /// The data, without its padding.
    pub fn data(&self) -> &'a [u8] {
        self.data
    }

    /// The whole packet.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }
}
