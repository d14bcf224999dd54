//! A peer that behaves as a busy Linux application does.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use rdma_cep::mad::ServiceId;
use rdma_cep::transport::Udp;
use rdma_cep::{AcceptParams, Config, Driver, Event, EventKind, ListenParams, Qpn};

const ACCEPTING: u16 = 1;
const IGNORING: u16 = 2;

#[derive(Debug, Default)]
struct Shared {
    disconnects: AtomicUsize,
    answers_disconnects: AtomicBool,
}

/// It accepts on one port, ignores the requests to another, and answers no DREQ until told to.
/// It runs until it is dropped.
#[derive(Debug)]
pub struct SlowServer {
    ip: IpAddr,
    shared: Arc<Shared>,
}

impl SlowServer {
    /// Starts it on a thread.
    pub fn start(udp: Udp) -> Self {
        let server = Self { ip: udp.local_addr().ip(), shared: Arc::default() };
        let mut config = Config::default();
        // An MRA would free the client's window.
        config.service_timeout = None;
        let (mut driver, shared) =
            (Driver::new(udp, config).unwrap(), Arc::downgrade(&server.shared));
        let [accepting, _] = [ACCEPTING, IGNORING].map(|port| {
            driver.manager_mut().listen(&ListenParams::new(ServiceId::tcp(port))).unwrap()
        });
        thread::spawn(move || {
            let mut ended = Vec::new();
            while let Some(shared) = shared.upgrade() {
                driver.turn(Some(Duration::from_millis(10))).unwrap();
                let (now, manager) = (driver.now(), driver.manager_mut());
                while let Some(Event { cid, kind, listener, .. }) = manager.poll_event() {
                    match kind {
                        _ if listener != Some(accepting) => {}
                        EventKind::Request => {
                            manager
                                .accept(
                                    now,
                                    cid,
                                    &AcceptParams::new(Qpn::masked(cid.number() as u32)),
                                )
                                .unwrap();
                        }
                        EventKind::Ended(_) => {
                            shared.disconnects.fetch_add(1, SeqCst);
                            ended.push(cid);
                        }
                        _ => {}
                    }
                }
                if shared.answers_disconnects.load(SeqCst) {
                    ended.drain(..).for_each(|cid| manager.destroy(now, cid).unwrap());
                }
            }
        });
        server
    }

    /// Where it accepts every request.
    pub fn accepting(&self) -> SocketAddr {
        (self.ip, ACCEPTING).into()
    }

    /// Where it answers none.
    pub fn ignoring(&self) -> SocketAddr {
        (self.ip, IGNORING).into()
    }

    /// How many of the connections that it accepted have been ended by their peers.
    pub fn disconnects(&self) -> usize {
        self.shared.disconnects.load(SeqCst)
    }

    /// Makes it send the DREPs that it owes, and any later ones.
    pub fn answer_disconnects(&self) {
        self.shared.answers_disconnects.store(true, SeqCst);
    }
}
