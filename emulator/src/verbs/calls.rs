//! Carrying out a program's commands, and what else the shim tells of it.

use std::rc::Rc;
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_cep::mad::Gid;
use rdma_qp::Service;
use zerocopy::{FromZeros, IntoBytes};

use super::Verbs;
use super::command::{Command, Handle};
use super::context::{COMPLETION_VECTORS, Context, absent, list, named, take_unused};
use super::description::CAPABILITIES;
use super::events::EventSource;
use super::happening::{Bytes, Happening};
use super::layouts::{CreateQp, DeviceAttributes, MapInfo, ModifyQp, MoreDeviceAttributes};
use super::queues::{Common, Network};
use super::transitions::state_name;
use crate::abi::codes::errno::ENOMEM;
use crate::abi::protocol::{ChannelKey, Deed, Queue};
use crate::memory::EventQueue;
use crate::refusal::{Result, refusal, require};

/// What a command needs beside its bytes.
#[derive(Default)]
pub struct Attached {
    /// The queue for a new context's events, or a new CQ's completion channel.
    pub events: Option<Rc<dyn EventQueue>>,
    /// The number of the page of the process that registers memory.
    pub process: u64,
}

/// A response of these values, one after another.
macro_rules! respond {
    ($($part:expr),*) => { <[&[u8]]>::concat(&[$($part.as_bytes()),*]) };
}

/// Takes back an object's unread events, and gives how many its destroy will wait for.
fn retire(events: &EventSource, object: &'static str, common: &mut Common) -> u32 {
    let count = events.retire();
    if count > 0 {
        common.watch(|| Happening::AwaitsEvents { object, name: events.name, count });
    }
    count
}

impl Verbs {
    pub(super) fn context(&self, channel: ChannelKey) -> Result<&Context> {
        let context = self.contexts.get(&channel).filter(|it| !self.devices[it.device].is_removed);
        context.ok_or_else(|| refusal!(IO, "the device has been removed"))
    }

    fn qpn_of(&self, channel: ChannelKey, handle: Handle) -> Result<Qpn> {
        named(&self.context(channel)?.qps, handle, "qp").copied()
    }

    /// Carries out a command, and gives its response. The QPs that it has given work are then due.
    pub fn write(
        &mut self,
        now: Duration,
        channel: ChannelKey,
        command: &Command,
        attached: Attached,
        network: &mut impl Network,
    ) -> Result<Vec<u8>> {
        self.context(channel)?;
        let result = match *command {
            Command::CreateQp { ref command, is_extended } => {
                self.create_qp(channel, command, is_extended)
            }
            Command::QueryQp(qp) => Ok(respond![self.qps[&self.qpn_of(channel, qp)?].query()]),
            Command::ModifyQp(ref command) => {
                self.modify_qp(now, channel, command, network).map(|()| Vec::new())
            }
            Command::DestroyQp(qp) => self.destroy_qp(channel, qp),
            Command::PostSend(qp) => self
                .ring_doorbell(now, self.qpn_of(channel, qp).map_err(|_| absent())?)
                .map(|()| Vec::new()),
            Command::Attach(qp, group) => self.attach(channel, qp, group).map(|()| Vec::new()),
            Command::Detach(qp, group) => self.detach(channel, qp, group).map(|()| Vec::new()),
            Command::Deregister(region) => self.deregister(channel, region).map(|()| Vec::new()),
            Command::ResizeCq { .. } | Command::ModifySrq(_) => {
                self.recall_where(|lent| lent.contexts.contains(&channel));
                self.write_to_context(channel, command, attached)
            }
            _ => self.write_to_context(channel, command, attached),
        };
        self.settle_evictions();
        result
    }

    /// The commands that concern no QP.
    fn write_to_context(
        &mut self,
        channel: ChannelKey,
        command: &Command,
        attached: Attached,
    ) -> Result<Vec<u8>> {
        let (context, common) =
            (self.contexts.get_mut(&channel).expect("it has been found"), &mut self.common);
        let (device, is_strict) = (&self.devices[context.device], common.is_strict);
        let description = &device.description;
        Ok(match *command {
            Command::GetContext => {
                require!(
                    context.events.is_none(),
                    "the device has been opened through this descriptor before"
                );
                context.events = attached.events;
                // The shim puts the descriptor in the first field.
                respond![[0, COMPLETION_VECTORS]]
            }
            Command::CreateChannel => respond![0u32],
            Command::QueryDevice { is_extended: false } => {
                respond![description.device_attributes()]
            }
            Command::QueryDevice { is_extended: true } => {
                let response_len =
                    (size_of::<DeviceAttributes>() + size_of::<MoreDeviceAttributes>()) as u32;
                let more = MoreDeviceAttributes {
                    response_len,
                    capabilities: CAPABILITIES,
                    ..FromZeros::new_zeroed()
                };
                respond![description.device_attributes(), more]
            }
            Command::QueryPort(port) => {
                require!(port == 1, "port_num is {port}, and the device has only port 1");
                respond![description.port_attributes()]
            }
            Command::AllocDomain => respond![context.add_domain(device)?],
            Command::FreeDomain(domain) => {
                take_unused(
                    &mut context.domains,
                    domain,
                    "QPs, regions, windows, address handles or shared queues",
                )?;
                Vec::new()
            }
            Command::Register(ref command) => {
                let [handle, key] = context.register(device, command, attached.process, common)?;
                respond![[handle, key, key]]
            }
            Command::AllocWindow { domain, kind } => {
                respond![context.add_window(device, domain, kind, common)?]
            }
            Command::FreeWindow(window) => context.remove_window(window).map(|()| Vec::new())?,
            Command::CreateAddress(ref command) => {
                respond![context.add_address(device, command, common)?, 0u32]
            }
            Command::DestroyAddress(address) => {
                context.remove_address(address).map(|()| Vec::new())?
            }
            Command::CreateCq { ref command, is_extended } => {
                let handle = context.add_cq(device, command, attached.events, is_strict)?;
                common.watch(|| Happening::CqCreated((channel, handle)));
                let memory = context.cqs[handle as usize].memory.borrow();
                let extension: &[u32] = if is_extended { &[0, 16] } else { &[] };
                respond![[handle, memory.capacity], extension, memory.map_info()]
            }
            Command::ResizeCq { cq, capacity } => {
                context.resize_cq(device, cq, capacity, common)?;
                let memory = context.cqs[cq as usize].memory.borrow();
                respond![[memory.capacity, 0], memory.map_info()]
            }
            Command::DestroyCq(handle) => {
                let cq = take_unused(&mut context.cqs, handle, "QPs")?;
                list(&context.rings.directory().cqs, handle, 0);
                common.watch(|| Happening::CqDestroyed(cq.key));
                let of_channel =
                    cq.channel.as_ref().map_or(0, |events| retire(events, "CQ", common));
                respond![[of_channel, retire(&cq.events, "CQ", common)]]
            }
            Command::ArmCq(cq, arming) => {
                let cq = named(&context.cqs, cq, "cq")?;
                cq.arm(arming, &mut common.loans);
                if cq.count() > 0 && cq.channel.is_some() {
                    common.watch(|| Happening::ArmedLate { cq: cq.key, polls: cq.polls() });
                }
                Vec::new()
            }
            Command::CreateSrq { name, sizes } => {
                let handle = context.add_srq(device, name, sizes, is_strict)?;
                let srq = &context.srqs[handle as usize];
                respond![
                    [handle, srq.capacity(), srq.sges, 0],
                    { srq.memory.borrow().map_info() },
                    0u64
                ]
            }
            Command::ModifySrq(command) => {
                context.modify_srq(device, command, is_strict)?;
                respond![{ context.srqs[command.srq as usize].memory.borrow().map_info() }]
            }
            Command::QuerySrq(srq) => {
                let srq = named(&context.srqs, srq, "srq")?;
                respond![[srq.capacity(), srq.sges, srq.limit(), 0]]
            }
            Command::DestroySrq(srq) => {
                let srq = take_unused(&mut context.srqs, srq, "QPs")?;
                respond![srq.shared.as_ref().map_or(0, |(events, _)| retire(
                    events,
                    "shared receive queue",
                    common
                ))]
            }
            _ => unreachable!("`write` carries out the commands on QPs"),
        })
    }

    fn deregister(&mut self, channel: ChannelKey, region: Handle) -> Result<()> {
        let context = self.contexts.get_mut(&channel).expect("it has been found");
        let key = context.deregister(region)?;
        if context.rings.hide_region(key) {
            self.await_copies(channel);
        }
        self.common.watch(|| Happening::Deregistered(key));
        Ok(())
    }

    fn create_qp(
        &mut self,
        channel: ChannelKey,
        command: &CreateQp,
        is_extended: bool,
    ) -> Result<Vec<u8>> {
        // The lowest numbers are for management, and the highest is multicast's.
        let is_free = |qpn: &Qpn| {
            (17..Qpn::MAX.get()).contains(&qpn.get())
                && !self.qps.contains_key(qpn)
                && !self.common.loans.all.contains_key(qpn)
        };
        let qpn =
            (1..=Qpn::MAX.get()).map(|step| Qpn::masked(self.last_qpn.get() + step)).find(is_free);
        let qpn = qpn.ok_or_else(|| refusal!(NOMEM, "every QP number is taken"))?;
        let context = self.contexts.get_mut(&channel).expect("it has been found");
        let (handle, pair) =
            context.add_qp(&self.devices[context.device], qpn, command, self.common.is_strict)?;
        let receives = match pair.queues.receives.is_shared() {
            true => MapInfo::new_zeroed(),
            false => pair.queues.receives.memory.borrow().map_info(),
        };
        let extension: &[u32] = if is_extended { &[0, 40] } else { &[] };
        let response = respond![
            [handle, qpn.get()],
            pair.sizes,
            0u32,
            extension,
            receives,
            pair.queues.sends.map_info()
        ];
        self.qps.insert(qpn, pair.into());
        self.last_qpn = qpn;
        self.common.watch(|| Happening::QpCreated(qpn));
        Ok(response)
    }

    fn modify_qp(
        &mut self,
        now: Duration,
        channel: ChannelKey,
        command: &ModifyQp,
        network: &mut impl Network,
    ) -> Result<()> {
        let qpn = self.qpn_of(channel, command.qp)?;
        self.recall_both_ways(qpn);
        let pace = self.pace_of(qpn, true);
        let pair = self.qps.get_mut(&qpn).expect("a context lists only QPs that exist");
        pair.modify(
            &self.devices[pair.queues.device].description,
            command,
            pace,
            &mut self.common,
            network,
        )?;
        self.wake(now, qpn);
        Ok(())
    }

    fn destroy_qp(&mut self, channel: ChannelKey, handle: Handle) -> Result<Vec<u8>> {
        let qpn = self.qpn_of(channel, handle).map_err(|_| absent())?;
        if !self.qps[&qpn].attachments.is_empty() {
            return Err(refusal!(
                BUSY,
                "the QP is attached to a multicast group: call ibv_detach_mcast first"
            ));
        }
        let context = self.contexts.get_mut(&channel).expect("it has been found");
        context.qps.remove(handle as usize);
        list(&context.rings.directory().qps, handle, 0);
        let pair = self.remove_qp(qpn);
        Ok(respond![retire(&pair.queues.events, "QP", &mut self.common)])
    }

    fn ring_doorbell(&mut self, now: Duration, qpn: Qpn) -> Result<()> {
        self.recall(qpn);
        let pair = &self.qps[&qpn];
        if !pair.may_post() {
            // The post fails, so its requests must not be sent once the QP is ready.
            pair.queues.sends.work().discard(pair.queues.sends.work().count());
            return Err(refusal!(
                INVAL,
                "the QP is in {}, and sends only from RTS on",
                state_name(pair.qp.state())
            ));
        }
        self.take_polled(pair.queues.send_cq.key, 0);
        self.delay_if_strict(now, qpn);
        let pair = self.qps.get_mut(&qpn).expect("it has just been found");
        pair.announced = pair.queues.sends.work().count().saturating_sub(pair.queues.sends_taken);
        if !self.common.loans.all.contains_key(&qpn) {
            pair.take_requests(&self.devices[pair.queues.device].description, &mut self.common);
        }
        self.wake(now, qpn);
        Ok(())
    }

    fn attach(&mut self, channel: ChannelKey, qp: Handle, group: Gid) -> Result<()> {
        let (qpn, charge) =
            (self.qpn_of(channel, qp)?, self.context(channel)?.allowances.objects.take(1)?);
        let pair = self.qps.get_mut(&qpn).expect("a context lists only QPs that exist");
        require!(
            pair.qp.service() == Service::Ud,
            "the QP is connected, and only UD has multicast"
        );
        require!(group.ip().is_multicast(), "gid is {}, which is no multicast address", group.ip());
        if self.groups.insert((group.octets(), qpn)) {
            pair.attachments.push(charge);
        }
        Ok(())
    }

    fn detach(&mut self, channel: ChannelKey, qp: Handle, group: Gid) -> Result<()> {
        let qpn = self.qpn_of(channel, qp)?;
        require!(
            self.groups.remove(&(group.octets(), qpn)),
            "gid is {}, and the QP is not attached to that",
            group.ip()
        );
        self.qps.get_mut(&qpn).expect("a context lists only QPs that exist").attachments.pop();
        Ok(())
    }

    /// Takes note of something that the shim has seen the program do. A refusal is the provider's own.
    pub fn tell(&mut self, channel: ChannelKey, deed: Deed) -> Result<()> {
        let Some(context) = self.contexts.get(&channel) else { return Ok(()) };
        match deed {
            Deed::Unmaps { process, start, len, registrations } => {
                let mut may_be_copied = false;
                for (key, pages) in context
                    .processes
                    .get(&process)
                    .into_iter()
                    .flat_map(|it| it.overlapping(start, len))
                    .filter(|(_, pages)| pages.serial < registrations)
                {
                    pages.lose(start..start.saturating_add(len));
                    may_be_copied |= context.rings.hide_region(*key);
                }
                if may_be_copied {
                    self.await_copies(channel);
                }
            }
            Deed::Leaves => self.await_copies(channel),
            Deed::SetsOff { qp } => self.raise_owed_events(self.qpn_of(channel, qp)?),
            Deed::Polls { cq, count } => self.take_polled((channel, cq), count),
            Deed::Frees { process, start: address, len } => {
                if let Some(process) = context.processes.get(&process) {
                    self.common.watch(|| {
                        Happening::Freed(Bytes { memory: Rc::clone(&process.memory), address, len })
                    });
                }
            }
            Deed::FailsToPost { queue, handle, errno } => {
                return self.explain_post(channel, queue, handle, errno);
            }
        }
        Ok(())
    }

    /// Says why the provider has refused a post.
    fn explain_post(
        &mut self,
        channel: ChannelKey,
        queue: Queue,
        handle: Handle,
        errno: i32,
    ) -> Result<()> {
        let (qpn, capacity, sges, inline) = match queue {
            Queue::SharedReceive => {
                let srq = named(&self.context(channel)?.srqs, handle, "srq")?;
                (None, srq.capacity(), srq.sges, 0)
            }
            Queue::Send | Queue::Receive => {
                let qpn = self.qpn_of(channel, handle)?;
                let pair = &self.qps[&qpn];
                let sizes = pair.sizes;
                match queue {
                    // The doorbell has given the reason.
                    Queue::Send if !pair.may_post() => return Ok(()),
                    Queue::Send => (Some(qpn), sizes.send_wr, sizes.send_sge, sizes.inline),
                    _ => {
                        require!(
                            pair.qp.state() != rdma_qp::State::Reset,
                            "the QP is in RESET, and takes receives only from INIT on"
                        );
                        (Some(qpn), sizes.receive_wr, sizes.receive_sge, 0)
                    }
                }
            }
        };
        if errno == ENOMEM {
            self.common.watch(|| Happening::QueueFull { queue, qpn, capacity });
            let remedy = if queue == Queue::Send {
                "poll the completions of earlier requests first"
            } else {
                "post fewer"
            };
            return Err(refusal!(
                NOMEM,
                "the queue is full with its {capacity} requests: {remedy}, or ask for a longer queue"
            ));
        }
        Err(match queue {
            Queue::Send => refusal!(
                INVAL,
                "a request has num_sge over {sges}, or inline data over {inline} bytes, or is an atomic with under 8 bytes"
            ),
            _ => refusal!(INVAL, "a request has num_sge over the queue's {sges}"),
        })
    }
}
