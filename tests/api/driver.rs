//! `Driver`, over real sockets.

use std::time::{Duration, Instant};

use rdma_cep::mad::ServiceId;
use rdma_cep::*;

use crate::scene::*;

#[test]
fn a_turn_sleeps_and_next_event_waits_for_its_event() {
    let [server, client] = udp_pair();
    let [mut server, mut client] =
        [server, client].map(|udp| Driver::new(udp, Config::default()).unwrap());
    server.manager_mut().listen(&ListenParams::new(ServiceId::tcp(1))).unwrap();
    let (start, nap) = (Instant::now(), Duration::from_millis(20));
    assert_eq!(server.turn(Some(nap)).unwrap(), 0);
    assert!(start.elapsed() >= nap);
    assert_eq!(server.next_event(Some(nap)).unwrap(), None);
    assert_eq!(client.deadline(), None);

    // The first REQ is for nobody, and ends a turn of the server with no event.
    let waiting = std::thread::spawn(move || server.next_event(Some(PATIENCE)).unwrap());
    let mut connect = |port| {
        let (now, target) = (client.now(), Target::ip((CLIENT, 9).into(), (SERVER, port).into()));
        client.manager_mut().connect(now, &target, &offer()).unwrap();
        assert!(client.deadline() > Some(start));
        client.next_event(Some(if port == 2 { PATIENCE } else { Duration::ZERO })).unwrap()
    };
    assert!(connect(2).is_some());
    connect(1);
    assert_eq!(waiting.join().unwrap().unwrap().kind, EventKind::Request);
}

#[test]
fn a_shutdown_keeps_only_the_dreps_that_say_something() {
    for (pdata, is_kept) in [(&b"bye"[..], true), (b"", false)] {
        let [server, client] = udp_pair();
        let mut server = Driver::new(server, Config::default()).unwrap();
        server.manager_mut().listen(&ListenParams::new(ServiceId::tcp(1))).unwrap();
        let client = Endpoint::open(client).unwrap();
        let connecting = client.connect((SERVER, 1).into(), &offer());
        let (cid, now) = (server.next_event(Some(PATIENCE)).unwrap().unwrap().cid, server.now());
        server.manager_mut().accept(now, cid, &grant()).unwrap();
        server.next_event(Some(PATIENCE)).unwrap();
        let connection = finish(connecting).unwrap();

        let closing = client.shutdown(PATIENCE);
        server.next_event(Some(PATIENCE)).unwrap();
        server.manager_mut().disconnect(now, cid, pdata).unwrap();
        server.flush().unwrap();
        finish(closing).unwrap();
        let drep = client.get_pdata_of(connection.cid(), mad::Kind::Drep).unwrap();
        assert_eq!(drep.is_some(), is_kept);
    }
}
