//! The replaced functions that list a folder. `/dev` and `/sys/class` gain the entries of RDMA, so
//! that a pattern such as `/sys/class/infiniband*` finds them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::paths::{below_root, parts, redirecting, refresh_counters, strip_root, target_of};
use crate::replacing::{hidden, replace};
use crate::{settings, sys};

type Path = *const c_char;
type Stream = *mut c_void;

/// Where the name is in `dirent64`, and in `dirent`.
const NAME_IN_WIDE_ENTRY: usize = 19;
const NAME_IN_ENTRY: usize = 2 * size_of::<std::ffi::c_long>() + 3;

/// The start of `glob_t`.
#[repr(C)]
struct Matches {
    count: usize,
    paths: *mut *mut c_char,
    offset: usize,
}

/// Each open listing of a real folder that has entries of ours, and the listing of those.
static JOINED: [[AtomicPtr<c_void>; 2]; 16] =
    [const { [const { AtomicPtr::new(ptr::null_mut()) }; 2] }; 16];

replace! {
    opendir(path: Path) -> Stream = |next| {
        refresh_counters(CStr::from_ptr(path).to_bytes(), settings::get().root.is_some());
        let stream = redirecting(path, |path| next(path), |stream| stream.is_null(), |stream| _ = closedir(stream));
        join_ours(CStr::from_ptr(path).to_bytes(), stream, |path| next(path));
        stream
    };
    readdir(stream: Stream) -> *mut c_char = |next| next_entry(stream, NAME_IN_ENTRY, |stream| next(stream));
    readdir64(stream: Stream) -> *mut c_char = |next| next_entry(stream, NAME_IN_WIDE_ENTRY, |stream| next(stream));
    closedir(stream: Stream) -> c_int = |next| {
        if let Some([real, ours]) = joined(stream) {
            next(ours.load(Relaxed));
            real.store(ptr::null_mut(), Release);
        }
        next(stream)
    };
    [scandir, scandir64](path: Path, list: Stream, filter: usize, order: usize) -> c_int = |next| {
        at_meant_path(path, |path| next(path, list, filter, order))
    };
    [glob, glob64](pattern: Path, flags: c_int, on_error: usize, matches: *mut Matches) -> c_int = |next| {
        let result = at_meant_path(pattern, |pattern| next(pattern, flags, on_error, matches));
        if result == 0 && target_of(CStr::from_ptr(pattern).to_bytes()).is_some() {
            for index in 0..(*matches).count {
                strip_root((*matches).paths.add((*matches).offset + index).read());
            }
        }
        result
    };
}

/// # Safety
/// `path` is a C string, which these functions read themselves.
unsafe fn at_meant_path(path: Path, call: impl FnOnce(Path) -> c_int) -> c_int {
    // SAFETY: the caller promises it.
    let bytes = if path.is_null() { &[] } else { unsafe { CStr::from_ptr(path) }.to_bytes() };
    if target_of(bytes).is_none() {
        return call(path);
    }
    refresh_counters(bytes, true);
    below_root(bytes, |moved| call(moved.as_ptr()))
}

fn joined(stream: Stream) -> Option<&'static [AtomicPtr<c_void>; 2]> {
    JOINED.iter().find(|[real, _]| !stream.is_null() && real.load(Acquire) == stream)
}

fn join_ours(path: &[u8], stream: Stream, open: impl FnOnce(Path) -> Stream) {
    let is_parent = parts(path).eq([&b"dev"[..]]) || parts(path).eq([&b"sys"[..], b"class"]);
    if stream.is_null() || !is_parent || settings::get().root.is_none() {
        return;
    }
    let own = sys::keeping_errno(|| below_root(path, |moved| open(moved.as_ptr())));
    let is_free = |[real, _]: &&[AtomicPtr<c_void>; 2]| {
        real.compare_exchange(ptr::null_mut(), stream, AcqRel, Relaxed).is_ok()
    };
    match JOINED.iter().filter(|_| !own.is_null()).find(is_free) {
        Some([_, ours]) => ours.store(own, Relaxed),
        // SAFETY: it has just been opened, or is null.
        None => _ = sys::keeping_errno(|| unsafe { hidden!(closedir(Stream) -> c_int)(own) }),
    }
}

/// # Safety
/// `read` gives null, or an entry whose name is at `name_offset`.
unsafe fn next_entry(
    stream: Stream,
    name_offset: usize,
    read: impl Fn(Stream) -> *mut c_char,
) -> *mut c_char {
    let Some([_, ours]) = joined(stream) else { return read(stream) };
    let is_of_rdma = |entry: &*mut c_char| {
        // SAFETY: the caller promises it.
        unsafe { CStr::from_ptr(entry.add(name_offset)) }.to_bytes().starts_with(b"infiniband")
    };
    let entries =
        |stream| std::iter::repeat(stream).map(&read).take_while(|entry| !entry.is_null());
    let real = entries(stream).find(|entry| !is_of_rdma(entry));
    real.or_else(|| entries(ours.load(Relaxed)).find(is_of_rdma)).unwrap_or(ptr::null_mut())
}
