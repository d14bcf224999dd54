//! What a server is to own, and claiming that.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use rdma_cep::mad::{Gid, Guid, Mtu};
use rdma_cep::transport::{Transport, UdpOptions};

use super::addresses::{self, Address, SoftDevice, Source};
use super::host::{Machine, Medium};
use super::kernel::Kernel;
use super::port::Opened;
use super::routing::{ADDRESSES, Routing};
use super::umad_ports::UmadPorts;
use crate::faults::Site;
use crate::log::LogEntry;
use crate::net::Net;
use crate::ucma::{self, host::Adapter};
use crate::verbs::{Description, Likeness, Verbs};

/// A socket of the software device has room for this many packets of the largest size, twice over.
const DATA_BUFFER: usize = 8192;

/// What the server is to own.
pub enum Ports {
    /// The RDMA ports that have these addresses. With none, or with a wildcard, all that are free.
    Umad(Vec<IpAddr>),
    /// A UDP socket on each address, for programs that bring QPs of their own.
    Udp(Vec<IpAddr>, UdpOptions),
    /// The same, with a software device's QPs.
    Soft(Vec<IpAddr>, UdpOptions),
    /// Software devices with no way to the network. With no cluster, there is one.
    Private(Option<Cluster>),
}

/// Several hosts, each with its own CM and its own devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cluster {
    /// How many hosts there are.
    pub hosts: u8,
    /// How many devices each has.
    pub devices: u8,
}

/// The name of a host's software device. The rxe provider takes any whose name begins so.
pub(crate) fn device_name(number: u8) -> String {
    format!("rxe{number}")
}

/// A port of no RDMA adapter.
fn plain_port(wire: Option<Box<dyn Transport>>, name: String, first_gid: Gid) -> Opened {
    let adapter = Adapter {
        key: 0,
        guid: Guid::new(0),
        device_index: None,
        port: 1,
        is_roce: true,
        first_gid,
        default_tos: 0,
    };
    Opened { wire, name, adapter, config: ucma::config(), device: None, max_mtu: None }
}

/// What opening a host adds to.
pub(crate) struct Opening<'a> {
    pub(crate) net: &'a mut Net,
    pub(crate) verbs: &'a mut Verbs,
    pub(crate) likeness: &'a Likeness,
    pub(crate) log: &'a mut Vec<LogEntry>,
}

impl Opening<'_> {
    /// Gives each host's machine, which has no port yet, and the ports to add to it.
    pub(crate) fn open(&mut self, ports: Ports) -> io::Result<Vec<(Machine, Vec<Opened>)>> {
        let machine =
            |number, medium, devices| Machine { number, ports: BTreeMap::new(), devices, medium };
        Ok(match ports {
            Ports::Umad(addresses) => {
                let (ports, opened) = UmadPorts::claim(&addresses, self.log)?;
                vec![(machine(1, Medium::Umad(Kernel::open()?, ports), Vec::new()), opened)]
            }
            Ports::Udp(addresses, options) => {
                let open = |ip: IpAddr| {
                    Ok(plain_port(
                        Some(Box::new(options.bind(ip)?)),
                        format!("UDP at {ip}"),
                        ip.into(),
                    ))
                };
                let opened = addresses.into_iter().map(open).collect::<io::Result<_>>()?;
                vec![(machine(1, Medium::Udp(Kernel::open()?), Vec::new()), opened)]
            }
            Ports::Soft(addresses, options) => {
                let mut kernel = Kernel::open()?;
                let (device, opened) = self.open_on_the_wire(addresses, &options, &mut kernel)?;
                vec![(machine(1, Medium::Udp(kernel), vec![device]), opened)]
            }
            Ports::Private(cluster) => {
                let Cluster { hosts, devices } =
                    cluster.unwrap_or(Cluster { hosts: 1, devices: 1 });
                let open_host = |host| {
                    // A sandbox may have no netlink, and the device then keeps the addresses that it began with.
                    let medium = Medium::Simulated(
                        (host == 1).then(|| Routing::open(ADDRESSES).ok()).flatten(),
                    );
                    let sites = (0..devices).map(|device| Site { host, device });
                    let (devices, opened) =
                        sites.map(|site| self.open_simulated(site, cluster.is_some())).unzip();
                    (machine(host, medium, devices), opened)
                };
                (1..=hosts).map(open_host).collect()
            }
        })
    }

    fn open_simulated(&mut self, site: Site, is_of_cluster: bool) -> (SoftDevice, Opened) {
        let source = match site {
            Site { host: 1, device: 0 } => {
                Source::Machine(is_of_cluster.then(|| Address::of(site)).into_iter().collect())
            }
            _ => Source::Fixed(Address::of(site)),
        };
        let device = self.add_device(site, source, |_| Mtu::BYTES_4096);
        let first = device.addresses().next().map_or(Gid::NONE, |it| it.ip.into());
        let port = self.soft_port(site, &device, plain_port(None, device_name(site.device), first));
        (device, port)
    }

    fn open_on_the_wire(
        &mut self,
        ips: Vec<IpAddr>,
        options: &UdpOptions,
        kernel: &mut Kernel,
    ) -> io::Result<(SoftDevice, Vec<Opened>)> {
        addresses::check(&ips)?;
        let site = Site { host: 1, device: 0 };
        let device = self.add_device(site, Source::Named(ips), |device| {
            let links =
                device.addresses().filter_map(|address| kernel.link(address.interface).ok());
            links.map(|link| Mtu::for_ip_mtu(link.mtu)).min().unwrap_or(Mtu::BYTES_1024)
        });
        let open = |&Address { ip, interface, .. }| {
            let mut udp = options.clone().buffer_for(DATA_BUFFER).scope_id(interface).bind(ip)?;
            self.net.attach(&mut udp);
            let port =
                plain_port(Some(Box::new(udp)), format!("{} at {ip}", device_name(0)), ip.into());
            Ok(self.soft_port(site, &device, port))
        };
        let opened = device.addresses().map(open).collect::<io::Result<_>>()?;
        Ok((device, opened))
    }

    fn add_device(
        &mut self,
        site: Site,
        source: Source,
        mtu_of: impl FnOnce(&SoftDevice) -> Mtu,
    ) -> SoftDevice {
        let mut device = SoftDevice { key: self.net.sites.len(), table: Vec::new(), source };
        device.refresh();
        // The bits say that the GUID is locally assigned.
        let guid = Guid::new(fastrand::u64(..) & !(1 << 56) | 2 << 56);
        let mtu = mtu_of(&device).min(self.likeness.mtu.unwrap_or(Mtu::BYTES_4096));
        self.verbs.add_device(Description {
            guid,
            gids: device.gids(),
            mtu,
            is_up: true,
            limits: self.likeness.limits,
        });
        self.net.sites.push(site);
        device
    }

    fn soft_port(&self, site: Site, device: &SoftDevice, mut port: Opened) -> Opened {
        let description = self.verbs.description(device.key).expect("it has just been added");
        port.config.ca_guid = Some(description.guid);
        port.adapter.guid = description.guid;
        port.adapter.device_index = Some(site.device.into());
        Opened {
            device: Some(site.device),
            max_mtu: Some(description.mtu).filter(|mtu| *mtu < Mtu::BYTES_4096),
            ..port
        }
    }
}
