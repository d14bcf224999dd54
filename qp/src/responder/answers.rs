//! The ACKs and responses that wait to be sent, which leave in the order of their requests.

use alloc::collections::VecDeque;

use rdma_mad::roce::Aeth;

use crate::attributes::{Broken, Setting};
use crate::packet::{Extension, Sequence, Shape, Verb, packets_for};
use crate::transfer::{BURST, gather};
use crate::{Extra, Host, Notice, Span, Status, Usage};

/// A peer that keeps to its limit of 255 READs, with an ACK between each two, stays below this.
const MAX_WAITING: usize = 1024;

#[derive(Debug, Clone, Copy)]
pub(super) enum Answer {
    /// An ACK or a NAK, by its syndrome.
    Ack(u8),
    /// What an atomic found.
    Atomic(u64),
    /// The bytes of a READ that are still to be sent.
    Read { rest: Span, packets: Sequence, is_begun: bool },
}

impl Answer {
    pub(super) fn read(span: Span, mtu: u32) -> Self {
        Self::Read { rest: span, packets: packets_for(span.len, mtu), is_begun: false }
    }

    pub(super) fn packets(self) -> Sequence {
        if let Self::Read { packets, .. } = self { packets } else { 1 }
    }
}

#[derive(Debug)]
struct Waiting {
    sequence: Sequence,
    answer: Answer,
    messages: u32,
    is_repeat: bool,
}

#[derive(Debug, Default)]
pub(super) struct Answers {
    queue: VecDeque<Waiting>,
    /// How many messages have been carried out, which each AETH tells in 24 bits.
    pub(super) messages: u32,
}

impl Answers {
    /// How many READs and atomics have not had their first answer.
    pub(super) fn owed(&self) -> usize {
        self.queue.iter().filter(|it| !it.is_repeat && !matches!(it.answer, Answer::Ack(_))).count()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn are_only_acks(&self) -> bool {
        self.queue.iter().all(|it| matches!(it.answer, Answer::Ack(_)))
    }

    pub(super) fn push(&mut self, sequence: Sequence, answer: Answer) {
        // An answer says all that an ACK of an earlier packet would.
        if self.queue.back().is_some_and(|last| {
            matches!(last.answer, Answer::Ack(Aeth::ACK)) && last.sequence <= sequence
        }) {
            self.queue.pop_back();
        }
        self.messages &= 0xff_ffff;
        if self.queue.len() < MAX_WAITING {
            self.queue.push_back(Waiting {
                sequence,
                answer,
                messages: self.messages,
                is_repeat: false,
            });
        }
    }

    /// The requester has gone back to `sequence`, and will ask again for all that follows it too.
    pub(super) fn push_again(&mut self, sequence: Sequence, answer: Answer) {
        self.queue.retain(|it| it.sequence + it.answer.packets() <= sequence);
        self.push(sequence, answer);
        if let Some(last) = self.queue.back_mut() {
            last.is_repeat = true;
        }
    }

    /// Sends answers, until a long READ has had one burst. Gives `true` if more wait.
    pub(super) fn send(&mut self, setting: &Setting, host: &mut impl Host) -> Result<bool, Broken> {
        while let Some(waiting) = self.queue.front_mut() {
            match waiting.answer {
                Answer::Ack(syndrome) => waiting.acknowledge(setting, syndrome, host),
                Answer::Atomic(found) => {
                    let mut extension = waiting.aeth(Aeth::ACK);
                    extension.push(&found.to_be_bytes());
                    waiting.send(setting, Shape::only(Verb::AtomicAck), &extension, &[], host);
                }
                Answer::Read { rest, .. } => {
                    match gather(host, &[rest], Usage::RemoteRead, 0, rest.len.min(BURST)) {
                        Ok(bytes) if waiting.respond(setting, &bytes, host) => return Ok(true),
                        Ok(_) => {}
                        // A late copy may name a region that has rightly gone since the READ
                        // completed. The requester ignores this NAK unless it still waits.
                        Err(_) if waiting.is_repeat => {
                            waiting.acknowledge(setting, Aeth::NAK_ACCESS, host);
                        }
                        Err(denied) => {
                            host.explain(Status::RemoteAccess, &denied.0);
                            host.notice(Notice::Refused(Status::RemoteAccess));
                            waiting.acknowledge(setting, Aeth::NAK_ACCESS, host);
                            return Err(Broken);
                        }
                    }
                }
            }
            self.queue.pop_front();
        }
        Ok(false)
    }
}

impl Waiting {
    fn aeth(&self, syndrome: u8) -> Extension {
        let mut extension = Extension::default();
        extension.push(Aeth::new(syndrome, self.messages).as_bytes());
        extension
    }

    fn acknowledge(&self, setting: &Setting, syndrome: u8, host: &mut impl Host) {
        self.send(setting, Shape::only(Verb::Ack), &self.aeth(syndrome), &[], host);
    }

    /// Sends the next `bytes` of a READ. Gives `true` if more are owed.
    fn respond(&mut self, setting: &Setting, bytes: &[u8], host: &mut impl Host) -> bool {
        let Answer::Read { rest, mut packets, mut is_begun } = self.answer else { return false };
        let mut chunks = bytes.chunks(setting.mtu as usize);
        for _ in 0..packets_for(bytes.len() as u32, setting.mtu) {
            let (is_first, is_last) = (!is_begun, packets == 1);
            let shape = Shape { verb: Verb::ReadResponse, is_first, is_last, extra: Extra::None };
            let extension =
                if is_first || is_last { self.aeth(Aeth::ACK) } else { Extension::default() };
            self.send(setting, shape, &extension, chunks.next().unwrap_or_default(), host);
            (self.sequence, packets, is_begun) = (self.sequence + 1, packets - 1, true);
        }
        self.answer = Answer::Read { rest: rest.after(bytes.len() as u32), packets, is_begun };
        packets > 0
    }

    fn send(
        &self,
        setting: &Setting,
        shape: Shape,
        extension: &Extension,
        data: &[u8],
        host: &mut impl Host,
    ) {
        let attributes = &setting.attributes;
        let bth = shape.bth(setting.service, attributes.dest_qp_num, self.sequence);
        host.transmit(&extension.packet(attributes, &attributes.path, bth, data));
    }
}
