//! The software device's one port: its addresses, and the sysfs tree in which libibverbs finds it.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rdma_cep::mad::{Gid, Guid, Mtu, Route};
use rdma_cep::transport::Location;
use rustix::io::{Errno, Result};
use tempfile::TempDir;

use crate::ucma::host::{IpRoute, NextHop, RouteQuery};
use crate::uverbs::Description;

/// The provider takes any device whose name begins so.
pub(super) const NAME: &str = "rxe0";
/// An address vector has one byte for a GID's index, and the table ends with an empty entry.
const MAX_ADDRESSES: usize = 255;

pub(crate) struct Address {
    pub(super) ip: IpAddr,
    pub(super) interface: u32,
    interface_name: String,
}

pub(crate) struct SoftPort {
    pub(super) addresses: Vec<Address>,
    pub(crate) description: Description,
    pub(crate) sysfs: TempDir,
}

/// Loopback, and then every address of the host, with IPv4's first.
pub(super) fn host_addresses() -> Vec<Address> {
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].map(|ip| Address {
        ip,
        interface: 1,
        interface_name: "lo".into(),
    });
    let others = if_addrs::get_if_addrs()
        .unwrap_or_default()
        .into_iter()
        .filter(|it| loopback.iter().all(|own| own.ip != it.ip()));
    let others = others.filter_map(|it| {
        Some(Address {
            ip: it.ip(),
            interface: it.index?,
            interface_name: it.name.split(':').next()?.into(),
        })
    });
    let mut all: Vec<_> = others.collect();
    all.splice(..0, loopback);
    all.sort_by_key(|address| address.ip.is_ipv6());
    all.truncate(MAX_ADDRESSES);
    all
}

pub(super) fn named_addresses(ips: &[IpAddr]) -> io::Result<Vec<Address>> {
    let known = host_addresses();
    let find = |&ip: &IpAddr| {
        let found = known
            .iter()
            .find(|it| it.ip == ip.to_canonical() || (it.ip.is_loopback() && ip.is_loopback()));
        let why = || {
            io::Error::new(
                ErrorKind::AddrNotAvailable,
                format!("{ip} is not an address of this host: choose one that `ip address` lists"),
            )
        };
        found
            .map(|it| Address {
                ip: ip.to_canonical(),
                interface: it.interface,
                interface_name: it.interface_name.clone(),
            })
            .ok_or_else(why)
    };
    ips.iter().take(MAX_ADDRESSES).map(find).collect()
}

impl SoftPort {
    pub(super) fn new(addresses: Vec<Address>, mtu: Mtu, folder: &Path) -> io::Result<Self> {
        // The bits say that the GUID is locally assigned.
        let guid = Guid::new(fastrand::u64(..) & !(1 << 56) | 2 << 56);
        let description =
            Description { guid, gids: addresses.iter().map(|it| it.ip.into()).collect(), mtu };
        fs::create_dir_all(folder)?;
        let port = Self {
            addresses,
            description,
            sysfs: tempfile::Builder::new().prefix("sys-").tempdir_in(folder)?,
        };
        port.write_sysfs().map(|()| port)
    }

    fn write_sysfs(&self) -> io::Result<()> {
        let grouped = |bytes: &[u8]| {
            bytes
                .chunks(2)
                .map(|it| format!("{:02x}{:02x}", it[0], it[1]))
                .collect::<Vec<_>>()
                .join(":")
        };
        // Whoever may use the server must be able to read these, whatever our umask.
        let write = |name: &str, text: &str| {
            let path = self.sysfs.path().join("class").join(name);
            fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| fs::write(&path, format!("{text}\n")))?;
            let mut parts = path.ancestors().take_while(|part| part.starts_with(&self.sysfs));
            parts.try_for_each(|part| {
                fs::set_permissions(
                    part,
                    Permissions::from_mode(if part == path { 0o644 } else { 0o755 }),
                )
            })
        };
        write("infiniband_verbs/abi_version", "6")?;
        // The shim describes the device's node as /dev/null.
        for (name, text) in [("ibdev", NAME), ("dev", "1:3"), ("abi_version", "2")] {
            write(&format!("infiniband_verbs/uverbs0/{name}"), text)?;
        }
        let write = |name: &str, text: &str| write(&format!("infiniband/{NAME}/{name}"), text);
        write("node_type", "1: CA")?;
        write("node_guid", &grouped(&self.description.guid.get().to_be_bytes()))?;
        write("ports/1/pkeys/0", "0xffff")?;
        // libibverbs reads all three files of the empty entry too.
        let used =
            self.addresses.iter().map(|it| (Gid::from(it.ip), "RoCE v2", &*it.interface_name));
        used.chain([(Gid::NONE, "IB/RoCE v1", "lo")]).enumerate().try_for_each(
            |(index, (gid, version, interface))| {
                write(&format!("ports/1/gids/{index}"), &grouped(&gid.octets()))?;
                write(&format!("ports/1/gid_attrs/types/{index}"), version)?;
                write(&format!("ports/1/gid_attrs/ndevs/{index}"), interface)
            },
        )
    }

    pub(super) fn locate(&self, gid: Gid) -> Option<Location> {
        let index = self.description.gids.iter().position(|own| *own == gid)?;
        let mut location = Location::default();
        (location.port_num, location.sgid_index, location.interface) =
            (1, index as u8, self.addresses[index].interface);
        Some(location)
    }

    /// The private device reaches its own addresses and multicast groups, and nothing else.
    pub(super) fn private_route(
        &self,
        RouteQuery { source, peer, interface }: RouteQuery,
    ) -> Result<IpRoute> {
        let own = if peer.is_multicast() || peer.is_unspecified() {
            self.addresses.iter().find(|own| own.ip.is_ipv4() == peer.is_ipv4())
        } else {
            self.addresses.iter().find(|own| own.ip == peer)
        };
        let source = source.unwrap_or(own.ok_or(Errno::NETUNREACH)?.ip);
        let mut route = Route::ip(
            source,
            own.map(|own| if peer.is_unspecified() { own.ip } else { peer })
                .ok_or(Errno::NETUNREACH)?,
        );
        route.scope_id = if matches!(source, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
            interface
        } else {
            0
        };
        Ok(IpRoute { route, interface: 0, next_hop: NextHop::Resolved(None) })
    }
}
