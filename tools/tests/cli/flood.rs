//! A listener under a flood.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use rdma_cep::mad::{CommId, Datagram, Dreq, Mad, Qpn, Req, TimeExponent};
use rdma_cep::transport::{Transport, Udp, UdpOptions};
use rdma_cep::{Config, ConnectParams, Instant, Manager, Target};
use rustix::process::Signal;

use crate::run::*;

const BURST: usize = 64;

/// Waits until the listener has read all that was sent, so that the flood is not simply lost.
fn keep_pace(udp: &mut Udp, listener: IpAddr, mark: u64) {
    let dreq =
        Datagram::new(udp.route(listener).unwrap(), Mad::new(mark, &Dreq::default()).as_bytes());
    for _ in 0..60 {
        udp.send(&[dreq]).unwrap();
        let mut answered = false;
        while !answered && udp.wait(Some(Duration::from_secs(1))).is_ok() {
            let seen =
                &mut |_: &_, mad: &[u8; 256]| answered |= Mad::parse(mad).unwrap().tid() == mark;
            if udp.receive(seen).unwrap() == 0 {
                break;
            }
        }
        if answered {
            return;
        }
    }
    panic!("the listener stopped answering");
}

#[test]
fn a_million_junk_packets_and_a_hundred_thousand_abandoned_requests_leave_room_for_others() {
    let ((ip, port), (flooder, _)) = (free_socket(), free_socket());
    let mut server =
        Background::start(&mut cepctl(&format!("listen {ip}:1 --udp-port {port} --json")));
    server.expect("listening");
    let lines = server.lines.take().unwrap();
    let last_line = std::thread::spawn(|| lines.map_while(Result::ok).last().unwrap());
    let (listener, flooder): (IpAddr, IpAddr) = (ip.parse().unwrap(), flooder.parse().unwrap());
    let mut udp = UdpOptions::new().port(port).bind(flooder).unwrap();
    let (route, plain) = (udp.route(listener).unwrap(), UdpSocket::bind((flooder, 0)).unwrap());

    // Most junk is framed well, so that it gets as far as the manager.
    let mut random = fastrand::Rng::with_seed(1);
    for burst in 0..1_000_000 / BURST as u64 {
        let mut junk = [[0; 256]; BURST];
        random.fill(junk.as_flattened_mut());
        udp.send(&junk[2..].iter().map(|mad| Datagram::new(route, mad)).collect::<Vec<_>>())
            .unwrap();
        for len in [280, random.usize(..600)] {
            plain.send_to(&junk.as_flattened()[..len], (listener, port)).unwrap();
        }
        keep_pace(&mut udp, listener, u64::MAX - burst);
    }

    let mut manager = Manager::new(Config::default(), 1);
    manager
        .connect(
            Instant::ORIGIN,
            &Target::ip(SocketAddr::new(flooder, 1), SocketAddr::new(listener, 1)),
            &ConnectParams::new(Qpn::MAX),
        )
        .unwrap();
    let mut mad = *Mad::parse(manager.poll_transmit().unwrap().mad()).unwrap();
    for number in 1..=100_000 {
        let req = mad.get_mut::<Req>().unwrap();
        let path = *req.primary_path().set_ack_timeout(TimeExponent::MAX);
        req.set_local_comm_id(CommId::new(number))
            .set_local_qpn(Qpn::masked(number))
            .set_primary_path(path);
        req.set_local_response_timeout(TimeExponent::MAX)
            .set_remote_response_timeout(TimeExponent::MAX);
        udp.send(&[Datagram::new(route, mad.as_bytes())]).unwrap();
        if number % 50 == 0 {
            keep_pace(&mut udp, listener, 1 << 40 | u64::from(number));
        }
    }

    let other = run(&format!("connect {ip}:1 --udp-port {port} --json")).json();
    assert_eq!([&other[3]["established.active"], &other[3]["retry.req"]], [1, 0]);
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let peak_kib: u64 =
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    println!("peak memory: {} MiB", peak_kib / 1024);
    assert!(peak_kib < 64 * 1024, "about 29,000 abandoned requests, at under 2 KiB each");

    server.signal(Signal::TERM);
    let counters: serde_json::Value = serde_json::from_str(&last_line.join().unwrap()).unwrap();
    let count = |name: &str| counters[name].as_u64().unwrap();
    // On IPv4, one junk packet in 65,536 has an ICRC that passes.
    let junk = count("malformed") + count("bad_icrc") + count("data_packets");
    assert_eq!([junk, count("rx.req")], [1_000_000, 100_001]);
    assert!(count("limit.half_open") > 0);
}
