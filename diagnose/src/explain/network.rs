//! What the frames round a connection's messages show: MAC addresses, VLANs, the version of RoCE and ICMP.

use super::finding::{Fault, Finding};
use super::side::Side;
use crate::capture::{Address, Carrier, Item, Link};

/// What is known of the frames of one connection.
#[derive(Default)]
pub(super) struct Network {
    /// The first message of each side.
    first: [Option<(Link, Carrier)>; 2],
    /// The VLAN priority that the REQ asks for, or has.
    priority: Option<u8>,
    /// Each side's first frame with another one.
    wrong_priority: [Option<(u64, u8)>; 2],
    /// The first report of a packet that was not delivered.
    pub(super) icmp: Option<Box<Finding>>,
}

impl Network {
    /// `service_level` is that of a REQ.
    pub(super) fn note_message(
        &mut self,
        item: &Item<'_>,
        carrier: Carrier,
        from: Side,
        service_level: Option<u8>,
    ) {
        self.first[from].get_or_insert((item.link, carrier));
        if let Some(level) = service_level.filter(|_| self.priority.is_none()) {
            self.priority = if level == 0 { item.link.priority() } else { Some(level & 7) };
        }
        self.note_frame(item, from);
    }

    pub(super) fn note_frame(&mut self, item: &Item<'_>, from: Side) {
        if let Some((own, _)) =
            item.link.priority().zip(self.priority).filter(|(own, wanted)| own != wanted)
        {
            self.wrong_priority[from].get_or_insert((item.number, own));
        }
    }

    /// Why the request may have had no answer. `ends` begins with its sender.
    pub(super) fn causes_of_silence(&self, ends: [Address; 2]) -> Vec<Finding> {
        let Some((link, carrier)) = self.first[Side::Active] else { return Vec::new() };
        // Loopback has zeros for both.
        let mac = link.macs.filter(|[from, _]| from.is_unicast() && ends[0] != ends[1]).and_then(|[from, to]| {
            let whose = if from == to { "its own sender's" } else { (!to.is_unicast()).then_some("no single host's")? };
            Some(format!(
                "The request goes to the MAC address {to}, which is {whose}: its sender has not found the MAC of the peer or the gateway. Check its routes and neighbours."
            ))
        });
        let version = (carrier == Carrier::RoceV1).then(|| {
            "The request is RoCE v1, which passes no router, and which a peer that has only v2 ignores: give the sender a GID of v2.".into()
        });
        findings([(Fault::WrongMac, mac), (Fault::RoceVersion, version)])
    }

    /// Why the answer may not have reached the active side.
    pub(super) fn causes_of_lost_answer(&self) -> Vec<Finding> {
        let [Some((request, carrier)), Some((answer, its_carrier))] = self.first else {
            return Vec::new();
        };
        let mac = request.macs.zip(answer.macs).filter(|([from, _], [_, to])| from != to).map(|([from, _], [_, to])| {
            format!("The request came from the MAC address {from}, and its answer goes to {to}: check the passive side's routes and neighbours.")
        });
        let vlan = request.vlan().zip(answer.vlan()).filter(|(ours, theirs)| ours != theirs).map(
            |(ours, theirs)| {
                format!("The request is on VLAN {ours}, and its answer on VLAN {theirs}.")
            },
        );
        let version = (carrier != its_carrier && ![carrier, its_carrier].contains(&Carrier::None))
            .then(|| {
                format!("The request is {}, and its answer {}.", carrier.name(), its_carrier.name())
            });
        findings([
            (Fault::WrongMac, mac),
            (Fault::VlanMismatch, vlan),
            (Fault::RoceVersion, version),
        ])
    }

    /// What is wrong even if the connection works.
    pub(super) fn faults(&self) -> Vec<Finding> {
        let priority = |side: Side| {
            let ((frame, own), wanted) = self.wrong_priority[side].zip(self.priority)?;
            Some(format!(
                "The {side} side's frame {frame} has VLAN priority {own}, and the REQ has {wanted}: on a lossless fabric it takes another queue. Check that side's map from service levels to priorities."
            ))
        };
        let mut faults = findings(Side::BOTH.map(|side| (Fault::VlanPriority, priority(side))));
        faults.extend(self.icmp.as_deref().cloned());
        faults
    }
}

fn findings<const N: usize>(all: [(Fault, Option<String>); N]) -> Vec<Finding> {
    all.into_iter().filter_map(|(fault, words)| Some(Finding { fault, words: words? })).collect()
}
