//! The keepalive on a lossy network.

use std::net::SocketAddr;
use std::time::Duration;

use rdma_cep::mad::ServiceId;
use rdma_cep::sim::{Faults, Network};
use rdma_cep::*;

#[test]
fn a_fifth_of_all_packets_lost_ends_nothing_in_an_hour_and_a_partition_ends_both_sides() {
    for seed in 0..10 {
        let (mut network, mut config) = (Network::new(seed), Config::default());
        config.keepalive = Some(Duration::from_secs(1));
        let ends = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 1)));
        let [client, server] = ends.map(|end| network.add_host(end.ip(), config.clone()));
        network.set_faults(Faults::new().loss(0.2));
        network.manager_mut(server).listen(&ListenParams::new(ServiceId::tcp(1))).unwrap();
        let (start, qpn) = (network.now(), Qpn::masked(7));
        let target = Target::ip(ends[0], ends[1]);
        network.manager_mut(client).connect(start, &target, &ConnectParams::new(qpn)).unwrap();

        let cut = start + Duration::from_secs(3600);
        while let Some((host, event)) = network.next_event_until(cut) {
            let (now, manager) = (network.now(), network.manager_mut(host));
            match event.kind {
                EventKind::Request => {
                    manager.accept(now, event.cid, &AcceptParams::new(qpn)).unwrap()
                }
                EventKind::Reply => manager.confirm(now, event.cid, &[]).unwrap(),
                kind => assert_eq!(kind, EventKind::Established, "seed {seed}"),
            }
        }
        assert!(network.manager_mut(client).counters()[Counter::KeepaliveProbes] > 3600);

        network.set_partitioned(client, server, true);
        let mut reasons = Vec::new();
        while let Some((host, event)) = network.next_event_until(cut + Duration::from_secs(15)) {
            reasons.push(network.manager_mut(host).disconnect_reason(event.cid).unwrap());
            network.manager_mut(host).destroy(cut, event.cid).unwrap();
        }
        assert_eq!(reasons, [Some(DisconnectReason::Keepalive); 2]);
    }
}
