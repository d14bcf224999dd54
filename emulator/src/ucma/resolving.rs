//! Finding the adapter and the route to a peer.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rdma_cep::Instant;
use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{FlowLabel, Gid, Mtu, PKey, TimeExponent};
use rustix::io::Errno;

use super::Cm;
use super::abi::IdKey;
use super::abi::address::{Address, IbAddress};
use super::abi::response::EventKind;
use super::host::{Host, NextHop, Resolution, RouteQuery};
use super::id::{Place, Stage, local_route};
use crate::refusal::{Refusal, Result, refusal, require};

/// A program can make events by itself, with a resolution that fails or with `WRITE_CM_EVENT`. Those
/// give ENOBUFS once this many events wait for its ID, or for all IDs.
const MAX_EVENTS_OF_ID: usize = 1024;
const MAX_EVENTS: usize = 1 << 20;
const ROCE_PACKET_LIFE: u8 = 16;

/// How far the search for a peer's address has come.
enum Search {
    Found(Place),
    Waiting,
    /// The error comes as an event, and not from the call.
    Failed(Errno),
}

fn no_device() -> Refusal {
    refusal!(NODEV, "no RDMA device is on the network of dst_addr")
}

impl<H: Host> Cm<'_, H> {
    pub(super) fn resolve_address(
        &mut self,
        key: IdKey,
        source: Option<Address>,
        peer: Address,
        timeout: Duration,
    ) -> Result<()> {
        self.check_queue(key)?;
        let id = self.id(key);
        require!(
            matches!(id.stage, Stage::Idle | Stage::Bound),
            "the ID is in the state {}, and only a new or a bound one resolves",
            id.stage.name()
        );
        id.peer = Some(peer);
        let bound = if id.stage == Stage::Idle {
            self.bind(key, source.unwrap_or(peer.any_source()))
        } else {
            Ok(())
        };
        let id = self.id(key);
        if bound.is_err() || id.local.is_none_or(|local| local.family() != peer.family()) {
            id.peer = None;
            return bound.and(Err(refusal!(
                INVAL,
                "dst_addr is {peer}, and the ID's own address is of another family"
            )));
        }
        let adapter = id.place.map(|place| place.adapter.key);
        let search = if self.host.injects(Resolution::Address, adapter) {
            Search::Failed(Errno::TIMEDOUT)
        } else {
            self.search(key)?
        };
        self.conclude(key, search, self.host.now() + timeout);
        Ok(())
    }

    fn search(&mut self, key: IdKey) -> Result<Search> {
        let id = &self.ids[&key];
        let (bound, (local, peer)) =
            (id.place, id.local.zip(id.peer).expect("an ID that resolves has both ends"));
        let found = match peer {
            Address::Ip(_) if self.owner_of(key).foreign_network.is_some() => {
                return Err(refusal!(
                    NETUNREACH,
                    "the program is in another network namespace than the server"
                ));
            }
            Address::Ip(_) => self.search_by_ip(key, bound, local, peer),
            Address::Ib(address) if !peer.is_any() => self.search_by_gid(bound, address),
            Address::Ib(_) => Err(no_device()),
        };
        if !peer.is_any() || matches!(found, Ok(Search::Found(_) | Search::Waiting)) {
            return found;
        }
        // The peer is this host, by no interface of an adapter.
        let suitable = self.adapters.iter().find(|it| it.is_roce == matches!(peer, Address::Ip(_)));
        let adapter = *suitable.or(self.adapters.first()).ok_or_else(no_device)?;
        if bound.is_none() {
            let loopback = if local.host().is_ipv4() {
                Ipv4Addr::LOCALHOST.to_ipv6_mapped()
            } else {
                Ipv6Addr::LOCALHOST
            };
            self.id(key).local = Some(local.on(Gid::new(loopback.octets())));
        }
        let own = Place {
            adapter,
            route: local_route(adapter.first_gid, PKey::DEFAULT),
            interface: 0,
            mac: None,
        };
        Ok(Search::Found(bound.unwrap_or(own)))
    }

    fn search_by_ip(
        &mut self,
        key: IdKey,
        bound: Option<Place>,
        local: Address,
        peer: Address,
    ) -> Result<Search> {
        let query = RouteQuery {
            source: bound.map(|place| place.route.local_gid.ip()),
            peer: peer.host().to_canonical(),
            interface: bound.map_or(peer.scope(), |place| place.interface),
        };
        let found = self.host.route(query).map_err(|errno| {
            Refusal::new(errno, format!("dst_addr is {peer}, and no RDMA device has a route there"))
        })?;
        let NextHop::Resolved(mac) = found.next_hop else { return Ok(Search::Waiting) };
        self.id(key).peer_mac = mac;
        let is_on_its_way =
            |place: &Place| found.interface == 0 || [0, found.interface].contains(&place.interface);
        let Some(place) = self.find_place(found.route, true).filter(is_on_its_way) else {
            return Ok(Search::Failed(Errno::NODEV));
        };
        let mut local = local.on(found.route.local_gid);
        if let Address::Ip(SocketAddr::V6(local)) = &mut local
            && local.ip().is_unicast_link_local()
        {
            local.set_scope_id(found.route.scope_id);
        }
        self.id(key).local = Some(local);
        Ok(Search::Found(Place { interface: place.interface.max(found.interface), ..place }))
    }

    /// Without a source, the adapter that is the peer itself comes first, and then one on its subnet.
    fn search_by_gid(&mut self, bound: Option<Place>, peer: IbAddress) -> Result<Search> {
        let mut gids: Vec<_> = self.adapters.iter().map(|adapter| adapter.first_gid).collect();
        gids.sort_by_key(|gid| (*gid != peer.gid, gid.octets()[..8] != peer.gid.octets()[..8]));
        let place = bound.or_else(|| {
            gids.into_iter().find_map(|gid| self.find_place(local_route(gid, peer.pkey), false))
        });
        let mut place = place.ok_or_else(no_device)?;
        place.route.remote_gid = peer.gid;
        Ok(Search::Found(place))
    }

    fn conclude(&mut self, key: IdKey, search: Search, due: Instant) {
        let id = self.id(key);
        match search {
            Search::Found(place) => {
                if let Some(local @ Address::Ib(_)) =
                    id.local.filter(|local| local.host().is_unspecified())
                {
                    id.local = Some(local.on(place.route.local_gid));
                }
                (id.place, id.stage) = (Some(place), Stage::AddressResolved);
                self.post(key, EventKind::AddressResolved, 0);
            }
            Search::Waiting => {
                id.stage = Stage::ResolvingAddress { due };
                self.resolving.insert((due, key));
            }
            Search::Failed(errno) => {
                id.stage = Stage::Bound;
                self.post(key, EventKind::AddressError, -errno.raw_os_error());
            }
        }
    }

    /// Searches again for each ID that would give up by `until`, and fails those whose time is over.
    pub(super) fn resume_resolutions(&mut self, until: Option<Instant>) {
        let waiting =
            self.resolving.iter().take_while(|(due, _)| until.is_none_or(|until| *due <= until));
        for (due, key) in waiting.copied().collect::<Vec<_>>() {
            self.resolving.remove(&(due, key));
            let search =
                match self.search(key).unwrap_or_else(|refusal| Search::Failed(refusal.errno)) {
                    Search::Waiting if due <= self.host.now() => Search::Failed(Errno::TIMEDOUT),
                    search => search,
                };
            self.conclude(key, search, due);
        }
    }

    pub(super) fn check_queue(&self, key: IdKey) -> Result<()> {
        let is_full =
            self.events.len() >= MAX_EVENTS || self.events.has_at_least(key, MAX_EVENTS_OF_ID);
        match is_full {
            true => Err(Refusal::at_limit(
                Errno::NOBUFS,
                format!("an ID may have {MAX_EVENTS_OF_ID} events waiting: take some"),
            )),
            false => Ok(()),
        }
    }

    pub(super) fn resolve_route(&mut self, key: IdKey, timeout: Duration) -> Result<()> {
        self.check_queue(key)?;
        let id = self.id(key).clone();
        let Place { adapter, route, interface, .. } = id.placed()?;
        id.require(Stage::AddressResolved)?;
        require!(!timeout.is_zero(), "timeout_ms is 0, and must be more");
        let (local, peer) = id.local.zip(id.peer).expect("a resolved ID has both ends");
        match (self.host.injects(Resolution::Route, Some(adapter.key)), adapter.is_roce) {
            (false, _) => {}
            // On RoCE no packet is sent, so a route fails only if its interface has gone.
            (true, true) => return Err(refusal!(NODEV, "a fault was asked for")),
            (true, false) => {
                self.settle_path(key, Err(Errno::TIMEDOUT));
                return Ok(());
            }
        }
        if !adapter.is_roce {
            let path = id.wanted_path().expect("a resolved ID has a place and both ends");
            let (now, manager) = self.host.manager(adapter.key);
            manager.find_path(now, key.into(), &path, timeout);
            self.id(key).stage = Stage::FindingPath;
            return Ok(());
        }
        if route.remote_gid != Gid::from(peer.host().to_canonical()) {
            return Err(refusal!(
                NODEV,
                "the peer is {peer}, which no RDMA device has: name one of the device's addresses"
            ));
        }
        let life = id.ack_timeout.map_or(ROCE_PACKET_LIFE, |timeout| timeout.saturating_sub(1));
        let life = TimeExponent::new(life).unwrap_or(TimeExponent::MAX);
        let tos = id.type_of_service.unwrap_or(adapter.default_tos);
        let mut path = PathRecord::of(
            &route.path(),
            route.pkey,
            route.max_mtu.unwrap_or(Mtu::BYTES_4096),
            life,
        );
        path.set_traffic_class(tos)
            .set_service_level(self.host.service_level(interface, tos))
            .set_flow_label(
                local.flow_label().unwrap_or(FlowLabel::of_ports(local.port(), peer.port())),
            );
        self.settle_path(key, Ok(path));
        Ok(())
    }

    pub(super) fn settle_path(&mut self, key: IdKey, path: rustix::io::Result<PathRecord>) {
        let id = self.id(key);
        id.path = path.ok();
        id.stage = if path.is_ok() { Stage::RouteResolved } else { Stage::AddressResolved };
        match path {
            Ok(_) => self.post(key, EventKind::RouteResolved, 0),
            Err(errno) => self.post(key, EventKind::RouteError, -errno.raw_os_error()),
        }
    }

    /// We do not ask the subnet administrator for service records, so every port answers as Linux's
    /// RoCE ports do.
    pub(super) fn resolve_service(&mut self, key: IdKey) -> Result<()> {
        let id = self.id(key);
        id.placed()
            .and(id.require(Stage::Bound))
            .and(Err(refusal!(OPNOTSUPP, "no service is looked up by its name here")))
    }
}
