//! What both halves of a QP need: the way to the peer, and messages as packets.

use rdma_cep::mad::roce::{Bth, Opcode};
use rdma_cep::mad::{PKey, Path, Psn, Qpn};
use rdma_cep::transport::DataSender;

/// The longest message that we take.
pub(crate) const MAX_MESSAGE: usize = 1 << 16;
/// Half of all PSNs count as ahead, and half as behind.
pub(crate) const PSN_WINDOW: usize = 1 << 23;

pub(crate) fn psn_after(psn: Psn, packets: usize) -> Psn {
    Psn::masked(psn.get().wrapping_add(packets as u32))
}

/// How many packets `psn` is after `base`, modulo 2^24.
pub(crate) fn distance(base: Psn, psn: Psn) -> usize {
    Psn::masked(psn.get().wrapping_sub(base.get())).get() as usize
}

/// The opcodes of one kind of message: its only packet, or its first, middle and last.
pub(crate) struct Opcodes([Opcode; 4]);

impl Opcodes {
    pub(crate) const SEND: Self =
        Self([Opcode::SEND_ONLY, Opcode::SEND_FIRST, Opcode::SEND_MIDDLE, Opcode::SEND_LAST]);
    pub(crate) const WRITE: Self =
        Self([Opcode::WRITE_ONLY, Opcode::WRITE_FIRST, Opcode::WRITE_MIDDLE, Opcode::WRITE_LAST]);
    pub(crate) const READ_RESPONSE: Self = Self([
        Opcode::READ_RESPONSE_ONLY,
        Opcode::READ_RESPONSE_FIRST,
        Opcode::READ_RESPONSE_MIDDLE,
        Opcode::READ_RESPONSE_LAST,
    ]);

    pub(crate) fn contains(&self, opcode: Opcode) -> bool {
        self.0.contains(&opcode)
    }

    pub(crate) fn ends_with(&self, opcode: Opcode) -> bool {
        opcode == self.0[0] || opcode == self.0[3]
    }

    /// That of packet `index`, in a message of `count`.
    pub(crate) fn of(&self, index: usize, count: usize) -> Opcode {
        let [only, first, middle, last] = self.0;
        match (index == 0, index + 1 == count) {
            (true, true) => only,
            (true, false) => first,
            (false, false) => middle,
            (false, true) => last,
        }
    }
}

/// The peer's QP, as the CM agreed it.
pub(crate) struct Wire {
    pub(crate) sender: DataSender,
    pub(crate) path: Path,
    pub(crate) pkey: PKey,
    pub(crate) dest_qpn: Qpn,
    pub(crate) mtu: usize,
}

impl Wire {
    /// How many packets, and so PSNs, a message of `len` bytes takes.
    pub(crate) fn packets(&self, len: usize) -> usize {
        len.div_ceil(self.mtu).max(1)
    }

    /// The part of `message` that packet `index` carries.
    pub(crate) fn part<'a>(&self, message: &'a [u8], index: usize) -> &'a [u8] {
        message.chunks(self.mtu).nth(index).unwrap_or_default()
    }

    pub(crate) fn send(&self, opcode: Opcode, psn: Psn, extension: &[u8], data: &[u8]) {
        let mut bth = Bth::new(opcode, self.dest_qpn, psn);
        let ends_request = Opcodes::SEND.ends_with(opcode) || Opcodes::WRITE.ends_with(opcode);
        bth.set_pkey(self.pkey).set_migrated(true).set_ack_requested(ends_request);
        // A packet that cannot be sent is as good as lost, and is repeated.
        let _ = self.sender.send(&self.path, &bth, extension, data);
    }
}
