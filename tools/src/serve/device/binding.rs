//! What comes before a connection: addresses, ports, routes, listening and options.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rdma_cep::ListenParams;
use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{FlowLabel, Gid, Mtu, PKey, Route, TimeExponent};
use rustix::io::{Errno, Result};
use zerocopy::FromBytes;

use super::host::Host;
use super::id::{Stage, place};
use super::ports::Port;
use super::{Device, News};
use crate::serve::abi::address::{Address, service_id};
use crate::serve::abi::response::{EventKind, FlaggedPath};
use crate::serve::abi::{IdKey, qp_type};

/// Only a resolution that fails can be repeated, and so fill a queue. With this many of an ID's
/// events waiting for room in the channel's socket, it gives ENOBUFS.
const MAX_EVENTS_OF_ID: usize = 8;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
const ROCE_PACKET_LIFE: u8 = 16;

impl<H: Host> Device<H> {
    pub(super) fn bind(&mut self, key: IdKey, address: Address) -> Result<()> {
        self.id(key).require(Stage::Idle)?;
        if address.lacks_scope() {
            return Err(Errno::INVAL);
        }
        let route = self.place_of(address)?;
        let id = self.id(key);
        id.local = Some(address);
        let space = match address {
            Address::Ip(_) => id.space,
            Address::Ib(address) => address.space(id.space).ok_or(Errno::PROTONOSUPPORT)?,
        };
        let (channel, reuses_address) = (id.channel, id.reuses_address);
        let port = match address.port() {
            0 => self.ports.next_free(space).ok_or(Errno::ADDRNOTAVAIL)?,
            ..FIRST_UNPRIVILEGED_PORT if !self.channel(channel).owner.is_privileged => {
                return Err(Errno::ACCESS);
            }
            port => self.check_sharing(key, (space, port), reuses_address).and(Ok(port))?,
        };
        self.ports.add((space, port), key);
        let id = self.id(key);
        (id.local, id.port) = (Some(address.at(space, port)), Some((space, port)));
        (id.route, id.stage) = (route, Stage::Bound);
        Ok(())
    }

    /// Where a local address is on our port. A wildcard is nowhere yet.
    fn place_of(&mut self, address: Address) -> Result<Option<Route>> {
        let (gid, is_roce) = (Gid::from(address.host()), self.host.adapter().is_roce);
        let (pkey, suits_link) = match address {
            Address::Ip(_) => (PKey::DEFAULT, is_roce),
            Address::Ib(address) => (address.pkey, !is_roce),
        };
        let route = place(gid, pkey);
        if !address.host().is_unspecified() && suits_link && self.host.locate(&route).is_some() {
            Ok(Some(route))
        } else if address.is_any() {
            Ok(None)
        } else if matches!(address, Address::Ip(at) if !self.host.has_address(at.ip())) {
            Err(Errno::ADDRNOTAVAIL)
        } else {
            Err(Errno::NODEV)
        }
    }

    /// Whether the ID can have `port` beside its other holders.
    fn check_sharing(&self, key: IdKey, port: Port, reuses_address: bool) -> Result<()> {
        let id = &self.ids[&key];
        for other in self.ports.holders(port).filter(|&other| other != key) {
            let other = &self.ids[&other];
            let Some((ours, theirs)) = id.local.zip(other.local) else { continue };
            let is_same_family = ours.family() == theirs.family();
            let are_apart = id.keeps_to_its_family() && other.keeps_to_its_family();
            if (reuses_address && other.reuses_address) || (are_apart && !is_same_family) {
                continue;
            }
            if ours.is_any() || theirs.is_any() {
                return Err(Errno::ADDRNOTAVAIL);
            }
            if is_same_family && ours.host() == theirs.host() {
                return Err(Errno::ADDRINUSE);
            }
        }
        Ok(())
    }

    pub(super) fn unbind(&mut self, key: IdKey) {
        let Some(port) = self.id(key).port.take() else { return };
        self.ports.remove(port, key);
        if self.id(key).stage == Stage::Listening
            && !self.ports.holders(port).any(|other| self.ids[&other].stage == Stage::Listening)
        {
            let [requests, lookups] = self.ports.listeners.remove(&port).expect("it was listening");
            let (now, manager) = self.host.manager();
            manager.destroy(now, lookups).expect("a port holds its listeners");
            self.begin_grace(port, requests);
        }
    }

    pub(super) fn listen(&mut self, key: IdKey) -> Result<()> {
        if self.id(key).stage != Stage::Bound {
            self.bind(key, Address::Ip((Ipv4Addr::UNSPECIFIED, 0).into()))?;
        }
        let port = self.id(key).port.ok_or(Errno::INVAL)?;
        if self.id(key).reuses_address {
            self.check_sharing(key, port, false)?;
        }
        if !self.ports.listeners.contains_key(&port) {
            let kept = self.end_grace(port);
            let ((_, manager), service) = (self.host.manager(), service_id(port.0, port.1));
            let mut listen = |lookups| {
                let params = ListenParams::new(service).lookups(lookups);
                manager.listen(&params).expect("a service has one port, which has no listener")
            };
            self.ports
                .listeners
                .insert(port, [kept.unwrap_or_else(|| listen(false)), listen(true)]);
        }
        let id = self.id(key);
        (id.stage, id.reuses_address) = (Stage::Listening, false);
        self.news.push((News::Listening, self.entry(key)));
        self.offer_held_requests();
        Ok(())
    }

    pub(super) fn resolve_address(
        &mut self,
        key: IdKey,
        source: Option<Address>,
        peer: Address,
    ) -> Result<()> {
        self.check_queue(key)?;
        if self.id(key).stage != Stage::Bound {
            self.bind(key, source.unwrap_or(peer.any_source()))?;
        }
        let id = self.id(key);
        let (bound_to, local) = (id.route, id.local.ok_or(Errno::INVAL)?);
        if local.family() != peer.family() {
            return Err(Errno::INVAL);
        }
        id.peer = Some(peer);
        let (route, local) = match (self.route_to(peer, bound_to), peer) {
            (Ok(route), _) => (route, local.on(route.local_gid)),
            // The peer is this host, by no interface of the device.
            (Err(_), _) if peer.is_any() => {
                let own = place(self.host.adapter().first_gid, PKey::DEFAULT);
                let loopback = match local.host().is_ipv4() {
                    true => Ipv4Addr::LOCALHOST.to_ipv6_mapped(),
                    false => Ipv6Addr::LOCALHOST,
                };
                let local = bound_to.map_or(local.on(Gid::new(loopback.octets())), |_| local);
                (bound_to.unwrap_or(own), local)
            }
            (Err(errno @ Errno::NODEV), Address::Ip(_)) => {
                self.post(key, EventKind::AddressError, -errno.raw_os_error());
                return Ok(());
            }
            (Err(errno), _) => return Err(errno),
        };
        let id = self.id(key);
        (id.local, id.route, id.stage) = (Some(local), Some(route), Stage::AddressResolved);
        self.post(key, EventKind::AddressResolved, 0);
        Ok(())
    }

    fn route_to(&mut self, peer: Address, bound_to: Option<Route>) -> Result<Route> {
        let adapter = self.host.adapter();
        let mut route = match peer {
            Address::Ip(peer) if adapter.is_roce => self.host.route(peer.ip())?,
            Address::Ib(address) if !adapter.is_roce && !peer.is_any() => {
                let mut route = place(adapter.first_gid, address.pkey);
                route.remote_gid = address.gid;
                route
            }
            _ => return Err(Errno::NODEV),
        };
        if let Some(own) = bound_to {
            (route.local_gid, route.pkey) = (own.local_gid, own.pkey);
        }
        self.host.locate(&route).and(Some(route)).ok_or(Errno::NODEV)
    }

    pub(super) fn check_queue(&self, key: IdKey) -> Result<()> {
        if self.events.has_at_least(key, MAX_EVENTS_OF_ID) { Err(Errno::NOBUFS) } else { Ok(()) }
    }

    pub(super) fn resolve_route(&mut self, key: IdKey, timeout_ms: u32) -> Result<()> {
        self.check_queue(key)?;
        let id = self.id(key).clone();
        let (route, local, peer) = (id.attachment()?, id.local, id.peer);
        id.require(Stage::AddressResolved)?;
        let (local, peer) = local.zip(peer).filter(|_| timeout_ms != 0).ok_or(Errno::INVAL)?;
        if !self.host.adapter().is_roce {
            let path = id.wanted_path().ok_or(Errno::INVAL)?;
            let (now, manager) = self.host.manager();
            manager.find_path(now, key.into(), &path, Duration::from_millis(timeout_ms.into()));
            self.id(key).stage = Stage::FindingPath;
            return Ok(());
        }
        if route.remote_gid != Gid::from(peer.host().to_canonical()) {
            return Err(Errno::NODEV);
        }
        let life = id.ack_timeout.map_or(ROCE_PACKET_LIFE, |timeout| timeout.saturating_sub(1));
        let life = TimeExponent::new(life).unwrap_or(TimeExponent::MAX);
        let mtu = route.max_mtu.unwrap_or(Mtu::BYTES_4096);
        let mut path = PathRecord::of(&route.path(), route.pkey, mtu, life);
        path.set_traffic_class(id.type_of_service)
            .set_flow_label(FlowLabel::of_ports(local.port(), peer.port()));
        self.settle_path(key, Ok(path));
        Ok(())
    }

    pub(super) fn settle_path(&mut self, key: IdKey, path: Result<PathRecord>) {
        let id = self.id(key);
        id.path = path.ok();
        id.stage = if path.is_ok() { Stage::RouteResolved } else { Stage::AddressResolved };
        match path {
            Ok(_) => self.post(key, EventKind::RouteResolved, 0),
            Err(errno) => self.post(key, EventKind::RouteError, -errno.raw_os_error()),
        }
    }

    pub(super) fn set_option(
        &mut self,
        key: IdKey,
        level: u32,
        name: u32,
        value: &[u8],
    ) -> Result<()> {
        let byte = u8::read_from_bytes(value).or(Err(Errno::INVAL));
        let flag = i32::read_from_bytes(value).map(|flag| flag != 0).or(Err(Errno::INVAL));
        let id = self.id(key);
        let require = |holds: bool| holds.then_some(()).ok_or(Errno::INVAL);
        match (level, name) {
            (0, 0) => id.type_of_service = byte?,
            (0, 1) => {
                require((flag? && id.stage != Stage::Listening) || id.stage == Stage::Idle)?;
                id.reuses_address = flag?;
            }
            (0, 2) => {
                require(matches!(id.stage, Stage::Idle | Stage::Bound))?;
                id.is_one_family = Some(flag?);
            }
            (0, 3) => {
                require(matches!(id.qp_type, qp_type::RC | qp_type::XRC_INITIATOR))?;
                id.ack_timeout = Some(byte?);
            }
            (1, 1) => {
                let paths = <[FlaggedPath]>::ref_from_bytes(value).or(Err(Errno::INVAL))?;
                let primary = paths.iter().find(|path| path.flags.get() == FlaggedPath::FLAGS);
                let mut path = primary.ok_or(Errno::INVAL)?.record;
                let route = id.require(Stage::AddressResolved).and(id.attachment())?;
                // A program may choose the way, but not pass for another port or partition.
                path.set_local_gid(route.local_gid).set_pkey(route.pkey);
                self.settle_path(key, Ok(path));
            }
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }
}

/// An IP address in the family of the listener that took a request for it.
pub(super) fn in_family_of(listener: Address, mut address: SocketAddr) -> Address {
    if let (Address::Ip(SocketAddr::V6(own)), SocketAddr::V6(address)) = (listener, &mut address)
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(own.scope_id());
    }
    Address::Ip(address)
}
