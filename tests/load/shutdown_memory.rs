//! Shutting down needs no memory in proportion to the connections, as the allocator counts it.

use std::time::Duration;

use rdma_cep::mad::Kind;
use rdma_cep::transport::UdpOptions;
use rdma_cep::*;
use rdma_cep_tests::slow_server::SlowServer;

const CONNECTIONS: u32 = 40_000;
/// Room for a few batches, and less than 16 bytes for each connection.
const LIMIT: u64 = 600_000;

/// The most that the shutdown of `endpoint` allocates. Its worker runs on this thread, which is the
/// only one that is counted.
fn peak_of_shutdown(runtime: &tokio::runtime::Runtime, endpoint: &Endpoint) -> u64 {
    let shutdown = || runtime.block_on(endpoint.shutdown(Duration::from_secs(120))).unwrap();
    allocation_counter::measure(shutdown).bytes_max
}

#[test]
fn neither_connections_nor_abandoned_requests_make_a_shutdown_need_memory() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut config = Config::default();
    config.max_half_open = 1 << 20;
    let open = |udp| runtime.block_on(async { Endpoint::on_tokio(udp, config.clone()) }).unwrap();
    let pair = |hosts: [u8; 2]| {
        let first = UdpOptions::new().port(0).bind([127, 0, 4, hosts[0]].into()).unwrap();
        let second =
            UdpOptions::new().port(first.local_addr().port()).bind([127, 0, 4, hosts[1]].into());
        (first, second.unwrap())
    };

    let (server, client) = pair([1, 2]);
    let (server, client) = (SlowServer::start(server), open(client));
    server.answer_disconnects();
    let connect = |qpn| client.connect(server.accepting(), &ConnectParams::new(Qpn::masked(qpn)));
    let _connections: Vec<_> =
        (0..CONNECTIONS).map(|qpn| runtime.block_on(connect(qpn)).unwrap()).collect();
    let peak = peak_of_shutdown(&runtime, &client);
    assert!(peak < LIMIT, "{peak} bytes for connections");
    assert_eq!(server.disconnects(), CONNECTIONS as usize);

    let (server, client) = pair([3, 4]);
    let (source, server) = (client.local_addr(), open(server));
    let listener = server.listen("127.0.4.3:1".parse().unwrap()).unwrap();
    let (mut client, target) = (
        Driver::new(client, Config::default()).unwrap(),
        Target::ip(source, listener.local_addr()),
    );
    let abandon = |qpn| {
        let now = client.now();
        client.manager_mut().connect(now, &target, &ConnectParams::new(Qpn::masked(qpn))).unwrap();
        client.flush().unwrap();
        let accepting = runtime
            .block_on(listener.request())
            .unwrap()
            .accept(&AcceptParams::new(Qpn::masked(qpn)));
        client.next_event(None).unwrap();
        accepting
    };
    let _accepting: Vec<_> = (0..CONNECTIONS).map(abandon).collect();
    let peak = peak_of_shutdown(&runtime, &server);
    assert!(peak < LIMIT, "{peak} bytes for requests");
    let counters = server.counters();
    assert_eq!(
        counters[Counter::Tx(Kind::Rej)] - counters[Counter::Retry(Kind::Rej)],
        CONNECTIONS.into()
    );
}
