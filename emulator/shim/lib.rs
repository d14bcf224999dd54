//! The library that `cepctl run` preloads. It stands in for `/dev/infiniband/rdma_cm`, and with a
//! software device for all else that Linux shows of RDMA, by carrying each command to the server.
//!
//! The shim starts no thread, and takes no lock that a signal handler could need. `build.rs` compiles
//! it with `rustc` alone, so it uses no crate. Each file uses only those above it.
//!
//! | File | Job |
//! |---|---|
//! | `replacing` | Replacing a function of the C library |
//! | `call`, `sys`, `sockets` | Calling the C library and the kernel |
//! | `settings` | What the environment says |
//! | `pointers` | Whether the program's addresses can be used |
//! | `idling` | Sharing a core |
//! | `mapped`, `origin`, `channel` | Calling the server |
//! | `process`, `contexts` | This process's page, and its open verbs devices |
//! | `losses` | Telling of registered memory that has gone |
//! | `doorbell`, `polling`, `events` | The direct path, and watching polls, posts and waits |
//! | `cm`, `verbs` | The commands of the two devices |
//! | `descriptors`, `paths`, `listings` | Replaced: functions that take a descriptor, a path or a folder |
//! | `netlink`, `interfaces` | Replaced: RDMA netlink, and the list of interfaces |
//! | `unmapping`, `allocator`, `stacks` | Replaced: functions that can take registered memory away |
#![allow(unsafe_code, reason = "it replaces functions of the C library")]

#[allow(
    dead_code,
    unreachable_pub,
    missing_debug_implementations,
    reason = "the server uses the other half"
)]
#[path = "../src/abi.rs"]
mod abi;
mod allocator;
mod call;
mod channel;
mod cm;
mod contexts;
mod descriptors;
mod doorbell;
mod events;
mod idling;
mod interfaces;
mod listings;
mod losses;
mod mapped;
mod netlink;
mod origin;
mod paths;
mod pointers;
mod polling;
mod process;
mod replacing;
mod settings;
mod sockets;
mod stacks;
mod sys;
mod unmapping;
mod verbs;

replacing::at_load! {
    settings::get();
    sys::after_fork(in_child);
}

/// The child of a `fork` has other IDs, other memory and only one thread.
extern "C" fn in_child() {
    sys::forget_ids();
    process::forget_page();
    contexts::forget_users();
}
