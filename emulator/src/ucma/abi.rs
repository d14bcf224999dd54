//! The commands of the kernel's `rdma_cm` device, version 4 of `rdma/rdma_user_cm.h`. Numbers are in
//! the machine's own byte order, except in addresses and paths.

pub mod address;
pub mod response;

use std::time::Duration;

use rdma_cep::mad::{Ece, VendorId};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::address::Address;
use self::response::EventKind;
use crate::abi::codes::code::*;
use crate::refusal::{Refusal, Result, refusal, require};

/// The server's name for an `rdma_cm_id`.
pub type IdKey = u32;

/// What `QUERY` can ask for.
pub mod query {
    pub const ADDRESSES: u32 = 0;
    pub const PATH: u32 = 1;
    pub const GIDS: u32 = 2;
}

/// `enum ibv_qp_state`.
pub mod qp_state {
    pub const INIT: u32 = 1;
    pub const RTR: u32 = 2;
    pub const RTS: u32 = 3;
    pub const ERROR: u32 = 6;
}

/// `enum ibv_qp_type`. A program may give any number.
pub mod qp_type {
    pub const ANY: u8 = 0;
    pub const RC: u8 = 2;
    pub const UC: u8 = 3;
    pub const UD: u8 = 4;
    pub const RAW_PACKET: u8 = 8;
    pub const XRC_INITIATOR: u8 = 9;
    pub const XRC_TARGET: u8 = 10;
}

/// `enum rdma_port_space`. With a port, it makes a service ID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Space {
    IpOverIb = 0x0002,
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl Space {
    pub fn from_number(number: u64) -> Option<Self> {
        [Self::IpOverIb, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|s| *s as u64 == number)
    }
}

/// `rdma_ucm_conn_param`: what a program gives to a connect or an accept, and what an event
/// says that its peer gave.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConnParam {
    pub qp_num: u32,
    pub qkey: u32,
    pub private_data: [u8; 256],
    pub private_data_len: u8,
    pub srq: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub valid: u8,
}

impl ConnParam {
    pub fn pdata(&self) -> &[u8] {
        &self.private_data[..self.private_data_len.into()]
    }
}

#[derive(Debug)]
pub enum Command {
    Create { uid: u64, space: u16, qp_type: u8 },
    GetEvent,
    Migrate(IdKey),
    Destroy(IdKey),
    LeaveMulticast(u32),
    On(IdKey, Call),
}

/// A command on an ID of the channel.
#[derive(Debug)]
pub enum Call {
    Bind(Address),
    ResolveAddress {
        source: Option<Address>,
        peer: Address,
        timeout: Duration,
    },
    ResolveRoute {
        timeout: Duration,
    },
    ResolveService,
    Listen,
    Connect(Box<ConnParam>, Ece),
    /// Without parameters, it confirms the peer's reply.
    Accept {
        uid: u64,
        params: Option<Box<ConnParam>>,
        ece: Ece,
    },
    Reject {
        reason: u8,
        pdata: Vec<u8>,
    },
    Disconnect,
    Notify {
        event: u32,
    },
    SetOption {
        level: u32,
        name: u32,
    },
    Query(u32),
    QueryRoute,
    QpAttributes {
        state: u32,
    },
    JoinMulticast(Join),
    WriteEvent {
        kind: EventKind,
        status: i32,
        argument: u64,
    },
}

/// A request to join a multicast group.
#[derive(Debug, Clone, Copy)]
pub struct Join {
    /// The program's name for the membership.
    pub uid: u64,
    pub group: Address,
    pub only_sends: bool,
}

fn malformed() -> Refusal {
    refusal!(INVAL, "the command is too short")
}

pub(super) fn no_room() -> Refusal {
    refusal!(NOSPC, "the command leaves too little room for its response")
}

/// The function of librdmacm that has written `bytes`.
pub fn function_of(bytes: &[u8]) -> &'static str {
    match bytes.first_chunk().copied().map_or(u32::MAX, u32::from_ne_bytes) {
        CREATE_ID => "rdma_create_id",
        DESTROY_ID => "rdma_destroy_id",
        BIND_IP | BIND => "rdma_bind_addr",
        RESOLVE_IP | RESOLVE_ADDR => "rdma_resolve_addr",
        RESOLVE_ROUTE => "rdma_resolve_route",
        CONNECT => "rdma_connect",
        LISTEN => "rdma_listen",
        ACCEPT => "rdma_accept",
        REJECT => "rdma_reject",
        DISCONNECT => "rdma_disconnect",
        INIT_QP_ATTR => "rdma_init_qp_attr",
        GET_EVENT => "rdma_get_cm_event",
        SET_OPTION => "rdma_set_option",
        NOTIFY => "rdma_notify",
        JOIN_IP_MCAST | JOIN_MCAST => "rdma_join_multicast",
        LEAVE_MCAST => "rdma_leave_multicast",
        MIGRATE_ID => "rdma_migrate_id",
        RESOLVE_IB_SERVICE => "rdma_resolve_addrinfo",
        WRITE_CM_EVENT => "rdma_write_cm_event",
        _ => "a call to librdmacm",
    }
}

/// The fields of a command, read in their order.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn next<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| malformed())?;
        self.0 = rest;
        Ok(value)
    }

    /// The fields after the response address, which is the shim's business.
    fn after_address<T: FromBytes>(&mut self) -> Result<T> {
        self.next::<u64>().and_then(|_| self.next())
    }

    fn milliseconds(&mut self) -> Result<Duration> {
        self.next().map(|count: u32| Duration::from_millis(count.into()))
    }

    /// Older libraries end their command before these.
    fn ece(&mut self) -> Ece {
        let [vendor, options] = self.next().unwrap_or([0u32; 2]);
        Ece::new(VendorId::masked(vendor), options)
    }
}

/// The command, and how many bytes its response may have. The errors are the kernel's.
pub fn parse(bytes: &[u8]) -> Result<(Command, usize)> {
    let mut fields = Fields(bytes);
    let (code, [len, room]): (u32, [u16; 2]) = (fields.next()?, fields.next()?);
    let mut fields = Fields(fields.0.get(..len.into()).ok_or_else(malformed)?);
    let least_room = match code {
        CREATE_ID | DESTROY_ID | JOIN_IP_MCAST | JOIN_MCAST | LEAVE_MCAST => 4,
        QUERY_ROUTE => response::Route::SHORTEST,
        INIT_QP_ATTR => size_of::<response::QpAttr>(),
        GET_EVENT => response::Event::SHORTEST,
        _ => 0,
    };
    if usize::from(room) < least_room {
        return Err(no_room());
    }
    Ok((command(code, &mut fields)?, room.into()))
}

fn command(code: u32, fields: &mut Fields<'_>) -> Result<Command> {
    type Short = [u8; 28];
    type Long = [u8; 128];
    let (id, call) = match code {
        CREATE_ID => {
            let (uid, space, qp_type) = (fields.next()?, fields.after_address()?, fields.next()?);
            return Ok(Command::Create { uid, space, qp_type });
        }
        DESTROY_ID => return Ok(Command::Destroy(fields.after_address()?)),
        BIND_IP => {
            let address = Address::parse(&fields.after_address::<Short>()?)?;
            (fields.next()?, Call::Bind(address))
        }
        RESOLVE_IP => {
            let (source, peer): (Short, Short) = (fields.next()?, fields.next()?);
            let source = (source[..2] != [0; 2]).then(|| Address::parse(&source)).transpose()?;
            let peer = Address::parse(&peer)?;
            (fields.next()?, Call::ResolveAddress { source, peer, timeout: fields.milliseconds()? })
        }
        RESOLVE_ROUTE => (fields.next()?, Call::ResolveRoute { timeout: fields.milliseconds()? }),
        QUERY_ROUTE => (fields.after_address()?, Call::QueryRoute),
        CONNECT => {
            let (params, [id, _]): (ConnParam, [u32; 2]) = (fields.next()?, fields.next()?);
            require!(params.valid != 0, "conn_param is not marked as valid");
            (id, Call::Connect(params.into(), fields.ece()))
        }
        LISTEN => (fields.next()?, Call::Listen),
        ACCEPT => {
            let (uid, params): (u64, ConnParam) = (fields.next()?, fields.next()?);
            let [id, _]: [u32; 2] = fields.next()?;
            let params = (params.valid != 0).then(|| params.into());
            (id, Call::Accept { uid, params, ece: fields.ece() })
        }
        REJECT => {
            let (id, [len, reason, ..]): (u32, [u8; 4]) = (fields.next()?, fields.next()?);
            require!(
                matches!(reason, 0 | 28 | 35),
                "the reason is {reason}, and a program may give only 28 or 35"
            );
            let pdata = fields.next::<[u8; 256]>()?[..len.into()].to_vec();
            (id, Call::Reject { reason: if reason == 0 { 28 } else { reason }, pdata })
        }
        DISCONNECT => (fields.next()?, Call::Disconnect),
        INIT_QP_ATTR => {
            let [id, state] = fields.after_address()?;
            require!(state <= qp_state::ERROR, "qp_state is {state}, which is no state");
            (id, Call::QpAttributes { state })
        }
        GET_EVENT => return Ok(Command::GetEvent),
        GET_OPTION => return Err(refusal!(NOSYS, "Linux reads no option back")),
        SET_OPTION => {
            let [id, level, name] = fields.after_address()?;
            (id, Call::SetOption { level, name })
        }
        NOTIFY => (fields.next()?, Call::Notify { event: fields.next()? }),
        JOIN_IP_MCAST => {
            let (uid, group): (u64, Short) = (fields.after_address()?, fields.next()?);
            (
                fields.next()?,
                Call::JoinMulticast(Join {
                    uid,
                    group: Address::parse(&group)?,
                    only_sends: false,
                }),
            )
        }
        LEAVE_MCAST => return Ok(Command::LeaveMulticast(fields.after_address()?)),
        MIGRATE_ID => return Ok(Command::Migrate(fields.after_address()?)),
        QUERY => (fields.after_address()?, Call::Query(fields.next()?)),
        BIND => {
            let (id, [size, reserved]): (u32, [u16; 2]) = (fields.next()?, fields.next()?);
            require!(reserved == 0, "a reserved field is not 0");
            (id, Call::Bind(Address::parse_sized(&fields.next::<Long>()?, size)?))
        }
        RESOLVE_ADDR => {
            let (id, timeout) = (fields.next()?, fields.milliseconds()?);
            let [source_size, peer_size, reserved @ ..]: [u16; 4] = fields.next()?;
            let (source, peer): (Long, Long) = (fields.next()?, fields.next()?);
            require!(reserved == [0; 2], "a reserved field is not 0");
            let source = (source_size != 0).then(|| Address::parse_sized(&source, source_size));
            let (source, peer) = (source.transpose()?, Address::parse_sized(&peer, peer_size)?);
            (id, Call::ResolveAddress { source, peer, timeout })
        }
        JOIN_MCAST => {
            let (uid, id, [size, flags]): (u64, u32, [u16; 2]) =
                (fields.after_address()?, fields.next()?, fields.next()?);
            let group = Address::parse_sized(&fields.next::<Long>()?, size)?;
            require!(
                flags <= 1,
                "join_flags is {flags}, and must be one of enum rdma_cm_mc_join_flags"
            );
            (id, Call::JoinMulticast(Join { uid, group, only_sends: flags == 1 }))
        }
        RESOLVE_IB_SERVICE => (fields.next::<[u32; 22]>()?[0], Call::ResolveService),
        WRITE_CM_EVENT => {
            let ([id, _, kind], status): ([u32; 3], i32) = (fields.next()?, fields.next()?);
            let kind =
                [EventKind::User, EventKind::Internal].into_iter().find(|it| *it as u32 == kind);
            (
                id,
                Call::WriteEvent {
                    kind: kind.ok_or_else(|| {
                        refusal!(
                            INVAL,
                            "event must be RDMA_CM_EVENT_USER or RDMA_CM_EVENT_INTERNAL"
                        )
                    })?,
                    status,
                    argument: fields.next()?,
                },
            )
        }
        _ => return Err(refusal!(INVAL, "{code} is no command")),
    };
    Ok(Command::On(id, call))
}
