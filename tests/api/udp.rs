//! What only a lossy or mortal transport can show.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdma_cep::mad::{CmRetries, Datagram, Kind, Mad, Route, TimeExponent};
use rdma_cep::transport::{Deliver, Transport, Udp, UdpOptions};
use rdma_cep::*;

use crate::scene::*;

/// While `failing`, it loses the `deaf_to` kind of message, or with none it dies. It then
/// has no routes either.
struct Faulty {
    udp: Udp,
    deaf_to: Option<Kind>,
    failing: Arc<AtomicBool>,
}

impl AsFd for Faulty {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }
}

impl Transport for Faulty {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        self.udp.send(batch)
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        let failing = self.failing.load(Ordering::SeqCst);
        if failing && self.deaf_to.is_none() {
            return Err(io::Error::new(ErrorKind::NetworkDown, "unplugged"));
        }
        self.udp.receive(&mut |route, mad| {
            if !failing || Mad::parse(mad).ok().map(Mad::kind) != self.deaf_to {
                deliver(route, mad);
            }
        })
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        if self.failing.load(Ordering::SeqCst) {
            return Err(ErrorKind::NetworkUnreachable.into());
        }
        self.udp.route(peer)
    }

    fn local_ip(&self) -> IpAddr {
        self.udp.local_ip()
    }
}

/// A scene whose server fails while the flag is set.
fn faulty(deaf_to: Option<Kind>, config: &Config) -> (Scene, Arc<AtomicBool>) {
    let ([udp, client], failing) = (udp_pair(), Arc::new(AtomicBool::new(false)));
    (
        Scene::on(
            [Faulty { udp, deaf_to, failing: Arc::clone(&failing) }.into(), client.into()],
            config,
        ),
        failing,
    )
}

#[test]
fn when_every_rtu_is_lost_the_accept_fails_once_and_the_listener_lives() {
    let mut config = Config::default();
    (config.response_timeout, config.max_cm_retries) =
        (TimeExponent::masked(16), CmRetries::masked(3));
    let (scene, failing) = faulty(Some(Kind::Rtu), &config);
    failing.store(true, Ordering::SeqCst);
    let connecting = scene.client.connect(scene.address, &offer());
    assert_eq!(ending(scene.request().accept(&grant())).outcome, Outcome::Unreachable);
    assert!(matches!(finish(finish(connecting).unwrap().disconnected()), Ok(Outcome::Refused(_))));
    assert_eq!(scene.server.counters()[Counter::Timeout(Kind::Rep)], 1);

    let connecting = scene.client.connect(scene.address, &offer());
    let accepting = scene.request().accept(&grant());
    let _ours = finish(connecting).unwrap();
    scene.server.notify_established(accepting.cid().unwrap()).unwrap();
    finish(accepting).unwrap();
}

#[test]
fn a_transport_that_dies_tells_every_waiter() {
    let (scene, failing) = faulty(None, &Config::default());
    let [_ours, theirs] = scene.connect();
    let _connecting = scene.client.start_connect(scene.address, &offer());
    let waits = (theirs.disconnected(), scene.request().accept(&grant()), scene.listener.request());
    failing.store(true, Ordering::SeqCst);
    let _wakes_the_server = scene.client.connect(scene.address, &offer());

    assert_eq!(finish(waits.0).unwrap(), Outcome::Broken);
    assert!(ending(waits.1).to_string().ends_with("the transport failed: unplugged"));
    for error in [
        finish(waits.2).unwrap_err(),
        finish(scene.server.connect(scene.address, &offer())).unwrap_err(),
    ] {
        assert_eq!(io::Error::from(error).kind(), ErrorKind::NetworkDown);
    }
}

#[test]
fn shutdown_keeps_to_its_limit_when_a_peer_is_silent() {
    let (scene, failing) = faulty(Some(Kind::Dreq), &Config::default());
    let [ours, _theirs] = scene.connect();
    failing.store(true, Ordering::SeqCst);
    let error = finish(scene.client.shutdown(Duration::from_millis(50))).unwrap_err();
    assert_eq!(
        (io::Error::from(error).kind(), finish(ours.disconnected()).unwrap()),
        (ErrorKind::TimedOut, Outcome::Disconnected)
    );
}

#[test]
fn dropping_the_last_handle_frees_the_port() {
    let udp = UdpOptions::new().port(0).bind([127, 0, 0, 77].into()).unwrap();
    let address = udp.local_addr();
    drop(Endpoint::open(udp).unwrap());
    UdpOptions::new().port(address.port()).bind(address.ip()).unwrap();
}

#[test]
fn a_request_that_is_withdrawn_unseen_is_never_offered() {
    let scene = Scene::new(Via::Udp);
    drop(scene.client.connect(scene.address, &offer().pdata(b"withdrawn")));
    let _connecting = scene.client.connect(scene.address, &offer().pdata(b"kept"));
    rdma_cep_tests::lab::eventually("both", || {
        (received(&scene.server, Kind::Req) == 2).then_some(())
    });
    assert!(scene.request().pdata().data().starts_with(b"kept"));
}

#[test]
fn a_proposed_path_is_refused_as_unsupported() {
    let [server, client] = udp_pair();
    let (server, mut client) =
        (Endpoint::open(server).unwrap(), Driver::new(client, Config::default()).unwrap());
    let listener = server.listen((SERVER, 0).into()).unwrap();
    let (now, target) = (client.now(), Target::ip((CLIENT, 1).into(), listener.local_addr()));
    let cid = client.manager_mut().connect(now, &target, &offer()).unwrap();
    client.flush().unwrap();
    let accepting = finish(listener.request()).unwrap().accept(&grant());
    assert_eq!(client.next_event(Some(PATIENCE)).unwrap().unwrap().kind, EventKind::Reply);
    client.manager_mut().confirm(now, cid, &[]).unwrap();
    client.flush().unwrap();
    let _connection = finish(accepting).unwrap();
    client.manager_mut().propose_path(now, cid, &mad::Path::default(), &[]).unwrap();
    assert_eq!(
        [(); 2].map(|()| client.next_event(Some(PATIENCE)).unwrap().unwrap().kind),
        [EventKind::Established, EventKind::PathAnswered(mad::AprStatus::UNSUPPORTED)]
    );
}

#[test]
fn the_next_event_sends_what_the_last_command_queued() {
    let [server, client] = udp_pair().map(|udp| Driver::new(udp, Config::default()).unwrap());
    let (mut server, mut client) = (server, client);
    let (now, target) = (client.now(), Target::ip((CLIENT, 1).into(), (SERVER, 1).into()));
    let cid = client.manager_mut().connect(now, &target, &offer()).unwrap();
    client.manager_mut().reject(now, cid, &RejectParams::new()).unwrap();
    assert!(client.next_event(None).unwrap().is_some());

    assert_eq!(client.manager_mut().poll_transmit(), None);
    while server.counters()[Counter::Rx(Kind::Rej)] == 0 {
        assert_ne!(server.turn(Some(PATIENCE)).unwrap(), 0);
    }
}

#[test]
fn a_route_is_asked_for_again_once_it_is_old() {
    let ([udp, _], failing) = (udp_pair(), Arc::new(AtomicBool::new(false)));
    let faulty = Faulty { udp, deaf_to: Some(Kind::Apr), failing: Arc::clone(&failing) };
    let endpoint = Endpoint::open(faulty).unwrap();
    let is_routed = || endpoint.connect((CLIENT, 1).into(), &offer()).cid().is_some();
    assert!(is_routed());
    failing.store(true, Ordering::SeqCst);
    rdma_cep_tests::lab::eventually("the new route", || (!is_routed()).then_some(()));
}
