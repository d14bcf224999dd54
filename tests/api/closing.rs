//! No way out of an endpoint strands a peer.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use rdma_cep::mad::{Kind, SidrStatus};
use rdma_cep::transport::UdpOptions;
use rdma_cep::*;
use rdma_cep_tests::lab::eventually;
use rdma_cep_tests::raise_descriptor_limit;
use rdma_cep_tests::slow_server::SlowServer;

use crate::scene::*;

const MANY: usize = 1000;

fn connect_many(client: &Endpoint, address: SocketAddr) -> Vec<Wait<Connection>> {
    (0..MANY).map(|_| client.connect(address, &offer())).collect()
}

#[track_caller]
fn await_dreqs(server: &SlowServer, count: usize) {
    eventually("every DREQ", || (server.disconnects() == count).then_some(()));
}

#[test]
fn dropping_an_endpoint_tells_every_peer_though_none_answers() {
    let [server, client] = udp_pair();
    let (server, client) = (SlowServer::start(server), Endpoint::open(client).unwrap());
    let connections: Vec<_> =
        connect_many(&client, server.accepting()).into_iter().map(finish).collect();
    drop((connections, client));
    await_dreqs(&server, MANY);
}

#[test]
fn a_runtime_that_stops_tells_every_peer() {
    let [server, client] = udp_pair();
    let (server, runtime) = (SlowServer::start(server), runtime());
    let _still_held = runtime.block_on(async {
        let client = Endpoint::on_tokio(client, Config::default()).unwrap();
        let mut connections = Vec::new();
        for connecting in connect_many(&client, server.accepting()) {
            connections.push(connecting.await.unwrap());
        }
        connections.split_off(MANY / 2)
    });
    drop(runtime);
    await_dreqs(&server, MANY);
}

#[test]
fn a_shutdown_that_runs_out_of_time_has_told_every_peer_and_says_how_many_did_not_answer() {
    // The first has no time at all. The second has time, and then a shorter limit comes.
    for limits in
        [&[Duration::ZERO][..], &[Duration::MAX, Duration::from_millis(100), PATIENCE * 9]]
    {
        let [server, client] = udp_pair();
        let (server, client) = (SlowServer::start(server), Endpoint::open(client).unwrap());
        let _connections: Vec<_> =
            connect_many(&client, server.accepting()).into_iter().map(finish).collect();
        let closing =
            limits.iter().map(|&limit| client.shutdown(limit)).collect::<Vec<_>>().remove(0);
        let error = io::Error::from(finish(closing).unwrap_err());
        assert!(
            error.kind() == ErrorKind::TimedOut && error.to_string().starts_with("1000 of"),
            "{error}"
        );
        assert_eq!(client.counters()[Counter::Timeout(Kind::Dreq)], MANY as u64);
        await_dreqs(&server, MANY);
    }
}

#[test]
fn a_shutdown_sends_its_dreqs_in_the_first_half_of_its_time_and_not_all_at_once() {
    let [server, client] = udp_pair();
    let (server, client) = (SlowServer::start(server), Endpoint::open(client).unwrap());
    let _connections: Vec<_> =
        connect_many(&client, server.accepting()).into_iter().map(finish).collect();
    drop(client.shutdown(Duration::from_secs(86_400)));
    assert!(sent(&client, Kind::Dreq) < MANY as u64);

    let closing = watch(client.shutdown(Duration::from_secs(4)));
    await_dreqs(&server, MANY);
    server.answer_disconnects();
    closing.finish().unwrap();
}

#[test]
fn a_disconnect_does_not_wait_behind_requests_that_nobody_answers() {
    let [server, client] = udp_pair();
    let (server, client) = (SlowServer::start(server), Endpoint::open(client).unwrap());
    let connection = finish(client.connect(server.accepting(), &offer())).unwrap();
    let unanswered = connect_many(&client, server.ignoring());
    drop(connection);
    assert_eq!(sent(&client, Kind::Dreq), 1);
    await_dreqs(&server, 1);

    // Those that never left are not sent now, only to be withdrawn.
    server.answer_disconnects();
    finish(client.shutdown(PATIENCE)).unwrap();
    assert_eq!(sent(&client, Kind::Req), 1 + sent(&client, Kind::Rej));
    assert!(sent(&client, Kind::Req) < MANY as u64 / 2);
    assert!(unanswered.into_iter().all(|wait| ending(wait).outcome == Outcome::Cancelled));
}

pub(crate) fn after_shutdown_the_port_is_free_though_the_handles_live(via: Via) {
    let (runtime, ip) = (runtime(), [127, 0, 0, 78].into());
    for on_tokio in [false, true] {
        let udp = UdpOptions::new().port(0).bind(ip).unwrap();
        let udp_port = udp.local_addr().port();
        let provider = if via == Via::Udp { Provider::from(udp) } else { SocketCm::new(ip).into() };
        runtime.block_on(async {
            let open = if on_tokio { Endpoint::on_tokio } else { Endpoint::with_config };
            let endpoint = open(provider, Config::default()).unwrap();
            let listener = endpoint.listen((ip, 0).into()).unwrap();
            endpoint.shutdown(PATIENCE).await.unwrap();
            match via {
                Via::Udp => drop(UdpOptions::new().port(udp_port).bind(ip).unwrap()),
                Via::Socket => {
                    drop(TcpListener::bind((ip, listener.local_addr().port() + 1000)).unwrap())
                }
            }
        });
    }
}

pub(crate) fn shutdown_tells_the_peers_of_every_connection_request_and_look_up(via: Via) {
    // More than one batch of a shutdown.
    const EACH: usize = 150;
    raise_descriptor_limit();
    let mut config = Config::default();
    config.window = 2 * EACH;
    let scene = Scene::on(via.providers(), &config);
    let lookups = scene.server.listen_for_lookups((SERVER, 0).into()).unwrap();
    let connections: Vec<_> = (0..EACH).map(|_| scene.connect()).collect();
    let untaken: Vec<_> =
        (0..EACH).map(|_| scene.client.connect(scene.address, &offer())).collect();
    let resolving = scene.client.resolve(lookups.local_addr(), &ResolveParams::new());
    let lookup = finish(lookups.lookup()).unwrap();
    eventually("every request", || {
        let counters = scene.server.counters();
        (counters[Counter::Rx(Kind::Req)] - counters[Counter::Dup(Kind::Req)] == 2 * EACH as u64)
            .then_some(())
    });

    finish(scene.server.shutdown(PATIENCE)).unwrap();
    for end in connections.iter().flatten() {
        assert_eq!(finish(end.disconnected()).unwrap(), Outcome::Disconnected);
    }
    assert!(untaken.into_iter().all(|wait| ending(wait).outcome == Outcome::Rejected));
    assert_eq!(ending(resolving).outcome, Outcome::Unresolved(SidrStatus::REJECTED));
    let late = lookup.answer(&AnswerParams::resolved(fresh_qpn()));
    assert_eq!(late.unwrap_err().outcome(), Some(Outcome::Cancelled));
}
