//! States that a program takes too long, or must lie, to reach.

use std::net::{IpAddr, SocketAddr};

use rdma_cep::mad::{Gid, Guid, Route};
use rdma_cep::{ConnectParams, Instant, Manager, Qpn, Target};

use super::host::{Adapter, Indexes};
use super::*;
use crate::serve::abi::address::Address;

const CHANNEL: ChannelKey = 1;

struct AnyPort(Manager);

impl Host for AnyPort {
    fn manager(&mut self) -> (Instant, &mut Manager) {
        (Instant::ORIGIN, &mut self.0)
    }

    fn adapter(&self) -> Adapter {
        Adapter { guid: Guid::new(1), port: 1, is_roce: true, first_gid: Gid::NONE }
    }

    fn locate(&mut self, _: &Route) -> Option<Indexes> {
        Some(Indexes::default())
    }

    fn has_address(&mut self, _: IpAddr) -> bool {
        true
    }

    fn route(&mut self, _: IpAddr) -> Result<Route> {
        Err(Errno::NODEV)
    }
}

/// A device whose listener has the key after `last_id`, and the key of a request that waits for it.
fn with_a_request(last_id: IdKey) -> (Device<AnyPort>, IdKey) {
    let [own, peer] = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 7471)));
    let mut device = Device { last_id, ..Device::new(AnyPort(Manager::new(config(), 1)), 0) };
    device.open(CHANNEL, Owner { pid: 1, user: 0, is_privileged: false });
    let listener = device.create(CHANNEL, 7, Space::Tcp as u16, 0).unwrap();
    device.bind(listener, Address::Ip(own)).and_then(|()| device.listen(listener)).unwrap();

    let mut client = Manager::new(Config::default(), 2);
    client.connect(Instant::ORIGIN, &Target::ip(peer, own), &ConnectParams::new(Qpn::MAX)).unwrap();
    let (route, req) = (Route::ip(own.ip(), peer.ip()), client.poll_transmit().unwrap());
    device.host.0.handle_mad(Instant::ORIGIN, &route, req.mad());
    device.hear();
    let request = device.last_id;
    assert!(device.id(request).is_hidden);
    (device, request)
}

#[test]
fn a_channel_closes_though_a_requests_key_has_wrapped_below_its_listeners() {
    let (mut device, request) = with_a_request((1 << 31) - 2);
    assert_eq!(request, 0);
    device.close(CHANNEL);
    assert_eq!(device.entries(0).count(), 0);
}

#[test]
fn only_its_own_event_reveals_a_request() {
    let (mut device, request) = with_a_request(0);
    // A client that lies in its recalls can get an event of the request ahead of the request itself.
    let (_, announcement) = device.events.pop(CHANNEL).unwrap();
    device.id(request).uid = 9;
    device.queue(request, EventKind::Established, 0);
    device.deliver(|_, _| true);
    assert_eq!(device.own(CHANNEL, request).err(), Some(Errno::NOENT));

    device.events.push(CHANNEL, announcement);
    device.deliver(|_, _| true);
    assert!(device.own(CHANNEL, request).is_ok());
}
