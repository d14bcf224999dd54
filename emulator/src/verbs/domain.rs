//! A protection domain: its regions, windows and address handles. A QP reaches only those of its own.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use rdma_cep::mad::Path;
use rdma_qp::{Access, Grant, Regions};
use rustc_hash::FxHashMap;

use super::description::{Limit, Limits};
use super::layouts::RegisterRegion;
use super::rings::Rings;
use crate::allowance::Charge;
use crate::memory::Memory;
use crate::refusal::{Result, refusal, require};

/// Of `enum ibv_access_flags`: paging on demand, and all that Linux knows, with the range that a device may ignore.
const ON_DEMAND: u32 = 64;
const KNOWN_FLAGS: u32 = 0x3ff | 0x3ff << 20;

/// A region with this many holes has them joined into one, with all that lies between.
const MAX_HOLES: usize = 64;

/// What an object takes of its user's allowance, and of its device's.
pub(super) type Charges = [Charge; 2];

pub(super) struct Domain {
    pub(super) handle: u32,
    pub(super) regions: RefCell<Regions<Rc<Pages>>>,
    /// The paths of its address handles, by the numbers that work requests give them.
    pub(super) addresses: RefCell<FxHashMap<u32, Path>>,
    _charges: Charges,
}

impl Domain {
    pub(super) fn new(handle: u32, _charges: Charges) -> Rc<Self> {
        Rc::new(Self {
            handle,
            regions: RefCell::default(),
            addresses: RefCell::default(),
            _charges,
        })
    }
}

/// A region, window or address handle, which keeps its domain in use.
pub(super) struct Member {
    pub(super) domain: Rc<Domain>,
    /// The key that it began with.
    pub(super) key: u32,
    pub(super) _charges: Charges,
}

/// The memory of a region.
pub(super) struct Pages {
    pub(super) memory: Rc<dyn Memory>,
    pub(super) start: u64,
    pub(super) len: u64,
    /// How many regions the process had registered before this one.
    pub(super) serial: u64,
    /// The parts that the process has unmapped. We cannot pin pages as an adapter does, so work there
    /// fails, where it would otherwise reach whatever is mapped there next. The rest stays usable, since
    /// a cache of regions may have merged buffers that end at different times.
    holes: RefCell<Vec<Range<u64>>>,
    /// Whether the process still has to tell of unmapping them.
    is_counted: Cell<bool>,
}

impl Pages {
    pub(super) fn new(memory: Rc<dyn Memory>, start: u64, len: u64) -> Rc<Self> {
        let page = memory.page();
        let serial = page.registrations.get();
        page.registrations.publish(serial.wrapping_add(1));
        page.count_region(start, len, 1);
        Rc::new(Self {
            memory,
            start,
            len,
            serial,
            holes: RefCell::default(),
            is_counted: Cell::new(true),
        })
    }

    /// Notes that a range of the process has been unmapped.
    pub(super) fn lose(&self, mut lost: Range<u64>) {
        let mut holes = self.holes.borrow_mut();
        let is_crowded = holes.len() >= MAX_HOLES;
        let joined: Vec<_> = holes
            .extract_if(.., |hole| is_crowded || (hole.start <= lost.end && lost.start <= hole.end))
            .collect();
        for hole in joined {
            lost = lost.start.min(hole.start)..lost.end.max(hole.end);
        }
        if lost.start <= self.start && self.start + self.len <= lost.end {
            self.stop_counting();
        }
        holes.push(lost);
    }

    /// Whether any of the `len` bytes at `address` have been unmapped.
    pub(super) fn has_lost(&self, address: u64, len: u32) -> bool {
        self.holes
            .borrow()
            .iter()
            .any(|hole| hole.start.max(address) < hole.end.min(address + u64::from(len)))
    }

    fn stop_counting(&self) {
        if self.is_counted.replace(false) {
            self.memory.page().count_region(self.start, self.len, -1);
        }
    }

    /// How much an adapter would pin.
    pub(super) fn pinned_len(&self) -> u64 {
        pinned_len(self.start, self.len)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.stop_counting();
    }
}

pub(super) fn pinned_len(start: u64, len: u64) -> u64 {
    let page = rustix::param::page_size() as u64;
    (start % page).saturating_add(len).div_ceil(page).saturating_mul(page)
}

/// A process that has registered memory in a context.
pub(super) struct Process {
    pub(super) memory: Rc<dyn Memory>,
    /// Each region's key and pages, by its start and its handle.
    pub(super) regions: BTreeMap<(u64, u32), (u32, Rc<Pages>)>,
    /// No region has been longer than this.
    pub(super) longest: u64,
    pub(super) pinned: u64,
}

impl Process {
    pub(super) fn new(memory: Rc<dyn Memory>) -> Self {
        Self { memory, regions: BTreeMap::new(), longest: 0, pinned: 0 }
    }

    /// The regions that have a byte in the range.
    pub(super) fn overlapping(
        &self,
        start: u64,
        len: u64,
    ) -> impl Iterator<Item = &(u32, Rc<Pages>)> {
        let near = (start.saturating_sub(self.longest), 0)..(start.saturating_add(len), 0);
        let near = self.regions.range(near).map(|(_, region)| region);
        near.filter(move |(_, pages)| pages.len > 0 && start < pages.start + pages.len)
    }
}

/// What a registration grants, if its arguments are sound.
pub(super) fn grant_for(command: &RegisterRegion, limits: &Limits) -> Result<Grant> {
    let &RegisterRegion { start, len, address, access: flags, .. } = command;
    let access = Access::from_bits_truncate(flags);
    require!(flags & !KNOWN_FLAGS == 0, "access has the unknown bits {:#x}", flags & !KNOWN_FLAGS);
    require!(
        access.contains(access.implies()),
        "access has {access}, which needs {} too",
        access.implies()
    );
    require!(
        (start ^ address) % rustix::param::page_size() as u64 == 0,
        "iova is {address:#x}, and must have the same offset in its page as addr, which is {start:#x}"
    );
    require!(
        start.max(address).checked_add(len).is_some(),
        "length is {len}, which passes the last address"
    );
    limits.check("length", len, Limit::RegionLen)?;
    if flags & ON_DEMAND != 0 {
        return Err(refusal!(
            OPNOTSUPP,
            "access has IBV_ACCESS_ON_DEMAND, and this device lacks paging on demand"
        ));
    }
    let first = if access.contains(Access::ZERO_BASED) { 0 } else { address };
    Ok(Grant { first, len, access, target: start })
}

impl Rings {
    /// Whether the direct path could have a region with this key.
    pub(super) fn has_row_for(&self, key: u32) -> bool {
        self.directory().row_of(key).key.get() == 0
    }

    /// Lets the direct path use a region, if its row is free.
    pub(super) fn show_region(
        &self,
        key: u32,
        domain: &Domain,
        grant: &Grant,
        memory: &dyn Memory,
    ) {
        let row = self.directory().row_of(key);
        if self.has_row_for(key) && memory.page().is_joined.get() != 0 {
            row.is_used.put(0);
            row.domain.put(domain.handle.into());
            row.process.put(memory.number());
            row.first.put(grant.first);
            row.len.put(grant.len);
            row.access.put(grant.access.bits().into());
            row.target.put(grant.target);
            row.key.publish(key.into());
        }
    }

    /// Keeps the direct path from a region. Gives `true` if a copy may be under way, in which case the
    /// loans must be recalled before the row is used again.
    pub(super) fn hide_region(&self, key: u32) -> bool {
        let row = self.directory().row_of(key);
        row.key.update(|own| (own == u64::from(key)).then_some(0)).is_ok() && row.is_used.get() != 0
    }
}
