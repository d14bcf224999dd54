//! RDMA netlink, by which libibverbs, librdmacm and `rdma` learn of a host's software devices. It
//! answers questions, and changes nothing.

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_MULTIPART, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkHeader, NlasIterator,
};
use rdma_cep::Qpn;
use rdma_qp::Service;
use rustix::io::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

use self::attribute::*;
use super::sysfs::{CM_ABI, NODE_NUMBERS, PROVIDER_ABI, hardware_counters};
use crate::node::{Node, SoftDevice, device_name};
use crate::ucma::abi::qp_type;
use crate::verbs::{Description, Resource};
use crate::world::World;

/// A message's type is `RDMA_NL_NLDEV` and then a command.
const CLIENT: u16 = 5 << 10;
const HEADER_LEN: usize = 16;
/// Readers have a page for each message, and this many entries of any table fit that.
const ENTRIES_IN_A_MESSAGE: usize = 10;
/// `RDMA_DRIVER_RXE`.
const DRIVER: u32 = 14;
/// `struct sockaddr_storage`.
const ADDRESS_LEN: usize = 128;

/// Of `enum rdma_nldev_command`.
mod command {
    pub(super) const DEVICE: u16 = 1;
    pub(super) const PORT: u16 = 5;
    pub(super) const SYSTEM: u16 = 6;
    pub(super) const SUMMARY: u16 = 9;
    pub(super) const CHARDEV: u16 = 15;
    pub(super) const STATISTICS: u16 = 17;
}

/// Of `enum rdma_nldev_attr`. The entries of a table have the number after the table's.
mod attribute {
    macro_rules! numbers {
        ($($name:ident = $number:literal),* $(,)?) => { $(pub(super) const $name: u16 = $number;)* };
    }

    numbers! {
        DEV_INDEX = 1, DEV_NAME = 2, PORT_INDEX = 3, CAP_FLAGS = 4, NODE_GUID = 6, SYS_IMAGE_GUID = 7, PORT_STATE = 12,
        PORT_PHYS_STATE = 13, NODE_TYPE = 14, SUMMARY = 15, SUMMARY_NAME = 17, SUMMARY_COUNT = 18, QPS = 19, LQPN = 21,
        RQPN = 22, RQ_PSN = 23, SQ_PSN = 24, TYPE = 26, STATE = 27, PID = 28, CM_IDS = 30, PORT_SPACE = 32, SRC_ADDR = 33,
        DST_ADDR = 34, CQS = 35, CQE = 37, USECNT = 38, MRS = 40, MRLEN = 45, PDS = 46, NDEV_INDEX = 50, NDEV_NAME = 51,
        PDN = 60, CQN = 61, MRN = 62, CM_IDN = 63, CTXN = 64, NETNS_MODE = 66, PROTOCOL = 67, CHARDEV_TYPE = 69,
        CHARDEV_NAME = 70, CHARDEV_ABI = 71, CHARDEV = 72, DRIVER_ID = 73, COUNTERS = 80, COUNTER_NAME = 82,
        COUNTER_VALUE = 83, CTXS = 86, SRQS = 88, SRQN = 90, COPY_ON_FORK = 93,
    }
}

/// Each kind of resource: its command, its table, and its name in the summary.
const TABLES: [(u16, u16, &str); 7] = [
    (14, PDS, "pd"),
    (12, CQS, "cq"),
    (10, QPS, "qp"),
    (11, CM_IDS, "cm_id"),
    (13, MRS, "mr"),
    (22, CTXS, "ctx"),
    (23, SRQS, "srq"),
];

type Attributes = Vec<DefaultNla>;

fn value(kind: u16, value: impl IntoBytes + Immutable) -> DefaultNla {
    DefaultNla::new(kind, value.as_bytes().into())
}

fn text(kind: u16, text: &str) -> DefaultNla {
    DefaultNla::new(kind, [text.as_bytes(), &[0]].concat())
}

fn emitted(part: impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; part.buffer_len()];
    part.emit(&mut bytes);
    bytes
}

fn table(kind: u16, entries: &[Attributes]) -> DefaultNla {
    let entries: Vec<_> =
        entries.iter().map(|entry| DefaultNla::new(kind + 1, emitted(&entry[..]))).collect();
    DefaultNla::new(kind, emitted(&entries[..]))
}

/// One device of the asker's host. Its index is its number.
struct Device<'a> {
    world: &'a World,
    node: &'a Node,
    number: u8,
    soft: &'a SoftDevice,
    description: &'a Description,
}

impl Device<'_> {
    /// The device's index and name, and `more`.
    fn with(&self, more: impl IntoIterator<Item = DefaultNla>) -> Attributes {
        [value(DEV_INDEX, u32::from(self.number)), text(DEV_NAME, &device_name(self.number))]
            .into_iter()
            .chain(more)
            .collect()
    }

    fn describe(&self) -> Attributes {
        let guid = self.description.guid.get();
        self.with([
            value(PORT_INDEX, 1u32),
            value(CAP_FLAGS, crate::verbs::CAPABILITIES),
            value(NODE_GUID, guid),
            value(SYS_IMAGE_GUID, guid),
            value(NODE_TYPE, 1u8),
            text(PROTOCOL, "roce"),
        ])
    }

    fn port(&self) -> Attributes {
        let [(state, _), (physical_state, _)] = self.description.port_states();
        let link =
            self.soft.addresses().take(1).flat_map(|it| {
                [value(NDEV_INDEX, it.interface), text(NDEV_NAME, &it.interface_name)]
            });
        self.with(
            [
                value(PORT_INDEX, 1u32),
                value(PORT_STATE, state),
                value(PORT_PHYS_STATE, physical_state),
            ]
            .into_iter()
            .chain(link),
        )
    }

    fn statistics(&self) -> Attributes {
        let counters = hardware_counters(&self.world.verbs.traffic(self.soft.key));
        let counters = counters
            .map(|(name, count)| vec![text(COUNTER_NAME, name), value(COUNTER_VALUE, count)]);
        self.with([value(PORT_INDEX, 1u32), table(COUNTERS, &counters)])
    }

    fn summary(&self) -> Attributes {
        let count = |(_, kind, name)| {
            vec![text(SUMMARY_NAME, name), value(SUMMARY_COUNT, self.entries(kind).len() as u64)]
        };
        self.with([table(SUMMARY, &TABLES.map(count))])
    }

    fn entries(&self, kind: u16) -> Vec<Attributes> {
        match kind {
            QPS => self.qps(),
            CM_IDS => self.ids(),
            _ => self.other_resources(kind),
        }
    }

    fn qps(&self) -> Vec<Attributes> {
        let own =
            self.world.verbs.qps(Qpn::default()).filter(|entry| entry.device == self.soft.key);
        own.map(|entry| {
            let (qp, [next, expected]) = (entry.qp, entry.qp.psns());
            let kind = match qp.service() {
                Service::Rc => qp_type::RC,
                Service::Uc => qp_type::UC,
                Service::Ud => qp_type::UD,
            };
            let mut all = vec![
                value(PORT_INDEX, 1u32),
                value(LQPN, qp.qpn().get()),
                value(SQ_PSN, next.get()),
            ];
            all.extend([
                value(TYPE, kind),
                value(STATE, qp.state() as u8),
                value(PDN, entry.domain),
                value(PID, entry.owner.pid),
            ]);
            if qp.service() != Service::Ud {
                all.extend([
                    value(RQPN, qp.attributes().dest_qp_num.get()),
                    value(RQ_PSN, expected.get()),
                ]);
            }
            all
        })
        .collect()
    }

    fn ids(&self) -> Vec<Attributes> {
        // A wildcard listener is on every device.
        let is_here = |key| self.node.machine.ports[&key].key.site.device == self.number;
        let own = self.node.cm.entries(0).filter(|it| {
            it.id.place.map_or(it.id.stage.is_listening(), |at| is_here(at.adapter.key))
        });
        own.map(|entry| {
            let id = &entry.id;
            let mut all = vec![
                value(PORT_INDEX, 1u32),
                value(CM_IDN, entry.key),
                value(PORT_SPACE, id.space as u32),
            ];
            all.extend([value(STATE, id.stage.linux_state()), value(PID, entry.owner.pid)]);
            all.extend(
                id.qpn
                    .into_iter()
                    .flat_map(|qpn| [value(LQPN, qpn.get()), value(TYPE, id.qp_type)]),
            );
            for (kind, mut address) in [(SRC_ADDR, id.local), (DST_ADDR, id.peer)]
                .into_iter()
                .filter_map(|(kind, it)| Some((kind, it?.to_bytes())))
            {
                address.resize(ADDRESS_LEN, 0);
                all.push(DefaultNla::new(kind, address));
            }
            all
        })
        .collect()
    }

    fn other_resources(&self, kind: u16) -> Vec<Attributes> {
        let entries = self.world.verbs.resources(self.soft.key).into_iter().filter_map(
            |(owner, handle, resource)| {
                let mut all = match (kind, resource) {
                    (CTXS, Resource::Context) => vec![value(CTXN, handle)],
                    (PDS, Resource::Domain { users }) => {
                        vec![value(PDN, handle), value(USECNT, users)]
                    }
                    (CQS, Resource::Cq { capacity, users }) => {
                        vec![value(CQN, handle), value(CQE, capacity), value(USECNT, users)]
                    }
                    (MRS, Resource::Region { len, domain }) => {
                        vec![value(MRN, handle), value(MRLEN, len), value(PDN, domain)]
                    }
                    (SRQS, Resource::Srq { domain }) => {
                        vec![value(SRQN, handle), value(TYPE, 0u8), value(PDN, domain)]
                    }
                    _ => return None,
                };
                all.push(value(PID, owner.pid));
                Some(all)
            },
        );
        entries.collect()
    }
}

fn node_attributes(name: &str, abi: u32) -> Attributes {
    let [major, minor] = NODE_NUMBERS;
    vec![
        text(CHARDEV_NAME, name),
        value(CHARDEV_ABI, u64::from(abi)),
        value(CHARDEV, u64::from(major << 8 | minor)),
    ]
}

/// The bodies of the messages that answer `command`.
fn bodies(world: &World, node: &Node, command: u16, question: &[u8]) -> Result<Vec<Attributes>> {
    let find = |kind| {
        NlasIterator::new(question)
            .map_while(|it| it.ok())
            .find(|it| it.kind() == kind)
            .map(|it| it.value().to_vec())
    };
    let index = find(DEV_INDEX).and_then(|bytes| bytes.try_into().ok()).map(u32::from_ne_bytes);
    let devices = (0..)
        .zip(&node.machine.devices)
        .filter(|(number, _)| index.is_none_or(|index| index == u32::from(*number)));
    let devices: Vec<_> = devices
        .filter_map(|(number, soft)| {
            Some(Device {
                world,
                node,
                number,
                soft,
                description: world.verbs.description(soft.key)?,
            })
        })
        .collect();
    if index.is_some() && devices.is_empty() {
        return Err(Errno::INVAL);
    }
    let each = |describe: fn(&Device<'_>) -> Attributes| devices.iter().map(describe).collect();
    Ok(match (command, find(CHARDEV_TYPE).as_deref()) {
        (command::DEVICE, _) => each(|device| device.describe()),
        (command::PORT, _) => each(|device| device.port()),
        (command::SUMMARY, _) => each(|device| device.summary()),
        (command::STATISTICS, _) => each(|device| device.statistics()),
        // Regions follow addresses, so a `fork` needs no care.
        (command::SYSTEM, _) => vec![vec![value(NETNS_MODE, 1u8), value(COPY_ON_FORK, 1u8)]],
        (command::CHARDEV, Some(b"rdma_cm\0")) => vec![node_attributes("rdma_cm", CM_ABI)],
        (command::CHARDEV, Some(b"uverbs\0")) if index.is_some() => each(|device| {
            [
                node_attributes(&format!("uverbs{}", device.number), PROVIDER_ABI),
                vec![value(DRIVER_ID, DRIVER)],
            ]
            .concat()
        }),
        (command::CHARDEV, _) => return Err(Errno::NOENT),
        _ => {
            let (_, kind, _) =
                TABLES.into_iter().find(|(own, ..)| *own == command).ok_or(Errno::OPNOTSUPP)?;
            let pages = |device: &Device<'_>| -> Vec<_> {
                device
                    .entries(kind)
                    .chunks(ENTRIES_IN_A_MESSAGE)
                    .map(|entries| device.with([table(kind, entries)]))
                    .collect()
            };
            devices.iter().flat_map(pages).collect()
        }
    })
}

/// The messages that answer a question of a program on `host`.
pub(super) fn answer(world: &World, host: u8, bytes: &[u8]) -> Vec<Vec<u8>> {
    let (Ok(question), Some(node)) = (NetlinkBuffer::new_checked(bytes), world.node(host)) else {
        return Vec::new();
    };
    let message = |message_type, flags, body: &[u8]| {
        let mut header = NetlinkHeader::default();
        (header.length, header.message_type) = ((HEADER_LEN + body.len()) as u32, message_type);
        (header.flags, header.sequence_number) = (flags, question.sequence_number());
        [&emitted(header), body].concat()
    };
    let ending = |errno: i32| {
        message(NLMSG_ERROR, 0, &[&(-errno).to_ne_bytes(), &bytes[..HEADER_LEN]].concat())
    };
    let (kind, is_dump) = (question.message_type(), question.flags() & NLM_F_DUMP != 0);
    match bodies(world, node, kind ^ CLIENT, question.payload()) {
        Err(errno) => vec![ending(errno.raw_os_error())],
        Ok(bodies) => {
            let flags = if is_dump { NLM_F_MULTIPART } else { 0 };
            let last = if is_dump {
                Some(message(NLMSG_DONE, flags, &[0; 4]))
            } else {
                (question.flags() & NLM_F_ACK != 0).then(|| ending(0))
            };
            bodies
                .iter()
                .map(|body| message(kind, flags, &emitted(&body[..])))
                .chain(last)
                .collect()
        }
    }
}
