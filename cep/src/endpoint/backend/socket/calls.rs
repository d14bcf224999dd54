//! The application's calls on the socket CM.

use std::net::SocketAddr;
use std::string::String;
use std::time::Duration;
use std::vec::Vec;
use std::{io, time};

use rdma_mad::{Datagram, Kind, Mad, QpType, TooLong, Unreachable};

use super::SocketBackend;
use super::codec::MAX_PDATA;
use super::link::Link;
use super::machine::{Machine, Outgoing};
use super::tcp::LISTENERS;
use crate::connection::machine::calls::Call;
use crate::driver::input::Batch;
use crate::endpoint::backend::{
    Backend, DatagramPeer, Destination, ONLY_ADDRESSES, Processed, Started,
};
use crate::endpoint::error::Error;
use crate::values::cid::Slot;
use crate::values::params::check_mtu;
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, ConnectParams, Counter, Counters, DisconnectReason,
    Event, PrivateData, QpAttrs, QpStage, RejectParams, ResolveParams,
};

/// How many slots one step of a shutdown visits.
const SHUTDOWN_BATCH: usize = 256;

impl SocketBackend {
    fn link(&self, cid: Cid) -> Result<&Link, CallError> {
        let link = self.links.get(cid.slot.index());
        link.filter(|link| link.serial == cid.serial && link.machine.is_held())
            .ok_or(CallError::UnknownCid(cid))
    }

    fn open(
        &mut self,
        to: Destination<'_>,
        params: &ConnectParams<'_>,
        is_lookup: bool,
    ) -> Result<Started, Error> {
        let Destination::Address(peer, _) = to else { return Err(ONLY_ADDRESSES.into()) };
        params.mtu.into_iter().chain([self.settings.mtu]).try_for_each(check_mtu)?;
        check_pdata(if is_lookup { Kind::SidrReq } else { Kind::Req }, params.pdata)?;
        let (stream, refused) =
            self.dial(peer).inspect_err(|_| self.counters.count(Counter::Errors))?;
        let local = stream.local_addr()?;
        let mut ours = self.offer(local.ip(), params.qpn, params.responder_resources, is_lookup);
        ours.mtu = ours.mtu.min(params.mtu.unwrap_or(rdma_mad::Mtu::BYTES_1024));
        let timeout = params.timeout.unwrap_or(self.timeout()).min(self.config.max_wait);
        let serial = self.serials.next();
        let link = Link {
            initiator_depth: params.initiator_depth.unwrap_or(self.config.read_depth),
            request_pdata: params.pdata.into(),
            deadline_is_callers: params.timeout == Some(timeout),
            ..Link::new(serial, Machine::outgoing(is_lookup), stream, [local, peer], ours)
        };
        let slot = self.insert(link, timeout)?;
        if refused.is_some() {
            self.on_hangup(slot, refused.as_ref());
        }
        Ok((Cid { serial, slot }, [local, peer]))
    }

    /// Makes a call whose message, if it is a REP, offers `params`.
    fn call(
        &mut self,
        cid: Cid,
        call: Call,
        pdata: &[u8],
        params: Option<&AcceptParams<'_>>,
    ) -> Result<(), CallError> {
        self.link(cid)?;
        let link = &mut self.links[cid.slot.index()];
        let before = link.machine.phase();
        let step = link.machine.call(call)?;
        if let (Some(Outgoing::Rep), Some(params)) = (step.send, params) {
            link.note_accept(params);
        }
        self.carry_out(cid.slot, before, step, pdata);
        Ok(())
    }
}

fn check_pdata(kind: Kind, pdata: &[u8]) -> Result<(), CallError> {
    Ok(TooLong::check_pdata(kind, pdata, MAX_PDATA)?)
}

impl Backend for SocketBackend {
    fn listen(&mut self, address: SocketAddr, lookups: bool) -> Result<(Cid, SocketAddr), Error> {
        self.open_listener(address, lookups)
    }

    fn connect(
        &mut self,
        to: Destination<'_>,
        params: &ConnectParams<'_>,
    ) -> Result<Started, Error> {
        if params.qp_type != QpType::Rc {
            let why = "the socket CM connects only RC QPs: use a MAD transport";
            return Err(CallError::Invalid(why).into());
        }
        self.open(to, params, false)
    }

    fn resolve(
        &mut self,
        to: Destination<'_>,
        params: &ResolveParams<'_>,
    ) -> Result<Started, Error> {
        let offer = ConnectParams::new(params.qpn).pdata(params.pdata);
        self.open(to, &ConnectParams { timeout: params.timeout, ..offer }, true)
    }

    fn accept(&mut self, cid: Cid, params: &AcceptParams<'_>) -> Result<(), CallError> {
        check_pdata(Kind::Rep, params.pdata)?;
        self.call(cid, Call::Accept, params.pdata, Some(params))
    }

    fn confirm(&mut self, cid: Cid) -> Result<(), CallError> {
        self.call(cid, Call::Confirm, &[], None)
    }

    fn reject(&mut self, cid: Cid, params: &RejectParams<'_>) -> Result<(), CallError> {
        check_pdata(Kind::Rej, params.pdata)?;
        self.call(cid, Call::Reject(params.reason), params.pdata, None)
    }

    fn answer(&mut self, cid: Cid, params: &AnswerParams<'_>) -> Result<(), CallError> {
        params.check()?;
        check_pdata(Kind::SidrRep, params.pdata)?;
        self.call(
            cid,
            Call::Answer(params.status),
            params.pdata,
            Some(&AcceptParams::new(params.qpn)),
        )
    }

    fn notify_established(&mut self, cid: Cid) -> Result<(), CallError> {
        self.call(cid, Call::NotifyEstablished, &[], None)
    }

    fn disconnect(&mut self, cid: Cid) -> Result<(), CallError> {
        self.call(cid, Call::Disconnect, &[], None)
    }

    fn destroy(&mut self, cid: Cid) {
        self.listeners.remove(&cid);
        let _ = self.call(cid, Call::Destroy, &[], None);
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
        link.negotiated().attrs(stage, link.machine.state(), link.their_offer().is_some())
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

    fn disconnect_reason(&self, cid: Cid) -> Option<DisconnectReason> {
        Some(self.link(cid).ok()?.disconnect_reason)
    }

    fn unreachable(&self, cid: Cid) -> Result<Option<Unreachable>, CallError> {
        self.pdata(cid, None).map(|_| None)
    }

    fn counters(&self) -> Counters {
        self.counters.clone()
    }

    fn process(&mut self, _: time::Instant, _: &Batch) -> io::Result<Processed> {
        let now = self.clock.now();
        match self.poll.poll(&mut self.ready, Some(Duration::ZERO)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                return Ok(Processed { has_more: true, has_shrunk: false });
            }
            polled => polled?,
        }
        let tokens: Vec<_> = self.ready.iter().map(mio::event::Event::token).collect();
        for token in tokens.iter().filter(|&&token| token != LISTENERS) {
            self.on_ready(Slot::new(token.0));
        }
        if tokens.contains(&LISTENERS) || self.accept_again.is_some_and(|due| due <= now) {
            self.accept_connections();
        }
        self.catch_up.note_read(now, tokens.len());
        for _ in 0..self.config.max_timers_per_call.max(1) {
            let first = self.timers.first().filter(|&(due, _)| due <= self.catch_up.read_until());
            let Some((_, slot)) = first else { break };
            self.on_timeout(slot);
        }
        Ok(Processed { has_more: !tokens.is_empty(), has_shrunk: false })
    }

    fn deadline(&self) -> Option<time::Instant> {
        let timer = self.timers.first().map(|(due, _)| due);
        self.clock.to_system([timer, self.accept_again].into_iter().flatten().min()?)
    }

    fn poll_event(&mut self) -> Option<Event> {
        loop {
            let event = self.events.pop_front()?;
            if self.link(event.cid).is_ok() {
                return Some(event);
            }
        }
    }

    /// It writes to its own sockets.
    fn has_outgoing(&self) -> bool {
        false
    }

    fn take_outgoing(&mut self) -> &[Datagram] {
        &[]
    }

    fn begin_shutdown(&mut self, _: Duration) {
        self.shutdown_at = Some(0);
    }

    fn continue_shutdown(&mut self) -> bool {
        let Some(first) = self.shutdown_at else { return false };
        let end = self.links.capacity().min(first + SHUTDOWN_BATCH);
        for slot in (first..end).map(Slot::new) {
            let Some(link) = self.links.get_mut(slot.index()) else { continue };
            let before = link.machine.phase();
            let step = link.machine.call(Call::Close).expect("every state allows a close");
            self.carry_out(slot, before, step, &[]);
        }
        self.shutdown_at = Some(end);
        end < self.links.capacity()
    }

    /// The protocol does not wait for a disconnect to be answered.
    fn unanswered_disconnects(&self) -> usize {
        0
    }

    fn abandon_disconnects(&mut self) {}
}
