//! One host: its CM, its ports and its software devices. A port is simulated, UDP or umad.
//!
//! | File | Job |
//! |---|---|
//! | `clock` | The server's time, and the protocol's |
//! | `routing`, `kernel` | The machine's routes, links and neighbours |
//! | `addresses` | The software devices' tables of GIDs |
//! | `port` | A manager and its wire |
//! | `probe`, `umad_ports` | Claiming RDMA ports |
//! | `host` | What the rdma_cm device borrows |
//! | `opening` | Making the hosts |

mod addresses;
mod clock;
mod host;
mod kernel;
mod opening;
mod port;
mod probe;
mod routing;
mod umad_ports;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Instant;

use rdma_cep::Counters;

pub(crate) use self::addresses::SoftDevice;
pub(crate) use self::clock::Clock;
pub(crate) use self::host::CmHost;
use self::host::{Machine, Medium};
pub use self::opening::{Cluster, Ports};
pub(crate) use self::opening::{Opening, device_name};
pub(crate) use self::port::Opened;
use self::port::Port;
pub(crate) use self::routing::Notice;
use crate::faults::{Faults, Site};
use crate::log::LogEntry;
use crate::net::{Net, PortKey, Station};
use crate::ucma::host::{AdapterKey, Host};
use crate::ucma::{self, Cm};

/// What all hosts share.
pub(crate) struct Shared {
    pub(crate) net: Net,
    pub(crate) faults: Faults,
    pub(crate) clock: Clock,
    pub(crate) log: Vec<LogEntry>,
    pub(crate) is_strict: bool,
    /// The type of service of a RoCE connection whose program sets none.
    pub(crate) default_tos: u8,
    pub(crate) repeats_early: bool,
}

pub(crate) struct Node {
    pub(crate) cm: ucma::Device,
    pub(crate) machine: Machine,
    last_key: AdapterKey,
    /// What the ports that have gone had counted.
    past_counters: Counters,
}

impl Node {
    pub(crate) fn new(machine: Machine) -> Self {
        Self {
            cm: ucma::Device::new(fastrand::u16(..)),
            machine,
            last_key: 0,
            past_counters: Counters::default(),
        }
    }

    /// Does something with the rdma_cm device.
    pub(crate) fn with_cm<T>(
        &mut self,
        shared: &mut Shared,
        work: impl FnOnce(&mut Cm<'_, CmHost<'_>>) -> T,
    ) -> T {
        let Shared { net, faults, clock, is_strict, .. } = shared;
        let mut host = CmHost {
            machine: &mut self.machine,
            net,
            faults,
            clock: *clock,
            is_strict: *is_strict,
        };
        work(&mut self.cm.on(&mut host))
    }

    pub(crate) fn add_port(
        &mut self,
        mut opened: Opened,
        shared: &mut Shared,
    ) -> io::Result<PortKey> {
        self.last_key += 1;
        opened.config.repeats_early = shared.repeats_early;
        opened.adapter.key = self.last_key;
        opened.adapter.default_tos = shared.default_tos;
        let site = Site { host: self.machine.number, device: opened.device.unwrap_or(0) };
        let (key, adapter) = (
            PortKey { site, adapter: self.last_key, is_wired: opened.wire.is_some() },
            opened.adapter,
        );
        self.machine
            .ports
            .insert(key.adapter, Port::new(key, opened, shared.clock, &mut shared.net)?);
        self.with_cm(shared, |cm| cm.add_adapter(adapter));
        self.list_addresses(key.adapter, &mut shared.net);
        Ok(key)
    }

    /// Tells the network which addresses lead to a software device's port.
    fn list_addresses(&self, adapter: AdapterKey, net: &mut Net) {
        let Some(port) = self.machine.ports.get(&adapter).filter(|port| port.is_soft) else {
            return;
        };
        let device = &self.machine.devices[usize::from(port.key.site.device)];
        let own = device
            .addresses()
            .filter(|address| port.wire().is_none_or(|wire| wire.serves(address.ip)));
        net.stations.extend(
            own.map(|address| (address.ip.into(), Station { port: port.key, device: device.key })),
        );
    }

    /// Ends the IDs on a port, and lets go of it.
    pub(crate) fn drop_port(&mut self, adapter: AdapterKey, shared: &mut Shared) {
        if !self.machine.ports.contains_key(&adapter) {
            return;
        }
        self.with_cm(shared, |cm| cm.remove_adapter(adapter));
        let port = self.machine.ports.remove(&adapter).expect("it has just been found");
        shared.net.stations.retain(|_, station| station.port != port.key);
        self.past_counters = port.counters() + &self.past_counters;
        if let Medium::Umad(_, ports) = &mut self.machine.medium {
            ports.forget(&port.name);
        }
        shared.log.push(LogEntry::PortRemoved(port.name));
    }

    /// Only an RDMA port that has been removed can be done without.
    fn bear(
        &mut self,
        failures: Vec<(AdapterKey, io::Error)>,
        shared: &mut Shared,
    ) -> io::Result<()> {
        for (adapter, error) in failures {
            if !matches!(self.machine.medium, Medium::Umad(..))
                || error.kind() != io::ErrorKind::NetworkDown
            {
                return Err(error);
            }
            self.drop_port(adapter, shared);
        }
        Ok(())
    }

    /// Reads the wires that have input or a timer that is due. Gives the ports whose timers may then run.
    pub(crate) fn read_wires(
        &mut self,
        has_input: &[AdapterKey],
        shared: &mut Shared,
    ) -> io::Result<Vec<AdapterKey>> {
        let (now, mut read, mut failures) = (Instant::now(), Vec::new(), Vec::new());
        for (&adapter, port) in &mut self.machine.ports {
            let is_due = port.deadline(shared.clock).is_some_and(|due| due <= now);
            if is_due || has_input.contains(&adapter) {
                read.push(adapter);
                let result =
                    port.read_wire(is_due, shared.clock, &mut shared.net, &mut shared.faults);
                failures.extend(result.err().map(|error| (adapter, error)));
            }
        }
        self.bear(failures, shared).map(|()| read)
    }

    /// Lets the managers take their MADs, the CM act on their events, and the answers leave.
    pub(crate) fn serve(&mut self, read: &[AdapterKey], shared: &mut Shared) -> io::Result<()> {
        let mut failures = Vec::new();
        for (&adapter, port) in &mut self.machine.ports {
            failures.extend(
                port.serve(read.contains(&adapter), shared.clock)
                    .err()
                    .map(|error| (adapter, error)),
            );
        }
        self.with_cm(shared, |cm| cm.react());
        for (&adapter, port) in &mut self.machine.ports {
            let result = port.flush(shared.clock, &mut shared.net, &mut shared.faults);
            failures.extend(result.err().map(|error| (adapter, error)));
        }
        self.bear(failures, shared)
    }

    pub(crate) fn deadline(&self, clock: Clock) -> Option<Instant> {
        let of_cm =
            self.cm.deadline().map(|due| clock.at(due.duration_since(rdma_cep::Instant::ORIGIN)));
        let of_scan = if let Medium::Umad(_, ports) = &self.machine.medium {
            Some(ports.next_scan())
        } else {
            None
        };
        self.machine
            .ports
            .values()
            .filter_map(|port| port.deadline(clock))
            .chain(of_cm)
            .chain(of_scan)
            .min()
    }

    /// Serves the RDMA ports that have come, if it is time to look for them.
    pub(crate) fn claim_new_ports(&mut self, shared: &mut Shared) -> io::Result<Vec<PortKey>> {
        let opened = match &mut self.machine.medium {
            Medium::Umad(_, ports) if ports.next_scan() <= Instant::now() => {
                ports.scan(&mut shared.log)
            }
            _ => Vec::new(),
        };
        shared.log.extend(opened.iter().map(|port| LogEntry::PortAdded(port.name.clone())));
        opened.into_iter().map(|port| self.add_port(port, shared)).collect()
    }

    /// The umad devices of the ports.
    pub(crate) fn umad_nodes(&self) -> Vec<PathBuf> {
        if let Medium::Umad(_, ports) = &self.machine.medium { ports.nodes() } else { Vec::new() }
    }

    /// The sum over all ports, past ones too.
    pub(crate) fn counters(&self) -> Counters {
        self.machine
            .ports
            .values()
            .fold(self.past_counters.clone(), |sum, port| sum + &port.counters())
    }

    /// The sum over the ports of one software device.
    pub(crate) fn counters_of(&self, device: u8) -> Counters {
        let own = self.machine.ports.values().filter(|port| port.key.site.device == device);
        own.fold(Counters::default(), |sum, port| sum + &port.counters())
    }

    /// In a cluster, the address of each device.
    pub(crate) fn cluster_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.machine.devices.iter().filter_map(SoftDevice::cluster_address)
    }

    /// The descriptor that is readable while the kernel has a change to tell of.
    pub(crate) fn notices(&self) -> Option<BorrowedFd<'_>> {
        match &self.machine.medium {
            Medium::Simulated(routing) => Some(routing.as_ref()?.notices.as_fd()),
            Medium::Udp(kernel) | Medium::Umad(kernel, _) => Some(kernel.routing.notices.as_fd()),
        }
    }

    /// Takes the kernel's next change, and tells the CM of it.
    pub(crate) fn take_notice(&mut self, shared: &mut Shared) -> Option<Notice> {
        let notice = match &mut self.machine.medium {
            Medium::Simulated(routing) => routing.as_mut()?.next_notice()?,
            Medium::Udp(kernel) | Medium::Umad(kernel, _) => kernel.next_notice()?,
        };
        match notice {
            Notice::Neighbour { interface, ip, mac } => {
                self.with_cm(shared, |cm| cm.note_neighbour(interface, ip, mac))
            }
            Notice::Failover { interface } => self.with_cm(shared, |cm| {
                let mac = cm.host().mac(interface);
                cm.note_failover(interface, mac);
            }),
            Notice::Interface | Notice::Other => {}
        }
        Some(notice)
    }

    /// Brings the first device's addresses up to date with the machine's. Gives whether it has a link.
    pub(crate) fn follow_machine(&mut self, net: &mut Net) -> Option<bool> {
        let device = self.machine.devices.first_mut()?;
        let interfaces: Vec<_> = device.addresses().map(|address| address.interface).collect();
        device.refresh();
        let interfaces: Vec<_> =
            device.addresses().map(|address| address.interface).chain(interfaces).collect();
        net.stations.retain(|_, station| station.device != device.key);
        for &adapter in self.machine.ports.keys() {
            self.list_addresses(adapter, net);
        }
        // A private device has loopback, which no other link's failure touches.
        let Some(kernel) = self.machine.medium.kernel() else { return Some(true) };
        let mut links = interfaces
            .into_iter()
            .map(|interface| kernel.link(interface).is_ok_and(|link| link.is_running));
        links.next().map(|first| first || links.any(|is_running| is_running))
    }
}
