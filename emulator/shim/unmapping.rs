//! The replaced functions that can take registered memory away.
//!
//! An adapter pins a region's pages, so its work never reaches what is mapped there later. The server
//! follows addresses, so it must be told when they lose their pages. Memory hooks such as UCX's make
//! their calls through `syscall`, which is therefore replaced too.

use std::ffi::{c_int, c_long, c_uint};

use crate::abi::codes::errno::EBADF;
use crate::losses::{Registered, lose, note_free, with_region_in, with_regions};
use crate::replacing::replace;
use crate::{call, descriptors, pointers, sys};

const MAP_FIXED: usize = 0x10;
const MAP_FIXED_NOREPLACE: usize = 0x10_0000;
const MREMAP_FIXED: usize = 2;
const MADV_DONTNEED: usize = 4;
const MADV_REMOVE: usize = 9;
const MADV_DONTNEED_LOCKED: usize = 24;

unsafe extern "C" {
    /// The end of the heap, as the C library last knew it.
    static __curbrk: usize;
}

replace! {
    mmap(at: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: c_long) -> isize = |next| {
        mapping(at, len, flags as usize, || next(at, len, protection, flags, fd, offset))
    };
    mmap64(at: usize, len: usize, protection: c_int, flags: c_int, fd: c_int, offset: i64) -> isize = |next| {
        mapping(at, len, flags as usize, || next(at, len, protection, flags, fd, offset))
    };
    munmap(at: usize, len: usize) -> c_int = |next| {
        lose_pages(at, len);
        next(at, len)
    };
    mremap(at: usize, len: usize, new_len: usize, flags: c_int, to: usize) -> isize = |next| {
        remapping([at, len, new_len, flags as usize, to], || next(at, len, new_len, flags, to))
    };
    madvise(at: usize, len: usize, advice: c_int) -> c_int = |next| {
        before_advice(at, len, advice as usize);
        next(at, len, advice)
    };
    shmat(id: c_int, at: usize, flags: c_int) -> isize = |next| attaching(|| next(id, at, flags));
    shmdt(at: usize) -> c_int = |next| {
        lose_mapping_at(at);
        next(at)
    };
    brk(end: usize) -> c_int = |next| trimming(|| next(end));
    sbrk(change: isize) -> isize = |next| trimming(|| next(change));
    dlclose(library: usize) -> c_int = |next| {
        let (earlier, result) = (Registered::so_far(), next(library));
        lose_gaps(earlier);
        result
    };

    syscall(number: isize, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize = |next| {
        let real = || next(number, a, b, c, d, e, f);
        match number {
            call::MMAP => return mapping(a, b, d, real),
            call::MREMAP => return remapping([a, b, c, d, e], real),
            call::SHMAT => return attaching(real),
            call::MUNMAP => lose_pages(a, b),
            call::MADVISE => before_advice(a, b, c as c_int as usize),
            call::SHMDT => lose_mapping_at(a),
            call::BRK if a != 0 && with_regions().is_some() => lose(whole_pages(a)..next(number, 0, 0, 0, 0, 0, 0) as usize),
            call::CLOSE if !descriptors::before_close(a as c_int) => return sys::to_c(Err(EBADF)),
            call::CLOSE_RANGE => descriptors::before_close_range(a as c_uint, b as c_uint, c as c_uint),
            _ => {}
        }
        real()
    };
}

pub(crate) fn whole_pages(len: usize) -> usize {
    len.checked_next_multiple_of(sys::page_size()).unwrap_or(usize::MAX)
}

/// Loses the pages that a call is about to take.
fn lose_pages(at: usize, len: usize) {
    lose_pages_of(Registered::so_far(), at, len);
}

/// Loses the pages that a call names. One with an address inside a page fails, and changes nothing.
fn lose_pages_of(regions: Registered, at: usize, len: usize) {
    if let Some(end) = with_regions()
        .filter(|_| at.is_multiple_of(sys::page_size()))
        .and_then(|_| at.checked_add(whole_pages(len)))
    {
        note_free(|| at..end);
        regions.lose(at..end);
    }
}

fn lose_mapping_at(at: usize) {
    if with_regions().is_some() {
        let mut end = 0;
        pointers::for_each_mapping(|mapping, rights| {
            if mapping.start == at as u64 && rights.ends_with(b"s") {
                end = mapping.end as usize;
            }
        });
        lose(at..end);
    }
}

/// Loses all that is not mapped, after a call that may have unmapped anything.
fn lose_gaps(earlier: Registered) {
    if with_regions().is_some() {
        let mut gap_start = 0;
        pointers::for_each_mapping(|mapping, _| {
            earlier.lose(gap_start..mapping.start as usize);
            gap_start = mapping.end as usize;
        });
    }
}

/// Whatever a region has of a new mapping, it has lost before, perhaps by a call that we could not see.
fn note_new(at: isize, len: usize) {
    if at != -1 && with_regions().is_some() {
        lose(at as usize..(at as usize).saturating_add(whole_pages(len)));
    }
}

fn mapping(at: usize, len: usize, flags: usize, call: impl FnOnce() -> isize) -> isize {
    let replaces = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) == MAP_FIXED;
    if replaces {
        lose_pages(at, len);
    }
    let result = call();
    if !replaces {
        note_new(result, len);
    }
    result
}

fn remapping([at, len, new_len, flags, to]: [usize; 5], call: impl FnOnce() -> isize) -> isize {
    let kept = whole_pages(new_len);
    if flags & MREMAP_FIXED != 0 {
        lose_pages(to, new_len);
    }
    if (1..len).contains(&kept) {
        lose_pages(at.saturating_add(kept), len - kept);
    }
    let (earlier, result) = (Registered::so_far(), call());
    if result != -1 && result as usize != at {
        lose_pages_of(earlier, at, len);
        note_new(result, new_len);
    }
    result
}

fn attaching(call: impl FnOnce() -> isize) -> isize {
    let result = call();
    lose_mapping_at(result as usize);
    result
}

/// A shared mapping gets the same pages again after `MADV_DONTNEED`, and a private one gets new ones.
fn before_advice(at: usize, len: usize, advice: usize) {
    let range = at..at.saturating_add(len);
    let is_shared =
        || pointers::is_covered(at as u64..range.end as u64, |rights| rights.ends_with(b"s"));
    let drops_private =
        matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED) && with_region_in(&range).is_some();
    if advice == MADV_REMOVE || (drops_private && !is_shared()) {
        lose_pages(at, len);
    }
}

/// Makes a call that may shorten the heap.
pub(crate) fn trimming<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: it is a word that the C library writes at once.
    let end = || unsafe { (&raw const __curbrk).read_volatile() };
    let (earlier, before, result) = (Registered::so_far(), end(), call());
    if end() < before {
        earlier.lose(whole_pages(end())..whole_pages(before));
    }
    result
}
