//! What is read back from a manager.

use core::ffi::{c_char, c_int, c_void};
use core::fmt::Write;

use rdma_cep::mad::{FlowLabel, QpType};

use crate::error::{self, Error, RCEP_ERR_IO};
use crate::handle::{enter, rcep_manager};
use crate::pointers::{Growable, NULL, Output};
use crate::text::Text;
use crate::types::{RCEP_QP_RC, RCEP_QP_UC, RCEP_QP_XRC, rcep_address, rcep_cid, rcep_route};
use crate::wording;

/// The longest private data that `rcep_get_pdata` gives.
#[allow(dead_code, reason = "it is for the header")]
pub const RCEP_MAX_PDATA: usize = 224;
const _: () = assert!(RCEP_MAX_PDATA == rdma_cep::mad::Kind::Rtu.pdata_len());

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
    /// One of `RCEP_QP_`.
    pub qp_type: u16,
    /// The UDP source port that Linux would give the data on RoCEv2, if there is a flow label.
    pub udp_sport: u16,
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
        let qp_type = match flat.qp_type {
            QpType::Uc => RCEP_QP_UC,
            QpType::Xrc => RCEP_QP_XRC,
            _ => RCEP_QP_RC,
        };
        let (qp_type, udp_sport) = (qp_type.into(), FlowLabel::masked(flat.flow_label).udp_port());
        macro_rules! with {
            ($($field:ident)*) => { rcep_qp_attrs { dgid: flat.dgid.octets(), qp_type, udp_sport, $($field: flat.$field,)* } };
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

/// Gives what `rcep_set_user` has kept with a cid. It is null if nothing was, or if the cid is wrong.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_get_user(manager: *mut rcep_manager, cid: rcep_cid) -> *mut c_void {
    let get = |it: &mut rcep_manager| {
        let cid = it.cid(cid).ok()?;
        it.manager().user_data(cid).ok()
    };
    // SAFETY: as the header demands.
    core::ptr::with_exposed_provenance_mut(unsafe { manager.as_mut() }.and_then(get).unwrap_or(0))
}

/// The room that any counter's name needs, with its final zero.
pub const RCEP_MAX_COUNTER_NAME: usize = 48;

/// Gives 1, and the name and the value of a counter, or 0 if `index` is past the last. Count up from 0,
/// and go by the names, which docs/counters.md explains. `size` is at least `RCEP_MAX_COUNTER_NAME`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_get_counter(
    manager: *mut rcep_manager,
    index: usize,
    name: *mut c_char,
    size: usize,
    value: *mut u64,
) -> c_int {
    let give = |it: &mut rcep_manager, name: Output, value: Output| {
        let counters = it.counters();
        let Some((counter, count)) = counters.iter().nth(index) else { return Ok(0) };
        let mut text = [0; RCEP_MAX_COUNTER_NAME];
        let _ = write!(Text::over(&mut text), "{counter}");
        name.put_bytes(&text).and(value.put_bytes(&count.to_ne_bytes())).and(Ok(1))
    };
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            give(it, Output::new(name, size, RCEP_MAX_COUNTER_NAME)?, Output::new(value, 8, 8)?)
        })
    }
}

/// The release that this header belongs to, as 10,000 times its first number, 100 times its second, and
/// its third.
pub const RCEP_VERSION: u32 = 100;

/// The `RCEP_VERSION` of the library that is in use.
#[unsafe(no_mangle)]
pub extern "C" fn rcep_version() -> u32 {
    RCEP_VERSION
}

/// Writes the cause and the remedy of the manager's last failure into `text`, and gives `text`. With a
/// null manager, on Linux, that is this thread's last failure to make one, or its last `RCEP_ERR_IO`.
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
    #[cfg(feature = "linux")]
    let error = error.or_else(|| Some(error::LAST_ERROR.get()));
    let _ = match error.unwrap_or(Error::Code(RCEP_ERR_IO)) {
        #[cfg(feature = "linux")]
        Error::Code(RCEP_ERR_IO) => error::LAST_IO_ERROR.with_borrow(|why| output.write_bytes(why)),
        Error::Code(code) => output.write_bytes(error::text(code).to_bytes()),
        Error::Call(error) => wording::write(&mut output, error),
        Error::Range(field, error) => write!(output, "{}: {error}", field.name()),
    };
    text
}
