//! An endpoint that shares its port with a data path, and that hears of a failing network.

use std::io::ErrorKind;
use std::sync::mpsc::channel;
use std::time::Duration;

use rdma_cep::mad::roce::{Bth, Opcode, Reth};
use rdma_cep::mad::{Mtu, Psn, Unreachable};
use rdma_cep::transport::UdpOptions;
use rdma_cep::*;
use rdma_cep_tests::lab::eventually;

use crate::scene::*;

#[test]
fn data_passes_beside_the_cm_in_the_connections_class_and_frees_the_port_with_it() {
    let ([mut server, client], (heard, hear)) = (udp_pair(), channel());
    let (sender, address) = (client.data_sender(), client.local_addr());
    server.on_data(move |route, packet| {
        heard
            .send((*route, *packet.bth(), packet.reth().copied(), packet.data().to_vec()))
            .unwrap();
    });
    let scene = Scene::on([server.into(), client.into()], &Config::default());
    let connecting = scene.client.connect(scene.address, &offer().traffic_class(104));
    let _theirs = scene.request().accept(&grant());
    let attrs = finish(connecting).unwrap().qp_attrs(QpStage::ReadyToReceive).unwrap();
    let (path, reth) = (attrs.path.unwrap(), Reth::new(1, 2, 3));
    let bth = Bth::new(Opcode::WRITE_ONLY, attrs.dest_qp_num.unwrap(), Psn::masked(9));

    // 248 bytes make a packet of a MAD's size.
    for len in [0, 1, 2, 3, 248, 4096] {
        sender.send(&path, &bth, reth.as_bytes(), &vec![7; len]).unwrap();
        let (route, heard, heard_reth, data) = hear.recv_timeout(PATIENCE).unwrap();
        assert_eq!((route.remote_gid.ip(), route.traffic_class), (CLIENT, 104));
        assert_eq!((heard.psn(), heard_reth, data), (bth.psn(), Some(reth), vec![7; len]));
    }
    let counters = eventually("the count", || {
        Some(scene.server.counters()).filter(|counters| counters[Counter::DataPackets] == 6)
    });
    assert_eq!([counters[Counter::Malformed], counters[Counter::BadIcrc]], [0, 0]);
    assert_eq!(
        sender.send(&path, &bth, &[], &[0; 5000]).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );

    finish(scene.client.shutdown(PATIENCE)).unwrap();
    assert_eq!(sender.send(&path, &bth, &[], &[]).unwrap_err().kind(), ErrorKind::NotConnected);
    std::net::UdpSocket::bind(address).unwrap();
}

#[test]
fn icmp_is_counted_and_named_and_costs_no_other_peer_a_message() {
    let scene = Scene::new(Via::Udp);
    let closed = ([127, 0, 0, 77], 1).into();
    let connecting = scene.client.connect(closed, &offer().timeout(Duration::from_secs(1)));
    scene.connect();
    let why = eventually("ICMP", || scene.client.unreachable(connecting.cid()?).unwrap());
    assert_eq!(why, Unreachable::Port);
    let ended = ending(connecting);
    assert!(
        ended.outcome == Outcome::TimedOut && ended.to_string().contains("ICMP port"),
        "{ended}"
    );
    let counters = scene.client.counters();
    assert!(
        counters[Counter::IcmpUnreachable] > 0 && counters[Counter::Errors] == 0,
        "{counters:?}"
    );
}

#[test]
fn an_endpoint_offers_no_more_than_its_transport_carries() {
    let small = UdpOptions::new().port(0).max_mtu(Mtu::BYTES_512).bind(SERVER).unwrap();
    let endpoint = Endpoint::open(small).unwrap();
    let listener = endpoint.listen((SERVER, 0).into()).unwrap();
    let _connecting = endpoint.connect(listener.local_addr(), &offer().mtu(Mtu::BYTES_4096));
    let attrs = finish(listener.request()).unwrap().qp_attrs(QpStage::ReadyToReceive).unwrap();
    assert_eq!(attrs.path_mtu, Some(Mtu::BYTES_512));
}

pub(crate) fn each_side_knows_who_disconnected(via: Via) {
    let mut config = Config::default();
    config.keepalive = Some(Duration::from_secs(1));
    let [ours, theirs] = Scene::on(via.providers(), &config).connect();
    assert_eq!(ours.disconnect_reason(), None);
    finish(ours.disconnect()).and(finish(theirs.disconnected())).unwrap();
    assert_eq!(
        [ours, theirs].map(|end| end.disconnect_reason().unwrap()),
        [DisconnectReason::ByUs, DisconnectReason::ByPeer]
    );
}
