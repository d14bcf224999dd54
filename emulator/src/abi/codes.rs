//! The kernel's numbers for commands and errors.
#![allow(missing_docs, reason = "the names are the kernel's")]

/// An error number of Linux.
pub type Errno = i32;

/// These have the same numbers on every architecture that the shim is built for.
pub mod errno {
    use super::Errno;

    pub const EPERM: Errno = 1;
    pub const ENOENT: Errno = 2;
    pub const ESRCH: Errno = 3;
    pub const EINTR: Errno = 4;
    pub const EIO: Errno = 5;
    pub const EBADF: Errno = 9;
    pub const EAGAIN: Errno = 11;
    pub const ENOMEM: Errno = 12;
    pub const EACCES: Errno = 13;
    pub const EFAULT: Errno = 14;
    pub const ENODEV: Errno = 19;
    pub const EINVAL: Errno = 22;
    pub const EMFILE: Errno = 24;
    pub const EPIPE: Errno = 32;
    pub const ENOSYS: Errno = 38;
    pub const EPROTONOSUPPORT: Errno = 93;
    pub const EOPNOTSUPP: Errno = 95;
    pub const ECONNRESET: Errno = 104;
}

/// The commands of the rdma_cm device, as `rdma/rdma_user_cm.h` numbers them.
pub mod code {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const GET_OPTION: u32 = 13;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP_MCAST: u32 = 16;
    pub const LEAVE_MCAST: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
    pub const QUERY: u32 = 19;
    pub const BIND: u32 = 20;
    pub const RESOLVE_ADDR: u32 = 21;
    pub const JOIN_MCAST: u32 = 22;
    pub const RESOLVE_IB_SERVICE: u32 = 23;
    pub const WRITE_CM_EVENT: u32 = 24;
}

/// The commands of the verbs device, as `rdma/ib_user_verbs.h` numbers them.
pub mod verbs_code {
    /// The flag of a command that has a longer header.
    pub const EXTENDED: u32 = 1 << 31;
    pub const GET_CONTEXT: u32 = 0;
    pub const QUERY_DEVICE: u32 = 1;
    pub const QUERY_PORT: u32 = 2;
    pub const ALLOC_PD: u32 = 3;
    pub const DEALLOC_PD: u32 = 4;
    pub const CREATE_AH: u32 = 5;
    pub const DESTROY_AH: u32 = 8;
    pub const REG_MR: u32 = 9;
    pub const REREG_MR: u32 = 11;
    pub const DEREG_MR: u32 = 13;
    pub const ALLOC_MW: u32 = 14;
    pub const DEALLOC_MW: u32 = 16;
    pub const CREATE_COMP_CHANNEL: u32 = 17;
    pub const CREATE_CQ: u32 = 18;
    pub const RESIZE_CQ: u32 = 19;
    pub const DESTROY_CQ: u32 = 20;
    pub const REQ_NOTIFY_CQ: u32 = 23;
    pub const CREATE_QP: u32 = 24;
    pub const QUERY_QP: u32 = 25;
    pub const MODIFY_QP: u32 = 26;
    pub const DESTROY_QP: u32 = 27;
    pub const POST_SEND: u32 = 28;
    pub const ATTACH_MCAST: u32 = 30;
    pub const DETACH_MCAST: u32 = 31;
    pub const CREATE_SRQ: u32 = 32;
    pub const MODIFY_SRQ: u32 = 33;
    pub const QUERY_SRQ: u32 = 34;
    pub const DESTROY_SRQ: u32 = 35;
    pub const OPEN_XRCD: u32 = 37;
    pub const CREATE_XSRQ: u32 = 39;
    pub const CREATE_FLOW: u32 = 50;
    pub const CREATE_WQ: u32 = 52;
    pub const MODIFY_CQ: u32 = 57;
    pub const QUERY_DEVICE_EX: u32 = QUERY_DEVICE | EXTENDED;
    pub const CREATE_CQ_EX: u32 = CREATE_CQ | EXTENDED;
    pub const CREATE_QP_EX: u32 = CREATE_QP | EXTENDED;
}
