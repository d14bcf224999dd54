//! Every peer connects at once, and then every peer disconnects at once.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use rdma_cep::mad::{Kind, ServiceId};
use rdma_cep::transport::{Udp, UdpOptions};
use rdma_cep::{
    AcceptParams, Config, ConnectParams, Counter, Driver, Event, EventKind, ListenParams, Outcome,
    Qpn, Target,
};

use crate::cycles::full;

const LIMIT: Duration = Duration::from_secs(150);

/// How a storm went. It panics if any connection fails.
#[derive(Debug, Clone, Copy)]
pub struct Report {
    /// The connections that came up and were closed.
    pub completed: usize,
    /// The messages that either side sent again.
    pub retries: u64,
    /// From the first connect to the last DREP.
    pub elapsed: Duration,
}

/// Each peer has a socket and a manager of its own.
pub fn storm(peers: usize, connections_each: usize, config: &Config) -> Report {
    crate::raise_descriptor_limit();
    let total = peers * connections_each;
    let udp = UdpOptions::new().port(0).buffer_for(total).bind(Ipv4Addr::LOCALHOST.into()).unwrap();
    let (listener, options) = (
        SocketAddr::new(udp.local_addr().ip(), 7471),
        UdpOptions::new().port(udp.local_addr().port()),
    );
    let mut server = Driver::new(udp, config.clone()).unwrap();
    server.manager_mut().listen(&ListenParams::new(ServiceId::tcp(listener.port()))).unwrap();
    let ips = (0x7f01_0001..).map(|bits| IpAddr::from(Ipv4Addr::from_bits(bits))).take(peers);
    let mut clients: Vec<_> =
        ips.map(|ip| Driver::new(options.bind(ip).unwrap(), config.clone()).unwrap()).collect();

    let start = Instant::now();
    let completed = thread::scope(|scope| {
        let clients =
            scope.spawn(|| connect_and_disconnect(&mut clients, listener, connections_each, start));
        while !clients.is_finished() {
            server.turn(Some(Duration::from_millis(1))).unwrap();
            serve(&mut server);
        }
        clients.join().unwrap()
    });
    let retries = |driver: &Driver<Udp>| {
        Kind::ALL.iter().map(|&kind| driver.manager().counters()[Counter::Retry(kind)]).sum::<u64>()
    };
    Report {
        completed,
        elapsed: start.elapsed(),
        retries: clients.iter().chain([&server]).map(retries).sum(),
    }
}

fn serve(server: &mut Driver<Udp>) {
    let (now, manager) = (server.now(), server.manager_mut());
    while let Some(Event { cid, kind, .. }) = manager.poll_event() {
        match kind {
            EventKind::Request => {
                manager
                    .accept(
                        now,
                        cid,
                        &AcceptParams::new(Qpn::masked(cid.number() as u32)).pdata(full(Kind::Rep)),
                    )
                    .unwrap();
            }
            EventKind::Ended(outcome) => {
                assert_eq!((outcome, manager.destroy(now, cid)), (Outcome::Disconnected, Ok(())))
            }
            _ => {}
        }
    }
}

fn connect_and_disconnect(
    clients: &mut [Driver<Udp>],
    listener: SocketAddr,
    each: usize,
    start: Instant,
) -> usize {
    let mut cids = Vec::new();
    for (index, client) in clients.iter_mut().enumerate() {
        let (now, target) = (client.now(), Target::ip(client.transport().local_addr(), listener));
        for qpn in (2..).map(Qpn::masked).take(each) {
            cids.push((
                index,
                client
                    .manager_mut()
                    .connect(now, &target, &ConnectParams::new(qpn).pdata(full(Kind::Req)))
                    .unwrap(),
            ));
        }
    }
    run_until(clients, EventKind::Established, cids.len(), start);
    for &(index, cid) in &cids {
        let now = clients[index].now();
        clients[index].manager_mut().disconnect(now, cid, &[]).unwrap();
    }
    run_until(clients, EventKind::Ended(Outcome::Disconnected), cids.len(), start);
    cids.iter()
        .filter(|&&(index, cid)| {
            clients[index].manager().received(cid, Kind::Drep).unwrap().is_some()
        })
        .count()
}

fn run_until(clients: &mut [Driver<Udp>], awaited: EventKind, mut count: usize, start: Instant) {
    while count > 0 {
        assert!(start.elapsed() < LIMIT, "{count} connections never got to {awaited:?}");
        for client in clients.iter_mut() {
            client.turn(Some(Duration::ZERO)).unwrap();
            let (now, manager) = (client.now(), client.manager_mut());
            while let Some(Event { cid, kind, .. }) = manager.poll_event() {
                match kind {
                    EventKind::Reply => manager.confirm(now, cid, &[]).unwrap(),
                    EventKind::Delayed | EventKind::TimewaitExit => {}
                    _ => {
                        assert_eq!(kind, awaited);
                        count -= 1;
                    }
                }
            }
        }
    }
    clients.iter_mut().for_each(|client| client.flush().unwrap());
}
