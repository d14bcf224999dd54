//! Whether the program's addresses can be used. Linux gives EFAULT for a bad one, and so must we.

use std::ffi::c_void;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::{ptr, slice};

use crate::abi::codes::Errno;
use crate::abi::codes::errno::{EFAULT, EINTR, ENOMEM};
use crate::{call, sys};

const MADV_POPULATE_READ: usize = 22;
const MADV_POPULATE_WRITE: usize = 23;
/// A caller's buffer is this near to our own frame, and a stack's top is this near.
const NEAR: usize = 1 << 16;
const LONGEST_STACK: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    Write,
}

unsafe extern "C" {
    safe static __libc_stack_end: *const c_void;
}

/// Whether the bytes are in the frames of our callers, as the libraries' commands all are.
pub(crate) fn is_on_stack(address: usize, len: usize) -> bool {
    let frame = 0u8;
    let here = (&raw const frame).addr();
    // glibc keeps a thread's own structure just above its stack.
    let tops = [sys::pthread_self(), __libc_stack_end.addr()];
    let is_below =
        |top: &usize| top.wrapping_sub(here) < LONGEST_STACK && address.saturating_add(len) <= *top;
    address.wrapping_sub(here) < NEAR && tops.iter().any(is_below)
}

/// Gives `each` the range and the rights of every mapping, in order, as `/proc` shows them.
pub(crate) fn for_each_mapping(mut each: impl FnMut(Range<u64>, &[u8])) {
    let hex = |text: &[u8]| u64::from_str_radix(str::from_utf8(text).ok()?, 16).ok();
    sys::undisturbed(|| {
        let Ok(mut maps) = sys::open(c"/proc/thread-self/maps", 0).map(File::from) else { return };
        // An allocator may be the caller, so only the start of each line is kept, on the stack.
        let (mut chunk, mut line, mut len) = ([0; 1024], [0; 40], 0);
        while let Ok(count @ 1..) = maps.read(&mut chunk) {
            for &byte in &chunk[..count] {
                if let Some(place) = line.get_mut(len) {
                    (*place, len) = (byte, len + 1);
                }
                if byte == b'\n' {
                    let mut fields =
                        line[..std::mem::take(&mut len)].split(|byte| b"- ".contains(byte));
                    let range = fields.next().and_then(hex).zip(fields.next().and_then(hex));
                    let rights = line.split(|&byte| byte == b' ').nth(1);
                    if let Some(((start, end), rights)) = range.zip(rights) {
                        each(start..end, rights);
                    }
                }
            }
        }
    });
}

/// Whether mappings whose rights are `is_fit` cover all of `range`.
pub(crate) fn is_covered(mut range: Range<u64>, is_fit: impl Fn(&[u8]) -> bool) -> bool {
    for_each_mapping(|mapping, rights| {
        if mapping.contains(&range.start) && is_fit(rights) {
            range.start = mapping.end;
        }
    });
    range.is_empty()
}

/// Brings the pages of a range in, as an adapter's driver does, if they all allow the use.
pub(crate) fn bring_in(start: u64, len: u64, usage: Use) -> Result<(), Errno> {
    let end = start.checked_add(len).and_then(|end| usize::try_from(end).ok()).ok_or(EFAULT)?;
    let first = if len == 0 { end } else { start as usize & !(sys::page_size() - 1) };
    let advice = if usage == Use::Write { MADV_POPULATE_WRITE } else { MADV_POPULATE_READ };
    let populate = |first, len| {
        // SAFETY: this advice changes no byte.
        sys::keeping_errno(|| unsafe {
            sys::raw_call(call::MADVISE, [first, len, advice, 0, 0, 0])
        })
    };
    let is_covered = || {
        is_covered(start..end as u64, |rights| {
            rights.starts_with(if usage == Use::Write { b"rw" } else { b"r" })
        })
    };
    loop {
        return match if len == 0 { Ok(0) } else { populate(first, end - first) } {
            Ok(_) => Ok(()),
            Err(EINTR) => continue,
            // Linux knows the advice since 5.14.
            Err(_) if populate(0, 0).is_err() => is_covered().then_some(()).ok_or(EFAULT),
            Err(ENOMEM) if is_covered() => Err(ENOMEM),
            Err(_) => Err(EFAULT),
        };
    }
}

pub(crate) fn check(address: u64, len: usize, usage: Use) -> Result<(), Errno> {
    if is_on_stack(address as usize, len) { Ok(()) } else { bring_in(address, len as u64, usage) }
}

/// # Safety
/// The program leaves the bytes alone for as long as they are used.
pub(crate) unsafe fn bytes_at<'a>(address: u64, len: usize) -> Result<&'a [u8], Errno> {
    check(address, len, Use::Read)?;
    Ok(if len == 0 {
        &[]
    } else {
        // SAFETY: the bytes can be read, and the caller promises the rest.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len) }
    })
}

/// # Safety
/// Any bytes are a valid `T`.
pub(crate) unsafe fn read<T>(pointer: *const T) -> Option<T> {
    check(pointer.expose_provenance() as u64, size_of::<T>(), Use::Read).ok()?;
    // SAFETY: the bytes can be read, and the caller promises the rest.
    Some(unsafe { pointer.read_unaligned() })
}

/// # Safety
/// The program has given `address` as the place for these bytes.
pub(crate) unsafe fn copy_to(address: u64, bytes: &[u8]) -> Result<(), Errno> {
    check(address, bytes.len(), Use::Write)?;
    // SAFETY: the bytes can be written, and the caller promises the rest.
    unsafe {
        ptr::copy(bytes.as_ptr(), ptr::with_exposed_provenance_mut(address as usize), bytes.len())
    };
    Ok(())
}

/// Fills `buffer` from `address` through the kernel, which no unmapping can make crash.
fn copy_through_kernel(address: usize, buffer: &mut [u8]) -> Option<()> {
    let [to, from] = [
        sys::Part(buffer.as_mut_ptr(), buffer.len()),
        sys::Part(ptr::with_exposed_provenance(address), buffer.len()),
    ];
    let arguments = [
        sys::thread_id() as usize,
        (&raw const to).expose_provenance(),
        1,
        (&raw const from).expose_provenance(),
        1,
        0,
    ];
    // SAFETY: the buffer has this length, and the kernel checks the address.
    (sys::keeping_errno(|| unsafe { sys::raw_call(call::PROCESS_VM_READV, arguments) })
        == Ok(buffer.len()))
    .then_some(())
}

/// The word at an address that another thread may unmap at any time.
pub(crate) fn read_from_afar(address: usize) -> Option<usize> {
    let mut word = [0; size_of::<usize>()];
    copy_through_kernel(address, &mut word).map(|()| usize::from_ne_bytes(word))
}

/// The libraries leave a command's padding unset, for which valgrind would blame us. It takes this copy for set.
pub(crate) fn copy_as_set<'a>(bytes: &'a [u8], buffer: &'a mut [u8]) -> &'a [u8] {
    let buffer = &mut buffer[..bytes.len()];
    if copy_through_kernel(bytes.as_ptr().expose_provenance(), buffer).is_some() {
        buffer
    } else {
        bytes
    }
}
