//! NVMe's Connect command, which is the first SEND of a queue, and its completion.

use rdma_cep::mad::roce::{DataPacket, Opcode};

use crate::capture::Data;
use crate::explain::finding::{Fault, Finding};
use crate::explain::side::Side;
use crate::output::text;

const COMMAND_LEN: usize = 64;
/// With the data that may follow it in the same message.
const CAPSULE_LEN: usize = COMMAND_LEN + 1024;

#[derive(Default)]
pub(super) enum Connect {
    /// The active side has sent nothing yet.
    #[default]
    Awaited,
    /// The capsule so far, and the PSN of its next packet.
    Sent(Vec<u8>, u32),
    Refused(Box<Finding>),
    /// It has succeeded, or the service is another.
    Over,
}

impl Connect {
    pub(super) fn take(&mut self, frame: u64, data: &Data<'_>, from: Side) {
        if matches!(self, Self::Over | Self::Refused(_)) {
            return;
        }
        let is_send = |it: &DataPacket<'_>| {
            let opcode = it.bth().opcode();
            opcode <= Opcode::SEND_ONLY_IMMEDIATE || opcode == Opcode::SEND_ONLY_INVALIDATE
        };
        let Some(bytes) = DataPacket::parse(data.bytes).ok().filter(is_send).map(|it| it.data())
        else {
            return;
        };
        let next = (data.psn.get() + 1) & 0xff_ffff;
        match (&mut *self, from, bytes) {
            (Self::Awaited, Side::Active, [0x7f, _, _, _, 1, ..]) => {
                *self = Self::Sent(Vec::with_capacity(CAPSULE_LEN), data.psn.get());
                self.take(frame, data, from);
            }
            (Self::Sent(capsule, psn), Side::Active, _) if *psn == data.psn.get() => {
                capsule.extend(bytes.iter().take(CAPSULE_LEN - capsule.len()));
                *psn = next;
            }
            (Self::Sent(..), Side::Active, _) => {}
            (Self::Sent(capsule, _), Side::Passive, _) => {
                *self = refusal(frame, capsule, bytes)
                    .map_or(Self::Over, |it| Self::Refused(it.into()));
            }
            _ => *self = Self::Over,
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        if matches!(self, Self::Awaited | Self::Over) { 0 } else { CAPSULE_LEN }
    }
}

fn refusal(frame: u64, capsule: &[u8], completion: &[u8]) -> Option<Finding> {
    let &[low, high, is_in_data, .., status_low, status_high]: &[u8; 16] =
        completion.try_into().ok()?;
    let (status, offset) =
        (u16::from_le_bytes([status_low, status_high]), u16::from_le_bytes([low, high]));
    let (kind, code) = (status >> 9 & 7, status >> 1 & 0xff);
    let why = match (kind, code) {
        (0, 0) => return None,
        (1, 0x80) => ": the record format is incompatible".into(),
        (1, 0x81) => ": the controller is busy".into(),
        (1, 0x82) => format!(
            ": an invalid parameter {}",
            parameter(capsule, offset.into(), is_in_data & 1 == 1)
        ),
        (1, 0x84) => ": the host is not allowed".into(),
        _ => String::new(),
    };
    let words = format!(
        "The handshake is good, but NVMe's Connect command fails in frame {frame}, with status type {kind}, code {code:#x}{why}."
    );
    Some(Finding { fault: Fault::ServiceRefused, words })
}

/// Where a parameter is, what it is, and its value if the capsule has that.
fn parameter(capsule: &[u8], offset: usize, is_in_data: bool) -> String {
    let (name, len) = match (is_in_data, offset) {
        (true, 0) => (", the host ID", 16),
        (true, 16) => (", the controller ID (cntlid)", 2),
        (true, 256) => (", the subsystem NQN", 256),
        (true, 512) => (", the host NQN", 256),
        (false, 42) => (", the queue ID", 2),
        (false, 44) => (", the queue size", 2),
        _ => ("", 0),
    };
    let start = offset + if is_in_data { COMMAND_LEN } else { 0 };
    let value = match capsule.get(start..start + len) {
        None | Some([]) => String::new(),
        Some(&[low, high]) => format!(", which is {}", u16::from_le_bytes([low, high])),
        Some(bytes) => format!(", which is {}", text::bytes(bytes)),
    };
    format!(
        "at offset {offset} of {}{name}{value}",
        if is_in_data { "its data" } else { "the command" }
    )
}
