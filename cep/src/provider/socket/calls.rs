//! The application's calls on the socket CM.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::string::String;
use std::time::Duration;
use std::vec::Vec;
use std::{io, time};

use rdma_mad::{Kind, Mad, QpType, RejectReason, SidrStatus, TooLong};

use super::Sockets;
use super::codec::{self, MAX_PDATA, Message, Op};
use super::link::Phase;
use super::listen::LISTENERS;
use crate::cid::Slot;
use crate::machine::Call;
use crate::provider::Engine;
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, ConnectParams, Counter, Counters, DatagramPeer,
    Error, Event, EventKind, Instant, Outcome, PrivateData, QpAttrs, QpStage, RejectParams,
    ResolveParams, State,
};

impl Sockets {
    fn open(
        &mut self,
        peer: SocketAddr,
        params: &ConnectParams<'_>,
        datagram: bool,
    ) -> Result<(Cid, SocketAddr), Error> {
        check_pdata(if datagram { Kind::SidrReq } else { Kind::Req }, params.pdata)?;
        let (stream, refused) =
            self.dial(peer).inspect_err(|_| self.counters.count(Counter::Errors))?;
        let local = stream.local_addr()?;
        let mut ours = self.offer(local.ip(), params.qpn, params.responder_resources, datagram);
        ours.mtu = ours.mtu.min(params.mtu);
        let cid = self.insert(stream, Phase::Connecting, [local, peer], ours)?;
        let wait = params.timeout.unwrap_or(self.patience()).min(self.config.max_wait);
        self.timers.set(cid.slot, self.now() + wait);
        let link = &mut self.links[cid.slot as usize];
        link.initiator_depth = params.initiator_depth.unwrap_or(self.config.read_depth);
        link.outbox = Some(Message::new(Op::Req, &ours, local).with_pdata(params.pdata));
        link.deadline_is_callers = params.timeout == Some(wait);
        if refused.is_some() {
            self.on_closed(cid.slot, refused.as_ref());
        }
        Ok((cid, local))
    }

    fn require(&self, cid: Cid, call: Call, allowed: State) -> Result<Slot, CallError> {
        let state = self.link(cid)?.state();
        if state == allowed { Ok(cid.slot) } else { Err(call.refused_in(state)) }
    }

    /// Sends the REP, and says whether the link lives.
    fn reply(&mut self, slot: Slot, params: &AcceptParams<'_>) -> bool {
        let link = &mut self.links[slot as usize];
        link.ours.qpn = params.qpn;
        link.ours.mtu = link.negotiated().mtu;
        link.ours.responder_resources =
            params.responder_resources.unwrap_or(link.ours.responder_resources);
        link.initiator_depth = params.initiator_depth.unwrap_or(link.initiator_depth);
        let socket = link.stream.as_ref().and_then(|stream| stream.local_addr().ok());
        let reply = Message::new(Op::Rep, &link.ours, socket.unwrap_or(link.local))
            .with_pdata(params.pdata);
        let kind = link.kind_of(Op::Rep);
        self.enter(slot, Phase::RepSent);
        self.timers.set(slot, self.now() + self.patience());
        self.send(slot, kind, reply.wire())
    }
}

fn check_pdata(kind: Kind, pdata: &[u8]) -> Result<(), CallError> {
    Ok(TooLong::check_pdata(kind, pdata, MAX_PDATA)?)
}

impl Engine for Sockets {
    fn listen(&mut self, address: SocketAddr, lookups: bool) -> Result<(Cid, SocketAddr), Error> {
        self.open_listener(address, lookups)
    }

    fn connect(
        &mut self,
        peer: SocketAddr,
        params: &ConnectParams<'_>,
    ) -> Result<(Cid, SocketAddr), Error> {
        if params.qp_type != QpType::Rc {
            return Err(CallError::Invalid(
                "the socket CM connects only RC QPs: use a MAD transport",
            )
            .into());
        }
        self.open(peer, params, false)
    }

    fn resolve(
        &mut self,
        peer: SocketAddr,
        params: &ResolveParams<'_>,
    ) -> Result<(Cid, SocketAddr), Error> {
        let params = ConnectParams {
            timeout: params.timeout,
            ..ConnectParams::new(params.qpn).pdata(params.pdata)
        };
        self.open(peer, &params, true)
    }

    fn accept(&mut self, cid: Cid, params: &AcceptParams<'_>) -> Result<(), CallError> {
        let slot = self.require(cid, Call::Accept, State::ReqReceived)?;
        check_pdata(Kind::Rep, params.pdata)?;
        self.reply(slot, params);
        Ok(())
    }

    fn confirm(&mut self, cid: Cid) -> Result<(), CallError> {
        let slot = self.require(cid, Call::Confirm, State::RepReceived)?;
        if self.send(slot, Kind::Rtu, &codec::RTU) {
            self.establish(slot, Counter::EstablishedActive);
        }
        Ok(())
    }

    fn reject(&mut self, cid: Cid, params: &RejectParams<'_>) -> Result<(), CallError> {
        check_pdata(Kind::Rej, params.pdata)?;
        let op = if params.reason == RejectReason::CONSUMER {
            Op::UserReject
        } else {
            Op::LibraryReject
        };
        match self.link(cid)?.state() {
            State::ReqReceived => self.refuse(cid.slot, op, params.pdata),
            // The protocol has no other way to refuse these than to close.
            State::ReqSent | State::RepSent | State::RepReceived => {
                self.end(cid.slot, Outcome::Cancelled)
            }
            state => return Err(Call::Reject(params.reason).refused_in(state)),
        }
        Ok(())
    }

    fn answer(&mut self, cid: Cid, params: &AnswerParams<'_>) -> Result<(), CallError> {
        params.check()?;
        let slot = self.require(cid, Call::Answer(params.status), State::SidrReqReceived)?;
        check_pdata(Kind::SidrRep, params.pdata)?;
        match params.status {
            SidrStatus::SUCCESS => {
                // The look-up ends here, and the socket stays open only to take the RTU.
                if self.reply(slot, &AcceptParams::new(params.qpn).pdata(params.pdata)) {
                    self.links[slot as usize].ended = true;
                    self.counters.count(Counter::Resolved);
                    self.raise(slot, EventKind::Ended(Outcome::Resolved));
                }
            }
            SidrStatus::REJECTED => self.refuse(slot, Op::UserReject, params.pdata),
            _ => self.refuse(slot, Op::LibraryReject, params.pdata),
        }
        Ok(())
    }

    /// TCP loses no RTU, so it is on its way.
    fn notify_established(&mut self, cid: Cid) -> Result<(), CallError> {
        match self.link(cid)?.state() {
            State::RepSent | State::Established | State::Closed => Ok(()),
            state => Err(Call::NotifyEstablished.refused_in(state)),
        }
    }

    fn disconnect(&mut self, cid: Cid) -> Result<(), CallError> {
        if self.link(cid)?.state() != State::Closed {
            let slot = self.require(cid, Call::Disconnect, State::Established)?;
            if self.send(slot, Kind::Dreq, &codec::DISCONNECT) {
                self.end(slot, Outcome::Disconnected);
            }
        }
        Ok(())
    }

    fn destroy(&mut self, cid: Cid) {
        if self.listeners.remove(&cid).is_some() {
            return;
        }
        let Ok(link) = self.link(cid) else { return };
        match link.phase {
            Phase::ReqReceived => self.refuse(cid.slot, Op::UserReject, &[]),
            Phase::Established => drop(self.disconnect(cid)),
            Phase::RepSent if link.ended => return self.links[cid.slot as usize].held = false,
            _ => {}
        }
        self.links[cid.slot as usize].held = false;
        self.end(cid.slot, Outcome::Cancelled);
    }

    fn pdata(&self, cid: Cid, message: Option<Kind>) -> Result<Option<PrivateData>, CallError> {
        if self.listeners.contains_key(&cid) {
            return Ok(None);
        }
        Ok(self.link(cid)?.pdata().filter(|pdata| message.is_none_or(|kind| kind == pdata.kind())))
    }

    fn received(&self, cid: Cid, _: Kind) -> Result<Option<Mad>, CallError> {
        self.pdata(cid, None).map(|_| None)
    }

    fn qp_attrs(&self, cid: Cid, stage: QpStage) -> Result<QpAttrs, CallError> {
        let link = self.link(cid)?;
        link.negotiated().attrs(stage, link.state(), link.their_offer().is_some())
    }

    fn addresses(&self, cid: Cid) -> Option<[SocketAddr; 2]> {
        self.link(cid).ok().map(|link| [link.local, link.peer])
    }

    fn datagram_peer(&self, cid: Cid) -> Option<DatagramPeer> {
        self.link(cid).ok()?.datagram_peer()
    }

    fn cause(&self, cid: Cid) -> Option<String> {
        self.link(cid).ok()?.cause.clone()
    }

    fn counters(&self) -> Counters {
        self.counters.clone()
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.poll.registry().as_fd()
    }

    fn deadline(&self) -> Option<time::Instant> {
        let due = [self.timers.first().map(|(due, _)| due), self.accept_again]
            .into_iter()
            .flatten()
            .min()?;
        self.origin.checked_add(due.duration_since(Instant::ORIGIN))
    }

    fn process(&mut self) -> io::Result<bool> {
        match self.poll.poll(&mut self.ready, Some(Duration::ZERO)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            polled => polled?,
        }
        let tokens: Vec<_> = self.ready.iter().map(mio::event::Event::token).collect();
        for token in tokens.iter().filter(|&&token| token != LISTENERS) {
            self.on_ready(token.0 as Slot);
        }
        let now = self.now();
        if tokens.contains(&LISTENERS) || self.accept_again.is_some_and(|due| due <= now) {
            self.accept_connections();
        }
        for _ in 0..self.config.max_timers_per_call.max(1) {
            let Some((_, slot)) = self.timers.first().filter(|&(due, _)| due <= now) else { break };
            self.on_timeout(slot);
        }
        Ok(!tokens.is_empty())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn poll_event(&mut self) -> Option<Event> {
        loop {
            let event = self.events.pop_front()?;
            if self.link(event.cid).is_ok() {
                return Some(event);
            }
        }
    }

    /// The protocol does not wait for a disconnect to be answered.
    fn is_disconnecting(&self) -> bool {
        false
    }
}
