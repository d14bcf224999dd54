//! What a program reads back: addresses, paths and QP attributes.

use rdma_cep::mad::{Gid, PKey, Path, QKey, ServiceId};
use rdma_cep::{QpAttrs, QpStage, State};
use rustix::io::{Errno, Result};
use zerocopy::{FromZeros, IntoBytes};

use super::Device;
use super::host::{Host, Indexes};
use super::id::Id;
use crate::serve::abi::address::{Address, IbAddress, service_id};
use crate::serve::abi::response::{self, AhAttr, EventKind, FlaggedPath, QpAttr, fill, mask};
use crate::serve::abi::{IdKey, qp_state, query};
use crate::serve::wire::code::{INIT_QP_ATTR, QUERY};
use crate::serve::wire::{Answer, Note};

/// Commands, each with its argument.
pub(super) type Questions = &'static [(u32, u32)];

pub(super) const ADDRESSES: Questions = &[(QUERY, query::ADDRESSES), (QUERY, query::GIDS)];
const PATH: Questions = &[(QUERY, query::PATH)];
const NEW_QP: Questions = &[(INIT_QP_ATTR, qp_state::INIT)];
const READY_QP: Questions = &[(INIT_QP_ATTR, qp_state::RTR), (INIT_QP_ATTR, qp_state::RTS)];

const REMOTE_WRITE: u32 = 2;
const REMOTE_READ_AND_ATOMIC: u32 = 4 | 8;

/// What librdmacm asks after an event. Sending the answers with it halves the round trips.
pub(super) fn after(event: EventKind) -> &'static [Questions] {
    match event {
        EventKind::AddressResolved => &[ADDRESSES, NEW_QP],
        EventKind::RouteResolved => &[PATH, NEW_QP],
        EventKind::Request => &[ADDRESSES, PATH, NEW_QP, READY_QP],
        EventKind::Response => &[NEW_QP, READY_QP],
        _ => &[],
    }
}

impl<H: Host> Device<H> {
    pub(super) fn answer_ahead(&mut self, note: &mut Note, questions: Questions) {
        for &(command, argument) in questions {
            let response = match command {
                QUERY => self.query(note.id, argument, usize::MAX),
                // Asking gives a UD ID its Q_Key, so that waits for the program.
                _ if self.id(note.id).is_datagram() => continue,
                _ => self.qp_attributes(note.id, argument),
            };
            let (command, argument) = (command as u8, argument as u8);
            note.answers.extend(response.map(|response| Answer { command, argument, response }));
        }
    }

    pub(super) fn query(&mut self, key: IdKey, what: u32, room: usize) -> Result<Vec<u8>> {
        let (adapter, id) = (self.host.adapter(), &*self.id(key));
        // An Ethernet address has no partition in it.
        let pkey = id.route.filter(|_| !adapter.is_roce).map_or(PKey::new(0), |route| route.pkey);
        let ends = match what {
            query::PATH if room < 8 => return Err(Errno::NOSPC),
            query::PATH => return Ok(paths(id, room)),
            query::ADDRESSES | query::GIDS if room < response::Addresses::SHORTEST => {
                return Err(Errno::NOSPC);
            }
            query::ADDRESSES => [id.local, id.peer.or(id.port.and(id.local).map(blank))],
            query::GIDS => [id.local, id.peer.or(id.local.map(blank))]
                .map(|end| Some(as_gid(id, end, adapter.is_roce, pkey))),
            _ => return Err(Errno::NOSYS),
        };
        let mut response = response::Addresses::of(ends);
        if id.route.is_some() {
            (response.node_guid, response.port_num) = (adapter.guid, adapter.port);
            (response.pkey, response.device_index) = (pkey, response::UNKNOWN_DEVICE_INDEX);
        }
        Ok(response.as_bytes().to_vec())
    }

    pub(super) fn query_route(&mut self, key: IdKey) -> Vec<u8> {
        let (adapter, id) = (self.host.adapter(), &*self.id(key));
        let mut response = response::Route::new_zeroed();
        let ends = [id.local, id.peer.or(id.port.and(id.local).map(blank))];
        for (field, end) in response.ends.iter_mut().zip(ends) {
            fill(field, &end.map(Address::to_bytes).unwrap_or_default());
        }
        if let Some(route) = id.route {
            (response.node_guid, response.port_num) = (adapter.guid, adapter.port);
            response.device_index = response::UNKNOWN_DEVICE_INDEX;
            response.path_count = id.path.is_some().into();
            let first = &mut response.paths[0];
            match &id.path {
                Some(path) => *first = path.into(),
                None => {
                    (first.sgid, first.pkey) = (route.local_gid, route.pkey);
                    first.dgid = id.peer.map_or(Gid::NONE, |_| route.remote_gid);
                }
            }
        }
        response.as_bytes().to_vec()
    }

    pub(super) fn qp_attributes(&mut self, key: IdKey, state: u32) -> Result<Vec<u8>> {
        let id = self.id(key).clone();
        let indexes = self.host.locate(&id.attachment()?).ok_or(Errno::NOENT)?;
        let mut attr = QpAttr::new_zeroed();
        (attr.qp_state, attr.mask) = (state, mask::STATE);
        let negotiated = match id.cid.filter(|_| !id.is_datagram()) {
            None => None,
            Some(cid) => {
                let stage = match state {
                    qp_state::INIT => QpStage::Init,
                    qp_state::RTR => QpStage::ReadyToReceive,
                    qp_state::RTS => QpStage::ReadyToSend,
                    _ => return Err(Errno::INVAL),
                };
                use State::*;
                let manager = self.host.manager().1;
                let is_live = matches!(
                    manager.state(cid),
                    Ok(ReqSent | ReqReceived | RepSent | RepReceived | Established)
                );
                Some(manager.qp_attrs(cid, stage).ok().filter(|_| is_live).ok_or(Errno::INVAL)?)
            }
        };
        if negotiated.is_none_or(|attrs| attrs.stage == QpStage::Init) {
            (attr.pkey_index, attr.port_num) = (indexes.pkey, self.host.adapter().port);
            attr.mask |= mask::PKEY_INDEX | mask::PORT;
        }
        match negotiated {
            Some(attrs) => self.fill_negotiated(&id, &attrs, &mut attr),
            None if id.is_datagram() => {
                attr.qkey = self.id(key).qkey.get_or_insert(QKey::RDMA_CM).get();
                attr.mask |= mask::QKEY;
            }
            None => attr.mask |= mask::ACCESS_FLAGS,
        }
        Ok(attr.as_bytes().to_vec())
    }

    fn fill_negotiated(&mut self, id: &Id, attrs: &QpAttrs, attr: &mut QpAttr) {
        macro_rules! set {
            ($($field:ident, $bit:ident = $value:expr;)*) => {$(
                if let Some(value) = $value {
                    attr.$field = value;
                    attr.mask |= mask::$bit;
                }
            )*};
        }
        let access = |reads| REMOTE_WRITE | if reads { REMOTE_READ_AND_ATOMIC } else { 0 };
        set! {
            access_flags, ACCESS_FLAGS = attrs.remote_reads.map(access);
            ah_attr, AV = attrs.path.map(|path| self.address_vector(id, &path));
            path_mtu, PATH_MTU = attrs.path_mtu.map(|mtu| mtu.get().into());
            dest_qp_num, DEST_QPN = attrs.dest_qp_num.map(|qpn| qpn.get());
            rq_psn, RQ_PSN = attrs.rq_psn.map(|psn| psn.get());
            max_dest_rd_atomic, MAX_DEST_RD_ATOMIC = attrs.max_dest_rd_atomic;
            min_rnr_timer, MIN_RNR_TIMER = attrs.min_rnr_timer.map(|timer| timer.get());
            sq_psn, SQ_PSN = attrs.sq_psn.map(|psn| psn.get());
            max_rd_atomic, MAX_QP_RD_ATOMIC = attrs.max_rd_atomic;
            retry_cnt, RETRY_CNT = attrs.retry_cnt.map(|count| count.get());
            rnr_retry, RNR_RETRY = attrs.rnr_retry.map(|count| count.get());
            timeout, TIMEOUT = attrs.timeout.map(|time| id.ack_timeout.unwrap_or(time.get()));
        }
    }

    pub(super) fn address_vector(&mut self, id: &Id, path: &Path) -> AhAttr {
        let indexes: Indexes = id.route.and_then(|it| self.host.locate(&it)).unwrap_or_default();
        let adapter = self.host.adapter();
        let mut vector = AhAttr::new_zeroed();
        (vector.port_num, vector.src_path_bits) = (adapter.port, indexes.path_bits);
        (vector.dlid, vector.sl) = (path.remote_lid().get(), path.service_level().get());
        vector.static_rate = path.packet_rate().get();
        if adapter.is_roce || path.hop_limit() > 0 {
            (vector.is_global, vector.dgid, vector.sgid_index) =
                (1, path.remote_gid(), indexes.gid);
            (vector.hop_limit, vector.traffic_class) = (path.hop_limit(), path.traffic_class());
            vector.flow_label = path.flow_label().get();
        }
        vector
    }
}

/// A bound ID's peer has its family, before it has anything else.
fn blank(local: Address) -> Address {
    match local.any_source() {
        Address::Ip(any) => Address::Ip((any.ip(), 0).into()),
        Address::Ib(_) => {
            Address::Ib(IbAddress::new(Gid::NONE, PKey::new(0), ServiceId::default()))
        }
    }
}

/// One of an ID's ends, as an AF_IB address.
fn as_gid(id: &Id, end: Option<Address>, is_roce: bool, pkey: PKey) -> Address {
    if let Some(address @ Address::Ib(_)) = end {
        return address;
    }
    let gid = match (end, id.route) {
        (Some(end), Some(_)) if is_roce => end.host().into(),
        (_, Some(route)) if end == id.local => route.local_gid,
        (_, Some(route)) => id.path.map_or(route.remote_gid, |path| path.remote_gid()),
        (_, None) => Gid::NONE,
    };
    let port = end.map_or(0, Address::port);
    Address::Ib(IbAddress::new(gid, pkey, service_id(id.space, port)))
}

/// `rdma_ucm_query_path_resp`: the count, and as many paths as fit.
fn paths(id: &Id, room: usize) -> Vec<u8> {
    let mut response = [u32::from(id.path.is_some()), 0].as_bytes().to_vec();
    if let Some(record) = id.path.filter(|_| room >= response.len() + size_of::<FlaggedPath>()) {
        let path = FlaggedPath { flags: FlaggedPath::FLAGS.into(), reserved: [0; 4], record };
        response.extend(path.as_bytes());
    }
    response
}
