//! The regions and windows of one protection domain, and the checks on every access to them.
//!
//! A key's upper 24 bits name its region or window, and its lowest byte must match too.

use alloc::collections::BTreeMap;
use alloc::format;

use rdma_mad::Qpn;

use crate::span::{Access, Denied, Span, Usage};
use crate::work::Bind;

/// A range of addresses, and what may be done with it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grant {
    /// The address by which work names the first byte.
    pub first: u64,
    /// How many bytes there are.
    pub len: u64,
    /// What work may do with them.
    pub access: Access,
    /// Where the first byte is: in its memory for a region, and in its region for a window.
    pub target: u64,
}

impl Grant {
    /// Where `len` bytes at `address` are in the target. `what` and `key` name the grant in a refusal.
    fn locate(
        self,
        (what, key): (&str, u32),
        address: u64,
        len: u64,
        needs: Access,
    ) -> Result<u64, Denied> {
        let (first, end) = (self.first, self.first.wrapping_add(self.len));
        let why = match address.checked_sub(first) {
            _ if !self.access.contains(needs) => format!("lacks {}", needs - self.access),
            None => format!("begins at {first:#x}, but {len} bytes at {address:#x} were asked for"),
            Some(offset) if offset.checked_add(len).is_none_or(|end| end > self.len) => {
                format!("ends at {end:#x}, but {len} bytes at {address:#x} were asked for")
            }
            Some(offset) => return Ok(self.target.wrapping_add(offset)),
        };
        Err(Denied(format!("the {what} with the key {key:#x} {why}")))
    }
}

/// `enum ibv_mw_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WindowType {
    /// Any QP of the domain can use it, and a new binding replaces the old one.
    One,
    /// Only the QP that bound it can use it, until it is invalidated.
    Two,
}

#[derive(Debug, Clone, Copy)]
struct Binding {
    grant: Grant,
    region: u32,
    qpn: Qpn,
}

#[derive(Debug)]
enum Object<M> {
    Region { grant: Grant, memory: M, windows: usize },
    Window { kind: WindowType, binding: Option<Binding> },
}

/// Regions and windows by their keys. `M` is whatever the owner needs to reach a region's bytes.
#[derive(Debug)]
pub struct Regions<M> {
    /// Each object with its whole key, by the upper bits of that key.
    objects: BTreeMap<u32, (u32, Object<M>)>,
}

impl<M> Default for Regions<M> {
    fn default() -> Self {
        Self { objects: BTreeMap::new() }
    }
}

fn unknown(what: &str, key: u32) -> Denied {
    Denied(format!("no {what} of the QP's protection domain has the key {key:#x}"))
}

impl<M> Regions<M> {
    /// Adds a region, and gives its key. Whoever knows a key can reach the memory, so `random` must
    /// not be guessable. The caller keeps the table far below its 16 million places.
    pub fn register(&mut self, grant: Grant, memory: M, random: impl FnMut() -> u32) -> u32 {
        self.insert(Object::Region { grant, memory, windows: 0 }, random)
    }

    /// Removes a region, unless a window is bound to it.
    pub fn deregister(&mut self, key: u32) -> Result<M, Denied> {
        match self.get(key) {
            Some(Object::Region { windows: 0, .. }) => {}
            Some(Object::Region { windows, .. }) => {
                return Err(Denied(format!("{windows} memory windows are still bound to it")));
            }
            _ => return Err(unknown("region", key)),
        }
        match self.objects.remove(&(key >> 8)) {
            Some((_, Object::Region { memory, .. })) => Ok(memory),
            _ => unreachable!("the region was just found"),
        }
    }

    /// The region that has this key.
    pub fn region(&self, key: u32) -> Option<(&Grant, &M)> {
        match self.get(key)? {
            Object::Region { grant, memory, .. } => Some((grant, memory)),
            Object::Window { .. } => None,
        }
    }

    /// Adds a window that is not bound, and gives its key.
    pub fn add_window(&mut self, kind: WindowType, mut random: impl FnMut() -> u32) -> u32 {
        // The program itself chooses the lowest byte of a type 2 key, and adapters start it at 0.
        let bits = if kind == WindowType::Two { !0xff } else { !0 };
        self.insert(Object::Window { kind, binding: None }, || random() & bits)
    }

    /// Removes the window that began with this key.
    pub fn remove_window(&mut self, key: u32) {
        if let Some((_, Object::Window { .. })) = self.objects.get(&(key >> 8)) {
            self.rebind(key, None);
            self.objects.remove(&(key >> 8));
        }
    }

    /// The memory of `span`, and its address there, if the QP `qpn` may use it so.
    pub fn reach(&self, qpn: Qpn, span: Span, usage: Usage) -> Result<(&M, u64), Denied> {
        let (Span { address, key, .. }, len) = (span, span.len.into());
        match self.get(key) {
            Some(Object::Region { grant, memory, .. }) => {
                Ok((memory, grant.locate(("region", key), address, len, usage.needs())?))
            }
            Some(&Object::Window { kind, binding }) if usage.is_remote() => {
                let binding = binding.filter(|it| kind == WindowType::One || it.qpn == qpn);
                let Binding { grant, region, .. } = binding.ok_or_else(|| {
                    Denied(format!("the window with the key {key:#x} is not bound for this QP"))
                })?;
                let address = grant.locate(("window", key), address, len, usage.needs())?;
                self.reach(qpn, Span { address, key: region, ..span }, Usage::LocalRead)
            }
            _ if usage.is_remote() => Err(unknown("region or window", key)),
            _ => Err(unknown("region", key)),
        }
    }

    /// Binds a window, for a work request of the QP `qpn`. A length of 0 unbinds one of type 1.
    pub fn bind(&mut self, qpn: Qpn, bind: &Bind) -> Result<(), Denied> {
        let &Bind { window, new_key, region, address, len, access } = bind;
        if len > 0 {
            let (grant, _) = self.region(region).ok_or_else(|| unknown("region", region))?;
            grant.locate(("region", region), address, len, Access::MW_BIND | access.implies())?;
        }
        let Some(&Object::Window { kind, binding }) = self.get(window) else {
            return Err(unknown("window", window));
        };
        if kind == WindowType::Two && (binding.is_some() || len == 0) {
            return Err(Denied(format!(
                "the window with the key {window:#x} is of type 2, so only invalidating it unbinds it"
            )));
        }
        let first = if access.contains(Access::ZERO_BASED) { 0 } else { address };
        let grant = Grant { first, len, access, target: address };
        self.rebind(
            window & !0xff | new_key & 0xff,
            (len > 0).then_some(Binding { grant, region, qpn }),
        );
        Ok(())
    }

    /// Unbinds a window of type 2, which the QP `qpn` must have bound.
    pub fn invalidate(&mut self, qpn: Qpn, key: u32) -> Result<(), Denied> {
        match self.get(key) {
            Some(Object::Window { kind: WindowType::Two, binding: Some(it) }) if it.qpn == qpn => {
                self.rebind(key, None);
                Ok(())
            }
            _ => Err(Denied(format!("the QP has bound no window of type 2 with the key {key:#x}"))),
        }
    }

    fn get(&self, key: u32) -> Option<&Object<M>> {
        self.objects.get(&(key >> 8)).filter(|(own, _)| *own == key).map(|(_, object)| object)
    }

    fn insert(&mut self, object: Object<M>, mut random: impl FnMut() -> u32) -> u32 {
        loop {
            let key = random();
            if key >> 8 != 0 && !self.objects.contains_key(&(key >> 8)) {
                self.objects.insert(key >> 8, (key, object));
                return key;
            }
        }
    }

    /// Gives a window its new key and binding, and keeps each region's count of windows right.
    fn rebind(&mut self, key: u32, new: Option<Binding>) {
        let Some((own, Object::Window { binding, .. })) = self.objects.get_mut(&(key >> 8)) else {
            return;
        };
        *own = key;
        let old = core::mem::replace(binding, new);
        for (binding, change) in [(old, -1), (new, 1)] {
            let region = binding.and_then(|it| self.objects.get_mut(&(it.region >> 8)));
            if let Some((_, Object::Region { windows, .. })) = region {
                *windows = windows.wrapping_add_signed(change);
            }
        }
    }
}
