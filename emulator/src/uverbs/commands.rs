//! Reading a command, and carrying it out.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_cep::mad::Gid;
use rdma_qp::Service;
use rustix::io::{Errno, Result};
use slab::Slab;
use zerocopy::{FromZeros, IntoBytes};

use super::abi::code::*;
use super::abi::{
    self, AddressVector, CreateCq, DeviceAttributes, MapInfo, MoreDeviceAttributes, SrqSizes, read,
    require,
};
use super::attributes::{CAPABILITIES, device_attributes, port_attributes};
use super::cq::{Claim, Cq};
use super::domain::Domain;
use super::event_pipe::{ASYNC_RECORD, COMPLETION_RECORD, EventPipe, EventSource};
use super::queue_pair::QueuePair;
use super::receive_queue::ReceiveQueue;
use super::transitions::path_of;
use super::{Context, Description, Network, Verbs};
use crate::protocol::ChannelKey;
use crate::protocol::arming::Arming;
use crate::ucma::abi::response::AhAttr;

/// What a command gives back.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) response: Vec<u8>,
    /// A descriptor for the program, whose number the shim puts at the start of the response.
    pub(crate) descriptor: Option<OwnedFd>,
}

/// A response of these values, one after another.
macro_rules! respond {
    ($($part:expr),*) => {
        Outcome { response: <[&[u8]]>::concat(&[$($part.as_bytes()),*]), descriptor: None }
    };
}

/// The command's code, and its structure after the header and any response address.
fn parse(bytes: &[u8]) -> Result<(u32, &[u8])> {
    let code: u32 = read(bytes).or(Err(Errno::INVAL))?;
    let start = match code {
        EXTENDED.. => 24,
        DEALLOC_PD | DESTROY_AH | DEREG_MR | DEALLOC_MW | REQ_NOTIFY_CQ | MODIFY_QP
        | ATTACH_MCAST | DETACH_MCAST | MODIFY_SRQ => 8,
        _ => 16,
    };
    Ok((code, bytes.get(start..).ok_or(Errno::INVAL)?))
}

fn shared<T>(table: &Slab<Rc<T>>, handle: u32) -> Result<Rc<T>> {
    table.get(handle as usize).cloned().ok_or(Errno::INVAL)
}

/// Takes an object out of its table, unless another object uses it.
fn take_unused<T>(table: &mut Slab<Rc<T>>, handle: u32) -> Result<Rc<T>> {
    match table.get(handle as usize).map(Rc::strong_count) {
        None => Err(Errno::NOENT),
        Some(1) => Ok(table.remove(handle as usize)),
        Some(_) => Err(Errno::BUSY),
    }
}

fn remove<T>(table: &mut Slab<T>, handle: u32) -> Result<Outcome> {
    table.try_remove(handle as usize).map(|_| Outcome::default()).ok_or(Errno::NOENT)
}

impl Verbs {
    /// Carries out a command. `attached` is the program's memory, or a CQ's completion channel.
    pub(crate) fn write(
        &mut self,
        now: Duration,
        channel: ChannelKey,
        bytes: &[u8],
        attached: Option<&OwnedFd>,
        network: &mut impl Network,
    ) -> Result<Outcome> {
        let (code, body) = parse(bytes)?;
        let context = self.contexts.get_mut(&channel).ok_or(Errno::IO)?;
        let qp_handle = match code {
            CREATE_QP | CREATE_QP_EX => return self.create_qp(channel, body, code == CREATE_QP_EX),
            QUERY_QP | DESTROY_QP | POST_SEND => read(body)?,
            MODIFY_QP => read::<abi::ModifyQp>(body)?.qp,
            ATTACH_MCAST | DETACH_MCAST => read::<[u32; 5]>(body)?[4],
            _ => return context.write(&self.description, code, body, attached),
        };
        let qpn = Qpn::new(qp_handle).ok().filter(|qpn| context.qps.contains(qpn));
        let qpn = qpn.ok_or(if code == DESTROY_QP { Errno::NOENT } else { Errno::INVAL })?;
        let pair = self.qps.get_mut(&qpn).expect("a context lists only QPs that exist");
        match code {
            QUERY_QP => return Ok(respond![pair.query()]),
            DESTROY_QP if !pair.attachments.is_empty() => return Err(Errno::BUSY),
            DESTROY_QP => {
                context.qps.remove(&qpn);
                return Ok(respond![self.remove_qp(qpn).events.retire()]);
            }
            POST_SEND => require(pair.may_post())?,
            MODIFY_QP => pair.modify(&self.description, &read(body)?, network)?,
            _ => {
                let group: Gid = read(body)?;
                require(pair.qp.service() == Service::Ud && group.ip().is_multicast())?;
                if code == DETACH_MCAST {
                    require(self.groups.remove(&(group.octets(), qpn)))?;
                    pair.attachments.pop();
                } else {
                    let charge = context.allowances.objects.take(1)?;
                    pair.attachments
                        .extend(self.groups.insert((group.octets(), qpn)).then_some(charge));
                }
            }
        }
        self.wake(now, qpn);
        Ok(Outcome::default())
    }

    fn create_qp(
        &mut self,
        channel: ChannelKey,
        body: &[u8],
        is_extended: bool,
    ) -> Result<Outcome> {
        if is_extended && read::<[u32; 14]>(body)?[12..] != [0; 2] {
            return Err(Errno::OPNOTSUPP);
        }
        // The lowest numbers are for management, and the highest is multicast's.
        let is_free =
            |qpn: &Qpn| (17..Qpn::MAX.get()).contains(&qpn.get()) && !self.qps.contains_key(qpn);
        let qpn = (1..=Qpn::MAX.get())
            .map(|step| Qpn::masked(self.last_qpn.get() + step))
            .find(is_free)
            .ok_or(Errno::NOMEM)?;
        let context = self.contexts.get_mut(&channel).ok_or(Errno::IO)?;
        let pair = QueuePair::new(context, qpn, read(body)?)?;
        let receives = &pair.queues.receives;
        let receives = if receives.is_shared() {
            MapInfo::new_zeroed()
        } else {
            receives.ring.borrow().map_info()
        };
        let extension: &[u32] = if is_extended { &[0, 40] } else { &[] };
        let outcome = respond![
            [qpn.get(); 2],
            pair.sizes,
            0u32,
            extension,
            receives,
            pair.queues.sends.map_info()
        ];
        context.qps.insert(qpn);
        self.qps.insert(qpn, pair.into());
        self.last_qpn = qpn;
        Ok(outcome)
    }
}

impl Context {
    pub(super) fn domain(&self, handle: u32) -> Result<Rc<Domain>> {
        shared(&self.domains, handle)
    }

    pub(super) fn cq(&self, handle: u32) -> Result<Rc<Cq>> {
        shared(&self.cqs, handle)
    }

    pub(super) fn srq(&self, handle: u32) -> Result<Rc<ReceiveQueue>> {
        shared(&self.srqs, handle)
    }

    pub(super) fn events_of(&self, name: u64) -> Result<EventSource> {
        Ok(self.events.as_ref().ok_or(Errno::INVAL)?.source(name))
    }

    /// The commands that concern no QP.
    fn write(
        &mut self,
        device: &Description,
        code: u32,
        body: &[u8],
        attached: Option<&OwnedFd>,
    ) -> Result<Outcome> {
        Ok(match code {
            GET_CONTEXT => {
                require(self.events.is_none())?;
                let (events, reader) = EventPipe::new(ASYNC_RECORD, &self.allowances)?;
                self.events = Some(events);
                Outcome { descriptor: Some(reader), ..respond![[0, abi::COMPLETION_VECTORS]] }
            }
            CREATE_COMP_CHANNEL => {
                self.channels.retain(|channel| !channel.is_closed());
                let (channel, reader) = EventPipe::new(COMPLETION_RECORD, &self.allowances)?;
                self.channels.push(channel);
                Outcome { descriptor: Some(reader), ..respond![0u32] }
            }
            QUERY_DEVICE => respond![device_attributes(device)],
            QUERY_DEVICE_EX => {
                let response_len =
                    (size_of::<DeviceAttributes>() + size_of::<MoreDeviceAttributes>()) as u32;
                respond![
                    device_attributes(device),
                    MoreDeviceAttributes {
                        response_len,
                        capabilities: CAPABILITIES,
                        ..FromZeros::new_zeroed()
                    }
                ]
            }
            QUERY_PORT => {
                require(read::<u8>(body)? == 1).map(|()| respond![port_attributes(device)])?
            }
            ALLOC_PD => {
                respond![(self.domains.insert(Domain::new(&self.allowances.objects)?) as u32)]
            }
            DEALLOC_PD => {
                take_unused(&mut self.domains, read(body)?).map(|_| Outcome::default())?
            }
            REG_MR => {
                let command: abi::RegisterRegion = read(body)?;
                let memory =
                    self.memories.adopt(attached.ok_or(Errno::FAULT)?, &self.allowances)?;
                let region = self.domain(command.domain)?.register(command, memory)?;
                let key = region.key;
                respond![[self.regions.insert(region) as u32, key, key]]
            }
            DEREG_MR => {
                let region = self.regions.get(read::<u32>(body)? as usize).ok_or(Errno::NOENT)?;
                require(!region.is_under_any(self.windows.iter().map(|(_, window)| window)))?;
                remove(&mut self.regions, read(body)?)?
            }
            ALLOC_MW => {
                let window = self.domain(read(body)?)?.add_window(read::<[u8; 5]>(body)?[4])?;
                let key = window.key;
                respond![[self.windows.insert(window) as u32, key]]
            }
            DEALLOC_MW => remove(&mut self.windows, read(body)?)?,
            CREATE_AH => {
                let path = path_of(device, &vector_of(&read(body.get(16..).unwrap_or_default())?))?;
                let address = self.domain(read::<[u32; 3]>(body)?[2])?.add_address(path)?;
                let key = address.key;
                respond![[self.addresses.insert(address) as u32, key, 0]]
            }
            DESTROY_AH => remove(&mut self.addresses, read(body)?)?,
            CREATE_CQ..=REQ_NOTIFY_CQ | CREATE_CQ_EX => self.write_to_cq(code, body, attached)?,
            CREATE_SRQ..=DESTROY_SRQ | CREATE_XSRQ => self.write_to_srq(code, body)?,
            _ => return Err(Errno::OPNOTSUPP),
        })
    }

    fn write_to_cq(
        &mut self,
        code: u32,
        body: &[u8],
        attached: Option<&OwnedFd>,
    ) -> Result<Outcome> {
        let [handle, argument]: [u32; 2] = read(body)?;
        Ok(match code {
            CREATE_CQ_EX if read::<[u32; 7]>(body)?[6] != 0 => return Err(Errno::OPNOTSUPP),
            CREATE_CQ | CREATE_CQ_EX => {
                let CreateCq { name, capacity, vector, channel, .. } = read(body)?;
                require(vector < abi::COMPLETION_VECTORS)?;
                let named = attached
                    .and_then(|fd| self.channels.iter().rfind(|channel| channel.is_read_by(fd)));
                let channel = (channel >= 0)
                    .then(|| named.map(|it| it.source(name)).ok_or(Errno::BADF))
                    .transpose()?;
                let events = self.events_of(name)?;
                let claim = Claim::new(&self.area, self.key, self.cqs.vacant_key() as u32);
                let cq = Cq::new(&mut self.rings, capacity, channel, events, claim)?;
                let (capacity, map) = (cq.ring.borrow().capacity(), cq.ring.borrow().map_info());
                let extension: &[u32] = if code == CREATE_CQ_EX { &[0, 16] } else { &[] };
                respond![[self.cqs.insert(cq.into()) as u32, capacity], extension, map]
            }
            RESIZE_CQ => {
                let cq = self.cq(handle)?;
                cq.resize(&mut self.rings, argument)?;
                let ring = cq.ring.borrow();
                respond![[ring.capacity(), 0], ring.map_info()]
            }
            DESTROY_CQ => respond![take_unused(&mut self.cqs, handle)?.retire()],
            REQ_NOTIFY_CQ => {
                self.cq(handle)?.arm(Arming::requested(argument));
                Outcome::default()
            }
            _ => return Err(Errno::OPNOTSUPP),
        })
    }

    fn write_to_srq(&mut self, code: u32, body: &[u8]) -> Result<Outcome> {
        const MAX_WR: u32 = 1;
        const LIMIT: u32 = 2;
        Ok(match code {
            // Only the basic type exists.
            CREATE_XSRQ if read::<[u32; 3]>(body)?[2] != 0 => return Err(Errno::OPNOTSUPP),
            CREATE_SRQ | CREATE_XSRQ => {
                let (events, start) =
                    (self.events_of(read(body)?)?, if code == CREATE_SRQ { 8 } else { 12 });
                let SrqSizes { domain, capacity, sges, limit } = read(&body[start..])?;
                require(capacity > 0)?;
                let domain = self.domain(domain)?;
                let srq = ReceiveQueue::new(
                    &mut self.rings,
                    &domain,
                    capacity,
                    sges.max(1),
                    Some(events),
                )?;
                srq.limit.set(limit);
                let (capacity, sges, map) =
                    (srq.ring.borrow().capacity(), srq.sges, srq.ring.borrow().map_info());
                respond![[self.srqs.insert(srq) as u32, capacity, sges, 0], map, 0u64]
            }
            MODIFY_SRQ => {
                let [handle, mask, capacity, limit] = read(body)?;
                let srq = self.srq(handle)?;
                let limit = if mask & LIMIT == 0 { srq.limit.get() } else { limit };
                require(if mask & MAX_WR == 0 {
                    limit <= srq.ring.borrow().capacity()
                } else {
                    limit.max(1) <= capacity
                })?;
                if mask & MAX_WR != 0 {
                    srq.resize(&mut self.rings, capacity)?;
                }
                srq.limit.set(limit);
                respond![{ srq.ring.borrow().map_info() }]
            }
            QUERY_SRQ => self.srq(read(body)?).map(|srq| {
                respond![[srq.ring.borrow().capacity(), srq.sges, srq.limit.get(), 0]]
            })?,
            _ => respond![
                take_unused(&mut self.srqs, read(body)?)?
                    .events
                    .as_ref()
                    .map_or(0, EventSource::retire)
            ],
        })
    }
}

fn vector_of(attr: &AhAttr) -> AddressVector {
    let &AhAttr {
        dgid,
        flow_label,
        sgid_index,
        hop_limit,
        traffic_class,
        sl,
        is_global,
        port_num: port,
        ..
    } = attr;
    AddressVector {
        dgid,
        flow_label,
        sgid_index,
        hop_limit,
        traffic_class,
        sl,
        is_global,
        port,
        ..FromZeros::new_zeroed()
    }
}
