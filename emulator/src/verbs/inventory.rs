//! What the devices hold, for `cepctl status`, netlink and sysfs.

use rdma_cep::Qpn;
use rdma_qp::Qp;

use super::Verbs;
use super::happening::CqKey;
use super::queue_pair::QueuePair;
use super::queues::{DeviceKey, Traffic};
use crate::allowance::Owner;

/// One QP.
pub struct QpEntry<'a> {
    /// Its state and its attributes.
    pub qp: &'a Qp,
    /// Who made it.
    pub owner: Owner,
    /// Its device.
    pub device: DeviceKey,
    /// The handle of its protection domain.
    pub domain: u32,
    /// What it has moved.
    pub traffic: Traffic,
}

/// An object that is no QP.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the names are those of `rdma resource`")]
pub enum Resource {
    Context,
    Domain { users: u64 },
    Cq { capacity: u32, users: u64 },
    Region { len: u64, domain: u32 },
    Srq { domain: u32 },
}

impl Verbs {
    fn entry<'a>(&self, pair: &'a QueuePair) -> QpEntry<'a> {
        let (queues, loans) = (&pair.queues, &self.common.loans.all);
        let mut traffic = queues.traffic;
        if let Some(lent) = loans.get(&queues.qpn) {
            traffic.add(&lent.traffic()[0]);
        }
        if let Some(lent) = loans.get(&pair.peer()).filter(|lent| lent.peer == queues.qpn) {
            traffic.add(&lent.traffic()[1]);
        }
        QpEntry {
            qp: &pair.qp,
            owner: pair.owner,
            device: queues.device,
            domain: queues.domain.handle,
            traffic,
        }
    }

    /// The QPs from `first` on.
    pub fn qps(&self, first: Qpn) -> impl Iterator<Item = QpEntry<'_>> {
        self.qps.range(first..).map(|(_, pair)| self.entry(pair))
    }

    /// What a device's QPs have moved, those that have gone too.
    pub fn traffic(&self, device: DeviceKey) -> Traffic {
        let mut sum = self.devices[device].past_traffic;
        for pair in self.qps.values().filter(|pair| pair.queues.device == device) {
            sum.add(&self.entry(pair).traffic);
        }
        sum
    }

    /// Whether any QP has ever moved a message.
    pub fn has_moved_data(&self) -> bool {
        let live = self.qps.values().map(|pair| pair.queues.traffic);
        let mut all = self.devices.iter().map(|device| device.past_traffic).chain(live);
        all.any(|traffic| traffic.requests.messages > 0 || traffic.served.messages > 0)
    }

    /// A device's other objects, each with its owner and its handle.
    pub fn resources(&self, device: DeviceKey) -> Vec<(Owner, u32, Resource)> {
        use std::rc::Rc;
        let mut all = Vec::new();
        for context in self.contexts.values().filter(|it| it.device == device) {
            let mut add =
                |handle: usize, resource| all.push((context.owner, handle as u32, resource));
            add(0, Resource::Context);
            for (handle, domain) in &context.domains {
                add(handle, Resource::Domain { users: Rc::strong_count(domain) as u64 - 1 });
            }
            for (handle, cq) in &context.cqs {
                add(
                    handle,
                    Resource::Cq {
                        capacity: cq.capacity(),
                        users: Rc::strong_count(cq) as u64 - 1,
                    },
                );
            }
            for (handle, region) in &context.regions {
                add(
                    handle,
                    Resource::Region { len: region.pages.len, domain: region.member.domain.handle },
                );
            }
            for (handle, srq) in &context.srqs {
                add(handle, Resource::Srq { domain: srq.domain.handle });
            }
        }
        all
    }

    /// How often the program has polled a CQ under `--strict`, and how many completions it still holds.
    pub fn polls_of(&self, (channel, handle): CqKey) -> Option<(u64, u32)> {
        let cq = self.contexts.get(&channel)?.cqs.get(handle as usize)?;
        Some((cq.polls(), cq.count()))
    }
}
