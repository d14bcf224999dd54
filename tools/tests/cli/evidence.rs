//! What `--pcap` keeps.

use std::net::UdpSocket;

use rustix::process::Signal;

use crate::forms::{frames_of, own_frames};
use crate::run::*;

#[test]
fn it_holds_what_was_dropped_with_its_real_headers() {
    let pcap = tempfile::NamedTempFile::new().unwrap();
    let (mut server, address) = listener(&format!("--pcap {}", pcap.path().display()));
    let (ip, udp_port) = address.split_once(":7471 --udp-port ").unwrap();
    let peer = UdpSocket::bind((free_socket().0, 0)).unwrap();
    rustix::net::sockopt::set_ip_tos(&peer, 104).unwrap();
    // This REQ's ICRC is right for other addresses.
    let req = own_frames().swap_remove(0).bytes.split_off(42);
    for payload in [&req[..], &req[..100]] {
        peer.send_to(payload, format!("{ip}:{udp_port}")).unwrap();
    }
    run(&format!("connect {address} --json")).json();
    server.signal(Signal::TERM);
    assert!(server.child.wait().unwrap().success());

    let frames = frames_of(pcap.path());
    let (damaged, short) = (&frames[0].bytes, &frames[1].bytes);
    // The ICRC changes with the port, which is written as 4791.
    assert_eq!((&damaged[28..304], &short[28..]), (&req[..276], &req[..100]));
    assert_eq!(
        (damaged[1], &damaged[20..22]),
        (104, &peer.local_addr().unwrap().port().to_be_bytes()[..])
    );
    let verdicts = Ran::of(cepctl("decode --json").arg(pcap.path())).lines();
    let verdicts: Vec<_> = verdicts.iter().map(|line| line["icrc"].as_str().unwrap()).collect();
    assert_eq!(verdicts, ["bad", "good", "good", "good", "good", "good"]);
}

#[test]
fn a_full_disk_ends_the_listener_in_order() {
    // A pipe whose reader has left fails as a full disk does, but when the test chooses.
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("evidence");
    tool("mkfifo", [&path]).unwrap();
    let reader = std::thread::spawn({
        let path = path.clone();
        || std::fs::File::open(path).unwrap()
    });
    let (mut server, address) = listener(&format!("--pcap {}", path.display()));
    let mut client = Background::start(&mut cepctl(&format!("connect {address} --hold 1h --json")));
    client.expect("reply");
    client.expect("established");
    server.expect("request");
    server.expect("established");
    drop(reader.join().unwrap());
    run(&format!("connect {address} --from {} --timeout 2s", free_socket().0));
    assert_eq!(client.expect("disconnected")["why"], "peer");
    assert_eq!(server.child.wait().unwrap().code(), Some(1));
}
