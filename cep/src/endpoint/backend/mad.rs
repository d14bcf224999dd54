//! The backend that speaks CM MADs, as rdma_cm does.

use std::net::SocketAddr;
use std::string::String;
use std::{io, time};

use rdma_mad::{AprStatus, Datagram, Kind, Mad, ServiceId, SidrRep, Unreachable};

use super::{Backend, DatagramPeer, Destination, Processed, Started};
use crate::driver::engine::Engine;
use crate::driver::input::Batch;
use crate::endpoint::error::Error;
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, Config, ConnectParams, Counters, DisconnectReason,
    Event, EventKind, Instant, ListenParams, Manager, PrivateData, QpAttrs, QpStage, RejectParams,
    ResolveParams, Target,
};

pub(in crate::endpoint) struct MadBackend {
    engine: Engine,
    /// The time of the command or the turn that is under way.
    now: Instant,
}

impl MadBackend {
    pub(in crate::endpoint) fn new(engine: Engine) -> Self {
        Self { engine, now: Instant::ORIGIN }
    }

    fn start(
        &mut self,
        to: Destination<'_>,
        call: impl FnOnce(&mut Manager, Instant, &Target) -> Result<Cid, CallError>,
    ) -> Result<Started, Error> {
        let manager = &mut self.engine.manager;
        let (peer, route) = match to {
            Destination::Address(peer, route) => (peer, route.ok_or(Error::Closed)?),
            Destination::Target(target) => {
                let cid = call(manager, self.now, target)?;
                return Ok((cid, manager.addresses(cid)?));
            }
        };
        let target = manager.target_along(&route, 0, peer.port());
        let cid = call(manager, self.now, &target)?;
        let port = target.ip_header.map_or(0, |header| header.source().port());
        let mut local = SocketAddr::new(route.local_gid.ip(), port);
        if let SocketAddr::V6(local) = &mut local {
            local.set_scope_id(route.scope_id);
        }
        Ok((cid, [local, peer]))
    }
}

impl Backend for MadBackend {
    fn begin_command(&mut self, now: time::Instant) {
        self.now = self.engine.clock.at(now);
    }

    fn listen(
        &mut self,
        mut address: SocketAddr,
        lookups: bool,
    ) -> Result<(Cid, SocketAddr), Error> {
        let listen = if lookups { Manager::listen_for_lookups_at } else { Manager::listen_at };
        let cid = listen(&mut self.engine.manager, address)?;
        address.set_port(self.engine.manager.addresses(cid)?[0].port());
        Ok((cid, address))
    }

    fn listen_on(&mut self, service: ServiceId) -> Result<Cid, CallError> {
        self.engine.manager.listen(&ListenParams::new(service))
    }

    fn connect(
        &mut self,
        to: Destination<'_>,
        params: &ConnectParams<'_>,
    ) -> Result<Started, Error> {
        self.start(to, |manager, now, target| manager.connect(now, target, params))
    }

    fn resolve(
        &mut self,
        to: Destination<'_>,
        params: &ResolveParams<'_>,
    ) -> Result<Started, Error> {
        self.start(to, |manager, now, target| manager.resolve(now, target, params))
    }

    fn accept(&mut self, cid: Cid, params: &AcceptParams<'_>) -> Result<(), CallError> {
        self.engine.manager.accept(self.now, cid, params)
    }

    fn confirm(&mut self, cid: Cid) -> Result<(), CallError> {
        self.engine.manager.confirm(self.now, cid, &[])
    }

    fn reject(&mut self, cid: Cid, params: &RejectParams<'_>) -> Result<(), CallError> {
        self.engine.manager.reject(self.now, cid, params)
    }

    fn delay(&mut self, cid: Cid) -> Result<(), CallError> {
        let manager = &mut self.engine.manager;
        let timeout = manager.config().service_timeout.or(Config::default().service_timeout);
        timeout.map_or(Ok(()), |timeout| manager.delay(self.now, cid, timeout, &[]))
    }

    fn answer(&mut self, cid: Cid, params: &AnswerParams<'_>) -> Result<(), CallError> {
        self.engine.manager.answer(self.now, cid, params)
    }

    fn notify_established(&mut self, cid: Cid) -> Result<(), CallError> {
        self.engine.manager.notify_established(self.now, cid)
    }

    fn disconnect(&mut self, cid: Cid) -> Result<(), CallError> {
        self.engine.manager.disconnect(self.now, cid, &[])
    }

    fn destroy(&mut self, cid: Cid) {
        let _ = self.engine.manager.destroy(self.now, cid);
    }

    fn pdata(&self, cid: Cid, message: Option<Kind>) -> Result<Option<PrivateData>, CallError> {
        match message {
            Some(kind) => self.engine.manager.get_pdata_of(cid, kind),
            None => self.engine.manager.get_pdata(cid),
        }
    }

    fn received(&self, cid: Cid, message: Kind) -> Result<Option<Mad>, CallError> {
        Ok(self.engine.manager.received(cid, message)?.copied())
    }

    fn qp_attrs(&self, cid: Cid, stage: QpStage) -> Result<QpAttrs, CallError> {
        self.engine.manager.qp_attrs(cid, stage)
    }

    fn addresses(&self, cid: Cid) -> Option<[SocketAddr; 2]> {
        self.engine.manager.addresses(cid).ok()
    }

    fn datagram_peer(&self, cid: Cid) -> Option<DatagramPeer> {
        let rep = self.engine.manager.received(cid, Kind::SidrRep).ok()??.get::<SidrRep>()?;
        let route = self.engine.manager.route(cid).ok()?;
        Some(DatagramPeer {
            qpn: rep.qpn(),
            qkey: rep.qkey(),
            path: match route.is_roce() {
                true => Target::roce(route, rep.service_id()).path,
                false => route.path(),
            },
            pdata: self.engine.manager.get_pdata(cid).ok()??,
        })
    }

    fn cause(&self, _: Cid) -> Option<String> {
        None
    }

    fn disconnect_reason(&self, cid: Cid) -> Option<DisconnectReason> {
        self.engine.manager.disconnect_reason(cid).ok()?
    }

    fn unreachable(&self, cid: Cid) -> Result<Option<Unreachable>, CallError> {
        self.engine.manager.unreachable(cid)
    }

    fn counters(&self) -> Counters {
        self.engine.manager.counters().clone()
    }

    fn process(&mut self, began: time::Instant, batch: &Batch) -> io::Result<Processed> {
        self.now = self.engine.clock.now();
        let packets = self.engine.read(self.engine.clock.at(began), self.now, batch)?;
        Ok(Processed { has_more: packets > 0, has_shrunk: self.engine.run_timers() })
    }

    fn deadline(&self) -> Option<time::Instant> {
        self.engine.system_deadline()
    }

    fn poll_event(&mut self) -> Option<Event> {
        let event = self.engine.manager.poll_event();
        if let Some(Event { cid, kind: EventKind::PathProposed, .. }) = event {
            // This API has no alternate paths. The answer is refused only if the connection has
            // ended meanwhile.
            let _ = self.engine.manager.answer_path(self.now, cid, AprStatus::UNSUPPORTED, &[]);
        }
        event
    }

    fn has_outgoing(&self) -> bool {
        self.engine.manager.has_outgoing()
    }

    fn is_outgoing_crowded(&self) -> bool {
        self.engine.manager.is_outbox_half_full()
    }

    fn take_outgoing(&mut self) -> &[Datagram] {
        self.engine.manager.poll_transmit_all()
    }

    fn begin_shutdown(&mut self, limit: time::Duration) {
        self.engine.begin_shutdown(limit);
    }

    fn continue_shutdown(&mut self) -> bool {
        self.engine.continue_shutdown()
    }

    fn unanswered_disconnects(&self) -> usize {
        self.engine.manager.unanswered_dreqs()
    }

    fn abandon_disconnects(&mut self) {
        self.engine.manager.abandon_dreqs();
    }
}
