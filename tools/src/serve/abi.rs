//! The commands of the kernel's `rdma_cm` device, version 4 of `rdma/rdma_user_cm.h`. Numbers are in
//! the machine's own byte order, except in addresses and paths.

pub(crate) mod address;
pub(crate) mod response;

use rdma_cep::mad::{Ece, VendorId};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::address::Address;
use super::wire::code::*;

/// The server's name for an `rdma_cm_id`.
pub(crate) type IdKey = u32;

/// What `QUERY` can ask for.
pub(crate) mod query {
    pub(crate) const ADDRESSES: u32 = 0;
    pub(crate) const PATH: u32 = 1;
    pub(crate) const GIDS: u32 = 2;
}

/// `enum ibv_qp_state`.
pub(crate) mod qp_state {
    pub(crate) const INIT: u32 = 1;
    pub(crate) const RTR: u32 = 2;
    pub(crate) const RTS: u32 = 3;
    pub(crate) const ERROR: u32 = 6;
}

/// `enum ibv_qp_type`. A program may give any number.
pub(crate) mod qp_type {
    pub(crate) const ANY: u8 = 0;
    pub(crate) const RC: u8 = 2;
    pub(crate) const UC: u8 = 3;
    pub(crate) const UD: u8 = 4;
    pub(crate) const XRC_INITIATOR: u8 = 9;
    pub(crate) const XRC_TARGET: u8 = 10;
}

/// `enum rdma_port_space`. With a port, it makes a service ID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Space {
    IpOverIb = 0x0002,
    Tcp = 0x0106,
    Udp = 0x0111,
    Ib = 0x013f,
}

impl Space {
    pub(crate) fn from_number(number: u64) -> Option<Self> {
        [Self::IpOverIb, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|s| *s as u64 == number)
    }
}

/// `rdma_ucm_conn_param`: what a program offers, and what an event says that its peer offered.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ConnParam {
    pub(crate) qp_num: u32,
    pub(crate) qkey: u32,
    pub(crate) private_data: [u8; 256],
    pub(crate) private_data_len: u8,
    pub(crate) srq: u8,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) flow_control: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
    pub(crate) valid: u8,
}

impl ConnParam {
    pub(crate) fn pdata(&self) -> &[u8] {
        &self.private_data[..self.private_data_len.into()]
    }
}

#[derive(Debug)]
pub(crate) enum Command {
    Create {
        uid: u64,
        space: u16,
        qp_type: u8,
    },
    GetEvent,
    /// Ours: see [`OFFER`].
    Offer,
    Migrate(IdKey),
    Destroy(IdKey),
    LeaveMulticast,
    On(IdKey, Call),
}

/// A command on an ID of the channel.
#[derive(Debug)]
pub(crate) enum Call {
    Bind(Address),
    ResolveAddress {
        source: Option<Address>,
        peer: Address,
    },
    ResolveRoute {
        timeout_ms: u32,
    },
    Listen,
    Connect(Box<ConnParam>, Ece),
    /// Without an offer, it confirms the peer's reply.
    Accept {
        uid: u64,
        offer: Option<Box<ConnParam>>,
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
    JoinMulticast,
}

/// The fields of a command, read in their order.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn next<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).or(Err(Errno::INVAL))?;
        self.0 = rest;
        Ok(value)
    }

    /// The fields after the response address, which is the shim's business.
    fn after_address<T: FromBytes>(&mut self) -> Result<T> {
        self.next::<u64>().and_then(|_| self.next())
    }

    /// Older libraries end their command before these.
    fn ece(&mut self) -> Ece {
        let [vendor, options] = self.next().unwrap_or([0u32; 2]);
        Ece::new(VendorId::masked(vendor), options)
    }
}

/// The command, and how many bytes its response may have. The errors are the kernel's.
pub(crate) fn parse(bytes: &[u8]) -> Result<(Command, usize)> {
    let mut fields = Fields(bytes);
    let (code, [len, room]): (u32, [u16; 2]) = (fields.next()?, fields.next()?);
    let mut fields = Fields(fields.0.get(..len.into()).ok_or(Errno::INVAL)?);
    let least_room = match code {
        CREATE_ID | DESTROY_ID | JOIN_IP_MCAST | JOIN_MCAST => 4,
        QUERY_ROUTE => response::Route::SHORTEST,
        INIT_QP_ATTR => size_of::<response::QpAttr>(),
        GET_EVENT => response::Event::SHORTEST,
        _ => 0,
    };
    if usize::from(room) < least_room {
        return Err(Errno::NOSPC);
    }
    Ok((command(code, &mut fields)?, room.into()))
}

fn command(code: u32, fields: &mut Fields<'_>) -> Result<Command> {
    type Short = [u8; 28];
    type Long = [u8; 128];
    let require = |holds: bool| holds.then_some(()).ok_or(Errno::INVAL);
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
            (fields.next()?, Call::ResolveAddress { source, peer: Address::parse(&peer)? })
        }
        RESOLVE_ROUTE => (fields.next()?, Call::ResolveRoute { timeout_ms: fields.next()? }),
        QUERY_ROUTE => (fields.after_address()?, Call::QueryRoute),
        CONNECT => {
            let (offer, [id, _]): (ConnParam, [u32; 2]) = (fields.next()?, fields.next()?);
            require(offer.valid != 0)?;
            (id, Call::Connect(offer.into(), fields.ece()))
        }
        LISTEN => (fields.next()?, Call::Listen),
        ACCEPT => {
            let (uid, offer): (u64, ConnParam) = (fields.next()?, fields.next()?);
            let [id, _]: [u32; 2] = fields.next()?;
            let offer = (offer.valid != 0).then(|| offer.into());
            (id, Call::Accept { uid, offer, ece: fields.ece() })
        }
        REJECT => {
            let (id, [len, reason, ..]): (u32, [u8; 4]) = (fields.next()?, fields.next()?);
            require(matches!(reason, 0 | 28 | 35))?;
            let pdata = fields.next::<[u8; 256]>()?[..len.into()].to_vec();
            (id, Call::Reject { reason: if reason == 0 { 28 } else { reason }, pdata })
        }
        DISCONNECT => (fields.next()?, Call::Disconnect),
        INIT_QP_ATTR => {
            let [id, state] = fields.after_address()?;
            require(state <= qp_state::ERROR)?;
            (id, Call::QpAttributes { state })
        }
        GET_EVENT => return Ok(Command::GetEvent),
        GET_OPTION => return Err(Errno::NOSYS),
        SET_OPTION => {
            let [id, level, name] = fields.after_address()?;
            (id, Call::SetOption { level, name })
        }
        NOTIFY => (fields.next()?, Call::Notify { event: fields.next()? }),
        JOIN_IP_MCAST => (fields.after_address::<[u32; 10]>()?[9], Call::JoinMulticast),
        LEAVE_MCAST => return Ok(Command::LeaveMulticast),
        MIGRATE_ID => return Ok(Command::Migrate(fields.after_address()?)),
        QUERY => (fields.after_address()?, Call::Query(fields.next()?)),
        BIND => {
            let (id, [size, reserved]): (u32, [u16; 2]) = (fields.next()?, fields.next()?);
            require(reserved == 0)?;
            (id, Call::Bind(Address::parse_sized(&fields.next::<Long>()?, size)?))
        }
        RESOLVE_ADDR => {
            let [id, _timeout]: [u32; 2] = fields.next()?;
            let [source_size, peer_size, reserved @ ..]: [u16; 4] = fields.next()?;
            let (source, peer): (Long, Long) = (fields.next()?, fields.next()?);
            require(reserved == [0; 2])?;
            let source = (source_size != 0).then(|| Address::parse_sized(&source, source_size));
            let (source, peer) = (source.transpose()?, Address::parse_sized(&peer, peer_size)?);
            (id, Call::ResolveAddress { source, peer })
        }
        JOIN_MCAST => (fields.after_address::<[u32; 3]>()?[2], Call::JoinMulticast),
        OFFER => return Ok(Command::Offer),
        _ => return Err(Errno::INVAL),
    };
    Ok(Command::On(id, call))
}
