//! The half of a QP that carries out the peer's requests, each once and in order.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use rdma_cep::mad::Psn;
use rdma_cep::mad::roce::{Aeth, DataPacket, Opcode, Reth};

use crate::wire::{MAX_MESSAGE, Opcodes, PSN_WINDOW, Wire, distance, psn_after};

/// How many SENDs may wait for the application.
const RECEIVE_QUEUE: usize = 16;
/// The address of the region's first byte.
const BASE: u64 = 0x1_0000;

pub(crate) struct Responder {
    /// The one region that the peer may read and write.
    pub(crate) memory: Vec<u8>,
    rkey: u32,
    pub(crate) expected: Psn,
    pub(crate) inbox: VecDeque<Vec<u8>>,
    /// The SEND that is arriving, and what is left of the WRITE that is.
    arriving: Vec<u8>,
    writing: Range<usize>,
    messages: u32,
    /// A gap gets one NAK, not one for each packet behind it.
    has_named_gap: bool,
}

impl Responder {
    pub(crate) fn new(memory_len: usize, rkey: u32) -> Self {
        Self {
            memory: vec![0; memory_len],
            rkey,
            expected: Psn::default(),
            inbox: VecDeque::new(),
            arriving: Vec::new(),
            writing: 0..0,
            messages: 0,
            has_named_gap: false,
        }
    }

    pub(crate) fn on_request(&mut self, wire: &Wire, packet: &DataPacket<'_>) {
        let (bth, psn) = (packet.bth(), packet.bth().psn());
        let ahead = distance(self.expected, psn);
        if (1..PSN_WINDOW).contains(&ahead) {
            if !mem::replace(&mut self.has_named_gap, true) {
                self.answer(wire, Aeth::NAK_SEQUENCE, self.expected);
            }
        } else if bth.opcode() == Opcode::READ_REQUEST {
            // A repeat is served again, since its response must have been lost.
            self.read(wire, packet, ahead == 0);
        } else if ahead != 0 {
            self.answer(wire, Aeth::ACK, Psn::masked(self.expected.get().wrapping_sub(1)));
        } else if let Err(syndrome) = self.store(packet) {
            self.answer(wire, syndrome, psn);
        } else {
            self.advance(1);
            if bth.ack_requested() {
                self.answer(wire, Aeth::ACK, psn);
            }
        }
    }

    /// Takes a packet of a SEND or a WRITE, or gives the syndrome that refuses it.
    fn store(&mut self, packet: &DataPacket<'_>) -> Result<(), u8> {
        const NOT_READY: u8 = 0x20;
        let (opcode, data) = (packet.bth().opcode(), packet.data());
        if Opcodes::WRITE.contains(opcode) {
            if let Some(reth) = packet.reth() {
                self.writing = self.range_of(reth).ok_or(Aeth::NAK_ACCESS)?;
            }
            let rest = &mut self.memory[self.writing.clone()];
            rest.get_mut(..data.len()).ok_or(Aeth::NAK_INVALID)?.copy_from_slice(data);
            self.writing.start += data.len();
        } else if !Opcodes::SEND.contains(opcode) || self.arriving.len() + data.len() > MAX_MESSAGE
        {
            return Err(Aeth::NAK_INVALID);
        } else if self.inbox.len() == RECEIVE_QUEUE {
            return Err(NOT_READY);
        } else {
            self.arriving.extend(data);
        }
        if Opcodes::SEND.ends_with(opcode) {
            self.inbox.push_back(mem::take(&mut self.arriving));
        }
        let is_last = Opcodes::SEND.ends_with(opcode) || Opcodes::WRITE.ends_with(opcode);
        self.messages = self.messages.wrapping_add(is_last.into());
        Ok(())
    }

    fn read(&mut self, wire: &Wire, request: &DataPacket<'_>, is_new: bool) {
        let psn = request.bth().psn();
        let Some(range) = request.reth().and_then(|reth| self.range_of(reth)) else {
            return self.answer(wire, Aeth::NAK_ACCESS, psn);
        };
        let count = wire.packets(range.len());
        if is_new {
            self.advance(count);
            self.messages = self.messages.wrapping_add(1);
        }
        let aeth = Aeth::new(Aeth::ACK, self.messages);
        for index in 0..count {
            let opcode = Opcodes::READ_RESPONSE.of(index, count);
            let aeth = if opcode == Opcode::READ_RESPONSE_MIDDLE { &[] } else { aeth.as_bytes() };
            let data = wire.part(&self.memory[range.clone()], index);
            wire.send(opcode, psn_after(psn, index), aeth, data);
        }
    }

    /// The memory that `reth` names, if the peer may have it.
    fn range_of(&self, reth: &Reth) -> Option<Range<usize>> {
        if reth.dma_len() == 0 {
            return Some(0..0);
        }
        let start = usize::try_from(reth.address().checked_sub(BASE)?).ok()?;
        let end = start.checked_add(reth.dma_len() as usize)?;
        (reth.rkey() == self.rkey && end <= self.memory.len()).then_some(start..end)
    }

    /// What lets the peer use a part of the region.
    pub(crate) fn offer(&self, range: &Range<usize>) -> Reth {
        Reth::new(BASE + range.start as u64, self.rkey, range.len() as u32)
    }

    fn advance(&mut self, packets: usize) {
        (self.expected, self.has_named_gap) = (psn_after(self.expected, packets), false);
    }

    fn answer(&self, wire: &Wire, syndrome: u8, psn: Psn) {
        wire.send(Opcode::ACKNOWLEDGE, psn, Aeth::new(syndrome, self.messages).as_bytes(), &[]);
    }
}
