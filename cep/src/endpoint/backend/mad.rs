//! The backend that speaks CM MADs, as rdma_cm does.

use std::net::SocketAddr;
use std::string::String;
use std::{io, time};

use rdma_mad::{AprStatus, Datagram, Kind, Mad, ServiceId, SidrRep, Unreachable};
use umad_io::Transport;

use super::{Backend, DatagramPeer, Destination, Input};
use crate::driver::catch_up::CatchUp;
use crate::driver::clock::Clock;
use crate::driver::trim::Trim;
use crate::endpoint::error::Error;
use crate::manager::shutdown::Shutdown;
use crate::rdma_cm::{self, EphemeralPorts};
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, Config, ConnectParams, Counters, DisconnectReason,
    Event, EventKind, Instant, ListenParams, Manager, PrivateData, QpAttrs, QpStage, RejectParams,
    ResolveParams, Target, driver,
};

pub(in crate::endpoint) struct MadBackend {
    manager: Manager,
    clock: Clock,
    /// That of the command or the turn that is under way.
    now: Instant,
    catch_up: CatchUp,
    trim: Trim,
    ports: EphemeralPorts,
    shutdown: Option<Shutdown>,
}

impl MadBackend {
    pub(in crate::endpoint) fn new(
        transport: &mut impl Transport,
        config: Config,
    ) -> io::Result<Self> {
        Ok(Self {
            manager: driver::manager_for(transport, config)?,
            clock: Clock::new(),
            now: Instant::ORIGIN,
            catch_up: CatchUp::default(),
            trim: Trim::default(),
            ports: EphemeralPorts::new(getrandom::u32()? as u16),
            shutdown: None,
        })
    }

    /// The target, and our address towards it. Our port only labels the connection, so it need not
    /// be unique, and on InfiniBand there is none.
    fn target(&mut self, to: Destination<'_>) -> Result<(Target, SocketAddr), Error> {
        if let Some(target) = to.target {
            return Ok((target.clone(), target.ends()[0]));
        }
        let route = to.route.ok_or(Error::Closed)?;
        let port = if route.is_roce() { self.ports.next() } else { 0 };
        let mut source = SocketAddr::new(route.local_gid.ip(), port);
        if let SocketAddr::V6(source) = &mut source {
            source.set_scope_id(route.scope_id);
        }
        Ok((Target::along(&route, port, to.peer.port()), source))
    }
}

impl Backend for MadBackend {
    fn begin_command(&mut self, now: time::Instant) {
        self.now = self.clock.at(now);
    }

    fn listen(
        &mut self,
        mut address: SocketAddr,
        lookups: bool,
    ) -> Result<(Cid, SocketAddr), Error> {
        let in_port_space = if lookups { ServiceId::udp } else { ServiceId::tcp };
        let ip = address.ip();
        let mut listen = |port| {
            self.manager
                .listen(&ListenParams::new(in_port_space(port)).address(ip).lookups(lookups))
        };
        if address.port() != 0 {
            return Ok((listen(address.port())?, address));
        }
        for _ in 0..EphemeralPorts::COUNT {
            address.set_port(self.ports.next());
            if let Ok(cid) = listen(address.port()) {
                return Ok((cid, address));
            }
        }
        Err(CallError::ServiceInUse(in_port_space(address.port())).into())
    }

    fn listen_on(&mut self, service: ServiceId) -> Result<Cid, CallError> {
        self.manager.listen(&ListenParams::new(service))
    }

    fn connect(
        &mut self,
        to: Destination<'_>,
        params: &ConnectParams<'_>,
    ) -> Result<(Cid, SocketAddr), Error> {
        let (target, source) = self.target(to)?;
        Ok((self.manager.connect(self.now, &target, params)?, source))
    }

    fn resolve(
        &mut self,
        to: Destination<'_>,
        params: &ResolveParams<'_>,
    ) -> Result<(Cid, SocketAddr), Error> {
        let (target, source) = self.target(to)?;
        Ok((self.manager.resolve(self.now, &target, params)?, source))
    }

    fn accept(&mut self, cid: Cid, params: &AcceptParams<'_>) -> Result<(), CallError> {
        self.manager.accept(self.now, cid, params)
    }

    fn confirm(&mut self, cid: Cid) -> Result<(), CallError> {
        self.manager.confirm(self.now, cid, &[])
    }

    fn reject(&mut self, cid: Cid, params: &RejectParams<'_>) -> Result<(), CallError> {
        self.manager.reject(self.now, cid, params)
    }

    fn answer(&mut self, cid: Cid, params: &AnswerParams<'_>) -> Result<(), CallError> {
        self.manager.answer(self.now, cid, params)
    }

    fn notify_established(&mut self, cid: Cid) -> Result<(), CallError> {
        self.manager.notify_established(self.now, cid)
    }

    fn disconnect(&mut self, cid: Cid) -> Result<(), CallError> {
        self.manager.disconnect(self.now, cid, &[])
    }

    fn destroy(&mut self, cid: Cid) {
        let _ = self.manager.destroy(self.now, cid);
    }

    fn pdata(&self, cid: Cid, message: Option<Kind>) -> Result<Option<PrivateData>, CallError> {
        match message {
            Some(kind) => self.manager.get_pdata_of(cid, kind),
            None => self.manager.get_pdata(cid),
        }
    }

    fn received(&self, cid: Cid, message: Kind) -> Result<Option<Mad>, CallError> {
        Ok(self.manager.received(cid, message)?.copied())
    }

    fn qp_attrs(&self, cid: Cid, stage: QpStage) -> Result<QpAttrs, CallError> {
        self.manager.qp_attrs(cid, stage)
    }

    fn addresses(&self, cid: Cid) -> Option<[SocketAddr; 2]> {
        let received = |kind| self.manager.received(cid, kind).ok()?;
        let request = received(Kind::Req).or_else(|| received(Kind::SidrReq))?;
        Some(rdma_cm::ends_of(&self.manager.route(cid).ok()?, request))
    }

    fn datagram_peer(&self, cid: Cid) -> Option<DatagramPeer> {
        let rep = self.manager.received(cid, Kind::SidrRep).ok()??.get::<SidrRep>()?;
        let route = self.manager.route(cid).ok()?;
        Some(DatagramPeer {
            qpn: rep.qpn(),
            qkey: rep.qkey(),
            path: match route.is_roce() {
                true => Target::roce(route, rep.service_id()).path,
                false => route.path(),
            },
            pdata: self.manager.get_pdata(cid).ok()??,
        })
    }

    fn cause(&self, _: Cid) -> Option<String> {
        None
    }

    fn disconnect_reason(&self, cid: Cid) -> Option<DisconnectReason> {
        self.manager.disconnect_reason(cid).ok()?
    }

    fn unreachable(&self, cid: Cid) -> Result<Option<Unreachable>, CallError> {
        self.manager.unreachable(cid)
    }

    fn counters(&self) -> Counters {
        self.manager.counters().clone()
    }

    fn process(&mut self, input: &Input) -> io::Result<bool> {
        self.now = self.clock.now();
        if let Some(subnet) = input.subnet {
            self.manager.set_subnet(subnet);
        }
        for (route, why) in &input.undelivered {
            self.manager.handle_unreachable(route, *why);
        }
        for datagram in &input.mads {
            self.manager.handle_mad(self.now, datagram.route(), datagram.mad());
        }
        self.catch_up.note_read(self.clock.at(input.began), input.packets);
        self.manager.handle_timeout(self.catch_up.read_until());
        Ok(input.packets > 0)
    }

    fn deadline(&self) -> Option<time::Instant> {
        self.clock.to_system(self.trim.or_timer(&self.manager)?)
    }

    fn trim_if_due(&mut self, now: time::Instant) -> bool {
        self.trim.run_if_due(&mut self.manager, self.clock.at(now))
    }

    fn poll_event(&mut self) -> Option<Event> {
        let event = self.manager.poll_event()?;
        if event.kind == EventKind::PathProposed {
            // This API has no alternate paths. The answer is refused only if the connection has
            // ended meanwhile.
            let _ = self.manager.answer_path(self.now, event.cid, AprStatus::UNSUPPORTED, &[]);
        }
        Some(event)
    }

    fn has_outgoing(&self) -> bool {
        self.manager.has_outgoing()
    }

    fn is_outgoing_crowded(&self) -> bool {
        self.manager.is_outbox_half_full()
    }

    fn take_outgoing(&mut self) -> &[Datagram] {
        self.manager.poll_transmit_all()
    }

    fn begin_shutdown(&mut self, time: time::Duration) {
        self.shutdown = Some(Shutdown::begin(&mut self.manager, self.now, time));
    }

    fn continue_shutdown(&mut self) -> bool {
        self.shutdown.as_mut().is_some_and(|shutdown| shutdown.step(&mut self.manager, self.now))
    }

    fn unanswered_disconnects(&self) -> usize {
        self.manager.unanswered_dreqs()
    }

    fn abandon_disconnects(&mut self) {
        self.manager.abandon_dreqs();
    }
}
