//! A manager shared between a receive interrupt and a main loop, with no std.
//!
//! `cargo run --release --manifest-path cep/examples/firmware/Cargo.toml`
//!
//! It has its own panic handler, so it would not build if anything linked std. The C library stands
//! in for a board: it gives the heap, the entry point and a console.
#![no_std]
#![no_main]

use core::ffi::{CStr, c_int};
use core::net::SocketAddr;

use rdma_cep::mad::{Datagram, ServiceId};
use rdma_cep::{
    AcceptParams, CallError, Config, ConnectParams, EventKind, Instant, ListenParams, Manager, Qpn,
    SharedManager, Target,
};

#[global_allocator]
static HEAP: libc_alloc::LibcAlloc = libc_alloc::LibcAlloc;
static CM: spin::Once<SharedManager> = spin::Once::new();

/// An interrupt must not spin on a lock that it may have interrupted. The peer repeats what it drops.
fn on_receive_interrupt(now: Instant, datagram: &Datagram) {
    if let Some(cm) = CM.get() {
        cm.try_with(|manager| manager.handle_mad(now, datagram.route(), datagram.mad()));
    }
}

/// Connects to itself through a port in loopback, and counts the ends that come up.
fn run(now: Instant) -> Result<usize, CallError> {
    let mut config = Config::default();
    config.max_connections = 64;
    let cm = CM.call_once(|| SharedManager::new(Manager::new(config, 1)));
    let here = SocketAddr::from(([192, 0, 2, 1], 7471));
    cm.with(|manager| {
        manager.listen(&ListenParams::new(ServiceId::tcp(here.port())))?;
        manager.connect(now, &Target::ip(here, here), &ConnectParams::new(Qpn::masked(0x11)))
    })?;

    let mut established = 0;
    while let Some(datagram) = cm.with(Manager::poll_transmit) {
        on_receive_interrupt(now, &datagram);
        while let Some(event) = cm.with(Manager::poll_event) {
            let accept = AcceptParams::new(Qpn::masked(0x22));
            match event.kind {
                EventKind::Request => cm.with(|cm| cm.accept(now, event.cid, &accept))?,
                EventKind::Reply => cm.with(|cm| cm.confirm(now, event.cid, &[]))?,
                EventKind::Established => established += 1,
                _ => {}
            }
        }
    }
    Ok(established)
}

fn console(line: &CStr) {
    // SAFETY: the line ends in a NUL.
    unsafe { libc::puts(line.as_ptr()) };
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    let connected = run(Instant::ORIGIN) == Ok(2);
    console(if connected { c"connected without std" } else { c"failed to connect" });
    c_int::from(!connected)
}

#[panic_handler]
fn halt(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: it takes nothing, and never returns.
    unsafe { libc::abort() }
}

#[link(name = "c")]
unsafe extern "C" {}
