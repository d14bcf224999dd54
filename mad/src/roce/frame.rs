//! A MAD between its transport headers and its ICRC.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian};

use crate::{MAD_LEN, PKey, QKey, Qpn};

/// The size in bytes of a [`Frame`], and so of the UDP payload that carries a MAD.
pub const FRAME_LEN: usize = size_of::<Frame>();

const UD_SEND_ONLY: u8 = 0x64;
const MANAGEMENT_QP: Qpn = Qpn::masked(1);

/// Why some bytes are not a MAD in RoCEv2 framing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The bytes end before the packet does.
    #[error("the packet is cut short")]
    Truncated,
    /// The packet is not an unfragmented UDP datagram directly behind an IP header.
    #[error("the packet is not a whole UDP datagram over IPv4 or IPv6")]
    NotUdp,
    /// The datagram is for this UDP port.
    #[error("the UDP destination port is {0}, and RoCEv2 uses 4791")]
    Port(u16),
    /// The two ends are of different IP versions.
    #[error("one address is IPv4 and the other IPv6: use one family for both")]
    MixedFamilies,
    /// The opcode, given here, is not UD Send Only.
    #[error("the BTH opcode is {0:#04x}, and a MAD travels as UD Send Only, 0x64")]
    Opcode(u8),
    /// The packet is for this QP.
    #[error("the destination QP is {0}, and CM messages go to QP 1")]
    DestinationQp(Qpn),
    /// The frame is this long.
    #[error("the frame is {0} bytes from BTH to ICRC, and one with a MAD is 280")]
    Length(usize),
    /// The Q_Key, given here, is not that of QP 1.
    #[error("the Q_Key is {0}, and QP 1 takes only 0x80010000")]
    QKey(QKey),
    /// The BTH has this transport version.
    #[error("the BTH's transport version is {0}, and must be 0")]
    TransportVersion(u8),
    /// The ICRC does not match the packet.
    #[error("the ICRC is {found:#010x}, and the packet's bytes give {expected:#010x}")]
    #[non_exhaustive]
    Icrc {
        /// What the packet carries.
        found: u32,
        /// What it should carry.
        expected: u32,
    },
}

words! {
    QpWord {
        __: u8,
        #[bits(24)] qpn: Qpn,
    }
}

layout! {
    /// The base and datagram transport headers, BTH and DETH.
    pub(super) struct Headers {
        opcode: u8,
        flags: u8,
        pkey: PKey,
        destination: QpWord,
        psn: [u8; 4],
        qkey: QKey,
        source: QpWord,
    }
}

impl Headers {
    /// The headers that we send. QP 1 takes any PSN, so they never vary.
    pub(super) fn management(pkey: PKey) -> Self {
        let qp = QpWord::new_zeroed().with_qpn(MANAGEMENT_QP);
        Self {
            opcode: UD_SEND_ONLY,
            pkey,
            destination: qp,
            qkey: QKey::MANAGEMENT,
            source: qp,
            ..Self::default()
        }
    }
}

/// BTH, DETH, a MAD and the ICRC: what follows UDP on RoCEv2, and the route headers elsewhere.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Frame {
    pub(super) headers: Headers,
    pub(super) mad: [u8; MAD_LEN],
    pub(super) icrc: little_endian::U32,
}

impl Default for Frame {
    /// All zeros, to be written over.
    #[inline]
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl Frame {
    /// Borrows `bytes`, if they are a datagram for QP 1 that has the size of a MAD.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<&Self, FrameError> {
        let (headers, _) =
            Headers::ref_from_prefix(bytes).or(Err(FrameError::Length(bytes.len())))?;
        if headers.opcode != UD_SEND_ONLY {
            return Err(FrameError::Opcode(headers.opcode));
        }
        if headers.destination.qpn() != MANAGEMENT_QP {
            return Err(FrameError::DestinationQp(headers.destination.qpn()));
        }
        Self::ref_from_bytes(bytes).or(Err(FrameError::Length(bytes.len())))
    }

    /// The frame as it goes on the wire.
    #[inline]
    pub fn as_bytes(&self) -> &[u8; FRAME_LEN] {
        zerocopy::transmute_ref!(self)
    }

    /// The MAD, of any management class.
    #[inline]
    pub fn mad(&self) -> &[u8; MAD_LEN] {
        &self.mad
    }

    /// The packet's partition.
    #[inline]
    pub fn pkey(&self) -> PKey {
        self.headers.pkey
    }

    /// The packet's Q_Key. A receiver drops any but [`QKey::MANAGEMENT`].
    #[inline]
    pub fn qkey(&self) -> QKey {
        self.headers.qkey
    }

    /// The invariant CRC that the frame carries.
    #[inline]
    pub fn icrc(&self) -> u32 {
        self.icrc.get()
    }

    /// The checks that QP 1 makes, given the ICRC that the bytes call for.
    #[inline]
    pub(super) fn admit(&self, expected: u32) -> Result<(), FrameError> {
        if self.icrc() != expected {
            Err(FrameError::Icrc { found: self.icrc(), expected })
        } else if let version @ 1.. = self.headers.flags & 0x0f {
            Err(FrameError::TransportVersion(version))
        } else if self.qkey() != QKey::MANAGEMENT {
            Err(FrameError::QKey(self.qkey()))
        } else {
            Ok(())
        }
    }
}

impl core::fmt::Debug for Frame {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Frame")
            .field("pkey", &self.pkey())
            .field("qkey", &self.qkey())
            .field("icrc", &self.icrc())
            .finish_non_exhaustive()
    }
}
