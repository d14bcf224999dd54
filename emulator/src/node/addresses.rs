//! The addresses of the software devices.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rdma_cep::mad::Gid;
use rdma_cep::transport::Location;

use crate::faults::Site;
use crate::verbs::{DeviceKey, MAX_GIDS};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) ip: IpAddr,
    pub(crate) interface: u32,
    pub(crate) interface_name: String,
}

impl Address {
    fn on_loopback(ip: IpAddr) -> Self {
        Self { ip, interface: 1, interface_name: "lo".into() }
    }

    /// The address of a device in a cluster. It is one of loopback's, so TCP reaches it too.
    pub(super) fn of(Site { host, device }: Site) -> Self {
        Self::on_loopback(Ipv4Addr::new(127, 1, device, host).into())
    }
}

/// Where a device's addresses come from.
#[derive(Debug, Clone)]
pub(super) enum Source {
    /// It has all that the machine has, and these beside them.
    Machine(Vec<Address>),
    /// It has those of these that the machine has.
    Named(Vec<IpAddr>),
    Fixed(Address),
}

impl Source {
    /// The addresses now, with IPv4's first.
    fn addresses(&self) -> Vec<Address> {
        match self {
            Self::Machine(more) => {
                let mut all = machine_addresses();
                all.extend_from_slice(more);
                all.sort_by_key(|address| address.ip.is_ipv6());
                all
            }
            Self::Named(ips) => {
                let known = machine_addresses();
                ips.iter().filter_map(|&ip| find(&known, ip)).collect()
            }
            Self::Fixed(address) => vec![address.clone()],
        }
    }
}

/// Loopback, and then every other address of the machine.
fn machine_addresses() -> Vec<Address> {
    let mut all = Vec::from(
        [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].map(Address::on_loopback),
    );
    for found in if_addrs::get_if_addrs().unwrap_or_default() {
        // An alias has its interface's name before a colon.
        let (ip, name) = (found.ip(), found.name.split(':').next().unwrap_or_default());
        if let Some(interface) = found.index.filter(|_| all.iter().all(|own| own.ip != ip)) {
            all.push(Address { ip, interface, interface_name: name.into() });
        }
    }
    all
}

/// All of loopback's range is the machine's, though only one address of it is listed.
fn find(known: &[Address], ip: IpAddr) -> Option<Address> {
    let ip = ip.to_canonical();
    let found = known.iter().find(|it| it.ip == ip || (it.ip.is_loopback() && ip.is_loopback()))?;
    Some(Address { ip, ..found.clone() })
}

/// Fails unless the machine has each of `ips`.
pub(super) fn check(ips: &[IpAddr]) -> io::Result<()> {
    let known = machine_addresses();
    match ips.iter().find(|ip| find(&known, **ip).is_none()) {
        Some(ip) => {
            let why =
                format!("{ip} is not an address of this host: choose one that `ip address` lists");
            Err(io::Error::new(ErrorKind::AddrNotAvailable, why))
        }
        None => Ok(()),
    }
}

/// A software device, as its host knows it.
pub(crate) struct SoftDevice {
    pub(crate) key: DeviceKey,
    /// Its addresses, by their indexes in its table of GIDs.
    pub(crate) table: Vec<Option<Address>>,
    pub(super) source: Source,
}

impl SoftDevice {
    /// Brings the table up to date. An address keeps its index, and a new one takes the first gap.
    pub(super) fn refresh(&mut self) {
        let addresses = self.source.addresses();
        for entry in &mut self.table {
            entry.take_if(|address| !addresses.contains(address));
        }
        for address in addresses.into_iter().map(Some) {
            match self
                .table
                .iter()
                .position(|entry| *entry == address)
                .or(self.table.iter().position(Option::is_none))
            {
                Some(index) => self.table[index] = address,
                None if self.table.len() < MAX_GIDS => self.table.push(address),
                None => {}
            }
        }
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.table.iter().flatten()
    }

    pub(super) fn cluster_address(&self) -> Option<IpAddr> {
        match &self.source {
            Source::Machine(more) => more.first().map(|address| address.ip),
            Source::Fixed(address) => Some(address.ip),
            Source::Named(_) => None,
        }
    }

    pub(crate) fn gids(&self) -> Vec<Option<Gid>> {
        self.table.iter().map(|entry| Some(entry.as_ref()?.ip.into())).collect()
    }

    pub(super) fn locate(&self, gid: Gid) -> Option<Location> {
        let (index, address) = self
            .table
            .iter()
            .enumerate()
            .find(|(_, it)| it.as_ref().is_some_and(|it| it.ip == gid.ip()))?;
        let mut location = Location::default();
        (location.port_num, location.sgid_index, location.interface) =
            (1, index as u8, address.as_ref()?.interface);
        Some(location)
    }
}
