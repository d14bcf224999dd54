//! What an adapter lets a program do with no call to the kernel: posting, by the direct path, and arming a CQ.

use crate::abi::codes::Errno;
use crate::abi::direct::{self, Direction};
use crate::abi::directory::STRICT;
use crate::abi::protocol::{Deed, File, Request};
use crate::abi::ring::{Arming, Place, Ring};
use crate::abi::word::Word;
use crate::contexts::Context;
use crate::mapped::Mapped;
use crate::{call, process, sys};

/// This process, while it carries the work of one QP.
struct Poster<'a> {
    context: &'a Context,
    qp: u32,
    number: u64,
}

impl direct::Process for Poster<'_> {
    type Mapped = Mapped;

    fn number(&self) -> u64 {
        self.number
    }

    fn thread(&self) -> u32 {
        sys::thread_id()
    }

    fn map(&self, number: u64, len: u64) -> Option<Mapped> {
        Mapped::of_peer(number, len, || {
            self.context.channel.fetch(File::OfPeer { qp: self.qp, number })
        })
        .ok()
    }

    fn copy(
        &self,
        pid: u64,
        direction: Direction,
        [ours, theirs]: [&[[Word; 2]]; 2],
    ) -> Result<u64, Errno> {
        let number = if direction == Direction::ToPeer {
            call::PROCESS_VM_WRITEV
        } else {
            call::PROCESS_VM_READV
        };
        let arguments = [
            pid as usize,
            ours.as_ptr().expose_provenance(),
            ours.len(),
            theirs.as_ptr().expose_provenance(),
            theirs.len(),
            0,
        ];
        // SAFETY: the parts are of regions that allow this copy, or of the rings.
        unsafe { sys::raw_call(number, arguments) }.map(|len| len as u64)
    }

    fn pause(&self) {
        std::thread::yield_now();
    }
}

/// The ring that one of the directory's `rows` gives for `handle`.
pub(crate) fn ring_of<'a>(context: &'a Context, rows: &[Word], handle: u32) -> Option<Ring<'a>> {
    Ring::at(context.file(), Place(rows.get(handle as usize)?.get()))
}

/// Carries what has been posted to `qp`. `None` leaves some of it to the server.
pub(crate) fn post(context: &Context, qp: u32) -> Option<()> {
    let number = process::own().filter(|own| own.is_joined())?.number;
    let sends = ring_of(context, &context.directory().qps, qp)?;
    let carried = sys::keeping_errno(|| {
        direct::carry(context.file(), sends, &Poster { context, qp, number })
    });
    if carried.owes_event && !carried.needs_server {
        context.channel.post(Request::Tell(Deed::SetsOff { qp }), &[]).ok()?;
    }
    (!carried.needs_server).then_some(())
}

/// Arms a CQ in place. `None` leaves it to the server.
pub(crate) fn arm(context: &Context, cq: u32, solicited_only: u32) -> Option<()> {
    let directory = context.directory();
    let is_plain = directory.modes.get() & STRICT == 0 && directory.is_told_of_end.get() == 0;
    ring_of(context, &directory.cqs, cq)
        .filter(|_| is_plain)?
        .header
        .producer
        .arm(Arming::requested(solicited_only))
        .then_some(())
}
