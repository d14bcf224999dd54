//! What a server is to own, and claiming that.

use std::fs::File;
use std::io::{self, BufWriter};
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time;

use rdma_cep::Config;
use rdma_cep::mad::{Guid, Mtu};
use rdma_cep::transport::{Recorder, Transport, UdpOptions};

use super::loopback::Loopback;
use super::routing::Routing;
use super::soft_port::{self, SoftPort};
use super::umad_ports::UmadPorts;
use super::{Fabric, Machine};
use crate::faults::Faults;
use crate::ucma::{self, host::Adapter};

/// A socket of the software device has room for this many packets of the largest size, twice over.
const DATA_BUFFER: usize = 8192;

/// What the server is to own.
pub enum Ports {
    /// The RDMA ports that have these addresses. With none, or with a wildcard, all that are free.
    Umad(Vec<IpAddr>),
    /// A UDP socket on each address, for programs that bring QPs of their own.
    Udp(Vec<IpAddr>, UdpOptions),
    /// The same, with the software device's QPs.
    Soft(Vec<IpAddr>, UdpOptions),
    /// The software device, with every address of the host and no way to the network.
    Private,
}

/// How a server is set up.
pub struct Settings {
    /// What it owns.
    pub ports: Ports,
    /// The type of service of a RoCE connection whose program sets none.
    pub default_tos: u8,
    /// As in [`Config`]. A private device, faults and a time scale each turn it off.
    pub repeats_early: bool,
    /// Where packets are recorded.
    pub recording: Option<BufWriter<File>>,
    /// What is to go wrong.
    pub faults: Faults,
    /// How many seconds one second of the protocol's takes.
    pub time_scale: f64,
}

impl Settings {
    /// The defaults.
    pub fn of(ports: Ports) -> Self {
        Self {
            ports,
            default_tos: 0,
            repeats_early: true,
            recording: None,
            faults: Faults::default(),
            time_scale: 1.0,
        }
    }
}

/// A port that has been opened.
pub(super) struct Opened {
    pub(super) transport: Box<dyn Transport>,
    pub(super) name: String,
    /// The machine gives it its key and its type of service.
    pub(super) adapter: Adapter,
    pub(super) config: Config,
}

impl Opened {
    /// A port that is no adapter's. `device` is the software device, if its QPs go with it.
    fn of(transport: impl Transport + 'static, name: String, device: Option<&SoftPort>) -> Self {
        let (mut config, ip) = (ucma::config(), transport.local_ip());
        config.ca_guid = device.map(|device| device.description.guid);
        let first_gid = device
            .filter(|_| ip.is_unspecified())
            .map_or(ip.into(), |device| device.description.gids[0]);
        let guid = config.ca_guid.unwrap_or(Guid::new(0));
        let adapter = Adapter {
            key: 0,
            guid,
            device_index: None,
            port: 1,
            is_roce: true,
            first_gid,
            default_tos: 0,
        };
        Self { transport: Box::new(transport), name, adapter, config }
    }
}

impl Machine {
    /// Claims the ports. The software device keeps a few files in `folder`.
    pub fn open(
        Settings { ports, default_tos, repeats_early, recording, faults, time_scale }: Settings,
        folder: &Path,
    ) -> anyhow::Result<Self> {
        let is_private = matches!(ports, Ports::Private);
        let (
            served,
            last_key,
            umad_ports,
            soft_port,
            recorder,
            routes,
            links,
            groups,
            past_counters,
            log,
        ) = Default::default();
        let (began, fabric, routing) = (
            time::Instant::now(),
            Fabric::default(),
            (!is_private).then(Routing::open).transpose()?,
        );
        // A fault is to show what Linux would, and a step of a test must not come twice by chance.
        let repeats_early =
            repeats_early && !is_private && !faults.are_counted() && time_scale == 1.0;
        let mut machine = Self {
            began,
            served,
            last_key,
            umad_ports,
            soft_port,
            fabric,
            is_private,
            faults,
            time_scale,
            default_tos,
            repeats_early,
            recorder,
            routing,
            routes,
            links,
            groups,
            past_counters,
            log,
        };
        let mut opened = machine.claim(ports, folder)?;
        let is_infiniband = opened.iter_mut().all(|port| port.transport.subnet().is_some());
        let start = if is_infiniband { Recorder::infiniband } else { Recorder::new };
        machine.recorder = recording.map(start).transpose()?.map(Mutex::new).map(Arc::new);
        (machine.fabric.recorder, machine.fabric.faults) =
            (machine.recorder.clone(), machine.faults.clone());
        opened.into_iter().try_for_each(|port| machine.serve(port).map(drop))?;
        Ok(machine)
    }

    fn claim(&mut self, ports: Ports, folder: &Path) -> io::Result<Vec<Opened>> {
        match ports {
            Ports::Umad(addresses) => {
                let (ports, opened) = UmadPorts::claim(&addresses, &mut self.log)?;
                self.umad_ports = Some(ports);
                Ok(opened)
            }
            Ports::Udp(addresses, options) => addresses
                .into_iter()
                .map(|ip| Ok(Opened::of(options.bind(ip)?, format!("UDP at {ip}"), None)))
                .collect(),
            Ports::Soft(addresses, options) => {
                let addresses = soft_port::named_addresses(&addresses)?;
                let mtus = addresses.iter().filter_map(|address| {
                    self.link(address.interface).ok().map(|link| Mtu::for_ip_mtu(link.mtu))
                });
                let mtu = mtus.min().unwrap_or(Mtu::BYTES_1024);
                let device = self.soft_port.insert(SoftPort::new(addresses, mtu, folder)?);
                let open = |address: &soft_port::Address| {
                    let mut udp = options
                        .clone()
                        .buffer_for(DATA_BUFFER)
                        .scope_id(address.interface)
                        .bind(address.ip)?;
                    self.fabric.attach(&mut udp);
                    Ok(Opened::of(
                        udp,
                        format!("{} at {}", soft_port::NAME, address.ip),
                        Some(device),
                    ))
                };
                device.addresses.iter().map(open).collect()
            }
            Ports::Private => {
                let device = self.soft_port.insert(SoftPort::new(
                    soft_port::host_addresses(),
                    Mtu::BYTES_4096,
                    folder,
                )?);
                Ok(vec![Opened::of(Loopback::new()?, soft_port::NAME.into(), Some(device))])
            }
        }
    }
}
