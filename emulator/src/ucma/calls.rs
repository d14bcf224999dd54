//! A program's calls on a connection or a look-up.

use rdma_cep::mad::{Ece, IpCmHeader, QKey, QpType, RejectReason, RetryCount, SidrStatus};
use rdma_cep::{AcceptParams, AnswerParams, CallError, ConnectParams, Qpn};
use rdma_cep::{RejectParams, ResolveParams, State, Target};
use rustix::io::Errno;

use super::Cm;
use super::abi::address::Address;
use super::abi::{ConnParam, IdKey, qp_type};
use super::host::Host;
use super::id::{Id, Place, Stage};
use crate::refusal::{Refusal, Result, refusal};

/// `IBV_EVENT_COMM_EST`: data has arrived on the QP.
const COMMUNICATION_ESTABLISHED: u32 = 4;

fn refusal_of(error: CallError) -> Refusal {
    let errno = if matches!(error, CallError::Busy(_)) { Errno::NOMEM } else { Errno::INVAL };
    Refusal::new(errno, error.to_string())
}

fn retries(count: u8) -> RetryCount {
    RetryCount::new(count).unwrap_or(RetryCount::MAX)
}

fn target(id: &Id, place: Place) -> Option<Target> {
    let (record, peer) = (id.path?, id.peer?);
    let service = peer.service(id.space);
    let target = match place.adapter.is_roce {
        true => Target::roce(place.route.in_class_of(&record.path()), service),
        false => Target::infiniband(record.path(), record.pkey(), service),
    };
    Some(match id.local? {
        Address::Ip(local) => target.ip_header(IpCmHeader::new(local, peer.host())),
        Address::Ib(_) => target,
    })
}

impl<H: Host> Cm<'_, H> {
    pub(super) fn connect(&mut self, key: IdKey, params: &ConnParam, ece: Ece) -> Result<()> {
        let id = self.id(key).clone();
        id.require(Stage::RouteResolved)?;
        let place = id.placed()?;
        let (target, path) = target(&id, place)
            .zip(id.path)
            .ok_or_else(|| refusal!(INVAL, "the ID has no route"))?;
        let mut pdata = params.pdata().to_vec();
        if let Some(version) = pdata.first_mut().filter(|_| id.is_ib()) {
            // With no IP CM header, a Linux listener still reads this byte as the header's version.
            *version = 0;
        }
        let (now, manager) = self.host.manager(place.adapter.key);
        let qp_type = match id.qp_type {
            qp_type::UD => None,
            qp_type::RC => Some(QpType::Rc),
            qp_type::UC => Some(QpType::Uc),
            qp_type::XRC_INITIATOR => Some(QpType::Xrc),
            other => {
                return Err(refusal!(INVAL, "the ID's qp_type is {other}, which cannot connect"));
            }
        };
        let begun = match qp_type {
            None => manager.resolve(now, &target, &ResolveParams::new().pdata(&pdata)),
            Some(qp_type) => {
                let params = ConnectParams::new(Qpn::masked(params.qp_num))
                    .qp_type(qp_type)
                    .pdata(&pdata)
                    .responder_resources(params.responder_resources)
                    .initiator_depth(params.initiator_depth)
                    .retry_count(retries(params.retry_count))
                    .rnr_retry_count(retries(params.rnr_retry_count))
                    .flow_control(params.flow_control != 0)
                    .srq(params.srq != 0)
                    .mtu(path.mtu())
                    .packet_life(path.packet_life())
                    .ece(ece);
                manager.connect(now, &target, &params)
            }
        };
        let cid = begun.map_err(refusal_of)?;
        let route = manager.route(cid).map_err(refusal_of)?;
        self.by_cid.insert((place.adapter.key, cid), key);
        let id = self.id(key);
        id.qpn = Some(Qpn::masked(params.qp_num));
        (id.cid, id.stage, id.place) =
            (Some(cid), Stage::Connecting, Some(Place { route, ..place }));
        Ok(())
    }

    pub(super) fn accept(
        &mut self,
        key: IdKey,
        uid: u64,
        params: Option<&ConnParam>,
        ece: Ece,
    ) -> Result<()> {
        let id = self.id(key).clone();
        let (now, manager, cid) = self.cep(key)?;
        let accepted = match params {
            None => manager.confirm(now, cid, &[]),
            Some(params) if id.is_datagram() => {
                let own = (id.is_ib() && params.qkey != 0).then(|| QKey::new(params.qkey));
                let answer = AnswerParams::resolved(Qpn::masked(params.qp_num));
                manager.answer(
                    now,
                    cid,
                    &answer.qkey(own.unwrap_or(QKey::RDMA_CM)).pdata(params.pdata()).ece(ece),
                )
            }
            Some(params) => {
                let params = AcceptParams::new(Qpn::masked(params.qp_num))
                    .pdata(params.pdata())
                    .responder_resources(params.responder_resources)
                    .initiator_depth(params.initiator_depth)
                    .rnr_retry_count(retries(params.rnr_retry_count))
                    .flow_control(params.flow_control != 0)
                    .srq(params.srq != 0)
                    .ece(ece);
                manager.accept(now, cid, &params)
            }
        };
        if let Err(error) = accepted {
            // As in Linux, the peer is not left waiting for an accept that failed.
            let _ = self.reject(key, RejectReason::CONSUMER.get() as u8, &[]);
            return Err(refusal_of(error));
        }
        if let Some(params) = params {
            let id = self.id(key);
            (id.uid, id.qpn) = (uid, Some(Qpn::masked(params.qp_num)));
        }
        Ok(())
    }

    pub(super) fn reject(&mut self, key: IdKey, reason: u8, pdata: &[u8]) -> Result<()> {
        let is_datagram = self.id(key).is_datagram();
        let (now, manager, cid) = self.cep(key)?;
        let rejected = if is_datagram {
            manager.answer(now, cid, &AnswerParams::unresolved(SidrStatus::REJECTED).pdata(pdata))
        } else {
            let params = RejectParams::new().reason(RejectReason::masked(reason.into()));
            manager.reject(now, cid, &params.pdata(pdata))
        };
        rejected.map_err(refusal_of)
    }

    pub(super) fn disconnect(&mut self, key: IdKey) -> Result<()> {
        if self.id(key).stage == Stage::Listening {
            return self.id(key).placed().map(drop);
        }
        let (now, manager, cid) = self.cep(key)?;
        // Linux reports success even where there is nothing to disconnect yet.
        let _ = manager.disconnect(now, cid, &[]);
        Ok(())
    }

    pub(super) fn notify(&mut self, key: IdKey, event: u32) -> Result<()> {
        let (now, manager, cid) = self.cep(key)?;
        match (event, manager.state(cid)) {
            (COMMUNICATION_ESTABLISHED, Ok(State::RepSent)) => {
                manager.notify_established(now, cid).map_err(refusal_of)
            }
            (COMMUNICATION_ESTABLISHED, Ok(State::Established)) => {
                Err(refusal!(ISCONN, "the connection is established already"))
            }
            _ => Err(refusal!(
                INVAL,
                "only IBV_EVENT_COMM_EST can be passed on, and only after rdma_accept"
            )),
        }
    }
}
