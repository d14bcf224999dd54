//! `free` and `realloc`. glibc's own give memory back to the kernel without passing any function that
//! can be replaced, so its bookkeeping is read here. Other allocators call `munmap` and `madvise`.
//!
//! A block whose pages stay is no concern of ours, since caches of regions rely on that.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use crate::losses::{Registered, lose, note_free, with_regions};
use crate::replacing::{at_load, find, library_of};
use crate::unmapping::{trimming, whole_pages};
use crate::{pointers, settings};

const WORD: usize = size_of::<usize>();
/// The flags in the size that precedes a block: it is a mapping of its own, or in a heap of another arena.
const IS_MAPPED: usize = 2;
const IS_OF_ARENA: usize = 4;
const FLAGS: usize = 7;
/// Each heap of an arena begins at a multiple of this, with its arena, the heap before it and its size.
const HEAP_LEN: usize = if WORD == 8 { 64 << 20 } else { 1 << 20 };

unsafe extern "C" {
    fn gnu_get_libc_version() -> *const c_void;
    safe fn malloc(len: usize) -> *mut u8;
    fn malloc_usable_size(block: usize) -> usize;
}

type Free = unsafe extern "C" fn(usize);
type Realloc = unsafe extern "C-unwind" fn(usize, usize) -> usize;

static NEXT_REALLOC: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static NEXT_FREE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
/// Whether that function is glibc's own.
static IS_GLIBCS: AtomicBool = AtomicBool::new(false);
/// The blocks that were freed before the shim was set up. They wait, since `dlsym` itself frees, and
/// cannot be called from there.
static EARLY: [AtomicUsize; 4096] = [const { AtomicUsize::new(0) }; 4096];
static EARLY_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Finds the hidden functions, and frees the blocks that have waited.
fn set_up() {
    find(&NEXT_REALLOC, "realloc\0");
    // SAFETY: every C library has the function, with this signature, and the blocks are its own.
    unsafe {
        let next = std::mem::transmute::<*mut c_void, Free>(find(&NEXT_FREE, "free\0"));
        IS_GLIBCS.store(
            library_of(next as *const c_void) == library_of(gnu_get_libc_version()),
            Relaxed,
        );
        for block in EARLY.iter().take(EARLY_COUNT.load(Relaxed)) {
            next(block.swap(0, Relaxed));
        }
    }
}

at_load! { set_up(); }

#[cold]
fn free_later(block: usize) {
    let index = EARLY_COUNT.fetch_add(1, Relaxed);
    if let Some(place) = EARLY.get(index) {
        place.store(block, Relaxed);
    }
    if index == EARLY.len() / 2 {
        set_up();
    }
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: usize) {
    // SAFETY: the hidden function has this signature, and the caller gives one of its blocks or null.
    unsafe {
        let Some(next) = std::mem::transmute::<*mut c_void, Option<Free>>(NEXT_FREE.load(Relaxed))
        else {
            return free_later(block);
        };
        if block == 0 || with_regions().is_none() {
            return next(block);
        }
        note_free(|| block..block + malloc_usable_size(block));
        if let Some(mapping) = mapping_of(block) {
            lose(mapping);
        }
        watching_heaps(block, || next(block));
    }
}

/// Stands for `realloc` until the shim is set up. Another library's constructor may call `dlerror`,
/// which reallocates. Before glibc 2.34, a `dlsym` from there would take the error's text from under it.
///
/// # Safety
/// As for the C library's function.
#[cold]
unsafe fn realloc_early(block: usize, len: usize) -> usize {
    let only_frees = block != 0 && len == 0;
    let new = if only_frees { std::ptr::null_mut() } else { malloc(len) };
    // SAFETY: the caller gives a block of the allocator or null, and both blocks have the bytes that are copied.
    unsafe {
        if block != 0 && !new.is_null() {
            new.copy_from(with_exposed_provenance(block), malloc_usable_size(block).min(len));
        }
        if only_frees || !new.is_null() {
            free(block);
        }
    }
    new.expose_provenance()
}

/// # Safety
/// As for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn realloc(block: usize, len: usize) -> usize {
    // SAFETY: the hidden function has this signature, and the caller gives one of its blocks or null.
    unsafe {
        let next = NEXT_REALLOC.load(Relaxed);
        let Some(next) = std::mem::transmute::<*mut c_void, Option<Realloc>>(next) else {
            return realloc_early(block, len);
        };
        if block == 0 || with_regions().is_none() {
            return next(block, len);
        }
        let (earlier, old) = (Registered::so_far(), mapping_of(block));
        let new = watching_heaps(block, || next(block, len));
        match old.filter(|_| new != 0 || len == 0) {
            Some(old) if new == block => {
                earlier.lose(mapping_of(new).map_or(old.end, |kept| kept.end)..old.end)
            }
            Some(old) => earlier.lose(old),
            None => {}
        }
        new
    }
}

/// # Safety
/// `address` is in glibc's bookkeeping.
unsafe fn word_at(address: usize) -> usize {
    // SAFETY: the caller promises it.
    unsafe { with_exposed_provenance::<usize>(address).read_volatile() }
}

/// The size and the flags of a block, if it is glibc's.
///
/// # Safety
/// `block` is a block of the hidden allocator.
unsafe fn header_of(block: usize) -> Option<usize> {
    // SAFETY: the caller promises it.
    IS_GLIBCS.load(Relaxed).then(|| unsafe { word_at(block - WORD) })
}

/// The mapping that a large block has to itself.
///
/// # Safety
/// As for [`header_of`].
unsafe fn mapping_of(block: usize) -> Option<std::ops::Range<usize>> {
    // SAFETY: the caller promises it, and the word before the size says how far the mapping begins before that.
    unsafe {
        let (size, chunk) =
            (header_of(block).filter(|size| size & IS_MAPPED != 0)? & !FLAGS, block - 2 * WORD);
        Some(chunk.wrapping_sub(word_at(chunk))..whole_pages(chunk.wrapping_add(size)))
    }
}

/// Makes a call that frees `block`, and tells of what that has taken from its heap.
///
/// # Safety
/// As for [`header_of`].
unsafe fn watching_heaps<T>(block: usize, call: impl FnOnce() -> T) -> T {
    // SAFETY: the caller promises it. An arena's first heap is never unmapped, and a later one is
    // read only if it is still there.
    unsafe {
        let is_of_arena =
            header_of(block).is_some_and(|size| size & (IS_MAPPED | IS_OF_ARENA) == IS_OF_ARENA);
        if !is_of_arena || !settings::get().has_usual_heaps {
            return trimming(call);
        }
        let (earlier, heap) = (Registered::so_far(), block & !(HEAP_LEN - 1));
        let (is_first, len, result) = (word_at(heap + WORD) == 0, word_at(heap + 2 * WORD), call());
        let is_watched =
            || with_regions().is_some_and(|own| own.page.may_have_region(heap as u64, len as u64));
        if is_first {
            earlier.lose(heap + word_at(heap + 2 * WORD)..heap + len);
        } else if is_watched() {
            earlier.lose(
                heap + pointers::read_from_afar(heap + 2 * WORD).unwrap_or(0).min(len)..heap + len,
            );
        }
        result
    }
}
