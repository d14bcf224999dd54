//! Packets and time, in and out of a bare manager.

use core::ffi::{c_int, c_void};

use rdma_cep::Instant;
use rdma_cep::mad::Route;
use rdma_cep::mad::roce::{self, Packet};

use crate::error::{Error, Result};
use crate::handle::{enter, guarded, rcep_manager};
use crate::pointers::{self, Growable, Output};
use crate::types::rcep_route;

/// The size of a MAD.
pub const RCEP_MAD_LEN: usize = 256;
/// The size of the longest packet, which is one over IPv6.
pub const RCEP_MAX_PACKET: usize = 328;

impl rcep_manager {
    pub(crate) fn take(&mut self, now: u64, route: &mut Route, mad: &[u8]) -> Result<c_int> {
        let now = self.check_room().and(Ok(self.time(now)))?;
        route.max_mtu = self.max_mtu;
        self.manager().handle_mad(now, route, mad);
        Ok(0)
    }
}

/// Takes an IPv4 or IPv6 packet that is addressed to us, from its IP header on, and checks its ICRC.
/// One that is not for the CM gives `RCEP_ERR_NOT_CM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_handle_packet(
    manager: *mut rcep_manager,
    now: u64,
    packet: *const c_void,
    len: usize,
) -> c_int {
    let take = |it: &mut rcep_manager, bytes| {
        let packet = Packet::receive(bytes)?;
        it.take(now, &mut packet.route(), packet.frame().mad())
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| take(it, pointers::input(packet.cast(), len)?)) }
}

/// Takes a MAD whose packet you have already checked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_handle_mad(
    manager: *mut rcep_manager,
    now: u64,
    route: *const rcep_route,
    mad: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            it.take(now, &mut pointers::read(route)?.to_route()?, pointers::input(mad.cast(), len)?)
        })
    }
}

/// Gives the next RoCEv2 packet to send, from its IP header to its ICRC, and its length, or 0 if there
/// is none. `size` is at least `RCEP_MAX_PACKET`. Take them all soon. A call's own packet is never
/// lost, but while any are left waiting, repeats and new requests may be dropped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_poll_packet(
    manager: *mut rcep_manager,
    packet: *mut c_void,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, output: Output| {
        it.manager().poll_transmit().as_ref().map_or(Ok(0), |datagram| put_packet(datagram, output))
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| give(it, Output::new(packet, size, RCEP_MAX_PACKET)?)) }
}

/// Framing has a stack frame of its own, which firmware then does not pay for while a message is composed.
#[inline(never)]
fn put_packet(datagram: &rdma_cep::mad::Datagram, output: Output) -> Result<c_int> {
    output.put_bytes(datagram.packet().as_ref().map_err(|error| *error)?.as_bytes())
}

/// The same, as a MAD and its route. It gives `RCEP_MAD_LEN`, or 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_poll_mad(
    manager: *mut rcep_manager,
    route: *mut rcep_route,
    route_size: usize,
    mad: *mut c_void,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, route: Output, mad: Output| {
        let Some(datagram) = it.manager().poll_transmit() else { return Ok(0) };
        route.put(&rcep_route::of(datagram.route(), route_size));
        mad.put_bytes(datagram.mad())
    };
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            give(
                it,
                Output::new(route, route_size, rcep_route::LEAST)?,
                Output::new(mad, size, RCEP_MAD_LEN)?,
            )
        })
    }
}

/// Completes a whole IP packet of your data path, which ends with four bytes of room for its ICRC. It
/// writes that and the checksums. Any packet that is not RoCEv2 is left alone, and gives `RCEP_ERR_NOT_CM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_seal_data(packet: *mut c_void, len: usize) -> c_int {
    // SAFETY: as the header demands.
    let seal = || Ok(roce::seal(unsafe { pointers::changeable(packet.cast(), len) }?).map(|()| 0)?);
    guarded(seal).unwrap_or_else(Error::code)
}

/// Checks the ICRC of a whole IP packet for any QP, and gives where in it the BTH begins. It fails with
/// `RCEP_ERR_BAD_ICRC`, or for a packet that is not RoCEv2 with `RCEP_ERR_NOT_CM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_check_data(packet: *const c_void, len: usize) -> c_int {
    let check = || {
        // SAFETY: as the header demands.
        let packet = unsafe { pointers::input(packet.cast(), len) }?;
        let (_, data) = roce::receive_data(packet)?;
        Ok((data.as_bytes().as_ptr().addr() - packet.as_ptr().addr()) as c_int)
    };
    guarded(check).unwrap_or_else(Error::code)
}

/// Serves some of the timers that are due. Give it the packets that came before `now` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_handle_timeout(manager: *mut rcep_manager, now: u64) -> c_int {
    let serve = |it: &mut rcep_manager| {
        let now = it.time(now);
        it.manager().handle_timeout(now);
        Ok(0)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, serve) }
}

/// When to call `rcep_handle_timeout`, or UINT64_MAX if no timer runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_next_deadline(manager: *mut rcep_manager) -> u64 {
    // SAFETY: as the header demands.
    let due = unsafe { manager.as_mut() }.and_then(|it| it.manager().poll_timeout());
    due.map_or(u64::MAX, |due| due.duration_since(Instant::ORIGIN).as_nanos() as u64)
}
