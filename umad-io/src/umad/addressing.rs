//! Between routes and the table indexes of a umad header.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdma_mad::sa::Subnet;
use rdma_mad::{FlowLabel, Gid, Lid, PKey, RejectReason, Req, Route, ServiceLevel};
use zerocopy::FromZeros;

use super::Port;
use super::agent::Header;

/// How long a reading of sysfs is believed. Addresses and partitions change while a port is open.
const FRESH: Duration = Duration::from_secs(1);
/// The same for the LIDs and the state of the link, on which each path query depends.
const SUBNET_FRESH: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Addressing {
    port: Port,
    /// When each entry was read, and each whole table. A table is read only for what it lacks,
    /// since an entry can cost a command to the adapter's firmware.
    gids_read: Vec<Option<Instant>>,
    table_read: Option<Instant>,
    pkeys_read: BTreeMap<u16, Option<Instant>>,
    partitions_read: Option<Instant>,
    subnet_read: Option<Instant>,
    /// The interface of each GID entry.
    interfaces: Vec<u32>,
}

impl Addressing {
    pub(super) fn new(port: Port) -> Self {
        Self {
            port,
            gids_read: vec![None; 256],
            table_read: None,
            pkeys_read: BTreeMap::new(),
            partitions_read: None,
            subnet_read: None,
            interfaces: vec![0; 256],
        }
    }

    pub(super) fn port(&self) -> &Port {
        &self.port
    }

    pub(super) fn has_gid(&mut self, gid: Gid) -> bool {
        if self.port.gid_index(gid).is_none() {
            self.read_table();
        }
        self.port.gid_index(gid).is_some()
    }

    /// An address may have moved to any entry, so what was known of the entries' interfaces is void.
    fn read_table(&mut self) {
        self.port.read_gids();
        self.gids_read.fill(None);
    }

    /// The interface in which a link-local peer is sought: that of the port's first GID.
    pub(super) fn link_local_scope(&mut self) -> u32 {
        let Some(&first) = self.port.gids.keys().next() else { return 0 };
        self.gid_at(first, Instant::now());
        self.interfaces[usize::from(first)]
    }

    pub(super) fn interface(&self, gid_index: u8) -> u32 {
        self.interfaces[usize::from(gid_index)]
    }

    /// The header that sends along `route`, if the port has its source and its partition.
    pub(super) fn header(&mut self, route: &Route, now: Instant) -> Option<Header> {
        self.follow_subnet(now);
        let mut header = Header::new_zeroed();
        header.lid = route.remote_lid;
        header.path_bits = (route.local_lid.get() & self.port.path_bits_mask()) as u8;
        header.service_level = route.service_level.get();
        header.pkey_index = self.pkey_index(route.pkey, now)?;
        if route.remote_gid != Gid::NONE {
            header.grh_present = 1;
            header.gid = route.remote_gid;
            header.gid_index = self.index_for(route, now)?;
            header.hop_limit = route.hop_limit.max(1);
            header.traffic_class = route.traffic_class;
            header.flow_label = route.flow_label.get().into();
        }
        Some(header)
    }

    /// The route that answers a received record. RoCE v1 has none.
    pub(super) fn route(&mut self, header: &Header, now: Instant) -> Option<Route> {
        self.follow_subnet(now);
        let global = header.grh_present != 0;
        let local_gid = self.gid_at(if global { header.gid_index } else { 0 }, now)?;
        let mut route = Route::ip(local_gid.ip(), header.gid.ip());
        if global {
            // On RoCE the low two bits are ECN, which routers change.
            route.traffic_class =
                header.traffic_class & if self.port.is_roce() { !0b11 } else { !0 };
            if self.first_live_index(local_gid, now) != Some(header.gid_index) {
                route.scope_id = self.interfaces[usize::from(header.gid_index)];
            }
        }
        if !self.port.is_roce() {
            route.hop_limit = if global { header.hop_limit } else { 0 };
            route.flow_label = FlowLabel::masked(if global { header.flow_label.get() } else { 0 });
            route.remote_gid = if global { header.gid } else { Gid::NONE };
            route.local_lid = Lid::new(self.port.lid().get() | u16::from(header.path_bits));
            route.remote_lid = header.lid;
            route.service_level = ServiceLevel::masked(header.service_level);
            route.pkey = self.pkey_at(header.pkey_index, now).unwrap_or(PKey::DEFAULT);
        }
        Some(route)
    }

    /// Checks what a REQ on InfiniBand says of our end against the port's tables, as Linux does.
    pub(super) fn vet(&mut self, route: &mut Route, req: &Req, now: Instant) {
        let named = req.primary_path().remote_gid();
        let (is_ours, is_global) =
            (self.index_of(named, now).is_some(), route.remote_gid != Gid::NONE);
        if is_ours && !is_global {
            route.local_gid = named;
        }
        let alternate = req.alternate_path().map(|path| path.remote_gid());
        route.refusal = if self.pkey_index(req.pkey(), now).is_none() || !(is_ours || is_global) {
            Some(RejectReason::INVALID_GID)
        } else if alternate
            .is_some_and(|gid| self.index_of(gid, now).is_none() && !self.port.adapter_has(gid))
        {
            Some(RejectReason::INVALID_ALT_GID)
        } else {
            // ib_cm believes the packet, and leaves it to rdma_cm to refuse.
            (!is_ours).then_some(RejectReason::CONSUMER)
        };
    }

    pub(super) fn subnet(&mut self, now: Instant) -> Subnet {
        self.follow_subnet(now);
        self.port.subnet()
    }

    fn follow_subnet(&mut self, now: Instant) {
        if !self.port.is_roce() && self.subnet_read.is_none_or(|read| now - read > SUBNET_FRESH) {
            self.subnet_read = Some(now);
            self.port.read_subnet();
        }
    }

    fn pkey_index(&mut self, pkey: PKey, now: Instant) -> Option<u16> {
        let known = self.port.pkey_index(pkey).filter(|&index| {
            self.pkey_at(index, now).is_some_and(|entry| entry.same_partition(pkey))
        });
        if known.is_none() && is_due(&mut self.partitions_read, now) {
            self.port.read_pkeys();
        }
        known.or_else(|| self.port.pkey_index(pkey))
    }

    fn pkey_at(&mut self, index: u16, now: Instant) -> Option<PKey> {
        if !self.port.is_roce() && is_due(self.pkeys_read.entry(index).or_default(), now) {
            self.port.read_pkey(index);
        }
        self.port.pkeys.get(&index).copied()
    }

    /// One GID can be in the table once for each VLAN. A route's scope names any but the first.
    fn index_for(&mut self, route: &Route, now: Instant) -> Option<u8> {
        let first = self.index_of(route.local_gid, now)?;
        if route.scope_id == 0 {
            return Some(first);
        }
        let holders = self.port.gids.iter().filter(|(_, gid)| **gid == route.local_gid);
        let holders: Vec<u8> = holders.map(|(index, _)| *index).collect();
        let in_scope = holders.into_iter().find(|&index| {
            self.gid_at(index, now) == Some(route.local_gid)
                && self.interfaces[usize::from(index)] == route.scope_id
        });
        in_scope.or(Some(first))
    }

    /// The first entry that still holds `gid`. Each one that does not is forgotten on the way.
    fn first_live_index(&mut self, gid: Gid, now: Instant) -> Option<u8> {
        loop {
            let index = self.port.gid_index(gid)?;
            if self.gid_at(index, now) == Some(gid) {
                return Some(index);
            }
        }
    }

    /// An address that was removed and added again may be at another index.
    fn index_of(&mut self, gid: Gid, now: Instant) -> Option<u8> {
        let known = self.first_live_index(gid, now);
        if known.is_none() && is_due(&mut self.table_read, now) {
            self.read_table();
        }
        known.or_else(|| self.first_live_index(gid, now))
    }

    fn gid_at(&mut self, index: u8, now: Instant) -> Option<Gid> {
        if is_due(&mut self.gids_read[usize::from(index)], now) {
            match self.port.read_gid(index) {
                Some(gid) => self.port.gids.insert(index, gid),
                None => self.port.gids.remove(&index),
            };
            self.interfaces[usize::from(index)] = self.port.read_interface(index).unwrap_or(0);
        }
        self.port.gids.get(&index).copied()
    }
}

/// Whether something that was last `read` then must be read again, which is then taken as done.
fn is_due(read: &mut Option<Instant>, now: Instant) -> bool {
    let due = read.is_none_or(|read| now - read > FRESH);
    if due {
        *read = Some(now);
    }
    due
}

#[cfg(test)]
mod tests {
    use std::fs;

    use zerocopy::IntoBytes;

    use super::*;

    fn addressing(files: &[(&str, &str)]) -> (Addressing, tempfile::TempDir) {
        let root = tempfile::tempdir().unwrap();
        let device = [
            ("infiniband_mad/umad0/ibdev".to_owned(), "hca0"),
            ("infiniband_mad/umad0/port".to_owned(), "1"),
            ("infiniband/hca0/node_guid".to_owned(), "0002:c903:0000:0001"),
            ("infiniband/hca0/ports/1/state".to_owned(), "4: ACTIVE"),
        ];
        let port =
            files.iter().map(|&(name, text)| (format!("infiniband/hca0/ports/1/{name}"), text));
        for (name, text) in device.into_iter().chain(port) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        (Addressing::new(Port::under(root.path()).unwrap().remove(0)), root)
    }

    fn rewrite(root: &tempfile::TempDir, files: &[(&str, &str)]) {
        for (name, text) in files {
            fs::write(root.path().join("infiniband/hca0/ports/1").join(name), text).unwrap();
        }
    }

    #[test]
    fn infiniband_is_addressed_by_lid_path_bits_and_the_full_member_pkey() {
        let (mut ib, root) = addressing(&[
            ("link_layer", "InfiniBand"),
            ("lid", "0x10"),
            ("lid_mask_count", "2"),
            ("gids/0", "fe80:0000:0000:0000:0002:c903:0000:0002"),
            ("gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000"),
            ("pkeys/0", "0xffff"),
            ("pkeys/1", "0x2a00"),
            ("pkeys/2", "0xaa00"),
        ]);
        assert_eq!(ib.port().ca_guid().get(), 0x0002_c903_0000_0001);
        assert_eq!(ib.port().gids().count(), 1);

        let mut arrived = Header::new_zeroed();
        (arrived.lid, arrived.path_bits, arrived.service_level) = (Lid::new(0x0107), 3, 5);
        arrived.pkey_index = 1;
        let route = ib.route(&arrived, Instant::now()).unwrap();
        assert_eq!((route.local_lid.get(), route.remote_gid), (0x13, Gid::NONE));

        let answer = ib.header(&route, Instant::now()).unwrap();
        assert_eq!(answer.as_bytes()[28..33], [0x01, 0x07, 5, 3, 0]);
        assert_eq!(answer.as_bytes()[56..58], 2u16.to_ne_bytes());

        // The subnet manager assigns another LID, and moves the partition.
        rewrite(&root, &[("lid", "0x20"), ("pkeys/1", "0xaa00"), ("pkeys/2", "0x0000")]);
        let later = Instant::now() + 2 * FRESH;
        assert_eq!(ib.route(&arrived, later).unwrap().local_lid.get(), 0x23);
        assert_eq!(ib.header(&route, later).unwrap().pkey_index, 1);
    }

    const INFINIBAND: [(&str, &str); 5] = [
        ("link_layer", "InfiniBand"),
        ("lid", "0x10"),
        ("gids/0", "fe80::2"),
        ("pkeys/0", "0xffff"),
        ("pkeys/1", "0xaa00"),
    ];

    #[test]
    fn a_global_header_keeps_its_class_label_and_hop_limit() {
        let (mut ib, _root) = addressing(&INFINIBAND);
        let mut arrived = Header::new_zeroed();
        (arrived.grh_present, arrived.gid) = (1, Gid::new([1; 16]));
        (arrived.hop_limit, arrived.traffic_class, arrived.flow_label) = (1, 107, 0x12345.into());
        let route = ib.route(&arrived, Instant::now()).unwrap();
        let answer = ib.header(&route, Instant::now()).unwrap();
        assert_eq!(answer.as_bytes()[32..56], arrived.as_bytes()[32..56]);
    }

    #[test]
    fn only_the_pkeys_in_use_are_read_again_and_a_failed_read_changes_nothing() {
        let (mut ib, root) = addressing(&INFINIBAND);
        let mut arrived = Header::new_zeroed();
        (arrived.lid, arrived.pkey_index) = (Lid::new(7), 1);
        let route = ib.route(&arrived, Instant::now()).unwrap();
        rewrite(&root, &[("lid", ""), ("pkeys/0", "0xbb00"), ("pkeys/1", "")]);
        let later = Instant::now() + 2 * FRESH;
        assert_eq!(ib.route(&arrived, later), Some(route));
        assert_eq!(ib.header(&route, later).unwrap().pkey_index, 1);
        assert_eq!(ib.port().pkey_index(PKey::DEFAULT), Some(0));
    }

    #[test]
    fn an_answer_leaves_by_the_vlan_of_its_request() {
        let (mut roce, root) = addressing(&[
            ("link_layer", "Ethernet"),
            ("gids/0", "fe80::2"),
            ("gid_attrs/types/0", "RoCE v2"),
            ("gids/1", "fe80::2"),
            ("gid_attrs/types/1", "RoCE v2"),
            ("gid_attrs/ndevs/1", "lo"),
            ("pkeys/0", "0xffff"),
        ]);
        for gid_index in [0, 1] {
            let mut arrived = Header::new_zeroed();
            (arrived.grh_present, arrived.gid_index, arrived.gid) =
                (1, gid_index, Gid::new([1; 16]));
            let route = roce.route(&arrived, Instant::now()).unwrap();
            assert_eq!(roce.header(&route, Instant::now()).unwrap().gid_index, gid_index);
        }

        // An address that has only moved in the table needs no scope, even in its first packet.
        rewrite(&root, &[("gids/0", "::")]);
        let mut arrived = Header::new_zeroed();
        (arrived.grh_present, arrived.gid_index) = (1, 1);
        assert_eq!(roce.route(&arrived, Instant::now() + 2 * FRESH).unwrap().scope_id, 0);
    }

    /// A bond's failover does that to its addresses.
    #[test]
    fn an_address_that_moves_in_the_table_keeps_its_interface() {
        let gid = "0000:0000:0000:0000:0000:ffff:c000:0201";
        let (mut roce, root) = addressing(&[
            ("link_layer", "Ethernet"),
            ("gids/0", gid),
            ("gid_attrs/types/0", "RoCE v2"),
            ("gids/1", "::"),
            ("gid_attrs/types/1", "RoCE v2"),
            ("gid_attrs/ndevs/1", "lo"),
            ("pkeys/0", "0xffff"),
        ]);
        rewrite(&root, &[("gids/0", "::"), ("gids/1", gid)]);
        let route = Route::ip([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
        let index = roce.header(&route, Instant::now()).unwrap().gid_index;
        assert_eq!((index, roce.interface(index)), (1, 1));
    }

    #[test]
    fn roce_uses_the_v2_entry_of_an_address_that_is_listed_twice() {
        let gid = "0000:0000:0000:0000:0000:ffff:c000:0201";
        let (mut roce, root) = addressing(&[
            ("link_layer", "Ethernet"),
            ("gids/0", gid),
            ("gid_attrs/types/0", "IB/RoCE v1"),
            ("gids/1", gid),
            ("gid_attrs/types/1", "RoCE v2"),
            ("pkeys/0", "0xffff"),
        ]);
        let route = Route::ip([192, 0, 2, 1].into(), [192, 0, 2, 2].into());
        let mut header = roce.header(&route, Instant::now()).unwrap();
        assert_eq!(header.as_bytes()[32..34], [1, 1]);
        assert_eq!(roce.route(&header, Instant::now()), Some(route));
        header.gid_index = 0;
        assert_eq!(roce.route(&header, Instant::now()), None);

        // Another address takes its place in the table.
        rewrite(&root, &[("gids/1", "fe80::1"), ("gids/2", gid), ("gid_attrs/types/2", "RoCE v2")]);
        assert_eq!(roce.header(&route, Instant::now() + 2 * FRESH).unwrap().gid_index, 2);

        // It goes away, and comes back.
        rewrite(&root, &[("gids/2", "::")]);
        assert!(roce.header(&route, Instant::now() + 4 * FRESH).is_none());
        rewrite(&root, &[("gids/2", gid)]);
        assert_eq!(roce.header(&route, Instant::now() + 6 * FRESH).unwrap().gid_index, 2);
    }
}
