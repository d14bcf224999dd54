//! The verbs device, as the stock rxe provider expects it. Where the ABI leaves a choice, it answers
//! as Soft-RoCE does. It reads no clock, and its packets come and go through its owner.
//!
//! | File | Job |
//! |---|---|
//! | [`abi`] | The layouts of commands, responses and ring entries |
//! | [`commands`], [`attributes`] | What each command does, and what the device says of itself |
//! | [`domain`] | Regions, windows and address handles, and the checks on every access |
//! | [`cq`], [`receive_queue`], [`queue_pair`] | The queues |
//! | [`transitions`] | Which changes of a QP are allowed |
//! | [`work`], [`lending`] | Reading work requests, and what a QP runs on |
//! | [`ring`], [`event_pipe`], [`process_memory`] | What is shared with the program. Only these make system calls |
//! | [`allowance`] | What one user may hold |

mod abi;
mod allowance;
mod attributes;
mod commands;
mod cq;
mod domain;
mod event_pipe;
mod lending;
mod process_memory;
mod queue_pair;
mod receive_queue;
mod ring;
mod transitions;
mod work;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_cep::mad::roce::DataPacket;
use rdma_cep::mad::{Gid, Guid, Mtu, Route};
use rdma_qp::{Outgoing, Qp};
use slab::Slab;

use self::allowance::Allowances;
use self::cq::Cq;
use self::domain::{Domain, Member};
use self::event_pipe::EventPipe;
use self::lending::Lending;
use self::process_memory::Memories;
use self::queue_pair::QueuePair;
use self::receive_queue::ReceiveQueue;
use self::ring::RingFile;
use crate::faults::Subject;
use crate::protocol::ChannelKey;
use crate::shared_memory::SharedArea;
use crate::ucma::Owner;

/// What the device says of itself.
#[derive(Debug, Clone)]
pub(crate) struct Description {
    pub(crate) guid: Guid,
    pub(crate) gids: Vec<Gid>,
    pub(crate) mtu: Mtu,
}

impl Description {
    /// The table ends with an empty entry, as an adapter's does.
    pub(crate) fn gid_table_len(&self) -> usize {
        self.gids.len() + 1
    }
}

/// Where the QPs' packets go.
pub(crate) trait Network {
    fn transmit(&mut self, packet: &Outgoing<'_>);

    /// Whether this step of a responder is to fail on purpose.
    fn injects(&mut self, subject: Subject) -> bool;
}

/// One `open` of the device. A program reaches only the objects of its own.
struct Context {
    key: ChannelKey,
    owner: Owner,
    area: Rc<SharedArea>,
    allowances: Allowances,
    rings: RingFile,
    memories: Memories,
    /// `None` until `GET_CONTEXT`.
    events: Option<Rc<EventPipe>>,
    channels: Vec<Rc<EventPipe>>,
    domains: Slab<Rc<Domain>>,
    regions: Slab<Member>,
    windows: Slab<Member>,
    addresses: Slab<Member>,
    cqs: Slab<Rc<Cq>>,
    srqs: Slab<Rc<ReceiveQueue>>,
    qps: BTreeSet<Qpn>,
}

/// Invariant: each QP is in its context's set, and under its deadline if it has one.
pub(crate) struct Verbs {
    description: Description,
    contexts: HashMap<ChannelKey, Context>,
    allowances: HashMap<u32, Allowances>,
    descriptors_of_user: usize,
    qps: BTreeMap<Qpn, Box<QueuePair>>,
    last_qpn: Qpn,
    groups: BTreeSet<([u8; 16], Qpn)>,
    /// Each QP that has work, by when. One that can go on at once is under the time at which it stopped.
    due: BTreeSet<(Duration, Qpn)>,
    is_removed: bool,
}

impl Verbs {
    /// `random` picks the first QP number, so that peers take no new QP for one of an earlier server.
    pub(crate) fn new(description: Description, descriptors_of_user: usize, random: u32) -> Self {
        let (contexts, allowances, qps, groups, due) = Default::default();
        Self {
            description,
            contexts,
            allowances,
            descriptors_of_user,
            qps,
            last_qpn: Qpn::masked(random),
            groups,
            due,
            is_removed: false,
        }
    }

    pub(crate) fn open(
        &mut self,
        channel: ChannelKey,
        owner: Owner,
        area: Rc<SharedArea>,
    ) -> io::Result<()> {
        if self.is_removed {
            return Err(rustix::io::Errno::NODEV.into());
        }
        let allowances = self
            .allowances
            .entry(owner.user)
            .or_insert_with(|| Allowances::new(self.descriptors_of_user))
            .clone();
        let (memories, events, channels, domains, regions, windows, addresses, cqs, srqs, qps) =
            Default::default();
        let rings = RingFile::new(&allowances)?;
        self.contexts.insert(
            channel,
            Context {
                key: channel,
                owner,
                area,
                allowances,
                rings,
                memories,
                events,
                channels,
                domains,
                regions,
                windows,
                addresses,
                cqs,
                srqs,
                qps,
            },
        );
        Ok(())
    }

    pub(crate) fn close(&mut self, channel: ChannelKey) {
        let Some(context) = self.contexts.remove(&channel) else { return };
        context.qps.iter().for_each(|&qpn| drop(self.remove_qp(qpn)));
        self.groups.retain(|(_, qpn)| !context.qps.contains(qpn));
    }

    /// As when an adapter is unplugged: each program is told, and every later command fails.
    pub(crate) fn remove(&mut self) {
        self.is_removed = true;
        for channel in self.contexts.keys().copied().collect::<Vec<_>>() {
            self.contexts[&channel]
                .events
                .iter()
                .for_each(|events| events.source(0).raise(abi::event::DEVICE_FATAL));
            self.close(channel);
        }
    }

    /// The file from which a channel's rings are mapped.
    pub(crate) fn rings(&self, channel: ChannelKey) -> Option<&File> {
        Some(self.contexts.get(&channel)?.rings.file())
    }

    fn remove_qp(&mut self, qpn: Qpn) -> Box<QueuePair> {
        let pair = self.qps.remove(&qpn).expect("a context lists only QPs that exist");
        pair.due.inspect(|&due| _ = self.due.remove(&(due, qpn)));
        pair
    }

    fn schedule(&mut self, qpn: Qpn, due: Option<Duration>) {
        let Some(pair) = self.qps.get_mut(&qpn) else { return };
        std::mem::replace(&mut pair.due, due).inspect(|&old| _ = self.due.remove(&(old, qpn)));
        self.due.extend(due.map(|due| (due, qpn)));
    }

    /// Makes a QP run soon. One that is already waiting for its turn keeps its place.
    fn wake(&mut self, now: Duration, qpn: Qpn) {
        if self.qps.get(&qpn).is_some_and(|pair| pair.due.is_none_or(|due| now < due)) {
            self.schedule(qpn, Some(now));
        }
    }

    /// When [`run_next`](Self::run_next) has work.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.due.first().map(|&(due, _)| due)
    }

    /// Gives one QP that is due its turn. Gives `false` if none is.
    pub(crate) fn run_next(&mut self, now: Duration, network: &mut impl Network) -> bool {
        let Some(&(_, qpn)) = self.due.first().filter(|(due, _)| *due <= now) else { return false };
        let pair = self.qps.get_mut(&qpn).expect("only QPs that exist are due");
        let due = if pair.run(now, network) { Some(now) } else { pair.deadline(now) };
        self.schedule(qpn, due);
        true
    }

    /// Gives a packet to its QP, or to each member of its group.
    pub(crate) fn handle_packet(
        &mut self,
        now: Duration,
        route: &Route,
        packet: &DataPacket<'_>,
        network: &mut impl Network,
    ) {
        let mut deliver = |verbs: &mut Self, qpn| {
            if let Some(QueuePair { qp, queues, .. }) = verbs.qps.get_mut(&qpn).map(Box::as_mut) {
                qp.handle_packet(
                    now,
                    route,
                    packet,
                    &mut Lending { queues, network: &mut *network },
                );
                verbs.wake(now, qpn);
            }
        };
        match packet.bth().dest_qpn() {
            Qpn::MAX => {
                let group = route.local_gid.octets();
                let members = self
                    .groups
                    .range((group, Qpn::default())..=(group, Qpn::MAX))
                    .map(|&(_, qpn)| qpn);
                members.collect::<Vec<_>>().into_iter().for_each(|qpn| deliver(self, qpn));
            }
            qpn if self.description.gids.contains(&route.local_gid) => deliver(self, qpn),
            _ => {}
        }
    }

    /// The QPs from `first` on, each with who made it.
    pub(crate) fn entries(&self, first: Qpn) -> impl Iterator<Item = (Owner, &Qp)> {
        self.qps.range(first..).map(|(_, pair)| (pair.owner, &pair.qp))
    }
}
