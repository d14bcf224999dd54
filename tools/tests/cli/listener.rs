//! How `listen` treats its peers, its flags and its output.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use rdma_cep::mad::{Datagram, Mad, PKey, Req};
use rdma_cep::transport::{Transport, UdpOptions};
use rdma_cep::{Config, ConnectParams, Instant, Manager, Qpn, Target};
use rustix::process::Signal;

use crate::run::*;

fn holding(address: &str) -> Background {
    let from = free_socket().0;
    let mut client = Background::start(&mut cepctl(&format!(
        "connect {address} --from {from} --hold 1h --json"
    )));
    client.expect("reply");
    client.expect("established");
    // Once the listener has served a later connection, it has had this one's RTU.
    run(&format!("connect {address} --json")).json();
    client
}

#[test]
fn the_flags_set_the_fields_of_the_req_and_the_rep() {
    let pcap = tempfile::NamedTempFile::new().unwrap();
    let (_server, address) = listener(
        "--service-id 0x1234 --psn 9 --initiator-depth 1 --responder-resources 2 --rnr-retry-count 4",
    );
    let flags = "--service-id 0x1234 --psn 0x456 --initiator-depth 3 --responder-resources 5 --retry-count 2 \
                 --rnr-retry-count 6 --mtu 512 --traffic-class 104 --qp-type uc";
    run(&format!("connect {address} --json {flags} --pcap {}", pcap.path().display())).json();
    run(&format!(
        "connect {address} --json {} --pcap {}.rc",
        flags.replace("uc", "rc"),
        pcap.path().display()
    ))
    .json();
    let rc = format!("{}.rc", pcap.path().display());
    let lines = run(&format!("decode --json {rc}")).json();
    std::fs::remove_file(rc).unwrap();
    let fields = ["starting_psn", "initiator_depth", "responder_resources", "rnr_retry_count"];
    assert_eq!(fields.map(|name| &lines[0][name]), [0x456, 3, 5, 6]);
    assert_eq!(fields.map(|name| &lines[1][name]), [9, 1, 2, 4]);
    assert_eq!(
        ["retry_count", "mtu", "primary_path_traffic_class"].map(|name| &lines[0][name]),
        [2, 2, 104]
    );
    assert_eq!(lines[0]["service_id"], "0x0000000000001234");
    assert_eq!(Ran::of(cepctl("decode --json").arg(pcap.path())).json()[0]["transport_type"], 1);
}

#[test]
fn it_refuses_another_type_of_qp_or_a_larger_mtu_than_its_own() {
    let (_server, address) = listener("--qp-type rc --mtu 512");
    run(&format!("connect {address} --mtu 512 --qp-type uc")).complains(1, "reason 9");
    run(&format!("connect {address} --mtu 1024")).complains(1, "reason 26");
}

#[test]
fn it_warns_of_what_linux_would_refuse() {
    let (mut server, address) = listener("");
    let (listener, udp_port) = address.split_once(" --udp-port ").unwrap();
    let (listener, own): (SocketAddr, IpAddr) =
        (listener.parse().unwrap(), free_socket().0.parse().unwrap());
    let mut udp = UdpOptions::new().port(udp_port.parse().unwrap()).bind(own).unwrap();
    let (mut manager, target) =
        (Manager::new(Config::default(), 1), Target::ip((own, 1).into(), listener));
    manager.connect(Instant::ORIGIN, &target, &ConnectParams::new(Qpn::MAX)).unwrap();
    let mut req = *Mad::parse(manager.poll_transmit().unwrap().mad()).unwrap();
    req.get_mut::<Req>().unwrap().set_pkey(PKey::new(0x8001));
    let mut route = udp.route(listener.ip()).unwrap();
    route.pkey = PKey::new(0x8001);
    udp.send(&[Datagram::new(route, req.as_bytes())]).unwrap();
    server.expect("request");
    let warning = server.expect("warning");
    assert_eq!(warning["name"], "linux_would_refuse");
    assert!(warning["text"].as_str().unwrap().contains("P_Key"), "{warning}");
}

#[test]
fn a_request_that_its_client_withdrew_is_not_called_our_refusal() {
    let (mut server, address) = listener("--reject --delay 5s");
    run(&format!("connect {address} --timeout 2s")).complains(1, "no answer in time");
    server.expect("request");
    assert_eq!(server.expect("rejected")["reason"], 4);
}

#[test]
fn output_that_nobody_reads_stops_neither_the_serving_nor_a_signal() {
    let (mut server, address) = listener("");
    let report = run(&format!("bench {address} --cycles 3000 --window 16 --json")).json();
    assert_eq!([&report[0]["cycles"], &report[0]["failed"]], [3000, 0]);
    let mut client = holding(&address);
    server.signal(Signal::TERM);
    assert_eq!(client.expect("disconnected")["why"], "peer");
    server.child.wait().unwrap();
}

#[test]
fn at_its_count_it_waits_for_a_slow_reader() {
    let (mut server, address) = listener("--count 1000");
    run(&format!("bench {address} --cycles 1000 --window 16 --json")).json();
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(server.lines.take().unwrap().count(), 3 * 1000 + 1);
}

#[test]
fn a_hangup_or_a_closed_output_ends_it_with_its_peers_told() {
    let (mut server, address) = listener("");
    let mut client = holding(&address);
    server.signal(Signal::HUP);
    assert_eq!(client.expect("disconnected")["why"], "peer");
    assert!(server.child.wait().unwrap().success());

    let (mut server, address) = listener("");
    let mut client = holding(&address);
    server.lines = None;
    run(&format!("connect {address} --timeout 2s"));
    assert_eq!(client.expect("disconnected")["why"], "peer");
    server.child.wait().unwrap();
}

#[test]
fn a_hangup_that_was_ignored_at_the_start_stays_ignored() {
    let (server, address) = listener_with_signals("--ignore-signal=HUP", "");
    server.signal(Signal::HUP);
    run(&format!("connect {address} --timeout 20s --json")).json();
}

#[test]
fn idle_clients_do_not_hold_up_the_metrics() {
    let (ip, port) = free_socket();
    let mut server = Background::start(&mut cepctl(&format!(
        "listen {ip}:1 --udp-port {port} --metrics {ip}:0 --json"
    )));
    let metrics = server.expect("listening")["metrics"].as_str().unwrap().to_owned();
    let idle: Vec<_> = (0..100).map(|_| TcpStream::connect(&metrics).unwrap()).collect();
    let (mut client, mut page) = (TcpStream::connect(&metrics).unwrap(), String::new());
    client.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    client.read_to_string(&mut page).unwrap();
    assert!(page.contains("rdma_cep_rx_total"), "{page}");
    // It was served while others were still waited for.
    idle[99].set_read_timeout(Some(Duration::from_millis(1))).unwrap();
    assert!(idle[99].peek(&mut [0]).is_err());
}

/// Runs `script` in a network namespace of its own, and gives what it printed.
fn alone(script: &str) -> Ran {
    let script = format!("PATH=$PATH:/usr/sbin; ip link set lo up; {script}");
    let mut shell = std::process::Command::new("unshare");
    Ran::of(shell.args(["-rn", "sh", "-c", &script, env!("CARGO_BIN_EXE_cepctl")]))
}

#[test]
fn an_interface_name_works_as_a_zone() {
    let ran = alone(
        "ip address add fe80::2/64 dev lo nodad; ip address add fe80::3/64 dev lo nodad
         timeout 60 $0 listen [fe80::2%lo]:1 --count 1 | { read -r _; $0 connect [fe80::2%lo]:1 --from fe80::3%lo; }",
    );
    assert!(ran.stdout.contains("established"), "{ran:?}");
    assert!(run("connect [fe80::2%nowhere]:1").stderr.contains("nowhere"));
}

#[test]
fn both_ends_on_one_address_are_told_what_to_type() {
    let ran = alone(
        "ip address add 192.0.2.1/24 dev lo
         timeout 2 $0 listen 192.0.2.1:1 | { read -r _; $0 connect 192.0.2.1:1; }",
    );
    ran.complains(1, "--from");
}
