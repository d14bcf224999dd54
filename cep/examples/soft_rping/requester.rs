//! The half of a QP that sends our requests, one at a time, and repeats what is not answered.

use rdma_cep::mad::Psn;
use rdma_cep::mad::roce::{Aeth, DataPacket, Opcode, Reth};

use crate::wire::{Opcodes, Wire, distance, psn_after};

pub(crate) enum Work {
    Send,
    Write(Reth),
    Read(Reth),
}

/// A request under way.
pub(crate) struct Requester {
    work: Work,
    /// What is to be sent, or what has been read so far.
    pub(crate) bytes: Vec<u8>,
    first_psn: Psn,
    packets: usize,
    /// How many of the packets have been answered.
    pub(crate) done: usize,
    /// The syndrome of a NAK that no repeat can mend.
    pub(crate) refused: Option<u8>,
}

impl Requester {
    pub(crate) fn new(wire: &Wire, first_psn: Psn, work: Work, bytes: Vec<u8>) -> Self {
        // A READ takes one PSN for each packet of its response.
        let len = if let Work::Read(reth) = work { reth.dma_len() as usize } else { bytes.len() };
        Self { work, bytes, first_psn, packets: wire.packets(len), done: 0, refused: None }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.done == self.packets
    }

    /// The first PSN of the next request.
    pub(crate) fn next_psn(&self) -> Psn {
        psn_after(self.first_psn, self.packets)
    }

    /// Sends all that has not been answered.
    pub(crate) fn transmit(&self, wire: &Wire) {
        let (opcodes, reth) = match &self.work {
            Work::Send => (Opcodes::SEND, &[][..]),
            Work::Write(reth) => (Opcodes::WRITE, reth.as_bytes()),
            Work::Read(all) => {
                let read = self.bytes.len() as u32;
                let address = all.address().wrapping_add(read.into());
                let rest = Reth::new(address, all.rkey(), all.dma_len() - read);
                let psn = psn_after(self.first_psn, self.done);
                return wire.send(Opcode::READ_REQUEST, psn, rest.as_bytes(), &[]);
            }
        };
        for index in self.done..self.packets {
            let (opcode, psn) = (opcodes.of(index, self.packets), psn_after(self.first_psn, index));
            wire.send(
                opcode,
                psn,
                if index == 0 { reth } else { &[] },
                wire.part(&self.bytes, index),
            );
        }
    }

    /// Takes an ACK, a NAK or a packet of a READ's response.
    pub(crate) fn on_response(&mut self, wire: &Wire, packet: &DataPacket<'_>) {
        let index = distance(self.first_psn, packet.bth().psn());
        if !(self.done..self.packets).contains(&index) {
            return;
        }
        let is_data = packet.bth().opcode() != Opcode::ACKNOWLEDGE;
        match (&self.work, packet.aeth().map_or(Aeth::ACK, Aeth::syndrome)) {
            (Work::Read(reth), _) if is_data => {
                let expected = wire.mtu.min(reth.dma_len() as usize - self.bytes.len());
                if index == self.done && packet.data().len() == expected {
                    self.bytes.extend(packet.data());
                    self.done += 1;
                }
            }
            (Work::Send | Work::Write(_), ..=Aeth::ACK) if !is_data => self.done = index + 1,
            // It names the first packet that is missing.
            (Work::Send | Work::Write(_), Aeth::NAK_SEQUENCE) => {
                self.done = index;
                self.transmit(wire);
            }
            (_, syndrome @ Aeth::NAK_INVALID..) => self.refused = Some(syndrome),
            // After an RNR NAK, say, the timer repeats the request.
            _ => {}
        }
    }
}
