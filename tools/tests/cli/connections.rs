//! `demo`, `ports`, `listen`, `connect` and `bench`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use rustix::net::{AddressFamily, SocketType};
use rustix::process::Signal;
use serde_json::Value;

use crate::run::*;

fn events(lines: &[Value]) -> Vec<&str> {
    lines.iter().map(|line| line["event"].as_str().unwrap()).collect()
}

#[test]
fn the_demo_shows_its_messages_and_their_data() {
    let demo = run("demo");
    for part in [" REQ ", " REP ", " RTU ", " DREQ ", " DREP ", " REJ ", r#"REP) = "welcome""#] {
        assert!(demo.status == 0 && demo.stdout.contains(part), "{part}: {demo:?}");
    }
}

#[test]
fn listen_and_connect_exchange_full_private_data_and_wireshark_reads_the_capture() {
    let (req, rep, pcap) =
        ("a1".repeat(56), "b2".repeat(196), tempfile::NamedTempFile::new().unwrap());
    let (mut server, address) = listener(&format!("--count 1 --qpn 0x22 --pdata-hex {rep}"));
    let client = run(&format!(
        "connect {address} --json --no-early-repeats --qpn 17 --pdata-hex {req} --pcap {}",
        pcap.path().display()
    ))
    .json();
    assert_eq!(events(&client), ["reply", "established", "disconnected", "counters"]);
    assert_eq!([&client[0]["pdata"], &server.expect("request")["pdata"]], [&rep, &req]);
    let established = server.expect("established");
    assert_eq!([&client[1]["remote_qpn"], &established["remote_qpn"]], [0x22, 17]);
    assert_eq!(client[1]["sq_psn"], established["rq_psn"]);
    server.expect("disconnected");
    assert_eq!([&server.expect("counters")["rx.dreq"], &client[3]["rx.drep"]], [1, 1]);
    assert!(server.child.wait().unwrap().success());

    if let Some(kinds) = tool(
        "tshark",
        ["-r", pcap.path().to_str().unwrap(), "-Tfields", "-e", "infiniband.mad.attributeid"],
    ) {
        assert_eq!(kinds, b"0x0010\n0x0013\n0x0014\n0x0015\n0x0016\n");
    }
}

#[test]
fn a_reject_fails_the_connect_and_a_peers_bytes_stay_text() {
    let (mut server, address) = listener("--reject --delay 20ms --pdata-hex 1b5b324a6e6f20776179");
    let json = run(&format!("connect {address} --json"));
    json.complains(1, "rejected by the peer's application");
    assert_eq!(
        (events(&json.lines()), &json.lines()[0]["reason"]),
        (vec!["rejected", "counters"], &28.into())
    );
    server.expect("request");
    server.expect("rejected");
    assert!(
        run(&format!("connect {address}")).stdout.ends_with("private data \"\\x1b[2Jno way\"\n")
    );
}

#[test]
fn each_bad_input_gives_one_line_and_its_status() {
    let ((_server, address), (silent, port)) = (listener(""), free_socket());
    for (args, status, words) in [
        (format!("connect {address} --pdata {}", "x".repeat(57)), 2, "the limit is 56"),
        (format!("listen {address} --pdata {}", "x".repeat(197)), 2, "the limit is 196"),
        (format!("listen {address} --reject --pdata {}", "x".repeat(149)), 2, "the limit is 148"),
        (
            format!("connect {silent}:1 --via socket --pdata {}", "x".repeat(69)),
            2,
            "the limit is 68",
        ),
        (format!("connect {address} --via socket"), 2, "only to --via udp"),
        (format!("listen {address}"), 1, "is taken"),
        ("listen 203.0.113.9:1".into(), 1, "not an address of this host"),
        ("listen 203.0.113.9:1 --via umad".into(), 1, "RDMA port"),
        (format!("connect {}", address.replace(":7471", ":9")), 1, "reason 8 (invalid service ID)"),
        (format!("connect {silent}:1 --udp-port {port} --timeout 50ms"), 1, "no answer in time"),
        (format!("connect {address} --from ::1"), 1, "one IP version"),
        (format!("connect {address} --pcap /nonexistent/file"), 1, "its folder does not exist"),
    ] {
        run(&args).complains(status, words);
    }
    assert_eq!(
        [run("connect nowhere").status, run("connect 127.0.0.1:1 --qpn 0x1000000").status],
        [2, 2]
    );
}

#[test]
fn a_signal_closes_connections_in_order_on_either_side() {
    for (signal, to_server) in [(Signal::TERM, true), (Signal::INT, false)] {
        let (mut server, address) = listener("--count 1");
        let mut client =
            Background::start(&mut cepctl(&format!("connect {address} --hold 1h --json")));
        for (side, first) in [(&mut server, "request"), (&mut client, "reply")] {
            side.expect(first);
            side.expect("established");
        }
        if to_server { &server } else { &client }.signal(signal);
        for side in [&mut server, &mut client] {
            side.expect("disconnected");
            side.expect("counters");
            assert!(side.child.wait().unwrap().success());
        }
    }
}

#[test]
fn metrics_are_served_where_they_are_asked_for() {
    let (ip, port) = free_socket();
    let mut server = Background::start(&mut cepctl(&format!(
        "listen {ip}:1 --udp-port {port} --json --metrics {ip}:0"
    )));
    let metrics = server.expect("listening")["metrics"].as_str().unwrap().to_owned();
    run(&format!("connect {ip}:1 --udp-port {port} --json")).json();
    let (_idle, mut stream, mut page) =
        (TcpStream::connect(&metrics), TcpStream::connect(&metrics).unwrap(), String::new());
    stream
        .write_all(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut page))
        .unwrap();
    for line in [
        "HTTP/1.1 200 OK",
        "rdma_cep_rx_total{kind=\"req\"} 1",
        "rdma_cep_malformed_total 0",
        "# EOF",
    ] {
        assert!(page.lines().any(|own| own == line), "{line}: {page}");
    }
    assert!(TcpStream::connect(metrics.replace(&ip, "127.0.2.1")).is_err());
}

fn short_of_descriptors(options: &str) -> (Background, std::net::SocketAddr) {
    let (ip, _) = free_socket();
    let script = format!(
        "ulimit -n 40; exec {} listen {ip}:0 --via socket --json {options}",
        env!("CARGO_BIN_EXE_cepctl")
    );
    let mut server = Background::start(Command::new("sh").args(["-c", &script]));
    let address = server.expect("listening")["address"].as_str().unwrap().parse().unwrap();
    (server, address)
}

#[test]
fn the_socket_cm_survives_running_out_of_descriptors() {
    let (mut server, address) = short_of_descriptors("--count 1");
    let _silent: Vec<_> = (0..100)
        .map(|_| TcpStream::connect((address.ip(), address.port() + 1000)).unwrap())
        .collect();

    assert_eq!(
        events(&run(&format!("connect {address} --via socket --pdata hi --json")).json())[..2],
        ["reply", "established"]
    );
    assert_eq!(server.expect("request")["pdata"], "6869");
    server.expect("established");
    server.expect("disconnected");
    assert_ne!(server.expect("counters")["limit.descriptors"], 0);
}

/// The smallest REQ of the socket CM.
fn socket_req() -> [u8; 148] {
    let mut req = [0; 148];
    (req[1], req[3], req[63]) = (9, 1, 2);
    req
}

#[test]
fn requests_that_are_never_confirmed_cannot_keep_every_descriptor() {
    // From one address, and from so many that none has the most.
    for hosts in [1, 50] {
        let (mut server, address) = short_of_descriptors("");
        let lines = server.lines.take().unwrap();
        std::thread::spawn(|| lines.count());
        let hoard = |count: u8| {
            let socket =
                rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
            rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 3, 1 + count % hosts], 0)))
                .unwrap();
            rustix::net::connect(&socket, &SocketAddr::new(address.ip(), address.port() + 1000))
                .unwrap();
            let mut stream = TcpStream::from(socket);
            // A connection that was still silent may have been closed already.
            let _ = stream.write_all(&socket_req());
            stream
        };
        let _hoarded: Vec<_> = (0..50).map(hoard).collect();
        run(&format!("connect {address} --via socket --from 127.0.0.9 --timeout 30s --json"))
            .json();
    }
}

#[test]
fn the_client_that_gets_the_last_descriptor_keeps_it() {
    let (server, address) = short_of_descriptors("");
    let is_free =
        |fd: &u8| std::fs::read_link(format!("/proc/{}/fd/{fd}", server.child.id())).is_err();
    let free = (0..40).filter(is_free).count();
    let clients: Vec<_> = (0..free)
        .map(|_| TcpStream::connect((address.ip(), address.port() + 1000)).unwrap())
        .collect();
    // Long enough for all of them to be overdue. But nobody else is asking for a descriptor.
    std::thread::sleep(std::time::Duration::from_millis(500));
    for mut client in &clients {
        client.write_all(&socket_req()).unwrap();
        client.read_exact(&mut [0; 148]).unwrap();
    }
}

#[test]
fn only_a_client_that_is_overdue_gives_up_its_descriptor() {
    let (mut server, address) = short_of_descriptors("");
    let lines = server.lines.take().unwrap();
    std::thread::spawn(|| lines.count());
    let dial = || {
        let mut client = TcpStream::connect((address.ip(), address.port() + 1000)).unwrap();
        client.write_all(&socket_req()).unwrap();
        client
    };
    let mut established = dial();
    established.read_exact(&mut [0; 148]).unwrap();
    established.write_all(&[0, 9, 0, 5]).unwrap();
    // None of these confirms, and the last has to wait until the first is overdue.
    let start = std::time::Instant::now();
    let mut unconfirmed: Vec<_> = (0..40).map(|_| dial()).collect();
    unconfirmed[39].read_exact(&mut [0; 148]).unwrap();
    assert!(start.elapsed().as_secs() >= 1);
    established.set_nonblocking(true).unwrap();
    assert_eq!(established.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn over_tcp_the_keepalive_ends_a_connection_that_is_cut_off() {
    let script = format!(
        "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up
         cepctl() {{ timeout 100 {} \"$@\" --via socket; }}
         exec 3< <(cepctl listen 127.0.0.1:1); read <&3
         exec 4< <(cepctl connect 127.0.0.1:1 --keepalive 1s --hold 40s --json); read <&4; read <&4
         ip address flush dev lo; cat <&4",
        env!("CARGO_BIN_EXE_cepctl")
    );
    let namespaces = "--map-root-user --net --pid --kill-child bash -c".split(' ');
    if let Some(output) = tool("unshare", namespaces.chain([script.as_str()])) {
        let output = String::from_utf8(output).unwrap();
        assert!(output.contains(r#""why":"keepalive""#), "{output}");
    }
}

#[test]
fn one_source_port_serves_connections_to_different_peers() {
    let script = format!(
        "set -e; PATH=$PATH:/usr/sbin:/sbin; ip link set lo up
         echo 50000 50000 >/proc/sys/net/ipv4/ip_local_port_range
         cepctl() {{ timeout 60 {} \"$@\" --via socket; }}
         exec 3< <(cepctl listen 127.0.0.1:101); read <&3
         exec 4< <(cepctl listen 127.0.0.1:102); read <&4
         exec 5< <(cepctl connect 127.0.0.1:101 --from 127.0.0.2 --hold 60s); read <&5
         cepctl connect 127.0.0.1:102 --from 127.0.0.2",
        env!("CARGO_BIN_EXE_cepctl")
    );
    let namespaces = "--map-root-user --net --pid --kill-child bash -c".split(' ');
    if let Some(output) = tool("unshare", namespaces.chain([script.as_str()])) {
        assert!(String::from_utf8(output).unwrap().contains("established"));
    }
}

#[test]
fn a_link_that_is_down_is_named_at_once() {
    for from in ["", "--from 192.0.2.1"] {
        let script = format!(
            "PATH=$PATH:/usr/sbin:/sbin; ip link add wire0 type bridge; ip address add 192.0.2.1/24 dev wire0
             {} connect 192.0.2.2:1 --timeout 5s {from} 2>&1; echo status $?",
            env!("CARGO_BIN_EXE_cepctl")
        );
        if let Some(output) = tool("unshare", ["--map-root-user", "--net", "sh", "-c", &script]) {
            let output = String::from_utf8(output).unwrap();
            assert!(
                output.contains("the link wire0 is down") && output.ends_with("status 1\n"),
                "{output}"
            );
        }
    }
}

#[test]
fn bench_runs_alone_and_against_a_listener_and_reports_failures() {
    let (mut server, address) = listener("");
    let lines = server.lines.take().unwrap();
    std::thread::spawn(|| lines.count());
    for args in ["bench --window 1", "bench --window 300", &format!("bench {address}")] {
        let report = &run(&format!("{args} --cycles 2000 --json")).json()[0];
        assert_eq!([&report["cycles"], &report["failed"]], [2000, 0], "{args}");
    }
    run(&format!("bench {} --json", address.replace(":7471", ":9")))
        .complains(1, "nothing listens");
}

#[test]
fn bench_takes_the_socket_cm() {
    let report = &run("bench --via socket --cycles 300 --window 8 --idle 5 --json").json()[0];
    assert_eq!([&report["cycles"], &report["failed"]], [300, 0]);

    let (mut server, address) = short_of_descriptors("--count 20");
    let bench = format!("bench {address} --via socket --cycles 20 --window 4 --json");
    assert_eq!(run(&bench).json()[0]["cycles"], 20);
    assert_eq!(server.expect("request")["pdata"].as_str().unwrap().len(), 2 * 56);
    server.lines.take().unwrap().count();
    server.child.wait().unwrap();
    run(&bench).complains(1, "nothing listens");
}

#[test]
fn bench_keeps_its_idle_connections_until_the_cycles_are_over() {
    let report = &run("bench --idle 500 --cycles 300 --window 16 --json").json()[0];
    assert_eq!([&report["cycles"], &report["failed"]], [300, 0]);

    let (mut server, address) = listener("");
    assert_eq!(run(&format!("bench {address} --idle 1 --cycles 1 --json")).json()[0]["cycles"], 1);
    let [idle, cycle] = [(); 2].map(|()| {
        server.expect("request");
        server.expect("established")["cid"].clone()
    });
    assert_eq!(server.expect("disconnected")["cid"], cycle);
    assert_eq!(server.expect("disconnected")["cid"], idle);
    run(&format!("bench {} --idle 1", address.replace(":7471", ":9")))
        .complains(1, "1 idle connection failed");
}

#[test]
fn ports_version_completions_and_the_manual_are_there() {
    assert!(
        run("ports --json")
            .json()
            .iter()
            .any(|line| line["via"] == "udp" && line["address"] == "127.0.0.1")
    );
    assert_eq!(run("--version").stdout, concat!("cepctl ", env!("CARGO_PKG_VERSION"), "\n"));
    assert!(
        run("completions bash").stdout.contains("--pdata-hex")
            && run("man").stdout.contains(".TH cepctl 1")
    );
}
