//! Whether a connection's data keeps to what its handshake agreed.

use rdma_cep::mad::roce::{Aeth, DataPacket, Opcode};
use rdma_cep::mad::{Psn, Qpn};

use super::finding::Finding;
use crate::capture::Data;

/// An ICRC is costly, and a wrong one shows at once.
const CHECKED_ICRCS: u32 = 8;
const HALF_OF_PSNS: u32 = 1 << 23;

/// What the REQ and the REP say of one side's requests.
#[derive(Clone, Copy)]
pub(super) struct Agreed {
    pub(super) qpn: Qpn,
    pub(super) psn: Psn,
    /// The PSN that the sender itself expects.
    pub(super) own_psn: Psn,
    pub(super) mtu: Option<usize>,
    pub(super) traffic_class: u8,
    pub(super) is_reliable: bool,
}

/// One side's requests, and the other's answers to them. Each fault has the first frame that shows it.
#[derive(Default)]
pub(super) struct Traffic {
    first: Option<(u64, Psn)>,
    requests: u32,
    /// How often the first was sent again.
    repeats: u32,
    is_answered: bool,
    /// An answer that is not a NAK has reached the first request.
    is_acknowledged: bool,
    /// The last NAK, unless an acknowledgement followed it.
    nak: Option<(u64, u8, Psn)>,
    wrong_qpn: Option<(u64, Qpn)>,
    has_right_qpn: bool,
    bad_icrc: Option<u64>,
    wrong_size: Option<(u64, usize)>,
    wrong_class: Option<(u64, u8)>,
}

/// How far `psn` is ahead of `from`. Over half means behind.
fn ahead(psn: Psn, from: Psn) -> u32 {
    Psn::masked(psn.get().wrapping_sub(from.get())).get()
}

/// UC and XRC number their operations as RC does, below the top three bits.
fn operation(data: &Data<'_>) -> Opcode {
    Opcode::masked(data.bytes[0] & 0x1f)
}

pub(super) fn is_response(data: &Data<'_>) -> bool {
    (Opcode::READ_RESPONSE_FIRST..=Opcode::ATOMIC_ACKNOWLEDGE).contains(&operation(data))
}

impl Traffic {
    pub(super) fn request(&mut self, frame: u64, data: &Data<'_>, agreed: &Agreed) {
        self.requests = self.requests.saturating_add(1);
        let (_, first) = *self.first.get_or_insert((frame, data.psn));
        self.repeats += u32::from(self.requests > 1 && data.psn == first && !self.is_answered);
        if data.qpn == agreed.qpn {
            self.has_right_qpn = true;
        } else {
            self.wrong_qpn.get_or_insert((frame, data.qpn));
        }
        if self.requests <= CHECKED_ICRCS && data.has_bad_icrc() {
            self.bad_icrc.get_or_insert(frame);
        }
        if let Some(class) =
            data.traffic_class.filter(|class| (class ^ agreed.traffic_class) >> 2 != 0)
        {
            self.wrong_class.get_or_insert((frame, class));
        }
        // Only RC's headers are known well enough to tell where its payload begins.
        let packet =
            DataPacket::parse(data.bytes).ok().filter(|_| data.is_whole && data.bytes[0] < 0x20);
        if let Some((len, mtu)) = packet.map(|packet| packet.data().len()).zip(agreed.mtu) {
            use Opcode as O;
            let has_more = matches!(
                operation(data),
                O::SEND_FIRST | O::SEND_MIDDLE | O::WRITE_FIRST | O::WRITE_MIDDLE
            );
            if len > mtu || (has_more && len != mtu) {
                self.wrong_size.get_or_insert((frame, len));
            }
        }
    }

    pub(super) fn response(&mut self, frame: u64, data: &Data<'_>) {
        self.is_answered = true;
        let syndrome = data.bytes.get(12).filter(|_| operation(data) == Opcode::ACKNOWLEDGE);
        match syndrome {
            Some(&syndrome @ 0x20..) => self.nak = Some((frame, syndrome, data.psn)),
            _ => {
                // The sender recovers from these two, and from no other.
                self.nak.take_if(|(_, syndrome, _)| *syndrome <= Aeth::NAK_SEQUENCE);
                self.is_acknowledged |=
                    self.first.is_some_and(|(_, first)| ahead(data.psn, first) < HALF_OF_PSNS);
            }
        }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.has_right_qpn
    }

    /// `sees_answers` is whether the capture has the other direction at all.
    pub(super) fn findings(&self, side: &str, agreed: &Agreed, sees_answers: bool) -> Vec<Finding> {
        let mut findings = Vec::new();
        let mut add = |name, words| findings.push(Finding { name, words });
        let Some((frame, psn)) = self.first else { return findings };
        let is_stuck = !self.is_acknowledged && (self.nak.is_some() || self.repeats > 0);
        let (lead, wanted) = (ahead(psn, agreed.psn), agreed.psn);
        // A first packet that is ahead, and gets through, only follows some that the capture missed.
        if lead >= HALF_OF_PSNS || (lead > 0 && (is_stuck || psn == agreed.own_psn)) {
            let how = match lead {
                _ if psn == agreed.own_psn => {
                    "its own starting PSN, which is the one that it should expect to receive".into()
                }
                HALF_OF_PSNS.. => format!(
                    "{} behind, so its packets are taken for duplicates and never delivered",
                    ahead(wanted, psn)
                ),
                _ => format!("{lead} ahead"),
            };
            add(
                "psn_mismatch",
                format!(
                    "The {side} side's first packet, in frame {frame}, has PSN {psn}, and its peer expects {wanted}: that is {how}."
                ),
            );
        }
        if let Some((frame, qpn)) = self.wrong_qpn.filter(|_| !self.has_right_qpn) {
            add(
                "data_to_wrong_qpn",
                format!(
                    "The {side} side's data, from frame {frame} on, has this connection's PSN but goes to QPN {qpn}, not to {}.",
                    agreed.qpn
                ),
            );
        }
        if let Some(frame) = self.bad_icrc.filter(|_| !self.is_answered) {
            add(
                "data_bad_icrc",
                format!(
                    "The {side} side's data has a wrong ICRC, from frame {frame} on, so its peer drops it in silence."
                ),
            );
        }
        if let Some((frame, syndrome, psn)) = self.nak {
            let why = match syndrome {
                ..0x40 => "no receive was posted (RNR)".into(),
                Aeth::NAK_SEQUENCE => format!("a sequence error, where PSN {psn} was expected"),
                Aeth::NAK_INVALID => "an invalid request, as of a wrong length".into(),
                Aeth::NAK_ACCESS => {
                    "a remote access error: check the R_Key, the address and the access flags"
                        .into()
                }
                0x63 => "a remote operational error".into(),
                _ => format!("syndrome {syndrome:#x}"),
            };
            add("nak", format!("The {side} side's data drew a NAK in frame {frame}: {why}."));
        }
        if agreed.is_reliable && sees_answers && !self.is_answered && self.repeats > 0 {
            add(
                "never_acknowledged",
                format!(
                    "The {side} side's first packet was sent {} times, and never acknowledged.",
                    self.repeats + 1
                ),
            );
        }
        if let Some(((frame, len), mtu)) = self.wrong_size.zip(agreed.mtu) {
            add(
                "data_mtu",
                format!(
                    "The {side} side does not keep to the path MTU of {mtu} bytes: frame {frame} carries {len}."
                ),
            );
        }
        if let Some((frame, class)) = self.wrong_class {
            add(
                "data_traffic_class",
                format!(
                    "The {side} side's data has traffic class {class} in frame {frame}, and the REQ has {}: on a lossless fabric it takes another queue.",
                    agreed.traffic_class
                ),
            );
        }
        findings
    }
}

/// The refusal in the completion of an NVMe Connect command, which is the target's first SEND.
pub(super) fn nvme_refusal(frame: u64, data: &Data<'_>) -> Option<Finding> {
    let completion: &[u8; 16] = DataPacket::parse(data.bytes).ok()?.data().try_into().ok()?;
    let status = u16::from_le_bytes([completion[14], completion[15]]);
    let (kind, code) = (status >> 9 & 7, status >> 1 & 0xff);
    let why = match (kind, code, &completion[..3]) {
        (0, 0, _) => return None,
        (1, 0x82, [0, 1, 1]) => {
            ": an invalid parameter at offset 256 of its data, the subsystem NQN"
        }
        (1, 0x82, _) => ": an invalid parameter",
        (1, 0x84, _) => ": the host is not allowed",
        _ => "",
    };
    let words = format!(
        "The handshake is good, but NVMe's Connect command fails in frame {frame}, with status type {kind}, code {code:#x}{why}."
    );
    Some(Finding { name: "service_refused", words })
}

pub(super) fn is_send(data: &Data<'_>) -> bool {
    matches!(operation(data), Opcode::SEND_ONLY | Opcode::SEND_ONLY_INVALIDATE)
}

pub(super) fn is_nvme_connect(data: &Data<'_>) -> bool {
    DataPacket::parse(data.bytes)
        .is_ok_and(|packet| matches!(packet.data(), [0x7f, _, _, _, 1, ..]))
}
