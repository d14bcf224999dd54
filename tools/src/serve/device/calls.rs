//! A program's calls on a connection or a look-up.

use rdma_cep::mad::{Ece, IpCmHeader, QKey, QpType, RejectReason, RetryCount, SidrStatus};
use rdma_cep::{AcceptParams, AnswerParams, CallError, Cid, ConnectParams, Qpn};
use rdma_cep::{RejectParams, ResolveParams, State, Target};
use rustix::io::{Errno, Result};

use super::Device;
use super::host::Host;
use super::id::{Id, Stage};
use crate::serve::abi::address::Address;
use crate::serve::abi::{ConnParam, IdKey, qp_type};

/// `IBV_EVENT_COMM_EST`: data has arrived on the QP.
const COMMUNICATION_ESTABLISHED: u32 = 4;

fn errno_of(error: CallError) -> Errno {
    if matches!(error, CallError::Busy(_)) { Errno::NOMEM } else { Errno::INVAL }
}

fn retries(count: u8) -> RetryCount {
    RetryCount::new(count).unwrap_or(RetryCount::MAX)
}

impl<H: Host> Device<H> {
    pub(super) fn connect(&mut self, key: IdKey, offer: &ConnParam, ece: Ece) -> Result<()> {
        let id = self.id(key).clone();
        id.require(Stage::RouteResolved)?;
        let (target, path) = self.target(&id).zip(id.path).ok_or(Errno::INVAL)?;
        let mut pdata = offer.pdata().to_vec();
        if let Some(version) = pdata.first_mut().filter(|_| id.is_ib()) {
            // With no IP CM header, a Linux listener still reads this byte as the header's version.
            *version = 0;
        }
        let (now, manager) = self.host.manager();
        let qp_type = match id.qp_type {
            qp_type::UD => None,
            qp_type::RC => Some(QpType::Rc),
            qp_type::UC => Some(QpType::Uc),
            qp_type::XRC_INITIATOR => Some(QpType::Xrc),
            _ => return Err(Errno::INVAL),
        };
        let begun = match qp_type {
            None => manager.resolve(now, &target, &ResolveParams::new().pdata(&pdata)),
            Some(qp_type) => {
                let params = ConnectParams::new(Qpn::masked(offer.qp_num))
                    .qp_type(qp_type)
                    .pdata(&pdata)
                    .responder_resources(offer.responder_resources)
                    .initiator_depth(offer.initiator_depth)
                    .retry_count(retries(offer.retry_count))
                    .rnr_retry_count(retries(offer.rnr_retry_count))
                    .flow_control(offer.flow_control != 0)
                    .srq(offer.srq != 0)
                    .mtu(path.mtu())
                    .packet_life(path.packet_life())
                    .ece(ece);
                manager.connect(now, &target, &params)
            }
        };
        let cid = begun.map_err(errno_of)?;
        let route = manager.route(cid).ok();
        self.by_cid.insert(cid, key);
        let id = self.id(key);
        (id.cid, id.stage, id.route) = (Some(cid), Stage::Connecting, route);
        Ok(())
    }

    fn target(&self, id: &Id) -> Option<Target> {
        let (record, peer) = (id.path?, id.peer?);
        let service = peer.service(id.space);
        let target = match self.host.adapter().is_roce {
            true => Target::roce(id.route?.in_class_of(&record.path()), service),
            false => Target::infiniband(record.path(), record.pkey(), service),
        };
        Some(match id.local? {
            Address::Ip(local) => target.ip_header(IpCmHeader::new(local, peer.host())),
            Address::Ib(_) => target,
        })
    }

    fn cid(&mut self, key: IdKey) -> Result<Cid> {
        self.id(key).cid.ok_or(Errno::INVAL)
    }

    pub(super) fn accept(
        &mut self,
        key: IdKey,
        uid: u64,
        offer: Option<&ConnParam>,
        ece: Ece,
    ) -> Result<()> {
        let (cid, id) = (self.cid(key)?, self.id(key).clone());
        let (now, manager) = self.host.manager();
        let accepted = match offer {
            None => manager.confirm(now, cid, &[]),
            Some(offer) if id.is_datagram() => {
                let own = (id.is_ib() && offer.qkey != 0).then(|| QKey::new(offer.qkey));
                let params = AnswerParams::resolved(Qpn::masked(offer.qp_num));
                let params = params.qkey(own.unwrap_or(QKey::RDMA_CM)).pdata(offer.pdata());
                manager.answer(now, cid, &params.ece(ece))
            }
            Some(offer) => {
                let params = AcceptParams::new(Qpn::masked(offer.qp_num))
                    .pdata(offer.pdata())
                    .responder_resources(offer.responder_resources)
                    .initiator_depth(offer.initiator_depth)
                    .rnr_retry_count(retries(offer.rnr_retry_count))
                    .flow_control(offer.flow_control != 0)
                    .srq(offer.srq != 0)
                    .ece(ece);
                manager.accept(now, cid, &params)
            }
        };
        if let Err(error) = accepted {
            // As in Linux, the peer is not left waiting for an accept that failed.
            let _ = self.reject(key, RejectReason::CONSUMER.get() as u8, &[]);
            return Err(errno_of(error));
        }
        if offer.is_some() {
            self.id(key).uid = uid;
        }
        Ok(())
    }

    pub(super) fn reject(&mut self, key: IdKey, reason: u8, pdata: &[u8]) -> Result<()> {
        let (cid, is_datagram) = (self.cid(key)?, self.id(key).is_datagram());
        let (now, manager) = self.host.manager();
        let rejected = if is_datagram {
            manager.answer(now, cid, &AnswerParams::unresolved(SidrStatus::REJECTED).pdata(pdata))
        } else {
            let params = RejectParams::new().reason(RejectReason::masked(reason.into()));
            manager.reject(now, cid, &params.pdata(pdata))
        };
        rejected.map_err(errno_of)
    }

    pub(super) fn disconnect(&mut self, key: IdKey) -> Result<()> {
        if self.id(key).stage == Stage::Listening {
            return self.id(key).attachment().map(drop);
        }
        let cid = self.cid(key)?;
        let (now, manager) = self.host.manager();
        // Linux reports success even where there is nothing to disconnect yet.
        let _ = manager.disconnect(now, cid, &[]);
        Ok(())
    }

    pub(super) fn notify(&mut self, key: IdKey, event: u32) -> Result<()> {
        let cid = self.cid(key)?;
        let (now, manager) = self.host.manager();
        match (event, manager.state(cid)) {
            (COMMUNICATION_ESTABLISHED, Ok(State::RepSent)) => {
                manager.notify_established(now, cid).map_err(errno_of)
            }
            (COMMUNICATION_ESTABLISHED, Ok(State::Established)) => Err(Errno::ISCONN),
            _ => Err(Errno::INVAL),
        }
    }
}
