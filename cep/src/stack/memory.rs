//! The regions and windows of a stack, with their bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::format;
use std::string::ToString;
use std::vec::Vec;

use rdma_mad::Qpn;
use rdma_qp::{Access, Bind, Denied, Grant, Regions, Span, Usage, WindowType};
use slab::Slab;

use crate::CallError;
use crate::manager::Entropy;

/// The most regions and windows together. Keys are drawn, so most of them must be free.
const MAX_KEYS: usize = 1 << 20;
pub(super) const NO_REGION: CallError = CallError::Invalid("no region has that key");

/// The bytes of a region. A `Vec<u8>` serves, and other kinds can stand for a model's memory.
pub trait Memory {
    /// How many bytes there are.
    fn size(&self) -> usize;

    /// The `len` bytes at `offset`, or `None` if they are not there.
    fn load(&self, offset: usize, len: usize) -> Option<Vec<u8>>;

    /// Puts `bytes` at `offset`, or gives `None` if there is no room.
    fn store(&mut self, offset: usize, bytes: &[u8]) -> Option<()>;
}

impl Memory for Vec<u8> {
    fn size(&self) -> usize {
        self.len()
    }

    fn load(&self, offset: usize, len: usize) -> Option<Vec<u8>> {
        self.get(offset..)?.get(..len).map(<[u8]>::to_vec)
    }

    fn store(&mut self, offset: usize, bytes: &[u8]) -> Option<()> {
        self.get_mut(offset..)?.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(())
    }
}

struct Region<M> {
    memory: M,
    /// The keys of the windows that are bound to it.
    windows: BTreeSet<u32>,
}

pub(super) struct Table<M> {
    /// Each region leads to its place in `regions`.
    keys: Regions<usize>,
    regions: Slab<Region<M>>,
    /// Each window's region, by its QP and its key.
    windows: BTreeMap<(Qpn, u32), usize>,
    /// The drawn keys behind those that the user has chosen and that `keys` cannot hold.
    stand_ins: BTreeMap<u32, u32>,
}

impl<M> Default for Table<M> {
    fn default() -> Self {
        let (windows, stand_ins) = (BTreeMap::new(), BTreeMap::new());
        Self { keys: Regions::default(), regions: Slab::new(), windows, stand_ins }
    }
}

impl<M: Memory> Table<M> {
    fn check_room(&self) -> Result<(), CallError> {
        let why = "a stack has at most 1,048,576 regions and windows: drop some";
        (self.regions.len() + self.windows.len() < MAX_KEYS)
            .then_some(())
            .ok_or(CallError::Invalid(why))
    }

    fn real(&self, key: u32) -> u32 {
        self.stand_ins.get(&key).copied().unwrap_or(key)
    }

    /// The region has the key `wanted`, if there is one.
    pub(super) fn register(
        &mut self,
        memory: M,
        access: Access,
        wanted: Option<u32>,
        entropy: &mut Entropy,
    ) -> Result<u32, CallError> {
        self.check_room()?;
        if wanted.is_some_and(|key| self.keys.region(self.real(key)).is_some()) {
            return Err(CallError::Invalid("another region has that key"));
        }
        // Its owner may open a window with any rights.
        let access = access | Access::LOCAL_WRITE | Access::MW_BIND;
        let grant = Grant { first: 0, len: memory.size() as u64, access, target: 0 };
        let place = self.regions.insert(Region { memory, windows: BTreeSet::new() });
        let mut first = wanted;
        let key = self
            .keys
            .register(grant, place, || first.take().unwrap_or_else(|| entropy.draw_half()));
        if let Some(wanted) = wanted.filter(|wanted| *wanted != key) {
            self.stand_ins.insert(wanted, key);
        }
        Ok(wanted.unwrap_or(key))
    }

    pub(super) fn deregister(&mut self, key: u32) -> Result<M, CallError> {
        let (real, place) = (self.real(key), self.place(key)?);
        let region = self.regions.remove(place);
        if !region.windows.is_empty() {
            self.windows.retain(|_, its_place| *its_place != place);
        }
        region.windows.into_iter().for_each(|window| self.keys.remove_window(window));
        self.stand_ins.remove(&key);
        self.keys.deregister(real).expect("its windows are gone");
        Ok(region.memory)
    }

    fn place(&self, key: u32) -> Result<usize, CallError> {
        self.keys.region(self.real(key)).map(|(_, place)| *place).ok_or(NO_REGION)
    }

    pub(super) fn memory_mut(&mut self, key: u32) -> Result<&mut M, CallError> {
        let place = self.place(key)?;
        Ok(&mut self.regions[place].memory)
    }

    /// Opens a window on `span` for the peer of `qpn`, and gives its key.
    pub(super) fn expose(
        &mut self,
        qpn: Qpn,
        span: Span,
        access: Access,
        entropy: &mut Entropy,
    ) -> Result<u32, CallError> {
        let place = self.check_room().and(self.place(span.key))?;
        let window = self.keys.add_window(WindowType::Two, || entropy.draw_half());
        let new_key = window | entropy.draw_half() & 0xff;
        let (region, address, len) = (self.real(span.key), span.address, span.len.into());
        let bind =
            Bind { window, new_key, region, address, len, access: access | Access::ZERO_BASED };
        if self.keys.bind(qpn, &bind).is_err() {
            self.keys.remove_window(window);
            return Err(CallError::Invalid(
                "a window has at least one byte, and lies within its region",
            ));
        }
        self.windows.insert((qpn, new_key), place);
        self.regions[place].windows.insert(new_key);
        Ok(new_key)
    }

    pub(super) fn invalidate(&mut self, qpn: Qpn, key: u32) -> Result<(), Denied> {
        let no_window =
            || Denied(format!("the link has no window with the key {key:#x} to invalidate"));
        let place = self.windows.remove(&(qpn, key)).ok_or_else(no_window)?;
        self.regions[place].windows.remove(&key);
        self.keys.remove_window(key);
        Ok(())
    }

    /// Closes the windows of a QP, so that the next one with its number cannot use them.
    pub(super) fn close_windows(&mut self, qpn: Qpn) {
        while let Some((&(_, key), _)) = self.windows.range((qpn, 0)..=(qpn, u32::MAX)).next() {
            self.invalidate(qpn, key).expect("it was just found");
        }
    }

    /// Does `work` with the memory of a peer's `span` and its offset there, if the peer may use it so.
    pub(super) fn reach<T>(
        &mut self,
        qpn: Qpn,
        span: Span,
        usage: Usage,
        work: impl FnOnce(&mut M, usize) -> Option<T>,
    ) -> Result<T, Denied> {
        let (&place, offset) =
            self.keys.reach(qpn, Span { key: self.real(span.key), ..span }, usage)?;
        let shrunk =
            || Denied("the region's memory has shrunk since it was registered".to_string());
        work(&mut self.regions[place].memory, offset as usize).ok_or_else(shrunk)
    }
}
