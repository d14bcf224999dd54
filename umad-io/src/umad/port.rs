//! Finding ports and their addresses in sysfs.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use rdma_mad::sa::Subnet;
use rdma_mad::{Gid, Guid, Lid, Mtu, PKey, ServiceLevel};

/// A port of an RDMA device, as it was when it was listed.
#[derive(Debug, Clone)]
pub struct Port {
    device: String,
    number: u8,
    node: PathBuf,
    sysfs: PathBuf,
    ca_guid: Guid,
    roce: bool,
    subnet: Subnet,
    /// The first GID of each port of the adapter.
    adapter_gids: Vec<Gid>,
    lid_mask_count: u8,
    /// By index. A umad header has one byte for it.
    pub(super) gids: BTreeMap<u8, Gid>,
    pub(super) pkeys: BTreeMap<u16, PKey>,
}

impl Port {
    /// The ports that have a umad device. There are none unless `ib_umad` is loaded.
    pub fn all() -> io::Result<Vec<Self>> {
        Self::under(Path::new("/sys/class"))
    }

    /// The port that has the address `ip`, or for a wildcard the first that is active.
    pub fn with_address(ip: IpAddr) -> io::Result<Self> {
        let ports = Self::all()?;
        if ports.is_empty() {
            let why = "no umad device: this host needs an RDMA port and `modprobe ib_umad`; \
                       for QPs of your own on RoCE, use the UDP transport, and for RDMA programs \
                       the software device of `cepctl run --soft` or `cepctl serve ADDR --soft`";
            return Err(io::Error::new(ErrorKind::NotFound, why));
        }
        let fits = |port: &&Self| match ip.is_unspecified() {
            true => port.is_active(),
            false => port.gid_index(ip.into()).is_some(),
        };
        // An InfiniBand port that is down can wait for its subnet manager, and says so meanwhile.
        let waiting = ports.iter().find(|port| ip.is_unspecified() && !port.is_roce());
        ports.iter().find(fits).or(waiting).cloned().ok_or_else(|| {
            let why = format!("{ip} is not an address of an active RDMA port: see `rdma link`");
            io::Error::new(ErrorKind::AddrNotAvailable, why)
        })
    }

    pub(super) fn under(classes: &Path) -> io::Result<Vec<Self>> {
        let entries = match fs::read_dir(classes.join("infiniband_mad")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut ports: Vec<_> = entries
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("umad"))
            .filter_map(|entry| Self::read(classes, &entry.path()))
            .collect();
        ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        Ok(ports)
    }

    /// Gives `None` for a device that vanishes while it is read.
    fn read(classes: &Path, umad: &Path) -> Option<Self> {
        let (device, number) = (text(umad, "ibdev")?, text(umad, "port")?.parse().ok()?);
        let adapter = classes.join("infiniband").join(&device);
        let sysfs = adapter.join(format!("ports/{number}"));
        let mut port = Self {
            node: Path::new("/dev/infiniband").join(umad.file_name()?),
            ca_guid: Guid::new(hex(&adapter, "node_guid")?),
            roce: text(&sysfs, "link_layer")? == "Ethernet",
            subnet: Subnet::default(),
            adapter_gids: (fs::read_dir(adapter.join("ports")).ok()?.flatten())
                .filter_map(|port| text(&port.path(), "gids/0")?.parse::<IpAddr>().ok())
                .map(Gid::from)
                .collect(),
            lid_mask_count: 0,
            gids: BTreeMap::new(),
            pkeys: BTreeMap::new(),
            device,
            number,
            sysfs,
        };
        port.read_gids();
        port.read_subnet();
        port.read_pkeys();
        Some(port)
    }

    /// The subnet manager may change it at any time. What cannot be read stays as it was.
    pub(super) fn read_subnet(&mut self) {
        let (sysfs, subnet) = (&self.sysfs, &mut self.subnet);
        let lid = |name| hex(sysfs, name).map(|lid| Lid::new(lid as u16));
        let level = text(sysfs, "sm_sl").and_then(|level| level.parse().ok());
        let is_active = text(sysfs, "state").map(|state| state.ends_with("ACTIVE"));
        subnet.is_active = is_active.unwrap_or(subnet.is_active);
        subnet.lid = lid("lid").unwrap_or(subnet.lid);
        subnet.sm_lid = lid("sm_lid").unwrap_or(subnet.sm_lid);
        subnet.sm_service_level = level.map_or(subnet.sm_service_level, ServiceLevel::masked);
        let count = hex(&self.sysfs, "lid_mask_count");
        self.lid_mask_count = count.map_or(self.lid_mask_count, |count| count.min(7) as u8);
    }

    pub(super) fn read_pkeys(&mut self) {
        let len = fs::read_dir(self.sysfs.join("pkeys")).map_or(0, Iterator::count);
        (0..=u16::MAX).take(len).for_each(|index| self.read_pkey(index));
    }

    /// Brings one entry up to date. If it cannot be read, it stays as it was.
    pub(super) fn read_pkey(&mut self, index: u16) {
        match hex(&self.sysfs, &format!("pkeys/{index}")).map(|pkey| PKey::new(pkey as u16)) {
            Some(pkey) if pkey.same_partition(PKey::new(0)) => _ = self.pkeys.remove(&index),
            Some(pkey) => _ = self.pkeys.insert(index, pkey),
            None => {}
        }
    }

    /// The index of the network interface, such as a VLAN, that a GID entry belongs to.
    pub(super) fn read_interface(&self, index: u8) -> Option<u32> {
        let name = text(&self.sysfs, &format!("gid_attrs/ndevs/{index}"))?;
        nix::net::if_::if_nametoindex(name.as_str()).ok()
    }

    /// The path MTU that the interface of a GID entry carries, if that is below 4,096 bytes.
    pub(super) fn read_mtu(&self, index: u8) -> Option<Mtu> {
        let name = text(&self.sysfs, &format!("gid_attrs/ndevs/{index}"))?;
        let ip_mtu = text(&Path::new("/sys/class/net").join(name), "mtu")?.parse().ok()?;
        Some(Mtu::for_ip_mtu(ip_mtu)).filter(|mtu| *mtu < Mtu::BYTES_4096)
    }

    pub(super) fn read_gids(&mut self) {
        self.gids =
            (0..=u8::MAX).filter_map(|index| Some((index, self.read_gid(index)?))).collect();
    }

    /// The GID now at `index`, unless the entry is empty or is for RoCE v1.
    pub(super) fn read_gid(&self, index: u8) -> Option<Gid> {
        let gid: Ipv6Addr = text(&self.sysfs, &format!("gids/{index}"))?.parse().ok()?;
        // An empty entry reads as zeros, or on InfiniBand as a bare subnet prefix.
        let empty = gid.is_unspecified() || (!self.roce && gid.to_bits() as u64 == 0);
        let is_v2 = || {
            text(&self.sysfs, &format!("gid_attrs/types/{index}")).is_some_and(|t| t == "RoCE v2")
        };
        (!empty && (!self.roce || is_v2())).then(|| Gid::new(gid.octets()))
    }

    /// The device's name, such as `mlx5_0`.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port's number in its device, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Its umad device, such as `/dev/infiniband/umad0`.
    pub fn node(&self) -> &Path {
        &self.node
    }

    /// The device's GUID.
    pub fn ca_guid(&self) -> Guid {
        self.ca_guid
    }

    /// Whether the link is Ethernet, not InfiniBand.
    pub fn is_roce(&self) -> bool {
        self.roce
    }

    /// Whether the link is up.
    pub fn is_active(&self) -> bool {
        self.subnet.is_active
    }

    /// The base LID, on InfiniBand.
    pub fn lid(&self) -> Lid {
        self.subnet.lid
    }

    /// Its LID and its subnet manager, on InfiniBand.
    pub fn subnet(&self) -> Subnet {
        self.subnet
    }

    /// The port's partitions, in the order of their table.
    pub fn pkeys(&self) -> impl Iterator<Item = PKey> + '_ {
        self.pkeys.values().copied()
    }

    /// Whether `gid` is the first of any port of the adapter, where a QP's alternate path can end.
    pub(super) fn adapter_has(&self, gid: Gid) -> bool {
        self.adapter_gids.contains(&gid)
    }

    /// The port's GIDs, in the order of their table. On Ethernet, only those of RoCEv2.
    pub fn gids(&self) -> impl Iterator<Item = Gid> + '_ {
        self.gids.values().copied()
    }

    /// Where `gid` is in the port's table.
    pub fn gid_index(&self, gid: Gid) -> Option<u8> {
        self.gids.iter().find(|(_, known)| **known == gid).map(|(index, _)| *index)
    }

    /// Where the partition of `pkey` is in the port's table. Full membership is preferred.
    pub fn pkey_index(&self, pkey: PKey) -> Option<u16> {
        let members = self.pkeys.iter().filter(|(_, known)| known.same_partition(pkey));
        members.min_by_key(|(_, known)| !known.get()).map(|(index, _)| *index)
    }

    /// The bits of a LID that choose among the port's paths.
    pub(super) fn path_bits_mask(&self) -> u16 {
        (1 << self.lid_mask_count) - 1
    }

    pub(super) fn gone(&self) -> io::Error {
        let why = format!("{self} was removed: open it again once it is back");
        io::Error::new(ErrorKind::NetworkDown, why)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}

fn text(directory: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(directory.join(name)).ok()?.trim().to_owned())
}

/// Reads `0x1f`, or a GUID's `0002:c903:0000:0001`.
fn hex(directory: &Path, name: &str) -> Option<u64> {
    u64::from_str_radix(&text(directory, name)?.trim_start_matches("0x").replace(':', ""), 16).ok()
}
