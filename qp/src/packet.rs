//! Opcodes, extension headers and PSNs.

use alloc::vec::Vec;
use core::time::Duration;

use rdma_mad::roce::{Bth, DataPacket, Opcode};
use rdma_mad::{Path, Psn, Qpn};

use crate::{Attributes, Extra, Service, Span};

/// A packet to be sent. Whoever sends it adds the padding and the ICRC.
#[derive(Debug, Clone, Copy)]
pub struct Outgoing<'a> {
    /// Its addresses and its traffic class.
    pub path: &'a Path,
    /// Its base transport header, with the pad count set.
    pub bth: Bth,
    /// The headers after that.
    pub extension: &'a [u8],
    /// Its data.
    pub data: &'a [u8],
}

impl Outgoing<'_> {
    /// Appends the packet as `DataPacket::parse` reads it, with zeros for its ICRC.
    pub fn write_to(&self, bytes: &mut Vec<u8>) {
        let end = &[0; 7][..usize::from(self.bth.pad_count()) + 4];
        for part in [self.bth.as_bytes(), self.extension, self.data, end] {
            bytes.extend_from_slice(part);
        }
    }
}

/// A PSN that never wraps. The wire has its low 24 bits.
pub(crate) type Sequence = u64;

pub(crate) fn first_sequence(psn: Psn) -> Sequence {
    // This leaves room below, for the numbers of packets that are old.
    1 << 24 | Sequence::from(psn.get())
}

/// The number that has the bits of `psn`, and is within half of their range of `near`.
pub(crate) fn sequence_near(near: Sequence, psn: Psn) -> Sequence {
    let difference = (psn.get().wrapping_sub(near as u32) << 8) as i32 >> 8;
    near.wrapping_add_signed(difference.into())
}

pub(crate) fn packets_for(len: u32, mtu: u32) -> Sequence {
    len.div_ceil(mtu).max(1).into()
}

/// Which kind of message a packet is a part of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Send,
    Write,
    Read,
    ReadResponse,
    Ack,
    AtomicAck,
    CompareSwap,
    FetchAdd,
    AtomicWrite,
}

/// What an opcode says, apart from the service.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) verb: Verb,
    pub(crate) is_first: bool,
    pub(crate) is_last: bool,
    pub(crate) extra: Extra,
}

/// Each opcode of RC. The other services have some of them, with their own three high bits.
const OPCODES: [(u8, Shape); 24] = {
    const fn shape(verb: Verb, (is_first, is_last): (bool, bool), extra: Extra) -> Shape {
        Shape { verb, is_first, is_last, extra }
    }
    use Verb::*;
    let [first, middle, last, only] = [(true, false), (false, false), (false, true), (true, true)];
    let [plain, immediate, invalidate] =
        [Extra::None, Extra::Immediate([0; 4]), Extra::Invalidate(0)];
    [
        (0x00, shape(Send, first, plain)),
        (0x01, shape(Send, middle, plain)),
        (0x02, shape(Send, last, plain)),
        (0x03, shape(Send, last, immediate)),
        (0x04, shape(Send, only, plain)),
        (0x05, shape(Send, only, immediate)),
        (0x06, shape(Write, first, plain)),
        (0x07, shape(Write, middle, plain)),
        (0x08, shape(Write, last, plain)),
        (0x09, shape(Write, last, immediate)),
        (0x0a, shape(Write, only, plain)),
        (0x0b, shape(Write, only, immediate)),
        (0x0c, shape(Read, only, plain)),
        (0x0d, shape(ReadResponse, first, plain)),
        (0x0e, shape(ReadResponse, middle, plain)),
        (0x0f, shape(ReadResponse, last, plain)),
        (0x10, shape(ReadResponse, only, plain)),
        (0x11, shape(Ack, only, plain)),
        (0x12, shape(AtomicAck, only, plain)),
        (0x13, shape(CompareSwap, only, plain)),
        (0x14, shape(FetchAdd, only, plain)),
        (0x16, shape(Send, last, invalidate)),
        (0x17, shape(Send, only, invalidate)),
        (0x1d, shape(AtomicWrite, only, plain)),
    ]
};

impl Shape {
    pub(crate) fn only(verb: Verb) -> Self {
        Self { verb, is_first: true, is_last: true, extra: Extra::None }
    }

    /// `None` if the packet is not one of `service`.
    pub(crate) fn of(packet: &DataPacket<'_>, service: Service) -> Option<Self> {
        let number = packet.bth().opcode().get() ^ service as u8;
        let mut shape =
            OPCODES.iter().find(|(known, shape)| *known == number && shape.exists_in(service))?.1;
        let word = packet.extension().last_chunk().copied().unwrap_or_default();
        shape.extra = match shape.extra {
            Extra::None => Extra::None,
            Extra::Immediate(_) => Extra::Immediate(word),
            Extra::Invalidate(_) => Extra::Invalidate(u32::from_be_bytes(word)),
        };
        Some(shape)
    }

    pub(crate) fn exists_in(self, service: Service) -> bool {
        match (service, self.verb, self.extra) {
            (Service::Rc, ..) => true,
            (.., Extra::Invalidate(_)) => false,
            (Service::Uc, verb, _) => matches!(verb, Verb::Send | Verb::Write),
            (Service::Ud, verb, _) => verb == Verb::Send && self.is_first && self.is_last,
        }
    }

    pub(crate) fn bth(self, service: Service, to: Qpn, sequence: Sequence) -> Bth {
        let parts = |shape: Self| {
            (shape.verb, shape.is_first, shape.is_last, core::mem::discriminant(&shape.extra))
        };
        let (number, _) = OPCODES
            .iter()
            .find(|(_, known)| parts(*known) == parts(self))
            .expect("only a last packet has an extra");
        Bth::new(Opcode::masked(number | service as u8), to, Psn::masked(sequence as u32))
    }
}

/// The extension headers of one packet.
#[derive(Default)]
pub(crate) struct Extension {
    bytes: [u8; 28],
    len: usize,
}

impl Extension {
    pub(crate) fn push(&mut self, field: &[u8]) -> &mut Self {
        self.bytes[self.len..][..field.len()].copy_from_slice(field);
        self.len += field.len();
        self
    }

    pub(crate) fn push_extra(&mut self, extra: Extra) -> &mut Self {
        match extra {
            Extra::None => self,
            Extra::Immediate(bytes) => self.push(&bytes),
            Extra::Invalidate(key) => self.push(&key.to_be_bytes()),
        }
    }

    /// A packet with these headers.
    pub(crate) fn packet<'a>(
        &'a self,
        attributes: &Attributes,
        path: &'a Path,
        mut bth: Bth,
        data: &'a [u8],
    ) -> Outgoing<'a> {
        bth.set_pkey(attributes.pkey).pad_for(data.len());
        Outgoing { path, bth, extension: &self.bytes[..self.len], data }
    }
}

/// The `N` bytes at `offset` in a packet's extension headers, whose length its opcode has fixed.
pub(crate) fn field<const N: usize>(packet: &DataPacket<'_>, offset: usize) -> [u8; N] {
    *packet.extension()[offset..].first_chunk().expect("the opcode has this field")
}

/// The memory that a packet's RETH names.
pub(crate) fn remote_span(packet: &DataPacket<'_>) -> Span {
    let reth = packet.reth().expect("the opcode has a RETH");
    Span { address: reth.address(), len: reth.dma_len(), key: reth.rkey() }
}

/// The syndrome of an RNR NAK, before the responder's timer is added.
pub(crate) const RNR_NAK: u8 = 0x20;
pub(crate) const NAK_OPERATION: u8 = 0x63;

/// How long an RNR NAK asks the requester to wait. From 20 µs on, two steps double it, and 0 is the longest.
pub(crate) fn rnr_delay(syndrome: u8) -> Duration {
    Duration::from_micros(match syndrome & 0x1f {
        0 => 655_360,
        1 => 10,
        code if code % 2 == 0 => 10 << (code / 2),
        code => 15 << (code / 2),
    })
}
