//! One `open` of a device, and making and destroying its objects. A program reaches only its own.

use std::collections::HashMap;
use std::rc::Rc;

use rdma_cep::Qpn;
use rdma_cep::mad::Gid;
use rdma_qp::{Access, Qp, Service, WindowType};
use slab::Slab;

use super::command::Handle;
use super::cq::{self, Cq};
use super::description::{Description, Limit};
use super::domain::{Charges, Domain, Member, Pages, Process, grant_for, pinned_len};
use super::events::EventSource;
use super::layouts::{
    CreateAddress, CreateCq, CreateQp, ModifySrq, QpSizes, RegisterRegion, SrqSizes,
};
use super::queue_pair::QueuePair;
use super::queues::{Common, DeviceKey, Queues, Traffic};
use super::receive_queue::{self, ReceiveQueue};
use super::rings::Rings;
use super::transitions::path_of;
use crate::abi::protocol::ChannelKey;
use crate::abi::word::Word;
use crate::abi::work::{MAX_SGES, SEND_LEN, SGE_LEN};
use crate::allowance::{Allowance, Allowances, Charge, Owner};
use crate::memory::EventQueue;
use crate::refusal::{Refusal, Result, refusal, require};
use crate::ucma::abi::qp_type;

pub(super) const COMPLETION_VECTORS: u32 = 1;
const MAX_INLINE: u32 = (MAX_SGES * SGE_LEN) as u32;
/// A region's key is drawn this often to find it a row for the direct path.
const DRAWS_FOR_A_ROW: usize = 8;

/// One device.
pub(super) struct Device {
    pub(super) description: Description,
    /// How many more objects of each kind it can have, by [`Limit`].
    counts: Vec<Allowance>,
    /// What its QPs that have gone had moved.
    pub(super) past_traffic: Traffic,
    pub(super) is_removed: bool,
}

impl Device {
    pub(super) fn new(description: Description) -> Self {
        let count = |limit| {
            let most = description.limits[limit];
            Allowance::new(
                most,
                refusal!(NOMEM, "the device's {limit} is {most}, and it has that many"),
            )
        };
        Self {
            counts: Limit::ALL.map(count).into(),
            description,
            past_traffic: Traffic::default(),
            is_removed: false,
        }
    }

    /// Whether the port is active, and has this address.
    pub(super) fn has(&self, gid: Gid) -> bool {
        self.description.is_up && self.description.gids.contains(&Some(gid))
    }

    fn count(&self, limit: Limit) -> Result<Charge> {
        self.counts[limit as usize].take(1)
    }
}

pub(super) struct Region {
    pub(super) member: Member,
    pub(super) pages: Rc<Pages>,
}

pub(super) struct Context {
    pub(super) key: ChannelKey,
    pub(super) owner: Owner,
    pub(super) device: DeviceKey,
    pub(super) allowances: Allowances,
    pub(super) rings: Rc<Rings>,
    /// `None` until `GET_CONTEXT`.
    pub(super) events: Option<Rc<dyn EventQueue>>,
    /// The processes that use it, which after a `fork` can be several, by the numbers of their pages.
    pub(super) processes: HashMap<u64, Process>,
    pub(super) domains: Slab<Rc<Domain>>,
    pub(super) regions: Slab<Region>,
    pub(super) windows: Slab<Member>,
    pub(super) addresses: Slab<Member>,
    pub(super) cqs: Slab<Rc<Cq>>,
    pub(super) srqs: Slab<Rc<ReceiveQueue>>,
    pub(super) qps: Slab<Qpn>,
}

/// The object that a call names in its field `what`.
pub(super) fn named<'a, T>(table: &'a Slab<T>, handle: Handle, what: &str) -> Result<&'a T> {
    table
        .get(handle as usize)
        .ok_or_else(|| refusal!(INVAL, "{what} is not an object of this context"))
}

/// A destroy has an error of its own for a handle that names nothing.
pub(super) fn absent() -> Refusal {
    refusal!(NOENT, "the object is not of this context, or has been destroyed")
}

/// Takes an object out of its table, unless another object uses it.
pub(super) fn take_unused<T>(
    table: &mut Slab<Rc<T>>,
    handle: Handle,
    users: &str,
) -> Result<Rc<T>> {
    match Rc::strong_count(table.get(handle as usize).ok_or_else(absent)?) - 1 {
        0 => Ok(table.remove(handle as usize)),
        _ => Err(refusal!(BUSY, "it still has {users}: destroy those first")),
    }
}

/// Writes the place of a queue to its row of the directory, if it has one.
pub(super) fn list(rows: &[Word], handle: Handle, place: u64) {
    if let Some(row) = rows.get(handle as usize) {
        row.publish(place);
    }
}

impl Context {
    pub(super) fn new(
        key: ChannelKey,
        owner: Owner,
        device: DeviceKey,
        allowances: Allowances,
        rings: Rc<Rings>,
    ) -> Self {
        Self {
            key,
            owner,
            device,
            allowances,
            rings,
            events: None,
            processes: HashMap::new(),
            domains: Slab::new(),
            regions: Slab::new(),
            windows: Slab::new(),
            addresses: Slab::new(),
            cqs: Slab::new(),
            srqs: Slab::new(),
            qps: Slab::new(),
        }
    }

    /// The asynchronous events of the object that the program calls `name`.
    pub(super) fn events_of(&self, name: u64) -> Result<EventSource> {
        let queue =
            self.events.clone().ok_or_else(|| refusal!(INVAL, "the device has not been opened"))?;
        Ok(EventSource::asynchronous(queue, name))
    }

    fn charges(&self, device: &Device, limit: Limit) -> Result<Charges> {
        Ok([device.count(limit)?, self.allowances.objects.take(1)?])
    }

    pub(super) fn add_domain(&mut self, device: &Device) -> Result<Handle> {
        let domain =
            Domain::new(self.domains.vacant_key() as Handle, self.charges(device, Limit::Domains)?);
        Ok(self.domains.insert(domain) as Handle)
    }

    /// Gives the region's handle and its key. `process` is the number of the caller's page.
    pub(super) fn register(
        &mut self,
        device: &Device,
        command: &RegisterRegion,
        process: u64,
        common: &mut Common,
    ) -> Result<[u32; 2]> {
        let domain = Rc::clone(named(&self.domains, command.domain, "pd")?);
        let grant = grant_for(command, &device.description.limits)?;
        let _charges = self.charges(device, Limit::Regions)?;
        let process = self
            .processes
            .get_mut(&process)
            .ok_or_else(|| refusal!(FAULT, "the process has not shown its memory"))?;
        let pinned = process.pinned.saturating_add(pinned_len(command.start, command.len));
        if let Some(limit) = common
            .is_strict
            .then(|| process.memory.lock_limit())
            .flatten()
            .filter(|limit| pinned > *limit)
        {
            return Err(refusal!(
                NOMEM,
                "length is {}, which makes {} KiB of locked memory, and `ulimit -l` is {}",
                command.len,
                pinned >> 10,
                limit >> 10
            ));
        }
        let pages = Pages::new(Rc::clone(&process.memory), command.start, command.len);
        let mut draws = std::iter::repeat_with(|| common.loans.system.random());
        let draw = || {
            let with_row =
                draws.by_ref().take(DRAWS_FOR_A_ROW).find(|key| self.rings.has_row_for(*key));
            with_row.or_else(|| draws.next()).unwrap_or_default()
        };
        let key = domain.regions.borrow_mut().register(grant, Rc::clone(&pages), draw);
        self.rings.show_region(key, &domain, &grant, &*process.memory);
        let handle = self.regions.vacant_key() as Handle;
        process.regions.insert((command.start, handle), (key, Rc::clone(&pages)));
        (process.longest, process.pinned) = (process.longest.max(command.len), pinned);
        self.regions.insert(Region { member: Member { domain, key, _charges }, pages });
        Ok([handle, key])
    }

    /// Gives the region's key.
    pub(super) fn deregister(&mut self, handle: Handle) -> Result<u32> {
        let Member { domain, key, .. } =
            &self.regions.get(handle as usize).ok_or_else(absent)?.member;
        let removed = domain.regions.borrow_mut().deregister(*key);
        removed.map_err(|denied| refusal!(BUSY, "{}: free or unbind those first", denied.0))?;
        let Region { member, pages } = self.regions.remove(handle as usize);
        if let Some(process) = self.processes.get_mut(&pages.memory.number()) {
            process.regions.remove(&(pages.start, handle));
            process.pinned = process.pinned.saturating_sub(pages.pinned_len());
        }
        Ok(member.key)
    }

    /// Gives the window's handle and its key.
    pub(super) fn add_window(
        &mut self,
        device: &Device,
        domain: Handle,
        kind: u8,
        common: &mut Common,
    ) -> Result<[u32; 2]> {
        let domain = Rc::clone(named(&self.domains, domain, "pd")?);
        require!(
            matches!(kind, 1 | 2),
            "type is {kind}, and must be IBV_MW_TYPE_1 or IBV_MW_TYPE_2"
        );
        let (kind, _charges) = (
            if kind == 1 { WindowType::One } else { WindowType::Two },
            self.charges(device, Limit::Windows)?,
        );
        let key = domain.regions.borrow_mut().add_window(kind, || common.loans.system.random());
        Ok([self.windows.insert(Member { domain, key, _charges }) as Handle, key])
    }

    pub(super) fn remove_window(&mut self, handle: Handle) -> Result<()> {
        let window = self.windows.try_remove(handle as usize).ok_or_else(absent)?;
        window.domain.regions.borrow_mut().remove_window(window.key);
        Ok(())
    }

    /// Gives the address's handle, and the number by which work requests name it.
    pub(super) fn add_address(
        &mut self,
        device: &Device,
        command: &CreateAddress,
        common: &mut Common,
    ) -> Result<[u32; 2]> {
        let domain = Rc::clone(named(&self.domains, command.domain, "pd")?);
        let path = path_of(&device.description, &command.attributes.into())?;
        let _charges = self.charges(device, Limit::Addresses)?;
        // A random number makes it unlikely that a stale handle names another address.
        let mut draws = std::iter::repeat_with(|| common.loans.system.random());
        let key = draws
            .find(|key| *key != 0 && !domain.addresses.borrow().contains_key(key))
            .unwrap_or_default();
        domain.addresses.borrow_mut().insert(key, path);
        Ok([self.addresses.insert(Member { domain, key, _charges }) as Handle, key])
    }

    pub(super) fn remove_address(&mut self, handle: Handle) -> Result<()> {
        let address = self.addresses.try_remove(handle as usize).ok_or_else(absent)?;
        address.domain.addresses.borrow_mut().remove(&address.key);
        Ok(())
    }

    pub(super) fn add_cq(
        &mut self,
        device: &Device,
        &CreateCq { name, capacity, vector, channel: fd, .. }: &CreateCq,
        channel: Option<Rc<dyn EventQueue>>,
        is_strict: bool,
    ) -> Result<Handle> {
        require!(
            vector < COMPLETION_VECTORS,
            "comp_vector is {vector}, and num_comp_vectors is {COMPLETION_VECTORS}"
        );
        if fd >= 0 && channel.is_none() {
            return Err(refusal!(BADF, "channel is not a completion channel of this context"));
        }
        check_cq_size(&device.description, capacity)?;
        let channel =
            channel.filter(|_| fd >= 0).map(|queue| EventSource::of_completions(queue, name));
        let (events, charge) = (self.events_of(name)?, device.count(Limit::Cqs)?);
        let (handle, memory) =
            (self.cqs.vacant_key() as Handle, cq::new_ring(&self.rings, capacity, is_strict)?);
        memory.completions().header.name.put(name);
        list(&self.rings.directory().cqs, handle, memory.place.0);
        self.cqs
            .insert(Cq::new((self.key, handle), memory, channel, events, is_strict, charge).into());
        Ok(handle)
    }

    pub(super) fn resize_cq(
        &self,
        device: &Device,
        handle: Handle,
        capacity: u32,
        common: &mut Common,
    ) -> Result<()> {
        let cq = named(&self.cqs, handle, "cq")?;
        check_cq_size(&device.description, capacity)?;
        cq.resize(cq::new_ring(&self.rings, capacity, common.is_strict)?, &mut common.loans)?;
        list(&self.rings.directory().cqs, handle, cq.memory.borrow().place.0);
        Ok(())
    }

    pub(super) fn add_srq(
        &mut self,
        device: &Device,
        name: u64,
        sizes: SrqSizes,
        is_strict: bool,
    ) -> Result<Handle> {
        let (SrqSizes { capacity, limit, .. }, sges) = (sizes, sizes.sges.max(1));
        let domain = Rc::clone(named(&self.domains, sizes.domain, "pd")?);
        check_srq_size(&device.description, capacity)?;
        device.description.limits.check("attr.max_sge", sges, Limit::SrqSges)?;
        let shared = Some((self.events_of(name)?, device.count(Limit::Srqs)?));
        let memory = receive_queue::new_ring(&self.rings, capacity, sges, is_strict)?;
        let srq = ReceiveQueue::new(domain, memory, sges, shared);
        srq.set_limit(limit);
        Ok(self.srqs.insert(srq) as Handle)
    }

    pub(super) fn modify_srq(
        &self,
        device: &Device,
        command: ModifySrq,
        is_strict: bool,
    ) -> Result<()> {
        const MAX_WR: u32 = 1;
        const LIMIT: u32 = 2;
        let (srq, resizes) = (named(&self.srqs, command.srq, "srq")?, command.mask & MAX_WR != 0);
        let limit = if command.mask & LIMIT == 0 { srq.limit() } else { command.limit };
        let capacity = if resizes { command.capacity } else { srq.capacity() };
        require!(
            limit <= capacity,
            "srq_limit is {limit}, and must not be over max_wr, which is {capacity}"
        );
        if resizes {
            check_srq_size(&device.description, capacity)?;
            srq.resize(receive_queue::new_ring(&self.rings, capacity, srq.sges, is_strict)?)?;
        }
        srq.set_limit(limit);
        Ok(())
    }

    /// Gives the QP's handle too.
    pub(super) fn add_qp(
        &mut self,
        device: &Device,
        qpn: Qpn,
        command: &CreateQp,
        is_strict: bool,
    ) -> Result<(Handle, QueuePair)> {
        let (service, asked, limits) =
            (service_of(command.qp_type)?, command.sizes, &device.description.limits);
        let domain = Rc::clone(named(&self.domains, command.domain, "pd")?);
        let send_cq = Rc::clone(named(&self.cqs, command.send_cq, "send_cq")?);
        let receive_cq = Rc::clone(named(&self.cqs, command.receive_cq, "recv_cq")?);
        limits.check("cap.max_send_wr", asked.send_wr, Limit::WorkRequests)?;
        limits.check("cap.max_send_sge", asked.send_sge, Limit::Sges)?;
        require!(
            asked.inline <= MAX_INLINE,
            "cap.max_inline_data is {}, and the most is {MAX_INLINE}",
            asked.inline
        );
        let (events, charge) = (self.events_of(command.name)?, device.count(Limit::Qps)?);
        let receives = if command.has_srq == 0 {
            limits.check("cap.max_recv_wr", asked.receive_wr, Limit::WorkRequests)?;
            limits.check("cap.max_recv_sge", asked.receive_sge, Limit::Sges)?;
            let memory = receive_queue::new_ring(
                &self.rings,
                asked.receive_wr,
                asked.receive_sge,
                is_strict,
            )?;
            ReceiveQueue::new(Rc::clone(&domain), memory, asked.receive_sge, None)
        } else {
            Rc::clone(named(&self.srqs, command.srq, "srq")?)
        };
        let room = asked.inline.max(asked.send_sge * SGE_LEN as u32);
        // An atomic write, and the first SGE of `ibv_wr_set_sge`, are written whatever was asked for.
        let sends =
            self.rings.add(asked.send_wr, SEND_LEN + (room as usize).max(SGE_LEN), is_strict)?;
        sends.work().initialize();
        let roomy = QpSizes {
            send_wr: sends.capacity,
            receive_wr: if receives.is_shared() { asked.receive_wr } else { receives.capacity() },
            send_sge: (room / SGE_LEN as u32).min(limits[Limit::Sges] as u32),
            inline: room,
            ..asked
        };

        let (handle, record) = (self.qps.insert(qpn) as Handle, &sends.work().header.qp);
        sends.work().header.name.put(command.name);
        record.qpn.put(qpn.get().into());
        record.receives.put(if receives.is_shared() {
            0
        } else {
            receives.memory.borrow().place.0
        });
        record.send_cq.put(command.send_cq.into());
        record.receive_cq.put(command.receive_cq.into());
        list(&self.rings.directory().qps, handle, sends.place.0);
        let queues = Queues {
            qpn,
            device: self.device,
            pid: self.owner.pid,
            domain,
            access: Access::empty(),
            sends,
            sends_taken: 0,
            unsignaled: 0,
            resets: 0,
            receives,
            flushes_left: 0,
            send_cq,
            receive_cq,
            events,
            must_fail: false,
            traffic: Traffic::default(),
        };
        let (sizes, signals_all) =
            (if is_strict { asked } else { roomy }, command.signals_all != 0);
        Ok((
            handle,
            QueuePair::new(
                Qp::new(service, qpn),
                queues,
                (self.key, self.owner),
                sizes,
                signals_all,
                charge,
            ),
        ))
    }
}

fn check_cq_size(device: &Description, capacity: u32) -> Result<()> {
    require!(capacity > 0, "cqe is 0, and must be at least 1");
    device.limits.check("cqe", capacity, Limit::Completions)
}

fn check_srq_size(device: &Description, capacity: u32) -> Result<()> {
    require!(capacity > 0, "max_wr is 0, and must be at least 1");
    device.limits.check("max_wr", capacity, Limit::SrqRequests)
}

fn service_of(number: u8) -> Result<Service> {
    match number {
        qp_type::RC => Ok(Service::Rc),
        qp_type::UC => Ok(Service::Uc),
        qp_type::UD => Ok(Service::Ud),
        qp_type::RAW_PACKET | qp_type::XRC_INITIATOR | qp_type::XRC_TARGET => Err(refusal!(
            OPNOTSUPP,
            "qp_type is raw or XRC, and this device has only RC, UC and UD"
        )),
        _ => Err(refusal!(
            INVAL,
            "qp_type is {number}, and must be IBV_QPT_RC, IBV_QPT_UC or IBV_QPT_UD"
        )),
    }
}
