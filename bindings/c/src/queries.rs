//! Events, and what is read back by cid.

use core::ffi::{c_char, c_int, c_void};
use core::fmt::Write;

use rdma_cep::{Cid, EventKind, Outcome};

use crate::error::{self, Error, RCEP_ERR_IO};
use crate::handle::{enter, rcep_manager};
use crate::pointers::{Growable, NULL, Output, Text};
use crate::types::{rcep_address, rcep_cid, rcep_route};

/// The longest private data that `rcep_get_pdata` gives.
pub const RCEP_MAX_PDATA: usize = 224;
const _: () = assert!(RCEP_MAX_PDATA == rdma_cep::mad::Kind::Rtu.pdata_len());

/// A request reached a listener. Call `rcep_accept` or `rcep_reject`.
pub const RCEP_EVENT_REQUEST: u32 = 1;
/// The peer accepted. Ready the QP and call `rcep_confirm`, or call `rcep_reject`.
pub const RCEP_EVENT_REPLY: u32 = 2;
/// The connection is up.
pub const RCEP_EVENT_ESTABLISHED: u32 = 3;
/// The final event, of which each connection has exactly one. Call `rcep_destroy`.
pub const RCEP_EVENT_ENDED: u32 = 4;
/// After the end, if the cid is still held: no packet is left, so the QP may be used again.
pub const RCEP_EVENT_TIMEWAIT_EXIT: u32 = 5;

/// One side disconnected.
pub const RCEP_OUTCOME_DISCONNECTED: u32 = 1;
/// The peer's application refused. Its private data can be read.
pub const RCEP_OUTCOME_REJECTED: u32 = 2;
/// The peer's CM refused, as with reason 8 when nothing listens.
pub const RCEP_OUTCOME_REFUSED: u32 = 3;
/// The peer answered none of the retries.
pub const RCEP_OUTCOME_UNREACHABLE: u32 = 4;
/// `timeout_ms` passed.
pub const RCEP_OUTCOME_TIMED_OUT: u32 = 5;
/// We rejected or withdrew.
pub const RCEP_OUTCOME_CANCELLED: u32 = 6;
/// The subnet administrator gave no path.
pub const RCEP_OUTCOME_NO_PATH: u32 = 7;

/// Something happened to a connection. Later releases may add kinds and outcomes.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct rcep_event {
    /// The connection. For a request, it is a new one.
    pub cid: rcep_cid,
    /// The listener that took its request, or 0 if we connected.
    pub listener: rcep_cid,
    /// One of `RCEP_EVENT_`.
    pub kind: u32,
    /// If it ended, one of `RCEP_OUTCOME_`.
    pub outcome: u16,
    /// If the peer's REJ ended it, the reason.
    pub reject_reason: u16,
}

impl Growable for rcep_event {
    const LEAST: usize = 24;
}

fn number_of(outcome: Outcome) -> u32 {
    match outcome {
        Outcome::Disconnected => RCEP_OUTCOME_DISCONNECTED,
        Outcome::Rejected => RCEP_OUTCOME_REJECTED,
        Outcome::Refused(_) => RCEP_OUTCOME_REFUSED,
        Outcome::TimedOut => RCEP_OUTCOME_TIMED_OUT,
        Outcome::Cancelled => RCEP_OUTCOME_CANCELLED,
        Outcome::NoPath(_) => RCEP_OUTCOME_NO_PATH,
        _ => RCEP_OUTCOME_UNREACHABLE,
    }
}

/// Gives 1 and the next event, or 0 if there is none. `size` is `sizeof *event`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_poll_event(
    manager: *mut rcep_manager,
    event: *mut rcep_event,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, output: Output| {
        while let Some(event) = it.manager().poll_event() {
            let (kind, outcome) = match event.kind {
                EventKind::Request => (RCEP_EVENT_REQUEST, None),
                EventKind::Reply => (RCEP_EVENT_REPLY, None),
                EventKind::Established => (RCEP_EVENT_ESTABLISHED, None),
                EventKind::Ended(outcome) => (RCEP_EVENT_ENDED, Some(outcome)),
                EventKind::TimewaitExit => (RCEP_EVENT_TIMEWAIT_EXIT, None),
                _ => continue,
            };
            output.put(&rcep_event {
                cid: event.cid.to_bits(),
                listener: event.listener.map_or(0, Cid::to_bits),
                kind,
                outcome: outcome.map_or(0, number_of) as u16,
                reject_reason: outcome.and_then(Outcome::reject_reason).map_or(0, |it| it.get()),
            });
            return Ok(1);
        }
        Ok(0)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| give(it, Output::new(event, size, rcep_event::LEAST)?)) }
}

/// Copies the private data of the peer's newest REQ, REP, REJ or DREQ, and gives its length, or 0 if
/// there is none. It ends in zeros, since the wire does not say how much the peer filled.
/// `RCEP_MAX_PDATA` bytes are always enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_get_pdata(
    manager: *mut rcep_manager,
    cid: rcep_cid,
    pdata: *mut c_void,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, output: Output| {
        let cid = it.cid(cid)?;
        it.manager().get_pdata(cid)?.map_or(Ok(0), |pdata| output.put_bytes(pdata.data()))
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| give(it, Output::new(pdata, size, 0)?)) }
}

/// Gives the addresses of a connection's messages. `size` is `sizeof *route`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_get_route(
    manager: *mut rcep_manager,
    cid: rcep_cid,
    route: *mut rcep_route,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, output: Output| {
        let cid = it.cid(cid)?;
        output.put(&rcep_route::of(&it.manager().route(cid)?, size));
        Ok(0)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| give(it, Output::new(route, size, rcep_route::LEAST)?)) }
}

/// Gives our address and the peer's, with their ports. A listener gives its own twice.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_get_addresses(
    manager: *mut rcep_manager,
    cid: rcep_cid,
    local: *mut rcep_address,
    peer: *mut rcep_address,
) -> c_int {
    let get = |it: &mut rcep_manager| {
        let cid = (!local.is_null() && !peer.is_null()).then(|| it.cid(cid)).ok_or(NULL)??;
        Ok::<_, Error>(it.manager().addresses(cid)?.map(rcep_address::from))
    };
    // SAFETY: as the header demands. The two pointers may be the same.
    unsafe { enter(manager, |it| get(it).map(|ends| [*local, *peer] = ends).and(Ok(0))) }
}

/// What the handshake settles about our QP, named as in `ibv_qp_attr`. What does not apply to its type is 0.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct rcep_qp_attrs {
    /// The peer's QP.
    pub dest_qp_num: u32,
    /// The first PSN to expect.
    pub rq_psn: u32,
    /// The first PSN to send.
    pub sq_psn: u32,
    /// The data's flow label.
    pub flow_label: u32,
    /// Where the data goes: on RoCEv2, the peer's IP address.
    pub dgid: [u8; 16],
    /// The peer's LID, or 0 on RoCE.
    pub dlid: u16,
    /// The partition.
    pub pkey: u16,
    /// The path MTU, in bytes.
    pub path_mtu: u16,
    /// The data's traffic class.
    pub traffic_class: u8,
    /// The data's service level.
    pub sl: u8,
    /// The hop limit. On InfiniBand, 0 means no global route header.
    pub hop_limit: u8,
    /// The code of the static rate.
    pub static_rate: u8,
    /// The reads and atomics to serve at once.
    pub max_dest_rd_atomic: u8,
    /// The reads and atomics to have outstanding.
    pub max_rd_atomic: u8,
    /// The code of the wait that our RNR NAKs ask for.
    pub min_rnr_timer: u8,
    /// The ACK timeout: 4.096 us times two to this power.
    pub timeout: u8,
    /// How often to repeat a packet.
    pub retry_cnt: u8,
    /// How often to repeat after an RNR NAK. 7 is for ever.
    pub rnr_retry: u8,
}

impl Growable for rcep_qp_attrs {
    const LEAST: usize = 48;
}

/// Gives the QP's attributes, from the request or the reply on. `size` is `sizeof *attrs`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_get_qp_attrs(
    manager: *mut rcep_manager,
    cid: rcep_cid,
    attrs: *mut rcep_qp_attrs,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, output: Output| {
        let cid = it.cid(cid)?;
        let flat = it.manager().flat_qp_attrs(cid)?;
        macro_rules! with {
            ($($field:ident)*) => { rcep_qp_attrs { dgid: flat.dgid.octets(), $($field: flat.$field,)* } };
        }
        output.put(&with!(
            dest_qp_num rq_psn sq_psn flow_label dlid pkey path_mtu traffic_class sl hop_limit
            static_rate max_dest_rd_atomic max_rd_atomic min_rnr_timer timeout retry_cnt rnr_retry
        ));
        Ok(0)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| give(it, Output::new(attrs, size, rcep_qp_attrs::LEAST)?)) }
}

/// Writes the cause and the remedy of the manager's last failure into `text`, and gives `text`. With a
/// null manager, that is this thread's last `RCEP_ERR_IO`, as from `rcep_open`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_last_error(
    manager: *const rcep_manager,
    text: *mut c_char,
    size: usize,
) -> *const c_char {
    if text.is_null() || size == 0 {
        return c"".as_ptr();
    }
    // SAFETY: as the header demands.
    let (error, mut output) = unsafe {
        text.write_bytes(0, size);
        (
            manager.as_ref().map(|it| it.last_error),
            Text::over(core::slice::from_raw_parts_mut(text.cast(), size)),
        )
    };
    let _ = match error.unwrap_or(Error::Code(RCEP_ERR_IO)) {
        #[cfg(feature = "linux")]
        Error::Code(RCEP_ERR_IO) => {
            crate::endpoint::LAST_IO_ERROR.with_borrow(|why| output.write_bytes(why))
        }
        Error::Code(code) => output.write_bytes(error::text(code).to_bytes()),
        Error::Call(error) => write!(output, "{error}"),
        Error::Range(error) => write!(output, "{error}"),
    };
    text
}
