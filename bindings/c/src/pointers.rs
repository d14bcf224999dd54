//! Following the pointers that C passes.

use core::{ptr, slice};

use crate::error::{Error, RCEP_ERR_NULL, RCEP_ERR_SHORT_BUFFER, Result, invalid};

pub(crate) const NULL: Error = Error::Code(RCEP_ERR_NULL);
pub(crate) const SHORT: Error = Error::Code(RCEP_ERR_SHORT_BUFFER);

/// A structure that may gain fields. It has no padding, and any bytes are a value of it.
pub(crate) trait Growable: Copy + Default {
    /// Its size in the first release.
    const LEAST: usize;
}

/// # Safety
/// `bytes` is null, or has `len` readable bytes. With no length, null is fine.
pub(crate) unsafe fn input<'a>(bytes: *const u8, len: usize) -> Result<&'a [u8]> {
    match (len, bytes.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(NULL),
        _ if isize::try_from(len).is_err() => Err(invalid("a length is negative")),
        // SAFETY: the caller promises the bytes.
        _ => Ok(unsafe { slice::from_raw_parts(bytes, len) }),
    }
}

/// # Safety
/// As for [`input`], and the bytes are writable, and in no other use.
pub(crate) unsafe fn changeable<'a>(bytes: *mut u8, len: usize) -> Result<&'a mut [u8]> {
    // SAFETY: the caller promises the bytes, and `input` has refused what is no slice.
    unsafe {
        let is_empty = input(bytes, len)?.is_empty();
        Ok(if is_empty { &mut [] } else { slice::from_raw_parts_mut(bytes, len) })
    }
}

/// Room that the caller has for a result. It is checked first, so that no result is lost.
pub(crate) struct Output {
    start: *mut u8,
    len: usize,
}

impl Output {
    /// # Safety
    /// `start` is null, or has `len` writable bytes for as long as this is used.
    pub(crate) unsafe fn new<T>(start: *mut T, len: usize, least: usize) -> Result<Self> {
        match (start.is_null(), len < least) {
            (true, _) => Err(NULL),
            (_, true) => Err(SHORT),
            _ => Ok(Self { start: start.cast(), len }),
        }
    }

    /// Gives how many bytes there are.
    pub(crate) fn put_bytes(self, bytes: &[u8]) -> Result<i32> {
        (bytes.len() <= self.len).then_some(()).ok_or(SHORT)?;
        // SAFETY: `new` was promised the room.
        unsafe { ptr::copy(bytes.as_ptr(), self.start, bytes.len()) };
        Ok(bytes.len() as i32)
    }

    /// An older caller gets the fields that it knows, and a newer one zeros for those that we do not.
    pub(crate) fn put<T: Growable>(self, value: &T) {
        // SAFETY: `new` was promised the room, and `value` has no padding.
        unsafe {
            self.start.write_bytes(0, self.len);
            ptr::copy(ptr::from_ref(value).cast(), self.start, self.len.min(size_of::<T>()));
        }
    }
}

/// Reads a structure that begins with its own size. Fields that its caller lacks have their defaults.
///
/// # Safety
/// `value` is null, or has as many readable bytes as its first field says.
pub(crate) unsafe fn read<T: Growable>(value: *const T) -> Result<T> {
    // SAFETY: the caller promises the first field.
    let size = *unsafe { value.cast::<u32>().as_ref() }.ok_or(NULL)? as usize;
    if !(T::LEAST..=1024).contains(&size) {
        return Err(invalid("a structure's size is wrong: begin with its init function"));
    }
    // SAFETY: the caller promises that many bytes.
    let (known, newer) = unsafe { input(value.cast(), size) }?.split_at(size.min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        return Err(invalid("a field is set that this library is too old to know"));
    }
    let mut whole = T::default();
    // SAFETY: they fit, and any bytes are a value of `T`.
    unsafe { ptr::copy(known.as_ptr(), ptr::from_mut(&mut whole).cast(), known.len()) };
    Ok(whole)
}
