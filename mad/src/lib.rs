//! The wire formats of the InfiniBand and RoCE connection manager (CM).
//!
//! Parsing borrows the caller's bytes, and building cannot panic: a field's type holds only values
//! that fit it. Unknown codes and reserved bits survive both. The layouts implement the traits of
//! zerocopy 0.8, so they can be part of yours; only `parse` checks a header.
//!
//! ```
//! use rdma_mad::{CommId, Mad, Message, Qpn, Req, ServiceId};
//!
//! let mut req = Req::default();
//! req.set_local_comm_id(CommId::new(7))
//!     .set_service_id(ServiceId::tcp(7471))
//!     .set_local_qpn(Qpn::new(0x11)?);
//! let bytes = *Mad::new(1, &req).as_bytes();
//!
//! let Message::Req(parsed) = Mad::parse(&bytes)?.message() else { panic!() };
//! assert_eq!(parsed.service_id().port(), Some(7471));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![no_std]
#![forbid(unsafe_code)]

#[macro_use]
mod layout;

mod bounded;
mod code;
mod field;
mod id;
mod ip_cm;
mod kind;
pub mod linux;
mod mad;
mod message;
mod path;
mod raw;
pub mod roce;
mod route;
pub mod sa;
mod unreachable;

pub use bounded::{
    CmRetries, FlowLabel, PacketRate, Psn, Qpn, RangeError, RetryCount, RnrTimer, ServiceLevel,
    TimeExponent, VendorId,
};
pub use code::{AprStatus, Failover, MraSubject, Mtu, RejSubject, RejectReason, SidrStatus};
pub use field::Value;
pub use id::{CommId, Gid, Guid, Lid, PKey, QKey, ServiceId};
pub use ip_cm::{IpCmError, IpCmHeader};
pub use kind::Kind;
pub use mad::{MAD_LEN, Mad, ParseError};
pub use message::{
    Apr, Drep, Dreq, Ece, Lap, Message, Mra, Payload, QpType, Redirect, Rej, Rep, Req, Rtu,
    SidrRep, SidrReq, TooLong,
};
pub use path::Path;
pub use raw::{Field, FieldError};
pub use route::{Datagram, Route};
pub use unreachable::Unreachable;
