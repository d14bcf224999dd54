//! The socket CM against a peer that writes its bytes by hand.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rdma_cep::mad::{Kind, Mtu, TimeExponent};
use rdma_cep::*;
use rdma_cep_tests::lab::eventually;

use crate::scene::*;

const RTU: [u8; 4] = [0, 9, 0, 5];
const DISCONNECT: [u8; 4] = [0, 0, 0xde, 0xad];

/// A message from QP 0x123456, which claims to be at 203.0.113.7.
pub(crate) fn message(op: u8, pdata: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; 148];
    for (offset, field) in [
        (0, &[0, 9, 0, op][..]),
        (17, &[pdata.len() as u8]),
        (28, &[4]),
        (32, &[2]),
        (41, &[0x12, 0x34, 0x56]),
        (63, &[2, 2, 0, 0, 1, 203, 0, 113, 7]),
    ] {
        bytes[offset..][..field.len()].copy_from_slice(field);
    }
    [&bytes, pdata].concat()
}

fn dial(scene: &Scene) -> TcpStream {
    let stream =
        TcpStream::connect((scene.address.ip(), scene.address.port().wrapping_add(1000))).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// One read, as uDAPL makes.
fn one_piece(stream: &mut TcpStream) -> Vec<u8> {
    let mut buffer = vec![0; 1000];
    let len = stream.read(&mut buffer).or_else(|error| {
        (error.kind() == std::io::ErrorKind::ConnectionReset).then_some(0).ok_or(error)
    });
    buffer.truncate(len.unwrap());
    buffer
}

fn await_count(scene: &Scene, counter: Counter, count: u64) {
    eventually(&counter.to_string(), || (scene.server.counters()[counter] == count).then_some(()));
}

#[test]
fn split_and_joined_messages_are_reassembled_and_ours_come_whole() {
    let scene = Scene::new(Via::Socket);
    let mut peer = dial(&scene);
    for byte in message(1, b"hello") {
        peer.write_all(&[byte]).unwrap();
        std::thread::yield_now();
    }
    let request = scene.request();
    assert_eq!(
        (request.pdata().data(), request.peer_addr()),
        (&b"hello"[..], peer.local_addr().unwrap())
    );
    let (rtr, rts) = (
        request.qp_attrs(QpStage::ReadyToReceive).unwrap(),
        request.qp_attrs(QpStage::ReadyToSend).unwrap(),
    );
    assert_eq!(
        (rtr.dest_qp_num.unwrap().get(), rtr.path_mtu, rtr.rq_psn.unwrap().get()),
        (0x123456, Some(Mtu::BYTES_512), 1)
    );
    assert_eq!(
        (rts.sq_psn.unwrap().get(), rts.max_rd_atomic, rts.timeout.unwrap().get()),
        (1, Some(4), 20)
    );

    let accepting = request.accept(&AcceptParams::new(Qpn::masked(0xabcdef)).pdata(b"hi"));
    let rep = one_piece(&mut peer);
    assert_eq!(
        (&rep[..4], rep[17], rep[32], &rep[40..44], &rep[148..]),
        (&[0, 9, 0, 2][..], 2, 2, &[0, 0xab, 0xcd, 0xef][..], &b"hi"[..])
    );
    peer.write_all(&[RTU, DISCONNECT].concat()).unwrap();
    assert_eq!(finish(finish(accepting).unwrap().disconnected()).unwrap(), Outcome::Disconnected);
    assert_eq!(one_piece(&mut peer), DISCONNECT);
}

#[test]
fn a_reject_echoes_the_request() {
    let scene = Scene::new(Via::Socket);
    let mut peer = dial(&scene);
    peer.write_all(&message(1, b"hello")).unwrap();
    scene.request().reject(&RejectParams::new().pdata(b"no")).unwrap();
    assert_eq!(one_piece(&mut peer), message(3, b"no"));
}

#[test]
fn a_bad_message_is_counted_by_name_and_closes_only_its_own_connection() {
    let scene = Scene::new(Via::Socket);
    for (bytes, counter) in [
        (vec![0, 7], Counter::BadVersion),
        (message(1, &[0; 69]), Counter::BadLength),
        (message(2, &[]), Counter::Malformed),
    ] {
        let mut peer = dial(&scene);
        peer.write_all(&bytes).unwrap();
        assert_eq!((one_piece(&mut peer), scene.server.counters()[counter]), (vec![], 1));
    }
    scene.connect();
}

#[test]
fn a_client_names_what_was_wrong_with_the_answer() {
    let (client, listener) =
        (Endpoint::open(SocketCm::new(CLIENT)).unwrap(), TcpListener::bind((SERVER, 0)).unwrap());
    let qualifier = SocketAddr::new(SERVER, listener.local_addr().unwrap().port() - 1000);
    for (answer, cause) in [
        (vec![0, 10], "version 10"),
        (message(2, &[0; 200]), "200 bytes"),
        (message(2, &[])[..100].to_vec(), "closed without"),
    ] {
        let connecting = client.connect(qualifier, &offer());
        let mut peer = listener.accept().unwrap().0;
        assert_eq!(one_piece(&mut peer).len(), 148);
        peer.write_all(&answer).unwrap();
        drop(peer);
        let broken = ending(connecting);
        assert!(
            broken.outcome == Outcome::Broken && broken.to_string().contains(cause),
            "{broken}"
        );
    }
    assert_eq!(client.counters()[Counter::TcpReset], 0);
    let looking = client.resolve(qualifier, &ResolveParams::new());
    let mut peer = listener.accept().unwrap().0;
    one_piece(&mut peer);
    // This reply names an RC QP.
    peer.write_all(&message(2, &[])).unwrap();
    assert_eq!(ending(looking).outcome, Outcome::Broken);

    let connecting = client.connect(qualifier, &offer());
    // Closing with the request unread resets the connection.
    listener.accept().unwrap().0.peek(&mut [0]).unwrap();
    assert_eq!(
        (ending(connecting).outcome, client.counters()[Counter::TcpReset]),
        (Outcome::Broken, 1)
    );
    drop(listener);
    ending(client.connect(qualifier, &offer()));
    assert_eq!(client.counters()[Counter::TcpRefused], 1);
}

#[test]
fn a_silent_peer_is_timed_out_before_its_request_and_before_its_rtu() {
    let mut config = Config::default();
    (config.response_timeout, config.max_cm_retries) =
        (TimeExponent::masked(17), mad::CmRetries::masked(1));
    let scene = Scene::on(Via::Socket.providers(), &config);
    assert_eq!(one_piece(&mut dial(&scene)), [0; 0]);
    await_count(&scene, Counter::Timeout(Kind::Req), 1);
    let start = std::time::Instant::now();
    let mut peer = dial(&scene);
    peer.write_all(&message(1, &[])).unwrap();
    assert_eq!(ending(scene.request().accept(&grant())).outcome, Outcome::Unreachable);
    assert!(start.elapsed() >= 2 * config.response_timeout.duration(), "it waits for each retry");
    assert_eq!(
        [Kind::Req, Kind::Rep].map(|kind| scene.server.counters()[Counter::Timeout(kind)]),
        [1, 1]
    );
}

#[test]
fn one_address_cannot_take_every_half_open_place() {
    let mut config = Config::default();
    (config.max_half_open, config.response_timeout) = (18, TimeExponent::masked(24));
    let scene = Scene::on(Via::Socket.providers(), &config);
    let _silent: Vec<_> = (0..100).map(|_| dial(&scene)).collect();
    await_count(&scene, Counter::HalfOpenFull, 84);
    scene.connect();
}

#[test]
fn no_address_and_no_listener_can_take_every_connection() {
    let mut config = Config::default();
    config.max_connections = 18;
    for listeners in [1, 2] {
        let server = Endpoint::with_config(SocketCm::new(SERVER), config.clone()).unwrap();
        let listeners: Vec<_> =
            (0..listeners).map(|_| server.listen((SERVER, 0).into()).unwrap()).collect();
        let request_from = |host: u8, listener: &Listener| {
            let client = Endpoint::open(SocketCm::new([127, 0, 0, host].into())).unwrap();
            let refusals = server.counters()[Counter::ConnectionsFull];
            let connecting = client.connect(listener.local_addr(), &offer());
            let request = eventually("a verdict", || {
                let request = listener.request().wait_timeout(Duration::from_millis(50));
                (request.is_some() || server.counters()[Counter::ConnectionsFull] > refusals)
                    .then_some(request)
            });
            request.map(|request| (connecting, request))
        };
        // One address floods a lone listener, and many addresses flood one of two.
        let flood = |count: u8| {
            request_from(if listeners.len() == 1 { 9 } else { 10 + count }, &listeners[0])
        };
        let admitted: Vec<_> = (0..18).filter_map(flood).collect();
        assert_eq!(admitted.len(), 16);
        assert!(request_from(2, listeners.last().unwrap()).is_some());
    }
}

#[test]
fn only_a_whole_rtu_establishes() {
    let scene = Scene::new(Via::Socket);
    for bytes in [&RTU[..3], &[0, 9, 0, 1]] {
        let mut peer = dial(&scene);
        peer.write_all(&message(1, &[])).unwrap();
        let accepting = scene.request().accept(&grant());
        one_piece(&mut peer);
        peer.write_all(bytes).unwrap();
        drop(peer);
        ending(accepting);
    }
}

#[test]
fn a_link_gives_back_its_place_in_the_backlog_and_among_the_connections() {
    let mut config = Config::default();
    (config.backlog, config.max_half_open) = (1, 2);
    let scene = Scene::on(Via::Socket.providers(), &config);
    let _connections = [(); 4].map(|()| scene.connect());
    let _waiting = (scene.client.connect(scene.address, &offer()), scene.request());
    let _refused = scene.client.connect(scene.address, &offer());
    await_count(&scene, Counter::BacklogFull, 1);
}

#[test]
fn a_listener_needs_our_own_address_and_a_tcp_port() {
    let scene = Scene::new(Via::Socket);
    for (address, cause) in [((CLIENT, 0), "127.0.0.2"), ((SERVER, 64536), "TCP port 0")] {
        let error = scene.server.listen(address.into()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn without_a_lid_the_path_is_global() {
    let [ours, _theirs] = Scene::new(Via::Socket).connect();
    let path = ours.qp_attrs(QpStage::ReadyToReceive).unwrap().path.unwrap();
    assert!(path.hop_limit() > 1 && !path.subnet_local());
}

#[test]
fn a_goodbye_in_place_of_the_rtu_is_a_refusal() {
    let scene = Scene::new(Via::Socket);
    let mut peer = dial(&scene);
    peer.write_all(&message(1, &[])).unwrap();
    let accepting = scene.request().accept(&grant());
    peer.write_all(&DISCONNECT).unwrap();
    assert_eq!(ending(accepting).outcome, Outcome::Refused(mad::RejectReason::CONSUMER));
}

#[test]
fn a_shutdown_goes_on_past_its_first_batch() {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let scene = Scene::new(Via::Socket);
    let connections: Vec<_> = (0..600).map(|_| scene.connect()).collect();
    finish(scene.client.shutdown(PATIENCE)).unwrap();
    assert_eq!(scene.client.counters()[Counter::Tx(Kind::Dreq)], connections.len() as u64);
}
