//! Watching polls and posts, which make no call. The provider's functions for them are in tables of
//! libibverbs' public structures, where ours take their places.
//!
//! A program that spins on a CQ is made to share its core, and learns here that the server has died.

use std::ffi::c_int;
use std::mem::{offset_of, transmute};
use std::ptr::with_exposed_provenance;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::abi::codes::errno::EINVAL;
use crate::abi::directory::{EXPLAINS, STRICT};
use crate::abi::protocol::{Deed, Queue};
use crate::abi::word::Word;
use crate::abi::work::{flag, opcode};
use crate::contexts::{self, Context, Entered};
use crate::doorbell::ring_of;
use crate::{idling, pointers, process};

/// The provider's functions are all this near to one another.
const PROVIDER_LEN: usize = 1 << 20;

/// `ibv_context`, up to its descriptor.
#[repr(C)]
struct IbvContext {
    before_poll_cq: [usize; 12],
    poll_cq: usize,
    before_post_srq_recv: [usize; 8],
    post_srq_recv: usize,
    before_post_send: [usize; 4],
    post_send: usize,
    post_recv: usize,
    rest: [usize; 5],
    cmd_fd: c_int,
}

/// `ibv_cq` or `ibv_srq` with 2 further pointers, or `ibv_qp` with 5, up to its handle.
#[repr(C)]
struct Object<const POINTERS: usize> {
    context: *const IbvContext,
    pointers: [usize; POINTERS],
    handle: u32,
}

type Cq = Object<2>;
type Qp = Object<5>;

/// `ibv_send_wr`, up to the end of an atomic's operands, which is as far as the provider reads one.
#[repr(C)]
struct Work {
    id: u64,
    pointers: [usize; 2],
    sges: c_int,
    opcode: u32,
    flags: u32,
    immediate: u32,
    remote_address: u64,
    operands: [u64; 3],
}

/// Where `start_poll` is in `ibv_cq_ex`, and `wr_complete` in `ibv_qp_ex`. Each follows a mutex.
const MUTEX_EXCESS: usize = if cfg!(target_arch = "aarch64") { 8 } else { 0 };
const START_POLL: usize = 144 + MUTEX_EXCESS;
const WR_COMPLETE: usize = 328 + MUTEX_EXCESS;

impl<const POINTERS: usize> Object<POINTERS> {
    fn context(&self) -> Option<Entered> {
        // SAFETY: the provider has just used the object's context.
        contexts::find(unsafe { (*self.context).cmd_fd })
    }

    /// Gives `errno` back.
    fn note_post(&self, queue: Queue, errno: c_int) -> c_int {
        if let Some(context) =
            (errno != 0 && contexts::modes() & EXPLAINS != 0).then(|| self.context()).flatten()
        {
            context.tell(Deed::FailsToPost { queue, handle: self.handle, errno });
        }
        errno
    }
}

impl Cq {
    fn note_poll(&self, count: c_int) {
        if contexts::modes() & STRICT != 0 {
            self.tell_of_poll(count);
        }
        if idling::note_poll(count != 0) {
            self.look_around();
        }
    }

    #[cold]
    fn tell_of_poll(&self, count: c_int) {
        let Some(context) = self.context() else { return };
        if let Some(ring) = ring_of(&context, &context.directory().cqs, self.handle) {
            ring.header.polls.count(1);
        }
        if count > 0 {
            context.tell(Deed::Polls { cq: self.handle, count: count as u32 });
        }
    }

    #[cold]
    fn look_around(&self) {
        let is_served = self.context().is_some_and(|context| !context.has_lost_server());
        if let Some(own) = process::own().filter(|_| is_served) {
            own.keep_alive();
        }
    }
}

/// Defines a module for each of the provider's functions, with the function that stands in for it.
macro_rules! watched {
    ($($name:ident($object:ident: $kind:ty $(, $argument:ident: $type:ty)*) = |$next:ident| $body:expr;)*) => {$(
        mod $name {
            use super::*;

            pub(super) static ORIGINAL: AtomicUsize = AtomicUsize::new(0);

            unsafe extern "C-unwind" fn ours($object: *const $kind $(, $argument: $type)*) -> c_int {
                type Function = unsafe extern "C-unwind" fn(*const $kind $(, $type)*) -> c_int;
                // SAFETY: it has this signature, and the program's arguments are valid for it.
                #[allow(clippy::macro_metavars_in_unsafe, reason = "the bodies are the shim's own")]
                unsafe {
                    let $next = transmute::<usize, Function>(ORIGINAL.load(Relaxed));
                    $body
                }
            }

            /// # Safety
            /// As for [`take_place`].
            pub(super) unsafe fn watch(place: usize) {
                // SAFETY: the caller promises it.
                unsafe { take_place(place, &ORIGINAL, ours as *const () as usize) }
            }
        }
    )*};
}

watched! {
    poll_cq(cq: Cq, most: c_int, completions: usize) = |next| {
        let count = next(cq, most, completions);
        (*cq).note_poll(count);
        count
    };
    start_poll(cq: Cq, attributes: usize) = |next| {
        let errno = next(cq, attributes);
        (*cq).note_poll((errno == 0).into());
        errno
    };
    next_poll(cq: Cq) = |next| {
        let errno = next(cq);
        if errno == 0 {
            (*cq).note_poll(1);
        }
        errno
    };
    post_send(qp: Qp, work: *mut Work, bad: *mut *mut Work) = |next| (*qp).note_post(Queue::Send, post_all(work, bad, |work| next(qp, work, bad)));
    wr_complete(qp: Qp) = |next| (*qp).note_post(Queue::Send, next(qp));
    post_recv(qp: Qp, work: usize, bad: usize) = |next| (*qp).note_post(Queue::Receive, next(qp, work, bad));
    post_srq_recv(srq: Object<2>, work: usize, bad: usize) = |next| (*srq).note_post(Queue::SharedReceive, next(srq, work, bad));
}

/// Posts a list of requests. The provider refuses an atomic whose address is not aligned, where an
/// adapter sends it and the peer refuses it. So a copy of that request is posted in a form that passes.
///
/// # Safety
/// As for `ibv_post_send`, which `post` is.
unsafe fn post_all(
    work: *mut Work,
    bad: *mut *mut Work,
    post: impl Fn(*mut Work) -> c_int,
) -> c_int {
    let mut errno = post(work);
    // SAFETY: the provider has set `bad` to one of the program's requests, or to null.
    unsafe {
        while errno == EINVAL
            && let Some(refused) = bad.as_ref().copied().filter(|refused| !refused.is_null())
            && matches!((*refused).opcode, opcode::COMPARE_SWAP | opcode::FETCH_ADD)
            && let misalignment @ 1.. = (*refused).remote_address % 8
        {
            let flags = (*refused).flags | (misalignment as u32) << flag::MISALIGNMENT_SHIFT;
            let mut copy = Work {
                flags,
                remote_address: (*refused).remote_address - misalignment,
                ..*refused
            };
            errno = post(&raw mut copy);
            if *bad == &raw mut copy {
                *bad = refused;
                break;
            }
        }
    }
    errno
}

/// Puts `ours` at `place`, if the provider's function is there. Of two copies of the provider in one
/// process, only the first is watched.
///
/// # Safety
/// `place` is in one of the provider's objects, and holds that function if it holds any of the provider's.
unsafe fn take_place(place: usize, original: &AtomicUsize, ours: usize) {
    // SAFETY: the caller promises it.
    let place = unsafe { &*with_exposed_provenance::<AtomicUsize>(place) };
    let (found, known) = (place.load(Relaxed), poll_cq::ORIGINAL.load(Relaxed));
    let is_providers =
        found != 0 && found != ours && (known == 0 || found.abs_diff(known) < PROVIDER_LEN);
    if is_providers
        && original
            .compare_exchange(0, found, Relaxed, Relaxed)
            .err()
            .is_none_or(|old| old == found)
    {
        place.store(ours, Release);
    }
}

/// Where libibverbs has `context`, if the object at `name` is one of its own. A program that writes
/// commands itself may name its objects as it likes.
fn library_context(context: &Context, name: u64) -> Option<usize> {
    // SAFETY: both are only numbers.
    unsafe {
        let address = pointers::read(with_exposed_provenance::<usize>(name as usize))?;
        (pointers::read(with_exposed_provenance::<c_int>(
            address.checked_add(offset_of!(IbvContext, cmd_fd))?,
        ))? == context.fd)
            .then_some(address)
    }
}

/// A CQ has been made, which the program calls `name`.
pub(crate) fn watch_context(context: &Context, name: u64) {
    let modes = context.directory().modes.get();
    let Some(address) =
        (!context.is_watched.swap(true, Relaxed)).then(|| library_context(context, name)).flatten()
    else {
        return;
    };
    // SAFETY: these are the places of those functions.
    unsafe {
        poll_cq::watch(address + offset_of!(IbvContext, poll_cq));
        post_send::watch(address + offset_of!(IbvContext, post_send));
        if modes & EXPLAINS != 0 {
            post_recv::watch(address + offset_of!(IbvContext, post_recv));
            post_srq_recv::watch(address + offset_of!(IbvContext, post_srq_recv));
        }
    }
}

/// A QP is being changed. The provider has set up its extended functions by now, and those of its CQs.
pub(crate) fn watch_qp(context: &Context, qp: u32) -> Option<()> {
    let directory = context.directory();
    let sends = ring_of(context, &directory.qps, qp)
        .filter(|_| cfg!(target_pointer_width = "64") && poll_cq::ORIGINAL.load(Relaxed) != 0)?;
    // An object is looked at once, so its name is taken.
    let object = |name: &Word| {
        Some(name.swap(0)).filter(|name| *name != 0 && library_context(context, *name).is_some())
    };
    for cq in [&sends.header.qp.send_cq, &sends.header.qp.receive_cq] {
        if let Some(cq) = ring_of(context, &directory.cqs, cq.get() as u32)
            .and_then(|ring| object(&ring.header.name))
        {
            // SAFETY: each of the provider's CQs has room for the extended structure.
            unsafe {
                start_poll::watch(cq as usize + START_POLL);
                next_poll::watch(cq as usize + START_POLL + 8);
            }
        }
    }
    let qp = (directory.modes.get() & EXPLAINS != 0).then(|| object(&sends.header.name))??;
    // SAFETY: each of the provider's QPs has room for the extended structure.
    unsafe { wr_complete::watch(qp as usize + WR_COMPLETE) };
    Some(())
}
