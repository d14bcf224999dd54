//! Reading what a program writes to the device.

use rdma_cep::mad::Gid;
use zerocopy::FromBytes;

use super::layouts::{
    CreateAddress, CreateCq, CreateCqExtension, CreateQp, CreateQpExtension, ModifyQp, ModifySrq,
    RegisterRegion, SrqSizes,
};
use crate::abi::codes::verbs_code::*;
use crate::abi::ring::Arming;
use crate::refusal::{Result, refusal};

/// The program's number for an object of its context.
pub(super) type Handle = u32;

/// A command of the verbs device. An object's `name` is its address in the program, which its events carry.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "`function` gives each one's name in libibverbs")]
pub enum Command {
    GetContext,
    QueryDevice {
        is_extended: bool,
    },
    QueryPort(u8),
    AllocDomain,
    FreeDomain(Handle),
    Register(RegisterRegion),
    Deregister(Handle),
    AllocWindow {
        domain: Handle,
        kind: u8,
    },
    FreeWindow(Handle),
    CreateAddress(CreateAddress),
    DestroyAddress(Handle),
    CreateChannel,
    CreateCq {
        command: CreateCq,
        is_extended: bool,
    },
    ResizeCq {
        cq: Handle,
        capacity: u32,
    },
    DestroyCq(Handle),
    ArmCq(Handle, Arming),
    CreateSrq {
        name: u64,
        sizes: SrqSizes,
    },
    ModifySrq(ModifySrq),
    QuerySrq(Handle),
    DestroySrq(Handle),
    CreateQp {
        command: CreateQp,
        is_extended: bool,
    },
    QueryQp(Handle),
    ModifyQp(ModifyQp),
    DestroyQp(Handle),
    /// The doorbell. The requests are in the QP's ring.
    PostSend(Handle),
    Attach(Handle, Gid),
    Detach(Handle, Gid),
}

/// The fields of a command, read in their order.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn next<T: FromBytes>(&mut self) -> Result<T> {
        let read = T::read_from_prefix(self.0);
        let (value, rest) = read.map_err(|_| refusal!(NOSPC, "the command is too short"))?;
        self.0 = rest;
        Ok(value)
    }
}

fn lacks<T>(what: &str) -> Result<T> {
    Err(refusal!(OPNOTSUPP, "this device lacks {what}"))
}

impl Command {
    /// Reads a command. The errors are the kernel's.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let code = bytes.first_chunk().copied().map_or(0, u32::from_ne_bytes);
        // The header is followed by the response's address, if there is a response.
        let start = match code {
            EXTENDED.. => 24,
            DEALLOC_PD | DESTROY_AH | DEREG_MR | DEALLOC_MW | REQ_NOTIFY_CQ | MODIFY_QP
            | ATTACH_MCAST | DETACH_MCAST | MODIFY_SRQ => 8,
            _ => 16,
        };
        let mut fields =
            Fields(bytes.get(start..).ok_or_else(|| refusal!(INVAL, "the command has no header"))?);
        let is_extended = code & EXTENDED != 0;
        Ok(match code {
            GET_CONTEXT => Self::GetContext,
            QUERY_DEVICE | QUERY_DEVICE_EX => Self::QueryDevice { is_extended },
            QUERY_PORT => Self::QueryPort(fields.next()?),
            ALLOC_PD => Self::AllocDomain,
            DEALLOC_PD => Self::FreeDomain(fields.next()?),
            REG_MR => Self::Register(fields.next()?),
            DEREG_MR => Self::Deregister(fields.next()?),
            ALLOC_MW => Self::AllocWindow { domain: fields.next()?, kind: fields.next()? },
            DEALLOC_MW => Self::FreeWindow(fields.next()?),
            CREATE_AH => Self::CreateAddress(fields.next()?),
            DESTROY_AH => Self::DestroyAddress(fields.next()?),
            CREATE_COMP_CHANNEL => Self::CreateChannel,
            CREATE_CQ | CREATE_CQ_EX => {
                let command = fields.next()?;
                if is_extended && fields.next::<CreateCqExtension>()?.flags != 0 {
                    return lacks("the flags of ibv_cq_init_attr_ex");
                }
                Self::CreateCq { command, is_extended }
            }
            RESIZE_CQ => Self::ResizeCq { cq: fields.next()?, capacity: fields.next()? },
            DESTROY_CQ => Self::DestroyCq(fields.next()?),
            REQ_NOTIFY_CQ => Self::ArmCq(fields.next()?, Arming::requested(fields.next()?)),
            CREATE_SRQ | CREATE_XSRQ => {
                let name = fields.next()?;
                if code == CREATE_XSRQ && fields.next::<u32>()? != 0 {
                    return lacks("every srq_type but IBV_SRQT_BASIC");
                }
                Self::CreateSrq { name, sizes: fields.next()? }
            }
            MODIFY_SRQ => Self::ModifySrq(fields.next()?),
            QUERY_SRQ => Self::QuerySrq(fields.next()?),
            DESTROY_SRQ => Self::DestroySrq(fields.next()?),
            CREATE_QP | CREATE_QP_EX => {
                let command = fields.next()?;
                if is_extended
                    && !matches!(fields.next()?, CreateQpExtension { comp_mask: 0, flags: 0 })
                {
                    return lacks("create_flags and tables of work queues");
                }
                Self::CreateQp { command, is_extended }
            }
            QUERY_QP => Self::QueryQp(fields.next()?),
            MODIFY_QP => Self::ModifyQp(fields.next()?),
            DESTROY_QP => Self::DestroyQp(fields.next()?),
            POST_SEND => Self::PostSend(fields.next()?),
            ATTACH_MCAST | DETACH_MCAST => {
                let (group, qp) = (fields.next()?, fields.next()?);
                if code == ATTACH_MCAST { Self::Attach(qp, group) } else { Self::Detach(qp, group) }
            }
            _ => return lacks("that call"),
        })
    }
}

/// The function of libibverbs that has written `bytes`.
pub fn function_of(bytes: &[u8]) -> &'static str {
    match bytes.first_chunk().copied().map_or(u32::MAX, u32::from_ne_bytes) & !EXTENDED {
        GET_CONTEXT => "ibv_open_device",
        QUERY_DEVICE => "ibv_query_device",
        QUERY_PORT => "ibv_query_port",
        ALLOC_PD => "ibv_alloc_pd",
        DEALLOC_PD => "ibv_dealloc_pd",
        CREATE_AH => "ibv_create_ah",
        DESTROY_AH => "ibv_destroy_ah",
        REG_MR => "ibv_reg_mr",
        REREG_MR => "ibv_rereg_mr",
        DEREG_MR => "ibv_dereg_mr",
        ALLOC_MW => "ibv_alloc_mw",
        DEALLOC_MW => "ibv_dealloc_mw",
        CREATE_COMP_CHANNEL => "ibv_create_comp_channel",
        CREATE_CQ => "ibv_create_cq",
        RESIZE_CQ => "ibv_resize_cq",
        DESTROY_CQ => "ibv_destroy_cq",
        REQ_NOTIFY_CQ => "ibv_req_notify_cq",
        CREATE_QP => "ibv_create_qp",
        QUERY_QP => "ibv_query_qp",
        MODIFY_QP => "ibv_modify_qp",
        DESTROY_QP => "ibv_destroy_qp",
        POST_SEND => "ibv_post_send",
        ATTACH_MCAST => "ibv_attach_mcast",
        DETACH_MCAST => "ibv_detach_mcast",
        CREATE_SRQ | CREATE_XSRQ => "ibv_create_srq",
        MODIFY_SRQ => "ibv_modify_srq",
        QUERY_SRQ => "ibv_query_srq",
        DESTROY_SRQ => "ibv_destroy_srq",
        OPEN_XRCD => "ibv_open_xrcd",
        CREATE_FLOW => "ibv_create_flow",
        CREATE_WQ => "ibv_create_wq",
        MODIFY_CQ => "ibv_modify_cq",
        _ => "a call to libibverbs",
    }
}
