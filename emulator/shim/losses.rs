//! Telling the server that the program has lost or freed registered memory.

use std::ops::Range;

use crate::abi::directory::STRICT;
use crate::abi::protocol::Deed;
use crate::process::{self, Own};
use crate::{contexts, sys};

/// This process, if it has any region.
pub(crate) fn with_regions() -> Option<&'static Own> {
    process::own().filter(|own| own.page.regions.get() != 0)
}

pub(crate) fn with_region_in(range: &Range<usize>) -> Option<&'static Own> {
    with_regions().filter(|own| {
        !range.is_empty() && own.page.may_have_region(range.start as u64, range.len() as u64)
    })
}

/// Under `--strict`: tells the server that the program is done with `range`.
pub(crate) fn note_free(range: impl FnOnce() -> Range<usize>) {
    let is_strict = contexts::modes() & STRICT != 0;
    if let Some((range, own)) =
        is_strict.then(range).and_then(|range| with_region_in(&range).map(|own| (range, own)))
    {
        contexts::tell_all(
            own.number,
            Deed::Frees { process: own.number, start: range.start as u64, len: range.len() as u64 },
        );
    }
}

/// The regions that the process has registered up to some moment.
///
/// What some calls unmap is known only afterwards. By then another thread may have mapped the same
/// addresses and registered them, so such a call takes pages only from the regions that came before it.
#[derive(Clone, Copy)]
pub(crate) struct Registered(u64);

impl Registered {
    pub(crate) fn so_far() -> Self {
        Self(process::own().map_or(0, |own| own.page.registrations.get()))
    }

    /// Returns once no work can reach `range` through one of these regions.
    pub(crate) fn lose(self, range: Range<usize>) {
        if let Some(own) = with_region_in(&range).filter(|_| !sys::is_stranger()) {
            let (start, len) = (range.start as u64, range.len() as u64);
            let deed = Deed::Unmaps { process: own.number, start, len, registrations: self.0 };
            contexts::tell_all(own.number, deed);
        }
    }
}

/// Returns once no work can reach `range`, which must still be mapped, through a region that is there now.
pub(crate) fn lose(range: Range<usize>) {
    Registered::so_far().lose(range);
}
