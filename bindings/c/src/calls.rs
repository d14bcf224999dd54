//! Listening, connecting and ending. On an endpoint, `now` is ignored.

use core::ffi::{c_int, c_void};
use core::net::SocketAddr;

use rdma_cep::mad::sa::PathRecord;
use rdma_cep::mad::{RejectReason, ServiceId, TimeExponent};
use rdma_cep::{CallError, Cid, Instant, ListenParams, Manager, RejectParams, State, Target};

use crate::error::{Error, Field, RCEP_ERR_NO_ROOM, Result};
use crate::handle::{Inner, enter, rcep_manager};
use crate::pointers::{self, NULL};
use crate::types::{Params, rcep_address, rcep_cid, rcep_params};

impl rcep_manager {
    pub(crate) fn listen(
        &mut self,
        cid: Option<&mut rcep_cid>,
        listen: impl FnOnce(&mut Manager) -> core::result::Result<Cid, CallError>,
    ) -> Result<c_int> {
        let spare = self.spare_listeners.checked_sub(1).ok_or(Error::Code(RCEP_ERR_NO_ROOM))?;
        let cid = self.check_room().and(cid.ok_or(NULL))?;
        (*cid, self.spare_listeners) = (listen(self.manager())?.to_bits(), spare);
        Ok(0)
    }

    /// Fails if an endpoint's transport lacks the address.
    pub(crate) fn local(&self, address: rcep_address) -> Result<SocketAddr> {
        let address = SocketAddr::from(address);
        #[cfg(feature = "linux")]
        if let Inner::Endpoint(driver) = &self.inner {
            driver.check_local(address.ip())?;
        }
        Ok(address)
    }

    pub(crate) fn target(&mut self, local: rcep_address, peer: rcep_address) -> Result<Target> {
        match &mut self.inner {
            Inner::Bare(manager) => {
                Ok(manager.target(local.into(), peer.into())?.max_mtu(self.max_mtu))
            }
            #[cfg(feature = "linux")]
            Inner::Endpoint(driver) => Ok(driver.target(local.port, peer.into())?),
        }
    }

    fn connect(
        &mut self,
        now: u64,
        target: &Target,
        params: &Params<'_>,
        cid: Option<&mut rcep_cid>,
    ) -> Result<c_int> {
        let (now, cid) = (self.time(now), self.check_room().and(cid.ok_or(NULL))?);
        *cid = self.manager().connect(now, target, &params.connect()?)?.to_bits();
        Ok(0)
    }

    pub(crate) fn call(
        &mut self,
        now: u64,
        cid: rcep_cid,
        call: impl FnOnce(&mut Manager, Instant, Cid) -> core::result::Result<(), CallError>,
    ) -> Result<c_int> {
        let (now, cid) = (self.time(now), self.cid(cid)?);
        self.check_room()?;
        Ok(call(self.manager(), now, cid).map(|()| 0)?)
    }
}

/// Listens on an address, which may be a wildcard, and its port. Port 0 takes a free port, which
/// `rcep_get_addresses` tells. Each request brings an `RCEP_EVENT_REQUEST`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_listen(
    manager: *mut rcep_manager,
    address: rcep_address,
    cid: *mut rcep_cid,
) -> c_int {
    let listen = |it: &mut rcep_manager, cid| {
        let address = it.local(address)?;
        it.listen(cid, |manager| manager.listen_at(address))
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| listen(it, cid.as_mut())) }
}

/// Listens on a bare service ID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_listen_service(
    manager: *mut rcep_manager,
    service_id: u64,
    cid: *mut rcep_cid,
) -> c_int {
    let params = ListenParams::new(ServiceId::new(service_id));
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| it.listen(cid.as_mut(), |manager| manager.listen(&params))) }
}

/// Sends a REQ from `local`, whose port may be any, or 0 for an ephemeral one, to `peer`.
/// `RCEP_EVENT_REPLY` or `RCEP_EVENT_ENDED` follows. An endpoint finds its own address, and uses only
/// the port of `local`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_connect(
    manager: *mut rcep_manager,
    now: u64,
    local: rcep_address,
    peer: rcep_address,
    params: *const rcep_params,
    cid: *mut rcep_cid,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            let target = it.target(local, peer)?;
            it.connect(now, &target, &Params::read(params)?, cid.as_mut())
        })
    }
}

/// Sends a REQ for a bare service ID along the 64 bytes of a PathRecord. One with the permissive LID or
/// none is a RoCEv2 path, and any other an InfiniBand path.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_connect_path(
    manager: *mut rcep_manager,
    now: u64,
    path_record: *const u8,
    service_id: u64,
    params: *const rcep_params,
    cid: *mut rcep_cid,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            let record =
                PathRecord::from_bytes(path_record.cast::<[u8; 64]>().as_ref().ok_or(NULL)?);
            let mtu = it.max_mtu.into_iter().fold(record.mtu(), Ord::min);
            let target = Target::path(record, ServiceId::new(service_id)).max_mtu(Some(mtu));
            it.connect(now, &target, &Params::read(params)?, cid.as_mut())
        })
    }
}

/// Accepts a request. The peer may send data as soon as it has the REP, so ready the QP first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_accept(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
    params: *const rcep_params,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            let given = Params::read(params)?;
            let params = given.accept()?;
            it.call(now, cid, |manager, now, cid| manager.accept(now, cid, &params))
        })
    }
}

/// Confirms a reply with an RTU, once the QP is ready. The connection is then up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_confirm(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| it.call(now, cid, |manager, now, cid| manager.confirm(now, cid, &[])))
    }
}

/// Sends an MRA at once: the answer to the peer's request or reply may take 4.096 us times two to the
/// power `service_timeout`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_delay(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
    service_timeout: u8,
) -> c_int {
    let delay = |it: &mut rcep_manager| {
        let time = Field::service_timeout.fits(TimeExponent::new(service_timeout))?;
        it.call(now, cid, |manager, now, cid| manager.delay(now, cid, time, &[]))
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, delay) }
}

/// Says that data has arrived on an accepted connection, whose RTU may be lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_notify_established(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| it.call(now, cid, Manager::notify_established)) }
}

/// Refuses a request or a reply, with up to 148 bytes of private data, or withdraws our own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_reject(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
    pdata: *const c_void,
    pdata_len: usize,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe { rcep_reject_with(manager, now, cid, RejectReason::CONSUMER.get(), pdata, pdata_len) }
}

/// The same, with another `reason` than 28, such as 1 when no QP is free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_reject_with(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
    reason: u16,
    pdata: *const c_void,
    pdata_len: usize,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            let params = RejectParams::new().reason(RejectReason::masked(reason));
            let params = params.pdata(pointers::input(pdata.cast(), pdata_len)?);
            it.call(now, cid, |manager, now, cid| manager.reject(now, cid, &params))
        })
    }
}

/// Sends a DREQ, or answers the peer's. `RCEP_EVENT_ENDED` follows, unless it has come.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_disconnect(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            it.call(now, cid, |manager, now, cid| manager.disconnect(now, cid, &[]))
        })
    }
}

/// Keeps a pointer of yours with a cid, for `rcep_get_user`. The library never follows it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_set_user(
    manager: *mut rcep_manager,
    cid: rcep_cid,
    user: *mut c_void,
) -> c_int {
    let keep = |it: &mut rcep_manager| {
        let cid = it.cid(cid)?;
        Ok(it.manager().set_user_data(cid, user.expose_provenance()).map(|()| 0)?)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, keep) }
}

/// Gives up a cid, in any state, and rejects or disconnects whatever is under way. Every cid needs
/// this once, and it never fails for lack of room.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_destroy(
    manager: *mut rcep_manager,
    now: u64,
    cid: rcep_cid,
) -> c_int {
    let destroy = |it: &mut rcep_manager| {
        let (now, cid) = (it.time(now), it.cid(cid)?);
        it.spare_listeners += u32::from(it.manager().state(cid) == Ok(State::Listening));
        Ok(it.manager().destroy(now, cid).map(|()| 0)?)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, destroy) }
}
