//! The half of a QP that takes the peer's requests in order, and carries each out once.

mod answers;
mod messages;

use alloc::collections::VecDeque;
use alloc::format;

use rdma_mad::roce::{Aeth, DataPacket};
use rdma_mad::{Psn, Route};

use self::answers::{Answer, Answers};
use self::messages::Message;
use crate::attributes::{Broken, Setting};
use crate::packet::{
    NAK_OPERATION, RNR_NAK, Sequence, Shape, Verb, field, first_sequence, packets_for, remote_span,
    sequence_near,
};
use crate::work::Failure;
use crate::{Completion, Host, Kind, MAX_MESSAGE, Notice, Receive, Service, Span, Status, Usage};

/// Why a packet is not taken.
enum Refusal {
    /// No receive is posted.
    NotReady,
    Failed(Failure),
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Responder {
    expected: Sequence,
    /// Whether the expected packet has had its NAK. Those that follow it then draw no more.
    has_refused: bool,
    /// The SEND or WRITE that is under way.
    message: Option<Message>,
    /// The receive that was taken from the host. An unreliable message that is dropped leaves it for the next.
    receive: Option<Receive>,
    answers: Answers,
    /// The error that ends the QP once the earlier requests are answered.
    failure: Option<Status>,
    /// What the latest atomics found, for when they are repeated.
    atomics: VecDeque<(Sequence, u64)>,
}

impl Responder {
    pub(crate) fn start(&mut self, psn: Psn) {
        self.expected = first_sequence(psn);
    }

    pub(crate) fn expected_psn(&self) -> Psn {
        Psn::masked(self.expected as u32)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.message.is_none()
            && self.receive.is_none()
            && self.failure.is_none()
            && self.answers.is_empty()
    }

    pub(crate) fn skip(&mut self, packets: u64, messages: u64) {
        // The sum is cut, since a count that is absurd must not wrap the sequence.
        self.expected += packets % (1 << 24);
        self.answers.messages = self.answers.messages.wrapping_add(messages as u32) & 0xff_ffff;
        self.has_refused &= packets == 0;
    }

    pub(crate) fn run(&mut self, setting: &Setting, host: &mut impl Host) -> Result<bool, Broken> {
        if self.answers.send(setting, host)? {
            return Ok(true);
        }
        let Some(status) = self.failure else { return Ok(false) };
        match self.receive.take() {
            Some(receive) => {
                // The peer's fault is the receive's own status here.
                let own = if status == Status::RemoteAccess { Status::LocalAccess } else { status };
                host.complete(Completion::new(receive.id, Kind::Receive, own));
            }
            None => host.notice(Notice::Refused(status)),
        }
        Err(Broken)
    }

    pub(crate) fn flush(&mut self, host: &mut impl Host) {
        (self.message, self.answers, self.failure) = Default::default();
        while let Some(receive) = self.receive.take().or_else(|| host.next_receive_to_flush()) {
            host.complete(Completion::new(receive.id, Kind::Receive, Status::Flushed));
        }
    }

    pub(crate) fn on_request(
        &mut self,
        setting: &Setting,
        route: &Route,
        shape: Shape,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) -> Result<(), Broken> {
        let sequence = sequence_near(self.expected, packet.bth().psn());
        if self.failure.is_some() {
            return Ok(());
        }
        if setting.service != Service::Rc {
            return self.on_unreliable(setting, route, sequence, shape, packet, host);
        }
        if sequence < self.expected {
            self.on_duplicate(setting, sequence, shape, packet);
        } else if sequence > self.expected {
            if !core::mem::replace(&mut self.has_refused, true) {
                self.answers.push(self.expected, Answer::Ack(Aeth::NAK_SEQUENCE));
            }
        } else {
            match self.carry_out(setting, shape, packet, host) {
                Ok(packets) => (self.expected, self.has_refused) = (sequence + packets, false),
                Err(Refusal::NotReady) => {
                    self.has_refused = true;
                    self.answers.push(
                        sequence,
                        Answer::Ack(RNR_NAK | setting.attributes.min_rnr_timer.get()),
                    );
                }
                Err(Refusal::Failed(failure)) => return self.fail(setting, failure, host),
            }
            // The owner can see a whole message now, and may end the QP before its next run.
            if shape.is_last && self.answers.are_only_acks() {
                self.answers.send(setting, host)?;
            }
        }
        Ok(())
    }

    /// Refuses a request whose opcode is of RC, but not one that we have.
    pub(crate) fn on_unknown(
        &mut self,
        setting: &Setting,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) -> Result<(), Broken> {
        let (opcode, psn) = (packet.bth().opcode().get(), packet.bth().psn());
        let is_of_rc = setting.service == Service::Rc && opcode < Service::Uc as u8;
        if !is_of_rc || psn != self.expected_psn() || self.failure.is_some() {
            return Ok(());
        }
        let cause = format!("the peer has sent the opcode {opcode:#04x}, which this QP lacks");
        self.fail(setting, Status::RemoteInvalidRequest.because(cause), host)
    }

    /// A gap loses the message that is under way, and the next one starts afresh.
    fn on_unreliable(
        &mut self,
        setting: &Setting,
        route: &Route,
        sequence: Sequence,
        shape: Shape,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) -> Result<(), Broken> {
        if shape.is_first || sequence != self.expected {
            self.message = None;
        }
        self.expected = first_sequence(packet.bth().psn()) + 1;
        let taken = match setting.service {
            Service::Ud => self.take_datagram(setting, route, shape, packet, host),
            _ if self.message.is_none() && !shape.is_first => Ok(()),
            _ => self.take_data(setting, shape, packet, host),
        };
        match taken {
            Ok(()) => return Ok(()),
            Err(Refusal::NotReady) => host.explain(
                Status::RnrRetriesExceeded,
                "a message is dropped, since no receive is posted",
            ),
            // Anyone can send a datagram, so one that is too long costs only its receive.
            Err(Refusal::Failed(Failure(status @ Status::LocalLength, cause)))
                if setting.service == Service::Ud =>
            {
                host.explain(status, &cause);
                let receive = self.receive.take().expect("a receive is held first");
                host.complete(Completion::new(receive.id, Kind::Receive, status));
            }
            Err(Refusal::Failed(
                failure @ Failure(
                    Status::LocalLength | Status::LocalProtection | Status::LocalOperation,
                    _,
                ),
            )) => return self.fail(setting, failure, host),
            Err(Refusal::Failed(Failure(status, cause))) => {
                host.explain(status, &format!("a message is dropped: {cause}"))
            }
        }
        self.message = None;
        Ok(())
    }

    /// Gives how many PSNs the packet has used.
    fn carry_out(
        &mut self,
        setting: &Setting,
        shape: Shape,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) -> Result<Sequence, Refusal> {
        let (sequence, invalid) =
            (self.expected, |cause| Err(Status::RemoteInvalidRequest.because(cause).into()));
        let limit = setting.attributes.max_dest_rd_atomic.into();
        let answer = match shape.verb {
            Verb::Send | Verb::Write => {
                self.take_data(setting, shape, packet, host)?;
                self.answers.messages += u32::from(shape.is_last);
                if packet.bth().ack_requested() || shape.is_last {
                    self.answers.push(sequence, Answer::Ack(Aeth::ACK));
                }
                return Ok(1);
            }
            _ if self.message.is_some() => {
                return invalid("a request came in the middle of a message");
            }
            _ if self.answers.owed() >= limit => {
                return invalid(
                    "there are more READs and atomics than the QP's max_dest_rd_atomic, or the connection's responder_resources",
                );
            }
            Verb::Read => {
                let span = remote_span(packet);
                check(host, span, Usage::RemoteRead)?;
                host.notice(Notice::Served(span.len));
                Answer::read(span, setting.mtu)
            }
            Verb::AtomicWrite => {
                let span = aligned(remote_span(packet), packet.data().len())?;
                host.write(span, Usage::RemoteWrite, packet.data())
                    .map_err(Status::RemoteAccess.denied())?;
                host.notice(Notice::Served(span.len));
                Answer::read(Span::default(), setting.mtu)
            }
            _ => {
                let found = atomic(shape.verb, packet, host)?;
                self.atomics.drain(..(self.atomics.len() + 1).saturating_sub(limit));
                self.atomics.push_back((sequence, found));
                host.notice(Notice::Served(8));
                Answer::Atomic(found)
            }
        };
        self.answers.messages += 1;
        self.answers.push(sequence, answer);
        Ok(answer.packets())
    }

    /// A READ is carried out again, and all else only answered again.
    fn on_duplicate(
        &mut self,
        setting: &Setting,
        sequence: Sequence,
        shape: Shape,
        packet: &DataPacket<'_>,
    ) {
        let answer = match shape.verb {
            Verb::Send | Verb::Write if packet.bth().ack_requested() || shape.is_last => {
                return self.answers.push(self.expected - 1, Answer::Ack(Aeth::ACK));
            }
            Verb::Read => Some(remote_span(packet))
                .filter(|span| sequence + packets_for(span.len, setting.mtu) <= self.expected)
                .map(|span| Answer::read(span, setting.mtu)),
            Verb::AtomicWrite => Some(Answer::read(Span::default(), setting.mtu)),
            _ => self
                .atomics
                .iter()
                .find(|(known, _)| *known == sequence)
                .map(|&(_, found)| Answer::Atomic(found)),
        };
        if let Some(answer) = answer {
            self.answers.push_again(sequence, answer);
        }
    }

    fn fail(
        &mut self,
        setting: &Setting,
        Failure(status, cause): Failure,
        host: &mut impl Host,
    ) -> Result<(), Broken> {
        host.explain(status, &cause);
        let syndrome = match status {
            // The message itself has arrived, so a failed invalidation draws no NAK.
            Status::WindowBind => None,
            Status::RemoteInvalidRequest | Status::LocalLength => Some(Aeth::NAK_INVALID),
            Status::RemoteAccess => Some(Aeth::NAK_ACCESS),
            _ => Some(NAK_OPERATION),
        };
        if let Some(syndrome) = syndrome.filter(|_| setting.service == Service::Rc) {
            self.answers.push(self.expected, Answer::Ack(syndrome));
        }
        // What was asked for earlier is still answered, so that the NAK fails the right request.
        self.failure = Some(status);
        self.run(setting, host).map(drop)
    }
}

/// A transfer of no bytes needs no key.
fn check(host: &mut impl Host, span: Span, usage: Usage) -> Result<(), Failure> {
    match span.len {
        0 => Ok(()),
        1..=MAX_MESSAGE => host.check(span, usage).map_err(Status::RemoteAccess.denied()),
        len => Err(Status::RemoteInvalidRequest
            .because(format!("the message has {len} bytes, and the limit is {MAX_MESSAGE}"))),
    }
}

fn aligned(span: Span, len: usize) -> Result<Span, Failure> {
    let is_word = span.address.is_multiple_of(8) && (span.len, len) == (8, 8);
    is_word.then_some(span).ok_or_else(|| {
        Status::RemoteInvalidRequest
            .because(format!("an atomic at {:#x} is not on 8 aligned bytes", span.address))
    })
}

/// Gives the value that was there before.
fn atomic(verb: Verb, packet: &DataPacket<'_>, host: &mut impl Host) -> Result<u64, Failure> {
    let [address, operand, compare] = [0, 12, 20].map(|at| u64::from_be_bytes(field(packet, at)));
    let span = aligned(Span { address, len: 8, key: u32::from_be_bytes(field(packet, 8)) }, 8)?;
    let denied = Status::RemoteAccess.denied();
    let bytes = host.read(span, Usage::RemoteAtomic).map_err(&denied)?;
    let bytes = bytes.try_into().expect("the host gives all of the span");
    let found = u64::from_ne_bytes(bytes);
    let new = if verb == Verb::FetchAdd {
        Some(found.wrapping_add(operand))
    } else {
        (found == compare).then_some(operand)
    };
    new.map_or(Ok(()), |new| host.write(span, Usage::RemoteAtomic, &new.to_ne_bytes()))
        .map_err(denied)?;
    Ok(found)
}
