//! A path between two ports, as the subnet administrator describes it.

use crate::{FlowLabel, Gid, Lid, Mtu, PKey, PacketRate, Path, ServiceId, ServiceLevel};
use crate::{TimeExponent, Value};

/// A selector says how a query's value is to be compared. An answer has this one.
const EXACTLY: u8 = 2;

words! {
    FlowWord {
        #[bits(4)] __: u8,
        #[bits(20)] flow_label: FlowLabel,
        hop_limit: u8,
    }
    ClassWord {
        traffic_class: u8,
        reversible: bool,
        #[bits(7)] path_count: u8,
        pkey: u16,
    }
    QualityWord {
        #[bits(12)] _qos_class: u16,
        #[bits(4)] service_level: ServiceLevel,
        #[bits(2)] mtu_selector: u8,
        #[bits(2)] __: u8,
        #[bits(4)] mtu: Mtu,
        #[bits(2)] rate_selector: u8,
        #[bits(6)] packet_rate: PacketRate,
    }
    LifeWord {
        #[bits(2)] life_selector: u8,
        #[bits(6)] packet_life: u8,
        #[bits(24)] __: u32,
    }
}

layout! {
    /// PathRecord: all that a connection needs to know of the way from a local port to a remote one.
    pub struct PathRecord {
        service_id: ServiceId,
        remote_gid: Gid,
        local_gid: Gid,
        remote_lid: Lid,
        local_lid: Lid,
        flow: FlowWord,
        class: ClassWord,
        quality: QualityWord,
        life: LifeWord,
        reserved: [u8; 4],
    }
}

accessors! {
    PathRecord {
        /// The service, by which the subnet's policy may choose the path. OpenSM answers with 0.
        service_id, set_service_id: ServiceId;
        /// The source port's GID.
        local_gid, set_local_gid: Gid;
        /// The destination port's GID.
        remote_gid, set_remote_gid: Gid;
        /// The source port's LID.
        local_lid, set_local_lid: Lid;
        /// The LID of the destination port, or of the router to it.
        remote_lid, set_remote_lid: Lid;
        /// The flow label.
        flow_label, set_flow_label: FlowLabel => flow;
        /// The hop limit. With 0, packets have no global route header.
        hop_limit, set_hop_limit: u8 => flow;
        /// The traffic class.
        traffic_class, set_traffic_class: u8 => class;
        /// Whether the path also works backwards, as a connection needs.
        reversible, set_reversible: bool => class;
        /// The service level.
        service_level, set_service_level: ServiceLevel => quality;
    }
    shown pkey, mtu, packet_rate, packet_life, path_count
}

impl PathRecord {
    /// Borrows its wire form.
    pub fn from_bytes(bytes: &[u8; 64]) -> &Self {
        zerocopy::transmute_ref!(bytes)
    }

    /// Its wire form.
    pub fn as_bytes(&self) -> &[u8; 64] {
        zerocopy::transmute_ref!(self)
    }

    /// The record of a query for one reversible path.
    pub fn between(local: Gid, remote: Gid, pkey: PKey) -> Self {
        let mut record = Self::default();
        record.class.set_path_count(1);
        *record.set_local_gid(local).set_remote_gid(remote).set_pkey(pkey).set_reversible(true)
    }

    /// The record of the `path` in a REQ, which has the other three values elsewhere.
    pub fn of(path: &Path, pkey: PKey, mtu: Mtu, packet_life: TimeExponent) -> Self {
        *Self::default()
            .set_local_gid(path.local_gid())
            .set_remote_gid(path.remote_gid())
            .set_local_lid(path.local_lid())
            .set_remote_lid(path.remote_lid())
            .set_flow_label(path.flow_label())
            .set_hop_limit(path.hop_limit())
            .set_traffic_class(path.traffic_class())
            .set_service_level(path.service_level())
            .set_packet_rate(path.packet_rate())
            .set_reversible(true)
            .set_pkey(pkey)
            .set_mtu(mtu)
            .set_packet_life(packet_life)
    }

    /// The part of it that a REQ carries as a path.
    pub fn path(&self) -> Path {
        *Path::default()
            .set_local_gid(self.local_gid())
            .set_remote_gid(self.remote_gid())
            .set_local_lid(self.local_lid())
            .set_remote_lid(self.remote_lid())
            .set_flow_label(self.flow_label())
            .set_hop_limit(self.hop_limit())
            .set_traffic_class(self.traffic_class())
            .set_service_level(self.service_level())
            .set_packet_rate(self.packet_rate())
    }

    /// The partition.
    pub fn pkey(&self) -> PKey {
        PKey::new(self.class.pkey())
    }

    /// Sets [`pkey`](Self::pkey).
    pub fn set_pkey(&mut self, pkey: PKey) -> &mut Self {
        self.class.set_pkey(pkey.get());
        self
    }

    /// The largest payload of a packet.
    pub fn mtu(&self) -> Mtu {
        self.quality.mtu()
    }

    /// Sets [`mtu`](Self::mtu).
    pub fn set_mtu(&mut self, mtu: Mtu) -> &mut Self {
        self.quality = self.quality.with_mtu_selector(EXACTLY).with_mtu(mtu);
        self
    }

    /// The rate of the slowest link.
    pub fn packet_rate(&self) -> PacketRate {
        self.quality.packet_rate()
    }

    /// Sets [`packet_rate`](Self::packet_rate).
    pub fn set_packet_rate(&mut self, rate: PacketRate) -> &mut Self {
        self.quality = self.quality.with_rate_selector(EXACTLY).with_packet_rate(rate);
        self
    }

    /// How long a packet can live on the path. The field is wider than a REQ's, and reads as at
    /// most [`TimeExponent::MAX`].
    pub fn packet_life(&self) -> TimeExponent {
        TimeExponent::new(self.life.packet_life()).unwrap_or(TimeExponent::MAX)
    }

    /// Sets [`packet_life`](Self::packet_life).
    pub fn set_packet_life(&mut self, life: TimeExponent) -> &mut Self {
        self.life = self.life.with_life_selector(EXACTLY).with_packet_life(life.get());
        self
    }

    fn path_count(&self) -> Value<'static> {
        self.class.path_count().into()
    }
}
