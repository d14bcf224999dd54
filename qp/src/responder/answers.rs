//! The ACKs and responses that wait to be sent, which leave in the order of their requests.

use alloc::collections::VecDeque;

use rdma_mad::roce::Aeth;

use crate::packet::{Extension, Sequence, Shape, Verb, packets_for};
use crate::qp::{Broken, Setting};
use crate::transfer::{BURST, gather};
use crate::{Extra, Host, Span, Status, Usage};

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
        self.queue.back_mut().into_iter().for_each(|last| last.is_repeat = true);
    }

    /// Sends answers, until a long READ has had one burst. Gives `true` if more wait.
    pub(super) fn send(&mut self, setting: &Setting, host: &mut impl Host) -> Result<bool, Broken> {
        let Setting { service, mtu, attributes, .. } = setting;
        while let Some(Waiting { sequence, answer, messages, .. }) = self.queue.front_mut() {
            let send =
                |host: &mut _, sequence, shape: Shape, syndrome, tail: &[u8], data: &[u8]| {
                    let mut extension = Extension::default();
                    if shape.is_first || shape.is_last {
                        extension.push(Aeth::new(syndrome, *messages).as_bytes()).push(tail);
                    }
                    extension.send(
                        host,
                        attributes,
                        &attributes.path,
                        shape.bth(*service, attributes.dest_qp_num, sequence),
                        data,
                    );
                };
            match answer {
                Answer::Ack(syndrome) => {
                    send(host, *sequence, Shape::only(Verb::Ack), *syndrome, &[], &[])
                }
                Answer::Atomic(found) => send(
                    host,
                    *sequence,
                    Shape::only(Verb::AtomicAck),
                    Aeth::ACK,
                    &found.to_be_bytes(),
                    &[],
                ),
                Answer::Read { rest, packets, is_begun } => {
                    let len = rest.len.min(BURST);
                    let bytes =
                        gather(host, &[*rest], Usage::RemoteRead, 0, len).map_err(|denied| {
                            host.explain(Status::RemoteAccess, &denied.0);
                            send(
                                host,
                                *sequence,
                                Shape::only(Verb::Ack),
                                Aeth::NAK_ACCESS,
                                &[],
                                &[],
                            );
                            Broken
                        })?;
                    let mut chunks = bytes.chunks(*mtu as usize);
                    for _ in 0..packets_for(len, *mtu) {
                        let shape = Shape {
                            verb: Verb::ReadResponse,
                            is_first: !*is_begun,
                            is_last: *packets == 1,
                            extra: Extra::None,
                        };
                        send(
                            host,
                            *sequence,
                            shape,
                            Aeth::ACK,
                            &[],
                            chunks.next().unwrap_or_default(),
                        );
                        (*sequence, *packets, *is_begun) = (*sequence + 1, *packets - 1, true);
                    }
                    *rest = rest.after(len);
                    if *packets > 0 {
                        return Ok(true);
                    }
                }
            }
            self.queue.pop_front();
        }
        Ok(false)
    }
}
