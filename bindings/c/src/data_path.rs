//! A data path's packets, through the UDP port of an endpoint.

use core::ffi::{c_int, c_void};
use std::io::ErrorKind;

use rdma_cep::mad::roce::Bth;

use crate::error::{Error, RCEP_ERR_NO_ROOM, Result, invalid};
use crate::handle::{enter, rcep_manager};
use crate::pointers::{self, Growable, Output};
use crate::shared_port::SharedPort;
use crate::types::rcep_route;

/// The room that any data packet needs: its BTH, its other headers, and the largest path MTU.
pub const RCEP_MAX_DATA: usize = 4172;

impl rcep_manager {
    fn shared_port(&self) -> Result<&SharedPort> {
        self.shared_port
            .as_deref()
            .ok_or(invalid("only an endpoint of RCEP_VIA_UDP has a port to share"))
    }
}

/// Linux only. Shares an endpoint's UDP port with a data path. From now on, `rcep_process` keeps up to
/// `max_waiting` packets that are for other QPs than the CM's, and drops any more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_share_port(manager: *mut rcep_manager, max_waiting: u32) -> c_int {
    let share = |it: &mut rcep_manager| {
        it.shared_port()?.inbox().limit = max_waiting as usize;
        Ok(0)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, share) }
}

/// Linux only. Gives the next data packet and its length, or 0 if there is none. It has its BTH, its other
/// headers and its data, but no padding and no ICRC, which was right. `size` is at least `RCEP_MAX_DATA`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_poll_data(
    manager: *mut rcep_manager,
    route: *mut rcep_route,
    route_size: usize,
    packet: *mut c_void,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, route: Output, packet: Output| {
        let mut inbox = it.shared_port()?.inbox();
        if inbox.limit == 0 {
            return Err(invalid("the port is not shared: call rcep_share_port first"));
        }
        // No QP sends a longer one.
        let mut waiting = core::iter::from_fn(|| inbox.packets.pop_front());
        let Some((from, bytes)) = waiting.find(|(_, bytes)| bytes.len() <= RCEP_MAX_DATA) else {
            return Ok(0);
        };
        route.put(&rcep_route::of(&from, route_size));
        packet.put_bytes(&bytes)
    };
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| {
            give(
                it,
                Output::new(route, route_size, rcep_route::LEAST)?,
                Output::new(packet, size, RCEP_MAX_DATA)?,
            )
        })
    }
}

/// Linux only. Sends a data packet of that form at once, along a route of `rcep_get_route` or
/// `rcep_poll_data`. It adds the padding, the pad count and the ICRC. While the socket's buffer is full,
/// it gives `RCEP_ERR_NO_ROOM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_send_data(
    manager: *mut rcep_manager,
    route: *const rcep_route,
    packet: *const c_void,
    len: usize,
) -> c_int {
    let send = |it: &mut rcep_manager, route: rcep_route, packet: &[u8]| {
        let parts = Bth::split(packet).and_then(|(bth, rest)| {
            Some((bth, rest.split_at_checked(bth.opcode().extension_len())?))
        });
        let (bth, (extension, data)) =
            parts.ok_or(invalid("the packet lacks headers that its opcode needs"))?;
        match it.shared_port()?.sender.send(&route.to_route()?.path(), bth, extension, data) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(Error::Code(RCEP_ERR_NO_ROOM))
            }
            sent => Ok(sent.map(|()| 0)?),
        }
    };
    // SAFETY: as the header demands.
    unsafe {
        enter(manager, |it| send(it, pointers::read(route)?, pointers::input(packet.cast(), len)?))
    }
}
