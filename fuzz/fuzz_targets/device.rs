//! The rdma_cm device of `cepctl serve`, under any commands from three clients. Its MADs come back
//! to it, so that they can connect to each other. Once all have gone, nothing is left.
#![no_main]

#[path = "../../tools/src/serve"]
#[allow(dead_code)]
mod serve {
    pub(crate) mod abi;
    pub(crate) mod device;
    pub(crate) mod wire;
}

use std::net::IpAddr;
use std::time::Duration;

use rdma_cep::mad::{Guid, Route};
use rdma_cep::{Instant, Manager};
use serve::device::host::{Adapter, Host, Indexes};
use serve::device::{self, Caller, Device, Owner};
use serve::wire::{Delivery, Reply, code};

const OWN: [u8; 4] = [192, 0, 2, 1];

struct Loopback(Manager, Instant);

impl Host for Loopback {
    fn manager(&mut self) -> (Instant, &mut Manager) {
        (self.1, &mut self.0)
    }

    fn adapter(&self) -> Adapter {
        Adapter { guid: Guid::new(1), port: 1, is_roce: true, first_gid: IpAddr::from(OWN).into() }
    }

    fn locate(&mut self, route: &Route) -> Option<Indexes> {
        (route.local_gid.ip() == IpAddr::from(OWN)).then(Indexes::default)
    }

    fn has_address(&mut self, ip: IpAddr) -> bool {
        ip.is_ipv6()
    }

    fn route(&mut self, peer: IpAddr) -> rustix::io::Result<Route> {
        Ok(Route::ip(OWN.into(), peer))
    }
}

#[derive(Debug, arbitrary::Arbitrary)]
enum Act<'a> {
    Write {
        channel: u8,
        command: &'a [u8],
        option: &'a [u8],
    },
    /// A well-formed command on one of the first IDs, which raw bytes seldom come to.
    Call {
        channel: u8,
        command: u8,
        id: u8,
        argument: u8,
    },
    /// The same, with no wait for a reply.
    Promised {
        channel: u8,
        command: u8,
        id: u8,
        argument: u8,
    },
    /// A destroy or a migration, which then claims that the events with these numbers were unread.
    Leave {
        channels: [u8; 2],
        id: u8,
        unread: Vec<u8>,
    },
    /// The sockets take this many events.
    Deliver(u8),
    Room(u8),
    /// A listener, and a connect to it.
    Meet {
        channels: [u8; 2],
        space: u8,
        qp_type: u8,
    },
    Reopen(u8),
    Carry {
        lose: bool,
    },
    Wait(u16),
}

fn call(command: u32, id: u32, argument: u8) -> Vec<u8> {
    let (id, word) = (&id.to_ne_bytes()[..], &u32::from(argument).to_ne_bytes()[..]);
    let address = &[&2u16.to_ne_bytes()[..], &[0x10, 0], &OWN, &[0; 20]].concat()[..];
    let offer = &[word, &[0; 260], &[argument, 0, 1, 1, 1, 7, 7, argument.min(1)]].concat()[..];
    let body = match command {
        code::BIND_IP => [&[0; 8], address, id].concat(),
        code::RESOLVE_IP => [&[0; 28], address, id, word].concat(),
        code::CONNECT => [offer, id, &[0; 4]].concat(),
        code::ACCEPT => [&[1; 8], offer, id, &[0; 4]].concat(),
        code::RESOLVE_ROUTE | code::LISTEN | code::REJECT | code::DISCONNECT | code::NOTIFY => {
            [id, word, &[0; 256]].concat()
        }
        _ => [&[1; 8], id, word, &[0; 8]].concat(),
    };
    framed(command, &body)
}

fn framed(command: u32, body: &[u8]) -> Vec<u8> {
    [&command.to_ne_bytes()[..], &(body.len() as u16).to_ne_bytes(), &[0xff; 2], body].concat()
}

libfuzzer_sys::fuzz_target!(|acts: Vec<Act<'_>>| {
    let mut device = Device::new(Loopback(Manager::new(device::config(), 1), Instant::ORIGIN), 0);
    let owner = |channel| Owner { pid: 1, user: channel as u32, is_privileged: channel == 0 };
    (0..3).for_each(|channel| device.open(channel, owner(channel)));
    let mut caller = Caller::default();
    let mut write = |device: &mut Device<_>, channel: u8, command: &[u8], option: &[u8]| {
        let reply = device.write((channel % 3).into(), &mut caller, command, option);
        let encoded = reply.encode();
        assert!(encoded.len() <= serve::wire::MAX_MESSAGE && Reply::decode(&encoded).is_some());
        reply.response.first_chunk().map_or(0, |id| u32::from_ne_bytes(*id))
    };
    for act in acts {
        match act {
            Act::Write { channel, command, option } => {
                _ = write(&mut device, channel, command, option)
            }
            Act::Call { channel, command, id, argument } => {
                let command =
                    if command % 24 == 23 { code::OFFER } else { u32::from(command % 24) };
                write(&mut device, channel, &call(command, (id % 8).into(), argument), &[argument]);
            }
            Act::Promised { channel, command, id, argument } => {
                let command = call((command % 12).into(), (id % 8).into(), argument);
                device.keep_promise((channel % 3).into(), &command);
            }
            Act::Leave { channels: [from, to], id, unread } => {
                let command = if from == to { code::DESTROY_ID } else { code::MIGRATE_ID };
                let numbers = unread.iter().flat_map(|number| u64::from(number % 16).to_ne_bytes());
                write(&mut device, from, &call(code::OFFER, 0, 0), &[]);
                for option in [Vec::new(), numbers.collect()] {
                    write(&mut device, to, &call(command, (id % 8).into(), 0), &option);
                }
            }
            Act::Deliver(mut room) => device.deliver(|_, delivery| {
                let encoded = delivery.encode();
                assert!(
                    encoded.len() <= serve::wire::MAX_MESSAGE
                        && Delivery::decode(&encoded).is_some()
                );
                room = room.saturating_sub(1);
                room > 0
            }),
            Act::Room(channel) => device.note_room((channel % 3).into()),
            Act::Meet { channels, space, qp_type } => {
                let space = [0x106u16, 0x111, 0x13f][usize::from(space % 3)].to_ne_bytes();
                let create =
                    framed(code::CREATE_ID, &[&[1; 16], &space[..], &[qp_type % 11]].concat());
                let listen = [code::BIND_IP, code::LISTEN];
                let connect = [code::RESOLVE_IP, code::RESOLVE_ROUTE, code::CONNECT];
                for (channel, commands) in channels.into_iter().zip([&listen[..], &connect]) {
                    let id = write(&mut device, channel, &create, &[]);
                    for &command in commands {
                        write(&mut device, channel, &call(command, id, id as u8 % 50 + 1), &[]);
                    }
                }
            }
            Act::Reopen(channel) => {
                let channel = (channel % 3).into();
                // The server never uses a key twice, so none of its callers could know the new channel.
                write(&mut device, 0, &[], &[]);
                device.close(channel);
                device.open(channel, owner(channel));
            }
            Act::Carry { lose } => {
                let Loopback(manager, now) = &mut device.host;
                for sent in manager.poll_transmit_all().to_vec().into_iter().filter(|_| !lose) {
                    manager.handle_mad(*now, sent.route(), sent.mad());
                }
            }
            Act::Wait(tenths) => {
                device.host.1 = device.host.1 + Duration::from_millis(100) * tenths.into();
                device.host.0.handle_timeout(device.host.1);
            }
        }
        device.hear();
        device.take_news();
    }
    (0..3).for_each(|channel| device.close(channel));
    // Requests that wait for a listener are refused.
    device.host.1 = device.host.1 + Duration::from_secs(60);
    device.hear();
    assert_eq!(device.deadline(), None);
    let manager = &mut device.host.0;
    while let Some(due) = manager.poll_timeout() {
        manager.handle_timeout(due);
    }
    manager.poll_transmit_all();
    assert!(manager.is_idle() && device.entries(0).next().is_none());
});
