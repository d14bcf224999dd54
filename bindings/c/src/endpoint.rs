//! A manager that has a transport and a clock of its own. It has no thread.

use core::ffi::{CStr, c_char, c_int};
use core::net::SocketAddr;
use core::ptr;
use core::time::Duration;
use std::boxed::Box;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use rdma_cep::CLOSE_LIMIT;
use rdma_cep::transport::{OutputFile, Tap, Transport, UdpOptions, Via};

use crate::error::{Error, Result, invalid};
use crate::handle::{Driver, Inner, enter, guarded, rcep_manager};
use crate::pointers::{self, NULL};
use crate::shared_port::SharedPort;
use crate::types::{rcep_address, rcep_config};

/// RoCEv2 from a plain UDP socket.
pub const RCEP_VIA_UDP: c_int = 1;
/// QP 1 of an RDMA port, with ib_cm unloaded.
pub const RCEP_VIA_UMAD: c_int = 2;

impl rcep_manager {
    fn driver(&mut self) -> Result<&mut Driver> {
        match &mut self.inner {
            Inner::Endpoint(driver) => Ok(driver),
            Inner::Bare(_) => Err(invalid("a bare manager has no transport: use rcep_open")),
        }
    }
}

/// Linux only. Opens an endpoint on a local address, which may be a wildcard and whose port is
/// ignored. `via` is one of `RCEP_VIA_`, and a null `config` gives the defaults. `rcep_process` then
/// carries its packets and keeps its time, so the `now` of other calls is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_open(
    manager: *mut *mut rcep_manager,
    via: c_int,
    local: rcep_address,
    config: *const rcep_config,
) -> c_int {
    // SAFETY: as the header demands.
    unsafe { rcep_open_recording(manager, via, local, config, ptr::null()) }
}

/// Linux only. The same, and records the CM's packets in the pcap file `path`, unless that is null. The
/// file is whole after each call, and replaces an older one only if the endpoint opens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_open_recording(
    manager: *mut *mut rcep_manager,
    via: c_int,
    local: rcep_address,
    config: *const rcep_config,
    path: *const c_char,
) -> c_int {
    let open = || {
        // SAFETY: as the header demands.
        let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) });
        // SAFETY: as the header demands.
        let (manager, config) = unsafe {
            let config =
                if config.is_null() { rcep_config::default() } else { pointers::read(config)? };
            (manager.as_mut().ok_or(NULL)?, config)
        };
        let via = match via {
            RCEP_VIA_UDP => Via::Udp,
            RCEP_VIA_UMAD => Via::Umad,
            _ => return Err(invalid("via must be one of RCEP_VIA_")),
        };
        let (max_mtu, udp) = (config.max_mtu()?, UdpOptions::new().port(config.udp_port));
        if via == Via::Umad && max_mtu.is_some() {
            return Err(invalid("an RDMA port has an MTU of its own: leave max_mtu at 0"));
        }
        let (udp, config) =
            (max_mtu.into_iter().fold(udp, UdpOptions::max_mtu), config.to_config()?);
        let ip = SocketAddr::from(local).ip();
        let (mut transport, shared_port): (Box<dyn Transport>, _) = if via == Via::Udp {
            let mut udp = udp.bind(ip)?;
            let shared_port = Box::new(SharedPort::of(&mut udp));
            (Box::new(udp), Some(shared_port))
        } else {
            (via.open(ip, &udp, None)?, None)
        };
        if let Some(path) = path {
            let (file, writer) = OutputFile::create(Path::new(OsStr::from_bytes(path.to_bytes())))?;
            transport = Box::new(Tap::of(transport, writer)?);
            file.keep()?;
        }
        let inner = Inner::Endpoint(Driver::new(transport, config)?);
        let mut handle = Box::new(rcep_manager::new(inner, ptr::null_mut(), u32::MAX, max_mtu));
        handle.shared_port = shared_port;
        *manager = Box::into_raw(handle);
        Ok(0)
    };
    guarded(open).unwrap_or_else(Error::without_manager)
}

/// Sends what the calls have queued, then serves the packets and timers. If there are none, it first
/// waits for up to `timeout_ms`, or with -1 for ever. Poll the events after it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_process(manager: *mut rcep_manager, timeout_ms: c_int) -> c_int {
    let timeout = u64::try_from(timeout_ms).ok().map(Duration::from_millis);
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| Ok(it.driver()?.turn(timeout).map(|_| 0)?)) }
}

/// For an event loop of your own: the descriptor that is readable when `rcep_process` has work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_fd(manager: *mut rcep_manager) -> c_int {
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| Ok(it.driver()?.transport().as_fd().as_raw_fd())) }
}

/// Sends what the calls have queued, and gives the longest that `poll` may wait on `rcep_fd`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_timeout_ms(manager: *mut rcep_manager) -> c_int {
    let left = |it: &mut rcep_manager| {
        let driver = it.driver()?;
        driver.flush()?;
        let left = driver.deadline().map(|due| due.saturating_duration_since(Instant::now()));
        Ok(left
            .and_then(|left| left.as_micros().div_ceil(1000).try_into().ok())
            .unwrap_or(c_int::MAX))
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, left) }
}

/// Rejects or disconnects all that an endpoint has, waits up to a quarter of a second for the peers, and
/// frees it. It gives how many did not answer. It does nothing to null, or to a bare manager.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_close(manager: *mut rcep_manager) -> c_int {
    // SAFETY: as the header demands.
    if !unsafe { manager.as_ref() }.is_some_and(|it| matches!(it.inner, Inner::Endpoint(_))) {
        return 0;
    }
    // SAFETY: `rcep_open` boxed it.
    let close = || match unsafe { Box::from_raw(manager) }.inner {
        Inner::Endpoint(driver) => Ok(driver.shutdown(CLOSE_LIMIT)? as c_int),
        Inner::Bare(_) => Ok(0),
    };
    guarded(close).unwrap_or_else(Error::code)
}
