//! The list of interfaces of a host in a cluster. libfabric and UCX look for RDMA addresses there.
//!
//! Each of the host's devices is listed first, as an alias of loopback. The machine's other addresses
//! belong to the first host's device, so the other hosts do not see them.

use std::ffi::{CString, OsStr, c_char, c_int, c_uint, c_void};
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use crate::abi::protocol::ADDRESSES_FILE;
use crate::replacing::replace;
use crate::{settings, sys};

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const IFF_LOOPBACK: c_uint = 8;
/// `IFF_UP`, `IFF_RUNNING` and `IFF_LOWER_UP`. Without `IFF_LOOPBACK`, no library passes an alias over.
const IS_UP: c_uint = 1 | 0x40 | 0x10000;

/// `ifaddrs`.
#[repr(C)]
struct Entry {
    next: *mut Entry,
    name: *const c_char,
    flags: c_uint,
    address: *const Address,
    mask: *const Address,
    other_end: *const Address,
    data: *const c_void,
}

/// `sockaddr_in`.
#[repr(C)]
struct Address(u16, u16, [u8; 4], [u8; 8]);

/// An entry of ours, with all that it points to. It is known by its mask, which is [`MASK`] itself.
#[repr(C)]
struct Alias {
    entry: Entry,
    name: CString,
    address: Address,
    /// The C library's own list, which is freed by its first entry.
    real: *mut Entry,
}

static MASK: Address = Address(AF_INET, 0, [255, 255, 255, 0], [0; 8]);

replace! {
    getifaddrs(list: *mut *mut Entry) -> c_int = |next| {
        let result = next(list);
        if let Some(addresses) = (result == 0).then(|| sys::undisturbed(own_addresses)).flatten() {
            *list = with_aliases(*list, &addresses);
        }
        result
    };
    freeifaddrs(list: *mut Entry) -> () = |next| {
        let (mut entry, mut real) = (list, list);
        while !entry.is_null() && ptr::eq((*entry).mask, &MASK) {
            let alias = Box::from_raw(entry.cast::<Alias>());
            (entry, real) = (alias.entry.next, alias.real);
        }
        next(real)
    };
}

fn own_addresses() -> Option<Vec<Ipv4Addr>> {
    let path = [settings::get().root.as_deref()?, b"/", ADDRESSES_FILE.as_bytes()].concat();
    let text = std::fs::read_to_string(OsStr::from_bytes(&path)).ok()?;
    text.lines().map(|line| line.parse().ok()).collect()
}

/// # Safety
/// `real` is a list of the C library's.
unsafe fn with_aliases(real: *mut Entry, addresses: &[Ipv4Addr]) -> *mut Entry {
    let mut first = real;
    let mut link = &mut first;
    // SAFETY: the caller promises it. Every kind of address begins with its family.
    unsafe {
        while let Some(entry) = link.as_mut() {
            let is_ip = !entry.address.is_null()
                && matches!(entry.address.cast::<u16>().read(), AF_INET | AF_INET6);
            if is_ip && entry.flags & IFF_LOOPBACK == 0 && settings::get().host > 1 {
                *link = entry.next;
            } else {
                link = &mut entry.next;
            }
        }
    }
    addresses.iter().enumerate().rev().fold(first, |next, (device, ip)| {
        let name = CString::new(format!("lo:{device}")).expect("it has no NUL");
        let entry = Entry {
            next,
            name: name.as_ptr(),
            flags: IS_UP,
            address: ptr::null(),
            mask: &MASK,
            other_end: ptr::null(),
            data: ptr::null(),
        };
        let alias = Box::leak(Box::new(Alias {
            entry,
            name,
            address: Address(AF_INET, 0, ip.octets(), [0; 8]),
            real,
        }));
        alias.entry.address = &alias.address;
        ptr::from_mut(alias).cast()
    })
}
