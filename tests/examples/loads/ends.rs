//! The two ends of a load's connections, on loopback.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use rdma_cep::transport::Udp;
use rdma_cep::{AcceptParams, ConnectParams, Connection, Endpoint, Listener, Qpn, Wait};

/// How many idle connections are opened at once.
pub(crate) const BATCH: usize = 100;

pub(crate) fn qpn() -> Qpn {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    Qpn::masked(NEXT.fetch_add(1, Ordering::Relaxed) % 0xff_fff0 + 2)
}

pub(crate) fn udp(host: u8) -> Udp {
    Udp::bind([127, 0, 0, host].into()).unwrap()
}

pub(crate) fn listener_address() -> SocketAddr {
    ([127, 0, 0, 1], 1).into()
}

pub(crate) fn connect_a_batch(client: &Endpoint, peer: SocketAddr) -> Vec<Wait<Connection>> {
    (0..BATCH).map(|_| client.connect(peer, &ConnectParams::new(qpn()))).collect()
}

/// Gives both ends of `count` new connections.
pub(crate) fn open_idle(client: &Endpoint, listener: &Listener, count: usize) -> Vec<Connection> {
    let mut held = Vec::new();
    for _ in 0..count / BATCH {
        let mut waits = connect_a_batch(client, listener.local_addr());
        let accept = |_| listener.request().wait().unwrap().accept(&AcceptParams::new(qpn()));
        waits.extend((0..BATCH).map(accept));
        held.extend(waits.into_iter().map(|wait| wait.wait().unwrap()));
    }
    held
}
