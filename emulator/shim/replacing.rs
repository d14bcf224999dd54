//! Replacing a function of the C library, and reaching the one that ours hides.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlvsym(library: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void;
    safe fn dladdr(address: *const c_void, place: &mut [usize; 4]) -> c_int;
    safe fn dlerror() -> *const c_char;
}

/// The next function called `name`, which ends with a NUL, or null. It is kept in `found`.
#[inline(always)]
pub(crate) fn find(found: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    let known = found.load(Relaxed);
    if known.is_null() { look_up(found, name) } else { known }
}

#[cold]
fn look_up(found: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    let rtld_next = std::ptr::without_provenance_mut(usize::MAX);
    // SAFETY: the name is a C string.
    let mut function = unsafe { dlsym(rtld_next, name.as_ptr().cast()) };
    if function.is_null() {
        // The program must not take this error for its own.
        dlerror();
    } else if let Some(version) = newest_version(name) {
        // SAFETY: both are C strings.
        let newest = unsafe { dlvsym(rtld_next, name.as_ptr().cast(), version.as_ptr()) };
        if newest.is_null() {
            dlerror();
        } else if newest != function && library_of(newest) == library_of(function) {
            function = newest;
        }
    }
    found.store(function, Relaxed);
    function
}

/// The version to ask for, where glibc has two. Before glibc 2.36, `dlsym` gives the older: a `realpath`
/// that cannot allocate its result, a `glob` that passes over dangling links, and on x86 a
/// `pthread_create` that reads only some of its attributes.
fn newest_version(name: &str) -> Option<&'static CStr> {
    match name {
        "realpath\0" => Some(c"GLIBC_2.3"),
        "glob\0" | "glob64\0" => Some(c"GLIBC_2.27"),
        "pthread_create\0" => Some(c"GLIBC_2.1"),
        _ => None,
    }
}

/// Where the library that holds `address` is loaded.
pub(crate) fn library_of(address: *const c_void) -> usize {
    let mut place = [0; 4];
    dladdr(address, &mut place);
    place[1]
}

/// Runs these statements when the shim is loaded.
macro_rules! at_load {
    ($($body:tt)*) => {
        #[used]
        #[unsafe(link_section = ".init_array")]
        static AT_LOAD: extern "C" fn() = {
            extern "C" fn run() {
                $($body)*
            }
            run
        };
    };
}

/// The function that comes after ours under this name. It is looked up at load, since `dlsym` takes a
/// lock, and a signal handler or an allocator may be the first to call.
macro_rules! hidden {
    ($name:ident($($type:ty),*) -> $result:ty) => {{
        const NAME: &str = concat!(stringify!($name), "\0");
        static FOUND: std::sync::atomic::AtomicPtr<std::ffi::c_void> = std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
        $crate::replacing::at_load! { $crate::replacing::find(&FOUND, NAME); }
        type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
        let found = $crate::replacing::find(&FOUND, NAME);
        // A program can call only what its C library has, unless it looks for a newer function by name.
        unsafe extern "C-unwind" fn lacking($(_: $type),*) -> $result {
            $crate::replacing::Lacking::lacking()
        }
        std::mem::transmute::<*mut std::ffi::c_void, Option<Function>>(found).unwrap_or(lacking)
    }};
}

/// What a function gives that the C library lacks.
pub(crate) trait Lacking {
    /// Fails with ENOSYS.
    fn lacking() -> Self;
}

macro_rules! lacking {
    ($($(<$generic:ident>)? for $type:ty = $failure:expr;)*) => {$(
        impl$(<$generic>)? Lacking for $type {
            fn lacking() -> Self {
                set_errno(crate::abi::codes::errno::ENOSYS);
                $failure
            }
        }
    )*};
}

lacking! {
    for () = {};
    for i32 = -1;
    for isize = -1;
    for usize = 0;
    <T> for *mut T = std::ptr::null_mut();
}

pub(crate) fn set_errno(errno: i32) {
    // SAFETY: this is the calling thread's own `errno`.
    unsafe { *__errno_location() = errno };
}

pub(crate) fn errno() -> i32 {
    // SAFETY: the same.
    unsafe { *__errno_location() }
}

unsafe extern "C" {
    safe fn __errno_location() -> *mut i32;
}

/// Defines functions in place of the C library's. Each row has the names that share a signature and
/// a body, in which the name between the bars is the hidden function.
///
/// The C library declares some last arguments as variadic, which Linux's ABIs pass like any other.
macro_rules! replace {
    (@row [$($name:ident),+] $parameters:tt $result:ty, $next:ident, $body:expr) => {
        $($crate::replacing::replace!(@row $name $parameters $result, $next, $body);)+
    };
    (@row $name:ident ($($argument:ident: $type:ty),*) $result:ty, $next:ident, $body:expr) => {
        /// # Safety
        /// As for the C library's function.
        #[unsafe(no_mangle)]
        #[allow(clippy::unused_unit, reason = "each row of a table has a result")]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the hidden function has this signature, and the caller keeps its contract.
            #[allow(clippy::macro_metavars_in_unsafe, reason = "the bodies are the shim's own")]
            unsafe {
                let $next = $crate::replacing::hidden!($name($($type),*) -> $result);
                $body
            }
        }
    };
    ($($names:tt $parameters:tt -> $result:ty = |$next:ident| $body:expr;)*) => {
        $($crate::replacing::replace!(@row $names $parameters $result, $next, $body);)*
    };
}

pub(crate) use {at_load, hidden, replace};
