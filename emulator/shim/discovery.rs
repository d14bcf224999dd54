//! How librdmacm and libibverbs come to find our devices, and not the kernel's.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::os::fd::OwnedFd;

use crate::protocol::{Errno, Role, SOFT_VARIABLE};
use crate::sys::{self, EPROTONOSUPPORT, Message};

/// The character device that ours are described as. The software device's sysfs has its number.
pub(crate) const STAND_IN: &CStr = c"/dev/null";
const AF_NETLINK: c_int = 16;
const NETLINK_RDMA: c_int = 20;
/// `RDMA_NLDEV_CMD_GET_CHARDEV`, of the client `RDMA_NL_NLDEV`.
const GET_CHARDEV: u16 = 5 << 10 | 15;

fn has_soft_device() -> bool {
    std::env::var_os(SOFT_VARIABLE).is_some()
}

/// # Safety
/// `path` is a C string, or null.
pub(crate) unsafe fn device_at(path: *const c_char) -> Option<Role> {
    // SAFETY: the caller promises it.
    match (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?.to_bytes() {
        b"/dev/infiniband/rdma_cm" => Some(Role::Cm),
        b"/dev/infiniband/uverbs0" if has_soft_device() => Some(Role::Verbs),
        _ => None,
    }
}

pub(crate) fn open_stand_in() -> Option<OwnedFd> {
    sys::undisturbed(|| File::open(STAND_IN.to_str().ok()?).ok().map(OwnedFd::from))
}

/// With no RDMA netlink, libibverbs reads `SYSFS_PATH`, which lists only the software device.
pub(crate) fn allow_socket(domain: c_int, protocol: c_int) -> Result<(), Errno> {
    let is_hidden = (domain, protocol) == (AF_NETLINK, NETLINK_RDMA) && has_soft_device();
    if is_hidden { Err(EPROTONOSUPPORT) } else { Ok(()) }
}

/// librdmacm asks netlink where the rdma_cm device is. That would make the kernel load `ib_cm`, which
/// takes every free port. When the question fails, librdmacm uses the usual path.
///
/// # Safety
/// The pointers in `message` are valid for their lengths.
pub(crate) unsafe fn allow_message(message: &Message) -> Result<(), Errno> {
    // SAFETY: the caller promises it.
    let (address, bytes) = unsafe { (message.address(), message.first_part()) };
    let is_about_rdma_cm = address.starts_with(&(AF_NETLINK as u16).to_ne_bytes())
        && bytes.get(4..6) == Some(&GET_CHARDEV.to_ne_bytes())
        && bytes.windows(8).any(|text| text == b"rdma_cm\0");
    if is_about_rdma_cm { Err(EPROTONOSUPPORT) } else { Ok(()) }
}
