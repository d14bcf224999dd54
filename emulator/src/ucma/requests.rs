//! Giving an incoming request to the ID that listens for it.

use std::net::{Ipv4Addr, SocketAddr};

use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{Kind, Mad, QpType, RejectReason, Req, Route, SidrStatus, TimeExponent};
use rdma_cep::rdma_cm::{Requested, ends_of};
use rdma_cep::{AnswerParams, Cid, RejectParams};

use super::Cm;
use super::abi::address::{Address, IbAddress};
use super::abi::response::EventKind;
use super::abi::{Space, qp_type};
use super::events::Queued;
use super::host::{Adapter, AdapterKey, Host};
use super::id::{Id, Place, Stage};

impl<H: Host> Cm<'_, H> {
    /// Gives a request to its listener, or refuses it. `false` says that it is a REQ for a port on
    /// which no ID listens, and that nothing was done.
    pub(super) fn pass_to_listener(&mut self, adapter: Adapter, cid: Cid, kind: Kind) -> bool {
        let manager = self.host.manager(adapter.key).1;
        let (Ok(Some(&request)), Ok(route)) = (manager.received(cid, kind), manager.route(cid))
        else {
            return true;
        };
        let interface = self.host.locate(adapter.key, &route).map_or(0, |at| at.interface);
        let mac = self.host.mac(interface);
        match self.admit(Place { adapter, route, interface, mac }, cid, &request) {
            Err(RejectReason::INVALID_SERVICE_ID) if kind == Kind::Req => return false,
            Err(reason) => self.refuse(adapter.key, cid, kind, reason),
            Ok(()) => {}
        }
        true
    }

    pub(super) fn refuse(
        &mut self,
        adapter: AdapterKey,
        cid: Cid,
        kind: Kind,
        reason: RejectReason,
    ) {
        let (now, manager) = self.host.manager(adapter);
        let status = if reason == RejectReason::INVALID_SERVICE_ID {
            SidrStatus::UNSUPPORTED_SERVICE
        } else {
            SidrStatus::REJECTED
        };
        let _ = match kind {
            Kind::Req => manager.reject(now, cid, &RejectParams::new().reason(reason)),
            _ => manager.answer(now, cid, &AnswerParams::unresolved(status)),
        };
        manager.destroy(now, cid).expect("nothing else holds a request with no ID");
    }

    /// Makes the ID of a request, and queues an event for its listener.
    fn admit(&mut self, place: Place, cid: Cid, request: &Mad) -> Result<(), RejectReason> {
        let (route, service) = (&place.route, request.requested_service().unwrap_or_default());
        let space =
            Space::from_number(service.get() >> 16).ok_or(RejectReason::INVALID_SERVICE_ID)?;
        let port = service.get() as u16;
        let asked = match request.get().map(Req::qp_type) {
            None => qp_type::UD,
            Some(Some(QpType::Uc)) => qp_type::UC,
            Some(Some(QpType::Xrc)) => qp_type::XRC_TARGET,
            Some(_) => qp_type::RC,
        };
        let is_here = |id: &Id| {
            id.stage == Stage::Listening
                && id.place.is_none_or(|own| own.adapter.key == place.adapter.key)
        };
        let holders = self.ports.holders((space, port)).map(|key| (key, &*self.ids[&key]));
        let listeners: Vec<_> = holders.filter(|(_, id)| is_here(id)).collect();
        listeners.first().ok_or(RejectReason::INVALID_SERVICE_ID)?;
        let (owner, listener) = (listeners.into_iter())
            .find(|&(key, id)| {
                takes(id, route, request)
                    && (id.is_ib() || self.owner_of(key).foreign_network.is_none())
            })
            .filter(|(_, id)| [asked, qp_type::ANY].contains(&id.qp_type))
            .ok_or(RejectReason::CONSUMER)?;

        let path = request.get::<Req>().map(|req| path_of(req, route));
        let [local, peer] = if listener.is_ib() {
            let gids = path.map(|path| [path.local_gid(), path.remote_gid()]);
            let [local, peer] = gids.unwrap_or([route.local_gid, route.remote_gid]);
            let pkey = path.map_or(route.pkey, |path| path.pkey());
            [
                Address::Ib(IbAddress::new(local, pkey, service)),
                Address::Ib(IbAddress::new(peer, pkey, Default::default())),
            ]
        } else {
            ends_of(route, request).map(|end| in_scope(end, place.interface))
        };
        let channel = listener.channel;
        let id = Id {
            stage: Stage::Requested,
            is_hidden: true,
            listener: Some(owner),
            local: Some(local.at(space, port)),
            peer: Some(peer),
            place: Some(place),
            path,
            cid: Some(cid),
            ..Id::new(channel, listener.space, asked)
        };
        let subject = self.insert(id).or(Err(RejectReason::NO_RESOURCES))?;
        self.by_cid.insert((place.adapter.key, cid), subject);
        self.events.push(channel, Queued { subject, ..Queued::of(owner, EventKind::Request, 0) });
        Ok(())
    }
}

fn takes(listener: &Id, route: &Route, request: &Mad) -> bool {
    let requested = Requested::by(route, request);
    let is_ipv4 = requested.is_for(Ipv4Addr::UNSPECIFIED.into());
    match listener.local {
        Some(own @ Address::Ib(address)) => own.is_any() || address.gid == route.local_gid,
        _ if request.ip_pdata().is_err() => false,
        Some(own) if own.is_any() && listener.place.is_none() => {
            !listener.keeps_to_its_family() || own.host().is_ipv4() == is_ipv4
        }
        own => own.is_some_and(|own| requested.is_for(own.host().to_canonical())),
    }
}

/// A link-local address names the interface that its request came by.
fn in_scope(mut address: SocketAddr, interface: u32) -> Address {
    if let SocketAddr::V6(address) = &mut address
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(interface);
    }
    Address::Ip(address)
}

/// The path of a REQ, from our end.
fn path_of(req: &Req, route: &Route) -> PathRecord {
    let mut path = req.primary_path().reversed();
    if route.is_roce() {
        path.set_local_gid(route.local_gid).set_remote_gid(route.remote_gid);
        path.set_local_lid(route.local_lid).set_remote_lid(route.remote_lid);
    }
    // The ACK timeout is for a round trip.
    let life = TimeExponent::masked(path.ack_timeout().get().saturating_sub(1));
    *PathRecord::of(&path, req.pkey(), req.mtu(), life).set_service_id(req.service_id())
}
