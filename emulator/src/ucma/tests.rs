//! States that a program takes too long to reach.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rdma_cep::mad::{Gid, Guid, Route, ServiceLevel};
use rdma_cep::transport::Location;
use rdma_cep::{ConnectParams, Qpn, Target};

use super::abi::address::Address;
use super::host::{IpRoute, RouteQuery};
use super::*;

const CHANNEL: ChannelKey = 1;
const ADAPTER: Adapter = Adapter {
    key: 1,
    guid: Guid::new(1),
    device_index: None,
    port: 1,
    is_roce: true,
    first_gid: Gid::NONE,
    default_tos: 0,
};

/// One adapter, which has every address and reaches none.
struct AnyPort(Manager);

impl Host for AnyPort {
    fn now(&self) -> Instant {
        Instant::ORIGIN
    }

    fn manager(&mut self, _: AdapterKey) -> (Instant, &mut Manager) {
        (Instant::ORIGIN, &mut self.0)
    }

    fn locate(&mut self, _: AdapterKey, _: &Route) -> Option<Location> {
        Some(Location::default())
    }

    fn has_address(&mut self, _: IpAddr) -> bool {
        true
    }

    fn route(&mut self, _: RouteQuery) -> rustix::io::Result<IpRoute> {
        Err(rustix::io::Errno::NETUNREACH)
    }

    fn service_level(&mut self, _: u32, _: u8) -> ServiceLevel {
        ServiceLevel::default()
    }

    fn join_group(&mut self, _: u32, _: Ipv4Addr) -> rustix::io::Result<()> {
        Ok(())
    }

    fn leave_group(&mut self, _: u32, _: Ipv4Addr) {}
}

/// A device with [`CHANNEL`] open.
fn device() -> (Device, AnyPort) {
    let (mut device, mut host) = (Device::new(0), AnyPort(Manager::new(config(), 1)));
    device.on(&mut host).add_adapter(ADAPTER);
    device.open(CHANNEL, Owner::default());
    (device, host)
}

/// A device whose wildcard listener has the key after `last_id`, and the key of a request that waits for it.
fn with_a_request(last_id: IdKey) -> (Device, AnyPort, IdKey) {
    let [own, peer] = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 7471)));
    let (mut state, mut host) = device();
    state.last_id = last_id;
    let mut device = state.on(&mut host);
    let listener = device.create(CHANNEL, 7, Space::Tcp as u16, 0).unwrap();
    device
        .bind(listener, Address::Ip(([0; 4], 7471).into()))
        .and_then(|()| device.listen(listener))
        .unwrap();

    let mut client = Manager::new(Config::default(), 2);
    client.connect(Instant::ORIGIN, &Target::ip(peer, own), &ConnectParams::new(Qpn::MAX)).unwrap();
    let (route, req) = (Route::ip(own.ip(), peer.ip()), client.poll_transmit().unwrap());
    device.host.0.handle_mad(Instant::ORIGIN, &route, req.mad());
    device.react();
    let request = device.last_id;
    assert!(device.id(request).is_hidden);
    (state, host, request)
}

#[test]
fn a_channel_closes_though_a_requests_key_has_wrapped_below_its_listeners() {
    let (mut device, mut host, request) = with_a_request((1 << 31) - 2);
    assert_eq!(request, 0);
    device.on(&mut host).close(CHANNEL);
    assert_eq!(device.entries(0).count(), 0);
}

#[test]
fn an_adapter_takes_its_unreported_requests_with_it_and_leaves_the_wildcard_listening() {
    let (mut device, mut host, _) = with_a_request(0);
    device.on(&mut host).remove_adapter(ADAPTER.key);
    assert!(!device.has_events(CHANNEL));
    assert_eq!(
        device.entries(0).map(|entry| entry.id.stage).collect::<Vec<_>>(),
        [Stage::Listening]
    );
}
