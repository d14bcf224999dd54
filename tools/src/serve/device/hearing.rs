//! Turning the manager's events into those of the IDs.

use std::net::SocketAddr;

use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{Kind, Mad, QKey, QpType, RejectReason, Req, Route, SidrRep, SidrStatus};
use rdma_cep::mad::{TimeExponent, Unreachable};
use rdma_cep::{AnswerParams, Cid, DisconnectReason, Outcome, PathError, RejectParams, State};
use rustix::io::Errno;

use super::binding::in_family_of;
use super::events::Queued;
use super::host::Host;
use super::id::{Id, Stage};
use super::{Device, News};
use crate::serve::abi::address::{Address, IbAddress};
use crate::serve::abi::response::EventKind;
use crate::serve::abi::{IdKey, Space, qp_type};

impl<H: Host> Device<H> {
    /// Takes all that the manager and the subnet administrator have to say.
    pub(crate) fn hear(&mut self) {
        while let Some((key, path)) = self.host.manager().1.poll_path() {
            let path = path.map_err(|error| match error {
                PathError::NoAnswer | PathError::Busy => Errno::TIMEDOUT,
                PathError::PortDown => Errno::AGAIN,
                _ => Errno::INVAL,
            });
            self.settle_path(key as IdKey, path);
        }
        while let Some(event) = self.host.manager().1.poll_event() {
            use rdma_cep::EventKind::*;
            match (event.kind, self.by_cid.get(&event.cid).copied()) {
                (Request, _) => self.on_request(event.cid, Kind::Req),
                (Lookup, _) => self.on_request(event.cid, Kind::SidrReq),
                (Reply, Some(key)) => self.post(key, EventKind::Response, 0),
                (Established, Some(key)) => self.on_established(key),
                (Ended(outcome), Some(key)) => self.on_end(key, event.cid, outcome),
                (TimewaitExit, Some(key)) if self.why_disconnected(event.cid).is_some() => {
                    self.post(key, EventKind::TimewaitExit, 0);
                }
                _ => {}
            }
        }
        // Last, since the manager would refuse a listener's unpolled requests with another reason.
        self.expire_grace();
    }

    /// Queues an event, and tells the log of it.
    pub(super) fn post(&mut self, key: IdKey, kind: EventKind, status: i32) {
        self.queue(key, kind, status);
        use EventKind::*;
        if matches!(kind, Established | Rejected | Unreachable | Disconnected) {
            self.news.push((News::Event(kind, status), self.entry(key)));
        }
    }

    pub(super) fn queue(&mut self, key: IdKey, kind: EventKind, status: i32) {
        match self.id(key) {
            Id { uid: 0, missed, .. } => *missed = Some((kind, status)),
            &mut Id { channel, .. } => {
                self.events.push(channel, Queued { owner: key, subject: key, kind, status });
            }
        }
    }

    fn on_established(&mut self, key: IdKey) {
        match self.id(key).stage {
            // It sent the RTU itself, and librdmacm makes up the event.
            Stage::Connecting => {
                self.news.push((News::Event(EventKind::Established, 0), self.entry(key)));
            }
            _ => self.post(key, EventKind::Established, 0),
        }
    }

    fn why_disconnected(&mut self, cid: Cid) -> Option<DisconnectReason> {
        self.host.manager().1.disconnect_reason(cid).ok().flatten()
    }

    fn on_end(&mut self, key: IdKey, cid: Cid, outcome: Outcome) {
        let timed_out = -Errno::TIMEDOUT.raw_os_error();
        let (kind, status) = match outcome {
            Outcome::Rejected | Outcome::Refused(_) => {
                (EventKind::Rejected, outcome.reject_reason().map_or(0, |it| it.get().into()))
            }
            Outcome::Unreachable | Outcome::TimedOut => {
                if let Some(path) = self.id(key).wanted_path() {
                    let (now, manager) = self.host.manager();
                    manager.doubt_path(now, &path);
                }
                (EventKind::Unreachable, timed_out)
            }
            Outcome::Disconnected => match self.why_disconnected(cid) {
                Some(DisconnectReason::NoAnswer) => (EventKind::Disconnected, timed_out),
                _ => (EventKind::Disconnected, 0),
            },
            Outcome::Unresolved(status) => (EventKind::Unreachable, status.get().into()),
            Outcome::Resolved if self.id(key).stage == Stage::Connecting => {
                let answer = self.host.manager().1.received(cid, Kind::SidrRep).ok().flatten();
                let qkey = answer.and_then(Mad::get).map(SidrRep::qkey);
                // A QP that was made before the answer has its key already.
                let id = self.id(key);
                if qkey == Some(QKey::new(0)) || id.qkey.is_some_and(|own| Some(own) != qkey) {
                    (EventKind::AddressError, -Errno::INVAL.raw_os_error())
                } else {
                    id.qkey = qkey;
                    (EventKind::Established, 0)
                }
            }
            // The program's own reject or answer.
            _ => return,
        };
        self.post(key, kind, status);
    }

    /// Linux finds an absent neighbour while it resolves the address. We find it when the port
    /// cannot send the request, and say so then, without waiting for the retries to run out.
    pub(crate) fn give_up_on_absent_peers(&mut self) {
        let (now, manager) = self.host.manager();
        let is_absent = |&(cid, _): &(Cid, IdKey)| {
            manager.state(cid) == Ok(State::ReqSent)
                && manager.unreachable(cid) == Ok(Some(Unreachable::NoNeighbour))
        };
        let absent: Vec<_> =
            self.by_cid.iter().map(|(cid, key)| (*cid, *key)).filter(is_absent).collect();
        for (cid, key) in absent {
            let _ = self.host.manager().1.reject(now, cid, &RejectParams::new());
            self.post(key, EventKind::Unreachable, -Errno::HOSTUNREACH.raw_os_error());
        }
    }

    fn on_request(&mut self, cid: Cid, kind: Kind) {
        if !self.offer(cid, kind) {
            self.hold_request(cid);
        }
    }

    /// Gives a request to its listener, or refuses it. `false` says that no ID listens on its port.
    pub(super) fn offer(&mut self, cid: Cid, kind: Kind) -> bool {
        let manager = self.host.manager().1;
        let (Ok(Some(&request)), Ok(route)) = (manager.received(cid, kind), manager.route(cid))
        else {
            return true;
        };
        match self.admit(cid, &route, &request) {
            Err(RejectReason::INVALID_SERVICE_ID) if kind == Kind::Req => return false,
            Err(reason) => self.refuse(cid, kind, reason),
            Ok(()) => {}
        }
        true
    }

    pub(super) fn refuse(&mut self, cid: Cid, kind: Kind, reason: RejectReason) {
        let (now, manager) = self.host.manager();
        let _ = match kind {
            Kind::Req => manager.reject(now, cid, &RejectParams::new().reason(reason)),
            _ => manager.answer(now, cid, &AnswerParams::unresolved(SidrStatus::REJECTED)),
        };
        manager.destroy(now, cid).expect("nothing else holds a request with no ID");
    }

    /// Makes the ID of a request, and tells its listener.
    fn admit(&mut self, cid: Cid, route: &Route, request: &Mad) -> Result<(), RejectReason> {
        let service = request.requested_service().unwrap_or_default();
        let port = Space::from_number(service.get() >> 16).map(|it| (it, service.get() as u16));
        let port = port.filter(|port| self.ports.listeners.contains_key(port));
        let port = port.ok_or(RejectReason::INVALID_SERVICE_ID)?;
        let asked = match request.get().map(Req::qp_type) {
            None => qp_type::UD,
            Some(Some(QpType::Uc)) => qp_type::UC,
            Some(Some(QpType::Xrc)) => qp_type::XRC_TARGET,
            Some(_) => qp_type::RC,
        };
        let ips = ip_ends(route, request, port.1);
        let (owner, listener) = (self.ports.holders(port))
            .map(|key| (key, &*self.ids[&key]))
            .find(|(_, id)| id.stage == Stage::Listening && takes(id, route, ips))
            .filter(|(_, id)| [asked, qp_type::ANY].contains(&id.qp_type))
            .ok_or(RejectReason::CONSUMER)?;

        let path = request.get::<Req>().map(|req| path_of(req, route));
        let ends = match (listener.local, ips) {
            (Some(own @ Address::Ip(_)), Some(ips)) => ips.map(|ip| in_family_of(own, ip)),
            _ => {
                let gids = path.map(|path| [path.local_gid(), path.remote_gid()]);
                let [local, peer] = gids.unwrap_or([route.local_gid, route.remote_gid]);
                let pkey = path.map_or(route.pkey, |path| path.pkey());
                let local = Address::Ib(IbAddress::new(local, pkey, service)).at(port.0, port.1);
                [local, Address::Ib(IbAddress::new(peer, pkey, Default::default()))]
            }
        };
        let channel = listener.channel;
        let id = Id {
            stage: Stage::Requested,
            is_hidden: true,
            local: Some(ends[0]),
            peer: Some(ends[1]),
            route: Some(*route),
            path,
            cid: Some(cid),
            ..Id::new(channel, listener.space, asked)
        };
        let subject = self.insert(id).or(Err(RejectReason::NO_RESOURCES))?;
        self.by_cid.insert(cid, subject);
        self.events.push(channel, Queued { owner, subject, kind: EventKind::Request, status: 0 });
        Ok(())
    }
}

/// Our address and the peer's, if the request has an IP CM header. On RoCE the packet's addresses
/// are better evidence than the header's.
fn ip_ends(route: &Route, request: &Mad, port: u16) -> Option<[SocketAddr; 2]> {
    let (header, _) = request.ip_pdata().ok()?;
    let [local, peer] = match route.is_roce() {
        true => [route.local_gid.ip(), route.remote_gid.ip()],
        false => [header.destination(), header.source().ip()],
    };
    Some([(local, port).into(), (peer, header.source().port()).into()])
}

fn takes(listener: &Id, route: &Route, ips: Option<[SocketAddr; 2]>) -> bool {
    match (listener.local, ips) {
        (Some(own @ Address::Ib(address)), _) => own.is_any() || address.gid == route.local_gid,
        (Some(own), Some([asked, _])) if own.is_any() && listener.route.is_none() => {
            !listener.keeps_to_its_family() || own.host().is_ipv4() == asked.is_ipv4()
        }
        (Some(own), Some([asked, _])) => own.host().to_canonical() == asked.ip(),
        _ => false,
    }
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
