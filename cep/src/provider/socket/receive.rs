//! What the peer's bytes, its silence and its leaving do to a link.

use std::io::{self, ErrorKind};
use std::string::ToString;

use rdma_mad::{Kind, RejectReason, SidrStatus};

use super::Sockets;
use super::codec::{self, CodecError, Message, Op};
use super::link::Phase;
use crate::cid::Slot;
use crate::{Counter, EventKind, Outcome, share};

impl Sockets {
    /// Serves a link's socket. It reads little: any byte after the handshake ends the link.
    pub(super) fn on_ready(&mut self, slot: Slot) {
        if self.phase(slot) == Phase::Connecting {
            self.on_connected(slot);
        }
        while !matches!(self.phase(slot), Phase::Connecting | Phase::Closed) {
            match self.consume(slot) {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => return self.on_bad_message(slot, error),
            }
            match self.links[slot as usize].read() {
                Ok(0) => self.on_closed(slot, None),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => self.on_closed(slot, Some(&error)),
            }
        }
    }

    fn phase(&self, slot: Slot) -> Phase {
        self.links.get(slot as usize).map_or(Phase::Closed, |link| link.phase)
    }

    fn on_connected(&mut self, slot: Slot) {
        let link = &mut self.links[slot as usize];
        let Some(stream) = &link.stream else { return };
        if let Some(error) = stream.take_error().unwrap_or_else(Some) {
            return self.on_closed(slot, Some(&error));
        }
        if stream.peer_addr().is_ok()
            && let Some(request) = link.outbox.take()
        {
            // The timer runs on: it covers the whole wait for the reply.
            link.phase = Phase::ReqSent;
            let kind = link.kind_of(Op::Req);
            self.send(slot, kind, request.wire());
        }
    }

    /// Acts on the first message in the inbox, and says whether there was a whole one.
    fn consume(&mut self, slot: Slot) -> Result<bool, CodecError> {
        let link = &mut self.links[slot as usize];
        match link.phase {
            _ if link.inbox.is_empty() => return Ok(false),
            Phase::Silent | Phase::ReqSent => {
                let Some(message) = Message::parse(&link.inbox)? else { return Ok(false) };
                link.inbox.drain(..message.wire().len());
                match (link.phase, message.op()) {
                    (Phase::Silent, Op::Req) => self.on_req(slot, message)?,
                    (Phase::ReqSent, Op::Rep) => self.on_rep(slot, message)?,
                    (Phase::ReqSent, Op::UserReject | Op::LibraryReject) => {
                        self.on_reject(slot, message)
                    }
                    (_, op) => return Err(CodecError::Op(op as u16)),
                }
            }
            Phase::RepSent if !link.inbox.starts_with(&codec::DISCONNECT[..2]) => {
                if !codec::parse_rtu(&link.inbox)? {
                    return Ok(false);
                }
                link.inbox.drain(..codec::RTU.len());
                self.on_rtu(slot);
            }
            _ => self.on_closed(slot, None),
        }
        Ok(true)
    }

    fn on_req(&mut self, slot: Slot, request: Message) -> Result<(), CodecError> {
        let datagram = request.offer()?.datagram;
        let link = &mut self.links[slot as usize];
        (link.theirs, link.ours.datagram) = (Some(request), datagram);
        self.counters.count(Counter::Rx(link.kind_of(Op::Req)));
        let held = self.half_open.get(&link.peer.ip()).map_or(0, |held| held - 1);
        let listener = link.listener.and_then(|cid| self.listeners.get(&cid));
        match listener.filter(|listener| listener.lookups == datagram) {
            Some(listener)
                if share::has_room(held, listener.unanswered, self.config.backlog.max(1)) =>
            {
                link.held = true;
                self.enter(slot, Phase::ReqReceived);
                self.raise(slot, if datagram { EventKind::Lookup } else { EventKind::Request });
            }
            fitting => {
                // TCP does not repeat a request, so one that finds no room is refused.
                self.counters.add(Counter::BacklogFull, fitting.is_some().into());
                self.refuse(slot, Op::LibraryReject, &[]);
            }
        }
        Ok(())
    }

    /// Rejects the peer's request, and ends the link.
    pub(super) fn refuse(&mut self, slot: Slot, op: Op, pdata: &[u8]) {
        let Some(request) = self.links[slot as usize].theirs else { return };
        if self.send(slot, Kind::Rej, request.rejection(op).with_pdata(pdata).wire()) {
            self.counters.count(if op == Op::UserReject {
                Counter::RejTxConsumer
            } else {
                Counter::RejTxOther
            });
            self.end(slot, Outcome::Cancelled);
        }
    }

    fn on_rep(&mut self, slot: Slot, reply: Message) -> Result<(), CodecError> {
        reply.offer()?;
        let link = &mut self.links[slot as usize];
        link.theirs = Some(reply);
        self.counters.count(Counter::Rx(link.kind_of(Op::Rep)));
        if !link.ours.datagram {
            self.enter(slot, Phase::RepReceived);
            self.raise(slot, EventKind::Reply);
        } else if link.datagram_peer().is_none() {
            return Err(CodecError::Op(Op::Rep as u16));
        } else if self.send(slot, Kind::Rtu, &codec::RTU) {
            self.counters.count(Counter::Resolved);
            self.end(slot, Outcome::Resolved);
        }
        Ok(())
    }

    fn on_reject(&mut self, slot: Slot, reject: Message) {
        let link = &mut self.links[slot as usize];
        link.theirs = Some(reject);
        let (counter, outcome) = match (reject.op(), link.ours.datagram) {
            (Op::UserReject, false) => (Counter::RejRxConsumer, Outcome::Rejected),
            (Op::UserReject, true) => {
                (Counter::RejRxConsumer, Outcome::Unresolved(SidrStatus::REJECTED))
            }
            (_, false) => (Counter::RejRxOther, Outcome::Refused(RejectReason::UNSUPPORTED)),
            (_, true) => {
                (Counter::RejRxOther, Outcome::Unresolved(SidrStatus::UNSUPPORTED_SERVICE))
            }
        };
        self.counters.count(Counter::Rx(Kind::Rej));
        self.counters.count(counter);
        self.end(slot, outcome);
    }

    fn on_rtu(&mut self, slot: Slot) {
        self.counters.count(Counter::Rx(Kind::Rtu));
        if self.links[slot as usize].ours.datagram {
            self.end(slot, Outcome::Resolved);
        } else {
            self.establish(slot, Counter::EstablishedPassive);
        }
    }

    pub(super) fn establish(&mut self, slot: Slot, counter: Counter) {
        self.counters.count(counter);
        self.enter(slot, Phase::Established);
        self.raise(slot, EventKind::Established);
    }

    fn on_bad_message(&mut self, slot: Slot, error: CodecError) {
        let link = &mut self.links[slot as usize];
        tracing::warn!(peer = %link.peer, %error, "refused a socket CM message");
        link.cause = Some(error.to_string());
        self.counters.count(match error {
            CodecError::Version(_) => Counter::BadVersion,
            CodecError::Length(_) => Counter::BadLength,
            CodecError::Op(_) | CodecError::QpType(_) => Counter::Malformed,
        });
        self.end(slot, Outcome::Broken);
    }

    /// The peer closed, or said goodbye. The outcomes are those of the same acts with MADs.
    pub(super) fn on_closed(&mut self, slot: Slot, error: Option<&io::Error>) {
        let link = &mut self.links[slot as usize];
        let kind = error.map(io::Error::kind);
        let refused = kind == Some(ErrorKind::ConnectionRefused);
        let reset = matches!(kind, Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe));
        self.counters.add(Counter::TcpRefused, refused.into());
        self.counters.add(Counter::TcpReset, reset.into());
        let outcome = match link.phase {
            Phase::Connecting if refused && link.ours.datagram => {
                Outcome::Unresolved(SidrStatus::UNSUPPORTED_SERVICE)
            }
            Phase::Connecting if refused => Outcome::Refused(RejectReason::INVALID_SERVICE_ID),
            Phase::Connecting if !reset => Outcome::Unreachable,
            Phase::ReqReceived | Phase::RepReceived => Outcome::Refused(RejectReason::TIMEOUT),
            Phase::RepSent => Outcome::Refused(RejectReason::CONSUMER),
            Phase::Established if error.is_none() || reset => {
                self.counters.count(Counter::Rx(Kind::Dreq));
                // The peer may have closed already, which is no failure.
                let answered = link.write(&codec::DISCONNECT).is_ok();
                self.counters.add(Counter::Tx(Kind::Drep), answered.into());
                Outcome::Disconnected
            }
            _ => {
                link.cause = Some(
                    error.map_or("the peer closed without an answer".into(), ToString::to_string),
                );
                Outcome::Broken
            }
        };
        self.end(slot, outcome);
    }

    pub(super) fn on_timeout(&mut self, slot: Slot) {
        let link = &self.links[slot as usize];
        let awaited = link.kind_of(if link.phase == Phase::RepSent { Op::Rep } else { Op::Req });
        self.counters.count(Counter::Timeout(awaited));
        self.end(
            slot,
            if link.deadline_is_callers { Outcome::TimedOut } else { Outcome::Unreachable },
        );
    }
}
