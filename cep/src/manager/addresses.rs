//! Listening and connecting by IP address and port, as rdma_cm does.

use core::net::{Ipv6Addr, SocketAddr};

use rdma_mad::{Kind, Route, ServiceId};

use super::Manager;
use crate::connection::history::Direction;
use crate::{CallError, Cid, ListenParams, Target, rdma_cm};

impl Manager {
    /// Listens for connections to an address, which may be a wildcard. Port 0 takes a free port,
    /// which [`addresses`](Self::addresses) then tells.
    pub fn listen_at(&mut self, address: SocketAddr) -> Result<Cid, CallError> {
        self.listen_in(ServiceId::tcp, address, false)
    }

    /// The same, for look-ups of a datagram service.
    pub fn listen_for_lookups_at(&mut self, address: SocketAddr) -> Result<Cid, CallError> {
        self.listen_in(ServiceId::udp, address, true)
    }

    fn listen_in(
        &mut self,
        space: fn(u16) -> ServiceId,
        address: SocketAddr,
        lookups: bool,
    ) -> Result<Cid, CallError> {
        let port = match address.port() {
            0 => (self.ports.find(|port| !self.listeners.has(space(port))))
                .ok_or(CallError::ServiceInUse(space(0)))?,
            port => port,
        };
        self.listen(&ListenParams::new(space(port)).address(address.ip()).lookups(lookups))
    }

    /// The target for `peer` from our address `local`, over RoCEv2. A local port of 0 is replaced
    /// by an ephemeral one.
    pub fn target(&mut self, mut local: SocketAddr, peer: SocketAddr) -> Result<Target, CallError> {
        if local.ip().to_canonical().is_ipv4() != peer.ip().to_canonical().is_ipv4() {
            return Err(CallError::Invalid("both addresses must be of one IP version"));
        }
        local.set_port(self.source_port(local.port()));
        Ok(Target::ip(local, peer))
    }

    /// The same, for `port` at the end of a route that a transport gave.
    pub fn target_along(&mut self, route: &Route, source_port: u16, port: u16) -> Target {
        Target::along(route, self.source_port(source_port), port)
    }

    /// A source port only labels its connection, so it need not be unique.
    fn source_port(&mut self, given: u16) -> u16 {
        if given == 0 { self.ports.advance() } else { given }
    }

    /// Our address and the peer's. A listener gives its own twice. Where no port is known, it is 0.
    pub fn addresses(&self, cid: Cid) -> Result<[SocketAddr; 2], CallError> {
        if let Some(listener) = self.listeners.get(cid) {
            let ip = listener.address.unwrap_or(Ipv6Addr::UNSPECIFIED.into());
            return Ok([(ip, listener.service.port().unwrap_or(0)).into(); 2]);
        }
        let cep = &self.ceps.held(cid).ok_or(CallError::UnknownCid(cid))?.cep;
        let request = |way| self.messages.newest(&cep.history, way, &[Kind::Req, Kind::SidrReq]);
        let received = request(Direction::Received).map(|it| rdma_cm::ends_of(&cep.route, it));
        let ends =
            received.or_else(|| Some(rdma_cm::ends_of_own(&cep.route, request(Direction::Sent)?)));
        Ok(ends.expect("a CEP keeps its request until it is destroyed"))
    }
}
