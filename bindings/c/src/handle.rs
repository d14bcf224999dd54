//! A manager as C holds it, and the way into every call.

use core::ffi::{c_int, c_void};
use core::ptr;
use core::time::Duration;

use linked_list_allocator::Heap;
use rdma_cep::mad::Mtu;
use rdma_cep::{Cid, Counters, Instant, Manager};

use crate::arena::{self, InUse};
use crate::error::{
    Error, RCEP_ERR_INTERNAL, RCEP_ERR_NO_ROOM, RCEP_ERR_UNKNOWN_CID, Result, invalid,
};
use crate::pointers::{self, NULL, SHORT};
use crate::types::{rcep_cid, rcep_config};

/// The header's `RCEP_MEMORY`, which `cbindgen.toml` spells out. `tests/api.c` compares the two, and
/// fills managers of many sizes. Neither this nor the next may ever grow: users have sized buffers by them.
const fn memory_for(connections: usize, listeners: usize) -> usize {
    let word = size_of::<usize>();
    2960 + 136 * word + (1112 + 16 * word) * connections + 128 * listeners
}

/// The header's `RCEP_KEEPALIVE_MEMORY`.
const fn keepalive_memory_for(connections: usize) -> usize {
    512 + 128 * connections
}

const DEFAULT_CONNECTIONS: usize = 8;
const MAX_COUNT: u32 = 1 << 20;
/// More than one call allocates beyond the reserved tables.
const SLACK: usize = 256;
/// What destroying a listener needs for a moment, for each connection.
const SLACK_PER_CONNECTION: usize = 32;

#[cfg(feature = "linux")]
pub(crate) type Driver = rdma_cep::Driver<std::boxed::Box<dyn rdma_cep::transport::Transport>>;

#[allow(clippy::large_enum_variant, reason = "without Linux there is only one")]
pub(crate) enum Inner {
    Bare(Manager),
    #[cfg(feature = "linux")]
    Endpoint(Driver),
}

/// A connection manager: a bare one, or on Linux an endpoint.
pub struct rcep_manager {
    pub(crate) inner: Inner,
    /// Null for an endpoint.
    heap: *mut Heap,
    pub(crate) spare_listeners: u32,
    pub(crate) max_mtu: Option<Mtu>,
    pub(crate) last_error: Error,
    /// For an endpoint over UDP.
    #[cfg(feature = "linux")]
    pub(crate) shared_port: Option<std::boxed::Box<crate::shared_port::SharedPort>>,
}

impl rcep_manager {
    pub(crate) fn new(
        inner: Inner,
        heap: *mut Heap,
        spare_listeners: u32,
        max_mtu: Option<Mtu>,
    ) -> Self {
        Self {
            inner,
            heap,
            spare_listeners,
            max_mtu,
            last_error: Error::Code(0),
            #[cfg(feature = "linux")]
            shared_port: None,
        }
    }

    pub(crate) fn manager(&mut self) -> &mut Manager {
        match &mut self.inner {
            Inner::Bare(manager) => manager,
            #[cfg(feature = "linux")]
            Inner::Endpoint(driver) => driver.manager_mut(),
        }
    }

    /// An endpoint's include its transport's.
    pub(crate) fn counters(&self) -> Counters {
        match &self.inner {
            Inner::Bare(manager) => manager.counters().clone(),
            #[cfg(feature = "linux")]
            Inner::Endpoint(driver) => driver.counters(),
        }
    }

    /// An endpoint keeps its own time.
    pub(crate) fn time(&self, now: u64) -> Instant {
        match &self.inner {
            Inner::Bare(_) => Instant::ORIGIN + Duration::from_nanos(now),
            #[cfg(feature = "linux")]
            Inner::Endpoint(driver) => driver.now(),
        }
    }

    pub(crate) fn cid(&mut self, cid: rcep_cid) -> Result<Cid> {
        self.manager().cid(cid).ok_or(Error::Code(RCEP_ERR_UNKNOWN_CID))
    }

    /// Fails unless the next call, and a destroy after it, are sure of their memory.
    pub(crate) fn check_room(&mut self) -> Result<()> {
        let needed = SLACK + SLACK_PER_CONNECTION * self.manager().config().max_connections;
        arena::has_room(needed).then_some(()).ok_or(Error::Code(RCEP_ERR_NO_ROOM))
    }
}

/// Runs one call, and gives its result as C has it.
///
/// # Safety
/// `handle` is null, or a manager that is in no other call.
pub(crate) unsafe fn enter(
    handle: *mut rcep_manager,
    call: impl FnOnce(&mut rcep_manager) -> Result<c_int>,
) -> c_int {
    // SAFETY: the caller promises it.
    let Some(handle) = (unsafe { handle.as_mut() }) else { return NULL.code() };
    if handle.last_error == Error::Code(RCEP_ERR_INTERNAL) {
        return RCEP_ERR_INTERNAL;
    }
    // SAFETY: the heap is the manager's own.
    let _in_use = unsafe { InUse::new(handle.heap) };
    guarded(|| call(handle)).unwrap_or_else(|error| {
        handle.last_error = error;
        error.code()
    })
}

/// Keeps a panic from C. Without an operating system, a panic calls `abort`.
pub(crate) fn guarded(call: impl FnOnce() -> Result<c_int>) -> Result<c_int> {
    #[cfg(feature = "linux")]
    return std::panic::catch_unwind(core::panic::AssertUnwindSafe(call))
        .unwrap_or(Err(Error::Code(RCEP_ERR_INTERNAL)));
    #[cfg(not(feature = "linux"))]
    call()
}

/// The connections, and the bytes that they need.
fn needs(config: &rcep_config) -> Result<(usize, usize)> {
    if config.max_connections.max(config.max_listeners) > MAX_COUNT {
        return Err(invalid(
            "a bare manager has at most 1,048,576 connections, and as many listeners",
        ));
    }
    let connections = Some(config.max_connections as usize).filter(|count| *count != 0);
    let connections = connections.unwrap_or(DEFAULT_CONNECTIONS);
    let more = if config.keepalive_ms == 0 { 0 } else { keepalive_memory_for(connections) };
    Ok((connections, memory_for(connections, config.max_listeners as usize) + more))
}

/// The memory that a bare manager with `config` needs, or 0 if `config` is wrong.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_manager_size(config: *const rcep_config) -> usize {
    // SAFETY: as the header demands.
    unsafe { pointers::read(config) }.and_then(|config| needs(&config)).map_or(0, |(_, size)| size)
}

/// Makes a bare manager inside `memory`, which is all that it ever uses. There is nothing to free.
/// `seed` is 16 bytes, which must be secret and new at each start: comm IDs are drawn from it.
/// docs/c.md says how to make one on a board that has no random source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_manager_init(
    manager: *mut *mut rcep_manager,
    config: *const rcep_config,
    seed: *const u8,
    memory: *mut c_void,
    size: usize,
) -> c_int {
    let init = || {
        // SAFETY: as the header demands.
        let (manager, settings, seed) = unsafe {
            (manager.as_mut().ok_or(NULL)?, pointers::read(config)?, pointers::input(seed, 16)?)
        };
        let ((connections, needed), mut config) = (needs(&settings)?, settings.to_config()?);
        let max_mtu = settings.max_mtu()?;
        (!memory.is_null()).then_some(()).ok_or(NULL)?;
        (size >= needed).then_some(()).ok_or(SHORT)?;
        config.max_connections = connections;
        config.max_queued_events = connections + 2;
        config.max_queued_datagrams = connections / 16 + 2;
        config.max_timers_per_call = config.max_queued_datagrams / 2;
        let seed = u128::from_le_bytes(seed.try_into().unwrap_or_default());

        // SAFETY: the memory is ours, and has room for both of these, aligned, and for the heap.
        unsafe {
            let handle: *mut rcep_manager = memory.byte_add(memory.align_offset(16)).cast();
            let heap: *mut Heap = handle.add(1).cast();
            let bottom: *mut u8 = heap.add(1).cast();
            heap.write(Heap::new(bottom, size - bottom.byte_offset_from_unsigned(memory)));
            let _in_use = InUse::new(heap);
            let inner = Inner::Bare(Manager::new(config, seed));
            ptr::write(handle, rcep_manager::new(inner, heap, settings.max_listeners, max_mtu));
            // Two messages for each connection that is up, and one more for half of them as they end.
            (*handle).manager().reserve(5 * connections / 2 + 2, settings.max_listeners as usize);
            *manager = handle;
        }
        Ok(0)
    };
    guarded(init).unwrap_or_else(Error::without_manager)
}
