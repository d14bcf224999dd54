//! UDP payloads in and out of a bare manager, for firmware that has an IP stack.

use core::ffi::{c_int, c_void};
use core::net::SocketAddr;

use rdma_cep::mad::roce::{self, Flow, Frame, Packet};
use rdma_cep::mad::{FlowLabel, Route};

use crate::error::{RCEP_ERR_NOT_CM, Result};
use crate::handle::{enter, guarded, rcep_manager};
use crate::pointers::{self, Growable, Output};
use crate::types::{rcep_address, rcep_route};

/// The UDP port of RoCEv2.
#[allow(dead_code, reason = "it is for the header")]
pub const RCEP_UDP_PORT: u16 = 4791;
/// The size of the UDP payload that carries a MAD.
pub const RCEP_UDP_LEN: usize = 280;
const _: () = assert!(RCEP_UDP_PORT == roce::PORT && RCEP_UDP_LEN == roce::FRAME_LEN);

/// Takes the payload of a UDP datagram, and checks its ICRC. The two addresses have the datagram's
/// UDP ports. One that is not for the CM gives `RCEP_ERR_NOT_CM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_handle_udp(
    manager: *mut rcep_manager,
    now: u64,
    source: rcep_address,
    destination: rcep_address,
    payload: *const c_void,
    len: usize,
) -> c_int {
    let (source, destination) = (SocketAddr::from(source), SocketAddr::from(destination));
    let take = |it: &mut rcep_manager, payload| {
        let frame = Frame::parse(payload)?;
        Flow::new(source, destination)?.verify(frame)?;
        it.take(now, &mut Route::answering(source, destination.ip(), frame.pkey(), 0), frame.mad())
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| take(it, pointers::input(payload.cast(), len)?)) }
}

/// Gives the next UDP payload to send and `RCEP_UDP_LEN`, or 0 if there is none. Send it between the
/// GIDs of `route`, in its traffic class, with `RCEP_UDP_PORT` at both ends.
///
/// The ICRC also covers two fields of an IPv4 header, and is right for the identification 0 and
/// "don't fragment". Most stacks choose others, so pass what yours sends through `rcep_seal`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_poll_udp(
    manager: *mut rcep_manager,
    route: *mut rcep_route,
    route_size: usize,
    payload: *mut c_void,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, route: Output, payload: Output| {
        let Some(datagram) = it.manager().poll_transmit() else { return Ok(0) };
        let flow = Flow::along(datagram.route(), roce::PORT, roce::PORT)?;
        route.put(&rcep_route::of(datagram.route(), route_size));
        payload.put_bytes(flow.frame(datagram.mad(), 0).as_bytes())
    };
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            give(
                it,
                Output::new(route, route_size, rcep_route::LEAST)?,
                Output::new(payload, size, RCEP_UDP_LEN)?,
            )
        })
    }
}

/// Mends an IP packet that your stack has built round a payload of `rcep_poll_udp`, so that its header,
/// its checksums and its ICRC agree. Any other packet is left alone, and gives `RCEP_ERR_NOT_CM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_seal(packet: *mut c_void, len: usize) -> c_int {
    let seal = || -> Result<c_int> {
        // SAFETY: as the header demands.
        let given = Packet::parse(unsafe { pointers::input(packet.cast_const().cast(), len) }?)?;
        let flow =
            Flow::new(given.source(), given.destination())?.in_partition(given.frame().pkey());
        let sealed = flow
            .in_class(given.route().traffic_class, FlowLabel::default())
            .packet(given.frame().mad(), 0);
        // One with IP options would change its length.
        if given.destination().port() != roce::PORT || sealed.as_bytes().len() != len {
            return Ok(RCEP_ERR_NOT_CM);
        }
        // SAFETY: as the header demands. Nothing borrows the packet any more.
        unsafe { Output::new(packet, len, 0) }?.put_bytes(sealed.as_bytes()).and(Ok(0))
    };
    guarded(seal).unwrap_or_else(|error| error.code())
}
