//! RDMA queue pairs in software: RC, UC and UD, as RoCEv2 carries them.
//!
//! A [`Qp`] does no I/O and reads no clock. Its owner gives it work, packets and the time, and lends
//! it a [`Host`], through which it reaches memory, takes receives, completes work and sends.
//!
//! | When | Call |
//! |---|---|
//! | The CM has given attributes | Set [`Qp::attributes_mut`], and then [`Qp::set_state`] |
//! | There is something to send | [`Qp::post`] |
//! | A packet has come for its number | [`Qp::handle_packet`] |
//! | After either, and at [`Qp::deadline`] | [`Qp::run`], until it says that nothing is left |
//!
//! [`Buffer`] is a host that is only memory and queues, for tests and simulations. A host with many
//! regions keeps them, with their keys, in [`Regions`].
#![no_std]

extern crate alloc;

mod attributes;
mod buffer;
mod host;
mod packet;
mod qp;
mod regions;
mod requester;
mod responder;
mod span;
mod transfer;
mod work;

pub use attributes::{Attributes, Service, State};
pub use buffer::Buffer;
pub use host::{Host, Notice, Wait};
pub use packet::Outgoing;
pub use qp::Qp;
pub use regions::{Grant, Regions, WindowType};
pub use span::{Access, Denied, Span, Usage};
pub use work::{
    Bind, Completion, Data, Destination, Extra, Kind, MAX_MESSAGE, Operation, Receive, Request,
    Status,
};
