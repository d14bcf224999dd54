//! What a program reads back: addresses, paths and QP attributes.

use rdma_cep::mad::{Gid, PKey, Path, QKey, ServiceId};
use rdma_cep::{QpAttrs, QpStage, State};
use zerocopy::{FromZeros, IntoBytes};

use super::abi::address::{Address, IbAddress, service_id};
use super::abi::response::{self, AhAttr, EventKind, FlaggedPath, QpAttr, fill, mask};
use super::abi::{IdKey, no_room, qp_state, query};
use super::host::Host;
use super::id::{Id, Place};
use super::{Cm, Update};
use crate::abi::area::Question;
use crate::abi::codes::code::{INIT_QP_ATTR, QUERY};
use crate::refusal::{Result, refusal};

const IPS: Question = [QUERY, query::ADDRESSES];
const GIDS: Question = [QUERY, query::GIDS];
const PATH: Question = [QUERY, query::PATH];
const INIT: Question = [INIT_QP_ATTR, qp_state::INIT];
const RTR: Question = [INIT_QP_ATTR, qp_state::RTR];
const RTS: Question = [INIT_QP_ATTR, qp_state::RTS];
pub(super) const ADDRESSES: &[Question] = &[IPS, GIDS];

const REMOTE_WRITE: u32 = 2;
const REMOTE_READ_AND_ATOMIC: u32 = 4 | 8;

/// What librdmacm asks after an event. Having the answers ready halves the round trips.
pub(super) fn after(event: EventKind) -> &'static [Question] {
    match event {
        EventKind::AddressResolved => &[IPS, GIDS, INIT],
        EventKind::RouteResolved => &[PATH, INIT],
        EventKind::Request => &[IPS, GIDS, PATH, INIT, RTR, RTS],
        EventKind::Response => &[INIT, RTR, RTS],
        _ => &[],
    }
}

impl<H: Host> Cm<'_, H> {
    /// Tells the shim of a change to an ID, and answers `questions` ahead of time.
    pub(super) fn publish(&mut self, key: IdKey, questions: &[Question]) {
        let Id { channel, uid, events_taken, is_hidden: false, .. } = *self.id(key) else { return };
        let answer = |&question: &Question| match question {
            [QUERY, what] => Some((question, self.query(key, what, usize::MAX).ok()?)),
            // Asking gives a UD ID its Q_Key, so that is left to the program.
            _ if self.id(key).is_datagram() => None,
            [_, state] => Some((question, self.qp_attributes(key, state).ok()?)),
        };
        let answers = questions.iter().filter_map(answer).collect();
        self.updates.push(Update { channel, key, state: Some((uid, events_taken)), answers });
    }

    pub(super) fn query(&mut self, key: IdKey, what: u32, room: usize) -> Result<Vec<u8>> {
        let id = &*self.id(key);
        // An Ethernet address has no partition in it.
        let pkey =
            id.place.filter(|it| !it.adapter.is_roce).map_or(PKey::new(0), |it| it.route.pkey);
        let ends = match what {
            query::PATH if room < 8 => return Err(no_room()),
            query::PATH => return Ok(paths(id, room)),
            query::ADDRESSES | query::GIDS if room < response::Addresses::SHORTEST => {
                return Err(no_room());
            }
            query::ADDRESSES => [id.local, id.peer.or(id.port.and(id.local).map(blank))],
            query::GIDS => {
                [id.local, id.peer.or(id.local.map(blank))].map(|end| Some(as_gid(id, end, pkey)))
            }
            _ => return Err(refusal!(NOSYS, "{what} is nothing that can be asked of an ID")),
        };
        let mut response = response::Addresses::of(ends);
        if let Some(Place { adapter, .. }) = id.place {
            (response.node_guid, response.port_num) = (adapter.guid, adapter.port);
            (response.pkey, response.device_index) =
                (pkey, adapter.device_index.unwrap_or(response::UNKNOWN_DEVICE_INDEX));
        }
        Ok(response.as_bytes().to_vec())
    }

    pub(super) fn query_route(&mut self, key: IdKey) -> Vec<u8> {
        let id = &*self.id(key);
        let mut response = response::Route::new_zeroed();
        let ends = [id.local, id.peer.or(id.port.and(id.local).map(blank))];
        for (field, end) in response.ends.iter_mut().zip(ends) {
            fill(field, &end.map(Address::to_bytes).unwrap_or_default());
        }
        if let Some(Place { adapter, route, .. }) = id.place {
            (response.node_guid, response.port_num) = (adapter.guid, adapter.port);
            response.device_index = adapter.device_index.unwrap_or(response::UNKNOWN_DEVICE_INDEX);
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
        let place = id.placed()?;
        let at = self
            .host
            .locate(place.adapter.key, &place.route)
            .ok_or_else(|| refusal!(NOENT, "the port no longer has the ID's address"))?;
        let mut attr = QpAttr::new_zeroed();
        (attr.qp_state, attr.mask) = (state, mask::STATE);
        let negotiated = match id.cid.filter(|_| !id.is_datagram()) {
            None => None,
            Some(cid) => {
                let stage = match state {
                    qp_state::INIT => QpStage::Init,
                    qp_state::RTR => QpStage::ReadyToReceive,
                    qp_state::RTS => QpStage::ReadyToSend,
                    _ => {
                        return Err(refusal!(
                            INVAL,
                            "qp_state is {state}, and must be INIT, RTR or RTS"
                        ));
                    }
                };
                use State::*;
                let manager = self.host.manager(place.adapter.key).1;
                let is_live = matches!(
                    manager.state(cid),
                    Ok(ReqSent | ReqReceived | RepSent | RepReceived | Established)
                );
                Some(manager.qp_attrs(cid, stage).ok().filter(|_| is_live).ok_or_else(|| {
                    refusal!(INVAL, "the connection has not come that far, or has ended")
                })?)
            }
        };
        if negotiated.is_none_or(|attrs| attrs.stage == QpStage::Init) {
            (attr.pkey_index, attr.port_num) = (at.pkey_index, place.adapter.port);
            attr.mask |= mask::PKEY_INDEX | mask::PORT;
        }
        match negotiated {
            Some(attrs) => self.fill_negotiated(&id, place, &attrs, &mut attr),
            None if id.is_datagram() => {
                attr.qkey = self.id(key).qkey.get_or_insert(QKey::RDMA_CM).get();
                attr.mask |= mask::QKEY;
            }
            None => attr.mask |= mask::ACCESS_FLAGS,
        }
        Ok(attr.as_bytes().to_vec())
    }

    fn fill_negotiated(&mut self, id: &Id, place: Place, attrs: &QpAttrs, attr: &mut QpAttr) {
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
            ah_attr, AV = attrs.path.map(|path| self.address_vector(place, &path));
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

    pub(super) fn address_vector(
        &mut self,
        Place { adapter, route, .. }: Place,
        path: &Path,
    ) -> AhAttr {
        let at = self.host.locate(adapter.key, &route).unwrap_or_default();
        let mut vector = AhAttr::new_zeroed();
        (vector.port_num, vector.src_path_bits) = (adapter.port, at.src_path_bits);
        (vector.dlid, vector.sl) = (path.remote_lid().get(), path.service_level().get());
        vector.static_rate = path.packet_rate().get();
        if adapter.is_roce || path.hop_limit() > 0 {
            (vector.is_global, vector.dgid, vector.sgid_index) =
                (1, path.remote_gid(), at.sgid_index);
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
fn as_gid(id: &Id, end: Option<Address>, pkey: PKey) -> Address {
    if let Some(address @ Address::Ib(_)) = end {
        return address;
    }
    let gid = match (end, id.place.map(|place| place.route)) {
        (Some(end), _) if id.place.is_some_and(|place| place.adapter.is_roce) => end.host().into(),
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
