//! `ibv_modify_qp`: which changes are allowed, and which attributes they give.

use rdma_cep::Qpn;
use rdma_cep::mad::{
    FlowLabel, Mtu, PKey, Path, Psn, QKey, RetryCount, RnrTimer, ServiceLevel, TimeExponent,
};
use rdma_qp::{Attributes, Qp, Service, State};

use super::description::{Description, Limit};
use super::layouts::{AddressVector, ModifyQp};
use crate::refusal::{Result, refusal, require};
use crate::ucma::abi::response::mask::*;

/// What follows `IBV_QP_` in the name of each bit of a mask.
const MASK_NAMES: [&str; 21] = [
    "STATE",
    "CUR_STATE",
    "EN_SQD_ASYNC_NOTIFY",
    "ACCESS_FLAGS",
    "PKEY_INDEX",
    "PORT",
    "QKEY",
    "AV",
    "PATH_MTU",
    "TIMEOUT",
    "RETRY_CNT",
    "RNR_RETRY",
    "RQ_PSN",
    "MAX_QP_RD_ATOMIC",
    "ALT_PATH",
    "MIN_RNR_TIMER",
    "SQ_PSN",
    "MAX_DEST_RD_ATOMIC",
    "PATH_MIG_STATE",
    "CAP",
    "DEST_QPN",
];

fn names_of(mask: u32) -> String {
    let name = |bit: usize| {
        MASK_NAMES.get(bit).map_or(format!("bit {bit}"), |name| format!("IBV_QP_{name}"))
    };
    (0..32).filter(|bit| mask >> bit & 1 != 0).map(name).collect::<Vec<_>>().join(" | ")
}

/// What follows `IBV_QPS_` in a state's name.
pub fn state_name(state: State) -> &'static str {
    match state {
        State::Reset => "RESET",
        State::Init => "INIT",
        State::ReadyToReceive => "RTR",
        State::ReadyToSend => "RTS",
        State::SendQueueDrain => "SQD",
        State::Error => "ERR",
    }
}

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
    let (port, index, len) = (vector.port, usize::from(vector.sgid_index), device.gid_table_len());
    require!(port == 1, "ah_attr.port_num is {port}, and the device has only port 1");
    require!(
        vector.is_global != 0,
        "ah_attr.is_global is 0, and RoCE has no LIDs: set it to 1, and give the GRH its dgid and sgid_index"
    );
    require!(
        index < len,
        "ah_attr.grh.sgid_index is {index}, and the port's table has {len} entries"
    );
    let local = device.gids.get(index).copied().flatten().ok_or_else(|| {
        refusal!(
            NODATA,
            "ah_attr.grh.sgid_index is {index}, which is an empty entry: see `ibv_devinfo -v`"
        )
    })?;
    require!(
        local.ip().is_ipv4() == vector.dgid.ip().is_ipv4(),
        "ah_attr.grh.dgid is {}, and sgid_index names {}: both must be of one IP version",
        vector.dgid.ip(),
        local.ip()
    );
    Ok(*Path::default()
        .set_local_gid(local)
        .set_remote_gid(vector.dgid)
        .set_traffic_class(vector.traffic_class)
        .set_flow_label(FlowLabel::masked(vector.flow_label))
        .set_service_level(ServiceLevel::masked(vector.sl))
        .set_hop_limit(vector.hop_limit))
}

/// What a change comes to.
pub(super) struct Change {
    pub(super) state: State,
    /// All the attributes, as the program reads them back.
    pub(super) given: ModifyQp,
    pub(super) attributes: Attributes,
}

/// The state that `command` leads to, if its mask suits the move.
fn next_state(qp: &Qp, command: &ModifyQp) -> Result<State> {
    let (mask, from) = (command.mask, qp.state());
    let named = |bit, field, number| match STATES.into_iter().find(|it| *it as u8 == number) {
        _ if mask & bit == 0 => Ok(from),
        Some(state) => Ok(state),
        None => {
            Err(refusal!(INVAL, "{field} is {number}, which is no state that a program can give"))
        }
    };
    let to = named(STATE, "qp_state", command.state)?;
    named(CUR_STATE, "cur_qp_state", command.current_state)?;
    let (old, new) = (state_name(from), state_name(to));
    let rule = rule(from, to).ok_or_else(|| {
        refusal!(INVAL, "qp_state is {new}, and the QP is in {old}: a QP goes from RESET through INIT and RTR to RTS")
    })?;
    let [required, allowed] = rule.map(|bits| bits & attributes_of(qp.service()));
    let (missing, stray) = (required & !mask, mask & !(STATE | required | allowed));
    require!(
        missing == 0,
        "the mask lacks {}, which the move from {old} to {new} needs",
        names_of(missing)
    );
    require!(
        stray == 0,
        "the mask has {}, which this type of QP does not take from {old} to {new}",
        names_of(stray)
    );
    Ok(to)
}

/// Checks `command`, for a QP that has been `given` its attributes so far.
pub(super) fn change(
    device: &Description,
    qp: &Qp,
    mut given: ModifyQp,
    command: &ModifyQp,
    is_exact: bool,
) -> Result<Change> {
    let (state, mask) = (next_state(qp, command)?, command.mask);
    macro_rules! take {
        ($($bit:ident: $($field:ident)+;)*) => {$(if mask & $bit != 0 { $(given.$field = command.$field;)+ })*};
    }
    take! {
        ACCESS_FLAGS: access; PKEY_INDEX: pkey_index; PORT: port; QKEY: qkey; AV: vector; PATH_MTU: path_mtu;
        TIMEOUT: timeout; RETRY_CNT: retry_cnt; RNR_RETRY: rnr_retry; RQ_PSN: rq_psn; SQ_PSN: sq_psn;
        MAX_QP_RD_ATOMIC: max_rd_atomic; MAX_DEST_RD_ATOMIC: max_dest_rd_atomic; MIN_RNR_TIMER: min_rnr_timer;
        ALT_PATH: alternate alt_pkey_index alt_port alt_timeout; PATH_MIG_STATE: migration_state; DEST_QPN: dest_qp_num;
    }
    device.limits.check("max_rd_atomic", given.max_rd_atomic, Limit::ReadsAsked)?;
    device.limits.check("max_dest_rd_atomic", given.max_dest_rd_atomic, Limit::ReadsAnswered)?;
    // Adapters keep a power of two of places for READs and atomics.
    for depth in [&mut given.max_rd_atomic, &mut given.max_dest_rd_atomic] {
        if *depth > 0 && !is_exact {
            *depth = depth.next_power_of_two();
        }
    }
    given.rq_psn = Psn::masked(given.rq_psn).get();
    given.sq_psn = Psn::masked(given.sq_psn).get();
    let path_mtu = Mtu::masked(given.path_mtu);
    require!(
        mask & PORT == 0 || given.port == 1,
        "port_num is {}, and the device has only port 1",
        given.port
    );
    require!(
        path_mtu.bytes().is_some(),
        "path_mtu is {}, and must be one of enum ibv_mtu",
        given.path_mtu
    );
    let timeout = TimeExponent::new(given.timeout)
        .map_err(|_| refusal!(INVAL, "timeout is {}, and must be below 32", given.timeout))?;
    let attributes = Attributes {
        path: if mask & AV == 0 { qp.attributes().path } else { path_of(device, &given.vector)? },
        path_mtu: if qp.service() == Service::Ud { device.mtu } else { path_mtu },
        pkey: PKey::DEFAULT,
        qkey: QKey::new(given.qkey),
        dest_qp_num: Qpn::masked(given.dest_qp_num),
        rq_psn: Psn::masked(given.rq_psn),
        sq_psn: Psn::masked(given.sq_psn),
        max_rd_atomic: given.max_rd_atomic,
        max_dest_rd_atomic: given.max_dest_rd_atomic,
        min_rnr_timer: RnrTimer::masked(given.min_rnr_timer),
        timeout,
        retry_cnt: RetryCount::masked(given.retry_cnt),
        rnr_retry: RetryCount::masked(given.rnr_retry),
    };
    Ok(Change { state, given, attributes })
}
