//! The rdma_cm device of `cepctl serve`, under any commands from three clients. Its MADs come back
//! to it, so that they can connect to each other. Once all have gone, nothing is left.
#![no_main]

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use rdma_cep::mad::{Guid, Route, ServiceLevel};
use rdma_cep::transport::Location;
use rdma_cep::{Instant, Manager};
use rdma_cep_emulator::abi::area::MAX_RESPONSE;
use rdma_cep_emulator::abi::codes::code;
use rdma_cep_emulator::allowance::Owner;
use rdma_cep_emulator::ucma::host::{Adapter, AdapterKey, Host, IpRoute, NextHop, RouteQuery};
use rdma_cep_emulator::ucma::{self, Cm, Device};

const OWN: [u8; 4] = [192, 0, 2, 1];

struct Loopback {
    manager: Manager,
    now: Instant,
    next_hop: NextHop,
    groups: usize,
}

fn adapter() -> Adapter {
    let first_gid = IpAddr::from(OWN).into();
    Adapter {
        key: 1,
        guid: Guid::new(1),
        device_index: None,
        port: 1,
        is_roce: true,
        first_gid,
        default_tos: 0,
    }
}

impl Host for Loopback {
    fn now(&self) -> Instant {
        self.now
    }

    fn manager(&mut self, _: AdapterKey) -> (Instant, &mut Manager) {
        (self.now, &mut self.manager)
    }

    fn locate(&mut self, _: AdapterKey, route: &Route) -> Option<Location> {
        (route.local_gid.ip() == IpAddr::from(OWN)).then(Location::default)
    }

    fn has_address(&mut self, ip: IpAddr) -> bool {
        ip.is_ipv6()
    }

    fn route(&mut self, query: RouteQuery) -> rustix::io::Result<IpRoute> {
        Ok(IpRoute {
            route: Route::ip(OWN.into(), query.peer),
            interface: 0,
            next_hop: self.next_hop,
        })
    }

    fn service_level(&mut self, _: u32, tos: u8) -> ServiceLevel {
        ServiceLevel::masked(tos)
    }

    fn join_group(&mut self, _: u32, _: Ipv4Addr) -> rustix::io::Result<()> {
        self.groups += 1;
        Ok(())
    }

    fn leave_group(&mut self, _: u32, _: Ipv4Addr) {
        self.groups -= 1;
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
    Migrate {
        channels: [u8; 2],
        id: u8,
    },
    /// The neighbour has this address, or none.
    Neighbour(Option<u8>),
    Failover,
    /// The adapter goes, and comes back.
    Replug,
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
        code::JOIN_IP_MCAST => [&[1; 16], address, id].concat(),
        code::WRITE_CM_EVENT => [id, word, word, &[0; 12]].concat(),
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
    let manager = || Manager::new(ucma::config(), 1);
    let mut host = Loopback {
        manager: manager(),
        now: Instant::ORIGIN,
        next_hop: NextHop::Resolved(None),
        groups: 0,
    };
    let mut state = Device::new(0);
    let mut device = state.on(&mut host);
    device.add_adapter(adapter());
    let owner =
        |channel| Owner { user: channel as u32, is_privileged: channel == 0, ..Owner::default() };
    (0..3).for_each(|channel| device.open(channel, owner(channel)));
    let write = |device: &mut Cm<'_, _>, channel: u8, command: &[u8], option: &[u8]| {
        let response = device.write((channel % 3).into(), command, option).unwrap_or_default();
        assert!(response.len() <= MAX_RESPONSE);
        response.first_chunk().map_or(0, |id| u32::from_ne_bytes(*id))
    };
    for act in acts {
        match act {
            Act::Write { channel, command, option } => {
                _ = write(&mut device, channel, command, option)
            }
            Act::Call { channel, command, id, argument } => {
                write(
                    &mut device,
                    channel,
                    &call((command % 25).into(), (id % 8).into(), argument),
                    &[argument],
                );
            }
            Act::Migrate { channels: [from, to], id } => {
                let _ = device.release((from % 3).into(), (id % 8).into(), (to % 3).into());
                write(&mut device, to, &call(code::MIGRATE_ID, (id % 8).into(), 0), &[]);
            }
            Act::Neighbour(None) => device.host().next_hop = NextHop::Unresolved,
            Act::Neighbour(Some(mac)) => {
                device.host().next_hop = NextHop::Resolved(Some([mac; 6]));
                device.note_neighbour(0, OWN.into(), [mac; 6]);
            }
            Act::Failover => device.note_failover(0, None),
            Act::Replug => {
                device.remove_adapter(adapter().key);
                device.host().manager = manager();
                device.add_adapter(adapter());
            }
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
                device.close(channel);
                device.open(channel, owner(channel));
            }
            Act::Carry { lose } => {
                let Loopback { manager, now, .. } = device.host();
                for sent in manager.poll_transmit_all().to_vec().into_iter().filter(|_| !lose) {
                    manager.handle_mad(*now, sent.route(), sent.mad());
                }
            }
            Act::Wait(tenths) => {
                let host = device.host();
                host.now = host.now + Duration::from_millis(100) * tenths.into();
                host.manager.handle_timeout(host.now);
            }
        }
        device.react();
        device.take_milestones();
        device.take_updates();
    }
    (0..3).for_each(|channel| device.close(channel));
    // Requests that wait for a listener are refused.
    device.host().now = device.host().now + Duration::from_secs(60);
    device.react();
    assert_eq!(device.deadline(), None);
    let manager = &mut device.host().manager;
    while let Some(due) = manager.poll_timeout() {
        manager.handle_timeout(due);
    }
    manager.poll_transmit_all();
    assert!(manager.is_idle() && device.host().groups == 0 && device.entries(0).next().is_none());
});
