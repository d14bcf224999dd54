//! `MODIFY_QP`: which changes are allowed, and what they do.

use rdma_cep::Qpn;
use rdma_cep::mad::{
    FlowLabel, Mtu, PKey, Path, Psn, QKey, RetryCount, RnrTimer, ServiceLevel, TimeExponent,
};
use rdma_qp::{Attributes, Service, State};
use rustix::io::{Errno, Result};

use super::abi::{AddressVector, MAX_READS, ModifyQp, event, require};
use super::lending::Lending;
use super::queue_pair::QueuePair;
use super::{Description, Network};
use crate::ucma::abi::response::mask::*;

const STATES: [State; 6] = [
    State::Reset,
    State::Init,
    State::ReadyToReceive,
    State::ReadyToSend,
    State::SendQueueDrain,
    State::Error,
];

/// The attributes that a QP of this service has at all.
fn attributes_of(service: Service) -> u32 {
    let all = STATE | CUR_STATE | EN_SQD_ASYNC_NOTIFY | PKEY_INDEX | PORT | SQ_PSN;
    let connected =
        all | ACCESS_FLAGS | AV | PATH_MTU | DEST_QPN | RQ_PSN | ALT_PATH | PATH_MIG_STATE;
    match service {
        Service::Ud => all | QKEY,
        Service::Uc => connected,
        Service::Rc => {
            connected
                | TIMEOUT
                | RETRY_CNT
                | RNR_RETRY
                | MAX_QP_RD_ATOMIC
                | MAX_DEST_RD_ATOMIC
                | MIN_RNR_TIMER
        }
    }
}

/// The attributes that a change requires, and those that it allows beside them.
fn rule(from: State, to: State) -> Option<[u32; 2]> {
    use State::*;
    let at_first = PKEY_INDEX | PORT | QKEY | ACCESS_FLAGS;
    let of_requester = TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC;
    let at_any_time = QKEY | ACCESS_FLAGS | ALT_PATH | PATH_MIG_STATE | MIN_RNR_TIMER;
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => [0, 0],
        (Reset, Init) => [at_first, 0],
        (Init, Init) => [0, at_first],
        (Init, ReadyToReceive) => [
            AV | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
            PKEY_INDEX | QKEY | ACCESS_FLAGS | ALT_PATH,
        ],
        (ReadyToReceive, ReadyToSend) => [SQ_PSN | of_requester, CUR_STATE | at_any_time],
        (ReadyToSend | SendQueueDrain, ReadyToSend) => [0, CUR_STATE | at_any_time],
        (ReadyToSend, SendQueueDrain) => [0, EN_SQD_ASYNC_NOTIFY],
        (SendQueueDrain, SendQueueDrain) => {
            [0, at_first | at_any_time | of_requester | AV | MAX_DEST_RD_ATOMIC]
        }
        _ => return None,
    })
}

/// On RoCE an address needs a global route, between two GIDs of one IP version.
pub(super) fn path_of(device: &Description, vector: &AddressVector) -> Result<Path> {
    require(
        vector.port == 1
            && vector.is_global != 0
            && usize::from(vector.sgid_index) < device.gid_table_len(),
    )?;
    let local = *device.gids.get(usize::from(vector.sgid_index)).ok_or(Errno::NODATA)?;
    require(local.ip().is_ipv4() == vector.dgid.ip().is_ipv4())?;
    Ok(*Path::default()
        .set_local_gid(local)
        .set_remote_gid(vector.dgid)
        .set_traffic_class(vector.traffic_class)
        .set_flow_label(FlowLabel::masked(vector.flow_label))
        .set_service_level(ServiceLevel::masked(vector.sl))
        .set_hop_limit(vector.hop_limit))
}

/// Soft-RoCE keeps a power of two of places for READs and atomics.
fn read_depth(asked: u8) -> Result<u8> {
    require(asked <= MAX_READS).map(|()| if asked == 0 { 0 } else { asked.next_power_of_two() })
}

impl QueuePair {
    /// A change that is refused changes nothing.
    pub(super) fn modify(
        &mut self,
        device: &Description,
        command: &ModifyQp,
        network: &mut impl Network,
    ) -> Result<()> {
        let (mask, from) = (command.mask, self.qp.state());
        let named = |bit, number| {
            if mask & bit == 0 {
                Ok(from)
            } else {
                STATES.into_iter().find(|it| *it as u8 == number).ok_or(Errno::INVAL)
            }
        };
        let to = named(STATE, command.state)?;
        let [required, allowed] =
            rule(from, to).ok_or(Errno::INVAL)?.map(|bits| bits & attributes_of(self.qp.service()));
        require(mask & required == required && mask & !(STATE | required | allowed) == 0)?;
        named(CUR_STATE, command.current_state)?;

        let mut given = self.given;
        macro_rules! take {
            ($($bit:ident: $($field:ident)+;)*) => {$(if mask & $bit != 0 { $(given.$field = command.$field;)+ })*};
        }
        take! {
            ACCESS_FLAGS: access; PKEY_INDEX: pkey_index; PORT: port; QKEY: qkey; AV: vector; PATH_MTU: path_mtu;
            TIMEOUT: timeout; RETRY_CNT: retry_cnt; RNR_RETRY: rnr_retry; RQ_PSN: rq_psn; SQ_PSN: sq_psn;
            MAX_QP_RD_ATOMIC: max_rd_atomic; MAX_DEST_RD_ATOMIC: max_dest_rd_atomic; MIN_RNR_TIMER: min_rnr_timer;
            ALT_PATH: alternate alt_pkey_index alt_port alt_timeout; PATH_MIG_STATE: migration_state; DEST_QPN: dest_qp_num;
        }
        (given.max_rd_atomic, given.max_dest_rd_atomic) =
            (read_depth(given.max_rd_atomic)?, read_depth(given.max_dest_rd_atomic)?);
        (given.rq_psn, given.sq_psn) =
            (Psn::masked(given.rq_psn).get(), Psn::masked(given.sq_psn).get());
        let path_mtu = Mtu::masked(given.path_mtu);
        require((mask & PORT == 0 || given.port == 1) && path_mtu.bytes().is_some())?;
        let attributes = Attributes {
            path: if mask & AV == 0 {
                self.qp.attributes().path
            } else {
                path_of(device, &given.vector)?
            },
            path_mtu: if self.qp.service() == Service::Ud { device.mtu } else { path_mtu },
            pkey: PKey::DEFAULT,
            qkey: QKey::new(given.qkey),
            dest_qp_num: Qpn::masked(given.dest_qp_num),
            rq_psn: Psn::masked(given.rq_psn),
            sq_psn: Psn::masked(given.sq_psn),
            max_rd_atomic: given.max_rd_atomic,
            max_dest_rd_atomic: given.max_dest_rd_atomic,
            min_rnr_timer: RnrTimer::masked(given.min_rnr_timer),
            timeout: TimeExponent::new(given.timeout).or(Err(Errno::INVAL))?,
            retry_cnt: RetryCount::masked(given.retry_cnt),
            rnr_retry: RetryCount::masked(given.rnr_retry),
        };

        (*self.qp.attributes_mut(), self.given, self.queues.access) =
            (attributes, given, given.access);
        self.queues.flushes_left = self.sizes.receive_wr;
        self.qp.set_state(to, &mut Lending { queues: &mut self.queues, network });
        if to != from {
            self.owed_event = (mask & EN_SQD_ASYNC_NOTIFY != 0 && command.tells_drained != 0)
                .then_some(event::SQ_DRAINED);
        }
        if to == State::Reset {
            let queues = &mut self.queues;
            queues.sends.release(queues.sends.posted());
            queues.sends_taken = 0;
            let receives = &mut *queues.receives.ring.borrow_mut();
            receives.release(if queues.receives.is_shared() { 0 } else { receives.posted() });
        }
        Ok(())
    }
}
