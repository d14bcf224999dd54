//! The files by which programs find the software devices. Each host has a folder that stands for its
//! root, and the shim sends the paths under `/sys/class/infiniband*` and `/dev/infiniband` there.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rdma_cep::Counter;
use rdma_cep::mad::{Gid, Kind};
use tempfile::TempDir;

use crate::abi::protocol::{ADDRESSES_FILE, STAND_IN};
use crate::node::{Node, SoftDevice, device_name};
use crate::verbs::{Description, PORT_CAPABILITIES, Traffic};
use crate::world::World;

/// The versions of the commands of the two devices, and of the rxe provider's own.
pub(super) const CM_ABI: u32 = 4;
const VERBS_ABI: u32 = 6;
pub(super) const PROVIDER_ABI: u32 = 2;
/// The major and the minor number of [`STAND_IN`], as which the shim describes each device's node.
pub(super) const NODE_NUMBERS: [u32; 2] = [1, 3];

type CounterOf = fn(Kind) -> Counter;

/// The folders of the CM's counters.
const CM_COUNTERS: [(&str, CounterOf); 4] = [
    ("cm_tx_msgs", Counter::Tx),
    ("cm_tx_retries", Counter::Retry),
    ("cm_rx_msgs", Counter::Rx),
    ("cm_rx_duplicates", Counter::Dup),
];

#[derive(PartialEq)]
enum Entry {
    Folder,
    Text(String),
    /// A device's node.
    Node,
}

/// Each entry by its path below a host's root. A folder sorts before what it holds.
#[derive(Default)]
struct Tree(BTreeMap<PathBuf, Entry>);

impl Tree {
    fn add(&mut self, path: impl Into<PathBuf>, entry: Entry) {
        let path = path.into();
        for folder in path.ancestors().skip(1) {
            if self.0.insert(folder.into(), Entry::Folder).is_some() {
                break;
            }
        }
        self.0.insert(path, entry);
    }

    fn add_texts<const N: usize>(&mut self, folder: &str, files: [(&str, &dyn ToString); N]) {
        for (name, text) in files {
            self.add(format!("{folder}/{name}"), Entry::Text(text.to_string()));
        }
    }

    fn of(world: &World, node: &Node, has_counters: bool) -> Self {
        let mut tree = Self::default();
        tree.add("sys/class/infiniband", Entry::Folder);
        tree.add("dev/infiniband/rdma_cm", Entry::Node);
        tree.add_texts(
            "sys/class",
            [("infiniband_verbs/abi_version", &VERBS_ABI), ("misc/rdma_cm/abi_version", &CM_ABI)],
        );
        for (number, device) in (0..).zip(&node.machine.devices) {
            let Some(description) = world.verbs.description(device.key) else { continue };
            let name = device_name(number);
            tree.add(format!("dev/infiniband/uverbs{number}"), Entry::Node);
            let numbers = format!("{}:{}", NODE_NUMBERS[0], NODE_NUMBERS[1]);
            let folder = format!("sys/class/infiniband_verbs/uverbs{number}");
            tree.add_texts(
                &folder,
                [("ibdev", &name), ("dev", &numbers), ("abi_version", &PROVIDER_ABI)],
            );
            tree.add_device(&format!("sys/class/infiniband/{name}"), device, description);
            let port = format!("sys/class/infiniband/{name}/ports/1");
            for folder in CM_COUNTERS.map(|(folder, _)| folder).into_iter().chain(["hw_counters"]) {
                tree.add(format!("{port}/{folder}"), Entry::Folder);
            }
            if has_counters {
                tree.add_counters(&port, node, number, &world.verbs.traffic(device.key));
            }
        }
        let addresses: Vec<_> = node.cluster_addresses().map(|ip| ip.to_string()).collect();
        if !addresses.is_empty() {
            tree.add(ADDRESSES_FILE, Entry::Text(addresses.join("\n")));
        }
        tree
    }

    fn add_device(&mut self, folder: &str, device: &SoftDevice, description: &Description) {
        let guid = grouped(&description.guid.get().to_be_bytes());
        let parent = device.addresses().next().map_or("lo", |address| &address.interface_name);
        self.add_texts(
            folder,
            [
                ("fw_ver", &""),
                ("node_desc", &"rxe"),
                ("node_guid", &guid),
                ("node_type", &"1: CA"),
                ("sys_image_guid", &guid),
                ("parent", &parent),
            ],
        );
        let [state, physical_state] =
            description.port_states().map(|(number, name)| format!("{number}: {name}"));
        let port = format!("{folder}/ports/1");
        self.add_texts(
            &port,
            [
                ("state", &state),
                ("phys_state", &physical_state),
                ("cap_mask", &format!("{PORT_CAPABILITIES:#010x}")),
                ("link_layer", &"Ethernet"),
                ("rate", &"2.5 Gb/sec (1X SDR)"),
                ("lid", &"0x0"),
                ("lid_mask_count", &0),
                ("sm_lid", &"0x0"),
                ("sm_sl", &0),
                ("pkeys/0", &"0xffff"),
            ],
        );
        for index in 0..description.gid_table_len() {
            // libibverbs reads all three files of an empty entry too.
            let (gid, version, interface) = match device.table.get(index).and_then(Option::as_ref) {
                Some(address) => (Gid::from(address.ip), "RoCE v2", &*address.interface_name),
                None => (Gid::NONE, "IB/RoCE v1", "lo"),
            };
            let names = ["gids", "gid_attrs/types", "gid_attrs/ndevs"]
                .map(|folder| format!("{folder}/{index}"));
            self.add_texts(
                &port,
                [
                    (&names[0], &grouped(&gid.octets())),
                    (&names[1], &version),
                    (&names[2], &interface),
                ],
            );
        }
    }

    fn add_counters(&mut self, port: &str, node: &Node, device: u8, traffic: &Traffic) {
        for (name, count) in hardware_counters(traffic) {
            self.add(format!("{port}/hw_counters/{name}"), Entry::Text(count.to_string()));
        }
        let counters = node.counters_of(device);
        for ((folder, counter), &kind) in
            CM_COUNTERS.into_iter().flat_map(|it| Kind::ALL.iter().map(move |kind| (it, kind)))
        {
            self.add(
                format!("{port}/{folder}/{}", kind.name().to_lowercase()),
                Entry::Text(counters[counter(kind)].to_string()),
            );
        }
    }
}

/// Those of Soft-RoCE's counters that the device keeps, under its names.
pub(super) fn hardware_counters(traffic: &Traffic) -> [(&'static str, u64); 8] {
    [
        ("rdma_sends", traffic.sends_and_receives[0]),
        ("rdma_recvs", traffic.sends_and_receives[1]),
        ("sent_bytes", traffic.requests.bytes),
        ("rcvd_bytes", traffic.served.bytes),
        ("completer_retry_err", traffic.retries),
        ("rcvd_rnr_err", traffic.rnr_naks),
        ("retry_exceeded_err", traffic.exhausted[0]),
        ("retry_rnr_exceeded_err", traffic.exhausted[1]),
    ]
}

fn grouped(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|it| format!("{:02x}{:02x}", it[0], it[1])).collect::<Vec<_>>().join(":")
}

/// The trees that have been written. They are removed when this is dropped.
pub(super) struct Sysfs {
    parent: PathBuf,
    folder: Option<TempDir>,
    /// Each host that has been asked for, and whether its counters have been.
    hosts: HashMap<u8, (Tree, bool)>,
}

/// Whoever may use the server must be able to read its files, whatever our umask.
fn open_to_all(path: &Path, is_folder: bool) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(if is_folder { 0o755 } else { 0o444 }))
}

fn write(path: &Path, entry: &Entry) -> io::Result<()> {
    match entry {
        Entry::Folder => fs::create_dir_all(path).and_then(|()| open_to_all(path, true)),
        Entry::Text(text) => {
            fs::write(path, format!("{text}\n")).and_then(|()| open_to_all(path, false))
        }
        Entry::Node => symlink(STAND_IN.to_str().expect("it is plain text"), path),
    }
}

impl Sysfs {
    /// Nothing is written to `parent` until a host is shown.
    pub(super) fn new(parent: PathBuf) -> Self {
        Self { parent, folder: None, hosts: HashMap::new() }
    }

    pub(super) fn shows(&self, host: u8) -> bool {
        self.hosts.contains_key(&host)
    }

    /// Brings a host's tree up to date, and gives its root. Counters are there once they have been asked for.
    pub(super) fn show(
        &mut self,
        world: &World,
        host: u8,
        with_counters: bool,
    ) -> io::Result<PathBuf> {
        let folder = match &self.folder {
            Some(folder) => folder.path(),
            None => {
                let folder = tempfile::Builder::new()
                    .prefix("sys-")
                    .tempdir_in(self.parent.canonicalize()?)?;
                open_to_all(folder.path(), true)?;
                self.folder.insert(folder).path()
            }
        };
        let (root, draft) = (folder.join(format!("host-{host}")), folder.join("draft"));
        let (old, has_counters) = self.hosts.entry(host).or_default();
        *has_counters |= with_counters;
        let new = Tree::of(world, world.node(host).ok_or(io::ErrorKind::NotFound)?, *has_counters);
        let gone: Vec<_> =
            old.0.keys().rev().filter(|path| !new.0.contains_key(*path)).cloned().collect();
        for path in gone {
            let is_folder = old.0.remove(&path) == Some(Entry::Folder);
            if is_folder {
                fs::remove_dir(root.join(path))?
            } else {
                fs::remove_file(root.join(path))?
            }
        }
        for (path, entry) in new.0 {
            match old.0.get(&path) {
                Some(known) if *known == entry => continue,
                // A reader sees the old text or the new one, and never an empty file.
                Some(_) => {
                    write(&draft, &entry).and_then(|()| fs::rename(&draft, root.join(&path)))?
                }
                None => write(&root.join(&path), &entry)?,
            }
            old.0.insert(path, entry);
        }
        Ok(root)
    }
}
