//! The UDP transport over loopback.

use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use rdma_mad::roce::{DataPacket, Flow};
use rdma_mad::{Datagram, MAD_LEN, Route};
use umad_io::{Transport, Udp, UdpOptions};

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn bind(address: &str, options: UdpOptions) -> Udp {
    options.port(0).bind(ip(address)).unwrap()
}

/// Receives until `packets` were taken, and gives the route and first byte of each good one.
fn take(udp: &mut Udp, packets: usize) -> Vec<(Route, u8)> {
    let (mut taken, mut good) = (0, Vec::new());
    while taken < packets {
        udp.wait(Some(Duration::from_secs(10))).unwrap();
        let batch = udp.receive(&mut |route, mad| good.push((*route, mad[0]))).unwrap();
        assert_ne!(batch, 0, "only {taken} of {packets} packets came");
        taken += batch;
    }
    good
}

#[test]
fn a_batch_arrives_in_order_with_and_without_offload() {
    let cases = [
        ("127.0.0.1", "127.0.0.1"),
        ("::1", "::1"),
        ("0.0.0.0", "127.0.0.9"),
        ("::", "127.0.0.9"),
        ("::", "::1"),
    ];
    for ((local, peer), offload) in cases.into_iter().flat_map(|case| [(case, true), (case, false)])
    {
        let mut udp = bind(local, UdpOptions::new().offload(offload));
        let route = udp.route(ip(peer)).unwrap();
        let mut batch: Vec<_> = (0..150).map(|n| Datagram::new(route, &[n; MAD_LEN])).collect();
        batch[70] = batch[70].repeated();
        udp.send(&batch).unwrap();

        let back = Route::ip(ip(peer), route.local_gid.ip());
        assert_eq!(take(&mut udp, 150), (0..150).map(|n| (back, n)).collect::<Vec<_>>());
    }
}

#[test]
fn the_partition_travels_in_the_packet() {
    let mut udp = bind("127.0.0.1", UdpOptions::new());
    let mut route = udp.route(ip("127.0.0.1")).unwrap();
    route.pkey = rdma_mad::PKey::new(0x8002);
    udp.send(&[Datagram::new(route, &[1; MAD_LEN])]).unwrap();
    assert_eq!(take(&mut udp, 1), [(route, 1)]);
}

#[test]
fn a_route_that_cannot_be_used_costs_only_its_own_mads() {
    let mut udp = bind("127.0.0.1", UdpOptions::new());
    let good = udp.route(ip("127.0.0.1")).unwrap();
    let other_family = Route::ip(ip("127.0.0.1"), ip("::1"));
    let broadcast = Route::ip(ip("127.0.0.1"), ip("127.255.255.255"));
    let routes = [other_family, good, broadcast, broadcast, good, other_family, good];
    udp.send(&routes.map(|route| Datagram::new(route, &[1; MAD_LEN]))).unwrap();
    assert_eq!(take(&mut udp, 3).len(), 3);
    assert_eq!(udp.stats().send_errors, 4);
}

#[test]
fn a_device_that_refuses_offload_gets_single_datagrams() {
    let mut udp = bind("127.0.0.1", UdpOptions::new());
    let (on, fd) = (1i32, std::os::fd::AsRawFd::as_raw_fd(&std::os::fd::AsFd::as_fd(&udp)));
    #[allow(unsafe_code)]
    // SAFETY: the kernel reads the four bytes of `on`. Without checksums it refuses to segment.
    let set = unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_NO_CHECK, (&raw const on).cast(), 4)
    };
    assert_eq!(set, 0);
    let route = udp.route(ip("127.0.0.1")).unwrap();
    udp.send(&[Datagram::new(route, &[1; MAD_LEN]); 100]).unwrap();
    assert_eq!((take(&mut udp, 100).len(), udp.stats().send_errors), (100, 0));
}

#[test]
fn bad_packets_are_counted_and_the_icrc_check_can_be_turned_off() {
    for (verify, delivered, bad_icrc) in [(true, 0, 1), (false, 1, 0)] {
        let mut udp = bind("127.0.0.1", UdpOptions::new().verify_icrc(verify));
        let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
        let flow = Flow::new(peer.local_addr().unwrap(), udp.local_addr()).unwrap();
        let mut damaged = *flow.frame(&[0; MAD_LEN], 0).as_bytes();
        damaged[100] ^= 1;
        for packet in [&damaged[..], &[], &[0x64; 279], &[0; 2000]] {
            peer.send_to(packet, udp.local_addr()).unwrap();
        }
        assert_eq!(take(&mut udp, 4).len(), delivered);
        assert_eq!((udp.stats().bad_icrc, udp.stats().malformed), (bad_icrc, 3));
    }
}

#[test]
fn a_flipped_bit_does_not_pass_for_a_change_of_dont_fragment() {
    let mut udp = bind("127.0.0.1", UdpOptions::new());
    let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
    let flow = Flow::new(peer.local_addr().unwrap(), udp.local_addr()).unwrap();
    let mad = |first| flow.frame(&[first; MAD_LEN], 7).as_bytes().to_vec();
    // The same bytes for QP 9 are a datagram of the data path.
    let data = |first| {
        let mut bytes = mad(first);
        bytes[7] = 9;
        let icrc = flow.icrc(DataPacket::parse(&bytes).unwrap().bth(), &[&bytes[12..276]], 7);
        [&bytes[..276], &icrc].concat()
    };
    let flipped = |mut bytes: Vec<u8>| {
        bytes[173] ^= 8;
        bytes
    };
    // The last of each kind is the repeat of a sender that really has begun to allow fragments.
    let mads = [mad(1), flipped(mad(2)), mad(3), flipped(mad(4)), flipped(mad(4))];
    for packet in mads.iter().chain(&[data(1), flipped(data(2)), flipped(data(2))]) {
        peer.send_to(packet, udp.local_addr()).unwrap();
    }
    assert_eq!(take(&mut udp, 8).iter().map(|(_, first)| *first).collect::<Vec<_>>(), [1, 3, 4]);
    assert_eq!((udp.stats().bad_icrc, udp.stats().data_packets), (3, 2));
}

#[test]
fn a_failure_to_bind_names_its_cause() {
    let first = bind("127.0.0.1", UdpOptions::new());
    let taken =
        UdpOptions::new().port(first.local_addr().port()).bind(ip("127.0.0.1")).unwrap_err();
    assert!(taken.kind() == ErrorKind::AddrInUse && taken.to_string().contains("rdma_rxe"));
    let foreign = Udp::bind(ip("203.0.113.77")).unwrap_err();
    assert!(foreign.to_string().contains("not an address of this host"));
}
