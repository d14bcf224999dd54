//! Multicast groups. On RoCE a join takes no MAD: the group's GID is its IPv4 address.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use rdma_cep::mad::{QKey, Qpn};
use rustix::io::Errno;
use zerocopy::FromZeros;

use super::abi::response::{EventKind, UdParam};
use super::abi::{IdKey, Join};
use super::events::Queued;
use super::host::Host;
use super::id::{Place, Stage};
use super::{Cm, next_key};
use crate::abi::protocol::ChannelKey;
use crate::refusal::{Refusal, Result, refusal, require};

const MAX_MEMBERSHIPS: usize = 1 << 14;
/// The kernel's own ENOTSUPP, which Linux lets out for an IPv6 group on RoCEv2.
const NOT_SUPPORTED: Errno = Errno::from_raw_os_error(524);

#[derive(Debug)]
struct Membership {
    id: IdKey,
    uid: u64,
    group: Ipv4Addr,
    place: Place,
    only_sends: bool,
    events_taken: u32,
}

#[derive(Debug, Default)]
pub(super) struct Memberships {
    all: BTreeMap<u32, Membership>,
    last_key: u32,
}

impl<H: Host> Cm<'_, H> {
    pub(super) fn join_group(
        &mut self,
        key: IdKey,
        Join { uid, group, only_sends }: Join,
    ) -> Result<u32> {
        let id = self.id(key);
        let place = id.placed()?;
        require!(id.is_datagram(), "the ID is for connections: create it with RDMA_PS_UDP");
        require!(
            matches!(id.stage, Stage::Bound | Stage::AddressResolved),
            "the ID is in the state {}, and joins once it is bound or its address is resolved",
            id.stage.name()
        );
        require!(!group.host().is_unspecified(), "addr is a wildcard, and must be a group");
        let group = match group.host() {
            _ if !place.adapter.is_roce => {
                return Err(refusal!(NOSYS, "only RoCE ports have multicast here"));
            }
            IpAddr::V6(_) => {
                return Err(Refusal::new(
                    NOT_SUPPORTED,
                    "addr is of IPv6, and RoCEv2 has only groups of IPv4",
                ));
            }
            IpAddr::V4(_) if self.memberships.all.len() >= MAX_MEMBERSHIPS => {
                return Err(Refusal::at_limit(
                    Errno::NOMEM,
                    format!("groups may have {MAX_MEMBERSHIPS} members together"),
                ));
            }
            IpAddr::V4(group) => group,
        };
        if !only_sends {
            self.host
                .join_group(place.interface, group)
                .map_err(|errno| Refusal::at_limit(errno, "the server can join no more groups"))?;
        }
        let subject = next_key(&mut self.device.memberships.last_key, &self.device.memberships.all);
        self.memberships.all.insert(
            subject,
            Membership { id: key, uid, group, place, only_sends, events_taken: 0 },
        );
        let channel = self.id(key).channel;
        self.id(key).qkey.get_or_insert(QKey::RDMA_CM);
        self.events
            .push(channel, Queued { subject, ..Queued::of(key, EventKind::MulticastJoin, 0) });
        Ok(subject)
    }

    /// The program's name for a membership, and what its event says.
    pub(super) fn report_join(&mut self, key: u32) -> (u64, UdParam) {
        let membership = self.memberships.all.get_mut(&key).expect("a leave drops the event");
        membership.events_taken += 1;
        let Membership { id, uid, group, place, .. } = *membership;
        let mut param = UdParam::new_zeroed();
        (param.qp_num, param.qkey) =
            (Qpn::MAX.get(), self.id(id).qkey.unwrap_or(QKey::RDMA_CM).get());
        param.ah_attr =
            self.address_vector(place, place.route.path().set_remote_gid(IpAddr::V4(group).into()));
        (uid, param)
    }

    /// Gives how many of the membership's events were taken.
    pub(super) fn leave_group(&mut self, channel: ChannelKey, key: u32) -> Result<u32> {
        let id = self
            .memberships
            .all
            .get(&key)
            .ok_or_else(|| refusal!(NOENT, "the ID has not joined that group"))?
            .id;
        self.own(channel, id)?;
        self.events.remove_if(channel, id, |event| {
            (event.kind, event.subject) == (EventKind::MulticastJoin, key)
        });
        let membership = self.memberships.all.remove(&key).expect("it has just been found");
        if !membership.only_sends {
            self.host.leave_group(membership.place.interface, membership.group);
        }
        Ok(membership.events_taken)
    }

    pub(super) fn drop_memberships(&mut self, id: IdKey) {
        if self.id(id).is_datagram() {
            let own = self.memberships.all.iter().filter(|(_, membership)| membership.id == id);
            for key in own.map(|(key, _)| *key).collect::<Vec<_>>() {
                self.leave_group(self.ids[&id].channel, key)
                    .expect("the membership is the ID's own");
            }
        }
    }
}
