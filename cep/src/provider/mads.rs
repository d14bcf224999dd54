//! The provider that speaks CM MADs, as rdma_cm does.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::BorrowedFd;
use std::string::String;
use std::time::Duration;
use std::{io, time};

use rdma_mad::{Kind, Mad, ServiceId, SidrRep};
use umad_io::Transport;

use super::error::not_local;
use super::{DatagramPeer, Engine, Error};
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, Config, ConnectParams, Counters, Driver, Event,
    Instant, ListenParams, Manager, PrivateData, QpAttrs, QpStage, RejectParams, ResolveParams,
    Target,
};

/// Linux's default range of local ports.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

pub(super) struct Mads<T> {
    driver: Driver<T>,
    last_port: u16,
}

impl<T: Transport> Mads<T> {
    pub(super) fn new(transport: T, config: Config) -> io::Result<Self> {
        // Start anywhere, so that a restarted process does not repeat its flow labels.
        let last_port = EPHEMERAL.start() + (getrandom::u32()? as usize % EPHEMERAL.len()) as u16;
        Ok(Self { driver: Driver::new(transport, config)?, last_port })
    }

    /// Source ports only label a connection, so they need not be unique.
    fn next_port(&mut self) -> u16 {
        let next = self.last_port + 1;
        self.last_port = if EPHEMERAL.contains(&next) { next } else { *EPHEMERAL.start() };
        self.last_port
    }

    fn source_for(&mut self, peer: SocketAddr) -> io::Result<SocketAddr> {
        let route = self.driver.transport_mut().route(peer.ip())?;
        let mut source = SocketAddr::new(route.local_gid.ip(), self.next_port());
        if let SocketAddr::V6(source) = &mut source {
            source.set_scope_id(route.scope_id);
        }
        Ok(source)
    }

    fn command<R>(&mut self, command: impl FnOnce(&mut Manager, Instant) -> R) -> R {
        let now = self.driver.now();
        command(self.driver.manager_mut(), now)
    }
}

impl<T: Transport> Engine for Mads<T> {
    fn listen(
        &mut self,
        mut address: SocketAddr,
        lookups: bool,
    ) -> Result<(Cid, SocketAddr), Error> {
        let ip = address.ip().to_canonical();
        if !ip.is_unspecified() && !self.driver.transport().serves(ip) {
            return Err(not_local(address));
        }
        let mut tries = if address.port() == 0 { EPHEMERAL.len() } else { 0 };
        loop {
            if tries > 0 {
                address.set_port(self.next_port());
            }
            let service = if lookups { ServiceId::udp } else { ServiceId::tcp }(address.port());
            match self
                .driver
                .manager_mut()
                .listen(&ListenParams::new(service).address(ip).lookups(lookups))
            {
                Err(CallError::ServiceInUse(_)) if tries > 1 => tries -= 1,
                result => return Ok((result?, address)),
            }
        }
    }

    fn connect(
        &mut self,
        peer: SocketAddr,
        params: &ConnectParams<'_>,
    ) -> Result<(Cid, SocketAddr), Error> {
        let source = self.source_for(peer)?;
        Ok((
            self.command(|manager, now| manager.connect(now, &Target::ip(source, peer), params))?,
            source,
        ))
    }

    fn resolve(
        &mut self,
        peer: SocketAddr,
        params: &ResolveParams<'_>,
    ) -> Result<(Cid, SocketAddr), Error> {
        let source = self.source_for(peer)?;
        Ok((
            self.command(|manager, now| manager.resolve(now, &Target::ip(source, peer), params))?,
            source,
        ))
    }

    fn accept(&mut self, cid: Cid, params: &AcceptParams<'_>) -> Result<(), CallError> {
        self.command(|manager, now| manager.accept(now, cid, params))
    }

    fn confirm(&mut self, cid: Cid) -> Result<(), CallError> {
        self.command(|manager, now| manager.confirm(now, cid, &[]))
    }

    fn reject(&mut self, cid: Cid, params: &RejectParams<'_>) -> Result<(), CallError> {
        self.command(|manager, now| manager.reject(now, cid, params))
    }

    fn answer(&mut self, cid: Cid, params: &AnswerParams<'_>) -> Result<(), CallError> {
        self.command(|manager, now| manager.answer(now, cid, params))
    }

    fn notify_established(&mut self, cid: Cid) -> Result<(), CallError> {
        self.command(|manager, now| manager.notify_established(now, cid))
    }

    fn disconnect(&mut self, cid: Cid) -> Result<(), CallError> {
        self.command(|manager, now| manager.disconnect(now, cid, &[]))
    }

    fn destroy(&mut self, cid: Cid) {
        // It fails only for a cid that is gone already.
        let _ = self.command(|manager, now| manager.destroy(now, cid));
    }

    fn pdata(&self, cid: Cid, message: Option<Kind>) -> Result<Option<PrivateData>, CallError> {
        let manager = self.driver.manager();
        message.map_or_else(|| manager.get_pdata(cid), |kind| manager.get_pdata_of(cid, kind))
    }

    fn received(&self, cid: Cid, message: Kind) -> Result<Option<Mad>, CallError> {
        Ok(self.driver.manager().received(cid, message)?.copied())
    }

    fn qp_attrs(&self, cid: Cid, stage: QpStage) -> Result<QpAttrs, CallError> {
        self.driver.manager().qp_attrs(cid, stage)
    }

    fn addresses(&self, cid: Cid) -> Option<[SocketAddr; 2]> {
        let manager = self.driver.manager();
        let request = [Kind::Req, Kind::SidrReq]
            .into_iter()
            .find_map(|kind| manager.received(cid, kind).ok()?)?;
        let (header, route) = (request.ip_pdata().ok()?.0, manager.route(cid).ok()?);
        // On RoCE the packet's addresses are better evidence than the header's claim.
        let (local, peer) = match route.is_roce() {
            true => (route.local_gid.ip(), route.remote_gid.ip()),
            false => (header.destination(), header.source().ip()),
        };
        Some([
            (local, request.requested_service()?.port()?).into(),
            (peer, header.source().port()).into(),
        ])
    }

    fn datagram_peer(&self, cid: Cid) -> Option<DatagramPeer> {
        let manager = self.driver.manager();
        let rep = manager.received(cid, Kind::SidrRep).ok()??.get::<SidrRep>()?;
        Some(DatagramPeer {
            qpn: rep.qpn(),
            qkey: rep.qkey(),
            path: Target::roce(manager.route(cid).ok()?, rep.service_id()).path,
            pdata: manager.get_pdata(cid).ok()??,
        })
    }

    fn cause(&self, _: Cid) -> Option<String> {
        None
    }

    fn counters(&self) -> Counters {
        self.driver.counters()
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.driver.transport().as_fd()
    }

    fn deadline(&self) -> Option<time::Instant> {
        self.driver.deadline()
    }

    fn process(&mut self) -> io::Result<bool> {
        Ok(self.driver.turn(Some(Duration::ZERO))? > 0)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.driver.flush()
    }

    fn poll_event(&mut self) -> Option<Event> {
        self.driver.manager_mut().poll_event()
    }

    fn is_disconnecting(&self) -> bool {
        self.driver.manager().is_disconnecting()
    }
}
