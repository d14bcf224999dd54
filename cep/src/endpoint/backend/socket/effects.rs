//! Turning what a link's socket gives into inputs of its machine, and carrying out the steps.

use std::io::{self, ErrorKind};
use std::string::ToString;
use std::time::Duration;

use rdma_mad::Kind;

use super::SocketBackend;
use super::codec::{self, CodecError, Message, Op};
use super::link::Arrival;
use super::machine::{Hangup, Input, Outgoing, Phase, Refuser, Step};
use crate::manager::fair_share;
use crate::values::cid::Slot;
use crate::{Cid, Counter, DisconnectReason, Event, EventKind, Outcome};

impl SocketBackend {
    /// Serves a link's socket. It reads little: any byte after the handshake ends the link.
    pub(super) fn on_ready(&mut self, slot: Slot) {
        if self.phase(slot) == Phase::Connecting {
            self.check_connected(slot);
        }
        while !matches!(self.phase(slot), Phase::Connecting | Phase::Closed) {
            let link = &mut self.links[slot.index()];
            let understood = match link.take_arrival() {
                Ok(Some(arrival)) => self.on_arrival(slot, arrival),
                Ok(None) => match link.read() {
                    Ok(0) => return self.on_hangup(slot, None),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                    Err(error) if error.kind() != ErrorKind::Interrupted => {
                        return self.on_hangup(slot, Some(&error));
                    }
                    _ => Ok(()),
                },
                Err(error) => Err(error),
            };
            if let Err(error) = understood {
                self.on_garbage(slot, error);
            }
        }
    }

    fn phase(&self, slot: Slot) -> Phase {
        self.links.get(slot.index()).map_or(Phase::Closed, |link| link.machine.phase())
    }

    fn check_connected(&mut self, slot: Slot) {
        let Some(stream) = &self.links[slot.index()].stream else { return };
        if let Some(error) = stream.take_error().unwrap_or_else(Some) {
            self.on_hangup(slot, Some(&error));
        } else if stream.peer_addr().is_ok() {
            self.give(slot, Input::Connected);
        }
    }

    fn on_arrival(&mut self, slot: Slot, arrival: Arrival) -> Result<(), CodecError> {
        match arrival {
            Arrival::Message(message) => return self.on_message(slot, message),
            Arrival::Goodbye => self.on_hangup(slot, None),
            Arrival::Rtu => {
                self.counters.count(Counter::Rx(Kind::Rtu));
                self.give(slot, Input::Rtu);
            }
        }
        Ok(())
    }

    fn on_message(&mut self, slot: Slot, message: Message) -> Result<(), CodecError> {
        let link = &mut self.links[slot.index()];
        let input = match (link.machine.phase(), message.op()) {
            (Phase::Silent, Op::Req) => {
                link.ours.datagram = message.offer()?.datagram;
                self.input_for_req(slot)
            }
            // The reply to a look-up must name a datagram QP.
            (Phase::ReqSent, Op::Rep) if message.offer()?.datagram || !link.ours.datagram => {
                Input::Rep
            }
            (Phase::ReqSent, Op::UserReject) => {
                self.counters.count(Counter::RejRxConsumer);
                Input::Rej(Refuser::Application)
            }
            (Phase::ReqSent, Op::LibraryReject) => {
                self.counters.count(Counter::RejRxOther);
                Input::Rej(Refuser::Library)
            }
            (_, op) => return Err(CodecError::Op(op as u16)),
        };
        let link = &mut self.links[slot.index()];
        link.theirs = Some(message);
        self.counters.count(Counter::Rx(link.kind_of(message.op())));
        self.give(slot, input);
        Ok(())
    }

    /// Whether the link's listener takes the request that has come.
    fn input_for_req(&mut self, slot: Slot) -> Input {
        let link = &self.links[slot.index()];
        let is_lookup = link.ours.datagram;
        let fits =
            |cid: &Cid| self.listeners.get(cid).is_some_and(|own| own.takes_lookups == is_lookup);
        let Some(listener) = link.listener.filter(fits) else { return Input::UnwantedReq };
        let held = self.usage.of_address(link.peer.ip()).unanswered;
        let used = self.usage.of_listener(listener).unanswered;
        if !fair_share::has_room(held, used, self.config.backlog.max(1)) {
            self.counters.count(Counter::BacklogFull);
            return Input::UnwantedReq;
        }
        Input::Req { is_lookup }
    }

    fn on_garbage(&mut self, slot: Slot, error: CodecError) {
        let link = &mut self.links[slot.index()];
        tracing::warn!(peer = %link.peer, %error, "refused a socket CM message");
        link.cause = Some(error.to_string());
        self.counters.count(match error {
            CodecError::Version(_) => Counter::BadVersion,
            CodecError::Length(_) => Counter::BadLength,
            CodecError::Op(_) | CodecError::QpType(_) => Counter::Malformed,
        });
        self.give(slot, Input::Garbage);
    }

    /// The peer closed or said goodbye, or the socket has this `error`.
    pub(super) fn on_hangup(&mut self, slot: Slot, error: Option<&io::Error>) {
        let is_watched = self.config.keepalive.is_some() && self.phase(slot) == Phase::Established;
        let mut reason = DisconnectReason::ByPeer;
        let how = match error.map(io::Error::kind) {
            None => Hangup::Orderly,
            // TCP gives up with the last ICMP error, if there was one.
            Some(
                ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable,
            ) if is_watched => {
                self.counters.count(Counter::KeepaliveEnded);
                reason = DisconnectReason::Keepalive;
                Hangup::Orderly
            }
            Some(ErrorKind::ConnectionRefused) => Hangup::Refused,
            Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => Hangup::Reset,
            Some(_) => Hangup::Failed,
        };
        self.counters.add(Counter::TcpRefused, (how == Hangup::Refused).into());
        self.counters.add(Counter::TcpReset, (how == Hangup::Reset).into());
        let link = &mut self.links[slot.index()];
        let before = link.machine.phase();
        let step = link.machine.receive(Input::Hangup(how));
        if step.event == Some(EventKind::Ended(Outcome::Disconnected)) {
            link.disconnect_reason = reason;
        }
        if step.event == Some(EventKind::Ended(Outcome::Broken)) {
            let words = error.map(ToString::to_string);
            link.cause = Some(words.unwrap_or("the peer closed without an answer".into()));
        }
        self.counters.add(Counter::Rx(Kind::Dreq), (step.send == Some(Outgoing::Drep)).into());
        self.carry_out(slot, before, step, &[]);
    }

    pub(super) fn on_timeout(&mut self, slot: Slot) {
        let link = &self.links[slot.index()];
        let awaited = if link.machine.phase() == Phase::RepSent { Op::Rep } else { Op::Req };
        self.counters.count(Counter::Timeout(link.kind_of(awaited)));
        let outcome =
            if link.deadline_is_callers { Outcome::TimedOut } else { Outcome::Unreachable };
        self.give(slot, Input::Timeout(outcome));
    }

    pub(super) fn give(&mut self, slot: Slot, input: Input) {
        let machine = &mut self.links[slot.index()].machine;
        let before = machine.phase();
        let step = machine.receive(input);
        self.carry_out(slot, before, step, &[]);
    }

    /// Carries out the step that took the link from the phase `before`. `pdata` goes in its message.
    pub(super) fn carry_out(&mut self, slot: Slot, before: Phase, step: Step, pdata: &[u8]) {
        let written = step.send.map_or(Ok(()), |message| self.send(slot, message, pdata));
        if let Some(kind) = step.event {
            self.raise(slot, kind);
        }
        let (now, timeout) = (self.clock.now(), self.timeout());
        let link = &mut self.links[slot.index()];
        let after = link.machine.phase();
        if before != after {
            let cid = Cid { serial: link.serial, slot };
            tracing::debug!(%cid, peer = %link.peer, from = ?before, to = ?after, "transition");
            self.usage.remove(slot, link, before);
            link.since = now;
            self.usage.add(slot, link, after);
            // The timer of a connect runs on from `Connecting`: it covers the whole wait for the reply.
            if after == Phase::RepSent {
                self.timers.set(slot, now + timeout);
            } else if !link.machine.awaits_peer() {
                self.timers.stop(slot);
            }
            if let (Phase::Established, Some(stream)) = (after, &link.stream) {
                let started = super::tcp::start_keepalive(stream, &self.config);
                self.counters.add(Counter::Errors, started.is_err().into());
            }
        }
        if after == Phase::Closed {
            link.stream = None;
            if !link.machine.is_held() {
                self.usage.remove(slot, link, after);
                self.links.remove(slot.index());
            }
        } else if let Err(error) = written {
            self.on_hangup(slot, Some(&error));
        }
    }

    fn send(&mut self, slot: Slot, message: Outgoing, pdata: &[u8]) -> io::Result<()> {
        let link = &mut self.links[slot.index()];
        let (kind, written) = match message {
            Outgoing::Req => {
                let req =
                    Message::new(Op::Req, &link.ours, link.local).with_pdata(&link.request_pdata);
                (link.kind_of(Op::Req), link.write(req.wire()))
            }
            Outgoing::Rep => {
                let socket = link.stream.as_ref().and_then(|stream| stream.local_addr().ok());
                let rep = Message::new(Op::Rep, &link.ours, socket.unwrap_or(link.local));
                (link.kind_of(Op::Rep), link.write(rep.with_pdata(pdata).wire()))
            }
            Outgoing::Rej(refuser) => {
                let (op, counter) = match refuser {
                    Refuser::Application => (Op::UserReject, Counter::RejTxConsumer),
                    Refuser::Library => (Op::LibraryReject, Counter::RejTxOther),
                };
                let request = link.theirs.expect("only a request that has come is refused");
                link.write(request.rejection(op).with_pdata(pdata).wire())?;
                self.counters.count(counter);
                (Kind::Rej, Ok(()))
            }
            Outgoing::Rtu => (Kind::Rtu, link.write(&codec::RTU)),
            Outgoing::Dreq => (Kind::Dreq, link.write(&codec::DISCONNECT)),
            Outgoing::Drep => (Kind::Drep, link.write(&codec::DISCONNECT)),
        };
        written.map(|()| self.counters.count(Counter::Tx(kind)))
    }

    fn raise(&mut self, slot: Slot, kind: EventKind) {
        let link = &self.links[slot.index()];
        let (cid, listener) = (Cid { serial: link.serial, slot }, link.listener);
        tracing::debug!(%cid, ?kind, "event");
        self.counters.count_event(kind, listener.is_none());
        self.events.push_back(Event { cid, kind, listener });
    }

    /// How long an answer may take: as long as the same settings would repeat a MAD.
    pub(super) fn timeout(&self) -> Duration {
        let transmissions = u32::from(self.config.max_cm_retries.get()) + 1;
        (self.config.response_timeout.duration() * transmissions).min(self.config.max_wait)
    }
}
