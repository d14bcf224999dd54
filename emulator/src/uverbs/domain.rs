//! A protection domain: its regions, windows and address handles. A QP reaches only those of its own.
//!
//! A key's upper 24 bits name its region or window, and its lowest byte must match too.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use rdma_cep::Qpn;
use rdma_cep::mad::Path;
use rdma_qp::{Bind, Denied, Span, Usage};
use rustix::io::Errno;

use super::abi::{RegisterRegion, access, require};
use super::allowance::{Allowance, Charge};
use super::process_memory::ProcessMemory;

/// A range of addresses, and what may be done with it.
#[derive(Clone, Copy)]
struct Grant {
    first: u64,
    len: u64,
    access: u32,
    /// What `first` is in the process for a region, and in its region for a window.
    target: u64,
}

enum Object {
    Region(Grant, Rc<ProcessMemory>),
    Window { is_type_2: bool, binding: Option<Binding> },
    Address(Path),
}

#[derive(Clone, Copy)]
struct Binding {
    grant: Grant,
    region: u32,
    /// A window of type 2 serves only the QP that bound it.
    qpn: Qpn,
}

pub(super) struct Domain {
    /// Each object with its whole key, by the upper bits of that.
    objects: RefCell<HashMap<u32, (u32, Object)>>,
    allowance: Allowance,
    _charge: Charge,
}

/// Keeps an object in its domain.
pub(super) struct Member {
    domain: Rc<Domain>,
    /// The key that it began with.
    pub(super) key: u32,
    _charge: Charge,
}

impl Member {
    /// Whether some window is bound to this region. A program has few windows, and most have none.
    pub(super) fn is_under_any<'a>(&self, windows: impl IntoIterator<Item = &'a Member>) -> bool {
        let objects = self.domain.objects.borrow();
        windows.into_iter().filter(|window| Rc::ptr_eq(&window.domain, &self.domain)).any(|window| {
            matches!(&objects[&(window.key >> 8)].1, Object::Window { binding: Some(it), .. } if it.region == self.key)
        })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.domain.objects.borrow_mut().remove(&(self.key >> 8));
    }
}

/// The access flag that a use takes, and its name.
pub(super) fn flag_for(usage: Usage) -> (u32, &'static str) {
    match usage {
        Usage::LocalRead => (0, ""),
        Usage::LocalWrite => (access::LOCAL_WRITE, "IBV_ACCESS_LOCAL_WRITE"),
        Usage::RemoteRead => (access::REMOTE_READ, "IBV_ACCESS_REMOTE_READ"),
        Usage::RemoteWrite => (access::REMOTE_WRITE, "IBV_ACCESS_REMOTE_WRITE"),
        Usage::RemoteAtomic => (access::REMOTE_ATOMIC, "IBV_ACCESS_REMOTE_ATOMIC"),
    }
}

/// A peer may change only memory that the program itself may.
fn needs_local_write(flags: u32) -> bool {
    flags & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) != 0
}

impl Grant {
    /// Where `len` bytes at `address` are in its target. `what` and `key` name it in a refusal.
    fn locate(
        self,
        what: &str,
        key: u32,
        address: u64,
        len: u64,
        (flag, name): (u32, &str),
    ) -> Result<u64, Denied> {
        let (first, end) = (self.first, self.first + self.len);
        let why = match address.checked_sub(first) {
            _ if self.access & flag != flag => format!("lacks {name}"),
            None => format!("begins at {first:#x}, but {len} bytes at {address:#x} were asked for"),
            Some(offset) if offset.saturating_add(len) > self.len => {
                format!("ends at {end:#x}, but {len} bytes at {address:#x} were asked for")
            }
            Some(offset) => return Ok(self.target + offset),
        };
        Err(Denied(format!("the {what} with the key {key:#x} {why}")))
    }
}

fn unknown(what: &str, key: u32) -> Denied {
    Denied(format!("no {what} of the QP's protection domain has the key {key:#x}"))
}

impl Domain {
    pub(super) fn new(allowance: &Allowance) -> Result<Rc<Self>, Errno> {
        Ok(Rc::new(Self {
            objects: RefCell::default(),
            allowance: allowance.clone(),
            _charge: allowance.take(1)?,
        }))
    }

    fn add(self: &Rc<Self>, object: Object) -> Result<Member, Errno> {
        let (_charge, mut objects) = (self.allowance.take(1)?, self.objects.borrow_mut());
        loop {
            // Whoever knows a key can reach the memory, so it must not be guessable.
            let key = getrandom::u32().or(Err(Errno::NOMEM))?;
            if key >> 8 != 0 && !objects.contains_key(&(key >> 8)) {
                objects.insert(key >> 8, (key, object));
                return Ok(Member { domain: Rc::clone(self), key, _charge });
            }
        }
    }

    pub(super) fn register(
        self: &Rc<Self>,
        command: RegisterRegion,
        memory: Rc<ProcessMemory>,
    ) -> Result<Member, Errno> {
        let RegisterRegion { start, len, address, access: flags, .. } = command;
        require(
            flags & !access::KNOWN == 0
                && (flags & access::LOCAL_WRITE != 0 || !needs_local_write(flags)),
        )?;
        require(
            (start ^ address) % rustix::param::page_size() as u64 == 0
                && start.max(address).checked_add(len).is_some(),
        )?;
        if flags & access::ON_DEMAND != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        self.add(Object::Region(
            Grant { first: address, len, access: flags, target: start },
            memory,
        ))
    }

    pub(super) fn add_window(self: &Rc<Self>, kind: u8) -> Result<Member, Errno> {
        require(matches!(kind, 1 | 2))?;
        self.add(Object::Window { is_type_2: kind == 2, binding: None })
    }

    pub(super) fn add_address(self: &Rc<Self>, path: Path) -> Result<Member, Errno> {
        self.add(Object::Address(path))
    }

    pub(super) fn address(&self, key: u32) -> Option<Path> {
        match self.objects.borrow().get(&(key >> 8))? {
            (own, Object::Address(path)) if *own == key => Some(*path),
            _ => None,
        }
    }

    /// The memory of `span`, and its address there, if the QP `qpn` may use it so.
    pub(super) fn reach(
        &self,
        qpn: Qpn,
        span: Span,
        usage: Usage,
    ) -> Result<(Rc<ProcessMemory>, u64), Denied> {
        let (Span { address, key, .. }, len) = (span, span.len.into());
        let is_remote = !matches!(usage, Usage::LocalRead | Usage::LocalWrite);
        match self.objects.borrow().get(&(key >> 8)).filter(|(own, _)| *own == key) {
            Some((_, Object::Region(grant, memory))) => {
                Ok((Rc::clone(memory), grant.locate("region", key, address, len, flag_for(usage))?))
            }
            Some(&(_, Object::Window { is_type_2, binding })) if is_remote => {
                let binding = binding.filter(|binding| !is_type_2 || binding.qpn == qpn);
                let binding = binding.ok_or_else(|| {
                    Denied(format!(
                        "the window with the key {key:#x} is not bound, or not for this QP"
                    ))
                })?;
                let address = binding.grant.locate("window", key, address, len, flag_for(usage))?;
                self.reach(qpn, Span { address, key: binding.region, ..span }, Usage::LocalRead)
            }
            _ => Err(unknown(if is_remote { "region or window" } else { "region" }, key)),
        }
    }

    pub(super) fn bind(&self, qpn: Qpn, bind: &Bind) -> Result<(), Denied> {
        let (&Bind { window, region, address, len, access: flags, .. }, mut objects) =
            (bind, self.objects.borrow_mut());
        let flags = flags.bits();
        match objects.get(&(region >> 8)).filter(|(own, _)| *own == region) {
            _ if len == 0 => {}
            Some((_, Object::Region(grant, _))) => {
                grant.locate(
                    "region",
                    region,
                    address,
                    len,
                    (access::MW_BIND, "IBV_ACCESS_MW_BIND"),
                )?;
                let usage =
                    if needs_local_write(flags) { Usage::LocalWrite } else { Usage::LocalRead };
                grant.locate("region", region, address, len, flag_for(usage))?;
            }
            _ => return Err(unknown("region", region)),
        }
        let Some((key, Object::Window { is_type_2, binding })) =
            objects.get_mut(&(window >> 8)).filter(|(own, _)| *own == window)
        else {
            return Err(unknown("window", window));
        };
        if *is_type_2 && (binding.is_some() || len == 0) {
            return Err(Denied(format!(
                "the window with the key {window:#x} is of type 2, so it is unbound only by invalidating it"
            )));
        }
        let first = if flags & access::ZERO_BASED == 0 { address } else { 0 };
        *binding = (len > 0).then_some(Binding {
            grant: Grant { first, len, access: flags, target: address },
            region,
            qpn,
        });
        *key = window & !0xff | bind.new_key & 0xff;
        Ok(())
    }

    pub(super) fn invalidate(&self, key: u32) -> Result<(), Denied> {
        match self.objects.borrow_mut().get_mut(&(key >> 8)).filter(|(own, _)| *own == key) {
            Some((_, Object::Window { is_type_2: true, binding: binding @ Some(_) })) => {
                *binding = None
            }
            _ => return Err(unknown("bound window of type 2", key)),
        }
        Ok(())
    }
}
