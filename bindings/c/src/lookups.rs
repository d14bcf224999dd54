//! Look-ups, which find the QP of a datagram service.

use core::ffi::{c_int, c_void};

use rdma_cep::AnswerParams;
use rdma_cep::mad::{Kind, Mad, QKey, SidrRep, SidrStatus};

use crate::error::{Error, RCEP_ERR_WRONG_STATE};
use crate::handle::{enter, rcep_manager};
use crate::pointers::{self, NULL, Output};
use crate::types::{Params, rcep_address, rcep_cid, rcep_params};

/// The Q_Key of librdmacm's datagram QPs.
#[allow(dead_code, reason = "it is for the header")]
pub const RCEP_RDMA_CM_QKEY: u32 = 0x0123_4567;
const _: () = assert!(RCEP_RDMA_CM_QKEY == QKey::RDMA_CM.get());

/// As `rcep_listen`, for look-ups. Each brings an `RCEP_EVENT_LOOKUP`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_listen_for_lookups(
    manager: *mut rcep_manager,
    address: rcep_address,
    cid: *mut rcep_cid,
) -> c_int {
    let listen = |it: &mut rcep_manager, cid| {
        let address = it.local(address)?;
        it.listen(cid, |manager| manager.listen_for_lookups_at(address))
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| listen(it, cid.as_mut())) }
}

/// Asks which QP serves the port of `peer`. Of `params` it uses the timeout, and up to 180 bytes of
/// private data. `RCEP_EVENT_ENDED` follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_resolve(
    manager: *mut rcep_manager,
    now: u64,
    local: rcep_address,
    peer: rcep_address,
    params: *const rcep_params,
    cid: *mut rcep_cid,
) -> c_int {
    let resolve = |it: &mut rcep_manager, params: Params<'_>, cid: &mut rcep_cid| {
        let (now, target) = (it.time(now), it.check_room().and_then(|()| it.target(local, peer))?);
        *cid = it.manager().resolve(now, &target, &params.resolve())?.to_bits();
        Ok(0)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| resolve(it, Params::read(params)?, cid.as_mut().ok_or(NULL)?)) }
}

/// Answers a look-up with the QP of `params`, its `qkey`, and up to 136 bytes of private data.
/// `RCEP_EVENT_ENDED` follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_answer(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
    params: *const rcep_params,
    qkey: u32,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            let given = Params::read(params)?;
            let params = given.answer()?.qkey(QKey::new(qkey));
            it.call(now, cid, |manager, now, cid| manager.answer(now, cid, &params))
        })
    }
}

/// Refuses a look-up, with up to 136 bytes of private data. `RCEP_EVENT_ENDED` follows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_refuse_lookup(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
    pdata: *const c_void,
    pdata_len: usize,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            let params = AnswerParams::unresolved(SidrStatus::REJECTED);
            let params = params.pdata(pointers::input(pdata.cast(), pdata_len)?);
            it.call(now, cid, |manager, now, cid| manager.answer(now, cid, &params))
        })
    }
}

/// Gives the QP and its key, for a look-up of ours that has ended with `RCEP_OUTCOME_RESOLVED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_get_answer(
    manager: *mut rcep_manager,
    cid: rcep_cid,
    qpn: *mut u32,
    qkey: *mut u32,
) -> c_int {
    let give = |it: &mut rcep_manager, qpn: Output, qkey: Output| {
        let cid = it.cid(cid)?;
        let answer = it.manager().received(cid, Kind::SidrRep)?.and_then(Mad::get::<SidrRep>);
        let answer = answer.filter(|answer| answer.status() == SidrStatus::SUCCESS);
        let answer = answer.ok_or(Error::Code(RCEP_ERR_WRONG_STATE))?;
        qpn.put_bytes(&answer.qpn().get().to_ne_bytes())?;
        qkey.put_bytes(&answer.qkey().get().to_ne_bytes()).and(Ok(0))
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| give(it, Output::new(qpn, 4, 4)?, Output::new(qkey, 4, 4)?)) }
}
