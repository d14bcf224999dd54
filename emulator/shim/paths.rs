//! The replaced functions that take a path. Those of RDMA lead to our devices, or to the folder that
//! stands for the host's root.
//!
//! Each function first makes the real call. That costs the program's other paths nothing, and leaves it
//! to the kernel to find a bad pointer.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::abi::codes::errno::{EFAULT, EINVAL, ENOSYS};
use crate::abi::protocol::{Role, STAND_IN, join};
use crate::replacing::{errno, replace, set_errno};
use crate::{channel, contexts, settings, sys};

type Path = *const c_char;
type Out = *mut c_void;

const PATH_MAX: usize = 4096;

unsafe extern "C" {
    fn strdup(text: Path) -> *mut c_char;
    fn free(block: Out);
    fn close(fd: c_int) -> c_int;
    fn fclose(stream: Out) -> c_int;
}

/// Defines functions that only look at `path`, each by its parameters before and after that.
macro_rules! looking {
    ($($names:tt ($($before:ident: $early:ty),*) path ($($after:ident: $late:ty),*) -> $result:ty;)*) => {
        replace! {$(
            $names($($before: $early,)* path: Path $(, $after: $late)*) -> $result = |next| {
                redirecting(path, |path| next($($before,)* path $(, $after)*), |result| *result < 0, drop)
            };
        )*}
    };
}

looking! {
    [stat, stat64, __stat64_time64, lstat, lstat64, __lstat64_time64]() path (status: Out) -> c_int;
    [statfs, statfs64, statvfs, statvfs64]() path (status: Out) -> c_int;
    [__xstat, __xstat64, __lxstat, __lxstat64](version: c_int) path (status: Out) -> c_int;
    [fstatat, fstatat64, __fstatat64_time64](folder: c_int) path (status: Out, flags: c_int) -> c_int;
    [__fxstatat, __fxstatat64](version: c_int, folder: c_int) path (status: Out, flags: c_int) -> c_int;
    statx (folder: c_int) path (flags: c_int, mask: c_uint, status: Out) -> c_int;
    [access, eaccess, euidaccess]() path (mode: c_int) -> c_int;
    faccessat (folder: c_int) path (mode: c_int, flags: c_int) -> c_int;
    readlink () path (text: Out, len: usize) -> isize;
    __readlink_chk () path (text: Out, len: usize, room: usize) -> isize;
    readlinkat (folder: c_int) path (text: Out, len: usize) -> isize;
    [getxattr, lgetxattr]() path (name: Path, value: Out, len: usize) -> isize;
    [listxattr, llistxattr]() path (list: Out, len: usize) -> isize;
    chdir () path () -> c_int;
}

replace! {
    [open, open64](path: Path, flags: c_int, mode: c_uint) -> c_int = |next| opening(path, flags, |path| next(path, flags, mode));
    [__open_2, __open64_2](path: Path, flags: c_int) -> c_int = |next| opening(path, flags, |path| next(path, flags));
    [openat, openat64](folder: c_int, path: Path, flags: c_int, mode: c_uint) -> c_int = |next| opening(path, flags, |path| next(folder, path, flags, mode));
    [__openat_2, __openat64_2](folder: c_int, path: Path, flags: c_int) -> c_int = |next| opening(path, flags, |path| next(folder, path, flags));
    [fopen, fopen64](path: Path, mode: Path) -> Out = |next| redirecting(path, |path| next(path, mode), |stream| stream.is_null(), |stream| _ = fclose(stream));

    realpath(path: Path, resolved: *mut c_char) -> *mut c_char = |next| resolving(path, resolved, |path, to| next(path, to));
    __realpath_chk(path: Path, resolved: *mut c_char, len: usize) -> *mut c_char = |next| resolving(path, resolved, |path, to| next(path, to, len));
    canonicalize_file_name(path: Path) -> *mut c_char = |next| resolving(path, std::ptr::null_mut(), |path, _| next(path));
}

/// What a path of RDMA leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Target {
    Cm,
    /// The verbs device with this number.
    Verbs(u8),
    /// A file or a folder below the host's root.
    File,
}

/// The parts of an absolute path.
pub(crate) fn parts(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let path = path.strip_prefix(b"/").unwrap_or_default();
    path.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b"."))
}

pub(crate) fn target_of(path: &[u8]) -> Option<Target> {
    let mut parts = parts(path);
    let target = match [(); 4].map(|()| parts.next()) {
        [Some(b"dev"), Some(b"infiniband"), Some(b"rdma_cm"), None] => return Some(Target::Cm),
        [Some(b"dev"), Some(b"infiniband"), name, rest] => {
            let number = name
                .filter(|_| rest.is_none())
                .and_then(|name| str::from_utf8(name.strip_prefix(b"uverbs")?).ok()?.parse().ok());
            number.map_or(Target::File, Target::Verbs)
        }
        [Some(b"sys"), Some(b"class"), Some(b"misc"), Some(b"rdma_cm")] => Target::File,
        [Some(b"sys"), Some(b"class"), Some(class), _] if class.starts_with(b"infiniband") => {
            Target::File
        }
        _ => return None,
    };
    settings::get().root.as_ref().and(Some(target))
}

/// Gives `work` the path that `path` has below the host's root.
#[inline(never)]
pub(crate) fn below_root<T>(path: &[u8], work: impl FnOnce(&CStr) -> T) -> T {
    let (root, mut buffer) =
        (settings::get().root.as_deref().unwrap_or_default(), [0; 2 * PATH_MAX]);
    let joined = join(
        &mut buffer,
        &[&root[..root.len().min(PATH_MAX - 1)], &path[..path.len().min(PATH_MAX)], &[0]],
    );
    work(CStr::from_bytes_until_nul(joined).expect("it ends with a NUL"))
}

/// Has the server write the counters afresh, if `path` is of one or of a folder that may be walked.
pub(crate) fn refresh_counters(path: &[u8], is_listed: bool) {
    let is_of_device = parts(path).nth(2) == Some(b"infiniband");
    if is_of_device
        && (is_listed || parts(path).any(|part| part == b"hw_counters" || part.starts_with(b"cm_")))
    {
        let _ = sys::undisturbed(|| channel::connect(Role::Counters, 0));
    }
}

/// Makes the real call. Gives its result, and what the path leads to if that is ours.
///
/// # Safety
/// `path` is a C string, unless the call says otherwise by failing.
unsafe fn trying<'a, T>(
    path: Path,
    call: &impl Fn(Path) -> T,
    has_failed: impl Fn(&T) -> bool,
) -> (T, Option<(&'a [u8], Target)>) {
    let (before, result) = (errno(), call(path));
    let is_unread =
        path.is_null() || (has_failed(&result) && matches!(errno(), EFAULT | EINVAL | ENOSYS));
    // SAFETY: the kernel has read it.
    let path = (!is_unread).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    let ours = path.and_then(|path| Some((path, target_of(path)?)));
    if ours.is_some() {
        set_errno(before);
    }
    (result, ours)
}

fn follow<T>(path: &[u8], target: Target, call: impl Fn(Path) -> T) -> T {
    refresh_counters(path, false);
    below_root(path, |moved| {
        let is_node = target == Target::Cm
            || (target != Target::File && sys::keeping_errno(|| sys::exists(moved)));
        call(if is_node { STAND_IN } else { moved }.as_ptr())
    })
}

/// Makes a call with the path that is meant. `undo` is for what the real path has given.
///
/// # Safety
/// As for [`trying`].
pub(crate) unsafe fn redirecting<T>(
    path: Path,
    call: impl Fn(Path) -> T,
    has_failed: impl Fn(&T) -> bool,
    undo: impl FnOnce(T),
) -> T {
    // SAFETY: the caller promises it.
    let (result, ours) = unsafe { trying(path, &call, &has_failed) };
    let Some((path, target)) = ours else { return result };
    if !has_failed(&result) {
        undo(result);
    }
    follow(path, target, call)
}

/// # Safety
/// As for [`trying`].
unsafe fn opening(path: Path, flags: c_int, call: impl Fn(Path) -> c_int) -> c_int {
    const O_DIRECTORY: c_int =
        if cfg!(any(target_arch = "aarch64", target_arch = "arm", target_arch = "powerpc64")) {
            0o40000
        } else {
            0o200000
        };
    // SAFETY: the caller promises it.
    let (fd, ours) = unsafe { trying(path, &call, |fd| *fd < 0) };
    let Some((path, target)) = ours else { return fd };
    if fd >= 0 {
        // SAFETY: the program has not seen this descriptor.
        unsafe { close(fd) };
    }
    match target {
        Target::Cm => sys::to_c(sys::undisturbed(|| channel::open_cm(flags))),
        Target::Verbs(device) => sys::to_c(sys::undisturbed(|| contexts::open(device, flags))),
        Target::File => {
            if flags & O_DIRECTORY != 0 {
                refresh_counters(path, true);
            }
            follow(path, target, call)
        }
    }
}

/// Takes the host's root off the start of a path that the C library has made.
///
/// # Safety
/// `path` is a C string that may be changed.
pub(crate) unsafe fn strip_root(path: *mut c_char) {
    // SAFETY: the caller promises it, and the rest is shorter than the whole.
    unsafe {
        let whole = CStr::from_ptr(path).to_bytes_with_nul();
        if let Some(rest) =
            settings::get().root.as_ref().and_then(|root| whole.strip_prefix(&root[..]))
        {
            std::ptr::copy(path.add(whole.len() - rest.len()), path, rest.len());
        }
    }
}

/// # Safety
/// As for `realpath`.
unsafe fn resolving(
    path: Path,
    resolved: *mut c_char,
    call: impl Fn(Path, *mut c_char) -> *mut c_char,
) -> *mut c_char {
    // SAFETY: the caller promises it. A result is allocated exactly if `resolved` is null.
    unsafe {
        let discard = |result: *mut c_char| {
            if resolved.is_null() {
                free(result.cast())
            }
        };
        let (result, ours) = trying(path, &|path| call(path, resolved), |result| result.is_null());
        let Some((bytes, target)) = ours else { return result };
        discard(result);
        let result = follow(bytes, target, |path| call(path, resolved));
        if result.is_null() {
            return result;
        } else if target == Target::File {
            strip_root(result);
            return result;
        }
        // A device's node is its own real path, and not the one that it is described by.
        discard(result);
        if resolved.is_null() {
            return strdup(path);
        }
        let len = bytes.len().min(PATH_MAX - 1);
        resolved.copy_from(path, len);
        resolved.add(len).write(0);
        resolved
    }
}
